"""Log predictive densities with their errors. Each is a log ratio of two targets' normalising constants.

We call them *scores*. Most rest on the draws of the full-data posterior. So their errors are correlated, and
the error of their sum must count that.
"""

from dataclasses import dataclass, fields, replace
from functools import cached_property

import numpy as np
from scipy.special import log_expit

from bise_ppl.core.batches import Batches
from bise_ppl.core.estimators import kish_size
from bise_ppl.core.normalizers import bennett
from bise_ppl.core.weights import Estimate, Weights, normalize, tail_shape, widening

Index = np.ndarray | slice | list[int]


@dataclass(frozen=True)
class Scores:
    """Estimated scores, with what is needed to find the error of their sum, whichever routes made them.

    Attributes
    ----------
    shared
        `(score, batch)`: the error terms on the batches of the full-data draws.
    variance, variance_in_sum
        The variance of a score beyond what `shared` gives, and how much that adds to the variance of the sum.
    ess
        The effective draws behind the score.
    evidence
        The multiple of the full-data log evidence that must still be added to `value`. It is 0 unless the
        score compares two targets that are too far apart for bridge sampling, so that each one's evidence is
        estimated by itself.
    """

    value: np.ndarray
    shared: np.ndarray
    variance: np.ndarray
    variance_in_sum: np.ndarray
    ess: np.ndarray
    evidence: np.ndarray

    @classmethod
    def blank(cls, count: int, batches: Batches) -> "Scores":
        """`count` scores that are not yet estimated, with the value NaN."""
        return cls(
            np.full(count, np.nan), np.zeros((count, batches.count), np.float32), *np.zeros((4, count))
        )

    def __len__(self) -> int:
        return len(self.value)

    def __getitem__(self, index: Index) -> "Scores":
        return Scores(*(getattr(self, field.name)[index] for field in fields(self)))

    def put(self, rows: Index, other: "Scores", other_rows: Index = slice(None)) -> None:
        """Replace some scores by some of `other`."""
        for field in fields(self):
            getattr(self, field.name)[rows] = getattr(other, field.name)[other_rows]

    def __sub__(self, other: "Scores") -> "Scores":
        variance = self.variance + other.variance
        ess = np.minimum(self.ess, other.ess)
        with np.errstate(invalid="ignore"):
            value = self.value - other.value
        return Scores(
            value, self.shared - other.shared, variance, variance, ess, self.evidence - other.evidence
        )

    def __neg__(self) -> "Scores":
        return replace(self, value=-self.value, shared=-self.shared, evidence=-self.evidence)

    def rest_on(self, draws: float) -> np.ndarray:
        """Which scores are not NaN, and have an effective sample size above `draws`."""
        return (self.ess > draws) & ~np.isnan(self.value)

    def sum(self) -> "Scores":
        """Their sum, as one score."""
        variance = self.variance_in_sum.sum(keepdims=True)
        return Scores(
            self.value.sum(keepdims=True),
            self.shared.sum(axis=0, keepdims=True, dtype=float),
            variance,
            variance,
            self.ess.min(keepdims=True),
            self.evidence.sum(keepdims=True),
        )

    def error(self, batches: Batches, evidence_error: float = 0.0) -> np.ndarray:
        """The standard errors, given the full-data draws' batches and the error of their log evidence."""
        variance = batches.error(self.shared.T) ** 2 + self.variance + (self.evidence * evidence_error) ** 2
        return np.where(np.isnan(self.value), np.nan, np.sqrt(variance))


