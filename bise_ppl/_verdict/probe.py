"""Rule 5: looking for target mass that no draw reached, which no function of the weights can show.

A line scan (`scan.py`) looks for modes, spikes and plateaus. A walk (`walk.py`) looks for a longer tail. The
probe also follows quantities beyond the draws (`tails.py`). This file decides how much of each to pay for.
"""

import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np

from bise_ppl import _thresholds as thresholds
from bise_ppl._faults import Fault
from bise_ppl._jaxpr.compiled import evaluate
from bise_ppl._model.density import Draws
from bise_ppl._model.potential import Potential
from bise_ppl._model.program import KEY, Program
from bise_ppl._sample import Failed, Note, WeightedSample
from bise_ppl._targets.tracing import FEW
from bise_ppl._verdict import alone, scan, tails, together, walk
from bise_ppl._verdict.particles import Particles
from bise_ppl._verdict.tails import Quantity, Tails
from bise_ppl.core.hmc import LEAPFROG_STEPS

# The budget for probing one target, in the operations that `Slice.work` counts. It amounts to a few tenths of
# a second. The walk and the scan are each made as large as this budget allows, within the limits below.
WORK = 1.5e9
# `benchmarks/unseen_mass.py` shows what the walk finds with each number of particles and steps. The smallest
# walk takes 1,024 gradients, which is a few percent of the cost of a fit, however costly the model.
FEWEST_STEPS, MOST_STEPS = 4, 40
FEWEST_PARTICLES, MOST_PARTICLES = 32, 256
FEWEST_LINES, MOST_LINES = 16, 256
# The cost of scanning one line, and the cost of one gradient, both in evaluations of the density.
_PER_LINE, _PER_GRADIENT = 32, 3
# The bytes to budget for each latent value at a node of the scan. A value and its copies take 32 bytes, and
# the factor of 4 keeps the nodes to a quarter of the memory budget.
_BYTES = 4 * 32
# A model counts as cheap if one gradient takes less work than `_CHEAP`, and as costly if it takes more than
# `_COSTLY`, as a regression on 100,000 rows does. Both limits are judgements about running time.
_CHEAP, _COSTLY = 2e4, 1e7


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


class _Plan(NamedTuple):
    """The sizes of the walk and the scan. The ratio gets `screened` lines, and the density `lines`."""

    particles: int
    steps: int
    lines: int
    screened: int
    is_costly: bool


