"""Adapts a model's Python callbacks to run at many draws at once, which a sampler never needs."""

from typing import Any

import jax
from jax.extend.core import JaxprEqn

from bise_ppl._jaxpr.equations import Body, Function, bodies, map_equations
from bise_ppl._types import Array, Arrays


def calls_python(equation: JaxprEqn) -> bool:
    """Whether an equation, or one inside it, is a `pure_callback`."""
    inside = (step for body in bodies(equation) for step in body.eqns)
    return equation.primitive.name == "pure_callback" or any(map(calls_python, inside))


def _batchable_step(equation: JaxprEqn) -> JaxprEqn | None:
    name = equation.primitive.name
    if name in ("debug_print", "debug_callback", "io_callback") and not equation.outvars:
        return None
    if name == "pure_callback" and equation.params["vmap_method"] is None:
        return equation.replace(params=equation.params | {"vmap_method": "sequential"})
    return equation


def batchable(closed: Body) -> Any:
    """A traced function made ready for `vmap`.

    Printing is dropped, because `vmap` would repeat it for each draw. A `pure_callback` that has no
    `vmap_method` is set to run at one draw after another.
    """
    return map_equations(closed, _batchable_step, batchable)


def with_batchable_gradient(function: Function) -> Function:
    """`function(constants, inputs)`, with `batchable` applied to its gradient in `inputs` too.

    A callback's derivative rule is traced only when a gradient is asked for, so `batchable` has not yet seen
    the callbacks inside that rule.
    """

    def pull_back(constants: list[Array], inputs: Arrays, slopes: list[Array]) -> Arrays:
        return jax.vjp(lambda inputs: function(constants, inputs), inputs)[1](slopes)[0]

    def backward(arguments: tuple[list[Array], Arrays], slopes: list[Array]) -> tuple[None, Arrays]:
        traced, shapes = jax.make_jaxpr(lambda: pull_back(*arguments, slopes), return_shape=True)()
        gradient = jax.core.eval_jaxpr(batchable(traced).jaxpr, traced.consts)
        return None, jax.tree.unflatten(jax.tree.structure(shapes), gradient)

    wrapped = jax.custom_vjp(function)
    wrapped.defvjp(lambda *arguments: (function(*arguments), arguments), backward)
    return wrapped
