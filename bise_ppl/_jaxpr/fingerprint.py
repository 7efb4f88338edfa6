"""Names for the parts of a traced computation that are equal only where the parts are."""

import hashlib
import uuid
from typing import Any
from weakref import WeakKeyDictionary

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

# These carry their derivative rules as functions, which change no value.
_WITH_RULES = ("custom_jvp", "custom_vjp", "remat", "checkpoint")
_known: WeakKeyDictionary[Any, str] = WeakKeyDictionary()


def digest(*parts: str) -> str:
    """A short name for a sequence of strings."""
    return hashlib.blake2b("\0".join(parts).encode(), digest_size=16).hexdigest()


def of_array(value: Any) -> str:
    """A name for an array's type, shape and contents."""
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    array = np.asarray(value)
    contents = hashlib.sha256(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data).hexdigest()
    return digest(array.dtype.str, str(array.shape), contents)


def of_type(variable: Any) -> str:
    """A name for a variable's type and shape."""
    return f"{getattr(variable.aval, 'dtype', '')}{getattr(variable.aval, 'shape', '')}"


def of_literal(literal: Any) -> str:
    """A name for a constant that is written into an equation."""
    if literal.aval.shape == ():
        return f"{literal.aval.dtype}:{np.asarray(literal.val, literal.aval.dtype).item()!r}"
    return of_array(literal.val)


def of_operation(equation: Any) -> str:
    """A name for what an equation does to its inputs."""
    name = equation.primitive.name
    if "callback" in name:
        # What a Python function will do cannot be read, so no two calls count as the same.
        return uuid.uuid4().hex
    rules = name.startswith(_WITH_RULES)
    return digest(
        name, *(f"{key}={_of_parameter(value, rules)}" for key, value in sorted(equation.params.items()))
    )


def _of_parameter(value: Any, rules: bool) -> str:
    if isinstance(value, Jaxpr | ClosedJaxpr):
        if value not in _known:
            _known[value] = _of_body(value)
        return _known[value]
    if isinstance(value, tuple | list):
        return f"({','.join(_of_parameter(item, rules) for item in value)})"
    if isinstance(value, np.ndarray | jax.Array):
        return of_array(value)
    return repr(value) if not rules or isinstance(value, int | str) else ""


def _of_body(closed: Any) -> str:
    body = getattr(closed, "jaxpr", closed)
    numbers: dict[Any, str] = {}

    def name(variable: Any) -> str:
        if isinstance(variable, Literal):
            return of_literal(variable)
        return numbers.setdefault(variable, f"{len(numbers)}:{of_type(variable)}")

    parts = [*map(of_array, getattr(closed, "consts", ())), *map(name, [*body.constvars, *body.invars])]
    for equation in body.eqns:
        parts += [of_operation(equation), *map(name, [*equation.invars, *equation.outvars])]
    return digest(*parts, "->", *map(name, body.outvars))
