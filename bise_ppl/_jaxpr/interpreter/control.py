"""Rules for loops and branches.

Such a rule plans the equation's bodies, and gives its time with its function. The function takes the bodies
first, in the order in which they were planned, and then the equation's inputs.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bise_ppl._jaxpr.interpreter.elementwise import Function
from bise_ppl._jaxpr.versions import scan_arguments

# From a body, and the inputs of the equation that are its first ones in every pass, to the time of a pass.
Plan = Callable[[Any, slice], float]
Timed = tuple[Function, float]


def _scan(equation: Any, plan: Plan, *, jaxpr: Any, length: int, reverse: bool) -> Timed:
    first, count = scan_arguments(equation)
    stacks = [var.aval for var in equation.outvars[count:]]

    def scan(body: Function, *values: Any) -> list[Any]:
        constants, carry, rows = values[:first], values[first : first + count], values[first + count :]
        stacked = [np.empty(stack.shape, stack.dtype) for stack in stacks]
        for at in range(length)[:: -1 if reverse else 1]:
            results = body(*constants, *carry, *[row[at] for row in rows])
            carry = results[:count]
            for stack, result in zip(stacked, results[count:], strict=True):
                stack[at] = result
        return [*carry, *stacked]

    return scan, max(length, 1) * plan(jaxpr, slice(first))


def _while(
    _: Any, plan: Plan, *, cond_jaxpr: Any, cond_nconsts: int, body_jaxpr: Any, body_nconsts: int
) -> Timed | None:
    """Nothing says how long it runs, so its time is infinite. One that `vmap` has batched is left to JAX."""
    if cond_jaxpr.out_avals[0].shape:
        return None
    of_test, of_body = slice(cond_nconsts), slice(cond_nconsts, cond_nconsts + body_nconsts)
    plan(cond_jaxpr, of_test)
    plan(body_jaxpr, of_body)

    def loop(test: Function, body: Function, *values: Any) -> Sequence[Any]:
        carry: Sequence[Any] = values[of_body.stop :]
        while test(*values[of_test], *carry)[0]:
            carry = body(*values[of_body], *carry)
        return carry

    return loop, math.inf


def _cond(_: Any, plan: Plan, *, branches: Sequence[Any], branches_platforms: Any = None) -> Timed:
    """JAX has put the index in range, and has chosen it where the branches are for platforms."""
    count = len(branches)

    def cond(*values: Any) -> Sequence[Any]:
        return values[values[count]](*values[count + 1 :])

    return cond, max([plan(branch, slice(1, None)) for branch in branches])


RULES: dict[str, Callable[..., Timed | None]] = {"cond": _cond, "scan": _scan, "while": _while}
