"""Normalised weights on draws, and the means and standard errors that they give."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from bise_ppl._thresholds import USABLE_K
from bise_ppl.core import estimators
from bise_ppl.core.batches import Batches
from bise_ppl.core.low_rank import Factored
from bise_ppl.core.psis import pareto_k

# The target's mass beyond the draws is assumed to resemble the draws with the largest weights, and this many
# of them are used. The number is a judgement: fewer would make the error bars noisy, and more would reach
# into the bulk of a sample whose effective size is 100.
HEAVIEST = 10


@dataclass(frozen=True)
class Estimate:
    """Estimated values `(target, ...)`, with their error terms `(batch, target, ...)`.

    After the batches comes one more term: how far the target's mass beyond the draws may move the value.
    """

    value: np.ndarray
    error_terms: np.ndarray

    def __sub__(self, other: "Estimate") -> "Estimate":
        """The difference from an estimate that rests on the same batches."""
        return Estimate(self.value - other.value, self.error_terms - other.error_terms)

    def take(self, rows: slice) -> "Estimate":
        """The estimates for some of the targets."""
        return Estimate(self.value[rows], self.error_terms[:, rows])


@dataclass(frozen=True)
class Constants:
    """The runs' estimated normalising constants, for weights that inherit their errors.

    `parts` `(run, draw)` is each run's share of the mixture's density. `error_terms` `(batch, run)` are those
    of the runs' log constants.
    """

    parts: np.ndarray
    error_terms: np.ndarray


@dataclass(frozen=True)
class ErrorModel:
    """How draws depend on each other.

    `batch` is each draw's batch, by which the draws are sorted. `r_eff` is their effective size per draw.
    """

    batches: Batches
    batch: np.ndarray
    r_eff: float
    constants: Constants | None = None

    def sum(self, terms: np.ndarray) -> np.ndarray:
        """`terms` `(row, draw)` summed by batch, `(batch, row)`, with a last term of 0 for unseen mass."""
        return np.pad(self.batches.sum(terms, self.batch), [(0, 1), (0, 0)])

    def dot(self, weights: np.ndarray, values: np.ndarray) -> np.ndarray:
        """`weights @ values` summed within each batch of draws, as error terms `(batch, row, column)`.

        One more term follows the batches. It is for unseen mass, and is 0 here.
        """
        sums = np.empty((self.batches.count + 1, len(weights), values.shape[1]))
        self.batches.dot(weights, values, self.batch, out=sums[:-1])
        sums[-1] = 0.0
        return sums


def normalize(log_ratio: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's ratios over their sum, and the log of that sum. A row of zeros gets equal weights."""
    peak = log_ratio.max(axis=1, keepdims=True)
    possible = peak > -np.inf
    ratios = log_ratio - np.where(possible, peak, 0.0)
    ratios[~possible[:, 0]] = 0.0
    total = np.exp(ratios, out=ratios).sum(axis=1, keepdims=True)
    ratios *= 1 / total
    return ratios, (peak + np.log(total))[:, 0]


