"""Which cells of a model's observed sites hold real data, and which are masked or imputed."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from bise_ppl._jaxpr import compiled
from bise_ppl._jaxpr.graph import Graph, Key

if TYPE_CHECKING:
    from bise_ppl._model.program import Program

# To see which cells hold data, we evaluate the model at made-up latent values of about these sizes. The first
# two sizes lie inside most supports.
_SOME_SIZE, _OTHER_SIZE = 0.3, 0.6
_EXTREME_SIZES = (1e-3, 1e3, -1e3)


def _at(graph: Graph, key: Key, given: Mapping[str, ArrayLike], size: float = _SOME_SIZE) -> np.ndarray:
    """An output at the inputs `given`. Other continuous inputs get unequal values of about `size`."""
    constant = graph.constant(key)
    if constant is not None:
        return constant
    rng, inputs = np.random.default_rng(0), {}
    for name in sorted(graph.reads(key)):
        shape, dtype = graph.inputs[name].shape, graph.inputs[name].dtype
        default = size * rng.uniform(0.8, 1.2, shape) if jnp.issubdtype(dtype, jnp.floating) else 0
        inputs[name] = np.broadcast_to(given.get(name, default), shape).astype(dtype)
    return np.asarray(compiled.call(lambda inputs: graph.call(inputs, [key])[key], inputs, x64=graph.x64))


def imputed_elements(program: "Program", settings: Mapping[str, ArrayLike]) -> dict[str, np.ndarray]:
    """The elements of observed sites that latent values fill. `settings` are the graph's traced inputs."""
    graph, found = program.graph, {}
    for name, fillers in program.parts.fillers.items():
        moved = {site: 1 if program.sites[site].discrete else _OTHER_SIZE for site in fillers}
        one, other = (_at(graph, ("observed", name), {**settings, **extra}) for extra in ({}, moved))
        differs = (one != other) & ~(np.isnan(one) & np.isnan(other))
        # Values that are drawn jointly make one element. The element does not count as data if any of its
        # values is imputed.
        differs = differs.any(axis=tuple(range(-program.sites[name].joint_axes, 0)))
        if differs.any():
            found[name] = np.broadcast_to(differs, program.sites[name].elements)
    return found


def multipliers(program: "Program", site: str) -> np.ndarray:
    """What the model multiplies each element of a site by: its `scale`, or 0 if it is masked or imputed."""
    graph = program.graph
    shape, key = program.sites[site].elements, ("multiplier", site)
    # A mask that depends on latent values does not hide an element at every draw, so it is ignored.
    is_known = key in graph.ids and not graph.depends_on(key)
    found = np.broadcast_to(_at(graph, key, {}) if is_known else 1.0, shape)
    key = ("log factor", site)
    if key in graph.ids and found.size > 1 and graph.depends_on(key):
        # A user may mask rows of a factor by setting their terms to 0. An unmasked row's term can also round
        # to 0, so a row counts as masked only if it stays 0 at very small and very large latent values.
        is_zero = _at(graph, key, {}) == 0
        for size in _EXTREME_SIZES if is_zero.any() else ():
            is_zero &= ~(np.abs(_at(graph, key, {}, size)) > 0)
        found = np.where(is_zero, 0.0, found)
    return found
