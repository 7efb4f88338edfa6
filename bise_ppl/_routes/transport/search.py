"""The search for mass that fresh draws have missed, for a block of targets.

The probe's line scan finds what lies along an axis or at a mirror image. A mode that lies elsewhere is found
by starting far away and going uphill.
"""

from typing import NamedTuple

import numpy as np

from bise_ppl._routes.transport.posteriors import Posteriors
from bise_ppl._verdict import scan
from bise_ppl.core import ascent, fisher, hmc

# The search starts from this many of a target's draws, which extend to about 3 sds from their mean.
POINTS = 256
# The number of uphill climbs for each target: the fewest in a large block, and the most for a lone target.
# More climbs are likelier to find a small basin, but take time. In a block, the climbs cost half as much as
# drawing from a fitted proposal.
FEWEST_CLIMBS, MOST_CLIMBS = 32, 256
# A climb with one coordinate held takes this many steps, which is enough for a regression's coefficients.
HELD_STEPS = 6
# The scan lays this many lines in each direction for a lone target. A target in a large block gets a single
# line in each direction.
MOST_LINES = 8
# A mode is ignored if its log density is this many nats below another mode's. At equal widths it would have
# 0.005% of the mass.
NEGLIGIBLE = 10.0
# A summit is another mode only if it is this many sds from the draws' mean in some coordinate.
FAR = 4.0
# The search reports at most this many locations of unseen mass for each target.
PLACES = 4


class Found(NamedTuple):
    """Whether each target has `unseen` mass, and if so some `places` `(target, place, coordinate)` in it.

    `spike` is the coordinate of a spike that no chain could enter, or -1.
    """

    unseen: np.ndarray
    places: np.ndarray
    spike: np.ndarray


def repeated(chosen: np.ndarray, count: int) -> np.ndarray:
    """For each row, the first `count` columns that are `chosen`, repeated in turn if they are too few."""
    turn = np.arange(count) % np.maximum(chosen.sum(axis=1, keepdims=True), 1)
    return np.take_along_axis(np.argsort(~chosen, axis=1, kind="stable"), turn, axis=1)


def _axes(posteriors: Posteriors, count: int, rng: np.random.Generator) -> np.ndarray:
    """`count` coordinates, one from each site in turn, so that a large site does not crowd out a scale."""
    movable = posteriors.moving & ~posteriors.angles
    sites = [own[movable[own]] for own in posteriors.space.coordinates.values()]
    sites = sorted((own for own in sites if len(own)), key=len) or [np.zeros(1, int)]
    return np.array([rng.choice(sites[at % len(sites)]) for at in range(count)])


def _along_axes(
    posteriors: Posteriors, metric: fisher.Normal, points: np.ndarray, count: int, rng: np.random.Generator
) -> np.ndarray:
    """Starts for a mode that opens only where one coordinate is far out, `count` on each side of the mean.

    Take a regression whose prior conflicts with its data. One mode blames a large noise, and the other has a
    small noise and a close fit. To reach the second, the noise is held small while the coefficients adapt,
    and is then set to the best value along its axis.
    """
    targets, size = len(points), points.shape[-1]
    mean, sd = points.mean(axis=1, keepdims=True), points.std(axis=1, keepdims=True)
    held = np.arange(size) == np.repeat(_axes(posteriors, count, rng), 2)[None, :, None]
    # A logarithm is moved by 3 to 7, and any other coordinate by 20 to 200 sds.
    level = rng.uniform(size=(targets, 2 * count, 1))
    length = np.where(posteriors.logarithms, 3 + 4 * level, sd * 20 * 10**level)
    offsets = held * length * np.resize([-1, 1], (2 * count, 1))
    across = metric.force(1.0 * held)
    across /= np.linalg.norm(across, axis=-1, keepdims=True)
    adapted = ascent.climb(posteriors.potential, metric, mean + offsets, across, HELD_STEPS).points
    lines = adapted[:, :, None] + np.linspace(-0.9, 0.2, 16)[:, None] * offsets[:, :, None]
    heights = hmc.state_at(posteriors.potential, lines.reshape(targets, -1, size)).log_density
    best = heights.reshape(lines.shape[:3]).argmax(axis=-1)
    return np.take_along_axis(lines, best[..., None, None], axis=2)[:, :, 0]


