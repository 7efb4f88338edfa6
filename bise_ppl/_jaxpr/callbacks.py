"""Calls back into Python, made fit to run at many draws at once, which a sampler never asks of them."""

from collections.abc import Callable
from typing import Any

import jax

from bise_ppl._jaxpr.equations import bodies, is_body


def calls_python(equation: Any) -> bool:
    """Whether an equation, or one inside it, is a `pure_callback`."""
    inside = (step for body in bodies(equation) for step in body.eqns)
    return equation.primitive.name == "pure_callback" or any(map(calls_python, inside))


def _only_prints(equation: Any) -> bool:
    return (
        equation.primitive.name in ("debug_print", "debug_callback", "io_callback") and not equation.outvars
    )


def batchable(closed: Any) -> Any:
    """A traced function without its printing, which `vmap` would unroll, and with a `vmap_method` on each
    `pure_callback`. It is the same object if it has neither."""
    body = getattr(closed, "jaxpr", closed)
    equations = [_batchable_step(equation) for equation in body.eqns if not _only_prints(equation)]
    if _same(equations, body.eqns):
        return closed
    effects = {effect for equation in equations for effect in equation.effects}
    changed = body.replace(eqns=equations, effects=effects & set(body.effects))
    return changed if body is closed else closed.replace(jaxpr=changed)


def _same(ours: Any, theirs: Any) -> bool:
    return list(map(id, ours)) == list(map(id, theirs))


def _batchable_step(equation: Any) -> Any:
    if equation.primitive.name == "pure_callback" and equation.params["vmap_method"] is None:
        return equation.replace(params=equation.params | {"vmap_method": "sequential"})
    new = list(map(batchable, old := bodies(equation)))
    if _same(new, old):
        return equation
    remaining = iter(new)

    def swap(value: Any) -> Any:
        if isinstance(value, tuple) and any(map(is_body, value)):
            return getattr(value, "_make", tuple)(map(swap, value))
        return next(remaining) if is_body(value) else value

    effects = {effect for body in new for effect in body.effects} & set(equation.effects)
    return equation.replace(
        params={key: swap(value) for key, value in equation.params.items()}, effects=effects
    )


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
