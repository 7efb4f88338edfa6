"""A distribution's parameters by name, and a copy of it with some of them changed.

The copy is made by calling constructors again. Setting an attribute would not do, since many families keep
values that they derived from their parameters, as `HalfCauchy` keeps a `Cauchy`.
"""

import functools
import inspect
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np
from numpyro import distributions as dist
from numpyro.distributions.transforms import AffineTransform

from bise_ppl._jaxpr.versions import is_traced
from bise_ppl._model import supports
from bise_ppl._types import Array

# A `Part` is a distribution, or an affine transform inside a distribution.
Part: TypeAlias = dist.Distribution | AffineTransform
# A path leads from a distribution to a value inside it. Each step is the name of a constructor's argument, or
# a position in a list.
Path = tuple[str | int, ...]

# These arguments are alternative ways to specify the same matrix. A constructor accepts exactly one of them,
# so by default a copy is given the first that the family stores.
_ALTERNATIVES = (
    "scale_tril",
    "covariance_matrix",
    "precision_matrix",
    "scale_matrix",
    "rate_matrix",
    "covariance_row",
    "covariance_rfft",
)
# These optional arguments repeat what another argument specifies, so a copy is made without them.
_REDUNDANT = ("weighted_correlation", "correlation_matrix")
_STANDARD = {"loc": 0, "scale": 1}


class Parameter(NamedTuple):
    """The `value` at `path` in a distribution. It is an argument of `holder`, which may lie deep inside."""

    path: Path
    value: Array | float
    holder: Part


@functools.cache
def _argument_names(family: type) -> tuple[str, ...]:
    """The names of the arguments of a family's constructor.

    The result is empty if the family may store other values than the ones that it was given.
    """
    writer = next(base for base in family.__mro__ if "__init__" in vars(base))
    if not writer.__module__.startswith("numpyro.") and "arg_constraints" not in vars(writer):
        return ()
    return tuple(inspect.signature(writer.__init__).parameters)[1:]  # type: ignore[misc]


def _arguments(part: Part) -> dict[str, Any]:
    """The constructor's arguments that would rebuild `part`, or {} if it does not store them all."""
    if type(part) is dist.TransformedDistribution:
        return {"base_dist": part.base_dist, "transforms": part.transforms}
    family: type = type(part)
    arguments: dict[str, Any] = {}
    for name in _argument_names(family):
        if name in _REDUNDANT:
            continue
        if name == "validate_args":
            # NumPyro's validation is turned off because this package checks parameters itself, including
            # traced values.
            arguments[name] = False
        elif f"_{name}" in vars(part):
            arguments[name] = vars(part)[f"_{name}"]
        elif name in _ALTERNATIVES:
            arguments[name] = vars(part).get(name, vars(getattr(part, "base_dist", part)).get(name))
        elif hasattr(part, name):
            arguments[name] = getattr(part, name)
        else:
            return {}
    return arguments


def _is_parameter(part: Part, name: str) -> bool:
    if isinstance(part, AffineTransform):
        return name in _STANDARD
    return name in part.arg_constraints and not isinstance(part, dist.Delta | dist.Unit)


def _walk(part: object, path: Path = ()) -> Iterator[Parameter]:
    if isinstance(part, list | tuple):
        for position, item in enumerate(part):
            yield from _walk(item, (*path, position))
    elif isinstance(part, Part):
        for name, value in _arguments(part).items():
            if _is_parameter(part, name) and value is not None:
                yield Parameter((*path, name), value, part)
            else:
                yield from _walk(value, (*path, name))


def _is_standard(parameter: Parameter) -> bool:
    """Whether a parameter is the location 0 or the scale 1 of a standard distribution.

    A traced value cannot be inspected, and is assumed to be a constant such as `jnp.ones(n)`.
    """
    standard = _STANDARD.get(str(parameter.path[-1]))
    if standard is None or isinstance(parameter.holder, AffineTransform):
        return False
    return is_traced(parameter.value) or bool(np.all(np.asarray(parameter.value) == standard))


def parameters(fn: dist.Distribution) -> dict[str, Parameter]:
    """The parameters of a distribution and of those inside it, by NumPyro's names for them.

    Where two share a name, as in the components of a mixture, each is known by its whole path, such as
    "component_distributions.0.scale". Where an `AffineTransform` acts on a standard distribution, "loc" and
    "scale" name the transform's parameters.
    """
    found = list(_walk(fn))
    shifted = any(isinstance(each.holder, AffineTransform) for each in found)
    found = [each for each in found if not (shifted and _is_standard(each))]
    counts = Counter(each.path[-1] for each in found)
    # `expand`, `to_event` and `mask` each add a step to the path. The model's author never wrote those steps,
    # so they are left out of the parameter's name.
    wrappers = len(list(supports.layers(fn))) - 1
    return {
        ".".join(map(str, each.path[-1:] if counts[each.path[-1]] == 1 else each.path[wrappers:])): each
        for each in found
    }


def _like(old: Array | float, new: Array | float) -> Array:
    """`new` with at least the shape of `old`, so that one number serves a whole array."""
    shape = np.broadcast_shapes(np.shape(old), np.shape(new))
    return jnp.broadcast_to(new, shape) if is_traced(new) else np.broadcast_to(new, shape)


def rebuilt(part: Any, values: Mapping[Path, Array | float]) -> Any:
    """A distribution, or any part of one, with `values` in place of what lies at their paths."""
    if not values:
        return part
    if () in values:
        return _like(part, values[()])

    def under(step: str | int) -> dict[Path, Array | float]:
        return {path[1:]: value for path, value in values.items() if path[0] == step}

    if isinstance(part, list | tuple):
        return [rebuilt(item, under(position)) for position, item in enumerate(part)]
    arguments = {name: rebuilt(value, under(name)) for name, value in _arguments(part).items()}
    if type(part) is dist.TransformedDistribution:
        return dist.TransformedDistribution(*arguments.values(), validate_args=False)
    matrices = [name for name in _ALTERNATIVES if arguments.get(name) is not None]
    kept = [name for name in matrices if under(name)] or matrices[:1]
    return type(part)(
        **{name: each for name, each in arguments.items() if name not in matrices or name in kept}
    )
