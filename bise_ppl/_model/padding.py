"""Log densities of different formulas, padded to one formula so that they share compiled code.

Alternatives often differ in the family of one prior. A padded density holds every family, with all but its
own switched off. The switches are data, so they change nothing that is compiled.
"""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bise_ppl._jaxpr.graph import Graph, Key, Outputs
from bise_ppl._model.density import Density, Term

# Terms that are switched off still cost work. They may add this many operations, and this part of the rest.
_FREE_WORK, _EXTRA_PART = 2000, 0.25

# Terms by their keys and formulas.
Slots = dict[tuple[Key, str], Term]


def slots_of(densities: Iterable[Density]) -> Slots:
    """One term for each formula that a site has in `densities`."""
    terms = (term for density in densities for term in density.values())
    return {(term.key, term.graph.slice((term.key,)).structure): term for term in terms}


def _switched(term: Term, is_on: Any, draw: dict[str, Any]) -> Any:
    """A term at a draw, or else 0. Its inputs are switched too, to stop a NaN in its gradient."""
    reads = term.graph.reads(term.key)
    inputs = {name: jnp.where(is_on, draw[name], jax.lax.stop_gradient(draw[name])) for name in sorted(reads)}
    return jnp.where(is_on, term.graph.call(inputs, [term.key])[term.key], 0)


def padded(density: Density, slots: Slots) -> Density:
    """`density` with a term in each of `slots`, or as it is where that would be costly or gain nothing."""
    own, graph = slots_of([density]), next(iter(density.values())).graph
    if not own.keys() < slots.keys():
        return density
    filled = {slot: own.get(slot, slots[slot]) for slot in sorted(slots)}
    terms = list(filled.values())
    alike = all(
        (term.graph.inputs, term.graph.x64) == (graph.inputs, graph.x64) and not term.graph.opaque
        for term in terms
    )
    needed = graph.slice(tuple(sorted(term.key for term in density.values()))).work
    work = sum(term.graph.slice((term.key,)).work for term in terms)
    if not alike or work > (1 + _EXTRA_PART) * needed + _FREE_WORK:
        return density

    switches = np.array([slot in own for slot in filled])
    keys = [("term", str(at)) for at in range(len(terms))]

    def outputs(draw: dict[str, Any]) -> Outputs:
        parts = zip(keys, terms, jnp.asarray(switches), strict=True)
        return {key: _switched(term, is_on, draw) for key, term, is_on in parts}

    whole = Graph(outputs, graph.inputs, graph.x64)
    return {whole.ids[key]: Term(whole, key, term.power) for key, term in zip(keys, terms, strict=True)}
