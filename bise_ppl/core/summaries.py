"""Estimate, standard deviations and quantiles under many targets at once, each with its error."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bise_ppl.core.psis import pareto_k
from bise_ppl.core.quantiles import Ranked, quantiles
from bise_ppl.core.weights import Estimate, Weights

LEVELS = (0.05, 0.5, 0.95)
STATISTICS = (
    *("mean", "sd", "q5", "q50", "q95"),
    *("mcse_mean", "mcse_sd", "mcse_q5", "mcse_q50", "mcse_q95"),
    "heavy_tailed",
)
# Beyond this shape a mean's terms have no variance, so its standard error means nothing.
HEAVY_K = 0.5


class Columns:
    """Quantities `(draw, quantity)`, with the work that does not depend on the weights done once."""

    def __init__(self, values: np.ndarray) -> None:
        finite = np.isfinite(values)
        self.undefined = None if finite.all() else ~finite
        self.values = values if self.undefined is None else np.where(finite, values, 0)
        self.ranked = Ranked(self.values)
        ends = self.values[self.ranked.order[:, [0, len(values) // 2, -1]].T, np.arange(values.shape[1])]
        self.low, self.centre, self.high = ends.astype(float)
        self.two_valued = ((self.values == self.low) | (self.values == self.high)).all(axis=0)

    def powers(self) -> np.ndarray:
        """The first four powers of the centred values, side by side."""
        powers = np.empty((len(self.values), 4, len(self.centre)))
        np.subtract(self.values, self.centre, out=powers[:, 0])
        for degree in range(1, 4):
            np.multiply(powers[:, degree - 1], powers[:, 0], out=powers[:, degree])
        return powers.reshape(len(powers), -1)

    @cached_property
    def own_k(self) -> np.ndarray:
        """Each quantity's tail shape without weights."""
        return pareto_k(np.abs(self.values - self.centre).T)


@dataclass
class Summary:
    """`STATISTICS` as `(target, statistic, quantity)`, the means, and each quantity's own k."""

    statistics: np.ndarray
    means: Estimate
    pareto_k: np.ndarray


def _own_k(weights: Weights, columns: Columns, points: np.ndarray, sd: np.ndarray, every: bool) -> np.ndarray:
    """The tail shape of `w |d|` `(target, quantity)`, given the quantiles `points` of `d`.

    Unless `every`, it is fitted only where the quantity's own tail could make it heavy.
    """
    shapes = np.full(sd.shape, -np.inf)
    together = columns.own_k + np.maximum(weights.pareto_k, 0)[:, None]
    wanted = (every | ((columns.own_k > HEAVY_K / 2) & (together > HEAVY_K))) & (sd > 0) & ~columns.two_valued
    # One outlier can swell the mean and the sd until they hide the tail, so quantiles stand in for them.
    centre, scale = points[1], (points[2] - points[0]) / 4
    for column in np.flatnonzero(wanted.any(axis=0)):
        rows = np.flatnonzero(wanted[:, column])
        # The hypotenuse keeps the weights' own tail in, as a self-normalised estimate does.
        size = np.hypot(scale[rows, column, None], columns.values[:, column] - centre[rows, column, None])
        shapes[rows, column] = pareto_k(weights.ratios[rows] * size, weights.error_model.r_eff)
    return shapes


def _stretch(
    weights: Weights, powers: np.ndarray, mean: np.ndarray, variance: np.ndarray, errors: np.ndarray
) -> np.ndarray:
    """How much the `errors` of the mean and the variance exceed those that independent draws would give.

    Quantiles borrow the larger factor, as batch sums of their own would cost more than all the rest.
    """
    s0 = weights.squares.sum(axis=1, keepdims=True)
    s1, s2, s3, s4 = np.split(weights.squares @ powers, 4, axis=1)
    second = s2 - mean * (2 * s1 - mean * s0)
    fourth = s4 - mean * (4 * s3 - mean * (6 * s2 - mean * (4 * s1 - mean * s0)))
    independent = np.sqrt([second, fourth - variance * (2 * second - variance * s0)])
    ratio = np.nan_to_num(errors / independent, nan=1.0, posinf=1.0).max(axis=0)
    return np.maximum(ratio, weights.widening[:, None])


def _grain(columns: Columns, asked: bool) -> np.ndarray:
    """The step of each quantity that is an event. One `asked` for may have happened never or always."""
    step = np.where(columns.two_valued, columns.high - columns.low, 0)
    return np.where(asked & (columns.low == columns.high) & np.isin(columns.low, (0, 1)), 1.0, step)


def summarize(weights: Weights, columns: Columns, baseline: np.ndarray, *, asked: bool = False) -> Summary:
    """Every statistic of every quantity under every row of `weights`.

    Quantities that the user `asked` for by a function each get their own k.
    """
    size = len(columns.centre)
    with np.errstate(all="ignore"):
        powers = columns.powers()
        moments = weights.means(powers[:, : 2 * size])
        first = Estimate(moments.value[:, :size], moments.error_terms[..., :size])
        variance = np.maximum(moments.value[:, size:] - np.square(first.value), 0)
        error_terms = moments.error_terms
        error_terms[..., size:] -= 2 * first.value * first.error_terms
        errors = np.stack(np.split(weights.error(error_terms), 2, axis=1))
        stretch = _stretch(weights, powers, first.value, variance, errors)
        points, quantile_errors = quantiles(columns.ranked, *weights.by_draw, LEVELS, stretch)
        sd = np.sqrt(variance)
        shapes = _own_k(weights, columns, points, sd, asked)
        means = weights.about(first, baseline - columns.centre)
        mean_error = errors[0] if means is first else weights.error(means.error_terms)
        # An event that few draws saw has an error of about one effective draw, however still it looks.
        mean_error = np.hypot(mean_error, _grain(columns, asked) / np.maximum(weights.ess, 1)[:, None])
        # Squares are more skewed than values, so their error is widened once more.
        sd_error = np.where(sd > 0, errors[1] / (2 * sd), 0) * weights.widening[:, None]

    mean = means.value + columns.centre
    statistics = np.stack(
        [mean, sd, *points, mean_error, sd_error, *quantile_errors, shapes > HEAVY_K], axis=1
    )
    if columns.undefined is not None:
        undefined = weights.values @ columns.undefined > 0
        statistics[np.broadcast_to(undefined[:, None], statistics.shape)] = mean[undefined] = np.nan
    return Summary(statistics, Estimate(mean, means.error_terms), shapes)


def resample(weights: np.ndarray, size: int, rng: np.random.Generator) -> np.ndarray:
    """`size` draws by systematic resampling. They keep their order, so repeats show as autocorrelation."""
    mass = np.cumsum(weights)
    return np.searchsorted(mass, (np.arange(size) + rng.uniform(1e-6, 1 - 1e-6)) / size * mass[-1])
