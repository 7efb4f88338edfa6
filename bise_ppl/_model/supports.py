"""What a distribution allows of its values and parameters. NumPyro checks neither under `jit`."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import distributions as dist
from numpyro.distributions import constraints

from bise_ppl._errors import BiseError

_WRAPPERS = (dist.ExpandedDistribution, dist.Independent, dist.MaskedDistribution)


class Support(NamedTuple):
    """A support's bounds, or None where there is none, and its kind: two of one kind differ in bounds alone."""

    kind: str
    lower: Any
    upper: Any


def describe(constraint: Any) -> Support:
    """The kind and bounds of a NumPyro constraint."""
    while isinstance(constraint, constraints.independent):
        constraint = constraint.base_constraint
    lower, upper = getattr(constraint, "lower_bound", None), getattr(constraint, "upper_bound", None)
    named = {
        type(constraints.real): Support("interval", None, None),
        type(constraints.boolean): Support("integer", 0, 1),
        type(constraints.simplex): Support("simplex", 0.0, None),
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


def layers(fn: Any) -> Iterator[Any]:
    """A distribution, then each one that it wraps with `expand`, `to_event` or `mask`."""
    yield fn
    while isinstance(fn, _WRAPPERS):
        fn = fn.base_dist
        yield fn


def base(fn: Any) -> Any:
    """The distribution under all of those wrappers."""
    return list(layers(fn))[-1]


def is_masked(fn: Any) -> bool:
    """Whether a mask may hide part of the distribution."""
    return any(isinstance(layer, dist.MaskedDistribution) for layer in layers(fn))


def support_of(fn: Any, value: Any, stacked: bool) -> Support:
    """A site's support, with bounds that broadcast against its value. `scan` stacks them on a first axis."""
    kind, *bounds = describe(fn.support)
    for at, bound in enumerate(bounds):
        if stacked and bound is not None and 0 < jnp.ndim(bound) < jnp.ndim(value):
            bounds[at] = jnp.expand_dims(bound, tuple(range(1, 1 + jnp.ndim(value) - jnp.ndim(bound))))
    return Support(kind, *bounds)


def _outside(support: Support, value: Any) -> Any:
    """Bounds count as inside, since float32 rounds onto them."""
    below = support.lower is not None and value < support.lower
    return below | (support.upper is not None and value > support.upper)


def is_outside(fn: Any, value: Any, stacked: bool) -> Any:
    """Which of a site's events lie outside its support: an array, or plain False if none can."""
    support = support_of(fn, value, stacked)
    outside = _outside(support, jnp.asarray(value))
    if support.kind == "ordered":
        outside |= (jnp.diff(value, axis=-1) < 0).any(axis=-1, keepdims=True)
    return outside is not False and jnp.any(outside, axis=tuple(range(-fn.event_dim, 0)))


def is_invalid(name: str, fn: Any) -> Any:
    """Whether a traced parameter is out of range. A known one that is out of range is refused."""
    invalid: Any = False
    while fn is not None:
        for parameter, constraint in fn.arg_constraints.items():
            value = vars(fn).get(parameter)
            if value is None or constraints.is_dependent(constraint):
                continue
            if not isinstance(value, jax.core.Tracer):
                if np.any(_outside(describe(constraint), np.asarray(value))):
                    raise BiseError(
                        f"the {parameter} of {type(fn).__name__} at the site {name!r} is out of range"
                    )
            elif (outside := _outside(describe(constraint), value)) is not False:
                invalid |= outside.any()
        fn = getattr(fn, "base_dist", None)
    return invalid


def is_real(constraint: Any) -> bool:
    """Whether a support is unconstrained."""
    kind, lower, upper = describe(constraint)
    return kind == "interval" and lower is None and upper is None
