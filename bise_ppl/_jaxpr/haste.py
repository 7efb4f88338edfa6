"""Three ways to run a function, from the soonest to start to the fastest: NumPy, hasty code and careful code.

They round differently, and chains magnify that. So a way is chosen from the job in hand alone, never from a
clock or from what is compiled already, and one seed always gives one result.
"""

import math
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any

import jax
import numpy as np
from jax.interpreters.partial_eval import dce_jaxpr

from bise_ppl._jaxpr.equations import flattened
from bise_ppl._jaxpr.interpreter.elementwise import SPECIAL
from bise_ppl._jaxpr.interpreter.planner import COMPILING, Cost
from bise_ppl._jaxpr.interpreter.routine import Routine, arithmetic, is_plain

_OPTIONS: dict[str, Any] = {"xla_backend_optimization_level": 0}
# On a CPU such code compiles about twice as soon and runs 5 to 10 times slower. The two even out near this
# much work, in the units of `Slice.work`, as measured on the models of the transport benchmark.
HASTY_WORK = 6e8
if jax.__version_info__ < (0, 11):
    # The older code generator is quicker still. Later releases lack it.
    _OPTIONS["xla_cpu_use_fusion_emitters"], HASTY_WORK = False, 2e9

# Even a lone question evaluates most things more than once, and a user may ask again.
_repeats = ContextVar("repeats", default=3.0)


@contextmanager
def repeating(times: float) -> Iterator[None]:
    """A context in which each evaluation is likely to be made so many `times` more often than outside it."""
    token = _repeats.set(_repeats.get() * times)
    try:
        yield
    finally:
        _repeats.reset(token)


def by_xla() -> AbstractContextManager[None]:
    """A context in which XLA makes every evaluation, for numbers to compare with its earlier ones."""
    return repeating(math.inf)


def repeats() -> float:
    """How often an evaluation is likely to be made. It is infinite where XLA must make it."""
    return _repeats.get()


class Interpreted:
    """A function, traced at an `example` of its arguments and run by NumPy. The first serves many calls.

    Attributes
    ----------
    possible
        Whether NumPy can run it at all.
    biased
        Whether it has a special function in float32. NumPy's may be off XLA's by the same amount in every
        row, so a log likelihood from the one must not be subtracted from one that the other gave.
    """

    def __init__(self, function: Any, *example: Any) -> None:
        traced = function.trace(*example)
        closed, self._results = traced.jaxpr, jax.tree.structure(traced.out_info)
        self._types = [aval.dtype for aval in closed.in_avals]
        # NumPyro's `scan` carries a random key, even where nothing draws from it.
        body = dce_jaxpr(closed.jaxpr, [True] * len(closed.out_avals), instantiate=True)[0]
        closed, fixed = (
            closed.replace(jaxpr=body, consts=closed.consts),
            [True] * len(jax.tree.leaves(example[0])),
        )
        self.possible = is_plain(closed)
        self._routine = Routine(closed, fixed) if self.possible else None
        self.cost = Cost(math.inf) if self._routine is None else self._routine.cost
        special = (step for step in flattened(body) if step.primitive.name in SPECIAL)
        self.biased = any(step.outvars[0].aval.dtype == np.float32 for step in special)

    def is_sooner(self, calls: float) -> bool:
        """Whether so many `calls` would be over before the function was compiled."""
        return self.cost.starting + calls * self.cost.running < COMPILING + self.cost.compiling

    def given(self, first: Any) -> Callable[..., Any]:
        """The function of the other arguments."""
        assert self._routine is not None
        fixed = list(map(np.asarray, jax.tree.leaves(first), self._types))
        with arithmetic():
            run = self._routine.given(*fixed)

        def function(*others: Any) -> Any:
            arrays = map(np.asarray, jax.tree.leaves(others), self._types[len(fixed) :])
            with arithmetic():
                return jax.tree.unflatten(self._results, run(*fixed, *arrays))

        return function


class Ways:
    """One function in all three ways, each made at its first use. They share its trace."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.careful = jax.jit(function)
        # This one cannot be called inside another JAX transformation.
        self.hasty = jax.jit(function, compiler_options=_OPTIONS if jax.default_backend() == "cpu" else None)
        self._interpreted: dict[Hashable, Interpreted] = {}

    def interpreted(self, *example: Any) -> Interpreted:
        """For arguments with the shapes and types of `example`."""
        leaves, structure = jax.tree.flatten(example)
        key = structure, *((leaf.shape, leaf.dtype) for leaf in leaves)
        if key not in self._interpreted:
            self._interpreted[key] = Interpreted(self.careful, *example)
        return self._interpreted[key]
