"""Whether a traced function can be infinite at finite inputs, as a ratio is where its denominator is 0."""

from enum import IntEnum

from jax.extend.core import JaxprEqn

from bise_ppl._jaxpr.flow import Analysis

# These steps have a pole in the operand at the given position. An `integer_pow` has one only if its exponent
# is negative, and a `pow` is assumed to have one. The two steps of linear algebra have one where the matrix
# is singular.
_POLE_IN = {"div": 1, "rsqrt": 0, "tan": 0, "pow": 0, "integer_pow": 0, "triangular_solve": 0, "lu": 0}


class Growth(IntEnum):
    """How a value depends on the inputs: not at all, without a pole, or possibly with a pole."""

    CONSTANT, VARIES, POLE = range(3)


class Poles(Analysis[Growth]):
    """Finds each value's `Growth`. `POLE` means only that a pole is possible: a divisor may never be 0."""

    def constant(self, value: object) -> Growth:
        """No input lies behind a constant."""
        return Growth.CONSTANT

    def either(self, one: Growth, other: Growth) -> Growth:
        """The higher of the two, in the order `CONSTANT`, `VARIES`, `POLE`."""
        return max(one, other)

    def step(self, equation: JaxprEqn, operands: list[Growth]) -> Growth:
        """`POLE` if the step divides by a value that varies, and else its operands' highest `Growth`."""
        position = _POLE_IN.get(equation.primitive.name)
        if position is not None and operands[position] and equation.params.get("y", -1) < 0:
            return Growth.POLE
        return max(operands, default=Growth.CONSTANT)
