"""Fingerprints of the parts of a traced computation. Two are equal only if the parts are equal."""

import hashlib
import uuid
from enum import Enum
from weakref import WeakKeyDictionary

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var
from numpy.typing import ArrayLike

from bise_ppl._jaxpr.equations import Atom, Body, dtype_of, shape_of
from bise_ppl._jaxpr.versions import plain_parameter

# These parameters of an equation are left out of its fingerprint, because they change no value. They hold
# rules for derivatives, place arrays on devices, or repeat what another parameter or the outputs' types
# already say.
_IGNORED = frozenset(
    {"jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees", "policy", "computation", "impl"}
    | {"sharding", "out_sharding", "in_shardings", "out_shardings", "ctx_mesh"}
)
_PLAIN = (type(None), bool, int, float, complex, str, np.generic, np.dtype, Enum)
# This prefix marks the fingerprint of a step that cannot be inspected, such as a Python callback, and of
# everything that is computed from that step.
UNREADABLE = "\1"
_known: WeakKeyDictionary[Body, str] = WeakKeyDictionary()


def digest(*parts: str) -> str:
    """A short name for a sequence of strings."""
    joined = "\0".join(parts)
    name = hashlib.blake2b(joined.encode(), digest_size=16).hexdigest()
    return UNREADABLE + name if UNREADABLE in joined else name


def of_array(value: ArrayLike) -> str:
    """A name for an array's type, shape and contents."""
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    array = np.asarray(value)
    contents = hashlib.sha256(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data).hexdigest()
    return digest(array.dtype.str, str(array.shape), contents)


def of_type(variable: Atom) -> str:
    """A name for a variable's type and shape."""
    return f"{getattr(variable.aval, 'dtype', '')}{getattr(variable.aval, 'shape', '')}"


def of_literal(literal: Literal) -> str:
    """A name for a constant that is written into an equation."""
    if shape_of(literal) == ():
        return f"{dtype_of(literal)}:{np.asarray(literal.val, dtype_of(literal)).item()!r}"
    return of_array(literal.val)


def of_operation(equation: JaxprEqn) -> str:
    """A name for what an equation does to its inputs."""
    kept = sorted(equation.params.keys() - _IGNORED)
    parameters = (f"{key}={_of_parameter(equation.params[key])}" for key in kept)
    return digest(equation.primitive.name, *parameters, *map(of_type, equation.outvars))


def _of_parameter(value: object) -> str:
    value = plain_parameter(value)
    if isinstance(value, Jaxpr | ClosedJaxpr):
        return _known.get(value) or _known.setdefault(value, of_body(value))
    if isinstance(value, tuple | list):
        return f"({','.join(map(_of_parameter, value))})"
    if isinstance(value, np.ndarray | jax.Array):
        return of_array(value)
    # A plain value, such as a number or a string, is named by its `repr`. The `repr` of anything else, such
    # as a Python callback, need not show what it does, so it gets a random fingerprint that matches no other.
    return repr(value) if isinstance(value, _PLAIN) else UNREADABLE + uuid.uuid4().hex


def of_body(closed: Body) -> str:
    """A name for a whole traced function, with its constants."""
    body = getattr(closed, "jaxpr", closed)
    numbers: dict[Var, str] = {}

    def name(variable: Atom) -> str:
        if isinstance(variable, Literal):
            return of_literal(variable)
        return numbers.setdefault(variable, f"{len(numbers)}:{of_type(variable)}")

    parts = [*map(of_array, getattr(closed, "consts", ())), *map(name, [*body.constvars, *body.invars])]
    for equation in body.eqns:
        parts += [of_operation(equation), *map(name, [*equation.invars, *equation.outvars])]
    return digest(*parts, "->", *map(name, body.outvars))
