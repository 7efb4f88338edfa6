"""A traced function that NumPy runs, step by step."""

from collections.abc import Callable, Sequence
from itertools import zip_longest
from operator import itemgetter
from typing import Any

import numpy as np

from bise_ppl._jaxpr.equations import flattened
from bise_ppl._jaxpr.interpreter.planner import Cost, Planner, Step

# A step's function, what takes its inputs from the slots, its output's slot, and the slots not read after it.
_Call = tuple[Callable[..., Any], Callable[[list[Any]], Sequence[Any]], int, list[int]]


def is_plain(closed: Any) -> bool:
    """Whether a traced function only computes with arrays: it has no random key, callback or effect."""
    steps = list(flattened(closed))
    ends = [*closed.jaxpr.constvars, *closed.jaxpr.invars, *closed.jaxpr.outvars]
    variables = [*ends, *(var for step in steps for var in (*step.invars, *step.outvars))]
    types = {getattr(var.aval, "dtype", None) for var in variables}
    return (
        not closed.effects
        and all(isinstance(dtype, np.dtype) and dtype.kind != "V" for dtype in types)
        and all(step.primitive.name != "pure_callback" for step in steps)
    )


def _taker(inputs: Sequence[int]) -> Callable[[list[Any]], Sequence[Any]]:
    """From the slots to those at `inputs`. `itemgetter` of one position would give no sequence."""
    if len(inputs) > 1:
        return itemgetter(*inputs)
    return itemgetter(slice(inputs[0], inputs[0] + 1) if inputs else slice(0))


def _needed(steps: Sequence[Step], wanted: set[int]) -> tuple[list[_Call], list[Cost]]:
    """The steps that fill the slots `wanted`, and their costs. The slots that they read join `wanted`."""
    calls, costs = [], []
    for function, inputs, output, cost in reversed(steps):
        if output.slot in wanted:
            calls.append((function, _taker(inputs), output.slot, list(set(inputs) - wanted)))
            costs.append(cost)
            wanted.update(inputs)
    return calls[::-1], costs


def arithmetic() -> np.errstate:
    """The context in which a routine must run. NumPy warns of nothing, and raises where a step underflows."""
    return np.errstate(all="ignore", under="raise")


def _flushed(function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    """A step's result with 0 for each subnormal number, as XLA has it on a CPU."""
    with np.errstate(under="ignore"):
        result = function(*arguments)
        return result * (np.abs(result) >= np.finfo(result.dtype).tiny)


def _run(calls: Sequence[_Call], slots: list[Any]) -> None:
    for function, take, output, done_with in calls:
        try:
            slots[output] = function(*take(slots))
        except FloatingPointError:
            slots[output] = _flushed(function, take(slots))
        for at in done_with:
            slots[at] = None


class Routine:
    """A plain traced function. Those of its first inputs that are `fixed` stay the same over many calls.

    Its `cost` follows from shapes alone, so it is the same on every machine.
    """

    def __init__(self, closed: Any, fixed: Sequence[bool]) -> None:
        planner, body = Planner(Routine), getattr(closed, "jaxpr", closed)
        inputs = [planner.new(var.aval.shape, bool(flag)) for var, flag in zip_longest(body.invars, fixed)]
        self._outputs = [
            value.slot for value in map(planner.whole, planner.call(closed, inputs), body.outvars)
        ]
        self._slots, self._fixed = planner.slots, [value.slot for value in inputs if value.fixed]
        wanted = set(self._outputs)
        self._each_time, each_time = _needed([s for s in planner.steps if not s.output.fixed], wanted)
        self._once, once = _needed([s for s in planner.steps if s.output.fixed], wanted)
        _, starting, compiling = map(sum, zip(Cost(), *each_time, *once, strict=True))
        ahead = sum(cost.running for cost in once)
        self.cost = Cost(sum(cost.running for cost in each_time), starting + ahead, compiling)

    def given(self, *fixed: Any) -> Callable[..., list[Any]]:
        """The function of all the inputs. What follows from the `fixed` ones alone is computed now."""
        shared = self._slots.copy()
        for at, value in zip(self._fixed, fixed, strict=True):
            shared[at] = value
        _run(self._once, shared)

        def function(*inputs: Any) -> list[Any]:
            slots = shared.copy()
            slots[: len(inputs)] = inputs
            _run(self._each_time, slots)
            return [slots[at] for at in self._outputs]

        return function
