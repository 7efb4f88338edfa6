"""What a value is made of: which latent inputs, which data, and how those came together."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from bise_ppl._jaxpr.equations import dtype_of, shape_of
from bise_ppl._jaxpr.flow import Analysis

# These steps only move, repeat or add up the values of one array.
_REARRANGING = frozenset(
    {"broadcast_in_dim", "reshape", "squeeze", "transpose", "rev", "slice", "dynamic_slice", "gather"}
    | {"copy", "convert_element_type", "stop_gradient", "neg", "cumsum", "reduce_sum"}
    | {"split", "unstack", "tile"}
)
# These steps take each value of their result from one of several arrays.
_MERGING = frozenset(
    {"concatenate", "stack", "pad", "select_n", "dynamic_update_slice", "scatter", "scatter-add"}
)
_SUMS = frozenset({"add", "sub", "add_any"})
_PRODUCTS = frozenset({"mul", "dot_general", "div"})
# A model uses these steps to turn an unconstrained value into a positive scale.
_TO_POSITIVE = frozenset({"exp", "exp2", "abs", "square", "logistic"})
# For each of these steps, the slice picks the operands that hold values. The other operands are indices, or
# the condition of a `where`.
_VALUES = {
    "gather": slice(1),
    "dynamic_slice": slice(1),
    "dynamic_update_slice": slice(2),
    "scatter": slice(0, 3, 2),
    "scatter-add": slice(0, 3, 2),
    "select_n": slice(1, None),
}


@dataclass(frozen=True)
class Origin:
    """What a value is computed from, and how.

    *Standard draws* are latent inputs that may be the `z` of a non-centred `mu + tau * z`.

    Attributes
    ----------
    latents
        The latent inputs on which it depends.
    data
        The size of the largest array of unequal constants that enters it element by element, or 0.
    tables
        Whether unequal constants enter it as indices, a condition, or a matrix that multiplies latent values.
    zero
        Whether it is 0 whatever the inputs.
    varies
        Whether latent inputs reach it other than through comparisons and integers.
    coupled
        Whether latent inputs interact in it, so that it is not a sum of functions of one input each.
    fillers
        The latent inputs whose values were placed among data by a `where`, a scatter or the like.
    summed
        Whether latent values were added up along an axis.
    unscaled
        The inputs of standard draws in which it is linear, and that have not yet been multiplied by a scale.
    used
        The inputs of standard draws that reach it in any other way before they meet a scale.
    scale_size
        If it is proportional to a latent scale, how many values that scale has. Otherwise infinite.
    """

    latents: frozenset[str] = frozenset()
    data: int = 0
    tables: bool = False
    zero: bool = False
    varies: bool = False
    coupled: bool = False
    fillers: frozenset[str] = frozenset()
    summed: bool = False
    unscaled: frozenset[str] = frozenset()
    used: frozenset[str] = frozenset()
    scale_size: float = math.inf

    def as_table(self) -> "Origin":
        """The origin that this value contributes when it is used as indices, a condition or a matrix."""
        tables = self.tables or self.data > 0
        return Origin(self.latents, tables=tables, zero=True, used=self.used | self.unscaled)


@dataclass(frozen=True)
class Origins(Analysis[Origin]):
    """Finds each value's `Origin`.

    For each input of standard draws, `largest_scale` is the most values that a latent multiplier may have and
    still count as the scale of those draws.
    """

    largest_scale: Mapping[str, int]

    def constant(self, value: object) -> Origin:
        """An array counts as data if its values differ."""
        if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
            return Origin()
        flat = np.ravel(np.asarray(value))
        if flat.size > 1 and (flat != flat[0]).any():
            return Origin(data=flat.size)
        return Origin(zero=not flat.any())

    def either(self, one: Origin, other: Origin) -> Origin:
        """The origin of a value that may be either of two values."""
        return Origin(
            latents=one.latents | other.latents,
            data=max(one.data, other.data),
            tables=one.tables or other.tables,
            zero=one.zero and other.zero,
            varies=one.varies or other.varies,
            coupled=one.coupled or other.coupled,
            fillers=one.fillers | other.fillers,
            summed=one.summed or other.summed,
            unscaled=one.unscaled | other.unscaled,
            used=one.used | other.used,
            scale_size=min(one.scale_size, other.scale_size),
        )

    def step(self, equation: JaxprEqn, operands: list[Origin]) -> Origin:
        """The origin of a step's results."""
        name, shape = equation.primitive.name, shape_of(equation.outvars[0])
        if not operands:
            return Origin()
        if name in _REARRANGING or name in _MERGING:
            origin = self._rearranged(name, operands)
        elif name in _SUMS:
            origin = self._sum(operands)
        elif name in _PRODUCTS:
            origin = self._product(name, *operands)
        else:
            origin = self._any_function(operands)
        if not jnp.issubdtype(dtype_of(equation.outvars[0]), jnp.inexact):
            return replace(origin, varies=False, scale_size=math.inf)
        if origin.latents and name in ("reduce_sum", "dot_general"):
            origin = replace(origin, summed=True)
        if origin.latents and name == "cholesky":
            # The Cholesky factor of an n × n covariance counts as n scales, one for each element of the
            # vector that it multiplies.
            return replace(origin, scale_size=shape[-1])
        if name in _SUMS and origin.data:
            # A residual such as `y - mu` is no scale, so an autoregression's coefficients stay unscaled.
            return replace(origin, scale_size=math.inf)
        is_of_a_scale = any(operand.scale_size < math.inf for operand in operands)
        if is_of_a_scale or (origin.latents and name in _TO_POSITIVE):
            return replace(origin, scale_size=min(origin.scale_size, math.prod(shape)))
        return origin

    def _rearranged(self, name: str, operands: list[Origin]) -> Origin:
        positions = range(len(operands))[_VALUES.get(name, slice(None))]
        values = [operands[at] for at in positions]
        indices = [operand.as_table() for at, operand in enumerate(operands) if at not in positions]
        origin = reduce(self.either, [*values, *indices])
        if any(value.data and not value.latents for value in values):
            # Latent values fill gaps in the data only if they are not themselves computed from data, as `y -
            # b` is, and are not added to the data by a scatter.
            fills = [value.latents for value in values if not value.data and name != "scatter-add"]
            fillers = origin.fillers.union(*fills)
            return replace(origin, fillers=fillers, scale_size=math.inf)
        return origin

    def _sum(self, operands: list[Origin]) -> Origin:
        origin = reduce(self.either, operands)
        summands = [operand for operand in operands if not operand.zero]
        if len(summands) < 2:
            return origin
        # Standard draws stay `unscaled` only if both summands depend on them. That happens in an
        # autoregression, which adds each draw to a multiple of the earlier draws and so is still linear in
        # them.
        unscaled = origin.unscaled & summands[0].latents & summands[1].latents
        used = origin.used | (origin.unscaled - unscaled)
        return replace(origin, unscaled=unscaled, used=used, scale_size=math.inf)

    def _product(self, name: str, left: Origin, right: Origin) -> Origin:
        zero = left.zero or (right.zero and name != "div")
        if name == "dot_general" and bool(left.latents) != bool(right.latents):
            left, right = (side if side.latents else side.as_table() for side in (left, right))
        if name == "div":
            right = replace(right, unscaled=frozenset(), used=right.used | right.unscaled)
        origin = self.either(left, right)
        unscaled = {
            draws
            for side, other in ((left, right), (right, left))
            for draws in side.unscaled
            if other.scale_size > self.largest_scale[draws]
        }
        is_linear = not right.latents or (not left.latents and name != "div")
        coupled = origin.coupled or (not is_linear and len(origin.latents) > 1)
        return replace(origin, zero=zero, coupled=coupled, unscaled=frozenset(unscaled))

    def _any_function(self, operands: list[Origin]) -> Origin:
        origin = reduce(self.either, operands)
        return replace(
            origin,
            zero=False,
            coupled=len(origin.latents) > 1,
            unscaled=frozenset(),
            used=origin.used | origin.unscaled,
            scale_size=math.inf,
        )
