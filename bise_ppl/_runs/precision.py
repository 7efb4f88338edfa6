"""Float64 draws of a model that was written for float32.

Such draws are evaluated in float64. Some models run that way, but their custom derivatives, callbacks or
jitted functions then fail to differentiate, and the checks and the probe need a gradient.
"""

import jax
import numpy as np

from bise_ppl._jaxpr.compiled import DEFAULT_MEMORY
from bise_ppl._model import program
from bise_ppl._model.density import Draws
from bise_ppl._model.potential import Potential
from bise_ppl._model.space import Space


def _has_gradient(space: Space) -> bool:
    try:
        return Potential.of(space, space.program.density(), DEFAULT_MEMORY) is not None
    except AssertionError:
        # JAX raises an AssertionError for a `custom_vjp` whose result has the wrong precision.
        return False


def _fits_float32(draws: np.ndarray) -> bool:
    """Whether rounding to float32 moves the draws by under 1% of their sd. Dates, for example, move more."""
    with np.errstate(over="ignore"):
        error, spread = np.abs(draws.astype(np.float32) - draws).max(axis=0), draws.std(axis=0)
    return bool(np.all((error <= 0.01 * spread) | (np.ptp(draws, axis=0) == 0)))


def with_gradient(space: Space, draws: Draws) -> Space:
    """`space`, or its float32 version if only that has a gradient and the draws fit in float32."""
    double = space.program
    if not double.graph.x64 or jax.config.read("jax_enable_x64") or not space.free or _has_gradient(space):
        return space
    if not all(_fits_float32(draws[name]) for name in space.free):
        return space
    latents = {
        name: jax.ShapeDtypeStruct(each.shape, jax.dtypes.canonicalize_dtype(each.dtype))
        for name, each in double.latents.items()
    }
    single = Space(program.trace(double.spec, latents, False))
    return single if _has_gradient(single) else space