def largest(values: np.ndarray, count: int) -> np.ndarray:
    """The positions of each row's `count` largest values.

    The row is cut into stretches, and only the `count` stretches with the highest maxima are searched.
    """
    length = values.shape[1]
    width = math.isqrt(length // count)
    peaks = np.maximum.reduceat(values, np.arange(0, length, width), axis=1)
    stretches = np.argpartition(peaks, -count, axis=1)[:, -count:]
    places = (stretches[..., None] * width + np.arange(width)).reshape(len(values), count * width)
    found = np.where(places < length, np.take_along_axis(values, places % length, axis=1), -np.inf)
    return np.take_along_axis(places, np.argpartition(found, -count, axis=1)[:, -count:], axis=1)


def widening(ess: np.ndarray) -> np.ndarray:
    """The factor for errors that were estimated from few effective draws, and so tend to be too small.

    The factor 3 was set by the coverage in the calibration study.
    """
    return 1 + 3 / np.sqrt(np.maximum(ess, 1.0))


def tail_shape(pareto_k: np.ndarray) -> np.ndarray:
    """Pareto k, clipped to the range in which the error bars use it."""
    return np.clip(np.nan_to_num(pareto_k), 0.0, USABLE_K)


def unseen_mass(weights: np.ndarray, pareto_k: np.ndarray, r_eff: float) -> np.ndarray:
    """The share of each target's mass that may lie past the largest of its `weights`, `(target, draw)`.

    For a Pareto tail that is about the largest weight over `1 - k`. But when the draws miss much of the tail,
    the largest weight and the fitted k are both too small. So the largest weight is predicted from the fourth
    largest, and `1 - k` is raised to the power 1.5. That power and the allowance for autocorrelation are from
    the calibration study.
    """
    rank, shape = min(4, weights.shape[1]), tail_shape(pareto_k)
    largest = np.partition(weights, -rank, axis=1)[:, -rank] * rank**shape
    return np.minimum(largest / (1 - shape) ** 1.5 / r_eff**0.25, 1.0)


def missed_evidence(unseen: np.ndarray, pareto_k: np.ndarray) -> np.ndarray:
    """How far the estimate of a log constant may fall short, where `unseen` is from `unseen_mass`.

    If k were known, the draws would account for a share `1 - k` of the unseen mass, and miss a share `k`. But
    a target whose true k is 0.8 passes the verdict only when its draws missed its tail, and then shows a k of
    0.4 to 0.6. The factor `14 k²` allows for that. It was set on hierarchical models with one group of five
    rows left out. For true k up to 0.83, it covers the error in 95% or more of the cases that pass without a
    probe.
    """
    return unseen * 14 * np.square(tail_shape(pareto_k))


def _by_run(rows: np.ndarray, parts: np.ndarray, values: np.ndarray) -> np.ndarray:
    """`(rows * part) @ values` for each run's `part` in `parts`, as `(run, row, quantity)`.

    To save work, `part` multiplies whichever of `rows` and `values` is smaller.
    """
    together = len(rows) // max(values.shape[1], 1)
    if not together:
        return np.stack([(rows * part) @ values for part in parts])
    columns, sums = np.ascontiguousarray(values.T), []
    for start in range(0, len(parts), together):
        scaled = parts[start : start + together, None] * columns
        sums.append((scaled.reshape(-1, len(values)) @ rows.T).reshape(*scaled.shape[:2], len(rows)))
    return np.concatenate(sums).swapaxes(1, 2)


@dataclass(frozen=True)
class Weights:
    """An estimator's weights `values`, `(target, draw)`, which sum to one.

    `ratios` are the target's density over that of all the draws together, and also sum to one. Their tail has
    the shape `pareto_k`. `total` is the sum before normalising, for the estimators that do not normalise.
    """

    values: np.ndarray
    ratios: np.ndarray
    ess: np.ndarray
    pareto_k: np.ndarray
    widening: np.ndarray
    error_model: ErrorModel
    total: Estimate | None = None

    @classmethod
    def of(cls, ratios: np.ndarray, error_model: ErrorModel) -> "Weights":
        """Plain importance weights, which every estimator gives for draws from one density."""
        ess = error_model.r_eff * estimators.kish_size(ratios)
        return cls(ratios, ratios, ess, pareto_k(ratios, error_model.r_eff), widening(ess), error_model)

    def take(self, rows: slice) -> "Weights":
        """The weights of some of the targets."""
        by_target = ("values", "ratios", "ess", "pareto_k", "widening")
        total = self.total and self.total.take(rows)
        return replace(self, total=total, **{name: getattr(self, name)[rows] for name in by_target})

    @cached_property
    def squares(self) -> np.ndarray:
        """The squared weights."""
        return np.square(self.values)

    @cached_property
    def sum_of_squares(self) -> np.ndarray:
        """Each target's sum of squared weights."""
        return self.squares.sum(axis=1)

    @cached_property
    def by_draw(self) -> np.ndarray:
        """The weights as `(draw, target)`, for gathering draws."""
        return np.ascontiguousarray(self.values.T)

    @cached_property
    def unfactored(self) -> tuple[Factored, Factored]:
        """The weights and their squares as whole matrices. Squares only give error bars, so are float32."""
        return Factored(self.by_draw), Factored(np.square(self.by_draw, dtype=np.float32))

    @cached_property
    def factored(self) -> tuple[Factored, Factored]:
        """The weights and their squares, in the form that is quickest for sums over many quantities."""
        return Factored.of(self.values.T, np.float64), Factored.of(self.squares.T, np.float32)

    @cached_property
    def mass(self) -> np.ndarray:
        """The weight in each batch, `(batch, target)`."""
        return self.error_model.sum(self.values)

    @cached_property
    def heaviest(self) -> np.ndarray:
        """The positions `(target, draw)` of the largest weights, whose draws represent the unseen mass."""
        return largest(self.values, min(HEAVIEST, self.values.shape[1]))

    @cached_property
    def unseen(self) -> np.ndarray:
        """The share of each target's mass that may lie beyond the draws."""
        top = np.take_along_axis(self.values, self.heaviest, axis=1)
        return unseen_mass(top, self.pareto_k, self.error_model.r_eff)

    @property
    def evidence_terms(self) -> np.ndarray:
        """The error terms of the log of the ratios' sum."""
        terms = self.error_model.sum(self.ratios)
        terms[-1] = missed_evidence(self.unseen, self.pareto_k)
        return terms

    def means(self, values: np.ndarray, factors: np.ndarray | None = None) -> Estimate:
        """Self-normalised means of `values` `(draw, quantity)`, for each target.

        With `factors` `(factor, draw)` there must be one target. The result is then the mean of each factor
        times each quantity, `(factor, quantity)`.
        """
        model = self.error_model
        rows = self.values if factors is None else self.values * factors
        error_terms = model.dot(rows, values)
        mean = error_terms.sum(axis=0)
        error_terms -= self.mass[..., None] * mean
        beyond = values[self.heaviest]
        if factors is not None:
            beyond = beyond * factors[:, self.heaviest[0], None]
        error_terms[-1] = self.unseen[:, None] * (beyond.mean(axis=1) - mean)
        if model.constants is not None:
            parts = model.constants.parts
            slopes = _by_run(rows, parts, values) - (parts @ self.values.T)[..., None] * mean
            error_terms += np.tensordot(model.constants.error_terms, slopes, 1)
        return Estimate(mean, error_terms)

    def about(self, means: Estimate, baseline: np.ndarray) -> Estimate:
        """Turn self-normalised `means` into `c + Σ w (d - c)`, where `c` is `baseline` (eqs. 4 and 11).

        For an estimator that normalises its weights, `means` is returned as it is.
        """
        if self.total is None:
            return means
        total, excess = self.total.value[:, None], means.value - baseline
        error_terms = total * means.error_terms + self.total.error_terms[..., None] * excess
        return Estimate(baseline + total * excess, error_terms)

    def batch_error(self, error_terms: np.ndarray) -> np.ndarray:
        """The batch-means standard error, times the factor `widening` that allows for few effective draws.

        Unlike `error`, it leaves out the error from mass that no draw reached.
        """
        return (self.error_model.batches.error(error_terms).T * self.widening).T

    def error(self, error_terms: np.ndarray) -> np.ndarray:
        """Standard errors `(target, ...)` from error terms `(batch, target, ...)`."""
        return np.hypot(self.batch_error(error_terms), error_terms[-1])
