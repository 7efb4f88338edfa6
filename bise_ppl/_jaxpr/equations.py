"""One equation of a traced function: what it holds, what it gives and what it costs."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, Var

_CUBIC = ("cholesky", "lu", "qr", "eigh", "svd", "triangular_solve")
# A call into Python takes some hundreds of microseconds, which is about this many operations.
_CALLBACK_WORK = 3e5
# A `while_loop` does not say how long it runs. This is a guess at the steps of an ODE solver.
_WHILE_PASSES = 30
# The steps that call their one inner function once, on their own inputs.
CALLS = ("jit", "pjit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2")
# A jitted function of up to this many equations, as `jnp.where` is, counts as short.
_SHORT = 20
_TRUST = {True: "bise_ppl_trusted", False: "bise_ppl_untrusted"}


def trusting(trusted: bool = True) -> AbstractContextManager[Any]:
    """A context whose steps are known to be smooth and to index soundly, whatever they look like, or not."""
    return jax.named_scope(_TRUST[trusted])


def is_trusted(equation: Any, outside: bool) -> bool:
    """What the innermost `trusting` around an equation says, or else `outside`."""
    scopes = [scope for scope in str(equation.source_info.name_stack).split("/") if scope in _TRUST.values()]
    return scopes[-1] == _TRUST[True] if scopes else outside


def is_body(value: Any) -> bool:
    """Whether an equation's parameter is a traced function."""
    return isinstance(value, Jaxpr | ClosedJaxpr)


def bodies(equation: Any) -> list[Any]:
    """The functions inside an equation, such as the body of a loop or the branches of a `cond`."""
    held = (value if isinstance(value, tuple) else (value,) for value in equation.params.values())
    return [item for items in held for item in items if is_body(item)]


def map_equations(closed: Any, change: Callable[[Any], Any], change_body: Callable[[Any], Any]) -> Any:
    """A traced function with each equation changed, or dropped for None, and each function inside one.

    It is the same object if nothing changes. An effect goes with the last equation that has it.
    """

    def swap(value: Any) -> Any:
        if isinstance(value, tuple) and any(map(is_body, value)):
            return getattr(value, "_make", tuple)(map(swap, value))
        return change_body(value) if is_body(value) else value

    def inside(equation: Any) -> Any:
        if not (old := bodies(equation)):
            return equation
        new = equation.replace(params={key: swap(value) for key, value in equation.params.items()})
        return (
            equation if _same(bodies(new), old) else new.replace(effects=_still(equation, old, bodies(new)))
        )

    body = getattr(closed, "jaxpr", closed)
    equations = [inside(equation) for equation in map(change, body.eqns) if equation is not None]
    if _same(equations, body.eqns):
        return closed
    changed = body.replace(eqns=equations, effects=_still(body, body.eqns, equations))
    return changed if body is closed else closed.replace(jaxpr=changed)


def _same(ours: Sequence[Any], theirs: Sequence[Any]) -> bool:
    return list(map(id, ours)) == list(map(id, theirs))


def _still(whole: Any, old: Sequence[Any], new: Sequence[Any]) -> set[Any]:
    """The effects that `whole` still has once its parts `old` are `new`."""
    had, has = ({effect for part in parts for effect in part.effects} for parts in (old, new))
    return set(whole.effects) - (had - has)


def apply(equation: Any, values: Sequence[Any]) -> list[Any]:
    """An equation's results at `values`."""
    bound = equation.primitive.get_bind_params(equation.params)
    functions, params = bound if isinstance(bound, tuple) else ((), bound)  # A pair before JAX 0.10.
    results = equation.primitive.bind(*functions, *values, **params)
    return results if equation.primitive.multiple_results else [results]


def _is_short_call(equation: Any) -> bool:
    if equation.primitive.name not in ("jit", "pjit"):
        return False
    called = equation.params["jaxpr"]
    return not called.consts and len(called.eqns) <= _SHORT


def apply_inlined(body: Any, arguments: Sequence[Any]) -> list[Any]:
    """A traced function's results, with its short jitted functions written out.

    JAX takes several times longer to batch or differentiate such a call than the equations in it.
    """
    values = dict(zip(body.invars, arguments, strict=True))

    def read(var: Any) -> Any:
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


def _sizes(equation: Any) -> list[int]:
    return [math.prod(getattr(variable.aval, "shape", ())) for variable in equation.outvars]


def cost(equation: Any) -> tuple[int, float]:
    """Roughly how many bytes an equation makes, and how many operations it takes."""
    count = sum(_sizes(equation))
    size, work = 8 * count, float(count)
    if equation.primitive.name == "dot_general":
        contracted = equation.params["dimension_numbers"][0][0]
        work += count * math.prod(equation.invars[0].aval.shape[axis] for axis in contracted) / 4
    elif equation.primitive.name in _CUBIC:
        work += count * equation.invars[0].aval.shape[-1]
    elif equation.primitive.name == "pure_callback":
        work += _CALLBACK_WORK
    passes = _WHILE_PASSES if equation.primitive.name == "while" else equation.params.get("length", 1)
    for body in bodies(equation):
        for inner_size, inner_work in map(cost, body.eqns):
            size, work = size + inner_size, work + inner_work * passes
    return size, work


def largest_array(function: Callable[..., Any], *arguments: Any) -> int:
    """How many elements the largest array has that `function` makes along the way."""

    def largest(body: Any) -> int:
        return max([1, *(max([1, *_sizes(step), *map(largest, bodies(step))]) for step in body.eqns)])

    return largest(jax.make_jaxpr(function)(*arguments))
