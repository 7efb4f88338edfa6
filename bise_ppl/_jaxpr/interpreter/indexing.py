"""Rules for the equations that read or write at indices which are known only when they run."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from jax.lax import GatherScatterMode as Mode

from bise_ppl._jaxpr.interpreter.elementwise import Function, Rule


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

    def positions(self, indices: Any) -> Any:
        """Each element's place in the flat array. A window that does not fit is moved until it does."""
        starts = np.minimum(np.maximum(indices.astype(int), 0), self._last) @ self._strides
        return np.expand_dims(starts, self._window_axes) + self._offsets

    def fit(self, indices: Any) -> Any:
        """Whether each element's window lies inside the array."""
        return np.expand_dims(((indices >= 0) & (indices <= self._last)).all(axis=-1), self._window_axes)


def _is_plain(equation: Any, mode: Mode) -> bool:
    known = mode in (Mode.CLIP, Mode.FILL_OR_DROP, Mode.PROMISE_IN_BOUNDS)
    return known and equation.invars[0].aval.size > 0 and equation.invars[1].aval.dtype != np.uint64


def _gather(
    equation: Any, *, dimension_numbers: Any, slice_sizes: Any, mode: Mode, fill_value: Any = None
) -> Function | None:
    if not _is_plain(equation, mode):
        return None
    result = equation.outvars[0].aval
    windows = _Windows(equation.invars[0].aval.shape, result.shape, dimension_numbers)

    def gather(array: Any, indices: Any) -> Any:
        taken = array.take(windows.positions(indices))
        if mode != Mode.FILL_OR_DROP:
            return taken
        return np.where(windows.fit(indices), taken, np.asarray(fill_value, result.dtype))

    return gather


def _scatter(
    combine: Function, equation: Any, *, dimension_numbers: Any, mode: Mode, update_consts: Any, **update: Any
) -> Function | None:
    """`combine(flat, positions, values)` acts in place. A plain scatter may hold a function of its own."""
    if not _is_plain(equation, mode) or update.keys() - (set() if combine is np.put else {"update_jaxpr"}):
        return None
    windows = _Windows(equation.invars[0].aval.shape, equation.invars[2].aval.shape, dimension_numbers)

    def scatter(array: Any, indices: Any, values: Any) -> Any:
        flat, positions = array.flatten(), windows.positions(indices)
        if mode != Mode.CLIP and not (fit := windows.fit(indices)).all():
            kept = np.broadcast_to(fit, values.shape)
            positions, values = positions[kept], values[kept]
        combine(flat, positions.ravel(), values.ravel())
        return flat.reshape(array.shape)

    return scatter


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
    "gather": _gather,
    "scatter": partial(_scatter, np.put),
    "scatter-add": partial(_scatter, np.add.at),
}
