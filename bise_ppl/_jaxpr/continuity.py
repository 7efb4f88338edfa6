"""Whether some inputs of a traced function pass through a step at which a small change can make a jump.

Marks flow forward from the inputs, so a step whose result no output uses counts for nothing.
"""

from collections.abc import Sequence
from enum import Flag, auto
from functools import reduce
from operator import or_
from typing import Any

import jax.numpy as jnp
from jax.extend.core import Literal

from bise_ppl._jaxpr.equations import CALLS, bodies, is_trusted
from bise_ppl._jaxpr.versions import scan_arguments

_JUMPS = {
    "floor",
    "ceil",
    "round",
    "sign",
    "rem",
    "nextafter",
    "reduce_precision",
    "pure_callback",
    "io_callback",
}
_KINKS = {"abs", "max", "min", "clamp", "sort", "top_k", "reduce_max", "reduce_min", "cummax", "cummin"}
_MOVES = {"broadcast_in_dim", "reshape", "squeeze", "transpose", "concatenate", "slice", "select_n", "copy"}
# JAX's own smooth functions that branch only to avoid overflow.
_SMOOTH = {"softplus", "log_sigmoid", "logaddexp", "logaddexp2", "log1mexp", "_ndtr", "log_ndtr"}


class Mark(Flag):
    """What lies behind a value."""

    NONE = 0
    # One of the inputs in question, and any other input that varies continuously.
    ASKED, OTHER = auto(), auto()
    # An input in question met a jump with no other input involved, so Python could have computed that step.
    INEXACT = auto()
    # An input in question met a jump or a kink.
    ROUGH = auto()


def _is(variable: Any, kind: Any) -> bool:
    return jnp.issubdtype(variable.aval.dtype, kind)


def _jumps(equation: Any, marks: Sequence[Mark]) -> bool:
    """Whether a step rounds, compares, indexes or does integer arithmetic with an input in question."""
    name, (result, *_) = equation.primitive.name, equation.outvars
    asked = [variable for variable, mark in zip(equation.invars, marks, strict=True) if Mark.ASKED in mark]
    # Tests for NaN and infinity guard JAX's own functions.
    if name in _MOVES or name == "is_finite" or (name == "ne" and equation.invars[0] is equation.invars[1]):
        return False
    if name == "convert_element_type" and (_is(result, jnp.inexact) or _is(asked[0], jnp.integer)):
        return result.aval.dtype.itemsize < asked[0].aval.dtype.itemsize
    if any(_is(variable, jnp.integer) for variable in asked):
        return True
    to_discrete = not all(_is(variable, jnp.inexact) for variable in equation.outvars)
    return name in _JUMPS or (to_discrete and any(_is(variable, jnp.inexact) for variable in asked))


def _through_scan(equation: Any, marks: list[Mark], trusted: bool) -> list[Mark]:
    """The carry brings each step's marks to the next, until they stop spreading."""
    first, count = scan_arguments(equation)
    while True:
        results = follow(bodies(equation)[0], marks, trusted)
        carry = list(map(or_, marks[first : first + count], results))
        if carry == marks[first : first + count]:
            return carry + results[count:]
        marks = [*marks[:first], *carry, *marks[first + count :]]


def _through(equation: Any, marks: list[Mark], trusted: bool) -> list[Mark]:
    name, inner, joined = equation.primitive.name, bodies(equation), reduce(or_, marks, Mark.NONE)
    trusted = is_trusted(equation, trusted) or equation.params.get("name") in _SMOOTH
    if name == "scan":
        return _through_scan(equation, marks, trusted)
    if name == "cond":
        branches = [follow(body, marks[1:], trusted) for body in inner]
        return [reduce(or_, results, marks[0]) for results in zip(*branches, strict=True)]
    if name in CALLS:
        return follow(inner[0], marks, trusted)
    if Mark.ASKED in joined and not trusted:
        if _jumps(equation, marks):
            joined |= Mark.ROUGH if Mark.OTHER in joined else Mark.ROUGH | Mark.INEXACT
        elif name in _KINKS:
            joined |= Mark.ROUGH
    for body in inner:
        given = [joined] * len(getattr(body, "jaxpr", body).invars)
        joined = reduce(or_, follow(body, given, trusted), joined)
    return [joined] * len(equation.outvars)


def follow(closed: Any, marks: Sequence[Mark], trusted: bool = False) -> list[Mark]:
    """The marks of a traced function's outputs, from those of its inputs."""
    body = getattr(closed, "jaxpr", closed)
    known = dict(zip(body.invars, marks, strict=True))

    def mark_of(variable: Any) -> Mark:
        return Mark.NONE if isinstance(variable, Literal) else known.get(variable, Mark.NONE)

    for equation in body.eqns:
        given = list(map(mark_of, equation.invars))
        if any(given) and equation.outvars:
            known.update(zip(equation.outvars, _through(equation, given, trusted), strict=True))
    return list(map(mark_of, body.outvars))