@dataclass(frozen=True)
class Probe:
    """`budget` is the user's `probe=`: True, False or a number of gradients.

    Where the mean of a `quantity` is the whole answer, as in `expect`, it is followed beyond the draws.
    """

    budget: bool | int
    seed: int
    quantity: Quantity | None = None

    @property
    def is_off(self) -> bool:
        """Whether the budget is too small to look at anything."""
        return self.budget is not True and self.budget < FEWEST_PARTICLES * FEWEST_STEPS * LEAPFROG_STEPS

    def _is_costly(self, sample: WeightedSample) -> bool:
        return self.budget is True and _gradient_work(sample) > _COSTLY

    def _plan(self, sample: WeightedSample) -> _Plan:
        """The largest walk and scan that the budget pays for."""
        work, is_costly = _gradient_work(sample), self._is_costly(sample)
        gradients = WORK / work if self.budget is True else self.budget
        particles = MOST_PARTICLES if work < _CHEAP else MOST_PARTICLES // 4
        if is_costly or (self.budget is not True and gradients < particles * LEAPFROG_STEPS * FEWEST_STEPS):
            particles = FEWEST_PARTICLES
        steps = max(int(gradients / (particles * LEAPFROG_STEPS)), FEWEST_STEPS)
        if self.budget is True:
            steps = min(steps, MOST_STEPS)

        # Each node of the scan holds a copy of every latent value, so memory limits the number of lines.
        size = sum(value[0].size for value in sample.draws.values())
        most = int(
            np.clip(sample.problem.pooled.memory / (_BYTES * _PER_LINE * size), FEWEST_LINES, MOST_LINES)
        )
        # We cannot count the work of a callback into Python, so we assume that it is costly and lay the
        # fewest lines.
        if sample.block.program.graph.calls_python:
            most = FEWEST_LINES
        lines = int(np.clip(gradients * _PER_GRADIENT / _PER_LINE, FEWEST_LINES, most))
        ratio_work = sum(term.graph.slice((term.key,)).work for term in alone.changed_terms(sample))
        screened = int(np.clip(WORK / (_PER_LINE * max(ratio_work, 1)), lines, most))
        return _Plan(particles, steps, lines, screened, is_costly)

    def _particles(self, sample: WeightedSample, count: int, rng: np.random.Generator) -> Particles | str:
        """A resample of the draws, or a sentence that says why the probe cannot use them."""
        if self.is_off:
            return OFF.obstacle
        if not sample.problem.pooled.runs[sample.leading_run].space.free:
            return "the model has no continuous latent site"
        particles = Particles.of(sample, sample.weights.ratios[0], count, rng)
        return particles if len(particles.rows) >= count / 2 else "the runs' supports differ"

    def look(self, sample: WeightedSample) -> ProbeResult:
        """Probe the weighted draws of the runs for one target, which is at its own concrete settings."""
        # If the target and the runs have identical terms, the density ratio is constant. No point can then
        # have a larger ratio than the draws have, so there is nothing to search for.
        has_density = sample.problem.pooled.runs[sample.leading_run].graph is not None
        if has_density and not self.is_off and not alone.changed_terms(sample):
            return ProbeResult()
        plan, rng = self._plan(sample), np.random.default_rng([self.seed, 2])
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
        if particles.space.held:
            return _DISCRETE
        if any(KEY in term.graph.reads(term.key) for term in sample.block.density.values()):
            return ProbeResult(obstacle="it cannot move the target's new latent values")
        return result

    def judge_quantity(self, sample: WeightedSample) -> WeightedSample:
        """The sample, with a fault for each target under which the quantity's variance is infinite."""
        if self.quantity is None or self.is_off:
            return sample
        passed = tails.in_order(sample, self.quantity)
        failed = self.have_infinite_variance(len(passed), functools.partial(_one_of, sample, passed))
        return sample.remarked([Failed(sample.index[passed[failed]], Fault.INFINITE_VARIANCE)])

    def have_infinite_variance(
        self, count: int, sample_at: Callable[[int], WeightedSample | None]
    ) -> np.ndarray:
        """Under which of `count` consecutive targets the quantity's variance is infinite."""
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
        """For some of `program`'s sites `names`, which elements `(target, ...)` have an infinite variance.

        A heavy-tailed prior is common and seldom the cause, so it is followed up only where that is cheap.
        """
        total = sample.problem.targets.size
        if self.is_off or not sample.reliable.any():
            return {}
        names = tails.doubtful_sites(program, names, total <= FEW and not self._is_costly(sample))
        if not names:
            return {}
        keys = [("value", name) for name in names]
        shapes = [program.graph.shapes[key] for key in keys]
        ends = np.cumsum([shape.size for shape in shapes])

        def quantity(one: WeightedSample, draws: Draws) -> np.ndarray:
            values = evaluate(program.graph, keys, draws, one.problem.pooled.memory, one.block.inputs)
            columns = [values[key].reshape(-1, shape.size) for key, shape in zip(keys, shapes, strict=True)]
            return np.concatenate(columns, axis=1)

        passed = tails.in_order(sample, quantity)

        def failures(position: int) -> np.ndarray:
            reads = frozenset().union(*map(program.graph.reads, keys))
            found = self._infinite_variance(_one_of(sample, passed, position), quantity, reads)
            return np.broadcast_to(found, ends[-1])

        failed = np.zeros((len(sample.index), ends[-1]), bool)
        failed[passed] = tails.by_bisection(len(passed), len(passed) if sample.own_draws else total, failures)
        parts = zip(names, shapes, np.split(failed, ends[:-1], axis=1), strict=True)
        return {name: part.reshape(-1, *shape.shape) for name, shape, part in parts}

    def _infinite_variance(
        self, sample: WeightedSample, quantity: Quantity, reads: Collection[str] | None = None
    ) -> np.ndarray | bool:
        """Which elements of a quantity that `reads` some latent sites have no variance under one target."""
        rng = np.random.default_rng([self.seed, 3])
        particles = self._particles(sample, 4 * MOST_PARTICLES, rng)
        if not isinstance(particles, str):
            with _far_from_the_draws(sample):
                found = Tails.of(particles, quantity, at_all_draws=False)
                # The scan keeps several copies of each element at each node, so it gets fewer lines for many.
                affordable = max(
                    int(particles.memory / (_BYTES * 4 * _PER_LINE * len(found.sd))), FEWEST_LINES
                )
                return found.infinite_variance(min(self._plan(sample).lines, affordable), rng, reads)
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
        # The scan uses the range of these particles in place of the range of all the draws, so it needs many
        # particles.
        particles = self._particles(reference, 8 * MOST_PARTICLES, rng)
        if isinstance(particles, str):
            yield every, ProbeResult(obstacle=particles)
            return
        # The number of lines is chosen so that evaluating the targets at the nodes costs about a quarter as
        # much as evaluating them at their own 4,000 draws. More lines are laid where that is cheap.
        most = int(np.clip(WORK / (100 * _PER_LINE * len(ess)), FEWEST_LINES, self._plan(reference).lines))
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


def _one_of(sample: WeightedSample, rows: np.ndarray, position: int) -> WeightedSample:
    return sample.take(slice(rows[position], rows[position] + 1))


def _gradient_work(sample: WeightedSample) -> float:
    keys = tuple(sorted(term.key for term in sample.block.density.values()))
    return _PER_GRADIENT * max(sample.block.program.graph.slice(keys).work, 1)


def _search(
    particles: Particles, plan: _Plan, quantity: Quantity | None, rng: np.random.Generator
) -> ProbeResult:
    """Look for unseen mass with the line scan, and then with the walk.

    A costly model's shared likelihood is evaluated only where the ratio of target to runs is large enough to
    matter: by the scan on the lines where it is, and by the walk if its particles could get there.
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
        is_out_of_range = Tails.of(particles, quantity, at_all_draws=True).leaves_its_range(walked)
        fault = Fault.UNSEEN_MASS if is_out_of_range else None
    return ProbeResult(fault, "" if walked.moved > 0.5 else "most of its particles could not move")
