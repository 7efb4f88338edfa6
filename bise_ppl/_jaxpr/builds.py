"""A function compiled by XLA with none, some or all of its optimisations. Compiling is most of a short job.

Each such version is a *build*. The builds round differently, and Markov chains magnify that. So a build is
chosen from the size of the job alone, never from a clock or from what is compiled already, and one seed
always gives one result.
"""

from collections.abc import Callable
from typing import Generic, TypeVar, cast

import jax

Function = TypeVar("Function", bound=Callable[..., object])

_LEVEL = "xla_backend_optimization_level"
_UNOPTIMIZED: dict[str, int | bool] = {_LEVEL: 0}
# These limits were measured on a CPU, on the models of `benchmarks.blocks`. XLA's optimisation level 1 takes
# twice as long to compile as level 0, and runs ten times faster. The full build takes three times as long as
# level 0, and runs up to 13% faster still. Level 1 repays its compilation from about
# `WORK_WORTH_OPTIMIZING` operations, and the full build from about `WORK_WORTH_ALL`, as `Slice.work` counts.
WORK_WORTH_OPTIMIZING, WORK_WORTH_ALL = 3e8, 3e10
if jax.__version_info__ < (0, 11):
    # Before JAX 0.11, XLA has an older code generator that compiles faster still. The unoptimised build uses
    # it, so optimising needs more work to pay off.
    _UNOPTIMIZED["xla_cpu_use_fusion_emitters"] = False
    WORK_WORTH_OPTIMIZING = 1e9


class Builds(Generic[Function]):
    """The builds of one function. They share its trace, and each is compiled at its first call."""

    def __init__(self, function: Function) -> None:
        self.optimized = self._light = self._unoptimized = cast(Function, jax.jit(function))
        if jax.default_backend() == "cpu":
            # JAX does not allow a function with `compiler_options` to be called inside another JAX
            # transformation, so these two builds must be called directly.
            self._light = cast(Function, jax.jit(function, compiler_options={_LEVEL: 1}))
            self._unoptimized = cast(Function, jax.jit(function, compiler_options=_UNOPTIMIZED))

    def for_work(self, work: float, *, in_a_loop: bool = False) -> Function:
        """The build that would finish this much `work` soonest, counting the time to compile it.

        `in_a_loop` says that the function loops over small arrays, which the full build does not speed up.
        """
        if work < WORK_WORTH_OPTIMIZING:
            return self._unoptimized
        return self._light if in_a_loop or work < WORK_WORTH_ALL else self.optimized
