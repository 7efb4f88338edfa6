"""The probe for targets that share the runs' draws.

It runs after all the targets are weighed, so that it can probe a few and apply their results to the rest.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from bise_ppl._faults import Fault
from bise_ppl._model.density import Draws
from bise_ppl._routes.route import Prospects
from bise_ppl._sample import Outcome, WeightedSample
from bise_ppl._targets.block import Block, Invalid
from bise_ppl._targets.folds import Folds, FullData
from bise_ppl._targets.grid import Grid
from bise_ppl._targets.problem import LARGEST_BLOCK, Problem, Targets
from bise_ppl._verdict.particles import log_densities
from bise_ppl._verdict.probe import OFF, Probe, ProbeResult
from bise_ppl._verdict.rays import Stretches, probe_rays

# A callable that takes a target, and returns masks of the latent values that its folds integrate out. The
# scan keeps those values fixed.
Fixed = Callable[[int], Mapping[str, np.ndarray]]


def _has_an_index(targets: Targets) -> bool:
    """Whether a grid runs over consecutive integers, which may number the rows or groups to leave out.

    Such an axis has no real order, so probing a far target says nothing about the targets before it.
    """
    labels = [axis.labels for axis in targets.axes if axis.numeric] if isinstance(targets, Grid) else []
    return any(each.dtype.kind == "i" and np.ptp(each) + 1 == len(each) > 2 for each in labels)


@dataclass(frozen=True)
class Review:
    """Runs the `probe` on the targets that `passed` the other rules. `weigh` makes their samples again."""

    probe: Probe
    weigh: Callable[[Problem, Block | Invalid], Iterator[Outcome]]
    problem: Problem
    passed: Prospects

    def results(self, fixed: Fixed = lambda target: {}) -> Stretches:
        """Yield pairs of some targets and the probe's result for them."""
        index, targets = self.passed.index, self.problem.targets
        if not len(index):
            return
        if self.probe.is_off:
            yield index, OFF
            return
        unbounded = self.probe.have_infinite_variance(
            len(index), lambda at: self._sample(self.problem.one(int(index[at])))
        )
        if unbounded.any():
            yield index[unbounded], ProbeResult(Fault.INFINITE_VARIANCE)
        if not unbounded.all():
            rest = replace(self, passed=self.passed.of(index[~unbounded]))
            yield from rest._of_folds(targets, fixed) if isinstance(targets, Folds) else rest._of_rays()

    def _sample(self, block: Block | Invalid) -> WeightedSample | None:
        outcome = next(self.weigh(self.problem, block))
        return outcome if isinstance(outcome, WeightedSample) else None

    def _ess(self, targets: np.ndarray) -> np.ndarray:
        return self.passed.ess[np.searchsorted(self.passed.index, targets)]

    def _look(self, target: int) -> ProbeResult:
        sample = self._sample(self.problem.one(target))
        if sample is None:
            return ProbeResult(obstacle="the model cannot run at that target by itself")
        return self.probe.look(sample)

    def _of_rays(self) -> Stretches:
        """Probe a few targets of each ray, which is a sequence of targets that leads away from a run.

        If a ray's targets have no natural order, all of them first go through one shared line scan.
        """
        problem, rays, has_index = self.problem, [], _has_an_index(self.problem.targets)
        for ray in problem.targets.rays(self.passed.index, self.passed.served_by, problem.pooled.runs):
            has_no_order = ray.exchangeable or has_index
            failed = self._fail_the_scan(np.sort(ray.targets)) if has_no_order else ray.targets[:0]
            if len(failed):
                yield failed, ProbeResult(Fault.UNSEEN_MASS)
            kept = ~np.isin(ray.targets, failed)
            if kept.any():
                rays.append(ray._replace(targets=ray.targets[kept], steps=ray.steps[kept]))
        yield from probe_rays(rays, self._ess, self._look)

    def _fail_the_scan(self, targets: np.ndarray) -> np.ndarray:
        """Scan the sorted `targets` together, through their run's draws. Return those with unseen mass."""
        problem, pooled, ess = self.problem, self.problem.pooled, self._ess(targets)
        program = pooled.runs[self.passed.of(targets[:1]).served_by[0]].program
        run = self._sample(Block(targets[:1], program)) if len(targets) > 1 else None
        if run is None:
            return targets[:0]

        def log_ratios(positions: np.ndarray, draws: Draws) -> Iterator[np.ndarray]:
            reference = log_densities(run.block, run.block.density, pooled.common, draws, pooled.memory)
            for start in range(0, len(positions), LARGEST_BLOCK):
                some = targets[positions[start : start + LARGEST_BLOCK]]
                chunk = np.full((len(some), reference.shape[1]), np.nan)
                for block in problem.blocks(some):
                    if isinstance(block, Block):
                        own = log_densities(block, block.density, pooled.common, draws, pooled.memory)
                        chunk[np.searchsorted(some, block.index)] = own - reference
                yield chunk

        scanned = self.probe.look_together(run, log_ratios, ess)
        return np.concatenate([targets[:0], *(targets[places] for places, result in scanned if result.fault)])

    def _of_folds(self, folds: Folds, fixed: Fixed) -> Stretches:
        """Probe folds. A sweep with `folds=` has one full-data target at each point of its grid.

        Those targets are probed first, unless that is done already. The folds of each one that passes then
        share one line scan. The folds of one that fails get its fault.
        """
        cells, count = folds.cells(self.passed.index), len(folds.deletions)
        of_full: dict[int, ProbeResult] = {}
        if not folds.full_is_judged:
            firsts = self.passed.of(np.array([targets[0] for targets in cells]))
            problem = replace(self.problem, targets=folds.full)
            passed = replace(firsts, index=firsts.index // count)
            for some, result in Review(self.probe, self.weigh, problem, passed)._of_rays():
                of_full.update(dict.fromkeys(some.tolist(), result))
        for targets in cells:
            own = of_full.get(targets[0] // count, ProbeResult())
            if own.fault is not None:
                yield targets, own
                continue
            for some, result in self._of_one_cell(folds, targets, fixed(targets[0])):
                yield some, own if result == ProbeResult() else result

    def _of_one_cell(self, folds: Folds, targets: np.ndarray, fixed: Mapping[str, np.ndarray]) -> Stretches:
        """Scan the folds of one full-data target."""
        full = folds.full_data(self.problem, targets[0])
        assert isinstance(full, FullData), "its folds have passed"
        sample = self._sample(full.block)
        if sample is None:
            yield targets, ProbeResult(obstacle="no draw is possible with all the rows")
            return

        def log_ratios(positions: np.ndarray, draws: Draws) -> Iterator[np.ndarray]:
            return full.log_ratios(folds.deletions[folds.fold_of(targets[positions])], draws)

        for places, result in self.probe.look_together(sample, log_ratios, self._ess(targets), fixed=fixed):
            yield targets[places], result
