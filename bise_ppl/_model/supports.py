"""What a distribution allows of its values, whether or not NumPyro's validation is on."""

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from numpyro import distributions as dist
from numpyro.distributions import Distribution, constraints, transforms
from numpyro.distributions.constraints import Constraint

from bise_ppl._types import Array, Mask, Shape

# A bound is one end of a support. It is None where the support is unbounded on that side.
Bound = Array | float | None

_WRAPPERS = (dist.ExpandedDistribution, dist.Independent, dist.MaskedDistribution)
# The value of a censored distribution is a censoring limit, which may lie anywhere, so no bounds apply to it.
# The classes are found by name because NumPyro 0.19 has none of them.
_CENSORED = tuple(kind for name, kind in vars(dist).items() if name.endswith("CensoredDistribution"))
_MONOTONE = (
    transforms.AffineTransform,
    transforms.ExpTransform,
    transforms.PowerTransform,
    transforms.SigmoidTransform,
    transforms.SoftplusTransform,
)
# Files keep a limited number of digits, so a stored draw may miss a constraint such as "sums to one" by this
# much. CmdStan writes six digits, so this leaves room for sums of a thousand elements.
STORED_DIGITS = 1e-3
# The kinds of support whose values are symmetric matrices.
SYMMETRIC = ("PositiveDefinite", "PositiveSemiDefinite", "CorrMatrix")


class Support(NamedTuple):
    """A support's kind, and its bounds or None. Two supports of one kind differ only in their bounds."""

    kind: str
    lower: Bound
    upper: Bound


def _unwrapped(constraint: Constraint) -> Constraint:
    while isinstance(constraint, constraints.independent):
        constraint = constraint.base_constraint
    return constraint


def describe(constraint: Constraint) -> Support:
    """The kind and bounds of a NumPyro constraint."""
    constraint = _unwrapped(constraint)
    lower, upper = getattr(constraint, "lower_bound", None), getattr(constraint, "upper_bound", None)
    named = {
        type(constraints.real): Support("interval", None, None),
        type(constraints.boolean): Support("integer", 0, 1),
        type(constraints.simplex): Support("simplex", 0.0, None),
        # This constraint's `upper_bound` is the total count of each row. It does not line up with the
        # elements, so it is not used as their bound.
        constraints.multinomial: Support("multinomial", 0, None),
        type(constraints.ordered_vector): Support("ordered", None, None),
        type(constraints.positive_ordered_vector): Support("ordered", 0.0, None),
    }
    if type(constraint) in named:
        return named[type(constraint)]
    if lower is None and upper is None:
        return Support(type(constraint).__name__.strip("_"), None, None)
    return Support("integer" if constraint.is_discrete else "interval", lower, upper)


def contains(outer: str, inner: str) -> bool:
    """Whether a support of kind `inner` can lie in one of kind `outer`, under the same measure."""
    return outer == inner or (outer, inner) == ("interval", "ordered")


def layers(fn: Distribution) -> Iterator[Distribution]:
    """A distribution, then each one that it wraps with `expand`, `to_event` or `mask`."""
    yield fn
    while isinstance(fn, _WRAPPERS):
        fn = fn.base_dist
        yield fn


def base(fn: Distribution) -> Distribution:
    """The distribution inside all the `expand`, `to_event` and `mask` wrappers."""
    return list(layers(fn))[-1]


def by_element(fn: Distribution) -> Distribution:
    """The distribution of `fn`'s independent elements, without any `expand`, `to_event` or `mask`.

    An `ImproperUniform` whose support bounds each value separately is split into single values.
    """
    inner = base(fn)
    if (
        isinstance(inner, dist.ImproperUniform)
        and inner.event_dim
        and not _unwrapped(inner.support).event_dim
    ):
        return dist.ImproperUniform(_unwrapped(inner.support), inner.shape(), (), validate_args=False)
    return inner


def stand_in(fn: Distribution, value: Array, batch_shape: Shape) -> Array:
    """A value like `value` inside the support, or `value` itself if NumPyro knows of none."""
    with suppress(NotImplementedError):
        return fn.support.feasible_like(jnp.broadcast_to(value, batch_shape + fn.event_shape))
    return value


