"""Rule 5: looking for target mass that no draw reached.

Weights cannot show such mass. So particles are resampled from the draws and moved under the target, and those
that pass the largest ratio of any draw are counted. Scouts then try jumps that the particles could not make.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from scipy.special import pdtrc

from bise_ppl._faults import Fault
from bise_ppl._model import density, padding
from bise_ppl._model.density import Draws
from bise_ppl._model.potential import Potential
from bise_ppl._model.program import KEY
from bise_ppl._model.space import Space
from bise_ppl._runs.pooled import take
from bise_ppl._sample import Failed, WeightedSample
from bise_ppl._verdict import scouts
from bise_ppl.core import hmc, jumps
from bise_ppl.core.summaries import resample
from bise_ppl.core.weights import unseen_mass

# One target's budget. A cheap model gets the most steps, and a costly one what WORK pays for. One for which
# even the fewest steps would cost MOST_WORK is not probed unless the user gives a number of gradients.
MOST_STEPS, FEWEST_STEPS = 40, 4
WORK, MOST_WORK = 1.5e9, 2e10
FEWEST_PARTICLES = 32

# The user's function, under the target of a sample, at some draws: `(draw, element)`.
Quantity = Callable[[WeightedSample, Draws], np.ndarray]


def _is_more_than_allowed(excess: np.ndarray, unseen: float) -> bool:
    """Whether clearly more particles lie beyond the draws than the part `unseen` that errors allow for."""
    count = np.count_nonzero(excess > hmc.MARGINS[0])
    return bool(pdtrc(count - 1, 1.5 * unseen * len(excess)) < 0.01) if count > 2 else False


class ProbeResult(NamedTuple):
    """The fault that the probe found, if any, and whether it could look everywhere."""

    fault: Fault | None = None
    complete: bool = False

    def faults(self, targets: np.ndarray) -> list[Failed]:
        """The fault as one of some targets."""
        detail = "found by the probe" if self.fault is Fault.SUPPORT else ""
        return [Failed(targets, self.fault, detail)] if self.fault else []


@dataclass(frozen=True)
class Probe:
    """`budget` is the user's `probe=`: True, False or a number of gradients.

    Where the mean of a `quantity` is the whole answer, the probe also asks what that does beyond the draws.
    """

    budget: bool | int
    seed: int
    quantity: Quantity | None = None

    def _plan(self, potential: Potential) -> tuple[int, int]:
        """The particles and steps that the budget pays for."""
        particles = potential.particles
        if self.budget is not True:
            if self.budget < particles * hmc.LEAPFROG_STEPS * FEWEST_STEPS:
                particles = FEWEST_PARTICLES
            return particles, self.budget // (particles * hmc.LEAPFROG_STEPS)
        step_work = potential.work * particles * hmc.LEAPFROG_STEPS
        if step_work * FEWEST_STEPS > MOST_WORK:
            return particles, 0
        return particles, int(np.clip(WORK / step_work, FEWEST_STEPS, MOST_STEPS))

    def look(self, sample: WeightedSample, slots: padding.Slots | None = None) -> ProbeResult:
        """Probe the sample of one target, which is at its own concrete settings.

        Targets that are given the same `slots` share one compiled kernel, where that is cheap.
        """
        if not self.budget or sample.log_source is None:
            return ProbeResult()
        pooled, target = sample.problem.pooled, sample.block.density
        space = pooled.runs[sample.leading_run].space
        padded = padding.padded(target, slots) if slots else target
        shared = None if padded is target else Potential.of(space, padded, pooled.memory)
        # The target's own potential sets the budget. Its gradient is traced only where none is shared.
        own = (
            Potential(space, target, pooled.memory) if shared else Potential.of(space, target, pooled.memory)
        )
        if own is None:
            return ProbeResult()
        particles, steps = self._plan(own)
        if steps < FEWEST_STEPS:
            return ProbeResult()
        rng = np.random.default_rng([self.seed, 2])
        rows = resample(sample.weights.ratios[0], particles, rng)
        start = space.unconstrain(take(sample.draws, rows), pooled.memory)
        inside = np.isfinite(start).all(axis=1)
        if inside.mean() < 0.5:
            return ProbeResult()
        search = _Search(sample, space, shared or own, rows[inside], start[inside])
        with np.errstate(all="ignore"):
            fault, moved = search.walk(steps, rng, self.quantity)
            fault = fault or search.jump(min(steps, MOST_STEPS), rng)
        drew_new_values = any(KEY in term.graph.reads(term.key) for term in target.values())
        return ProbeResult(
            fault, fault is not None or (moved > 0.5 and not space.held and not drew_new_values)
        )

    def judge(self, sample: WeightedSample) -> WeightedSample:
        """The sample of one target with what the probe finds, unless it has failed already."""
        if sample.faults:
            return sample
        probe_result = self.look(sample)
        return replace(sample.remarked(probe_result.faults(sample.index)), probed=probe_result.complete)


@dataclass(frozen=True)
class _Search:
    """One target's particles, which start as the `rows` of its sample, at the points `start` of `space`."""

    sample: WeightedSample
    space: Space
    potential: Potential
    rows: np.ndarray
    start: np.ndarray

    @cached_property
    def metric(self) -> hmc.Metric:
        """From a resample, mixed with plain draws of the leading run so few weights cannot flatten it."""
        sample, pooled = self.sample, self.sample.problem.pooled
        leading = pooled.owner[sample.rows] == sample.leading_run
        rows = resample(
            sample.weights.ratios[0] + 0.3 * leading / leading.sum(), 2048, np.random.default_rng(0)
        )
        points = self.space.unconstrain(take(sample.draws, rows), pooled.memory)
        return hmc.Metric(points[np.isfinite(points).all(axis=1)])

    def _held(self, rows: np.ndarray) -> Draws:
        return {name: value[rows] for name, value in self.sample.draws.items() if name not in self.space.free}

    def _excess(self, points: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """How far the log ratio at `points` passes the draws' largest."""
        sample, pooled = self.sample, self.sample.problem.pooled
        assert sample.log_source is not None
        ends = self.space.constrain(points, self._held(rows), pooled.memory)[0]
        log_ratio = density.log_density(sample.block.density, pooled.common, ends, pooled.memory)
        largest = sample.log_evidence.value[0] + np.log(sample.weights.ratios.max())
        excess = log_ratio - sample.log_source(ends, points, rows) - largest
        return np.where(np.isnan(excess), -np.inf, excess)

    def _standardized(self, points: np.ndarray) -> np.ndarray:
        scale = self.metric.scale
        return (points - self.start.mean(axis=0)) / np.where(scale > 0, scale, np.inf)

    def _leaves_its_range(self, quantity: Quantity, points: np.ndarray, beyond: np.ndarray) -> bool:
        """Whether the particles `beyond` the draws give a quantity values that no error bar allows for."""
        if beyond.sum() < 2:
            return False
        sample, weights = self.sample, self.sample.weights
        ends = self.space.constrain(points, self._held(self.rows), sample.problem.pooled.memory)[0]
        seen, reached = (
            np.nan_to_num(quantity(sample, draws).astype(float)) for draws in (sample.draws, ends)
        )
        low, high = seen.min(axis=0), seen.max(axis=0)
        # An event that no draw saw has an error bar of its own.
        is_event = (low == high) & np.isin(low, (0, 1))
        low, high = np.where(is_event, 0, low), np.where(is_event, 1, high)
        overshoot = (reached - np.clip(reached, low, high)) * beyond[:, None]
        # The sum is cut by its own standard error, so that a single particle proves nothing.
        bias = (np.abs(overshoot.sum(axis=0)) - np.linalg.norm(overshoot, axis=0)) / len(points)
        return bool((bias > weights.unseen[0] * (high - low)).any())

    def walk(
        self, steps: int, rng: np.random.Generator, quantity: Quantity | None
    ) -> tuple[Fault | None, float]:
        """The fault that steps of HMC show, if any, and the part of the particles that moved."""
        weights, held = self.sample.weights, self._held(self.rows)
        log_density = self.potential.at(held, self.start)[0]
        trajectory = partial(self.potential.leap, held, self.metric)
        points, moved = hmc.move(trajectory, self.start, log_density, steps, rng)
        excess = self._excess(points, self.rows)
        if (excess == np.inf).mean() > 0.01:
            return Fault.SUPPORT, moved
        pull = self._standardized(points) * (excess > hmc.MARGINS[0])[:, None]
        r_eff = weights.error_model.r_eff
        unseen = (
            hmc.is_unseen(excess, weights.ratios.max(), weights.pareto_k[0], r_eff)
            or _is_more_than_allowed(excess, unseen_mass(weights.ratios, weights.pareto_k, r_eff)[0])
            or hmc.is_material(pull, weights.ess[0])
            or (quantity is not None and self._leaves_its_range(quantity, points, excess > hmc.MARGINS[0]))
        )
        return Fault.UNSEEN_MASS if unseen else None, moved

    def jump(self, count: int, rng: np.random.Generator) -> Fault | None:
        """The fault that `count` scouts for each particle show, if any."""
        sample, sd = self.sample, self.metric.scale
        pooled, particles = sample.problem.pooled, take(sample.draws, self.rows)
        program, changed = sample.block.program, density.difference(sample.block.density, pooled.common)
        sent = scouts.send(self.space, program, changed, particles, self.start, sd, count, rng, pooled.memory)
        if sent is None:
            return None
        shape, points = sent.log_proposal.shape, sent.points.reshape(-1, len(sd))
        rows = np.repeat(self.rows, count + 1)
        beyond = self._excess(points, rows).reshape(shape) > hmc.MARGINS[0]
        if not beyond.any():
            return None
        log_density = self.potential.at(self._held(rows), points)[0].reshape(shape)
        chance = jumps.chances(log_density - sent.log_proposal) * beyond
        # A spike at the mean moves no mean, so the last column is the mass itself, which moves the evidence.
        pull = np.c_[np.einsum("pc,pcd->pd", chance, self._standardized(sent.points)), chance.sum(axis=1)]
        by_coordinate = (pull[sent.coordinate == each] for each in np.unique(sent.coordinate))
        material = any(hmc.is_material(group, sample.weights.ess[0]) for group in by_coordinate)
        return Fault.UNSEEN_MASS if material else None
