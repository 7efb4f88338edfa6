"""Rule 5: looking for target mass that no draw reached, which no function of the weights can show.

A line scan (`scan.py`) looks for modes, spikes and plateaus. A walk (`walk.py`) looks for a longer tail, and
uphill climbs (`modes.py`) for a mode off the lines. The probe also checks the values that quantities take
beyond the draws (`tails.py`). `plan.py` decides how large each search is.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np

from bise_ppl import _thresholds as thresholds
from bise_ppl._faults import Fault
from bise_ppl._model.potential import Potential
from bise_ppl._model.program import KEY, Program
from bise_ppl._sample import Failed, Note, WeightedSample
from bise_ppl._targets.tracing import FEW
from bise_ppl._verdict import alone, modes, scan, tails, together, walk
from bise_ppl._verdict.particles import Particles
from bise_ppl._verdict.plan import FEWEST_GRADIENTS, Plan, is_costly, lines_for_many, lines_that_fit
from bise_ppl._verdict.tails import Quantity, Sites, Tails
from bise_ppl.core.hmc import LEAPFROG_STEPS

# Some scans estimate the range and the covariance of the draws from a resample of them, the particles. They
# use this many particles, about half of a usual run.
_MANY_PARTICLES = 2048


class ProbeResult(NamedTuple):
    """The `fault` that the probe found, if any, and what kept it from looking everywhere, if anything."""

    fault: Fault | None = None
    obstacle: str = ""

    @property
    def complete(self) -> bool:
        """Whether the probe has either passed the target or failed it."""
        return self.fault is not None or not self.obstacle

    def remarks(self, targets: np.ndarray) -> list[Failed | Note]:
        """The result as a fault of some targets, or as a note that they were not probed."""
        if self.fault is not None:
            return [Failed(targets, self.fault, "found by the probe" if self.fault is Fault.SUPPORT else "")]
        note = f"not fully probed for mass that the draws missed, since {self.obstacle}"
        if self == OFF:
            return [Note(targets, note, "probe_off")]
        return [Note(targets, note)] if self.obstacle else []


OFF = ProbeResult(obstacle="the probe was off")
_DISCRETE = ProbeResult(obstacle="it cannot move a discrete site that is sampled")
_RAISED = ProbeResult(obstacle="the model's call back into Python failed far from the draws")


@contextmanager
def _far_from_the_draws(sample: WeightedSample) -> Iterator[None]:
    """Ignore overflows, and errors from a model's Python callback. Both are expected far from the draws."""
    # Whatever exception a callback raises, JAX re-raises it as a `JaxRuntimeError` or a `ValueError`.
    expected = [jax.errors.JaxRuntimeError, ValueError] if sample.block.program.graph.calls_python else []
    with np.errstate(all="ignore"), suppress(*expected):
        yield