def _far_starts(
    posteriors: Posteriors, metric: fisher.Normal, points: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Starts far out in all coordinates or in one, with signs flipped, near 0, and at old draws."""
    targets, size = len(points), points.shape[-1]
    count = max(FEWEST_CLIMBS, MOST_CLIMBS // targets) // 8
    mean, sd = points.mean(axis=1, keepdims=True), points.std(axis=1, keepdims=True)
    # The first starts lie 5 to 150 sds away.
    lengths = 5 * 30 ** rng.uniform(size=(targets, 3 * count, 1))
    starts = [
        mean + sd * lengths * rng.standard_normal((targets, 3 * count, size)),
        _along_axes(posteriors, metric, points, count, rng),
        mean * rng.choice([-1, 1], (targets, count, size)),
        rng.uniform(-2, 2, (targets, count, size)),
        np.broadcast_to(posteriors.old[np.resize(posteriors.outlying, count)], (targets, count, size)),
    ]
    near = posteriors.within_reach(np.concatenate(starts, axis=1), mean)
    return np.where(posteriors.moving & ~posteriors.angles, near, mean)


def _other_modes(
    posteriors: Posteriors,
    metric: fisher.Normal,
    points: np.ndarray,
    log_density: np.ndarray,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """The highest summits far from `points`, and which of them are separated from `points` by a valley."""
    summits = ascent.climb(posteriors.potential, metric, _far_starts(posteriors, metric, points, rng))
    mean, sd = points.mean(axis=1, keepdims=True), points.std(axis=1, keepdims=True)
    is_far = (np.abs(summits.points - mean) > FAR * sd)[..., posteriors.moving].any(axis=-1)
    height = np.where(is_far, summits.log_density, -np.inf)
    best = np.argsort(-height, axis=1)[:, :PLACES]
    places = summits.of_chains(best).points
    high = np.take_along_axis(height, best, axis=1) > log_density.mean(axis=1, keepdims=True) - NEGLIGIBLE
    rows = np.flatnonzero(high.any(axis=1))
    if len(rows):
        # We look for a valley between each summit and the highest of the points. The points' mean would not
        # do, because it may itself lie in a valley if the points cover several modes.
        centre = np.broadcast_to(points[rows, log_density[rows].argmax(axis=1)][:, None], places[rows].shape)
        potential = posteriors.potential.take(rows)
        high[rows] &= ascent.has_valley(potential, metric.take(rows), places[rows], centre)
    return places, high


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

    `log_density` is that at the points. What counts as too much mass depends on `ess`, the effective size.
    The scan stays near the points in the coordinates `scales` `(target, scale)`, along which the chains jump.
    """
    potential = posteriors.potential
    mean, reach = points.mean(axis=1, keepdims=True), np.full((len(points), 1, potential.size), np.inf)
    if scales is not None:
        limits = FAR * np.take_along_axis(points.std(axis=1), scales, axis=1)
        np.put_along_axis(reach[:, 0], scales, limits, axis=1)

    def at_nodes(nodes: np.ndarray) -> np.ndarray:
        return np.where((np.abs(nodes - mean) > reach).any(axis=-1), -np.inf, potential.log_density(nodes))

    scanned = scan.of_fresh_draws(
        posteriors.space,
        at_nodes,
        points,
        ess,
        rng,
        posteriors.memory,
        repeats=max(1, MOST_LINES // len(points)),
    )
    places, found = _other_modes(posteriors, metric, points, log_density, rng)
    places, found = np.concatenate([scanned.point[:, None], places], axis=1), np.c_[scanned.unseen, found]
    rows = np.flatnonzero(found.any(axis=1))
    if len(rows):
        found[rows] &= ascent.is_smooth(potential.take(rows), places[rows], metric.scale[rows])
    places = np.take_along_axis(places, repeated(found, PLACES)[..., None], axis=1)
    return Found(found.any(axis=1), places, scanned.spike)
