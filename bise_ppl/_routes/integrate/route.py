"""The route for a target that drops all the data of some latent values, such as a group's effect.

Those values go back to their prior, which is far wider than their draws, so plain weights fail. Here each
draw is weighed with them integrated out, and is given new ones from their conditional under the target.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from bise_ppl._faults import TOO_FAR, Faults
from bise_ppl._routes import placement
from bise_ppl._routes.integrate.freed import FreedEffects, IntegratedTerms
from bise_ppl._routes.integrate.marginal import marginal_sample, may_drop_rows
from bise_ppl._routes.route import Prospects, Route
from bise_ppl._routes.weights import Weighing
from bise_ppl._sample import Outcome, WeightedSample
from bise_ppl._targets.block import Block
from bise_ppl._targets.folds import FoldBlock, Folds, FullData
from bise_ppl._targets.grid import Grid
from bise_ppl._targets.problem import Problem
from bise_ppl._targets.tracing import FEW
from bise_ppl._verdict import rules
from bise_ppl._verdict.probe import ProbeResult


def freed_effects(problem: Problem, folds: Folds, target: int) -> FreedEffects | None:
    """The effects that the folds of one full-data target free, given any one of those folds."""
    full = folds.full_data(problem, target)
    if not isinstance(full, FullData):
        return None
    cell = int(target) // len(folds.deletions)
    return problem.cache.latest("freed effects", cell, lambda: FreedEffects.of(folds, full, problem.draws))


def _that_may_drop_rows(problem: Problem, index: np.ndarray) -> np.ndarray:
    """The targets in `index` that may drop rows, and so are worth a trace and a quadrature each.

    Many replicates or data sets are served sooner in blocks by the later routes. Of targets that differ only
    in numbers, the first and the last stand for all.
    """
    targets = problem.targets
    if isinstance(targets, Grid) and any(axis.exchangeable for axis in targets.axes) and len(index) > FEW:
        return index[:0]

    def may_drop(target: int) -> bool:
        block = problem.one(target)
        runs = problem.pooled.runs
        return isinstance(block, Block) and any(may_drop_rows(run.program, block.program) for run in runs)

    kept = [each for each in targets.neighbourhoods(index) if any(map(may_drop, {each[0], each[-1]}))]
    return np.sort(np.concatenate([index[:0], *kept]))


@dataclass(frozen=True)
class Integration(Route):
    """For folds, all at once. Unless `only_folds`, also for any target that lacks a group's rows."""

    only_folds: bool = False

    name = "integrate"
    label = "Integrating"
    task_size = 4
    costly = True

    @property
    def _weighing(self) -> Weighing:
        return Weighing(self.probe, "mixture")

    def suits(self, faults: Faults) -> bool:
        """Targets whose only fault is that they lie too far from the draws."""
        return bool(faults) and faults.keys() <= TOO_FAR

    def worth_trying(self, problem: Problem, index: np.ndarray) -> np.ndarray:
        """The targets to try. If integration mends some folds, it takes all folds that free an effect.

        Plain weights pass for such a fold only if the draws happen to miss its tail, so they would be biased.
        """
        folds = problem.targets
        if not isinstance(folds, Folds):
            return index[:0] if self.only_folds or not len(index) else _that_may_drop_rows(problem, index)
        chosen, count = [index[:0]], len(folds.deletions)
        for failed in folds.cells(index):
            freed = freed_effects(problem, folds, failed[0])
            if freed is None:
                continue
            frees = folds.deletions.out.count(freed.has_effect[folds.deletions.order]) > 0
            if self._would_mend(problem, folds, freed, failed[frees[folds.fold_of(failed)]]):
                chosen.append(failed[0] // count * count + np.flatnonzero(frees))
        return np.concatenate(chosen)

    def _would_mend(self, problem: Problem, folds: Folds, freed: FreedEffects, failed: np.ndarray) -> bool:
        """Whether some of the `failed` folds would pass, if their rows that have effects were kept."""
        if not len(failed):
            return False
        rows = freed.full.rows
        others = replace(freed.full, rows=replace(rows, weights=rows.weights * ~freed.has_effect))
        terms = others.terms(folds.deletions[folds.fold_of(failed)], problem.draws)
        return any(
            isinstance(outcome, WeightedSample) and outcome.reliable.any()
            for block in folds.blocks_with(freed.full, terms, failed)
            for outcome in self._weighing.weigh(problem, block)
        )

    def tasks(self, problem: Problem, index: np.ndarray) -> list[np.ndarray]:
        """The folds of one full-data target stay together, since one quadrature serves them all."""
        folds = problem.targets
        return folds.cells(index) if isinstance(folds, Folds) else super().tasks(problem, index)

    def outcomes(self, problem: Problem, prospects: Prospects) -> Iterator[Outcome]:
        """A sample for each target that frees some values."""
        if isinstance(problem.targets, Folds):
            return self._of_folds(problem, problem.targets, prospects.index)
        return self._one_by_one(problem, prospects)

    def _one_by_one(self, problem: Problem, prospects: Prospects) -> Iterator[Outcome]:
        for target, sketch in zip(prospects.index.tolist(), prospects.sketches, strict=True):
            block, number = problem.one(target), placement.nearest_run(problem.pooled, sketch)
            if not isinstance(block, Block) or problem.pooled.runs[number].recording.proposal is not None:
                continue
            covers = rules.judge_support(problem, block)[0][0, number]
            sample = marginal_sample(problem, block, number, self.name) if covers else None
            if sample is not None:
                yield self.probe.judge(rules.judge_weights(sample))

    def _of_folds(self, problem: Problem, folds: Folds, index: np.ndarray) -> Iterator[Outcome]:
        """Folds are weighed as they are by the first route, but with their integrated terms."""
        for targets in folds.cells(index):
            freed = freed_effects(problem, folds, targets[0])
            assert freed is not None, "these folds were chosen for their effects"
            terms = freed.terms(folds.deletions[folds.fold_of(targets)], problem.draws, problem.seed, "data")
            for block in problem.blocks(targets):
                if not isinstance(block, FoldBlock):
                    continue
                for outcome in self._weighing.weigh(problem, replace(block, terms=terms)):
                    if isinstance(outcome, WeightedSample):
                        sample = replace(outcome, route=self.name, mixture=None, log_source=None)
                        yield from _with_new_effects(sample, terms) if folds.need_draws else [sample]

    def review(self, problem: Problem, passed: Prospects) -> Iterator[tuple[np.ndarray, ProbeResult]]:
        """Probe all the folds at once, along the latent values that are not integrated out."""
        folds = problem.targets
        if not isinstance(folds, Folds) or not len(passed.index):
            return

        def integrated_out(target: int) -> dict[str, np.ndarray]:
            freed = freed_effects(problem, folds, target)
            return {} if freed is None else freed.marks

        yield from self._weighing.review(problem, passed, integrated_out)


def _with_new_effects(sample: WeightedSample, terms: IntegratedTerms) -> Iterator[WeightedSample]:
    """Each fold's own sample, in which the effects that it frees are those of groups that have no data."""
    for row in range(len(sample.index)):
        one = sample.take(slice(row, row + 1))
        assert isinstance(one.block, FoldBlock)
        yield replace(one, draws=terms.redrawn(sample.draws, sample.rows, one.block.deletions.out.extent))
