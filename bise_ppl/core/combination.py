"""A mixture of targets whose estimates rest on the same draws: its mean, sd and quantiles, with their errors.

The mean and the sd follow exactly from those of the parts, and quantiles come from their resamples. An error
is a sum over parts of error terms by batch, so what the parts have in common does not average away.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import softmax

# Enough to know an error within 13%, and few enough that a batch outlasts a usable chain's autocorrelation.
BATCHES = 32
# Widening, and cutting 12 batches into 32, can make a reported error this many times what its terms give.
_MOST_SCALING = 2.0


def error_of(terms: np.ndarray) -> np.ndarray:
    """The standard error of a total whose terms by batch are on the last axis, widened as by Student's t."""
    count = terms.shape[-1]
    return np.sqrt(count) * np.std(terms, axis=-1, ddof=1) * (1 + 1.2 / count)


@dataclass(frozen=True)
class Shares:
    """The parts' weights, which sum to one, and the error terms `(part, batch)` of their unnormalised logs.

    `unshared` is the standard error of each log that the batches do not explain. It is added at its worst.
    """

    weights: np.ndarray
    error_terms: np.ndarray
    unshared: np.ndarray

    @classmethod
    def equal(cls, count: int) -> "Shares":
        """Equal weights, which have no error."""
        return cls(np.full(count, 1 / count), np.zeros((count, BATCHES)), np.zeros(count))

    @classmethod
    def by_evidence(cls, log_evidence: np.ndarray, mcse: np.ndarray, error_terms: np.ndarray) -> "Shares":
        """Weights in proportion to the evidence. An `mcse` may exceed what its terms give."""
        weights = softmax(log_evidence)
        mcse, error_terms = np.where(weights > 0, mcse, 0.0), np.nan_to_num(error_terms)
        own = error_of(error_terms)
        scale = np.minimum(np.divide(mcse, own, out=np.ones_like(own), where=own > 0), _MOST_SCALING)
        unshared = np.sqrt(np.maximum(mcse**2 - (scale * own) ** 2, 0))
        return cls(weights, scale[:, None] * error_terms, unshared)

    def take(self, parts: np.ndarray) -> "Shares":
        """Those of some parts, where the rest have no weight to speak of."""
        return Shares(self.weights[parts], self.error_terms[parts], self.unshared[parts])

    def error(self, slopes: np.ndarray, terms: np.ndarray | float = 0.0) -> float:
        """The error of a total with these `slopes` in the parts' log weights, and `terms` of its own."""
        shared = error_of(terms + slopes @ self.error_terms)
        return float(np.hypot(shared, np.abs(slopes) @ self.unshared))

    @property
    def mcse(self) -> np.ndarray:
        """The standard error of each weight."""
        weights, terms = self.weights, self.error_terms
        unshared = (1 - 2 * weights) * self.unshared + weights @ self.unshared
        return weights * np.hypot(error_of(terms - weights @ terms), unshared)

    def error_of_average(self, values: np.ndarray, terms: np.ndarray | float = 0.0) -> float:
        """The error of the parts' average of `values`, which at fixed weights has these `terms`."""
        return self.error(self.weights * (values - self.weights @ values), terms)


@dataclass(frozen=True)
class Combination:
    """Parts with their `shares`, and the `batch` of each draw in their resamples, `(part, draw)`."""

    shares: Shares
    batch: np.ndarray

    @cached_property
    def _cells(self) -> np.ndarray:
        return (self.batch + BATCHES * np.arange(len(self.batch))[:, None]).ravel()

    def _terms(self, values: np.ndarray) -> np.ndarray:
        """The error terms `(part, batch)` of each part's mean of `values` `(part, draw)`."""
        parts, draws = values.shape
        centred = values - values.mean(axis=1, keepdims=True)
        return np.bincount(self._cells, centred.ravel(), parts * BATCHES).reshape(parts, BATCHES) / draws

    def _factor(self, own: np.ndarray, reported: np.ndarray) -> float:
        """By how much the parts' `reported` errors exceed their resamples' `own`, which miss unseen mass."""
        weights = self.shares.weights
        return max(weights @ reported / (weights @ own), 1.0) if own.any() else 1.0

    def _matched(self, terms: np.ndarray, mcse: np.ndarray) -> np.ndarray:
        """`terms`, scaled to parts whose errors are known to be `mcse`."""
        # The first is the error if all the parts err together, and no mixture's can be larger.
        bound, together = self.shares.weights @ mcse, error_of(self.shares.weights @ terms)
        return terms * min(self._factor(error_of(terms), mcse), bound / together) if together else terms

    def _quantiles(
        self, parts: Mapping[str, np.ndarray], draws: np.ndarray, levels: Mapping[str, float]
    ) -> dict[str, float]:
        weights, count = self.shares.weights, draws.shape[1]
        by_part = np.sort(draws, axis=1)
        order = np.argsort(by_part, axis=None, kind="stable")
        ordered, mass = by_part.ravel()[order], np.cumsum(weights[order // count]) / count

        def of_mixture(level: Any) -> Any:
            return ordered[np.searchsorted(mass[:-1], level)]

        def of_parts(level: Any) -> Any:
            return by_part[np.arange(len(by_part)), (level * count).astype(int)]

        statistics = {}
        for name, level in levels.items():
            own_spread = error_of(self._terms(draws <= parts[name][:, None]))
            factor = self._factor(_inverted(of_parts, level, own_spread, count), parts[f"mcse_{name}"])
            below = draws <= of_mixture(level)
            spread = self.shares.error_of_average(below.mean(axis=1), factor * weights @ self._terms(below))
            statistics[name] = of_mixture(level)
            statistics[f"mcse_{name}"] = _inverted(of_mixture, level, spread, count)
        return statistics

    def summarize(
        self, parts: Mapping[str, np.ndarray], draws: np.ndarray, levels: Mapping[str, float]
    ) -> dict[str, float]:
        """One quantity's statistics, from those of the `parts` and their resampled `draws` `(part, draw)`."""
        shares, weights = self.shares, self.shares.weights
        mean = weights @ parts["mean"]
        offset, centred = parts["mean"] - mean, draws - parts["mean"][:, None]
        squares = parts["sd"] ** 2 + offset**2
        sd = np.sqrt(weights @ squares)
        mean_terms = self._matched(self._terms(centred), parts["mcse_mean"])
        variance_terms = self._matched(self._terms(centred**2), 2 * parts["sd"] * parts["mcse_sd"])
        mean_error = shares.error_of_average(offset, weights @ mean_terms)
        if not np.ptp(draws, axis=1).any():
            # Resamples in which nothing varies show no error, as for an event that none of them saw.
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


def _inverted(quantile: Callable[[Any], Any], level: float, spread: Any, count: int) -> Any:
    """The error of a `quantile`, from the `spread` of the distribution function there, of `count` draws."""
    spread = np.maximum(spread, 1 / count)
    low, high = np.maximum(level - 2 * spread, level / 4), np.minimum(level + 2 * spread, (3 + level) / 4)
    return spread * (quantile(high) - quantile(low)) / (high - low)


def interleave(weights: np.ndarray, size: int) -> np.ndarray:
    """A part for each of `size` draws, in proportion to `weights` over every stretch of them."""
    golden = (np.sqrt(5) - 1) / 2
    rank = np.argsort(np.argsort(np.arange(size) * golden % 1))
    return np.searchsorted(np.cumsum(weights), (rank + 0.5) / size * weights.sum())
