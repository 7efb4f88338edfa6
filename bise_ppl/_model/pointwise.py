"""The log likelihood of each row at many draws, a window of rows at a time."""

from collections.abc import Collection, Iterator, Sequence
from functools import partial
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bise_ppl._jaxpr.compiled import evaluate
from bise_ppl._jaxpr.graph import Graph, Key, Outputs
from bise_ppl._jaxpr.picking import pick
from bise_ppl._model.density import Draws
from bise_ppl._model.elements import whole
from bise_ppl._model.program import Program

_ROWS, _WINDOW = "\0rows", ("window", "")


def rows_key(graph: Graph, site: str) -> Key:
    """The output that holds a site's rows. Where `to_event` makes it one event, those are its elements."""
    is_one_event = graph.shapes["term", site].size == 1 and ("elements", site) in graph.ids
    return "elements" if is_one_event else "term", site


def _window(graph: Graph, keys: list[Key], width: int) -> Graph:
    """From a draw and `width` positions to the outputs `keys` there, as if those were laid end to end."""
    sizes = np.array([graph.shapes[key].size for key in keys])
    starts, large = np.cumsum(sizes) - sizes, sizes > width

    def outputs(inputs: dict[str, Any]) -> Outputs:
        rows, window = (
            inputs[_ROWS],
            jnp.zeros(width, jnp.result_type(*(graph.shapes[key].dtype for key in keys))),
        )
        if sizes[~large].any():
            small = graph.call(inputs, compress(keys, ~large)).values()
            skipped = (rows[:, None] >= (starts + sizes)[large]) @ sizes[large]
            window = (
                jnp.concatenate([jnp.ravel(value) for value in small]).at[rows - skipped].get(mode="clip")
            )
        for key, start, size in compress(zip(keys, starts, sizes, strict=True), large):
            picked = pick(partial(graph.call, inputs, [key]), jnp.clip(rows - start, 0, size - 1))
            window = jnp.where((start <= rows) & (rows < start + size), picked, window)
        return {_WINDOW: window}

    return Graph(outputs, {**graph.inputs, _ROWS: jax.ShapeDtypeStruct((width,), np.int32)}, graph.x64)


def log_likelihoods(
    program: Program,
    sites: Sequence[str],
    draws: Draws,
    memory: float,
    *,
    rows: np.ndarray | None = None,
    elements: Collection[str] = (),
) -> Iterator[tuple[slice, np.ndarray]]:
    """Windows `(draw, row)` within an eighth of `memory`, each with its place in `rows`.

    Rows are numbered through `sites` in C order, and the default is all of them. A row is one event of a
    site, or one independent element of the sites named in `elements`.
    """
    graph, count = program.graph, len(next(iter(draws.values())))
    keys = [("elements" if site in elements else "term", site) for site in sites]
    total = sum(graph.shapes[key].size for key in keys)
    rows = np.arange(total) if rows is None else rows
    # The width does not depend on `rows`, so that all choices of them share the compiled code.
    width = int(np.clip(memory / 8 / (count * (8 if graph.x64 else 4)), 1, max(total, 1)))
    window = _window(graph, keys, width)
    for start in range(0, len(rows), width):
        wanted = rows[start : start + width]
        values = evaluate(window, [_WINDOW], draws, memory, {_ROWS: np.resize(wanted, (1, width))})[_WINDOW]
        yield slice(start, start + len(wanted)), values.reshape(count, width)[:, : len(wanted)]


def log_densities(
    program: Program, names: Sequence[str], draws: Draws, memory: float
) -> dict[str, np.ndarray]:
    """The log density of some sites, or of elements such as "b[1]", at every draw. No power is applied."""
    graph = program.graph
    positions = {name: program.position(name) for name in names if program.is_baked(name)}

    def outputs(inputs: dict[str, Any]) -> Outputs:
        sites = graph.call(inputs, [("elements", whole(name)) for name in positions])
        return {("term", name): sites["elements", whole(name)][at] for name, at in positions.items()}

    values = evaluate(graph, [("term", name) for name in names if name not in positions], draws, memory)
    if positions:
        values |= evaluate(
            Graph(outputs, graph.inputs, graph.x64), [("term", name) for name in positions], draws, memory
        )
    return {name: values["term", name] for name in names}