@dataclass(frozen=True)
class Probe:
    """The search for mass that the draws missed.

    `budget` is the user's `probe=`: True, False or a number of gradients.

    `quantity` is a function whose mean is the whole answer, as in `expect`. If it is given, its values beyond
    the draws are checked too.
    """

    budget: bool | int
    seed: int
    quantity: Quantity | None = None

    @property
    def is_off(self) -> bool:
        """Whether the budget is too small to look at anything."""
        return self.budget is not True and self.budget < FEWEST_GRADIENTS

    def _particles(self, sample: WeightedSample, count: int, rng: np.random.Generator) -> Particles | str:
        """A resample of the draws, or a sentence that says why the probe cannot use them."""
        if self.is_off:
            return OFF.obstacle
        if not sample.problem.pooled.runs[sample.leading_run].space.free:
            return "the model has no continuous latent site"
        particles = Particles.of(sample, sample.weights.ratios[0], count, rng)
        return particles if len(particles.rows) >= count / 2 else "the runs' supports differ"

    def look(self, sample: WeightedSample) -> ProbeResult:
        """Probe one target's sample of the runs' own draws. The target must have no traced settings."""
        has_density = sample.problem.pooled.runs[sample.leading_run].graph is not None
        # If the target and the runs have identical terms, the density ratio is constant. No point can then
        # have a larger ratio than the draws have, so there is nothing to search for.
        if has_density and not self.is_off and not alone.changed_terms(sample):
            return ProbeResult()
        plan, rng = Plan.of(self.budget, sample), np.random.default_rng([self.seed, 2])
        particles = self._particles(sample, plan.particles, rng)
        if isinstance(particles, str):
            return ProbeResult(obstacle=particles)
        if not has_density:
            return ProbeResult(obstacle="the run's density is known only at its draws")
        result = _RAISED
        with _far_from_the_draws(sample):
            result = _search(particles, plan, self.quantity, rng)
        if not result.complete or result.fault:
            return result
        return ProbeResult(obstacle=_immovable(particles))

    def judge_quantity(self, sample: WeightedSample) -> WeightedSample:
        """The sample, with a fault for each target under which the quantity's variance is infinite."""
        if self.quantity is None or self.is_off:
            return sample
        passed = tails.in_order(sample, self.quantity)
        failed = self.have_infinite_variance(len(passed), lambda position: sample.one(passed[position]))
        return sample.remarked([Failed(sample.index[passed[failed]], Fault.INFINITE_VARIANCE)])

    def have_infinite_variance(
        self, count: int, sample_at: Callable[[int], WeightedSample | None]
    ) -> np.ndarray:
        """Under which of `count` consecutive targets the quantity's variance is infinite.

        `sample_at(position)` gives a target's sample, or None. It is called for only a few targets.
        """
        quantity = self.quantity
        if quantity is None or self.is_off or not count:
            return np.zeros(count, bool)
        # The indicator of an event is bounded, so its variance is finite under every target.
        first = sample_at(0)
        if first is not None and tails.are_events(quantity(first, first.draws)).all():
            return np.zeros(count, bool)

        def fails(position: int) -> np.ndarray:
            sample = sample_at(position) if position else first
            return np.array(sample is not None and np.any(self._infinite_variance(sample, quantity)))

        return tails.by_bisection(count, count, fails)

    def sites_without_variance(
        self, sample: WeightedSample, program: Program, names: Sequence[str]
    ) -> dict[str, np.ndarray]:
        """Masks `(target, ...)` of the elements with an infinite variance, by site.

        Of `program`'s sites `names`, only those that `Sites.doubtful` picks are checked and returned.
        """
        if self.is_off or not sample.reliable.any():
            return {}
        # A heavy-tailed prior is common and seldom makes a posterior variance infinite. So the sites under
        # such a prior are checked only for a few targets and a model that is not costly.
        total = sample.problem.targets.size
        sites = Sites.doubtful(program, names, total <= FEW and not is_costly(self.budget, sample))
        if not sites.keys:
            return {}
        passed = tails.in_order(sample, sites)

        def failures(position: int) -> np.ndarray:
            return np.broadcast_to(self._infinite_variance(sample.one(passed[position]), sites), sites.size)

        failed = np.zeros((len(sample.index), sites.size), bool)
        failed[passed] = tails.by_bisection(len(passed), len(passed) if sample.own_draws else total, failures)
        return sites.by_name(failed)

    def _infinite_variance(self, sample: WeightedSample, quantity: Quantity) -> np.ndarray | bool:
        """Which elements of a quantity have no variance under one target. False if the probe cannot look."""
        rng = np.random.default_rng([self.seed, 3])
        particles = self._particles(sample, _MANY_PARTICLES, rng)
        if not isinstance(particles, str):
            with _far_from_the_draws(sample):
                found = Tails.of(particles, quantity)
                # This scan keeps about four times as many copies of each element as of each latent value.
                most = lines_that_fit(4 * len(found.sd), particles.memory)
                return found.infinite_variance(min(Plan.of(self.budget, sample).lines, most), rng)
        return False

    def look_together(
        self,
        reference: WeightedSample,
        log_ratios: together.LogRatios,
        ess: np.ndarray,
        *,
        fixed: Mapping[str, np.ndarray] | None = None,
    ) -> Iterator[tuple[np.ndarray, ProbeResult]]:
        """Scan many targets at once, by their `log_ratios` to the one target of the sample `reference`.

        It yields positions among the targets, with their result. `ess` holds the targets' effective sizes.
        `fixed` marks the elements of latent sites that the targets integrate out, which no line then moves.
        """
        every, rng = np.arange(len(ess)), np.random.default_rng([self.seed, 2])
        particles = self._particles(reference, _MANY_PARTICLES, rng)
        if isinstance(particles, str):
            yield every, ProbeResult(obstacle=particles)
            return
        most = min(lines_for_many(len(ess)), Plan.of(self.budget, reference).lines)
        lines = scan.lay_lines(
            particles.space, particles.points[None], most, rng, fixed=fixed, most_repeats=4
        )
        unseen, result = np.zeros(len(ess), bool), _RAISED
        with _far_from_the_draws(reference):
            if lines is not None:
                unseen = together.have_unseen_mass(particles, lines, log_ratios, ess, rng)
            result = _DISCRETE if particles.space.held else ProbeResult()
        yield every[~unseen], result
        yield every[unseen], ProbeResult(Fault.UNSEEN_MASS)


def _immovable(particles: Particles) -> str:
    """Which of the target's latent values the probe cannot move, in words, or "" if it can move them all."""
    if particles.space.held:
        return _DISCRETE.obstacle
    if any(KEY in term.graph.reads(term.key) for term in particles.sample.block.density.values()):
        return "it cannot move the target's new latent values"
    return ""


def _search(
    particles: Particles, plan: Plan, quantity: Quantity | None, rng: np.random.Generator
) -> ProbeResult:
    """Look for unseen mass with the line scan, then with the walk, and then with uphill climbs.

    For a costly model, the whole density is evaluated only where the ratio of target to runs is large enough
    to matter. The scan follows only the lines with such a ratio, and the walk runs only if its particles
    could get that far.
    """
    margin = alone.harmless_excess(particles.sample) if plan.is_costly else thresholds.SCAN_MARGIN
    suspects = alone.suspect_lines(particles, plan.lines, plan.screened, margin, rng.spawn(1)[0])
    fault = None if suspects is None else alone.judge(particles, suspects)
    # A leapfrog step moves a particle by less than one posterior sd.
    is_within_reach = suspects is not None and suspects.nearest < plan.steps * LEAPFROG_STEPS
    if fault is not None or (plan.is_costly and not is_within_reach):
        return ProbeResult(fault)
    potential = Potential.of(particles.space, particles.sample.block.density, particles.memory)
    if potential is None:
        return ProbeResult(obstacle="JAX has no gradient for the model")
    spread = walk.spread_of(particles).points
    walked = walk.walk(particles, spread, potential, plan.steps, rng)
    fault = walk.judge(particles, spread, walked)
    # A single particle beyond the draws is too little evidence about the quantity's values there, so this
    # check needs at least two.
    if fault is None and quantity is not None and walked.beyond.sum() > 1:
        fault = Fault.UNSEEN_MASS if Tails.of(particles, quantity).leaves_its_range(walked) else None
    if fault is None and suspects is not None and not _immovable(particles):
        fault = Fault.UNSEEN_MASS if modes.has_unseen_mode(particles, spread, potential, rng) else None
    return ProbeResult(fault, "" if walked.moved > 0.5 else "most of its particles could not move")
