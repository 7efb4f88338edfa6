"""Some elements of a traced function's result, at a cost that does not grow with the rest of it.

Where a step acts on each element or row separately, it is applied to just the wanted parts of its operands.
At any other step the whole array is computed and indexed, which is always right. A row here is a slice along
an array's first axis.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal

from bise_ppl._jaxpr.equations import CALLS, Atom, Body, apply, bodies, dtype_of, shape_of
from bise_ppl._types import Array

# An index holds an array of positions for each axis. Those arrays broadcast against each other.
Index = tuple[Any, ...]

_ELEMENTWISE = (
    {"add", "sub", "mul", "div", "rem", "neg", "pow", "integer_pow", "square", "sqrt", "rsqrt", "abs", "sign"}
    | {"exp", "expm1", "log", "log1p", "logistic", "tanh", "sin", "cos", "sinpi", "erf", "erfc", "polynomial"}
    | {"lgamma", "digamma", "igamma", "igammac", "bessel_i0e", "bessel_i1e", "floor", "ceil", "round"}
    | {"eq", "ne", "lt", "le", "gt", "ge", "and", "or", "xor", "not", "is_finite", "max", "min", "clamp"}
    | {"select_n", "convert_element_type", "bitcast_convert_type", "copy", "stop_gradient"}
    | {"shift_left", "shift_right_arithmetic", "shift_right_logical"}
)
# For each step that joins arrays, this gives the name of the parameter that holds its axis.
_JOINS = {"concatenate": "dimension", "stack": "axis"}
_REDUCTIONS: dict[str, Callable[..., Array]] = {
    "reduce_sum": jnp.sum,
    "reduce_max": jnp.max,
    "reduce_and": jnp.all,
    "reduce_or": jnp.any,
}


class _Value:
    """An array, with the step that made it and that step's operands."""

    def __init__(self, whole: Array, equation: Any = None, operands: Sequence["_Value"] = ()) -> None:
        self.whole, self.equation, self.operands = whole, equation, operands
        self._picked: dict[tuple[int, ...], tuple[Index, Array]] = {}

    def at(self, index: Index) -> Array:
        """The elements at `index`. An axis of length one broadcasts."""
        index = tuple(0 if size == 1 else at for size, at in zip(jnp.shape(self.whole), index, strict=False))
        key = tuple(map(id, index))
        if key not in self._picked:
            self._picked[key] = index, self._pick(index)
        return self._picked[key][1]

    def _pick(self, index: Index) -> Array:
        name = self.equation.primitive.name if self.equation is not None and index else ""
        if name in _ELEMENTWISE and all(jnp.ndim(each.whole) in (0, len(index)) for each in self.operands):
            return apply(self.equation, jnp.broadcast_arrays(*(each.at(index) for each in self.operands)))[0]
        if name == "broadcast_in_dim":
            return self.operands[0].at(
                tuple(index[axis] for axis in self.equation.params["broadcast_dimensions"])
            )
        if name == "slice" and self.equation.params["strides"] is None:
            starts = zip(index, self.equation.params["start_indices"], strict=True)
            return self.operands[0].at(tuple(at + start if start else at for at, start in starts))
        if name == "squeeze" or (name == "reshape" and self.equation.params["dimensions"] is None):
            flat = jnp.ravel_multi_index(index, self.whole.shape, mode="clip")
            return self.operands[0].at(jnp.unravel_index(flat, jnp.shape(self.operands[0].whole)))
        if name in _REDUCTIONS and not self.equation.params["axes"]:
            return self.operands[0].at(index)
        if name in _REDUCTIONS and self.equation.params["axes"] == (len(index),):
            return self._reduced(_REDUCTIONS[name], index)
        if name in ("dot_general", "gather") and any(_has_rows(self.equation)):
            return self._from_rows(_has_rows(self.equation), index)
        if name in _JOINS and self.equation.params[_JOINS[name]] > 0:
            return self._from_rows([True] * len(self.operands), index)
        return jnp.asarray(self.whole)[index]

    def _reduced(self, reduce: Callable[..., Array], index: Index) -> Array:
        last = np.arange(self.operands[0].whole.shape[-1])
        values = self.operands[0].at((*(jnp.asarray(at)[..., None] for at in index), last))
        return reduce(jnp.broadcast_to(values, jnp.broadcast_shapes(jnp.shape(values), last.shape)), axis=-1)

    def _rows(self, positions: Array) -> Array:
        """The whole rows at `positions`, stacked along a first axis."""
        shape = jnp.shape(self.whole)[1:]
        first = positions.reshape(-1, *[1] * len(shape))
        return jnp.broadcast_to(self.at((first, *np.ix_(*map(np.arange, shape)))), (len(positions), *shape))

    def _from_rows(self, sliced: Sequence[bool], index: Index) -> Array:
        """The elements at `index`, from applying the step to only the rows that `index` names.

        `sliced` says which operands are cut down to those rows. The others are used whole.
        """
        positions, shape = jnp.ravel(index[0]), jnp.shape(index[0])
        pairs = zip(self.operands, sliced, strict=True)
        (rows,) = apply(self.equation, [each._rows(positions) if cut else each.whole for each, cut in pairs])
        return rows[(np.arange(len(rows)).reshape(shape), *index[1:])] if index[1:] else rows.reshape(shape)


def _has_rows(equation: JaxprEqn) -> tuple[bool, bool]:
    """For each operand of a `dot_general` or a `gather`, whether its rows match the result's rows."""
    numbers = equation.params["dimension_numbers"]
    first_rank, second_rank = (len(shape_of(operand)) for operand in equation.invars)
    if equation.primitive.name == "dot_general":
        (contracted, _), (batch, _) = numbers
        return first_rank > 0 and not batch and 0 not in contracted, False
    if 0 in numbers.offset_dims or second_rank < 2:
        return False, False
    if not numbers.operand_batching_dims:
        return False, True
    paired = tuple(numbers.operand_batching_dims) == tuple(numbers.start_indices_batching_dims) == (0,)
    return paired, paired


def _values(closed: Body, arguments: Sequence[_Value]) -> list[_Value]:
    body = getattr(closed, "jaxpr", closed)
    constants = map(_Value, getattr(closed, "consts", ()))
    known = dict(zip([*body.constvars, *body.invars], [*constants, *arguments], strict=True))

    def read(variable: Atom) -> _Value:
        dtype = dtype_of(variable)
        return _Value(np.asarray(variable.val, dtype)) if isinstance(variable, Literal) else known[variable]

    for equation in body.eqns:
        operands = list(map(read, equation.invars))
        if equation.primitive.name in CALLS:
            results = _values(bodies(equation)[0], operands)
        else:
            wholes = apply(equation, [operand.whole for operand in operands])
            results = [_Value(whole, equation, operands) for whole in wholes]
        known.update(zip(equation.outvars, results, strict=True))
    return list(map(read, body.outvars))


def pick(function: Callable[[], object], positions: Array) -> Array:
    """The elements at flat `positions` of the single array that `function` returns.

    The whole array is traced too, so this saves work only inside a `Graph`, which drops unused steps.
    """
    (result,) = _values(jax.make_jaxpr(function)(), [])
    return jnp.broadcast_to(result.at(jnp.unravel_index(positions, jnp.shape(result.whole))), positions.shape)