@dataclass(frozen=True)
class Scorer:
    """Makes scores from the `weights` of some targets.

    `batches` are those of the full-data draws. `shares` is true if the weights are on those draws, and false
    if they are on fresh ones.
    """

    weights: Weights
    batches: Batches
    shares: bool

    @cached_property
    def _log_ratios(self) -> np.ndarray:
        with np.errstate(divide="ignore"):
            return np.log(self.weights.ratios)

    @cached_property
    def _own_terms(self) -> np.ndarray:
        return self._error_terms(self.weights.ratios)

    @cached_property
    def unseen(self) -> np.ndarray:
        """Roughly the share of each target's mass that the estimate of its normalising constant misses.

        Under a Pareto tail of shape k, the weights account for a share `1 - k` of the mass beyond the draws.
        """
        return self.weights.unseen * tail_shape(self.weights.pareto_k)

    def _error_terms(self, weights: np.ndarray) -> np.ndarray:
        """The error terms `(row, batch)` of the log of a sum of ratios, given the normalised ratios."""
        model = self.weights.error_model
        terms = model.sum(weights)
        if model.constants is not None:
            terms += model.constants.error_terms @ (model.constants.parts @ weights.T)
        return terms[:-1].T

    def _tilted(self, log_values: np.ndarray, targets: Index) -> tuple[np.ndarray, np.ndarray]:
        """The weights of `targets` times `exp(log_values)`, normalised, and the log of their raw sum."""
        log_ratios = self._log_ratios[targets]
        with np.errstate(invalid="ignore"):
            log_products = log_values + log_ratios
        undefined = ~(log_products.max(axis=1) < np.inf)
        if undefined.any():
            # A draw of weight 0 may have a value that is NaN or infinite. It must add nothing to the sum.
            log_products = np.where(log_ratios == -np.inf, -np.inf, log_products)
            undefined = ~(log_products.max(axis=1) < np.inf)
            log_products[undefined] = -np.inf
        tilted, log_sums = normalize(log_products)
        return tilted, np.where(undefined, np.nan, log_sums)

    def log_mean_values(self, log_values: np.ndarray) -> np.ndarray:
        """The values that `log_means` gives under the first target, without their errors."""
        return self._tilted(log_values, slice(1))[1]

    def log_means(self, log_values: np.ndarray, targets: Index, sharing: np.ndarray | int = 1) -> Scores:
        """The log of the weighted mean of `exp(log_values)` `(score, draw)`, as one score for each row.

        `targets` says which target's weights each score uses. `sharing` is the number of scores that use that
        target. The variance from its mass beyond the draws is divided among them.
        """
        tilted, value = self._tilted(log_values, targets)
        tilted_ess = np.where(value > -np.inf, self.weights.error_model.r_eff * kish_size(tilted), 0.0)
        own_ess = self.weights.ess[targets]
        ess = np.minimum(tilted_ess, own_ess)
        error_terms = (self._error_terms(tilted) - self._own_terms[targets]) * widening(ess)[:, None]
        variance = np.broadcast_to(self.unseen[targets] ** 2 / sharing, value.shape)
        return self._scores(value, error_terms, ess, variance)

    def of_estimate(self, estimate: Estimate, other_ess: float) -> Scores:
        """Scores from an `estimate` of the log ratio of each target's constant to that of one other target.

        The other target is weighed on the same draws, and has the effective size `other_ess`.
        """
        ess = np.minimum(self.weights.ess, other_ess)
        error_terms = estimate.error_terms[:-1].T * widening(ess)[:, None]
        scores = self._scores(estimate.value, error_terms, ess, estimate.error_terms[-1] ** 2)
        # The error of a single constant allows for the worst that a heavy tail can hide. In a sum of many
        # scores the typical missed mass matters instead, so that caps each score's variance in the sum.
        return replace(scores, variance_in_sum=np.minimum(scores.variance, self.unseen**2))

    def _scores(
        self, value: np.ndarray, error_terms: np.ndarray, ess: np.ndarray, variance: np.ndarray
    ) -> Scores:
        """Scores with `error_terms` `(score, batch)` on these draws' batches, and some more `variance`."""
        blank = replace(Scores.blank(len(value), self.batches), value=value, ess=ess)
        if self.shares:
            blank.shared[:] = error_terms
            return replace(blank, variance=variance, variance_in_sum=variance)
        # These weights are on fresh draws, which are independent of the full-data draws. But scores from the
        # same fresh draws are correlated with each other, so the variance of their sum is computed here, and
        # divided among them.
        error = self.weights.error_model.batches.error
        each = error(error_terms.T) ** 2
        of_sum = error(error_terms.sum(axis=0)) ** 2
        part_of_sum = of_sum * each / max(each.sum(), np.finfo(float).tiny)
        return replace(blank, variance=variance + each, variance_in_sum=variance + part_of_sum)


def bridged(full: Scorer, at_full: np.ndarray, fold: Scorer, at_fold: np.ndarray) -> Scores:
    """The log ratio of a fold's constant to the full-data one, by bridge sampling between their samples.

    `at_full` and `at_fold` `(1, draw)` are the fold's log density less the full-data one, at each sample.
    """
    # `middle` is the offset in the bridge function. The estimate is consistent for any offset, and is most
    # precise at the root of Bennett's equation.
    middle = np.nan_to_num(bennett(at_full, at_fold, full.weights.ratios, fold.weights.ratios))
    above = full.log_means(log_expit(at_full - middle), slice(1))
    below = fold.log_means(log_expit(middle - at_fold), slice(1))
    ratio = above - below
    return replace(ratio, value=ratio.value + middle)


def sampling_error(scores: np.ndarray, horizon: int = 1) -> float:
    """The standard error of the scores' sum, over the data sets that might have been seen.

    Scores less than `horizon` apart predict some of the same steps, so their covariances count too (Diebold
    and Mariano, 1995). If the covariances add up to less than 0 they are left out, since predicting the same
    steps cannot make a sum more certain.
    """
    count = len(scores)
    centred = scores - scores.mean()
    if horizon == 1:
        return float(np.sqrt(centred @ centred))
    if count <= horizon:
        # Every pair of scores predicts a step in common, so the scores cannot show their own variance.
        return np.nan
    lagged = sum(centred[lag:] @ centred[:-lag] for lag in range(1, horizon))
    # Centring the scores shrinks their estimated covariances, and the variance of the sum by this factor
    # (Harvey, Leybourne and Newbold, 1997).
    shrinkage = (1 - horizon / count) * (1 - (horizon - 1) / count)
    return float(np.sqrt((centred @ centred + 2 * np.maximum(lagged, 0)) / shrinkage))
