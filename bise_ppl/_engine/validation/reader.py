"""The scores that a fold's own sample gives, whichever route of the ladder made it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from bise_ppl._engine import evidence
from bise_ppl._engine.reader import PerTarget, Reader, Reading
from bise_ppl._engine.validation.integrated import Integrated
from bise_ppl._engine.validation.scores import Ratios, Scorer, Scores, bridged
from bise_ppl._engine.validation.terms import Likelihood
from bise_ppl._runs.pooled import PooledDraws
from bise_ppl._sample import WeightedSample
from bise_ppl._targets.folds import Fold, Folds
from bise_ppl._targets.partition import Partition
from bise_ppl.core.weights import Estimate, widening

# The groups of the findings that the reader fills. `CONSTANT` is the fold's log constant over the whole's.
CONSTANT, JOINT, POINTWISE = "constant", "joint", "pointwise"


def likelihood_at(sample: WeightedSample, folds: Folds) -> Likelihood:
    """The plain rows at a sample's draws."""
    program = sample.problem.trace(folds.rows.plain(folds.whole))
    return Likelihood(program, folds.rows, sample.draws, sample.problem.pooled.memory)


def log_ratios(likelihood: Likelihood, folds: Sequence[Fold]) -> np.ndarray:
    """The folds' log densities over the whole's, `(fold, draw)`."""
    stream, start = likelihood.in_order(np.concatenate([fold.out for fold in folds])), 0
    totals = np.zeros((len(folds), likelihood.count))
    for fold, total in zip(folds, totals, strict=True):
        factors = (fold.powers(likelihood.rows) - likelihood.rows.counts)[fold.out]
        for places, terms in stream.chunks(start, start + len(factors)):
            own = factors[places - start]
            with np.errstate(invalid="ignore"):
                total += own[own != 0] @ terms.joint[own != 0]
        start += len(factors)
    return totals


@dataclass(frozen=True)
class FoldReader(Reader[PerTarget[dict[str, Scores]]]):
    """Reads the samples of `folds`. It is sent to workers, so it holds only arrays of the whole's sample.

    Attributes
    ----------
    pooled, whole, log_evidence, leading_run
        Of the whole's sample.
    log_ratios
        Each fold's log density over the whole's, at the whole's draws.
    parts
        The partition, if its folds may free effects.
    predicts
        Whether to score each fold's rows, or to find its constant alone.
    """

    folds: Folds
    pooled: PooledDraws
    whole: Scorer
    log_evidence: Estimate
    leading_run: int
    log_ratios: np.ndarray
    parts: Partition | None
    predicts: bool
    seed: int

    def blank(self, count: int) -> PerTarget[dict[str, Scores]]:
        """No scores."""
        return PerTarget([None] * count)

    def read(self, sample: WeightedSample) -> Reading[PerTarget[dict[str, Scores]]]:
        """One fold's scores, by kind."""
        (target,), shares = sample.index, sample.problem.pooled is self.pooled
        scorer = Scorer(sample.weights, sample.mixture, self.whole.whole_batches, shares)
        fold, likelihood = self.folds.folds[target], cache(partial(likelihood_at, sample, self.folds))
        if shares and self.pooled.are_linked(self.leading_run, sample.leading_run):
            ratio, own = sample.log_evidence - self.log_evidence, scorer.itself
            error_terms = ratio.error_terms[:-1].T * widening(own.ess)
            scores = {CONSTANT: scorer.scores(ratio.value, error_terms, own.ess, own.unseen**2)}
        else:
            constant = bridged(
                self.whole, self.log_ratios[[target]], scorer, log_ratios(likelihood(), [fold])
            )
            scores = {CONSTANT: constant}
        is_one_plain_row = len(fold.out) == 1 and self.folds.rows.counts[fold.out] == 1
        if self.predicts and not (is_one_plain_row and scores[CONSTANT].reached and self.parts is None):
            scores |= self._predictions(scorer, likelihood(), fold)
        if not scores[CONSTANT].reached and not shares and sample.reliable.all():
            scores[CONSTANT] = self._by_evidence(sample, scores[CONSTANT])
        return Reading(PerTarget([scores]))

    def _predictions(self, scorer: Scorer, likelihood: Likelihood, fold: Fold) -> dict[str, Scores]:
        """The mean likelihood of the fold's rows, together and each alone."""
        if self.parts is None:
            stream = likelihood.in_order(fold.out)
        else:
            stream = Integrated.of(likelihood, self.parts).in_order(fold.out, self.seed, left_out=True)
        count = len(fold.out)
        alone = Ratios.joined(scorer.weigh(terms.alone) for _, terms in stream.chunks(0, count))
        return {
            JOINT: scorer.score(scorer.weigh(stream.sums(np.array([0, count]))[1]), scorer.itself),
            POINTWISE: scorer.score(alone, scorer.itself.for_rows(np.zeros(count, int), np.array([count]))),
        }

    def _by_evidence(self, sample: WeightedSample, otherwise: Scores) -> Scores:
        """For a fold that shares no mass with the whole. `Climbed` takes the whole's evidence off this."""
        own = evidence.of_sample(sample, self.seed)
        if own.faults:
            return otherwise
        scores, variance = Scores.blank(1, self.whole.whole_batches), np.array([own.mcse**2])
        scores.shared[:, -1] = 1.0
        return Scores(np.array([own.value]), scores.shared, variance, variance, sample.weights.ess)
