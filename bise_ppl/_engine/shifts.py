"""The reader of `influence` and `tipping_rows`: how far each fold moves the means of some quantities."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bise_ppl._engine.reader import Reader, Reading
from bise_ppl._sample import WeightedSample
from bise_ppl.core.weights import Estimate, Weights

# The error terms of so many quantities, for a block of folds, take under 20 MB.
_MOST_COLUMNS = 256


@dataclass(frozen=True)
class Shifts:
    """Each fold's means less the full-data ones, `(fold, quantity)`, and their errors."""

    value: np.ndarray
    mcse: np.ndarray

    def put(self, rows: np.ndarray, other: "Shifts", other_rows: np.ndarray) -> None:
        """Replace some rows by those of `other`."""
        self.value[rows], self.mcse[rows] = other.value[other_rows], other.mcse[other_rows]


def _weighted(values: np.ndarray, weights: Weights) -> np.ndarray:
    """`values` `(draw, quantity)` in float64. A draw that has no weight may hold anything, so it gets 0."""
    return np.where(weights.values.any(axis=0)[:, None], values, np.zeros((1, 1)))


@dataclass(frozen=True)
class ShiftReader(Reader[Shifts]):
    """`values_at` gives the quantities `(draw, quantity)` at the draws of `full`, or of a fold's sample."""

    full: WeightedSample
    values_at: Callable[[WeightedSample], np.ndarray]

    @cached_property
    def _full_values(self) -> np.ndarray:
        return _weighted(self.values_at(self.full), self.full.weights)

    @cached_property
    def _full_means(self) -> Estimate:
        with np.errstate(invalid="ignore"):
            return self.full.weights.means(self._full_values)

    def blank(self, count: int) -> Shifts:
        """The table for `count` folds that have no sample."""
        return Shifts(*np.full((2, count, self._full_values.shape[1]), np.nan))

    def read(self, sample: WeightedSample) -> Reading[Shifts]:
        """The shifts of a sample's folds. Where they share the full-data draws, most of the error cancels."""
        weights, shifts = sample.weights, self.blank(len(sample.index))
        same_draws = sample.mixture is not None and sample.mixture is self.full.mixture
        has_all = same_draws and self.full.weights.values.all()
        values = self._full_values if has_all else _weighted(self.values_at(sample), weights)
        for start in range(0, values.shape[1], _MOST_COLUMNS):
            columns = slice(start, start + _MOST_COLUMNS)
            full_terms = self._full_means.error_terms[..., columns]
            with np.errstate(invalid="ignore"):
                means = weights.means(values[:, columns])
                shifts.value[:, columns] = means.value - self._full_means.value[:, columns]
                shifts.mcse[:, columns] = self._error(weights, means.error_terms, full_terms, same_draws)
        return Reading(shifts)

    def _error(
        self, weights: Weights, terms: np.ndarray, full_terms: np.ndarray, same_draws: bool
    ) -> np.ndarray:
        full = self.full.weights
        if weights.error_model.batches is not full.error_model.batches:
            return np.hypot(weights.error(terms), full.error(full_terms))
        difference = terms - full_terms
        if same_draws:
            # The mass beyond the draws moves both means alike, but for the part by which the fold's tail is
            # the heavier.
            own = np.take_along_axis(weights.values, weights.heaviest, axis=1).sum(axis=1)
            added = 1 - full.values[0, weights.heaviest].sum(axis=1) / own
            difference[-1] = terms[-1] * np.clip(added, 0, 1)[:, None]
        else:
            difference[-1] = np.hypot(terms[-1], full_terms[-1])
        return weights.error(difference)
