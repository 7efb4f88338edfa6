"""Facts about a traced function's values, carried forward from its inputs without computing any value.

An `Analysis` says what one step does to the facts about its operands. Calls, branches and loops are entered
here, so that no analysis has to know how JAX lays them out.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import reduce
from typing import Generic, TypeVar

from jax.extend.core import JaxprEqn, Literal

from bise_ppl._jaxpr.equations import CALLS, Atom, Body, bodies
from bise_ppl._jaxpr.versions import scan_arguments

Fact = TypeVar("Fact")


class Analysis(ABC, Generic[Fact]):
    """The rules by which one kind of fact passes through a traced function."""

    @abstractmethod
    def constant(self, value: object) -> Fact:
        """The fact about an array that the function holds."""

    @abstractmethod
    def either(self, one: Fact, other: Fact) -> Fact:
        """The fact about a value that may come from either of two values, whose facts are given."""

    @abstractmethod
    def step(self, equation: JaxprEqn, operands: list[Fact]) -> Fact:
        """The fact about the results of a step that is no call, `scan` or `cond`."""

    def inside(self, equation: JaxprEqn) -> "Analysis[Fact]":
        """The analysis to apply to `equation`, and to the functions that it calls."""
        return self

    def follow(self, closed: Body, inputs: Sequence[Fact], constants: Sequence[object] = ()) -> list[Fact]:
        """The facts about a function's outputs, given the facts about its `inputs`.

        Pass `constants` if `closed` is a bare `Jaxpr`, which does not hold their values.
        """
        body = getattr(closed, "jaxpr", closed)
        known = dict(zip(body.invars, inputs, strict=True))
        held = constants or getattr(closed, "consts", ())
        known.update(zip(body.constvars, map(self.constant, held), strict=True))

        def read(variable: Atom) -> Fact:
            return self.constant(variable.val) if isinstance(variable, Literal) else known[variable]

        for equation in body.eqns:
            if equation.outvars:
                results = self.inside(equation)._results(equation, list(map(read, equation.invars)))
                known.update(zip(equation.outvars, results, strict=True))
        return list(map(read, body.outvars))

    def _results(self, equation: JaxprEqn, operands: list[Fact]) -> list[Fact]:
        name = equation.primitive.name
        if name in CALLS:
            return self.follow(bodies(equation)[0], operands)
        if name == "scan":
            return self._through_scan(equation, operands)
        if name == "cond":
            index, *arguments = operands
            branches = [self.follow(body, arguments) for body in bodies(equation)]
            return [reduce(self.either, results, index) for results in zip(*branches, strict=True)]
        return [self.step(equation, operands)] * len(equation.outvars)

    def _through_scan(self, equation: JaxprEqn, operands: list[Fact]) -> list[Fact]:
        """The facts about a `scan`'s results.

        The carry brings each pass's facts to the next, so passes are repeated until its facts stop changing.
        """
        first, count = scan_arguments(equation)
        fixed, carry, rows = operands[:first], operands[first : first + count], operands[first + count :]
        while True:
            results = self.follow(bodies(equation)[0], [*fixed, *carry, *rows])
            updated = list(map(self.either, carry, results))
            if updated == carry:
                return carry + results[count:]
            carry = updated


class Dependence(Analysis[frozenset[str]]):
    """The names of the inputs that reach a value."""

    def constant(self, value: object) -> frozenset[str]:
        """No input reaches a constant."""
        return frozenset()

    def either(self, one: frozenset[str], other: frozenset[str]) -> frozenset[str]:
        """The inputs that reach either value."""
        return one | other

    def step(self, equation: JaxprEqn, operands: list[frozenset[str]]) -> frozenset[str]:
        """The inputs that reach any operand."""
        return frozenset().union(*operands)
