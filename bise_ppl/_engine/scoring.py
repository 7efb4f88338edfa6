"""The readers of `cross_validate`, which turn a fold's sample into scores, whichever route made it.

A *score* is the log predictive density of some left-out rows. A *constant* is a normalising constant.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bise_ppl import _thresholds as thresholds
from bise_ppl._engine import evidence
from bise_ppl._engine.reader import PerTarget, Reader, Reading
from bise_ppl._model.density import Draws
from bise_ppl._routes.integrate.route import Integration, freed_effects
from bise_ppl._sample import WeightedSample
from bise_ppl._targets.folds import Deletions, FoldBlock, Folds, FullData
from bise_ppl._targets.problem import Problem
from bise_ppl._targets.row_terms import RowTerms, Spans, Terms
from bise_ppl.core.scores import Scorer, Scores, bridged
from bise_ppl.core.weights import Estimate, Weights

# If there are at most `_FEW_FOLDS` folds, with several rows each, every fold adds much to the error of the
# total score. Fresh draws for such a fold aim at the effective size `_LARGE_FOLD_ESS`. The fold does without
# them only if its weights reach half of that size, or `_LARGE_FOLD_SHARE` of the full-data effective size.
# These judgements trade time for precision, and the 10-fold studies of `benchmarks/validation.py` check them.
_FEW_FOLDS, _LARGE_FOLD_ESS, _LARGE_FOLD_SHARE = 20, 2000, 1 / 3


def is_reached(scores: Scores) -> np.ndarray:
    """Which scores rest on enough effective draws."""
    return scores.rest_on(thresholds.LEAST_ESS)


def is_weighed(sample: WeightedSample) -> bool:
    """Whether a sample's draws are those of runs, and not fresh ones."""
    return sample.mixture is not None or sample.route == Integration.name


@dataclass(frozen=True)
class ConstantReader(Reader[Scores]):
    """Reads the log ratio of each fold's normalising constant to the full-data constant.

    It may be sent to a worker, so it holds the arrays of the full-data sample, and not the sample itself.
    """

    problem: Problem
    draws: Draws
    weights: Weights
    log_evidence: Estimate
    leading_run: int

    @classmethod
    def of(cls, problem: Problem, full: WeightedSample) -> "ConstantReader":
        """The reader for the folds of `problem`, given the sample of their full-data target."""
        return cls(problem, full.draws, full.weights, full.log_evidence, full.leading_run)

    @property
    def folds(self) -> Folds:
        """The targets."""
        assert isinstance(self.problem.targets, Folds)
        return self.problem.targets

    @property
    def full(self) -> FullData:
        """The folds' full-data target."""
        full = self.folds.full_data(self.problem, 0)
        assert isinstance(full, FullData), "it has a sample"
        return full

    @cached_property
    def full_scorer(self) -> Scorer:
        """The `Scorer` for the full-data weights."""
        return Scorer(self.weights, self.problem.pooled.batches, shares=True)

    def scorer(self, sample: WeightedSample) -> Scorer:
        """The `Scorer` for the weights of a sample of folds."""
        batches = self.problem.pooled.batches
        return Scorer(sample.weights, batches, shares=sample.weights.error_model.batches is batches)

    def blank(self, count: int) -> Scores:
        """A table for `count` constants that have not been estimated yet."""
        return Scores.blank(count, self.problem.pooled.batches)

    def is_linked(self, sample: WeightedSample) -> bool:
        """Whether weights alone give the ratio of a sample's constants to the full-data constant.

        They do if both samples weigh the same runs, or runs that overlap, directly or through others.
        """
        pooled = self.problem.pooled
        is_of_pool = is_weighed(sample) and sample.problem.pooled is pooled
        return is_of_pool and pooled.are_linked(self.leading_run, sample.leading_run)

    def read(self, sample: WeightedSample) -> Reading[Scores]:
        """The constants of a sample's folds: from its weights, or else by bridge sampling."""
        if self.is_linked(sample):
            ratio = sample.log_evidence - self.log_evidence
            return Reading(self.scorer(sample).of_estimate(ratio, self.weights.ess[0]))
        constants = self.blank(len(sample.index))
        for row in range(len(sample.index)):
            constants.put([row], self._of_fresh_draws(sample.one(row)))
        return Reading(constants)

    def _of_fresh_draws(self, sample: WeightedSample) -> Scores:
        deletions = self.folds.deletions[sample.index]
        at_full, at_fold = (
            next(self.full.log_ratios(deletions, each)) for each in (self.draws, sample.draws)
        )
        constant = bridged(self.full_scorer, at_full, self.scorer(sample), at_fold)
        if is_reached(constant)[0] or not sample.reliable[0]:
            return constant
        # The fold's posterior overlaps too little with the full-data posterior for a bridge between them, so
        # the evidence of each has to be estimated separately.
        own = evidence.of_sample(sample, self.problem.seed)
        if own.faults:
            return constant
        variance, one = np.array([own.mcse**2]), np.ones(1)
        return Scores(own.value * one, self.blank(1).shared, variance, variance, sample.weights.ess, -one)


