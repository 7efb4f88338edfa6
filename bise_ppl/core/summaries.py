"""Means, standard deviations and quantiles under many targets at once, each with its error."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bise_ppl.core.mixture import Means, Weights
from bise_ppl.core.psis import pareto_k
from bise_ppl.core.quantiles import quantiles

LEVELS = (0.05, 0.5, 0.95)
STATISTICS = (
    *("mean", "sd", "q5", "q50", "q95"),
    *("mcse_mean", "mcse_sd", "mcse_q5", "mcse_q50", "mcse_q95"),
    "heavy_tailed",
)
SHIFTS = ("shift", "mcse_shift", "standardized_shift", "mcse_standardized_shift")
# Beyond this shape a mean's terms have no variance, so its standard error means nothing.
HEAVY_K = 0.5


class Columns:
    """Quantities `(draw, quantity)`, with the work that does not depend on the weights done once."""

    def __init__(self, values: np.ndarray) -> None:
        finite = np.isfinite(values)
        self.undefined = None if finite.all() else ~finite
        self.values = values if self.undefined is None else np.where(finite, values, 0)
        self.order = np.argsort(np.ascontiguousarray(self.values.T), axis=1).astype(np.int32)
        ends = self.values[self.order[:, [0, len(values) // 2, -1]].T, np.arange(values.shape[1])]
        self.low, self.centre, self.high = ends.astype(float)
        self.two_valued = ((self.values == self.low) | (self.values == self.high)).all(axis=0)

    @cached_property
    def own_k(self) -> np.ndarray:
        """Each quantity's tail shape without weights."""
        return pareto_k(np.abs(self.values - self.centre).T)


@dataclass
class Summary:
    """`STATISTICS` as `(target, statistic, quantity)`, the means' influence, and each quantity's own k."""

    table: np.ndarray
    means: Means
    pareto_k: np.ndarray


def _own_k(weights: Weights, columns: Columns, found: np.ndarray, sd: np.ndarray, every: bool) -> np.ndarray:
    """The tail shape of `w |d|` `(target, quantity)`, given the quantiles `found` of `d`.

    Unless `every`, it is fitted only where the quantity's own tail could make it heavy.
    """
    shapes = np.full(sd.shape, -np.inf)
    together = columns.own_k + np.maximum(weights.pareto_k, 0)[:, None]
    wanted = (every | ((columns.own_k > HEAVY_K / 2) & (together > HEAVY_K))) & (sd > 0) & ~columns.two_valued
    # One outlier can swell the mean and the sd until they hide the tail, so quantiles stand in for them.
    centre, scale = found[1], (found[2] - found[0]) / 4
    for column in np.flatnonzero(wanted.any(axis=0)):
        rows = np.flatnonzero(wanted[:, column])
        # The hypotenuse keeps the weights' own tail in, as a self-normalised estimate does.
        size = np.hypot(scale[rows, column, None], columns.values[:, column] - centre[rows, column, None])
        shapes[rows, column] = pareto_k(weights.reach.weights[rows] * size, weights.mixture.r_eff.mean())
    return shapes


def summarize(weights: Weights, columns: Columns, baseline: np.ndarray, *, every_k: bool = False) -> Summary:
    """Every statistic of every quantity under every row of `weights`."""
    size = len(columns.centre)
    with np.errstate(all="ignore"):
        centred = columns.values - columns.centre
        moments = weights.means(np.concatenate([centred, np.square(centred)], axis=1))
        first = Means(moments.value[:, :size], moments.influence[..., :size])
        variance = np.maximum(moments.value[:, size:] - np.square(first.value), 0)
        sd = np.sqrt(variance)
        variance_error = weights.error(moments.influence[..., size:] - 2 * first.value * first.influence)
        mean_error = weights.error(first.influence)

        # A quantile's error borrows its allowance for autocorrelation from the mean and the variance.
        squared = np.square(weights.values)
        powers = [squared.sum(axis=1, keepdims=True), *(squared @ power for power in _powers(centred))]
        m, v = first.value, variance
        about = [_central(powers, m, degree) for degree in (2, 4)]
        stretch = np.fmax(
            mean_error / np.sqrt(about[0]),
            variance_error / np.sqrt(about[1] - 2 * v * about[0] + v * v * powers[0]),
        )
        stretch = np.fmax(np.nan_to_num(stretch, nan=1.0, posinf=1.0), weights.widening[:, None])
        found, errors = quantiles(
            np.ascontiguousarray(weights.values.T), columns.values, columns.order, LEVELS, stretch
        )

        shapes = _own_k(weights, columns, found, sd, every_k)
        means = weights.about(first, baseline - columns.centre)
        if means is not first:
            mean_error = weights.error(means.influence)
        means = Means(means.value + columns.centre, means.influence)
        # An event that few draws saw has an error of about one effective draw, however still it looks.
        grain = (
            np.where(columns.two_valued, columns.high - columns.low, 0) / np.maximum(weights.ess, 1)[:, None]
        )
        mean_error = np.hypot(mean_error, grain)
        # Squares are more skewed than values, so their error is widened once more.
        sd_error = np.where(sd > 0, variance_error / (2 * sd), 0) * weights.widening[:, None]

    table = np.stack([means.value, sd, *found, mean_error, sd_error, *errors, shapes > HEAVY_K], axis=1)
    if columns.undefined is not None:
        undefined = weights.values @ columns.undefined > 0
        table[np.broadcast_to(undefined[:, None], table.shape)] = means.value[undefined] = np.nan
    return Summary(table, means, shapes)


def _powers(values: np.ndarray) -> list[np.ndarray]:
    square = np.square(values)
    return [values, square, square * values, np.square(square)]


def _central(sums: list[np.ndarray], mean: np.ndarray, degree: int) -> np.ndarray:
    """`Σ v (x - mean)^degree` from the `Σ v x^j`, by the binomial theorem."""
    factors = (1, 2, 1) if degree == 2 else (1, 4, 6, 4, 1)
    total = np.zeros_like(mean)
    for factor, term in zip(factors, sums, strict=False):
        total = total * -mean + factor * term
    return total


def shifts(weights: Weights, means: Means, base: Means, base_sd: np.ndarray) -> np.ndarray:
    """`SHIFTS` from a base target, `(target, statistic, quantity)`. Shared draws cancel in the error."""
    shift, error = means.value - base.value, weights.error(means.influence - base.influence)
    with np.errstate(all="ignore"):
        return np.stack([shift, error, shift / base_sd, error / base_sd], axis=1)


def resample(weights: np.ndarray, size: int, rng: np.random.Generator) -> np.ndarray:
    """`size` draws by systematic resampling. They keep their order, so repeats show as autocorrelation."""
    mass = np.cumsum(weights)
    return np.searchsorted(mass, (np.arange(size) + rng.uniform(1e-6, 1 - 1e-6)) / size * mass[-1])
