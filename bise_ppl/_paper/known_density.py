"""Log densities of NumPyro distributions, with the checks that `log_prob` skips under `jit`."""

import jax.numpy as jnp
import numpyro.distributions as dist
from numpyro.distributions import Distribution, transforms
from numpyro.distributions.util import sum_rightmost

from bise_ppl._model.private import mask_of
from bise_ppl.core.estimators import Array


def has_density_of(distribution: Distribution, kind: type[Distribution]) -> bool:
    """Whether `distribution` uses the `log_prob` of the class `kind`, and has not overridden it."""
    return type(distribution).log_prob is kind.log_prob


def is_bijected(distribution: Distribution) -> bool:
    """Whether this is a base distribution seen through one-to-one transforms."""

    def folds(transform: transforms.Transform) -> bool:
        parts = getattr(transform, "parts", ())
        return isinstance(transform, transforms.AbsTransform) or any(map(folds, parts))

    return has_density_of(distribution, dist.TransformedDistribution) and not any(
        map(folds, distribution.transforms)
    )


def log_density(distribution: Distribution, value: Array) -> Array:
    """`log_prob`, and `-inf` outside the support whether or not NumPyro's validation is on."""
    inside = _in_support(distribution, value)
    if distribution.support is not None and distribution.is_discrete:
        value = value.astype(int)
    return jnp.where(inside, distribution.log_prob(value), -jnp.inf)


def _in_support(distribution: Distribution, value: Array) -> Array:
    if isinstance(distribution, dist.MaskedDistribution):
        return _in_support(distribution.base_dist, value) | ~mask_of(distribution)
    if isinstance(distribution, dist.Independent | dist.ExpandedDistribution):
        base = distribution.base_dist
        outside = ~_in_support(base, value)
        return sum_rightmost(outside, distribution.event_dim - base.event_dim) == 0
    if distribution.support is None:
        return jnp.ones(value.shape[: value.ndim - distribution.event_dim], bool)
    inside = jnp.asarray(distribution.support(value))
    inside = sum_rightmost(~inside, distribution.event_dim - distribution.support.event_dim) == 0
    if type(distribution) is dist.TransformedDistribution:
        # The declared support is the last transform's whole codomain, which the base may not fill.
        for transform in reversed(distribution.transforms):
            value = transform.inv(value)
        inside &= _in_support(distribution.base_dist, value)
    return inside
