"""Checks on how the function passed to `expect` behaves in regions that no draw reached."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from bise_ppl import _thresholds as thresholds
from bise_ppl._errors import BiseError
from bise_ppl._model.density import Draws
from bise_ppl._sample import WeightedSample
from bise_ppl._verdict import scan
from bise_ppl._verdict.particles import Particles
from bise_ppl._verdict.walk import Walk, least_bias
from bise_ppl.core import lines as quadrature

# A callable that evaluates the user's function at some draws, under the target of a sample. It returns an
# array `(draw, element)`.
Quantity = Callable[[WeightedSample, Draws], np.ndarray]
# In a sweep, the quantity's tail is first checked under this many evenly spaced targets. A larger number
# takes more time, but is less likely to skip a narrow stretch of targets that fail.
_PICKS = 5


@dataclass(frozen=True)
class Tails:
    """A `quantity` under the target of some `particles`, with its elements' range and sd at the draws.

    It `is_event` if all its values there are 0 or 1.
    """

    particles: Particles
    quantity: Quantity
    low: np.ndarray
    high: np.ndarray
    sd: np.ndarray
    is_event: bool

    @classmethod
    def of(cls, particles: Particles, quantity: Quantity) -> "Tails":
        """Evaluate the quantity at the sample's draws."""
        sample = particles.sample
        values, weights = (
            np.nan_to_num(quantity(sample, sample.draws).astype(float)),
            sample.weights.values[0],
        )
        low, high = values.min(axis=0), values.max(axis=0)
        # A quantity that is 0 at every draw, or 1 at every draw, may be the indicator of an event whose other
        # outcome no draw saw. Its error bar already allows for that outcome, so its range is taken as 0 to 1.
        is_event = ((values == 0) | (values == 1)).all(axis=0)
        low, high = np.where(is_event, 0, low), np.where(is_event, 1, high)
        with np.errstate(over="ignore", invalid="ignore"):
            sd = np.sqrt(weights @ np.square(values - weights @ values))
        return cls(particles, quantity, low, high, sd, bool(is_event.all()))

    def _overshoot(self, points: np.ndarray, which: np.ndarray) -> np.ndarray:
        """How far the quantity lies outside its range at `points`. A NaN counts as inside."""
        try:
            values = self.quantity(self.particles.sample, self.particles.draws_at(points, which)).astype(
                float
            )
        except BiseError:
            # A function in plain Python, such as `math.log`, may refuse values that no draw has.
            return np.zeros((len(points), len(self.low)))
        return np.nan_to_num(values - np.clip(values, self.low, self.high), posinf=1e100, neginf=-1e100)

    def leaves_its_range(self, walked: Walk) -> bool:
        """Whether the particles that walked beyond the draws have values that no error bar allows for."""
        overshoot = self._overshoot(walked.points, np.arange(len(walked.points))) * walked.beyond[:, None]
        allowed = self.particles.sample.weights.unseen[0] * (self.high - self.low)
        return bool((least_bias(overshoot) > allowed).any())

    def has_infinite_variance(self, most_lines: int, rng: np.random.Generator) -> bool:
        """Whether nearly all of the quantity's variance lies where no draw does, as at the pole of a ratio.

        The scan integrates the target's density times `1 + z²`, where `z` is the overshoot in sds.
        """
        particles, varies = self.particles, (self.high > self.low) & (self.sd > 1e-12 * np.abs(self.high))
        lines = scan.lay_lines(particles.space, particles.points[None], most_lines, rng, most_repeats=4)
        if lines is None or not varies.any():
            return False

        def squares(line: np.ndarray, position: np.ndarray) -> np.ndarray:
            overshoot = self._overshoot(lines.points(line, position), lines.start[line])
            farthest = np.abs(overshoot[:, varies] / self.sd[varies]).max(axis=1)
            return np.square(np.minimum(farthest, thresholds.FARTHEST_VALUE))

        def log_tilted(line: np.ndarray, position: np.ndarray) -> np.ndarray:
            log_density = particles.log_density(lines.points(line, position), lines.start[line])
            return log_density + np.log1p(squares(line, position))

        nodes = lines.first_nodes(rng)
        # If the function stays within an sd of its range at every node, as a bounded function does, we can
        # stop before paying for any evaluation of the density.
        if squares(*nodes).max() < 1:
            return False
        nodes, values = quadrature.refine(nodes, log_tilted)
        unseen = quadrature.shares(nodes, values + np.log(nodes.widths)) * (squares(*nodes) > 1)
        return bool(lines.typical(nodes, unseen).max() > thresholds.MOST_UNSEEN_VARIANCE)


def by_bisection(count: int, fails: Callable[[int], bool]) -> np.ndarray:
    """Which of `count` positions fail, by bisection. Positions between two that agree share their result."""
    picks = np.unique(np.linspace(0, count - 1, _PICKS).round().astype(int)).tolist()
    failed, gaps = np.full(count, fails(0)), list(itertools.pairwise(picks))
    while gaps:
        low, high = gaps.pop()
        if fails(low) == fails(high) or high == low + 1:
            failed[low + 1 : high + 1] = fails(high)
        else:
            gaps += [(low, (low + high) // 2), ((low + high) // 2, high)]
    return failed
