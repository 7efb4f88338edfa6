"""The log likelihood of each row at many draws, a window of rows at a time."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bise_ppl._jaxpr.compiled import evaluate
from bise_ppl._jaxpr.graph import Graph, Outputs
from bise_ppl._model import elements
from bise_ppl._model.density import Draws
from bise_ppl._model.program import Program

_START, _WINDOW = "\0start", ("window", "")


def log_likelihoods(
    program: Program, sites: Sequence[str], draws: Draws, memory: float
) -> Iterator[tuple[slice, np.ndarray]]:
    """Windows `(draw, row)` within an eighth of `memory`, each with its place among all the rows.

    The rows are those of `sites`, laid end to end in C order. A row is one event of a site.
    """
    graph, count = program.graph, len(next(iter(draws.values())))
    rows = sum(graph.shapes["term", site].size for site in sites)
    width = int(np.clip(memory / 8 / (count * (8 if graph.x64 else 4)), 1, max(rows, 1)))

    def outputs(inputs: dict[str, Any]) -> Outputs:
        terms = graph.call(inputs, [("term", site) for site in sites]).values()
        joined = jnp.pad(jnp.concatenate([jnp.ravel(term) for term in terms]), (0, -rows % width))
        return {_WINDOW: jax.lax.dynamic_slice_in_dim(joined, inputs[_START], width)}

    window = Graph(outputs, {**graph.inputs, _START: jax.ShapeDtypeStruct((), np.int32)}, graph.x64)
    for start in range(0, rows, width):
        values = evaluate(window, [_WINDOW], draws, memory, {_START: np.array([start])})[_WINDOW]
        yield slice(start, min(start + width, rows)), values.reshape(count, width)[:, : rows - start]


def log_densities(
    program: Program, names: Sequence[str], draws: Draws, memory: float
) -> dict[str, np.ndarray]:
    """The log density of some sites, or of elements such as "b[1]", at every draw. No power is applied."""
    graph = program.graph
    positions = {name: program.position(name) for name in names if program.is_baked(name)}

    def outputs(inputs: dict[str, Any]) -> Outputs:
        sites = graph.call(inputs, [("elements", elements.whole(name)) for name in positions])
        return {("term", name): sites["elements", elements.whole(name)][at] for name, at in positions.items()}

    values = evaluate(graph, [("term", name) for name in names if name not in positions], draws, memory)
    if positions:
        values |= evaluate(
            Graph(outputs, graph.inputs, graph.x64), [("term", name) for name in positions], draws, memory
        )
    return {name: values["term", name] for name in names}
