"""Rules for the equations that rearrange an array's axes, or reduce or contract along them."""

import math
from collections.abc import Sequence
from functools import partial, reduce
from operator import itemgetter
from typing import Any

import numpy as np

from bise_ppl._jaxpr.interpreter.elementwise import Function, Rule

# NumPy is slow to reduce a last axis this short, in an array this large.
_SHORT, _LARGE = 8, 1024
# Rounding errors pile up in a strided sum and in a matrix product. Longer ones than these use float64.
# A sum over adjacent axes is made as a product, and has the product's limit.
_LONGEST_SUM, _LONGEST_PRODUCT = 32, 512


def _reshape(equation: Any) -> Function:
    shape = equation.outvars[0].aval.shape
    return lambda x: x.reshape(shape)


def _slice(_: Any, *, start_indices: Any, limit_indices: Any, strides: Any = None) -> Function:
    return itemgetter(tuple(map(slice, start_indices, limit_indices, strides or [1] * len(start_indices))))


def _split(_: Any, *, sizes: Sequence[int], axis: int) -> Function:
    ends = np.cumsum(sizes).tolist()
    parts = [(*[slice(None)] * axis, slice(end - size, end)) for size, end in zip(sizes, ends, strict=True)]
    return lambda x: [x[part] for part in parts]


def _pad(equation: Any, *, padding_config: Any) -> Function:
    """A negative width cuts off that much, after the gaps between the elements are filled."""
    result, shape, inside, kept = equation.outvars[0].aval, [], [], []
    for size, (low, high, between) in zip(result.shape, padding_config, strict=True):
        shape.append(size + max(-low, 0) + max(-high, 0))
        inside.append(slice(max(low, 0), shape[-1] - max(high, 0), between + 1))
        kept.append(slice(max(-low, 0), max(-low, 0) + size))

    def pad(x: Any, value: Any) -> Any:
        padded = np.full(shape, value, result.dtype)
        padded[*inside] = x
        return padded[*kept]

    return pad


def _iota(_: Any, *, dtype: np.dtype, shape: tuple[int, ...], dimension: int) -> Function:
    along = [-1 if axis == dimension else 1 for axis in range(len(shape))]
    return lambda: np.broadcast_to(np.arange(shape[dimension]).astype(dtype).reshape(along), shape)


def _sum_as_product(shape: tuple[int, ...], axes: Sequence[int], dtype: np.dtype) -> Function:
    """A sum over adjacent axes. BLAS multiplies by ones up to 20 times sooner than NumPy adds."""
    before, summed, after = shape[: axes[0]], shape[axes[0] : axes[-1] + 1], shape[axes[-1] + 1 :]
    ones, width, result = np.ones(math.prod(summed), dtype), math.prod(after), (*before, *after)
    if len(ones) == 1:
        return lambda x: x.reshape(result)
    if width == 1:
        return lambda x: x.reshape(-1, len(ones)).dot(ones).reshape(result)
    return lambda x: (ones @ x.reshape(-1, len(ones), width)).reshape(result)


def _reduce(ufunc: np.ufunc, equation: Any, *, axes: Sequence[int]) -> Function | None:
    given, dtype, axes = equation.invars[0].aval, equation.outvars[0].aval.dtype, tuple(axes)
    count = math.prod(given.shape[axis] for axis in axes)
    if not count and ufunc.identity is None:
        return None
    adjacent = axes and axes == tuple(range(axes[0], axes[-1] + 1))
    if ufunc is np.add and dtype.kind == "f" and adjacent and given.size and count <= _LONGEST_PRODUCT:
        return _sum_as_product(given.shape, axes, dtype)
    if 0 < count <= _SHORT and axes == (given.ndim - 1,) and given.size > _LARGE:
        return lambda x: reduce(ufunc, [x[..., at] for at in range(count)])
    if count > _LONGEST_SUM and ufunc is np.add and dtype == np.float32:
        last = axes == tuple(range(given.ndim - len(axes), given.ndim))
        return lambda x: np.add.reduce(x, axes, None if last and x.flags.c_contiguous else float).astype(
            dtype
        )
    return lambda x: ufunc.reduce(x, axes, dtype)


def _accumulate(ufunc: np.ufunc, equation: Any, *, axis: int, reverse: bool) -> Function:
    result, order = equation.outvars[0].aval, (*[slice(None)] * axis, slice(None, None, -1 if reverse else 1))
    wide = float if result.dtype.kind == "f" else result.dtype
    return lambda x: ufunc.accumulate(x[order], axis, wide)[order].astype(result.dtype)


def _arg(function: Function, _: Any, *, axes: Sequence[int], index_dtype: np.dtype) -> Function:
    return lambda x: function(x, axes[0]).astype(index_dtype)


def _dot(equation: Any, *, dimension_numbers: Any, preferred_element_type: Any = None) -> Function | None:
    """As a stack of matrix products."""
    left, right, result = (var.aval for var in (*equation.invars, *equation.outvars))
    if not left.dtype == right.dtype == result.dtype:
        return None
    (summed_left, summed_right), (batch_left, batch_right) = dimension_numbers
    rows = [axis for axis in range(left.ndim) if axis not in (*summed_left, *batch_left)]
    columns = [axis for axis in range(right.ndim) if axis not in (*summed_right, *batch_right)]

    def as_matrices(shape: tuple[int, ...], *groups: Sequence[int]) -> Function:
        order = [axis for group in groups for axis in group]
        sizes = [math.prod(shape[axis] for axis in group) for group in groups]
        return lambda x: x.transpose(order).reshape(sizes)

    first = as_matrices(left.shape, batch_left, rows, summed_left)
    second = as_matrices(right.shape, batch_right, summed_right, columns)
    is_long = math.prod(left.shape[axis] for axis in summed_left) > _LONGEST_PRODUCT
    multiply = partial(np.matmul, dtype=float if is_long and result.dtype.kind == "f" else None)
    return lambda x, y: multiply(first(x), second(y)).astype(result.dtype, copy=False).reshape(result.shape)


RULES: dict[str, Rule] = {
    "argmax": partial(_arg, np.argmax),
    "argmin": partial(_arg, np.argmin),
    "concatenate": lambda _, *, dimension: lambda *parts: np.concatenate(parts, dimension),
    "cumprod": partial(_accumulate, np.multiply),
    "cumsum": partial(_accumulate, np.add),
    "dot_general": _dot,
    "iota": _iota,
    "pad": _pad,
    "reduce_and": partial(_reduce, np.bitwise_and),
    "reduce_max": partial(_reduce, np.maximum),
    "reduce_min": partial(_reduce, np.minimum),
    "reduce_or": partial(_reduce, np.bitwise_or),
    "reduce_prod": partial(_reduce, np.multiply),
    "reduce_sum": partial(_reduce, np.add),
    "reshape": lambda equation, *, new_sizes: _reshape(equation),
    "rev": lambda _, *, dimensions: partial(np.flip, axis=dimensions),
    "slice": _slice,
    "split": _split,
    "squeeze": lambda equation, *, dimensions: _reshape(equation),
    "stack": lambda _, *, axis: lambda *parts: np.stack(parts, axis),
    "transpose": lambda _, *, permutation: lambda x: x.transpose(permutation),
    "unstack": lambda _, *, axis: lambda x: list(np.moveaxis(x, axis, 0)),
}
