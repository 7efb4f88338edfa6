"""Whether a distribution's parameters are valid. NumPyro does not check under `jit`."""

from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from numpyro import distributions as dist
from numpyro.distributions import constraints

from bise_ppl._errors import BiseError
from bise_ppl._jaxpr.versions import is_traced
from bise_ppl._model import supports

# A sum of probabilities may round to a little over one.
_ROUNDING = 1e-6


def _parameters(fn: Any) -> Iterator[tuple[str, Any, Any]]:
    """The parameters of a distribution and of those inside it: a description, a constraint and a value."""
    for name, constraint in fn.arg_constraints.items():
        value = vars(fn).get(name)
        if name == "logits" and value is not None and isinstance(fn, dist.CategoricalLogits):
            value = jnp.where(value == -jnp.inf, 0.0, value)  # The usual way to rule a category out.
        if value is not None and not constraints.is_dependent(constraint):
            yield f"the {name} of {type(fn).__name__}", constraint, value
    for held in vars(fn).values():
        for part in held if isinstance(held, list | tuple) else [held]:
            if isinstance(part, dist.Distribution):
                yield from _parameters(part)


def are_valid(fn: Any) -> Any:
    """Whether every parameter meets its constraint exactly."""
    checks = [jnp.all(constraint(jnp.asarray(value))) for _, constraint, value in _parameters(fn)]
    if isinstance(inner := supports.base(fn), dist.Uniform):
        checks.append(jnp.all(inner.low < inner.high))
    return jnp.array(checks, bool).all()


def check(name: str, fn: Any) -> Any:
    """Whether a traced parameter of the site `name` is out of range by more than rounding.

    A known one that is out of range is refused. Under a mask only the parameters that all events share are
    checked: the others may be padding.
    """
    invalid: Any = False
    for what, constraint, value in _parameters(fn):
        if supports.is_masked(fn) and np.size(value) > 1:
            continue
        allowed = supports.describe(constraint)
        if is_traced(value):
            outside = supports.past_bounds(allowed, value, _ROUNDING)
            invalid = invalid if outside is False else invalid | outside.any()
        elif np.any(supports.past_bounds(allowed, np.asarray(value), _ROUNDING)):
            raise BiseError(f"{what} at the site {name!r} is out of range")
    return invalid
