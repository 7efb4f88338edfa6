"""Rules for the equations that read or write at indices which are known only when they run."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from jax.lax import GatherScatterMode as Mode

from bise_ppl._jaxpr.interpreter.elementwise import Function, Rule


class Places(NamedTuple):
    """Each element's position in the flat array, and whether its window fits there. None says that all do."""

    positions: Any
    fit: Any


# A function from the indices to `Places`, and one that takes those in their stead. The first runs only once
# where the indices are data, as a hierarchy's groups are.
Located = tuple[Function, Function]


class _Windows:
    """The windows of an array of `shape` that a gather reads or a scatter writes, laid out as `taken`.

    `numbers` are the equation's dimension numbers, whose fields mean the same for the two.
    """

    def __init__(self, shape: Sequence[int], taken: Sequence[int], numbers: Any) -> None:
        self._window_axes, dropped, indexed, batched, batched_indices = numbers
        strides = np.array([math.prod(shape[axis + 1 :]) for axis in range(len(shape))], int)
        spanned = [axis for axis in range(len(shape)) if axis not in (*dropped, *batched)]
        index_axes = [axis for axis in range(len(taken)) if axis not in self._window_axes]
        # The axis of `taken` along which an axis of the array is walked.
        walks = dict(zip(spanned, self._window_axes, strict=True))
        widths = np.array([taken[walks[axis]] if axis in walks else 1 for axis in range(len(shape))], int)
        walks |= {axis: index_axes[at] for axis, at in zip(batched, batched_indices, strict=True)}
        steps = np.indices(taken, sparse=True)
        self._offsets = sum(strides[axis] * steps[along] for axis, along in walks.items())
        self._strides, self._last = strides[list(indexed)], (np.array(shape, int) - widths)[list(indexed)]

    def locate(self, indices: Any) -> Places:
        """Where the elements are. A window that does not fit is moved until it does."""
        moved = np.minimum(np.maximum(indices.astype(int), 0), self._last)
        fit = (moved == indices).all(axis=-1)
        positions = np.expand_dims(moved @ self._strides, self._window_axes) + self._offsets
        return Places(positions, None if fit.all() else np.expand_dims(fit, self._window_axes))


def _is_plain(equation: Any, mode: Mode) -> bool:
    known = mode in (Mode.CLIP, Mode.FILL_OR_DROP, Mode.PROMISE_IN_BOUNDS)
    return known and equation.invars[0].aval.size > 0 and equation.invars[1].aval.dtype != np.uint64


def _gather(
    equation: Any, *, dimension_numbers: Any, slice_sizes: Any, mode: Mode, fill_value: Any = None
) -> Located | None:
    if not _is_plain(equation, mode):
        return None
    result = equation.outvars[0].aval
    windows = _Windows(equation.invars[0].aval.shape, result.shape, dimension_numbers)

    def gather(array: Any, places: Places) -> Any:
        taken = array.take(places.positions)
        if mode != Mode.FILL_OR_DROP or places.fit is None:
            return taken
        return np.where(places.fit, taken, np.asarray(fill_value, result.dtype))

    return windows.locate, gather


def _scatter(
    combine: Function, equation: Any, *, dimension_numbers: Any, mode: Mode, update_consts: Any, **update: Any
) -> Located | None:
    """`combine(flat, positions, values)` acts in place. A plain scatter may hold a function of its own."""
    if not _is_plain(equation, mode) or update.keys() - (set() if combine is np.put else {"update_jaxpr"}):
        return None
    windows = _Windows(equation.invars[0].aval.shape, equation.invars[2].aval.shape, dimension_numbers)

    def scatter(array: Any, places: Places, values: Any) -> Any:
        flat, positions = array.flatten(), places.positions
        if mode != Mode.CLIP and places.fit is not None:
            kept = np.broadcast_to(places.fit, values.shape)
            positions, values = positions[kept], values[kept]
        combine(flat, positions.ravel(), values.ravel())
        return flat.reshape(array.shape)

    return windows.locate, scatter


def _window(shape: Sequence[int], sizes: Sequence[int], starts: Sequence[Any]) -> tuple[slice, ...]:
    """The window of `sizes` at `starts`, moved until it fits."""
    firsts = [min(max(int(at), 0), end - size) for at, end, size in zip(starts, shape, sizes, strict=True)]
    return tuple(slice(first, first + size) for first, size in zip(firsts, sizes, strict=True))


def _dynamic_slice(_: Any, *, slice_sizes: Sequence[int]) -> Function:
    return lambda array, *starts: array[_window(array.shape, slice_sizes, starts)]


def _updated(array: Any, values: Any, *starts: Any) -> Any:
    array = np.array(array)
    array[_window(array.shape, values.shape, starts)] = values
    return array


RULES: dict[str, Rule] = {
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": lambda _: _updated,
}
LOCATED_RULES: dict[str, Callable[..., Located | None]] = {
    "gather": _gather,
    "scatter": partial(_scatter, np.put),
    "scatter-add": partial(_scatter, np.add.at),
}
