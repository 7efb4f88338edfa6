"""Whether a traced function can be infinite at finite inputs, as a ratio is where its denominator is 0."""

from enum import IntEnum

from jax.extend.core import JaxprEqn

from bise_ppl._jaxpr.flow import Analysis

# These steps have a pole in the operand at the given position. A power has one only if its exponent is
# negative, and the two steps of linear algebra have one where the matrix is singular.
_POLE_IN = {"div": 1, "rsqrt": 0, "tan": 0, "pow": 0, "integer_pow": 0, "triangular_solve": 0, "lu": 0}


class Growth(IntEnum):
    """A value is constant, or varies with the inputs, or also may have a pole in them."""

    CONSTANT, VARIES, POLE = range(3)


class Poles(Analysis[Growth]):
    """Follows `Growth`. A `POLE` is only possible: the analysis does not know which values can be 0."""

    def constant(self, value: object) -> Growth:
        """No input lies behind a constant."""
        return Growth.CONSTANT

    def either(self, one: Growth, other: Growth) -> Growth:
        """The faster of the two."""
        return max(one, other)

    def step(self, equation: JaxprEqn, operands: list[Growth]) -> Growth:
        """A pole if the step divides by a value that varies, and else the fastest of its operands."""
        position = _POLE_IN.get(equation.primitive.name)
        if position is not None and operands[position] and equation.params.get("y", -1) < 0:
            return Growth.POLE
        return max(operands, default=Growth.CONSTANT)
