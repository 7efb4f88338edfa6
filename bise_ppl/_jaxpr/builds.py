"""A function compiled by XLA with none, some or all of its optimisations. Compiling is most of a short job.

The builds round differently, and Markov chains magnify that. So a build is chosen from the size of the job
alone, never from a clock or from what is compiled already, and one seed always gives one result.
"""

from collections.abc import Callable
from typing import Generic, TypeVar, cast

import jax

Function = TypeVar("Function", bound=Callable[..., object])

_LEVEL = "xla_backend_optimization_level"
_UNOPTIMIZED: dict[str, int | bool] = {_LEVEL: 0}
# Measured on a CPU, on the models of `benchmarks.blocks`. Level 1 compiles in twice the time of level 0, and
# runs ten times faster. The full build compiles in three times that of level 0, and gains up to 13% more.
# Each pays from about this much work on, in the units of `Slice.work`.
WORK_WORTH_OPTIMIZING, WORK_WORTH_ALL = 3e8, 3e10
if jax.__version_info__ < (0, 11):
    # The older code generator compiles sooner still, which moves the first limit. Later releases lack it.
    _UNOPTIMIZED["xla_cpu_use_fusion_emitters"] = False
    WORK_WORTH_OPTIMIZING = 1e9


class Builds(Generic[Function]):
    """The builds of one function. They share its trace, and each is compiled at its first call."""

    def __init__(self, function: Function) -> None:
        self.optimized = self._light = self._unoptimized = cast(Function, jax.jit(function))
        if jax.default_backend() == "cpu":
            # JAX does not allow these builds to be called inside another of its transformations.
            self._light = cast(Function, jax.jit(function, compiler_options={_LEVEL: 1}))
            self._unoptimized = cast(Function, jax.jit(function, compiler_options=_UNOPTIMIZED))

    def for_work(self, work: float, *, in_a_loop: bool = False) -> Function:
        """The build that would finish so much work first, compilation included.

        Small arrays `in_a_loop` gain nothing from the full build.
        """
        if work < WORK_WORTH_OPTIMIZING:
            return self._unoptimized
        return self._light if in_a_loop or work < WORK_WORTH_ALL else self.optimized
