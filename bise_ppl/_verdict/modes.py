"""The search for a mode that lies on none of the scan's lines, by starting far away and going uphill.

The point where a climb ends is called a *summit*. The search is used both for the runs' weighted draws and
for fresh draws.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import expit, logsumexp

from bise_ppl import _thresholds as thresholds
from bise_ppl._model.potential import Potential
from bise_ppl._model.space import Space
from bise_ppl._verdict.particles import Particles
from bise_ppl.core import ascent, fisher, hmc

# No far start or jump moves the log or logit of a bounded site by more than this, a factor of 22,000. Much
# farther out, float32 turns many densities into noise. Chains themselves may go anywhere.
MOST_LOG_STEP = 10.0
# A climb that holds one coordinate fixed takes this many steps, which is enough for a regression's
# coefficients to adapt.
HELD_STEPS = 6
# A mode is ignored if its log density is this many nats below another mode's. At equal widths it would have
# 0.005% of the mass.
NEGLIGIBLE = 10.0
# A summit is another mode only if it is this many sds from the draws' mean in some coordinate.
FAR = 4.0
# For each target, the search examines this many of the highest summits, and the same number of the summits
# with the most estimated mass.
PLACES = 4
# A normal is fitted to a mode in this many rounds. One round is exact for a normal mode, and the second
# corrects for a start at the wrong width. A round has two points for each coordinate, within these limits.
_ROUNDS, _ROUND_POINTS = 2, (64, 512)
# A normal fits some points badly if their log ratios to it have an sd over this. Their mean is then too high
# by half of its square, 4.5 nats, which would hide a mode with 1% of the mass.
_POOR_FIT = 3.0


def within_reach(space: Space, points: np.ndarray, centre: np.ndarray) -> np.ndarray:
    """Clip far starts so that no bounded site's coordinate is over `MOST_LOG_STEP` from `centre`."""
    reach = np.where(space.logarithms, MOST_LOG_STEP, np.inf)
    return np.clip(points, centre - reach, centre + reach)


def _axes(space: Space, count: int, rng: np.random.Generator) -> np.ndarray:
    """Choose `count` coordinates, from each site in turn, so that large sites do not crowd out scalars."""
    movable = space.moving & ~space.angles
    sites = [own[movable[own]] for own in space.coordinates.values()]
    sites = sorted((own for own in sites if len(own)), key=len) or [np.zeros(1, int)]
    return np.array([rng.choice(sites[at % len(sites)]) for at in range(count)])