def is_masked(fn: Distribution) -> bool:
    """Whether a mask may hide part of the distribution."""
    return any(isinstance(layer, dist.MaskedDistribution) for layer in layers(fn))


def _true_support(fn: Distribution) -> Support:
    """The declared support, or the narrower one of a bounded distribution under monotone transforms."""
    declared, inner = describe(fn.support), base(fn)
    if isinstance(inner, _CENSORED):
        return declared._replace(lower=None, upper=None)
    if type(inner) is not dist.TransformedDistribution or not all(
        isinstance(transform, _MONOTONE) for transform in inner.transforms
    ):
        return declared
    kind, lower, upper = _true_support(inner.base_dist)
    if kind != "interval" or (lower is None and upper is None):
        return declared
    ends = [-np.inf if lower is None else lower, np.inf if upper is None else upper]
    for transform in inner.transforms:
        ends = [transform(jnp.asarray(end, float)) for end in ends]
    return Support(kind, jnp.minimum(*ends), jnp.maximum(*ends))


def support_of(fn: Distribution, value: Array, stacked: bool) -> Support:
    """A site's support, with bounds that broadcast against its value.

    `stacked` says that the site came out of `scan`, so its bounds have a first axis for the steps.
    """
    if not stacked:
        return _true_support(fn)
    kind, *bounds = _true_support(fn) if isinstance(base(fn), _CENSORED) else describe(fn.support)
    for at, bound in enumerate(bounds):
        if bound is not None and 0 < jnp.ndim(bound) < jnp.ndim(value):
            bounds[at] = jnp.expand_dims(bound, tuple(range(1, 1 + jnp.ndim(value) - jnp.ndim(bound))))
    return Support(kind, *bounds)


def past_bounds(support: Support, value: Array, slack: float = 0.0) -> Mask:
    """Which elements lie past a bound. The bounds count as inside, since float32 rounds onto them."""
    below = False if support.lower is None else value < support.lower
    if support.upper is None:
        return below
    # A slack of 0.0 is not added, because that would turn an integer bound into a float, which may round.
    return below | (value > (support.upper + slack if slack else support.upper))


def is_outside(fn: Distribution, value: Array, stacked: bool, where: Mask = True) -> Mask:
    """Which of a site's events have an element outside the support. Plain False if none can.

    Only the elements at which `where` is true are checked.
    """
    support, value = support_of(fn, value, stacked), jnp.asarray(value)
    outside = past_bounds(support, value)
    if support.kind == "ordered":
        outside |= (jnp.diff(value, axis=-1) < 0).any(axis=-1, keepdims=True)
    if outside is False or where is False:
        return False
    return jnp.any(outside if where is True else outside & where, axis=tuple(range(-fn.event_dim, 0)))


def onto_support(fn: Distribution, value: Array) -> Array:
    """Project `value` back onto a support with an equality constraint, such as a simplex, after rounding.

    A draw that was kept in float32, or to six digits, misses the constraint by enough that NumPyro's
    validation would reject it in float64.
    """
    support = _unwrapped(fn.support)
    kind, axes = describe(support).kind, tuple(range(-getattr(support, "event_dim", 0), 0))
    if kind == "simplex":
        exact = value / value.sum(axis=-1, keepdims=True)
    elif kind in ("CorrCholesky", "Sphere"):
        exact = value / jnp.linalg.norm(value, axis=-1, keepdims=True)
    elif kind in SYMMETRIC:
        exact = (value + value.mT) / 2
        exact = jnp.where(np.eye(value.shape[-1], dtype=bool), 1, exact) if kind == "CorrMatrix" else exact
    elif kind == "ZeroSum":
        exact = value
        for axis in axes:
            exact = exact - exact.mean(axis=axis, keepdims=True)
    else:
        return value
    size = jnp.abs(value).max(axis=axes, keepdims=True)
    return jnp.where(jnp.abs(exact - value) <= STORED_DIGITS * (1 + size), exact, value)


def is_real(constraint: Constraint) -> bool:
    """Whether a support is unconstrained."""
    kind, lower, upper = describe(constraint)
    return kind == "interval" and lower is None and upper is None
