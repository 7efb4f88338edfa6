"""Helpers to inspect, rewrite, evaluate and cost the equations (steps) of a traced function."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeAlias, TypeGuard

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

from bise_ppl._types import Array, Arrays, Shape

# A `Body` is a traced function, with or without its constants. An `Atom` is an operand of one of its steps.
Body: TypeAlias = Jaxpr | ClosedJaxpr
Atom: TypeAlias = Var | Literal
# A `Function` computes part of a traced function. It takes the constants and the inputs by name, and returns
# the outputs.
Function: TypeAlias = Callable[[list[Array], Arrays], list[Array]]

# The costs below only size batches and choose between equivalent computations, so rough guesses are enough.
# These matrix operations take cubic time.
_CUBIC = ("cholesky", "lu", "qr", "eigh", "svd", "triangular_solve")
# A call into Python takes some hundreds of microseconds, which is about this many operations.
_CALLBACK_WORK = 3e5
# The number of passes of a `while_loop` is unknown when it is traced. This value is a guess at the number of
# steps of an ODE solver.
_WHILE_PASSES = 30
# These primitives call their single inner function once, and pass it their own inputs unchanged.
CALLS = ("jit", "pjit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2")
# A jitted function of up to this many equations is inlined. The limit covers small helpers such as
# `jnp.where`, and leaves the user's own functions whole, since those may be called many times.
_SHORT = 20
_TRUST = {True: "bise_ppl_trusted", False: "bise_ppl_untrusted"}


def trusting(trusted: bool = True) -> AbstractContextManager[None]:
    """A context that marks its steps as smooth and as indexing within bounds, or with False removes the mark.

    The analyses of continuity and of indices pass over marked steps, such as those of NumPyro's densities.
    """
    return jax.named_scope(_TRUST[trusted])


def is_trusted(equation: JaxprEqn, outside: bool) -> bool:
    """Whether the innermost `trusting` context marks an equation as trusted. Without one, `outside`."""
    scopes = [scope for scope in str(equation.source_info.name_stack).split("/") if scope in _TRUST.values()]
    return scopes[-1] == _TRUST[True] if scopes else outside


def shape_of(variable: Atom) -> Shape:
    """The shape of an operand or a result. A token or the like counts as a scalar."""
    return getattr(variable.aval, "shape", ())


def dtype_of(variable: Atom) -> np.dtype:
    """The type of an operand or a result."""
    return getattr(variable.aval, "dtype", jax.dtypes.float0)


def is_body(value: object) -> TypeGuard[Body]:
    """Whether an equation's parameter is a traced function."""
    return isinstance(value, Jaxpr | ClosedJaxpr)


def bodies(equation: JaxprEqn) -> list[Any]:
    """The functions inside an equation, such as the body of a loop or the branches of a `cond`."""
    held = (value if isinstance(value, tuple) else (value,) for value in equation.params.values())
    return [item for items in held for item in items if is_body(item)]


def map_equations(
    closed: Any, change: Callable[[JaxprEqn], JaxprEqn | None], change_body: Callable[[Body], Body]
) -> Any:
    """A traced function with `change` applied to each equation, and `change_body` to each function inside.

    An equation for which `change` gives None is dropped, and so is any effect that only it had. The result
    is the same object if nothing changes.
    """

    def swap(value: object) -> object:
        if isinstance(value, tuple) and any(map(is_body, value)):
            return getattr(value, "_make", tuple)(map(swap, value))
        return change_body(value) if is_body(value) else value

    def inside(equation: JaxprEqn) -> JaxprEqn:
        old = bodies(equation)
        if not old:
            return equation
        new = equation.replace(params={key: swap(value) for key, value in equation.params.items()})
        if _same(bodies(new), old):
            return equation
        return new.replace(effects=_effects_left(equation, old, bodies(new)))

    body = getattr(closed, "jaxpr", closed)
    equations = [inside(equation) for equation in map(change, body.eqns) if equation is not None]
    if _same(equations, body.eqns):
        return closed
    changed = body.replace(eqns=equations, effects=_effects_left(body, body.eqns, equations))
    return changed if body is closed else closed.replace(jaxpr=changed)


def _same(ours: Sequence[object], theirs: Sequence[object]) -> bool:
    return list(map(id, ours)) == list(map(id, theirs))


def _effects_left(
    whole: Body | JaxprEqn, old: Sequence[Body | JaxprEqn], new: Sequence[Body | JaxprEqn]
) -> set[object]:
    """The effects that `whole` still has after its parts `old` are replaced by `new`."""
    had, has = ({effect for part in parts for effect in part.effects} for parts in (old, new))
    return {effect for effect in whole.effects if effect in has or effect not in had}


def apply(equation: JaxprEqn, values: Sequence[Array]) -> list[Array]:
    """An equation's results at `values`."""
    bound = equation.primitive.get_bind_params(equation.params)
    # Before JAX 0.10, `get_bind_params` returns a pair of the inner functions and the parameters.
    functions, params = bound if isinstance(bound, tuple) else ((), bound)
    results = equation.primitive.bind(*functions, *values, **params)
    return results if equation.primitive.multiple_results else [results]


def _is_short_call(equation: JaxprEqn) -> bool:
    if equation.primitive.name not in ("jit", "pjit"):
        return False
    called = equation.params["jaxpr"]
    return not called.consts and len(called.eqns) <= _SHORT


def apply_inlined(body: Jaxpr, arguments: Sequence[Array]) -> list[Array]:
    """A traced function's results, with its short jitted functions written out.

    JAX takes several times longer to batch or differentiate such a call than the equations in it.
    """
    values = dict(zip(body.invars, arguments, strict=True))

    def read(var: Atom) -> Array:
        return values[var] if isinstance(var, Var) else var.val

    for equation in body.eqns:
        given = list(map(read, equation.invars))
        with equation.ctx.manager:
            if _is_short_call(equation):
                results = apply_inlined(equation.params["jaxpr"].jaxpr, given)
            else:
                results = apply(equation, given)
        values.update(zip(equation.outvars, results, strict=True))
    return list(map(read, body.outvars))


def _sizes(equation: JaxprEqn) -> list[int]:
    return [math.prod(shape_of(variable)) for variable in equation.outvars]


def cost(equation: JaxprEqn) -> tuple[int, float]:
    """Roughly how many bytes an equation makes, and how many operations it takes."""
    count = sum(_sizes(equation))
    size, work = 8 * count, float(count)
    if equation.primitive.name == "dot_general":
        contracted = equation.params["dimension_numbers"][0][0]
        work += count * math.prod(shape_of(equation.invars[0])[axis] for axis in contracted) / 4
    elif equation.primitive.name in _CUBIC:
        work += count * shape_of(equation.invars[0])[-1]
    elif equation.primitive.name == "pure_callback":
        work += _CALLBACK_WORK
    passes = _WHILE_PASSES if equation.primitive.name == "while" else equation.params.get("length", 1)
    for body in bodies(equation):
        for inner_size, inner_work in map(cost, body.eqns):
            size, work = size + inner_size, work + inner_work * passes
    return size, work


def largest_array(function: Callable[..., object], *arguments: object) -> int:
    """The number of elements in the largest array that `function` computes, intermediate ones included."""

    def largest(body: Body) -> int:
        return max([1, *(max([1, *_sizes(step), *map(largest, bodies(step))]) for step in body.eqns)])

    return largest(jax.make_jaxpr(function)(*arguments))
