"""Whether a traced function multiplies values that may each have either sign, as a factor model does."""

from collections.abc import Collection
from enum import IntEnum

from jax.extend.core import JaxprEqn

from bise_ppl._jaxpr.flow import Analysis
from bise_ppl._jaxpr.graph import Graph


class _Sign(IntEnum):
    """How the signs of the chosen inputs reach a value: not at all, singly, or through a product."""

    NONE = 0
    SINGLE = 1
    PRODUCT = 2


class _Signs(Analysis[_Sign]):
    def constant(self, value: object) -> _Sign:
        return _Sign.NONE

    def either(self, one: _Sign, other: _Sign) -> _Sign:
        return max(one, other)

    def step(self, equation: JaxprEqn, operands: list[_Sign]) -> _Sign:
        name, sign = equation.primitive.name, max(operands, default=_Sign.NONE)
        if name in ("mul", "dot_general") and all(operands):
            return _Sign.PRODUCT
        # `exp` and `logistic` are always positive, so they lose an input's sign, as in `exp(log_scale)`.
        return _Sign.NONE if sign is _Sign.SINGLE and name in ("exp", "logistic") else sign


def multiplies(graph: Graph, signed: Collection[str]) -> bool:
    """Whether some term of a graph holds a product of two values that depend on the `signed` inputs."""
    signs = graph.follow(_Signs(), {name: _Sign(name in signed) for name in graph.inputs})
    return any(signs[key] is _Sign.PRODUCT for key in graph.keys("term"))
