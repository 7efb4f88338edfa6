"""Finding the latent values that a fold frees, by testing which elements of the log density depend on each.

A fold *frees* a latent value if it leaves out all the data that depend on that value. An *element* is one
entry of a site's log density. Freed values that share a row or an element of a prior, such as a group's
intercept and slope, form one *effect*, and are integrated together.
"""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from bise_ppl._jaxpr.compiled import Compiled, batch_size
from bise_ppl._model.density import Draws
from bise_ppl._routes.integrate.coordinates import Coordinates

# These codes replace a fold's number. `KEPT` marks data that no fold leaves out, and `PRIOR` marks elements
# of the log density that are not data.
KEPT, PRIOR = -1, -2
# An effect may hold at most this many latent values. The cost of its curvature grows with the square of its
# size, and the 13 nodes of the quadrature cannot cover more dimensions.
LARGEST_EFFECT = 6
# Effects that share an element of a prior are dependent, so they are integrated in separate passes, called
# turns. Each turn costs as much as the first. The steps of a random walk need two turns, and the cells of a
# lattice a few more.
MOST_TURNS = 4
# To find which elements of the log density depend on a latent value, the value is moved by each of these
# steps, each time from a different draw. One trial would not do, since an element may be flat in places.
_STEPS = (2.0, -2.0, 0.5)
_ELEMENTS = ("elements", "")


@dataclass(frozen=True)
class Effects:
    """Effects that share no element, and so are independent given all the other latent values.

    `values` `(effect, slot)` holds the positions of each effect's values in the flat latent vector, padded
    with -1. `of_element` gives, for each element, the effect that it depends on, or -1.
    """

    values: np.ndarray
    of_element: np.ndarray


