"""One equation of a traced function: what it holds, what it gives and what it costs."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr

_CUBIC = ("cholesky", "lu", "qr", "eigh", "svd", "triangular_solve")
# The steps that call their one inner function once, on their own inputs.
CALLS = ("jit", "pjit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2")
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


def apply(equation: Any, values: Sequence[Any]) -> list[Any]:
    """An equation's results at `values`."""
    bound = equation.primitive.get_bind_params(equation.params)
    functions, params = bound if isinstance(bound, tuple) else ((), bound)  # A pair before JAX 0.10.
    results = equation.primitive.bind(*functions, *values, **params)
    return results if equation.primitive.multiple_results else [results]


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
    for body in bodies(equation):
        for inner_size, inner_work in map(cost, body.eqns):
            size, work = size + inner_size, work + inner_work * equation.params.get("length", 1)
    return size, work


def largest_array(function: Callable[..., Any], *arguments: Any) -> int:
    """How many elements the largest array has that `function` makes along the way."""

    def largest(body: Any) -> int:
        return max([1, *(max([1, *_sizes(step), *map(largest, bodies(step))]) for step in body.eqns)])

    return largest(jax.make_jaxpr(function)(*arguments))
