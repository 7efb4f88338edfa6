"""The target with all its rows, from whose sample every fold starts, and the ladder as its folds climb it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from bise_ppl._dask import Workers
from bise_ppl._engine import evidence
from bise_ppl._engine.findings import Findings
from bise_ppl._engine.ladder import Ladder
from bise_ppl._engine.options import Options
from bise_ppl._engine.reader import Reader, VerdictOnly
from bise_ppl._engine.validation.reader import CONSTANT, FoldReader, likelihood_at, log_ratios
from bise_ppl._engine.validation.rungs import rungs
from bise_ppl._engine.validation.scores import Scorer, Scores
from bise_ppl._engine.validation.terms import Likelihood
from bise_ppl._faults import Fault, Faults
from bise_ppl._runs.evidence import Evidence
from bise_ppl._sample import WeightedSample
from bise_ppl._targets.block import Block
from bise_ppl._targets.change import Change
from bise_ppl._targets.folds import Fold, Folds
from bise_ppl._targets.partition import Partition, Rows
from bise_ppl._targets.problem import Problem
from bise_ppl._verdict import rules
from bise_ppl.core.batches import Batches


@dataclass(frozen=True)
class Climbed:
    """What the ladder found for some folds."""

    whole: "Whole"
    findings: Findings

    def scores(self, group: str, target: int, count: int = 1) -> Scores:
        """The `count` scores that the reader put in `group`, which are blank if it put none."""
        found = (self.findings.results.values[target] or {}).get(group)
        return Scores.blank(count, self.whole.batches) if found is None else found[np.arange(count)]

    @cached_property
    def constants(self) -> Scores:
        """Each fold's log constant over the whole's. That of an unreliable fold is not reached."""
        scores = Scores.blank(len(self.findings.index), self.whole.batches)
        for target in self.findings.index:
            scores[[target]] = self.scores(CONSTANT, target)
        scores.ess[~self.findings.reliable] = 0.0
        if (by_evidence := scores.shared[:, -1] != 0).any():
            whole = self.whole.evidence
            scores.value[by_evidence] -= whole.value
            scores.shared[by_evidence, -1] = whole.mcse
            scores.ess[by_evidence & bool(whole.faults)] = 0.0
        return scores


@dataclass(frozen=True)
class Whole:
    """The `sample` of the target `change`, with its `faults`, whose `rows` are to be left out."""

    sample: WeightedSample
    faults: Faults
    change: Change
    rows: Rows
    options: Options
    progress_bar: bool
    workers: Workers | None

    @property
    def batches(self) -> Batches:
        """The batches of its draws."""
        return self.sample.weights.error_model.batches

    @cached_property
    def scorer(self) -> Scorer:
        """Weighs its draws."""
        return Scorer(self.sample.weights, self.sample.mixture, self.batches)

    @cached_property
    def likelihood(self) -> Likelihood:
        """The plain rows at its draws."""
        if (self.rows.weights != 1).any():
            return likelihood_at(self.sample, self.folds([]))
        return Likelihood(
            self.sample.block.program, self.rows, self.sample.draws, self.sample.problem.pooled.memory
        )

    @cached_property
    def evidence(self) -> Evidence:
        """By bridge sampling."""
        return evidence.of_sample(self.sample, self.options.seed)

    @property
    def may_climb(self) -> bool:
        """Whether any further route could make a fold reliable."""
        return not self.faults and bool(self.options.moment_match or self.options.transport)

    def folds(self, folds: Sequence[Fold]) -> Folds:
        """Some folds as targets."""
        return Folds(self.change, self.rows, folds)

    def _problem(self, folds: Sequence[Fold]) -> Problem:
        return replace(self.sample.problem, targets=self.folds(folds))

    def support_faults(self, rows: np.ndarray) -> dict[Fault, str]:
        """The fault, if leaving out `rows` widens the support, as the largest of `Uniform(0, theta)` does."""
        graph, latents = self.sample.block.program.graph, self.sample.block.program.latents
        if all(graph.reads(key).isdisjoint(latents) for key in graph.keys("room below", "room above")):
            return {}
        problem = self._problem([Fold(rows)])
        block = problem.one(0)
        assert isinstance(block, Block), "a weight of 0 cannot stop a model that runs"
        failed = rules.judge_support(problem, block)[1]
        return {failed.fault: failed.detail} if len(failed.targets) else {}

    def ladder(self, folds: Sequence[Fold], faults: Sequence[Faults] | None, read: Reader) -> Findings:
        """`folds` through the ladder, given their `faults` at the whole's draws if those are known."""
        routes, workers = (
            rungs(self.options, faults, self.sample.leading_run),
            self.workers if len(folds) > 1 else None,
        )
        return Ladder(self._problem(folds), routes, read, self.progress_bar, workers).climb()

    def climb(
        self, folds: Sequence[Fold], faults: Sequence[Faults] | None, parts: Partition | None = None
    ) -> Climbed:
        """The same, with their scores. Folds with no known `faults` are wanted for their constants alone."""
        if not folds:
            return Climbed(self, Findings.blank(np.zeros(0, int), 0, VerdictOnly()))
        sample = self.sample
        reader = FoldReader(
            self.folds(folds),
            sample.problem.pooled,
            self.scorer,
            sample.log_evidence,
            sample.leading_run,
            log_ratios(self.likelihood, folds),
            parts,
            predicts=faults is not None,
            seed=self.options.seed,
        )
        return Climbed(self, self.ladder(folds, faults, reader))

    def put_back(self, scores: Scores, folds: Mapping[int, Fold]) -> None:
        """Mend the `scores` of rows that their fold's draws do not reach, as ratios of two constants."""
        # Under a power of 0 no weight can put a row back.
        if not folds or not self.rows.powers.all():
            return
        without = {fold.out.tobytes(): Fold(fold.out) for fold in folds.values()}
        constants = self.climb([*folds.values(), *without.values()], None).constants
        numbers = {key: number for number, key in enumerate(without, len(folds))}
        mended = constants[: len(folds)] - constants[[numbers[fold.out.tobytes()] for fold in folds.values()]]
        scores[np.array(list(folds))[mended.reached]] = mended[mended.reached]
