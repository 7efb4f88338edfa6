"""Compiling with XLA's optimisations off, for jobs so small that compiling is most of them."""

from collections.abc import Callable
from typing import Any

import jax

_OPTIONS: dict[str, Any] = {"xla_backend_optimization_level": 0}
# On a CPU such code compiles about twice as soon and runs 5 to 10 times slower. The two even out near this
# much work, in the units of `Slice.work`, as measured on the models of the transport benchmark.
HASTY_WORK = 6e8
if jax.__version_info__ < (0, 11):
    # The older code generator is quicker still. Later releases lack it.
    _OPTIONS["xla_cpu_use_fusion_emitters"], HASTY_WORK = False, 2e9


def hasty_jit(function: Callable[..., Any]) -> Callable[..., Any]:
    """`jax.jit`, with the least compiling. The result cannot be called inside another JAX transformation."""
    return jax.jit(function, compiler_options=_OPTIONS if jax.default_backend() == "cpu" else None)
