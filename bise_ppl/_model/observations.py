"""Which cells of a model's observed sites hold real data, and how much each of those counts."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import jax.numpy as jnp
import numpy as np

from bise_ppl._jaxpr import compiled
from bise_ppl._jaxpr.graph import Graph, Key

if TYPE_CHECKING:
    from bise_ppl._model.program import Program

# Two values inside most supports. What differs between them depends on the latent values.
_SOME_VALUE, _OTHER_VALUE = 0.3, 0.6


def _at(graph: Graph, key: Key, given: Mapping[str, object], elsewhere: float = _SOME_VALUE) -> np.ndarray:
    """An output at the inputs `given`, with every other continuous input at `elsewhere`."""
    if (constant := graph.constant(key)) is not None:
        return constant
    inputs = {}
    for name in graph.reads(key):
        shape, dtype = graph.inputs[name].shape, graph.inputs[name].dtype
        default = elsewhere if jnp.issubdtype(dtype, jnp.floating) else 0
        inputs[name] = np.broadcast_to(given.get(name, default), shape).astype(dtype)
    return np.asarray(compiled.call(lambda inputs: graph.call(inputs, [key])[key], inputs, x64=graph.x64))


def imputed_elements(program: "Program", settings: Mapping[str, object]) -> dict[str, np.ndarray]:
    """The elements of observed sites that latent values fill. `settings` are the graph's traced inputs."""
    graph, found = program.graph, {}
    for name, fillers in program.parts.fillers.items():
        moved = {site: 1 if program.sites[site].discrete else _OTHER_VALUE for site in fillers}
        one, other = (_at(graph, ("observed", name), {**settings, **extra}) for extra in ({}, moved))
        differs = (one != other) & ~(np.isnan(one) & np.isnan(other))
        # Values that are drawn jointly make one element, which is no datum if any of them is imputed.
        differs = differs.any(axis=tuple(range(-program.sites[name].joint_axes, 0)))
        if differs.any():
            found[name] = np.broadcast_to(differs, program.sites[name].elements)
    return found


def multipliers(program: "Program", site: str) -> np.ndarray:
    """What the model multiplies each element of a site by: its `scale`, or 0 if it is masked or imputed."""
    graph = program.graph
    shape, key = program.sites[site].elements, ("multiplier", site)
    # A mask that depends on latent values hides no element for good.
    is_known = key in graph.ids and not graph.depends_on(key)
    found = np.broadcast_to(_at(graph, key, {}) if is_known else 1.0, shape)
    key = ("log factor", site)
    if key in graph.ids and found.size > 1 and graph.depends_on(key):
        # A factor may be masked by hand, with `where`. A term that is 0 even at NaN reads no latent value.
        is_zero = _at(graph, key, {}) == 0
        if is_zero.any():
            found = np.where(is_zero & (_at(graph, key, {}, np.nan) == 0), 0.0, found)
    return found
