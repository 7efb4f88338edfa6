"""NumPyro's distributions, transforms and constraints, stored as calls of their constructors.

A constructor's arguments are public, so they stay valid in later releases of NumPyro. An object's attributes
may not.
"""

import inspect
from typing import Any, TypeAlias

import jax
import numpy as np
from numpyro.distributions import Distribution, constraints
from numpyro.distributions.constraints import Constraint
from numpyro.distributions.transforms import Transform

from bise_ppl._errors import BiseError
from bise_ppl._jaxpr.versions import enable_x64, is_traced
from bise_ppl._store import private
from bise_ppl._store.arrays import Unstorable

BASES = (Distribution, Transform, Constraint)
Constructed: TypeAlias = Distribution | Transform | Constraint
# These arguments are alternative ways to give a matrix. A constructor takes one and derives the others.
_ALTERNATIVES = {
    *("covariance_matrix", "precision_matrix", "scale_matrix", "rate_matrix", "scale_tril"),
    *("correlation_matrix", "correlation_cholesky", "covariance_row", "covariance_rfft"),
}
# The relative tolerance for comparing an object with its rebuilt copy. An argument that must be recomputed,
# such as the mean of a `BetaProportion`, comes back with rounding error.
_ROUNDING = 1e-4


def _classes() -> dict[str, type[Constructed]]:
    """NumPyro's own classes, by their names."""
    classes: dict[str, type[Constructed]] = {}
    pending: list[type[Constructed]] = list(BASES)
    while pending:
        kind = pending.pop()
        pending += kind.__subclasses__()
        if kind.__module__.startswith("numpyro.distributions."):
            classes[kind.__name__] = kind
    return classes


def _constructors() -> dict[str, type[Constructed]]:
    """NumPyro's classes by their public names, such as `positive` or `interval` for a constraint."""
    classes = _classes()
    names = {kind: name for name, kind in classes.items()}
    for name, value in vars(constraints).items():
        kind = value if isinstance(value, type) else type(value)
        if kind in names and not name.startswith("_"):
            names[kind] = name
    return {name: kind for kind, name in names.items()}


def _look_up(name: str, classes: dict[str, type[Constructed]]) -> Any:
    if name not in classes:
        raise BiseError(
            f"The file holds a {name!r}, which is no distribution, transform or constraint of this release "
            "of NumPyro. Upgrade NumPyro."
        )
    return classes[name]


def _arguments(instance: Constructed) -> dict[str, object]:
    parameters = inspect.signature(type(instance).__init__).parameters.values()
    names = [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)][1:]
    alternatives = [name for name in names if name in _ALTERNATIVES]
    if alternatives:
        # A constructor stores the matrix that it was given before any matrix that it derives. So the first of
        # the alternatives among the instance's attributes is the matrix that the user passed.
        given = next((name for name in vars(instance) if name in alternatives), alternatives[-1])
        names = [name for name in names if name == given or name not in alternatives]
    values = {name: private.argument(instance, name) for name in names}
    return {name: value for name, value in values.items() if value is not None}


def _agree(first: Constructed, second: Constructed) -> bool:
    """Whether two objects hold the same values, in every attribute that both have."""
    if private.is_inverse(first) and private.is_inverse(second):
        return _agree(first.inv, second.inv)
    if isinstance(first, BASES):
        shared = vars(first).keys() & getattr(second, "__dict__", {}).keys()
        return type(first) is type(second) and all(_agree(vars(first)[k], vars(second)[k]) for k in shared)
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(_agree, first, second))
    if isinstance(first, int | float | np.number | np.ndarray | jax.Array):
        return np.allclose(first, second, rtol=_ROUNDING, atol=0, equal_nan=True)
    return True


def build(name: str, arguments: dict[str, object], x64: bool) -> Constructed:
    """Rebuild an object from the constructor's name and arguments that `describe` returned."""
    kind = _look_up(name, _constructors())
    try:
        with enable_x64(x64):
            return kind(**arguments)
    except (AssertionError, TypeError, ValueError) as error:
        raise BiseError(f"This release of NumPyro refuses the file's {name} ({error}).") from error


def describe(instance: Constructed) -> tuple[str, dict[str, object], bool]:
    """The name and arguments of the constructor that rebuilds `instance`, and whether it needs float64.

    The call is tried here. If it does not give an equal object, `Unstorable` is raised.
    """
    name = next((name for name, kind in _constructors().items() if kind is type(instance)), None)
    leaves = jax.tree.leaves(instance) if name else []
    if name is None or any(map(is_traced, leaves)):
        raise Unstorable(f"a {type(instance).__name__}")
    x64 = any(isinstance(leaf, jax.Array) and leaf.dtype == np.float64 for leaf in leaves)
    try:
        with enable_x64(x64):
            arguments = _arguments(instance)
        same = _agree(instance, build(name, arguments, x64))
    except (TypeError, ValueError) as error:
        raise Unstorable(f"a {name} that its constructor refuses") from error
    if not same:
        raise Unstorable(f"a {name} that its constructor does not give")
    return name, arguments, x64


def from_attributes(name: str, attributes: dict[str, object]) -> Constructed:
    """Rebuild an object from a file of format 1, which stored the attributes that NumPyro 0.22 gave it."""
    kind = _look_up(name, _classes())
    instance = kind.__new__(kind)
    # A constraint such as `real` has one instance for the whole process, which a file must not alter.
    if instance is kind.__new__(kind):
        return instance
    vars(instance).update(attributes)
    try:
        return build(*describe(instance))
    except Unstorable:
        return instance
