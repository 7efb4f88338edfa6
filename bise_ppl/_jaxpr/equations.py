"""What one equation of a traced function holds and costs."""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr

_CUBIC = ("cholesky", "lu", "qr", "eigh", "svd", "triangular_solve")


def bodies(equation: Any) -> list[Any]:
    """The functions inside an equation, such as the body of a loop or the branches of a `cond`."""
    held = (value if isinstance(value, tuple) else (value,) for value in equation.params.values())
    return [item for items in held for item in items if isinstance(item, Jaxpr | ClosedJaxpr)]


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
