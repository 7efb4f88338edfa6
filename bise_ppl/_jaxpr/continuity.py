"""Whether some inputs of a traced function pass through a step at which a small change can make a jump.

Each value gets a `Mark`, which is passed forward from the inputs. So a step whose result no output uses is
ignored.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Flag, auto
from functools import reduce
from operator import or_

import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from bise_ppl._jaxpr.equations import Atom, bodies, dtype_of, is_trusted
from bise_ppl._jaxpr.flow import Analysis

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
# These JAX functions are smooth. They branch only to avoid overflow, so their branches are not jumps.
_SMOOTH = {"softplus", "log_sigmoid", "logaddexp", "logaddexp2", "log1mexp", "_ndtr", "log_ndtr"}


class Mark(Flag):
    """Which kinds of input a value depends on, and whether they met a jump or a kink on the way."""

    NONE = 0
    # ASKED marks a value that depends on an input whose continuity is being checked. OTHER marks a value that
    # depends on any other continuous input.
    ASKED, OTHER = auto(), auto()
    # A checked input went through a jump that involves no other continuous input. If the input were a plain
    # number, Python would compute that step in float64, and might land on the other side of the jump.
    INEXACT = auto()
    # A checked input met a jump or a kink.
    ROUGH = auto()


def _is(variable: Atom, kind: type) -> bool:
    return jnp.issubdtype(dtype_of(variable), kind)


def _jumps(equation: JaxprEqn, marks: Sequence[Mark]) -> bool:
    """Whether a step rounds, compares, indexes or does integer arithmetic with a checked input."""
    name, result = equation.primitive.name, equation.outvars[0]
    asked = [variable for variable, mark in zip(equation.invars, marks, strict=True) if Mark.ASKED in mark]
    # Steps that only move values make no jump. Nor do tests for infinity or NaN (`x != x`), which JAX's own
    # functions use as guards.
    if name in _MOVES or name == "is_finite" or (name == "ne" and equation.invars[0] is equation.invars[1]):
        return False
    if name == "convert_element_type" and (_is(result, jnp.inexact) or _is(asked[0], jnp.integer)):
        return dtype_of(result).itemsize < dtype_of(asked[0]).itemsize
    if any(_is(variable, jnp.integer) for variable in asked):
        return True
    to_discrete = not all(_is(variable, jnp.inexact) for variable in equation.outvars)
    return name in _JUMPS or (to_discrete and any(_is(variable, jnp.inexact) for variable in asked))


@dataclass(frozen=True)
class Continuity(Analysis[Mark]):
    """Finds each value's `Mark`. If `trusted`, the steps are known to be smooth, and add no jump or kink."""

    trusted: bool = False

    def constant(self, value: object) -> Mark:
        """No input lies behind a constant."""
        return Mark.NONE

    def either(self, one: Mark, other: Mark) -> Mark:
        """The marks of both values."""
        return one | other

    def inside(self, equation: JaxprEqn) -> "Continuity":
        """The analysis to use inside a step, which is `trusted` if the step is known to be smooth."""
        return Continuity(is_trusted(equation, self.trusted) or equation.params.get("name") in _SMOOTH)

    def step(self, equation: JaxprEqn, operands: list[Mark]) -> Mark:
        """The operands' marks, and those that the step adds."""
        marks = reduce(or_, operands, Mark.NONE)
        if Mark.ASKED in marks and not self.trusted:
            if _jumps(equation, operands):
                marks |= Mark.ROUGH if Mark.OTHER in marks else Mark.ROUGH | Mark.INEXACT
            elif equation.primitive.name in _KINKS:
                marks |= Mark.ROUGH
        # In a `while_loop` or a solver, any operand may reach any input of the inner functions, so each of
        # those inputs gets the marks of all the operands.
        for body in bodies(equation):
            given = [marks] * len(getattr(body, "jaxpr", body).invars)
            marks = reduce(or_, self.follow(body, given), marks)
        return marks
