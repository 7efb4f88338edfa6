"""The probe's walk, which finds a tail that the draws cut short.

Particles, which are resampled draws, are moved by Hamiltonian Monte Carlo under the target. If the draws
cover the target, few particles end *beyond the draws*: where the ratio of target to runs is larger than at
any draw.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import pdtrc

from bise_ppl import _thresholds as thresholds
from bise_ppl._faults import Fault
from bise_ppl._model.potential import Potential
from bise_ppl._verdict.particles import Particles
from bise_ppl.core import fisher, hmc
from bise_ppl.core.weights import Weights, unseen_mass

# The HMC metric is fitted to a resample of `_METRIC_DRAWS` draws. The target's weights sum to 1, and a
# further weight of `_UNWEIGHTED` is spread evenly over the leading run's draws, so that a few heavy draws
# cannot collapse the metric.
_METRIC_DRAWS, _UNWEIGHTED = 2048, 0.3


class Walk(NamedTuple):
    """The `points` where the particles ended, and the share of the particles that `moved`.

    `excess` is how far the log ratio at each point exceeds its largest value at the draws.
    """

    points: np.ndarray
    excess: np.ndarray
    moved: float

    @property
    def beyond(self) -> np.ndarray:
        """Which particles ended beyond the draws."""
        return self.excess > thresholds.WALK_MARGINS[0]


def spread_of(particles: Particles) -> Particles:
    """A larger resample of the particles' weighted sample, from which the target's scales are estimated."""
    sample = particles.sample
    leading = sample.problem.pooled.owner[sample.rows] == sample.leading_run
    weights = sample.weights.ratios[0] + _UNWEIGHTED * leading / leading.sum()
    return Particles.of(sample, weights, _METRIC_DRAWS, np.random.default_rng(0))


def walk(
    particles: Particles, spread: np.ndarray, potential: Potential, steps: int, rng: np.random.Generator
) -> Walk:
    """Move the particles by `steps` transitions, with a metric fitted to the points `spread`."""
    target = potential.given({name: value[None] for name, value in particles.held().items()})
    (points,), (moved,) = hmc.move(target, fisher.of_points(spread[None]), particles.points[None], steps, rng)
    return Walk(points, particles.excess(points, np.arange(len(points))), moved)


def _is_more_than_chance(excess: np.ndarray, weights: Weights) -> bool:
    """Whether more particles passed the draws' largest log ratio than a Pareto tail would send there.

    For Pareto weights, the target's mass beyond the draws is the largest weight divided by `1 - k`, times an
    exponential variable. So the count of particles there is geometric. Counting only those that exceed the
    largest log ratio by a margin `m` multiplies its mean by `exp(-m (1 - k) / k)`.
    """
    # The fitted Pareto k is too low exactly when much of the mass is unseen, so we raise it by about its own
    # standard error.
    shape = float(np.clip(weights.pareto_k[0] + 0.1, 0.35, 0.65))
    margins = np.array(thresholds.WALK_MARGINS)
    beyond = weights.ratios.max() / (1 - shape) / np.sqrt(weights.error_model.r_eff)
    expected = len(excess) * beyond * np.exp(-margins * (1 - shape) / shape)
    counts = (excess[:, None] > margins).sum(axis=0)
    return bool(((expected / (1 + expected)) ** counts < thresholds.WALK_FALSE_ALARM).any())


def _is_more_than_allowed(beyond: np.ndarray, weights: Weights) -> bool:
    """Whether clearly more particles lie `beyond` the draws than the error bars allow for.

    The error bars have a term for that mass, and their Monte Carlo part covers a little of it too.
    """
    unseen = unseen_mass(weights.ratios, weights.pareto_k, weights.error_model.r_eff)[0]
    allowed = max(thresholds.MOST_OVER_ALLOWED * unseen, thresholds.HARMLESS_MASS / np.sqrt(weights.ess[0]))
    count = np.count_nonzero(beyond)
    return bool(count > 2 and pdtrc(count - 1, allowed * len(beyond)) < thresholds.WALK_SIGNIFICANCE)


def least_bias(shifts: np.ndarray) -> np.ndarray:
    """The absolute mean of each column of `shifts`, minus its standard error.

    A column with a single nonzero entry gives 0.
    """
    return (np.abs(shifts.sum(axis=0)) - np.linalg.norm(shifts, axis=0)) / len(shifts)


def judge(particles: Particles, spread: np.ndarray, walked: Walk) -> Fault | None:
    """The fault that a walk shows, if any."""
    weights, sd = particles.sample.weights, spread.std(axis=0)
    if (walked.excess == np.inf).mean() > thresholds.MOST_OUTSIDE_SUPPORT:
        return Fault.SUPPORT
    # Even a few particles beyond the draws can bias a mean if they lie far enough out, so the bias is checked
    # as well as their count.
    standardized = (walked.points - particles.points.mean(axis=0)) / np.where(sd > 0, sd, np.inf)
    bias = least_bias(standardized * walked.beyond[:, None]).max()
    unseen = (
        _is_more_than_chance(walked.excess, weights)
        or _is_more_than_allowed(walked.beyond, weights)
        or bias * np.sqrt(weights.ess[0]) > thresholds.MOST_BIAS
    )
    return Fault.UNSEEN_MASS if unseen else None
