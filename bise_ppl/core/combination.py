"""A mixture of targets whose estimates rest on the same draws: its mean, sd and quantiles, with their errors.

In this file a *part* is one target in the mixture. The mean and the sd follow exactly from those of the
parts, and quantiles come from the parts' resampled draws. The parts' error terms are added up batch by batch,
so an error that they have in common does not average away.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

# This many batches give a standard error to within 13%, and are few enough that each batch is longer than the
# autocorrelation time of a usable chain.
BATCHES = 32
# A part's reported standard error can be this many times the one that its error terms give, because reported
# errors are widened, and because 12 batches may have been cut into 32. Error terms are scaled up by at most
# this factor.
_MOST_SCALING = 2.0
# The parts are read this many draws at a time, which keeps each working array to 8 MB however many parts
# there are.
_CHUNK_DRAWS = 2**20
# Quantiles are read from at most this many draws of the mixture, which adds under 0.2% of an sd to their
# error. The number is a prime, so that systematic resampling does not pick the same positions in every part
# when the parts have equal weights.
_MOST_POOLED = 2_097_143
# Rounding gives a float64 mean of equal values this relative error, so a smaller spread counts as none.
_ROUNDING = 1e-14


def error_of(terms: np.ndarray) -> np.ndarray:
    """The standard error of a total whose terms by batch are on the last axis, widened as by Student's t."""
    count = terms.shape[-1]
    # The last factor widens the error because the 97.5% point of Student's t is about 1 + 1.2 / (degrees of
    # freedom) times the normal's.
    return np.sqrt(count) * np.std(terms, axis=-1, ddof=1) * (1 + 1.2 / count)


@dataclass(frozen=True)
class Shares:
    """The parts' weights in the mixture, which sum to one, and their errors.

    `error_terms` `(part, batch)` are those of the log weights before normalising. `unshared` is the rest of
    each log weight's standard error. Those rests are combined as if perfectly correlated, the worst case.
    """

    weights: np.ndarray
    error_terms: np.ndarray
    unshared: np.ndarray

    @classmethod
    def equal(cls, counted: np.ndarray) -> "Shares":
        """Equal weights on the `counted` parts. They have no error."""
        return cls(counted / counted.sum(), np.zeros((len(counted), BATCHES)), np.zeros(len(counted)))

    @classmethod
    def by_evidence(cls, log_evidence: np.ndarray, mcse: np.ndarray, error_terms: np.ndarray) -> "Shares":
        """Weights in proportion to the evidence.

        Where `mcse` exceeds the error that `error_terms` give, the terms are scaled up, by at most
        `_MOST_SCALING`. Any error that is still left over becomes `unshared`.
        """
        weights = softmax(log_evidence)
        mcse, error_terms = np.where(weights > 0, mcse, 0.0), np.nan_to_num(error_terms)
        own = error_of(error_terms)
        ratio = np.divide(mcse, own, out=np.ones_like(own), where=own > 0)
        scale = np.minimum(ratio, _MOST_SCALING)
        unshared = np.sqrt(np.maximum(mcse**2 - (scale * own) ** 2, 0))
        return cls(weights, scale[:, None] * error_terms, unshared)

    def take(self, parts: np.ndarray) -> "Shares":
        """The shares of some `parts`. They are not renormalised, so the other parts must be negligible."""
        return Shares(self.weights[parts], self.error_terms[parts], self.unshared[parts])

    def error(self, slopes: np.ndarray, terms: np.ndarray | float = 0.0) -> float:
        """The standard error of an estimate that depends on the weights.

        `slopes` are its derivatives in the parts' log weights, and `terms` its error terms at fixed weights.
        """
        shared = error_of(terms + slopes @ self.error_terms)
        return float(np.hypot(shared, np.abs(slopes) @ self.unshared))

    @property
    def mcse(self) -> np.ndarray:
        """The standard error of each weight."""
        weights, terms = self.weights, self.error_terms
        unshared = (1 - 2 * weights) * self.unshared + weights @ self.unshared
        return weights * np.hypot(error_of(terms - weights @ terms), unshared)

    def error_of_average(self, values: np.ndarray, terms: np.ndarray | float = 0.0) -> float:
        """The standard error of the weighted average of `values`, which has one value for each part.

        `terms` are the error terms that the average would have if the weights were exact.
        """
        return self.error(self.weights * (values - self.weights @ values), terms)


class _Means(NamedTuple):
    """Each part's mean of some function over its resample, and the error terms `(part, batch)` of that."""

    values: np.ndarray
    terms: np.ndarray


def _means(values: np.ndarray, batch: np.ndarray) -> _Means:
    """The mean of each row of `values` `(part, draw)`, with its error terms. `batch` is each draw's batch."""
    parts, count = values.shape
    means = values.mean(axis=1)
    cells = batch + BATCHES * np.arange(parts)[:, None]
    sums = np.bincount(cells.ravel(), (values - means[:, None]).ravel(), parts * BATCHES)
    return _Means(means, sums.reshape(parts, BATCHES) / count)


def _quantile_error(ordered: np.ndarray, level: float, spread: np.ndarray, count: int) -> np.ndarray:
    """The standard error of the quantile at `level` of each sorted sample in `ordered`.

    `spread` is the standard error of the distribution function there, and counts as at least `1 / count`. It
    is multiplied by the slope of the quantile function, which is taken over two spreads on each side.
    """
    spread = np.maximum(spread, 1 / count)
    low = np.maximum(level - 2 * spread, level / 4)
    high = np.minimum(level + 2 * spread, (3 + level) / 4)
    rows, size = np.arange(len(ordered)), ordered.shape[1]
    rise = ordered[rows, (high * size).astype(int)] - ordered[rows, (low * size).astype(int)]
    return spread * rise / (high - low)


