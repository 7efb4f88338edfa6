"""A distribution of independent values, in which some elements follow a different distribution."""

import jax
import jax.numpy as jnp
from numpyro import distributions as dist
from numpyro.distributions import constraints, transforms

from bise_ppl._model import supports
from bise_ppl._types import Array


class _Bounds(constraints.Constraint):
    """Bounds for each element. Unlike those of NumPyro's `interval`, any may be infinite."""

    def __init__(self, lower_bound: Array, upper_bound: Array, is_discrete: bool = False) -> None:
        self.lower_bound, self.upper_bound, self.is_discrete = lower_bound, upper_bound, is_discrete

    def __call__(self, value: Array) -> Array:
        return (self.lower_bound <= value) & (value <= self.upper_bound)

    def feasible_like(self, prototype: Array) -> Array:
        zeros = jnp.zeros(jnp.shape(prototype))
        return (
            jnp.clip(zeros, self.lower_bound, self.upper_bound)
            if self.is_discrete
            else _IntoBounds(self)(zeros)
        )

    def tree_flatten(self) -> tuple[tuple[object, ...], object]:
        names = ("lower_bound", "upper_bound")
        return (self.lower_bound, self.upper_bound), (names, {"is_discrete": self.is_discrete})


class _IntoBounds(transforms.Transform):
    """For each element a sigmoid, an exponential or the identity, by how many of its bounds are finite."""

    def __init__(self, bounds: _Bounds) -> None:
        self.bounds = bounds

    @property
    def codomain(self) -> _Bounds:
        return self.bounds

    def _parts(self) -> tuple[Array, Array, Array, Array]:
        """Which elements have two finite bounds, which have one, and the map's final shift and scale."""
        lower, upper = self.bounds.lower_bound, self.bounds.upper_bound
        below, above = jnp.isfinite(lower), jnp.isfinite(upper)
        shift = jnp.where(below, lower, jnp.where(above, upper, 0.0))
        scale = jnp.where(above, jnp.where(below, upper - shift, -1.0), 1.0)
        return below & above, below ^ above, shift, scale

    def __call__(self, x: Array) -> Array:
        two, one, shift, scale = self._parts()
        # The inner `where` keeps `exp` from overflowing at elements that do not use it. An overflow there
        # would make the gradient NaN, even though the value is discarded.
        return shift + scale * jnp.select([two, one], [jax.nn.sigmoid(x), jnp.exp(jnp.where(one, x, 0.0))], x)

    def _inverse(self, y: Array) -> Array:
        two, one, shift, scale = self._parts()
        unit = (y - shift) / scale
        return jnp.select([two, one], [jax.scipy.special.logit(unit), jnp.log(unit)], y)

    def log_abs_det_jacobian(self, x: Array, y: Array, intermediates: None = None) -> Array:
        two, one, _, scale = self._parts()
        of_sigmoid = jnp.log(jnp.abs(scale)) + jax.nn.log_sigmoid(x) + jax.nn.log_sigmoid(-x)
        return jnp.select([two, one], [of_sigmoid, x], 0.0)

    def tree_flatten(self) -> tuple[tuple[object, ...], object]:
        return (self.bounds,), (("bounds",), {})


dist.biject_to.register(_Bounds, _IntoBounds)


class Patched(dist.Distribution):
    """The `chosen` elements follow `patch`, and the others follow `rest`. Both have scalar events."""

    pytree_data_fields = ("rest", "patch", "chosen", "support")
    # `Distribution.support` is a read-only property. It is overridden here so that `__init__` can set it.
    support: _Bounds | None = None

    def __init__(self, rest: dist.Distribution, patch: dist.Distribution, chosen: Array) -> None:
        self.rest, self.patch, self.chosen = rest, patch, jnp.asarray(chosen)
        sides = [supports.support_of(fn, chosen, stacked=False) for fn in (patch, rest)]
        lower = jnp.where(chosen, *(-jnp.inf if side.lower is None else side.lower for side in sides))
        upper = jnp.where(chosen, *(jnp.inf if side.upper is None else side.upper for side in sides))
        self.support = _Bounds(jnp.asarray(lower, float), jnp.asarray(upper, float), rest.support.is_discrete)
        super().__init__(jnp.shape(chosen), validate_args=False)

    def sample(self, key: Array, sample_shape: tuple[int, ...] = ()) -> Array:
        pairs = zip((self.patch, self.rest), jax.random.split(key), strict=True)
        patched, rest = (fn.expand(self.batch_shape).sample(own_key, sample_shape) for fn, own_key in pairs)
        return jnp.where(self.chosen, patched, rest)

    def log_prob(self, value: Array) -> Array:
        # An extra first axis means that `scan` has stacked the distributions of its steps.
        if self.chosen.ndim > len(self.batch_shape):
            return jax.vmap(Patched.log_prob)(self, value)

        def at(fn: dist.Distribution, where: Array) -> Array:
            return fn.log_prob(jnp.where(where, value, fn.support.feasible_like(value)))

        return jnp.where(self.chosen, at(self.patch, self.chosen), at(self.rest, ~self.chosen))
