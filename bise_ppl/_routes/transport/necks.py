"""The necks of funnels, found from the log density alone, however the model writes it.

A coordinate is a funnel's *scale* if moving it makes the posterior much narrower in other coordinates. We
move such a coordinate in steps. At each step we fit a normal to the *section* of the posterior there, which
is the density of the other coordinates given the scale. The normals give the scale's marginal density, as in
a nested Laplace approximation, at depths that no draw has reached.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp

from bise_ppl import _thresholds as thresholds
from bise_ppl._model.potential import SLOT_WIDTH, Potential
from bise_ppl._routes.transport.posteriors import Posteriors
from bise_ppl.core import fisher, hmc

# These limits bound the cost. At most `_MOST_TRIED` coordinates are tested as scales. They come from the
# sites with at most `_LONGEST_SCALE` elements, or from the smallest sites if all are larger. At most
# `_MOST_SCALES` scales are followed for a target. A section covers only the `_MOST_FITTED` coordinates whose
# curvature changes most with the scale.
_MOST_TRIED, _LONGEST_SCALE, _MOST_SCALES, _MOST_FITTED = 32, 6, 3, 512
# A coordinate counts as a scale if moving it by `_SHIFT` sds multiplies the curvature in other coordinates by
# over `_STIFFER`. In a normal hierarchy of 2 to 500 groups, the factor is over 4 unless a scale of 0 is 10
# nats less likely than the best scale.
_SHIFT, _STIFFER = 6.0, 3.0
# Each step aims to halve the width of the section. The steps end where the scale's log density has fallen by
# `_NEGLIGIBLE` nats, or where the section is so narrow that float32 would soon fail to resolve it.
_MOST_STEPS, _NEGLIGIBLE, _NARROWEST = 24, 12.0, 1e-4
# A section is fitted for at most `_MOST_ROUNDS` rounds, and only while a round gains over `_SMALL_GAIN` nats.
# A round evaluates about one pair of opposite points for each fitted coordinate. With few targets it
# evaluates more, so that they have about `_LONE_PAIRS` pairs between them.
_MOST_ROUNDS, _SMALL_GAIN, _LONE_PAIRS = 10, 0.15, 96


class Section(NamedTuple):
    """For each target, a normal approximation to its posterior at one value of the scale.

    `mean` `(target, coordinate)` includes that value. In the fitted coordinates, a draw is `mean + z @ root`,
    where `z` is standard normal and `root` is `(target, fitted, fitted)`. `log_mass` is the scale's log
    marginal density up to a constant, estimated by importance sampling from the normal.
    """

    mean: np.ndarray
    root: np.ndarray
    log_mass: np.ndarray

    def take(self, rows: np.ndarray) -> "Section":
        """The sections of some targets."""
        return Section(*(field[rows] for field in self))


def _design(size: int, targets: int) -> np.ndarray:
    """Points that look like standard normal draws, with a mean of exactly 0 and a covariance of exactly I.

    Every section uses the same points, so that their noise largely cancels between sections.
    """
    pairs = max(_LONE_PAIRS // targets, SLOT_WIDTH // 2 * (1 + 2 * size // SLOT_WIDTH))
    half = np.linalg.qr(np.random.default_rng(0).standard_normal((pairs, size))).Q * np.sqrt(pairs)
    return np.concatenate([half, -half])


def _newton_step(
    section: Section, fitted: np.ndarray, white: np.ndarray, force: np.ndarray, rate: np.ndarray
) -> Section:
    """The sections after the fraction `rate` of a Newton step on their means and covariances.

    `force` holds the gradients at the points `white`. Both are in the coordinates in which the section is
    standard normal.
    """
    # By Stein's lemma, the regression of the gradients on the points gives the mean curvature. It is floored
    # below, so that a step at most doubles a variance: a density that is not log-concave can show no
    # curvature at all.
    curvature = -white.T @ force / len(white)
    precisions, axes = np.linalg.eigh((curvature + curvature.mT) / 2)
    precisions = np.maximum(precisions, 0.5)[:, None]
    shift = np.clip(force.mean(axis=1, keepdims=True) @ axes / precisions, -2, 2) @ axes.mT
    mean = section.mean.copy()
    mean[:, fitted] += rate[:, None] * (shift @ section.root)[:, 0]
    return section._replace(
        mean=mean, root=axes * precisions ** (-rate[:, None, None] / 2) @ axes.mT @ section.root
    )


def _fit(
    potential: Potential,
    fitted: np.ndarray,
    white: np.ndarray,
    start: Section,
    floor: np.ndarray | float = -np.inf,
) -> Section:
    """Improve the sections `start` by Newton steps on their variational lower bounds.

    One step is exact if the true section is normal. We stop early on a section whose log mass cannot be
    expected to rise above `floor`.
    """
    rows, floor = np.arange(potential.count), np.broadcast_to(floor, potential.count)
    bound, rate = np.full(len(rows), -np.inf), np.ones(len(rows))
    trial, best = start, Section(start.mean.copy(), start.root.copy(), bound.copy())
    force = np.tile(-white, (len(rows), 1, 1))
    for _ in range(_MOST_ROUNDS):
        points = np.repeat(trial.mean[:, None], len(white), axis=1)
        points[..., fitted] += white @ trial.root
        state = hmc.state_at(potential.take(rows), points)
        log_ratio = state.log_density + np.square(white).sum(axis=1) / 2
        log_ratio += np.linalg.slogdet(trial.root).logabsdet[:, None]
        # Points that a hard constraint rules out count for no mass, and pull the fit in no direction.
        possible = state.log_density > -np.inf
        mean = np.sum(log_ratio, axis=1, where=possible) / possible.sum(axis=1)
        level = mean + np.log(possible.mean(axis=1))
        gain = level - bound[rows]
        better, kept = gain > 0, rows[gain > 0]
        bound[kept], best.log_mass[kept] = level[better], logsumexp(log_ratio, axis=1)[better]
        best.mean[kept], best.root[kept] = trial.mean[better], trial.root[better]
        pull = state.gradients[better][..., fitted] @ trial.root[better].mT
        force[kept] = np.where(possible[better][..., None], pull, -white)
        # A step that lowered the bound is tried again, shorter.
        rate[rows] = np.where(better, np.minimum(2 * rate[rows], 1), rate[rows] / 3)
        # Half the variance of the log ratios is about the most that the bound could still gain.
        room = np.where(possible, log_ratio, mean[:, None]).var(axis=1) / 2
        rows = rows[
            (np.minimum(np.abs(gain), room) > _SMALL_GAIN) & (best.log_mass[rows] + room > floor[rows])
        ]
        if not len(rows):
            break
        trial = _newton_step(best.take(rows), fitted, white, force[rows], rate[rows])
    return best


@dataclass(frozen=True)
class Funnel:
    """A funnel that some targets share: the coordinate `scale` sets the width of the coordinates `fitted`.

    `sd` is each target's sd of the scale, signed to point into the neck. `centre` is the section at the
    scale's mean. `white` holds the standard normal points that are used to fit every section.
    """

    potential: Potential
    scale: int
    fitted: np.ndarray
    white: np.ndarray
    sd: np.ndarray
    centre: Section

    def take(self, rows: np.ndarray) -> "Funnel":
        """The funnel of some of the targets."""
        return replace(
            self, potential=self.potential.take(rows), sd=self.sd[rows], centre=self.centre.take(rows)
        )

    @property
    def _first_step(self) -> np.ndarray:
        """Two sds of the scale, but at most 0.5, which nearly halves the widths if the scale is their log."""
        return np.clip(2 * self.sd, -0.5, 0.5)

    def descend(self, sign: int = 1) -> Iterator[tuple[np.ndarray, Section, np.ndarray, np.ndarray]]:
        """Move the scale in steps from the centre into the neck, or towards the wide end if `sign` is -1.

        Each step yields the indices of the targets that took it, their sections, the steps' lengths, and each
        section's width relative to the centre's, in the direction where that ratio is least.
        """
        rows = np.flatnonzero(self.centre.log_mass > -np.inf)
        section, width = self.centre.take(rows), np.ones(len(rows))
        inverse, step = np.linalg.pinv(self.centre.root), sign * self._first_step[rows]
        for _ in range(_MOST_STEPS):
            if not len(rows):
                return
            moved = section.mean.copy()
            moved[:, self.scale] += step
            floor = self.centre.log_mass[rows] - _NEGLIGIBLE
            section = _fit(
                self.potential.take(rows), self.fitted, self.white, section._replace(mean=moved), floor
            )
            before, width = width, np.linalg.svd(section.root @ inverse[rows], compute_uv=False)[:, -1]
            yield rows, section, np.abs(step), width
            step = step * np.clip(np.log(2) / np.abs(np.log(before / width)), 0.5, 1.5)
            goes_on = (section.log_mass > floor) & (width > _NARROWEST)
            rows, section, width, step = rows[goes_on], section.take(goes_on), width[goes_on], step[goes_on]

    def neck_variance(self) -> np.ndarray:
        """The part of the scale's variance that comes from the neck, in units of the draws' variance."""
        start = self.centre.mean[:, self.scale]
        log_masses = np.full((_MOST_STEPS + 1, len(start)), -np.inf)
        squares = np.zeros(log_masses.shape)
        log_masses[0] = self.centre.log_mass + np.log(np.abs(self._first_step) / 2)
        for number, (rows, section, length, width) in enumerate(self.descend(), 1):
            distance = (section.mean[:, self.scale] - start[rows]) / self.sd[rows]
            log_masses[number, rows] = section.log_mass + np.log(length)
            squares[number, rows] = np.where(width < thresholds.NECK_WIDTH, distance**2, 0)
        # The steps cover one side of the mean, which has about half of the mass.
        shares = np.exp(log_masses - logsumexp(log_masses, axis=0)) / 2
        return np.nan_to_num(np.sum(shares * squares, axis=0))


def _units(coordinates: np.ndarray, size: int) -> np.ndarray:
    """The unit vectors along some coordinates, as a cloud `(1, vector, coordinate)`."""
    return 1.0 * (coordinates[None, :, None] == np.arange(size))


def _stiffening(
    potential: Potential, metric: fisher.Normal, tried: np.ndarray, sd: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """How the curvature in other coordinates grows when a `tried` coordinate moves down or up.

    The first result, `(target, tried, side)`, is the growth in the trace of the whitened curvature. It is 0
    unless the curvature grew by a factor of over `_STIFFER`. The second, `(target, tried, side, coordinate)`,
    is the mean squared change of the curvature in each coordinate.
    """
    targets, size = metric.mean.shape
    # In whitened coordinates, moving along `along` changes the tried coordinate, and the others follow their
    # regression on it. Moving at right angles to `along` leaves the tried coordinate as it is.
    along = metric.force(_units(tried, size))
    unit = np.linalg.norm(along, axis=-1, keepdims=True)
    along = (along / unit)[:, :, None, None]
    across = np.random.default_rng(0).choice([-1.0, 1.0], (3, size)) * metric.moving
    across = across - np.sum(across * along, axis=-1, keepdims=True) * along
    shifts = (_SHIFT * sd[:, tried, None] / unit * np.array([0, -1, 1]))[..., None, None] * along
    white = np.stack([shifts - across, shifts + across], axis=1)
    _, gradients = potential.at(metric.colour(white.reshape(targets, -1, size)))
    forces = metric.force(gradients).reshape(white.shape)
    # A central difference of the gradients gives the curvature matrix times `across`. The axes are (target,
    # tried, shift, direction, coordinate).
    bend = (forces[:, 0] - forces[:, 1]) / 2
    growth = bend[:, :, 1:] - bend[:, :, :1]
    growth = growth - np.sum(growth * along, axis=-1, keepdims=True) * along
    # If the curvature grows by a factor of 1 + g in n directions, `trace` is n g and `squares` sums to n g².
    trace, squares = np.sum(growth * across, axis=-1).mean(axis=-1), np.square(growth).mean(axis=-2)
    factor = 1 + squares.sum(axis=-1) / trace
    # If the implied n is far under 1, the curvature's axes have only rotated, and it has not grown. The limit
    # of 0.4 is a judgement, which leaves room for the noise of a few random directions when n is 1.
    is_stiffer = (factor > _STIFFER) & (trace / (factor - 1) > 0.4)
    return np.where(is_stiffer, np.nan_to_num(trace), 0), squares


def find(
    posteriors: Posteriors, metric: fisher.Normal, points: np.ndarray, ess: np.ndarray | float
) -> Iterator[tuple[np.ndarray, Funnel, np.ndarray]]:
    """The funnels whose necks matter, given equally weighted `points` `(target, point, coordinate)`.

    Yields the indices of the targets that have a funnel, the funnel, and each target's bias. The bias is the
    change in the scale's variance if the neck were missed, in standard errors at an effective size of `ess`.
    A neck matters if its bias is over `NECK_BIAS`.
    """
    potential, sd = posteriors.potential, points.std(axis=1, dtype=float)
    movable = np.flatnonzero(posteriors.space.moving & ~posteriors.space.angles)
    if len(movable) < 2:
        return
    sizes = [own.size for own in posteriors.space.coordinates.values()]
    site_size = np.repeat(sizes, sizes)[movable]
    count = np.sum(site_size <= max(_LONGEST_SCALE, site_size.min()))
    tried = movable[np.argsort(site_size, kind="stable")[: min(count, _MOST_TRIED)]]
    metric = replace(metric, mean=points.mean(axis=1, dtype=float))
    growth, response = _stiffening(potential, metric, tried, sd)
    least = np.sort(growth.reshape(len(sd), -1), axis=1)[:, -_MOST_SCALES:].min(axis=1)
    followed = (growth > 0) & (growth >= least[:, None, None])
    pairs = np.argwhere(followed.any(axis=0))
    for at, side in sorted(pairs, key=lambda pair: -growth[:, *pair].max()):
        rows, scale = np.flatnonzero(followed[:, at, side]), int(tried[at])
        others = movable[movable != scale]
        fitted = np.sort(others[np.argsort(-response[rows, at, side].sum(axis=0)[others])[:_MOST_FITTED]])
        root = metric.take(rows).step(_units(fitted, potential.size))[..., fitted]
        own, start = potential.take(rows), Section(metric.mean[rows], root, np.zeros(len(rows)))
        white, signed_sd = _design(len(fitted), len(sd)), (2 * side - 1) * sd[rows, scale]
        funnel = Funnel(own, scale, fitted, white, signed_sd, _fit(own, fitted, white, start))
        errors = funnel.neck_variance() * np.sqrt(np.broadcast_to(ess, len(sd))[rows] / 2)
        matters = np.flatnonzero(errors > thresholds.NECK_BIAS)
        if len(matters):
            yield rows[matters], funnel.take(matters), errors[matters]
