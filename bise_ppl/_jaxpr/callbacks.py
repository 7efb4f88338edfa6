"""Calls back into Python, made fit to run at many draws at once, which a sampler never asks of them."""

from collections.abc import Callable
from typing import Any

import jax

from bise_ppl._jaxpr.equations import bodies, map_equations


def calls_python(equation: Any) -> bool:
    """Whether an equation, or one inside it, is a `pure_callback`."""
    inside = (step for body in bodies(equation) for step in body.eqns)
    return equation.primitive.name == "pure_callback" or any(map(calls_python, inside))


def _batchable_step(equation: Any) -> Any:
    name = equation.primitive.name
    if name in ("debug_print", "debug_callback", "io_callback") and not equation.outvars:
        return None
    if name == "pure_callback" and equation.params["vmap_method"] is None:
        return equation.replace(params=equation.params | {"vmap_method": "sequential"})
    return equation


def batchable(closed: Any) -> Any:
    """A traced function with no printing, which `vmap` would unroll, and a `vmap_method` on each callback."""
    return map_equations(closed, _batchable_step, batchable)


def with_batchable_gradient(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """`function(constants, inputs)`, with `batchable` applied to its gradient in `inputs` too.

    A callback's rule for derivatives is Python, and is traced only once a gradient is asked for.
    """

    def pull_back(constants: Any, inputs: Any, slopes: Any) -> Any:
        return jax.vjp(lambda inputs: function(constants, inputs), inputs)[1](slopes)[0]

    def backward(arguments: tuple[Any, Any], slopes: Any) -> tuple[None, Any]:
        traced, shapes = jax.make_jaxpr(lambda: pull_back(*arguments, slopes), return_shape=True)()
        gradient = jax.core.eval_jaxpr(batchable(traced).jaxpr, traced.consts)
        return None, jax.tree.unflatten(jax.tree.structure(shapes), gradient)

    wrapped = jax.custom_vjp(function)
    wrapped.defvjp(lambda *arguments: (function(*arguments), arguments), backward)
    return wrapped