@dataclass(frozen=True)
class Combination:
    """A mixture of some targets, with the weights in `shares`.

    Arrays of resampled draws are `(target, draw)`, and `rows` are the targets that are in the mixture.
    `batch` has that shape too, and gives each draw's batch.
    """

    shares: Shares
    rows: np.ndarray
    batch: np.ndarray

    def _chunks(self, draws: np.ndarray) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
        """A few of the parts at a time, with their `draws` and those draws' batches."""
        step = max(1, _CHUNK_DRAWS // draws.shape[1])
        for start in range(0, len(self.rows), step):
            some = slice(start, start + step)
            rows = self.rows[some]
            yield some, draws[rows].astype(float), self.batch[rows].astype(int)

    def _means_of(self, draws: np.ndarray, function: Callable[[np.ndarray], np.ndarray]) -> _Means:
        chunks = [_means(function(values), batch) for _, values, batch in self._chunks(draws)]
        return _Means(*map(np.concatenate, zip(*chunks, strict=True)))

    @cached_property
    def _pooled(self) -> tuple[np.ndarray, np.ndarray]:
        """Indices `(target, draw)` of an equally weighted sample of the mixture, by systematic resampling."""
        weights, count = self.shares.weights, self.batch.shape[1]
        size = min(_MOST_POOLED, 4 * len(weights) * count + 1)
        edges = np.concatenate([[0.0], np.cumsum(weights)])
        points = (np.arange(size) + 0.5) / size * edges[-1]
        part = np.searchsorted(edges, points, "right") - 1
        draw = ((points - edges[part]) / weights[part] * count).astype(int)
        return self.rows[part], np.minimum(draw, count - 1)

    def _factor(self, own: np.ndarray, reported: np.ndarray) -> float:
        """The factor by which the parts' `reported` errors exceed the errors of their resamples, `own`.

        The resamples' errors are smaller because they do not allow for mass beyond the draws.
        """
        weights = self.shares.weights
        return max(weights @ reported / (weights @ own), 1.0) if own.any() else 1.0

    def _matched(self, terms: np.ndarray, mcse: np.ndarray) -> np.ndarray:
        """The error `terms`, scaled up to agree with the parts' reported standard errors, `mcse`."""
        together = error_of(self.shares.weights @ terms)
        if not together:
            return terms
        # The scaling is capped, because a mixture's error is largest when all its parts err in the same
        # direction, and is then the weighted sum of their errors.
        largest = self.shares.weights @ mcse
        return terms * min(self._factor(error_of(terms), mcse), largest / together)

    def _quantiles(
        self, parts: Mapping[str, np.ndarray], draws: np.ndarray, levels: Mapping[str, float]
    ) -> dict[str, float]:
        weights, count = self.shares.weights, draws.shape[1]
        own_errors = {name: np.empty(len(weights)) for name in levels}
        for some, values, batch in self._chunks(draws):
            ordered = np.sort(values, axis=1)
            for name, level in levels.items():
                spread = error_of(_means(values <= parts[name][some, None], batch).terms)
                own_errors[name][some] = _quantile_error(ordered, level, spread, count)

        pooled, statistics = np.sort(draws[self._pooled]).astype(float), {}
        for name, level in levels.items():
            statistics[name] = pooled[int(level * len(pooled))]
            below = self._means_of(draws, partial(np.greater_equal, statistics[name]))
            factor = self._factor(own_errors[name], parts[f"mcse_{name}"])
            spread = np.array([self.shares.error_of_average(below.values, factor * weights @ below.terms)])
            statistics[f"mcse_{name}"] = _quantile_error(pooled[None], level, spread, count)[0]
        return statistics

    def summarize(
        self, parts: Mapping[str, np.ndarray], draws: np.ndarray, levels: Mapping[str, float]
    ) -> dict[str, float]:
        """The mixture's statistics for one quantity.

        `parts` holds each component's own statistics, and `draws` has one target's resample in each row.
        """
        shares, weights = self.shares, self.shares.weights
        mean = weights @ parts["mean"]
        offset = parts["mean"] - mean
        squares = parts["sd"] ** 2 + offset**2
        sd = np.sqrt(weights @ squares)

        plain = self._means_of(draws, lambda values: values)
        squared = self._means_of(draws, lambda values: (values - values.mean(axis=1, keepdims=True)) ** 2)
        mean_terms = self._matched(plain.terms, parts["mcse_mean"])
        variance_terms = self._matched(squared.terms, 2 * parts["sd"] * parts["mcse_sd"])
        mean_error = shares.error_of_average(offset, weights @ mean_terms)
        if np.all(squared.values <= (_ROUNDING * plain.values) ** 2):
            # Constant resamples, as for an event that none of them contains, show no error. So the parts' own
            # reported errors are added.
            mean_error += weights @ parts["mcse_mean"]
        variance_error = shares.error_of_average(
            squares, weights @ (variance_terms + 2 * offset[:, None] * mean_terms)
        )
        return self._quantiles(parts, draws, levels) | {
            "mean": mean,
            "sd": sd,
            "mcse_mean": mean_error,
            "mcse_sd": variance_error / (2 * sd) if sd > 0 else 0.0,
            "heavy_tailed": parts["heavy_tailed"].max(),
        }


def interleave(weights: np.ndarray, size: int) -> np.ndarray:
    """Assign each of `size` draws to a part, so that any stretch of draws follows the parts' `weights`."""
    golden = (np.sqrt(5) - 1) / 2
    rank = np.argsort(np.argsort(np.arange(size) * golden % 1))
    return np.searchsorted(np.cumsum(weights), (rank + 0.5) / size * weights.sum())
