"""Means, standard deviations and quantiles under many targets at once, each with its error."""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri

from bise_ppl.core.columns import AbstractColumns
from bise_ppl.core.moments import Moments
from bise_ppl.core.psis import pareto_k
from bise_ppl.core.weights import Estimate, Weights

LEVELS = (0.05, 0.5, 0.95)
STATISTICS = (
    *("mean", "sd", "q5", "q50", "q95"),
    *("mcse_mean", "mcse_sd", "mcse_q5", "mcse_q50", "mcse_q95"),
    "heavy_tailed",
)
# A generalised Pareto distribution has only the moments of orders under 1/k. So above this k the terms of a
# weighted mean have no variance, and the mean's standard error is meaningless.
HEAVY_K = 0.5
# The target's mass beyond the draws lies farther out than the draws with the largest weights. In the
# calibration study, it moved variances and tail quantiles this many times as far as those draws suggest.
_FARTHER = 2.5
# An event that is rare among the draws can hold much of the mass beyond them, even if it occurs in none of
# the draws with the largest weights. So it is assumed to hold at least this share of that mass. The value
# gave 95% coverage for normal events at every correlation with the log weights.
_UNSEEN_EVENT = 0.3
# If an event occurs in too few draws by chance, its standard error is too small as well. Adding the
# probability of this many effective draws to the error makes the interval reach about as far as Wilson's
# score interval.
_EVENT_DRAWS = 2
# The mass beyond the draws is taken to lie farther from the median than the draws with the largest weights,
# by this fraction of their distance from it. The value is a judgement, which the coverage of tail quantiles
# in the calibration study checks.
_PUSH = 0.5


def interval_levels(ci_prob: float) -> tuple[float, float]:
    """The ends of an equal-tailed interval."""
    return round((1 - ci_prob) / 2, 10), round((1 + ci_prob) / 2, 10)


def quantile_name(level: float) -> str:
    """The name of the quantile at `level`, such as "q2.5"."""
    return f"q{100 * level:.10g}"


def interval_names(ci_prob: float) -> tuple[str, str]:
    """The statistics that hold the ends of an equal-tailed interval."""
    low, high = interval_levels(ci_prob)
    return quantile_name(low), quantile_name(high)


def extra_levels(ci_prob: float | None) -> tuple[float, ...]:
    """The quantiles that an interval needs beside `LEVELS`."""
    return () if ci_prob is None else tuple(each for each in interval_levels(ci_prob) if each not in LEVELS)


def statistic_names(ci_prob: float | None) -> tuple[str, ...]:
    """`STATISTICS`, then any extra quantiles, then their errors."""
    extra = list(map(quantile_name, extra_levels(ci_prob)))
    return *STATISTICS, *extra, *(f"mcse_{name}" for name in extra)


@dataclass(frozen=True)
class Summary:
    """Summaries of some quantities under some targets.

    `statistics` is `(target, statistic, quantity)`, in the order of `statistic_names`. `means` has the means'
    error terms, and `pareto_k` `(target, quantity)` is the tail shape of the terms of each weighted mean.
    """

    statistics: np.ndarray
    means: Estimate
    pareto_k: np.ndarray


def _own_k(
    weights: Weights, columns: AbstractColumns, points: np.ndarray, sd: np.ndarray, every: bool
) -> np.ndarray:
    """The Pareto k `(target, quantity)` of each weight times the quantity's distance from its median.

    `points` are the quantities' quantiles at `LEVELS`. Unless `every`, k is fitted only where the quantity's
    own tail could make the product's heavy. Where it is not fitted it is `-inf`.
    """
    shapes = np.full(sd.shape, -np.inf)
    together = columns.own_k + np.maximum(weights.pareto_k, 0)[:, None]
    unbounded = (sd > 0) & ~columns.few_valued & (columns.own_k > -np.inf)
    wanted = unbounded & (every | ((columns.own_k > HEAVY_K / 2) & (together > HEAVY_K)))
    # The centre and the scale come from quantiles, because one outlier can swell the mean and the sd until
    # they hide the tail.
    centre, scale = points[1], (points[2] - points[0]) / 4
    for column in np.flatnonzero(wanted.any(axis=0)):
        rows = np.flatnonzero(wanted[:, column])
        # A self-normalised estimate also divides by the sum of the weights, so their own tail matters even
        # where the quantity is at its centre. The hypotenuse keeps the size from vanishing there.
        distance = columns.column(int(column), rows) - centre[rows, column, None]
        size = np.hypot(scale[rows, column, None], distance)
        shapes[rows, column] = pareto_k(weights.ratios[rows] * size, weights.error_model.r_eff)
    return shapes


def _stretch(weights: Weights, found: Moments) -> np.ndarray:
    """How much the errors of the mean and the variance exceed those that independent draws would give.

    The result is the larger of the two factors, and at least the weights' `widening`. The quantiles' errors
    are multiplied by it, because batch sums of their own would cost more than the rest of the summary.
    """
    ratio = np.nan_to_num(found.errors / found.independent, nan=1.0, posinf=1.0).max(axis=0)
    least = weights.widening[:, None]
    return np.maximum(ratio, least)


