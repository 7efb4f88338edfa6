"""Log predictive densities with their errors. Each is a log ratio of two targets' constants."""

from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy.special import log_expit

from bise_ppl import _thresholds as thresholds
from bise_ppl._verdict import rules
from bise_ppl.core.batches import Batches
from bise_ppl.core.estimators import kish_size
from bise_ppl.core.mixture import Mixture
from bise_ppl.core.normalizers import bennett
from bise_ppl.core.psis import pareto_k
from bise_ppl.core.weights import Weights, normalize, unseen_mass, widening


@dataclass(frozen=True)
class Scores:
    """Estimates, kept so that the error of their sum can be found, whichever routes made them.

    Attributes
    ----------
    shared
        `(score, batch + 1)`. The error terms of the whole's batches, which all scores share, then that of the
        whole's evidence by bridge sampling.
    variance, variance_in_sum
        The rest of a score's variance, and what it adds to that of the sum.
    ess
        The effective draws behind the score.
    """

    value: np.ndarray
    shared: np.ndarray
    variance: np.ndarray
    variance_in_sum: np.ndarray
    ess: np.ndarray

    @classmethod
    def blank(cls, count: int, batches: Batches) -> "Scores":
        """Scores that no draws have reached."""
        return cls(
            np.full(count, np.nan), np.zeros((count, batches.count + 1), np.float32), *np.zeros((3, count))
        )

    def __getitem__(self, index: Any) -> "Scores":
        return Scores(*(getattr(self, field.name)[index] for field in fields(self)))

    def __setitem__(self, index: Any, other: "Scores") -> None:
        for field in fields(self):
            getattr(self, field.name)[index] = getattr(other, field.name)

    def __sub__(self, other: "Scores") -> "Scores":
        variance = self.variance + other.variance
        ess = np.minimum(self.ess, other.ess)
        return Scores(self.value - other.value, self.shared - other.shared, variance, variance, ess)

    def __neg__(self) -> "Scores":
        return replace(self, value=-self.value, shared=-self.shared)

    @property
    def reached(self) -> np.ndarray:
        """Which scores rest on enough draws."""
        return (self.ess > thresholds.LEAST_ESS) & ~np.isnan(self.value)

    def or_better(self, other: "Scores", batches: Batches) -> "Scores":
        """This one score, unless `other` alone is reached, or has the smaller error."""
        return min(
            (self, other),
            key=lambda one: (not one.reached[0], np.nan_to_num(one.error(batches)[0], nan=np.inf)),
        )

    def sum(self) -> "Scores":
        """Their sum, as one score."""
        variance = self.variance_in_sum.sum(keepdims=True)
        shared = self.shared.sum(axis=0, keepdims=True, dtype=float)
        return Scores(self.value.sum(keepdims=True), shared, variance, variance, self.ess.min(keepdims=True))

    def error(self, batches: Batches) -> np.ndarray:
        """The standard errors, given the whole's batches."""
        error = np.sqrt(batches.error(self.shared[:, :-1].T) ** 2 + self.shared[:, -1] ** 2 + self.variance)
        return np.where(np.isnan(self.value), np.nan, error)


class Ratios(NamedTuple):
    """Some targets' log constants over a sample's, with error terms `(target, batch)` and diagnostics.

    `unseen` is about how much of a target's mass lies beyond the draws. It and `pareto_k` are 0 unless the
    tail was fitted.
    """

    value: np.ndarray
    error_terms: np.ndarray
    ess: np.ndarray
    pareto_k: np.ndarray
    unseen: np.ndarray

    def take(self, index: Any) -> "Ratios":
        """Those of some targets."""
        return Ratios(*(field[index] for field in self))

    def for_rows(self, fold: np.ndarray, sizes: np.ndarray) -> "Ratios":
        """Those of each row's `fold`. The rows, `sizes` in each fold, share out its unseen mass."""
        return self._replace(unseen=self.unseen / np.sqrt(sizes)).take(fold)

    @classmethod
    def joined(cls, parts: Iterable["Ratios"]) -> "Ratios":
        """Several, end to end."""
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    @property
    def passes(self) -> np.ndarray:
        """Which targets pass the rules on the weights' tail and size."""
        return ~rules.fails_tail(self.pareto_k, self.ess) & (self.ess > thresholds.LEAST_ESS)