def _moved(values: np.ndarray, step: float, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    """`values` moved in the direction of `step`: halfway to the bound on that side, if there is one."""
    bound = upper if step > 0 else lower
    return np.where(np.isfinite(bound), (values + bound) / 2, values + step * (1 + np.abs(values)))


def _freed(
    coordinates: Coordinates, fold_of: np.ndarray, draws: Draws, memory: float
) -> tuple[np.ndarray, np.ndarray, sparse.csr_array]:
    """The positions of the freed values, the fold that frees each, and the elements that depend on each."""
    graph = coordinates.graph(lambda draw: {_ELEMENTS: jnp.concatenate(coordinates.elements(draw))}, {})
    elements, total = Compiled(graph, [_ELEMENTS], memory), len(next(iter(draws.values())))
    probes = {name: draws[name][np.linspace(0, total - 1, len(_STEPS)).astype(int)] for name in draws}
    values = coordinates.join(probes)
    count = values.shape[1]
    size = min(count, batch_size(16 * (len(fold_of) + count), memory, 1024))

    def at(probe: int, rows: np.ndarray) -> np.ndarray:
        others = {
            name: np.broadcast_to(value[probe], (size, *value.shape[1:])) for name, value in probes.items()
        }
        return np.nan_to_num(elements(others | coordinates.split(rows))[_ELEMENTS])

    # Rounding can differ between positions in a batch. So the unmoved draw is evaluated at every position,
    # and each moved draw is compared with the result at its own position.
    unmoved = [at(probe, np.tile(row, (size, 1))) for probe, row in enumerate(values)]
    freed, folds, patterns = [], [], []
    for start in range(0, count, size):
        index = np.arange(start, min(start + size, count))
        moves = np.zeros((len(index), len(fold_of)), bool)
        for probe, (row, step) in enumerate(zip(values, _STEPS, strict=True)):
            rows = np.tile(row, (size, 1))
            rows[index - start, index] = _moved(row, step, *coordinates.bounds)[index]
            moves |= (at(probe, rows) != unmoved[probe])[: len(index)]
        # A latent value is freed if it affects some data, and all the data that it affects lie in one fold.
        data = moves & (fold_of != PRIOR)
        first = fold_of[data.argmax(axis=1)]
        moves_others = (data & (fold_of != first[:, None])).any(axis=1)
        own = data.any(axis=1) & (first >= 0) & ~moves_others
        freed.append(index[own])
        folds.append(first[own])
        patterns.append(sparse.csr_array(moves[own]))
    return np.concatenate(freed), np.concatenate(folds), sparse.vstack(patterns, format="csr")


def _members(fold: np.ndarray, pattern: sparse.csr_array) -> sparse.csr_array:
    """Group the freed values into effects, as a boolean matrix `(effect, freed value)`.

    Values of one `fold` that move a common element belong to one effect. Effects with more than
    `LARGEST_EFFECT` values are dropped.
    """
    count = len(fold)
    one, other = (pattern @ pattern.T).nonzero()
    together = fold[one] == fold[other]
    links = sparse.csr_array((together[together], (one[together], other[together])), (count, count))
    effect = csgraph.connected_components(links, directed=False)[1]
    members = sparse.csr_array((np.ones(count, bool), (effect, np.arange(count))))
    return members[np.flatnonzero(np.diff(members.indptr) <= LARGEST_EFFECT)]


def _turns(meets: sparse.csr_array) -> np.ndarray:
    """A turn for each effect, by greedy colouring: effects that share an element get different turns."""
    turns = np.full(meets.shape[0], -1)
    for effect in range(len(turns)):
        taken = set(turns[meets.indices[meets.indptr[effect] : meets.indptr[effect + 1]]].tolist())
        turns[effect] = min(set(range(len(taken) + 1)) - taken)
    return turns


def _with_whole_rows(pattern: sparse.csr_array, row_of: np.ndarray) -> sparse.csr_array:
    """`pattern`, where a value that moves any element of a row counts as moving the whole row.

    An effect's integral replaces the terms of its rows. So it must hold all of their elements, such as a
    Jacobian that does not depend on the effect, and no two effects may share a row.
    """
    elements = np.flatnonzero(row_of >= 0)
    entries = np.ones(len(elements), bool), (elements, row_of[elements])
    in_row = sparse.csr_array(entries, (len(row_of), row_of.max() + 1))
    return pattern + pattern @ in_row @ in_row.T


def find(
    coordinates: Coordinates, fold_of: np.ndarray, row_of: np.ndarray, draws: Draws, memory: float
) -> list[Effects]:
    """The effects that folds free, as one `Effects` for each turn. Empty if none can be integrated out.

    For each element of the log density, `fold_of` gives its fold, `KEPT` or `PRIOR`, and `row_of` its row or
    -1.
    """
    program = coordinates.program
    # A discrete latent value can switch which elements depend on a continuous value, so trials at a few draws
    # would not find all the dependencies.
    if not coordinates.shapes or any(program.sites[name].discrete for name in program.latents):
        return []
    freed, fold, pattern = _freed(coordinates, fold_of, draws, memory)
    pattern = _with_whole_rows(pattern, row_of)
    # Many values that all enter one element, as under a joint prior, cannot be separated into small effects.
    # We stop early, because finding that out pair by pair would cost the square of their number.
    if not len(freed) or pattern.sum(axis=0).max() > LARGEST_EFFECT * MOST_TURNS:
        return []
    members = _members(fold, pattern)
    moves = members @ pattern
    turns = _turns(moves @ moves.T)
    if turns.max(initial=0) >= MOST_TURNS:
        return []
    found = []
    for turn in np.unique(turns):
        own, of_element = members[np.flatnonzero(turns == turn)], np.full(len(fold_of), -1)
        sizes = np.diff(own.indptr)
        values = np.full((len(sizes), sizes.max()), -1)
        values[np.arange(sizes.max()) < sizes[:, None]] = freed[own.indices]
        number, element = (own @ pattern).nonzero()
        of_element[element] = number
        found.append(Effects(values, of_element))
    return found