def _event_error(weights: Weights, columns: AbstractColumns, may_vary: np.ndarray) -> np.ndarray:
    """The error that batch means miss in the mean of an event, or of another quantity with few values.

    One part is the probability of `_EVENT_DRAWS` effective draws. The other is the share of the unseen mass
    that may hold the event, which is all of that mass if few draws saw the event. A quantity that `may_vary`,
    yet is always 0 or always 1, is taken for an event that no draw saw.
    """
    constant = columns.low == columns.high
    step = np.where(columns.few_valued, columns.high - columns.low, 0)
    step = np.where(may_vary & constant & np.isin(columns.low, (0, 1)), 1.0, step)
    seen = np.where(constant, 0, columns.rarest * weights.error_model.r_eff)
    beyond = weights.unseen[:, None] * np.maximum(1 / (1 + seen), _UNSEEN_EVENT)
    return step * np.hypot(_EVENT_DRAWS / np.maximum(weights.ess, _EVENT_DRAWS)[:, None], beyond)


def _unseen_in_quantiles(
    weights: Weights, columns: AbstractColumns, levels: tuple[float, ...], points: np.ndarray
) -> np.ndarray:
    """How far the mass beyond the draws may move the quantiles `points`, `(level, target, quantity)`.

    The draws end too soon to show the density at a tail quantile. So we use the density of the normal that
    has the same median and the same quantile.
    """
    level = np.reshape(levels, (-1, 1, 1))
    score, median = ndtri(level), points[LEVELS.index(0.5)]
    heaviest = columns.at(weights.heaviest)
    below = (heaviest <= points[:, :, None]).mean(axis=2)
    # A tail quantile is itself set by the draws with the largest weights, so few of them lie past it, even
    # where all the unseen mass does. So they are also counted after being pushed away from the median.
    push = _PUSH * (heaviest.mean(axis=1) - median)
    pushed_below = (heaviest <= (points - push)[:, :, None]).mean(axis=2)
    imbalance = np.maximum(_FARTHER * np.abs(below - level), np.abs(pushed_below - level))
    outer = (points[LEVELS.index(0.95)] - points[LEVELS.index(0.05)]) / (2 * ndtri(0.95))
    scale = np.where(score == 0, outer, (points - median) / score)
    density = np.exp(-np.square(score) / 2) / np.sqrt(2 * np.pi)
    return weights.unseen[:, None] * imbalance * scale / density


def summarize(
    weights: Weights,
    columns: AbstractColumns,
    baseline: np.ndarray,
    may_vary: np.ndarray,
    *,
    asked: bool = False,
    ci_prob: float | None = None,
    keep_terms: bool = True,
) -> Summary:
    """Every statistic of every quantity under each target of `weights`.

    `baseline` is the paper's `c`, for the estimators that do not normalise. `may_vary` marks quantities that
    could vary even if they are constant in the draws. `asked` means that the user gave the quantities as
    functions, and each then gets its own k. Unless `keep_terms`, the means may lack their error terms.
    """
    levels = LEVELS + extra_levels(ci_prob)
    with np.errstate(all="ignore"):
        found = columns.moments(weights, keep_terms)
        points, point_errors = columns.quantiles(weights, levels, _stretch(weights, found))
        point_errors = np.hypot(point_errors, _unseen_in_quantiles(weights, columns, levels, points))

        means = weights.about(found.means, baseline - columns.centre)
        batch_error = found.errors[0] if means is found.means else weights.batch_error(means.error_terms)
        unseen_error, event_error = means.error_terms[-1], _event_error(weights, columns, may_vary)
        mean_error = np.sqrt(batch_error**2 + unseen_error**2 + event_error**2)

        sd = np.sqrt(found.variance)
        # Squares are more skewed than the values themselves, so the variance's error is multiplied by the
        # widening factor a second time.
        widened, unseen = found.errors[1] * weights.widening[:, None], _FARTHER * found.unseen[1]
        variance_error = np.hypot(widened, unseen)
        sd_error = np.where(sd > 0, variance_error / (2 * sd), 0)
        shapes = _own_k(weights, columns, points, sd, asked)

    mean = means.value + columns.centre
    usual, extra = slice(len(LEVELS)), slice(len(LEVELS), None)
    rows = [mean, sd, *points[usual], mean_error, sd_error, *point_errors[usual], shapes > HEAVY_K]
    rows += [*points[extra], *point_errors[extra]]
    statistics = np.stack(rows, axis=1)
    undefined = columns.undefined_under(weights)
    if undefined is not None:
        statistics[np.broadcast_to(undefined[:, None], statistics.shape)] = np.nan
        mean[undefined] = np.nan
    return Summary(statistics, Estimate(mean, means.error_terms), shapes)


def resample(weights: np.ndarray, size: int, rng: np.random.Generator) -> np.ndarray:
    """`size` draws by systematic resampling. They keep their order, so repeats show as autocorrelation."""
    mass = np.cumsum(weights)
    return np.searchsorted(mass, (np.arange(size) + rng.uniform(1e-6, 1 - 1e-6)) / size * mass[-1])
