"""The log likelihood of each row at many draws, computed for a limited *window* of rows at a time."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import partial
from itertools import compress
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
import numpy as np

from bise_ppl._jaxpr.compiled import evaluate
from bise_ppl._jaxpr.graph import Graph, Key, Outputs
from bise_ppl._jaxpr.picking import pick
from bise_ppl._model.density import Draws
from bise_ppl._model.elements import whole
from bise_ppl._model.program import Program
from bise_ppl._types import Array, Arrays

_CELLS, _WINDOW = "\0cells", ("window", "")


def add_to_rows(rows: Array, factors: Iterable[Array]) -> Array:
    """`rows` plus some `factors`, which may have several elements in each row."""
    for factor in factors:
        rows = rows + jnp.sum(factor, axis=tuple(range(jnp.ndim(rows), jnp.ndim(factor))))
    return rows


def _added_up(graph: Graph, inputs: Arrays, keys: Sequence[Key]) -> Array:
    rows, *factors = graph.call(inputs, keys).values()
    return add_to_rows(rows, factors)


def _window(graph: Graph, sums: Sequence[Sequence[Key]], width: int) -> Graph:
    """A graph that gives a draw's values at `width` cells. `sums` and cells are as in `windows`."""
    sizes = np.array([graph.shapes[keys[0]].size for keys in sums])
    starts, is_large = np.cumsum(sizes) - sizes, sizes > width

    def outputs(inputs: Arrays) -> Outputs:
        cells, window = inputs[_CELLS], jnp.zeros(width)
        # Sites that are no larger than a window are computed in full, and the wanted cells are then picked
        # from the results.
        if sizes[~is_large].any():
            small = [jnp.ravel(_added_up(graph, inputs, keys)) for keys in compress(sums, ~is_large)]
            skipped = (cells[:, None] >= (starts + sizes)[None, is_large]) @ sizes[is_large]
            window = jnp.concatenate(small).at[cells - skipped].get(mode="clip")
        for keys, start, size in compress(zip(sums, starts, sizes, strict=True), is_large):
            picked = pick(partial(_added_up, graph, inputs, keys), jnp.clip(cells - start, 0, size - 1))
            window = jnp.where((start <= cells) & (cells < start + size), picked, window)
        return {_WINDOW: window}

    return Graph(outputs, {**graph.inputs, _CELLS: jax.ShapeDtypeStruct((width,), np.int32)}, graph.x64)


# The graphs that compute windows are cached, so that each is traced only once however many samples it is
# evaluated at.
_windows: WeakKeyDictionary[Graph, dict[Hashable, Graph]] = WeakKeyDictionary()


def windows(
    graph: Graph,
    sums: Sequence[tuple[Key, ...]],
    draws: Draws,
    memory: float,
    cells: np.ndarray | None = None,
    width: int | None = None,
) -> Iterator[tuple[slice, np.ndarray]]:
    """Yield the values of `cells` in windows: a slice of `cells`, and its values as `(draw, cell)`.

    Each entry of `sums` lists outputs that add up to one array. Cells are numbered through those arrays in C
    order, and the default is all of them. A window has at most `width` cells, and takes at most an eighth of
    `memory`.
    """
    count, total = len(next(iter(draws.values()))), sum(graph.shapes[keys[0]].size for keys in sums)
    cells = np.arange(total) if cells is None else cells
    # The width does not depend on `cells`, so that every choice of cells can reuse the same compiled code.
    affordable = memory / 8 / (count * (8 if graph.x64 else 4))
    width = int(max(1, min(affordable, total, width or total)))
    known, name = _windows.setdefault(graph, {}), (tuple(sums), width)
    if name not in known:
        known[name] = _window(graph, sums, width)
    for start in range(0, len(cells), width):
        wanted = cells[start : start + width]
        given = {_CELLS: np.resize(wanted, (1, width))}
        values = evaluate(known[name], [_WINDOW], draws, memory, given)[_WINDOW]
        yield slice(start, start + len(wanted)), values.reshape(count, width)[:, : len(wanted)]


def log_likelihoods(
    program: Program, sites: Sequence[str], draws: Draws, memory: float
) -> Iterator[tuple[slice, np.ndarray]]:
    """The log likelihood of each event of some sites, in windows as `windows` yields them."""
    return windows(program.graph, [(("term", site),) for site in sites], draws, memory)


def log_densities(
    program: Program, names: Sequence[str], draws: Draws, memory: float
) -> dict[str, np.ndarray]:
    """The log density of some sites, or of elements such as "b[1]", at every draw. No power is applied."""
    graph = program.graph
    positions = {name: program.position(name) for name in names if program.is_baked(name)}

    def outputs(inputs: Arrays) -> Outputs:
        sites = graph.call(inputs, [("elements", whole(name)) for name in positions])
        return {("term", name): sites["elements", whole(name)][at] for name, at in positions.items()}

    values = evaluate(graph, [("term", name) for name in names if name not in positions], draws, memory)
    if positions:
        values |= evaluate(
            Graph(outputs, graph.inputs, graph.x64), [("term", name) for name in positions], draws, memory
        )
    return {name: values["term", name] for name in names}