@dataclass(frozen=True)
class Scorer:
    """Weighs the sample of one target towards others. Its draws may be the whole's, if it `shares`."""

    weights: Weights
    mixture: Mixture | None
    whole_batches: Batches
    shares: bool = True

    @cached_property
    def _log_weights(self) -> np.ndarray:
        with np.errstate(divide="ignore"):
            return np.log(self.weights.ratios)

    @cached_property
    def itself(self) -> Ratios:
        """The sample's own target."""
        ratios, shape = self.weights.ratios, self.weights.pareto_k
        return self.weigh(np.zeros(ratios.shape))._replace(
            pareto_k=shape, unseen=self.weights.evidence_terms[-1]
        )

    def log_means(self, log_values: np.ndarray) -> np.ndarray:
        """The log of each row's mean exponential."""
        return normalize(self._times_weights(log_values))[1]

    def _times_weights(self, log_values: np.ndarray) -> np.ndarray:
        with np.errstate(invalid="ignore"):
            log_products = log_values + self._log_weights
        log_products[:, self._log_weights[0] == -np.inf] = -np.inf
        return log_products

    def weigh(self, log_ratio: np.ndarray, *, fit_tail: bool = False) -> Ratios:
        """The targets whose log densities are `log_ratio`, `(target, draw)`, over the sample's."""
        model, mixture, log_weights = self.weights.error_model, self.mixture, self._times_weights(log_ratio)
        undefined = ~(log_weights.max(axis=1) < np.inf)
        log_weights[undefined] = -np.inf
        weights, value = normalize(log_weights)
        error_terms = model.sum(weights)
        if mixture is not None and len(mixture.runs) > 1:
            error_terms += mixture.log_z_error_terms[:, 1:] @ (mixture.parts[1:] @ weights.T)
        ess = np.where(value > -np.inf, model.r_eff * kish_size(weights), 0.0)
        shape = pareto_k(weights, model.r_eff) if fit_tail else np.zeros(len(value))
        unseen = (
            unseen_mass(weights, shape, model.r_eff) * np.clip(shape, 0, thresholds.USABLE_K)
            if fit_tail
            else shape
        )
        return Ratios(np.where(undefined, np.nan, value), error_terms[:-1].T, ess, shape, unseen)

    def score(self, top: Ratios, bottom: Ratios) -> Scores:
        """The log ratio of two targets' constants. Either may be one target for all."""
        ess = np.minimum(top.ess, bottom.ess)
        with np.errstate(invalid="ignore"):
            value = top.value - bottom.value
        error_terms = (top.error_terms - bottom.error_terms) * widening(ess)[:, None]
        return self.scores(value, error_terms, ess, np.square(top.unseen - bottom.unseen))

    def scores(
        self, value: np.ndarray, error_terms: np.ndarray, ess: np.ndarray, variance: np.ndarray
    ) -> Scores:
        """Scores with `error_terms` `(score, batch)` on the sample's batches, and some more `variance`."""
        scores = replace(Scores.blank(len(value), self.whole_batches), value=value, ess=ess)
        if self.shares:
            scores.shared[:, :-1] = error_terms
            return replace(scores, variance=variance, variance_in_sum=variance)
        error = self.weights.error_model.batches.error
        own = error(error_terms.T) ** 2
        together = error(error_terms.sum(axis=0)) ** 2 * own / max(own.sum(), np.finfo(float).tiny)
        return replace(scores, variance=variance + own, variance_in_sum=variance + together)


def bridged(whole: Scorer, at_whole: np.ndarray, fold: Scorer, at_fold: np.ndarray) -> Scores:
    """A fold's log constant over the whole's, from their log ratio at independent samples of each."""
    # The estimate is consistent at any middle, and best at the root of Bennett's equation.
    middle = np.nan_to_num(bennett(at_whole, at_fold, whole.weights.ratios, fold.weights.ratios))
    top = whole.score(whole.weigh(log_expit(at_whole - middle)), whole.weigh(np.zeros_like(at_whole)))
    scores = top - fold.score(fold.weigh(log_expit(middle - at_fold)), fold.itself)
    return replace(scores, value=scores.value + middle)