@dataclass(frozen=True)
class Search:
    """A search for other modes of some targets' log densities (`potential`), beyond their `points`.

    The points are equally weighted draws, `(target, point, coordinate)`. `metric` sets the scale of the
    climbs.
    """

    space: Space
    potential: Potential
    metric: fisher.Normal
    points: np.ndarray

    @property
    def _mean_and_sd(self) -> tuple[np.ndarray, np.ndarray]:
        return self.points.mean(axis=1, keepdims=True), self.points.std(axis=1, keepdims=True)

    def _along_axes(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """`2 * count` starts, for a mode that can be reached only by first moving one coordinate far out.

        Take a regression whose prior conflicts with its data. One mode blames a large noise, and the other
        has a small noise and a close fit. To reach the second, the noise is held small while the coefficients
        adapt, and is then set to the best value along its axis.
        """
        (targets, _, size), (mean, sd) = self.points.shape, self._mean_and_sd
        held = np.arange(size) == np.repeat(_axes(self.space, count, rng), 2)[None, :, None]
        # A logarithm is moved by 3 to 7, and any other coordinate by 20 to 200 sds.
        level = rng.uniform(size=(targets, 2 * count, 1))
        length = np.where(self.space.logarithms, 3 + 4 * level, sd * 20 * 10**level)
        offsets = held * length * np.resize([-1, 1], (2 * count, 1))
        across = self.metric.force(1.0 * held)
        across /= np.linalg.norm(across, axis=-1, keepdims=True)
        adapted = ascent.climb(self.potential, self.metric, mean + offsets, across, HELD_STEPS).points
        lines = adapted[:, :, None] + np.linspace(-0.9, 0.2, 16)[:, None] * offsets[:, :, None]
        heights = hmc.state_at(self.potential, lines.reshape(targets, -1, size)).log_density
        best = heights.reshape(lines.shape[:3]).argmax(axis=-1)
        return np.take_along_axis(lines, best[..., None, None], axis=2)[:, :, 0]

    def _far_starts(self, outlying: np.ndarray, climbs: int, rng: np.random.Generator) -> np.ndarray:
        """The starting points of each target's `climbs` climbs, which are of five kinds.

        They lie far out in every coordinate, far out in one coordinate, at the mean with random signs, near
        0, and at the points `outlying`.
        """
        (targets, _, size), (mean, sd), count = self.points.shape, self._mean_and_sd, climbs // 8
        # The first starts lie 5 to 150 sds away.
        lengths = 5 * 30 ** rng.uniform(size=(targets, 3 * count, 1))
        starts = [
            mean + sd * lengths * rng.standard_normal((targets, 3 * count, size)),
            self._along_axes(count, rng),
            mean * rng.choice([-1, 1], (targets, count, size)),
            rng.uniform(-2, 2, (targets, count, size)),
            np.broadcast_to(np.resize(outlying, (count, size)), (targets, count, size)),
        ]
        near = within_reach(self.space, np.concatenate(starts, axis=1), mean)
        return np.where(self.space.moving & ~self.space.angles, near, mean)

    def _where(self, summits: hmc.State) -> tuple[np.ndarray, np.ndarray]:
        """Which summits are far from `self.points`, and which are inside the limits of `within_reach`.

        A climb that ends beyond those limits has usually run up a funnel's neck, or into rounding noise.
        """
        mean, sd = self._mean_and_sd
        is_far = (np.abs(summits.points - mean) > FAR * sd)[..., self.space.moving].any(axis=-1)
        return is_far, (within_reach(self.space, summits.points, mean) == summits.points).all(axis=-1)

    def other_modes(
        self, log_density: np.ndarray, outlying: np.ndarray, climbs: int, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """The best summits, and a mask of those that are other modes.

        Another mode is far from `self.points`, is not much lower than they are, and has a valley between it
        and them. `log_density` holds the log density at those points. Of the `climbs` climbs, some start at
        the old draws `outlying`.
        """
        summits = ascent.climb(self.potential, self.metric, self._far_starts(outlying, climbs, rng))
        is_far, is_in_reach = self._where(summits)
        height = np.where(is_far & is_in_reach, summits.log_density, -np.inf)
        # If a mode is wider in many coordinates than the mode that the draws are in, it may be far lower and
        # still hold most of the mass. So the climbs that began far out in one coordinate go on at widths of
        # their own, and are ranked a second time, by height plus log volume.
        along_axes = np.tile(np.arange(3 * (climbs // 8), 5 * (climbs // 8)), (len(height), 1))
        tops, volume = ascent.rescaled_climb(self.potential, self.metric, summits.of_chains(along_axes))
        is_far, is_in_reach = self._where(tops)
        # Out of reach, rounding can make the density flat, so a large volume is not believed there.
        volume = np.where(is_in_reach, volume, np.minimum(volume, 0))
        mass = np.where(is_far, tops.log_density + volume, -np.inf)
        (places, levels), (wide_places, wide_levels) = _best(summits, height), _best(tops, mass)
        places, levels = np.concatenate([places, wide_places], axis=1), np.c_[levels, wide_levels]
        high = levels > log_density.mean(axis=1, keepdims=True) - NEGLIGIBLE
        rows = np.flatnonzero(high.any(axis=1))
        if len(rows):
            # We look for a valley between each summit and the highest of the points. The points' mean would
            # not do, because it may itself lie in a valley if the points cover several modes.
            highest = self.points[rows, log_density[rows].argmax(axis=1)]
            centre = np.broadcast_to(highest[:, None], places[rows].shape)
            potential, metric = self.potential.take(rows), self.metric.take(rows)
            high[rows] &= ascent.has_valley(potential, metric, places[rows], centre)
        # A summit's volume is only a rough guess. So a summit that was chosen for its volume is kept only if
        # importance sampling confirms its mass.
        for row, place in np.argwhere(high[:, PLACES:]) + np.array([0, PLACES]):
            _, log_odds = self.weigh(row, places[row, place], log_density[row])
            high[row, place] = logsumexp(log_odds) > -NEGLIGIBLE
        return places, high

    def weigh(self, row: int, summit: np.ndarray, log_density: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """An importance sample of the mode at `summit`, for the target `row`: points and log weights.

        The weights sum to the ratio of two masses: this mode's, over that of the region which `self.points`
        cover. `log_density` is the target's log density at `self.points`.
        """
        potential, metric = self.potential.take(np.array([row])), self.metric.take(np.array([row]))
        # The mean of these log ratios overestimates the log mass, and an importance sample underestimates it,
        # so chance seldom fails a target. But if the metric fits the points badly, that mean is far too high.
        # Both masses are then sampled alike, so that their biases largely cancel.
        own = _log_ratios(self.points[row], log_density, metric)
        log_own_mass = own.mean()
        if own.std() > _POOR_FIT:
            _, own = _importance_sample(potential, metric, self.points[row].mean(axis=0))
            log_own_mass = logsumexp(own)
        points, log_weights = _importance_sample(potential, metric, summit)
        return points, log_weights - log_own_mass


def _best(summits: hmc.State, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The points of each target's `PLACES` summits with the highest `scores`, and those scores."""
    best = np.argsort(-scores, axis=1)[:, :PLACES]
    return summits.of_chains(best).points, np.take_along_axis(scores, best, axis=1)


def _importance_sample(
    potential: Potential, metric: fisher.Normal, centre: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Draws from a normal fitted to one target's mode at `centre`, and log weights that sum to its mass."""
    count = int(np.clip(2 * len(centre), *_ROUND_POINTS))
    white = np.random.default_rng(0).standard_normal((1, count, len(centre)))
    # The normal starts narrow, in case the mode is narrower than the metric.
    normal = replace(metric, mean=centre[None], scale=metric.scale / 10)
    state = hmc.state_at(potential, normal.colour(white))
    for _ in range(_ROUNDS):
        if np.isfinite(state.log_density).all():
            normal = replace(fisher.fit(state.points, state.gradients, normal.scale), mean=centre[None])
            state = hmc.state_at(potential, normal.colour(white))
    return state.points[0], _log_ratios(state.points[0], state.log_density[0], normal) - np.log(count)


def _log_ratios(points: np.ndarray, log_density: np.ndarray, normal: fisher.Normal) -> np.ndarray:
    """The log ratio of one target's density to a normal's at `points`, without the normal's factor of 2π."""
    squares = np.square(normal.whiten(points[None])[0]).sum(axis=-1)
    return log_density + squares / 2 + normal.log_volume[0]


def has_unseen_mode(
    particles: Particles, spread: np.ndarray, potential: Potential, rng: np.random.Generator
) -> bool:
    """Whether a target's weighted draws missed a mode with enough mass to move a mean or a probability.

    The covariance of the points `spread` sets the scale of the climbs. As in the line scan, mass counts only
    where the ratio of target to runs is larger than at any draw. So a mirror-image mode that the runs'
    posterior also has is no fault, unless the change favours it.
    """
    metric, own = fisher.of_points(spread[None]), particles.points
    log_density = hmc.state_at(potential, own[None]).log_density
    search = Search(particles.space, potential, metric, own[None])
    (places,), (found,) = search.other_modes(log_density, own, len(own), rng)
    if not found.any():
        return False
    found &= ascent.is_smooth(potential, places[None], metric.scale)[0]
    for summit in places[found]:
        points, log_odds = search.weigh(0, summit, log_density[0])
        is_unseen = particles.excess(points, np.zeros(len(points), int)) > thresholds.SCAN_MARGIN
        share = expit(logsumexp(np.where(is_unseen, log_odds, -np.inf)))
        distance = np.nanmax(np.abs(summit - metric.mean[0]) / metric.scale[0])
        severity = max(share / thresholds.MOST_MISSED_MASS, share * distance / thresholds.MOST_BIAS)
        if severity * np.sqrt(particles.sample.weights.ess[0]) > 1:
            return True
    return False
