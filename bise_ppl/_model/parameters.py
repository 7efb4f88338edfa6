"""Whether a distribution's parameters are valid. NumPyro does not check under `jit`."""

from collections.abc import Iterator
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from numpyro import distributions as dist
from numpyro.distributions import Distribution, constraints
from numpyro.distributions.constraints import Constraint

from bise_ppl._errors import BiseError
from bise_ppl._jaxpr.versions import is_traced
from bise_ppl._model import elements, supports
from bise_ppl._types import Array, Mask, Shape

# A sum of probabilities may round to a little over one. This is about eight units in float32's last place.
_ROUNDING = 1e-6


class _Parameter(NamedTuple):
    """A parameter with its constraint. It is `aligned` if it has the outermost distribution's batch axes."""

    description: str
    constraint: Constraint
    value: Array
    aligned: bool


def _inside(fn: Distribution) -> list[Distribution]:
    held = (value if isinstance(value, list | tuple) else [value] for value in vars(fn).values())
    return [part for values in held for part in values if isinstance(part, dist.Distribution)]


def parts(fn: Distribution) -> list[Distribution]:
    """A distribution, and all that it is built from."""
    return [fn, *(part for inner in _inside(fn) for part in parts(inner))]


def _parameters(fn: Distribution, aligned: bool = True) -> Iterator[_Parameter]:
    """The parameters of a distribution, and of those inside it."""
    for name, constraint in fn.arg_constraints.items():
        # We check only the parameters that a distribution stores, since the others are derived from those. A
        # copula stores none, so its `correlation_cholesky` is read as an attribute.
        value = getattr(fn, name) if name == "correlation_cholesky" else vars(fn).get(name)
        if name == "logits" and value is not None and isinstance(fn, dist.CategoricalLogits):
            # A logit of -inf is the usual way to rule a category out, so it must pass the check.
            value = jnp.where(value == -jnp.inf, 0.0, value)
        if value is not None and not constraints.is_dependent(constraint):
            yield _Parameter(f"the {name} of {type(fn).__name__}", constraint, value, aligned)
    for part in _inside(fn):
        yield from _parameters(part, aligned and part.batch_shape == fn.batch_shape)


def are_valid(fn: Distribution) -> Array:
    """Whether every parameter meets its constraint exactly."""
    checks = [jnp.all(each.constraint(jnp.asarray(each.value))) for each in _parameters(fn)]
    inner = supports.base(fn)
    if isinstance(inner, dist.Uniform):
        checks.append(jnp.all(inner.low < inner.high))
    return jnp.array(checks, bool).all()


def fractional_counts(fn: Distribution) -> list[Array]:
    """The traced parameters that should be whole numbers but are floats. A sampler does not round them."""
    values = [each.value for each in _parameters(fn) if each.constraint.is_discrete and is_traced(each.value)]
    return [value for value in values if jnp.issubdtype(value.dtype, jnp.floating)]


def _breaches(constraint: Constraint, value: Array) -> Iterator[Array]:
    """A mask for each way to break `constraint`, true where `value` breaks it by more than rounding.

    A matrix that is not positive definite needs no test: its Cholesky factor, and so the density, is NaN.
    """
    xp, allowed = jnp if is_traced(value) else np, supports.describe(constraint)
    value, kind, slack = xp.asarray(value), allowed.kind, supports.STORED_DIGITS
    outside = supports.past_bounds(allowed, value, _ROUNDING)
    if not isinstance(outside, bool):
        yield outside
    if kind == "simplex":
        yield xp.abs(value.sum(axis=-1, keepdims=True) - 1) > slack
    if kind == "ordered":
        yield xp.diff(value, axis=-1) < 0
    if kind in supports.SYMMETRIC or kind.endswith("Cholesky"):
        stray = value - value.mT if kind in supports.SYMMETRIC else xp.triu(value, 1)
        yield xp.abs(stray) > slack * xp.abs(value).max(axis=(-2, -1), keepdims=True, initial=0)
    if kind in ("CorrMatrix", "CorrCholesky"):
        variances = value * (np.eye(value.shape[-1], dtype=bool) if kind == "CorrMatrix" else value)
        yield xp.abs(variances.sum(axis=-1, keepdims=True) - 1) > slack


def check(name: str, fn: Distribution, shape: Shape, *, masked: bool) -> Mask:
    """Which of a site's elements, of `shape`, have a parameter out of range. Plain False if none can.

    A parameter that is not traced raises an error if it is out of range. The exception is an array at a
    `masked` site, whose bad values may only be padding for the masked elements.
    """
    invalid: Mask = False
    for description, constraint, value, aligned in _parameters(fn):
        for breach in _breaches(constraint, value):
            breach = breach.any(axis=tuple(range(-min(constraint.event_dim, breach.ndim), 0)))
            padding = masked and breach.size > 1
            if not is_traced(breach) and not breach.any():
                continue
            if not is_traced(breach) and not padding:
                raise BiseError(f"{description} at the site {name!r} is out of range")
            if aligned and elements.broadcasts(breach.shape, shape):
                invalid = invalid | breach
            elif not padding:
                invalid = invalid | jnp.any(breach)
    return invalid
