"""A record of a run's density, which shows later whether its model still gives that density.

A model may read a global or an array that it closes over. If that changes, every target changes with it, and
the weights cannot tell.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bise_ppl._errors import BiseError
from bise_ppl._jaxpr.compiled import evaluate
from bise_ppl._jaxpr.graph import Graph, Key
from bise_ppl._model.density import Draws
from bise_ppl._model.program import term_keys

# A snapshot uses this many draws, so that a change to the model shows at some of them even if it is confined
# to 1% of the posterior.
DRAWS = 256
# The same density may round differently when its operations are reordered. So values may differ by `_SLACK`
# nats, plus `_LAST_PLACES` units in the last floating-point place of the log density.
_SLACK, _LAST_PLACES = 1e-4, 32


def ids(graph: Graph) -> dict[Key, str]:
    """The ids of a graph's terms. Equal ids prove equal densities, but unequal ones prove nothing."""
    return {key: graph.ids[key] for key in term_keys(graph)}


@dataclass(frozen=True)
class Snapshot:
    """A graph's terms: their `ids`, and their `values` at some of a run's draws."""

    ids: dict[Key, str]
    values: dict[Key, np.ndarray]
    x64: bool

    @classmethod
    def of(cls, graph: Graph, draws: Draws) -> "Snapshot":
        """The snapshot of `graph`, at evenly spaced `draws`."""
        rows = np.linspace(0, len(next(iter(draws.values()))) - 1, DRAWS).astype(int)
        some = {name: value[rows] for name, value in draws.items()}
        return cls(ids(graph), evaluate(graph, term_keys(graph), some), graph.x64)

    def changed_sites(self, graph: Graph, draws: Draws) -> list[str]:
        """The sites whose log density in `graph` differs from this snapshot's by more than rounding."""
        if ids(graph) == self.ids:
            return []
        now = Snapshot.of(graph, draws).values
        epsilon = np.finfo(np.float64 if graph.x64 and self.x64 else np.float32).eps
        differing = now.keys() ^ self.values.keys()
        for key in now.keys() & self.values.keys():
            # If both graphs have the same precision, the rounding errors of a term's elements are
            # independent. The relative tolerance then shrinks with the square root of their number.
            independent = graph.shapes[key].size if graph.x64 == self.x64 else 1
            relative = _LAST_PLACES * epsilon / np.sqrt(independent or 1)
            if not np.allclose(now[key], self.values[key], relative, _SLACK, equal_nan=True):
                differing.add(key)
        return sorted(site for _, site in differing)


def refusal(model: str, sites: Sequence[str]) -> BiseError:
    """The error for a model that no longer gives its run's density."""
    where = f" at {', '.join(map(repr, sites))}" if sites else ""
    return BiseError(
        f"The model {model!r} no longer gives the density that its run was made with{where}. Something "
        "that it reads from outside, such as a global or an array that it closes over, has changed since, or "
        "is different in this process. Restore that, or refit. To vary it, make it an argument of the model."
    )
