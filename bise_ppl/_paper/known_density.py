"""Log densities of NumPyro distributions, with the checks that `log_prob` skips under `jit`."""

from typing import Any

import jax.numpy as jnp
import numpyro.distributions as dist
from numpyro.distributions import constraints, transforms
from numpyro.distributions.util import sum_rightmost

from bise_ppl.core.estimators import Array

Distribution = Any


def has_density_of(distribution: Distribution, kind: type[Distribution]) -> bool:
    """Whether the density is `kind`'s own. A subclass with another `log_prob` is another distribution."""
    return type(distribution).log_prob is kind.log_prob


def is_bijected(distribution: Distribution) -> bool:
    """Whether this is a base distribution seen through one-to-one transforms."""

    def folds(transform: Any) -> bool:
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


def mask_of(distribution: Distribution) -> Array:
    """Which factors count. NumPyro has no public name for the mask."""
    return jnp.asarray(distribution._mask if isinstance(distribution, dist.MaskedDistribution) else True)


def has_valid_parameters(distribution: Distribution) -> Array:
    """Whether every parameter meets its constraint, in this distribution and in those that it wraps."""
    valid = jnp.asarray(True)
    for name, constraint in distribution.arg_constraints.items():
        value = vars(distribution).get(name)
        if value is None or constraints.is_dependent(constraint):
            continue
        value = jnp.asarray(value)
        if name == "logits" and isinstance(distribution, dist.CategoricalLogits):
            value = jnp.where(value == -jnp.inf, 0.0, value)  # The usual way to forbid an action.
        valid &= jnp.all(constraint(value))
    if isinstance(distribution, dist.Uniform):
        valid &= jnp.all(distribution.low < distribution.high)
    for value in vars(distribution).values():
        for part in value if isinstance(value, list | tuple) else [value]:
            if isinstance(part, dist.Distribution):
                valid &= has_valid_parameters(part)
    return valid
