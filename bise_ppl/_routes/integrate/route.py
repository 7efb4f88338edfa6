"""The route for folds that leave out all the data of some latent values, such as a group's effect.

Without their data those values follow their prior, which is far wider than their draws, so plain weights
fail. We say that the fold *frees* them. Here each draw is weighed with the freed values integrated out, and
is then given new values from their prior.

One quadrature serves all the folds, which is why the route pays. For a lone target it took 2 to 5 times as
long as fresh draws did, on hierarchies of 40 to 600 groups, so other kinds of targets skip it.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from bise_ppl._faults import TOO_FAR, Faults
from bise_ppl._routes.integrate.freed import FreedEffects, IntegratedTerms
from bise_ppl._routes.route import Prospects, Route
from bise_ppl._routes.weights import Weighing
from bise_ppl._sample import Outcome, WeightedSample
from bise_ppl._targets.folds import FoldBlock, Folds, FullData
from bise_ppl._targets.problem import Problem
from bise_ppl._verdict.probe import ProbeResult


def freed_effects(problem: Problem, folds: Folds, target: int) -> FreedEffects | None:
    """The effects freed by the fold `target` and by the other folds of its full-data target, or None."""
    full = folds.full_data(problem, target)
    if not isinstance(full, FullData):
        return None
    cell = int(target) // len(folds.deletions)
    return problem.cache.latest("freed effects", cell, lambda: FreedEffects.of(folds, full, problem.draws))


def _folds_of(problem: Problem) -> Folds:
    assert isinstance(problem.targets, Folds), "this route is tried only on folds"
    return problem.targets


@dataclass(frozen=True)
class Integration(Route):
    """Weighs all the folds of a full-data target at once, with the effects that they free integrated out."""

    name = "integrate"
    label = "Integrating"
    costly = True

    @property
    def _weighing(self) -> Weighing:
        return Weighing(self.probe, "mixture")

    def suits(self, faults: Faults) -> bool:
        """Targets whose only fault is that they lie too far from the draws."""
        return bool(faults) and faults.keys() <= TOO_FAR

    def worth_trying(self, problem: Problem, index: np.ndarray) -> np.ndarray:
        """Every fold that frees an effect, if integration would mend some fold in `index`.

        That includes folds that have already passed. Their plain weights pass only if the draws happen to
        miss the tail, so their answers would be biased.
        """
        folds = problem.targets
        if not isinstance(folds, Folds):
            return index[:0]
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
        """Whether the effects are what makes some of the `failed` folds fail.

        The test is cheap: it weighs each fold as if only its rows without an effect were left out.
        """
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
        return _folds_of(problem).cells(index)

    def outcomes(self, problem: Problem, prospects: Prospects) -> Iterator[Outcome]:
        """Weigh the folds as the first route does, but with their integrated terms."""
        folds = _folds_of(problem)
        for targets in folds.cells(prospects.index):
            freed = freed_effects(problem, folds, targets[0])
            assert freed is not None, "these folds were chosen for their effects"
            terms = freed.terms(
                folds.deletions[folds.fold_of(targets)], problem.draws, problem.seed, follow="data"
            )
            for block in problem.blocks(targets):
                if not isinstance(block, FoldBlock):
                    continue
                for outcome in self._weighing.weigh(problem, replace(block, terms=terms)):
                    if isinstance(outcome, WeightedSample):
                        sample = replace(outcome, route=self.name, mixture=None)
                        yield from _with_new_effects(sample, terms) if folds.need_draws else [sample]

    def review(self, problem: Problem, passed: Prospects) -> Iterator[tuple[np.ndarray, ProbeResult]]:
        """Probe all the folds at once, along the latent values that are not integrated out."""
        folds = _folds_of(problem)

        def integrated_out(target: int) -> dict[str, np.ndarray]:
            freed = freed_effects(problem, folds, target)
            return {} if freed is None else freed.marks

        return self._weighing.review(problem, passed, integrated_out)


def _with_new_effects(sample: WeightedSample, terms: IntegratedTerms) -> Iterator[WeightedSample]:
    """One sample for each fold, in which the effects that it frees are drawn again without their data."""
    for row in range(len(sample.index)):
        one = sample.one(row)
        assert isinstance(one.block, FoldBlock)
        yield replace(one, draws=terms.redrawn(sample.draws, sample.rows, one.block.deletions.out.extent))
