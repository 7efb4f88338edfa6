"""The search for mass that fresh draws have missed, for a block of targets.

The probe's line scan finds what lies along an axis or at a mirror image. A mode that lies elsewhere is found
by starting far away and going uphill.
"""

from typing import NamedTuple

import numpy as np

from bise_ppl._routes.transport.posteriors import Posteriors
from bise_ppl._verdict import modes, scan
from bise_ppl.core import ascent, fisher

# The search starts from this many of a target's draws, which extend to about 3 sds from their mean.
POINTS = 256
# The targets of a block share `MOST_CLIMBS` uphill climbs, but each gets at least `FEWEST_CLIMBS`. More
# climbs are likelier to find a small basin, but take time. In a block, the climbs cost half as much as
# drawing from a fitted proposal.
FEWEST_CLIMBS, MOST_CLIMBS = 32, 256
# The scan lays this many lines in each direction for a lone target. A target in a large block gets a single
# line in each direction.
MOST_LINES = 8
# A spike (a peak too narrow for chains to enter) is confirmed on this many lines in each direction. With
# fewer, `Lines.typical` would not discard the most extreme line, so a single line could decide.
_CONFIRMING_LINES = 3


class Found(NamedTuple):
    """Whether each target has `unseen` mass, and if so some `places` `(target, place, coordinate)` in it.

    `spike` is the coordinate along which the density has a peak too narrow for the chains to enter, or -1 if
    there is no such peak.
    """

    unseen: np.ndarray
    places: np.ndarray
    spike: np.ndarray


def repeated(chosen: np.ndarray, count: int) -> np.ndarray:
    """For each row of the mask `chosen`, the indices of its first `count` true entries, cycled if too few."""
    turn = np.arange(count) % np.maximum(chosen.sum(axis=1, keepdims=True), 1)
    return np.take_along_axis(np.argsort(~chosen, axis=1, kind="stable"), turn, axis=1)


def _scanned(
    posteriors: Posteriors,
    points: np.ndarray,
    ess: np.ndarray,
    scales: np.ndarray,
    repeats: int,
    rng: np.random.Generator,
) -> scan.Found:
    """The line scan, with `repeats` lines in each direction.

    In the coordinates `scales`, it ignores anything over `modes.FAR` sds from the mean of `points`.
    """
    mean, reach = points.mean(axis=1, keepdims=True), np.full((len(points), 1, points.shape[-1]), np.inf)
    limits = modes.FAR * np.take_along_axis(points.std(axis=1), scales, axis=1)
    np.put_along_axis(reach[:, 0], scales, limits, axis=1)

    def at_nodes(nodes: np.ndarray) -> np.ndarray:
        is_too_far = (np.abs(nodes - mean) > reach).any(axis=-1)
        return np.where(is_too_far, -np.inf, posteriors.potential.log_density(nodes))

    return scan.of_fresh_draws(
        posteriors.space, at_nodes, points, ess, rng, posteriors.memory, repeats=repeats
    )


def look(
    posteriors: Posteriors,
    metric: fisher.Normal,
    points: np.ndarray,
    log_density: np.ndarray,
    ess: np.ndarray,
    rng: np.random.Generator,
    scales: np.ndarray | None = None,
) -> Found:
    """Search beyond each target's equally weighted `points` `(target, point, coordinate)`.

    `log_density` holds the log density at the points. The larger the effective size `ess`, the less missed
    mass is tolerated. `scales` `(target, scale)` are coordinates that the chains already explore by jumps, so
    the scan goes only a few sds along them.
    """
    potential, repeats = posteriors.potential, max(1, MOST_LINES // len(points))
    scales = np.zeros((len(points), 0), int) if scales is None else scales
    scanned = _scanned(posteriors, points, ess, scales, repeats, rng)
    # A single line may cross a thin ridge, which looks like a spike. So a spike must show on several lines.
    rows = np.flatnonzero(scanned.spike >= 0)
    if len(rows) and repeats < _CONFIRMING_LINES:
        again = _scanned(posteriors.take(rows), points[rows], ess[rows], scales[rows], _CONFIRMING_LINES, rng)
        scanned.spike[rows] = again.spike
    search = modes.Search(posteriors.space, potential, metric, points)
    climbs = max(FEWEST_CLIMBS, MOST_CLIMBS // len(points))
    places, found = search.other_modes(log_density, posteriors.old[posteriors.outlying], climbs, rng)
    places, found = np.concatenate([scanned.point[:, None], places], axis=1), np.c_[scanned.unseen, found]
    rows = np.flatnonzero(found.any(axis=1))
    if len(rows):
        found[rows] &= ascent.is_smooth(potential.take(rows), places[rows], metric.scale[rows])
    places = np.take_along_axis(places, repeated(found, modes.PLACES)[..., None], axis=1)
    return Found(found.any(axis=1), places, scanned.spike)