@dataclass(frozen=True)
class FoldScores:
    """Each fold's `joint` score, and its rows' `pointwise` scores if it holds several observations.

    `unseen` is about how much of a fold's posterior the runs' draws have missed. It is 0 for fresh draws.
    """

    joint: Scores
    pointwise: PerTarget[Scores]
    unseen: np.ndarray

    def put(self, rows: np.ndarray, other: "FoldScores", other_rows: np.ndarray) -> None:
        """Replace some folds' scores by those of `other`."""
        self.joint.put(rows, other.joint, other_rows)
        self.pointwise.put(rows, other.pointwise, other_rows)
        self.unseen[rows] = other.unseen[other_rows]


class _AtSample(RowTerms):
    """Row terms that were computed at all of a pool's draws, read only at the draws numbered `rows`."""

    def __init__(self, terms: RowTerms, rows: np.ndarray, memory: float) -> None:
        super().__init__(len(rows), memory)
        self._terms, self._rows = terms, rows

    def read(self, start: int, stop: int) -> Terms:
        return Terms(*(each[:, self._rows] for each in self._terms.read(start, stop)))


@dataclass(frozen=True)
class ScoreReader(Reader[FoldScores]):
    """Reads how well each fold's posterior predicts its left-out rows. `predicted` says which rows those are.

    The rows are scored jointly, and with `by_row` also one by one.
    """

    constants: ConstantReader
    predicted: Spans
    by_row: bool
    most_ess: float = 10 * thresholds.AMPLE_ESS

    @cached_property
    def _restores_full_data(self) -> np.ndarray:
        """The folds that are the full-data target again once their predicted rows are put back.

        The joint density of those rows is then the full-data constant over the fold's.
        """
        deletions, counts = self.constants.folds.deletions, self.constants.full.rows.counts
        are_plain = deletions.out.count(counts[deletions.order] != 1) == 0
        return are_plain & (self.predicted.sizes == deletions.out.sizes)

    def blank(self, count: int) -> FoldScores:
        """A table for `count` folds that have not been scored yet."""
        return FoldScores(self.constants.blank(count), PerTarget([None] * count), np.zeros(count))

    def read(self, sample: WeightedSample) -> Reading[FoldScores]:
        """The scores of a sample's folds."""
        return Reading(self._scores(sample), shortfall=self._shortfall(sample))

    @property
    def first_goal(self) -> float:
        """The effective size for a fold's fresh draws: higher if folds are few and large, else 0 (usual)."""
        return _LARGE_FOLD_ESS if self.by_row and self.constants.folds.size <= _FEW_FOLDS else 0.0

    def _shortfall(self, sample: WeightedSample) -> np.ndarray | None:
        """The factor by which each fold's effective size should grow. Over 1, the fold gets fresh draws.

        Weights pass more often when the draws missed the fold's tail, so a fold that only just passes has a
        biased score. That matters in leave-future-out, where many origins in a row only just pass, and where
        folds are few and large. In other cases the result is None.
        """
        ess = np.maximum(sample.weights.ess, 1.0)
        # A Pareto k over `FINITE_K` gives a shortfall over 1. Any such value is enough, because fresh draws
        # do not have the weights' heavy tail.
        tail = sample.weights.pareto_k / thresholds.FINITE_K if is_weighed(sample) else 0.0
        if self.constants.folds.deletions.are_nested:
            return np.maximum(thresholds.AMPLE_ESS / ess, tail)
        if not self.first_goal or not is_weighed(sample):
            return None
        enough = min(_LARGE_FOLD_ESS / 2, _LARGE_FOLD_SHARE * self.constants.weights.ess[0])
        is_narrow = (ess < enough) | (tail > 1)
        return np.where(is_narrow, np.maximum(_LARGE_FOLD_ESS / ess, tail), 0.0)

    def _scores(self, sample: WeightedSample) -> FoldScores:
        index, scorer = sample.index, self.constants.scorer(sample)
        restores, predicted = self._restores_full_data[index], self.predicted[index]
        found = self.blank(len(index))
        if is_weighed(sample):
            found.unseen[:] = scorer.unseen
        if restores.any():
            first, last = np.flatnonzero(restores)[[0, -1]]
            between = slice(first, last + 1)
            constants = self.constants.read(sample if restores.all() else sample.take(between)).results
            found.joint.put(restores, -constants, restores[between])
        # A joint score has two estimates: the weighted mean of the left-out rows' likelihood, and the
        # full-data normalising constant over the fold's. When both use the same runs' draws they are equal,
        # so the mean need not be computed.
        has_both = restores.all() and self.constants.is_linked(sample)
        if has_both and not self.by_row:
            return found

        terms = self._terms(sample)
        if not has_both:
            means = scorer.log_means(terms.sums(predicted, "joint"), slice(None))
            better = ~restores | self._is_better(means, found.joint)
            found.joint.put(better, means, better)
        if self.by_row:
            found.pointwise.values[:] = self._pointwise(scorer, terms, predicted)
        return found

    def _is_better(self, new: Scores, old: Scores) -> np.ndarray:
        """Where `new` is the better score: by resting on enough effective draws, then by a smaller error."""
        batches = self.constants.problem.pooled.batches
        smaller = new.error(batches) < np.nan_to_num(old.error(batches), nan=np.inf)
        return np.where(is_reached(new) == is_reached(old), smaller, is_reached(new))

    def _terms(self, sample: WeightedSample) -> RowTerms:
        """The log likelihood terms of the predicted rows, at a sample's draws."""
        problem, folds, block = self.constants.problem, self.constants.folds, sample.block
        if is_weighed(sample) and isinstance(block, FoldBlock) and sample.problem.pooled is problem.pooled:
            is_all = np.array_equal(sample.rows, np.arange(block.terms.count))
            return block.terms if is_all else _AtSample(block.terms, sample.rows, problem.pooled.memory)
        predicted = Deletions(folds.deletions.order, self.predicted[sample.index])
        # If a fold leaves out a whole group, the group's latent effect follows its prior. One draw from that
        # prior seldom lands where a sharp likelihood is high, so the effect is integrated out.
        freed = freed_effects(problem, folds, 0)
        if freed is not None and predicted.out.count(freed.has_effect[predicted.order]).any():
            return freed.terms(predicted, sample.draws, problem.seed, follow="prior")
        return self.constants.full.terms(predicted, sample.draws)

    def _pointwise(self, scorer: Scorer, terms: RowTerms, predicted: Spans) -> list[Scores | None]:
        """Each row's score under its own fold, fold by fold."""
        positions, sizes = predicted.positions, predicted.sizes
        owner = np.repeat(np.arange(len(predicted)), sizes)
        scores = self.constants.blank(len(positions))
        for start in range(0, len(positions), terms.chunk):
            some = slice(start, start + terms.chunk)
            alone = terms.sums(Spans(positions[some], positions[some] + 1), "alone")
            scores.put(some, scorer.log_means(alone, owner[some], sizes[owner[some]]))
        ends = np.cumsum(sizes)
        return [scores[end - size : end] for size, end in zip(sizes, ends, strict=True)]
