"""A function compiled by XLA with or without its optimisations, since compiling is most of a short job.

The two builds round differently, and Markov chains magnify that. So a build is chosen from the size of the
job alone, never from a clock or from what is compiled already, and one seed always gives one result.
"""

from collections.abc import Callable
from typing import Generic, TypeVar, cast

import jax

Function = TypeVar("Function", bound=Callable[..., object])

_UNOPTIMIZED: dict[str, int | bool] = {"xla_backend_optimization_level": 0}
# On a CPU, unoptimised code compiles about twice as soon and runs 5 to 10 times slower. The two builds cost
# the same near this much work, in the units of `Slice.work`, as measured on `benchmarks.transport`'s models.
WORK_WORTH_OPTIMIZING = 6e8
if jax.__version_info__ < (0, 11):
    # The older code generator compiles sooner still. Later releases lack it.
    _UNOPTIMIZED["xla_cpu_use_fusion_emitters"] = False
    WORK_WORTH_OPTIMIZING = 2e9


class Builds(Generic[Function]):
    """Both builds of one function. They share its trace, and each is compiled at its first call."""

    def __init__(self, function: Function) -> None:
        options = _UNOPTIMIZED if jax.default_backend() == "cpu" else None
        self.optimized = cast(Function, jax.jit(function))
        # JAX does not allow this build to be called inside another of its transformations.
        self.unoptimized = cast(Function, jax.jit(function, compiler_options=options))

    def for_work(self, work: float) -> Function:
        """The build that would finish so much work first, compilation included."""
        return self.unoptimized if work < WORK_WORTH_OPTIMIZING else self.optimized
