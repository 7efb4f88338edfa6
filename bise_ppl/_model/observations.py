"""Which cells of a model's observed sites hold real data, and how much each of those counts."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

import jax.numpy as jnp
import numpy as np

from bise_ppl._jaxpr import compiled
from bise_ppl._jaxpr.graph import Graph, Key
from bise_ppl._model import elements, weights
from bise_ppl._model.parts import Role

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


class Observation(NamedTuple):
    """The real data of one site, flat, and each element's scale times its row weight and its power.

    A `factor` does not show its `values`. The site `has_jacobian` if the model has a factor that may be one.
    """

    values: np.ndarray | None
    weights: np.ndarray
    has_jacobian: bool


def observations(program: "Program") -> dict[str, Observation]:
    """What a model observes, by site. The program must have no traced settings."""
    graph, parts, powers = program.graph, program.parts, program.site_powers()
    terms = parts.named(Role.ROWS, Role.SUMMED, Role.AMBIGUOUS)
    constants = [name for name in parts.named(Role.SUMMED) if not graph.depends_on(("term", name))]
    found = {}
    for term in (name for name in terms if name not in constants):
        for name in program.sites[term].members or (term,):
            site, scales = program.sites[name], multipliers(program, name)
            counts = np.array(scales * powers.get(term, 1.0))
            if name in program.row_weights:
                counts = counts * weights.of_rows(
                    name, site.elements, site.bundled, program.row_weights[name]
                )
            for element, power in elements.of(name, program.spec.powers).items():
                counts[program.position(element)] *= power
            values = None
            if ("observed", name) in graph.ids:
                values = _at(graph, ("observed", name), {})
                event = values.shape[values.ndim - site.joint_axes :]
                values = np.broadcast_to(values, scales.shape + event)[scales > 0].ravel()
            found[name] = Observation(values, counts[scales > 0], bool(constants or parts.row_terms(term)))
    return found
