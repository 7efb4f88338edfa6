"""How far each fold moves the means of some quantities, for `influence` and `tipping_rows`.

A fold is *mild* if its posterior density is at most `MILD_RATIO` times the full-data density at every draw.
With many rows, nearly every fold is. A mild fold shares the full-data verdict, and its shift is exactly the
covariance of the quantity with the ratio of the two densities. That is as cheap as a derivative, so only the
other folds climb the ladder.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bise_ppl import _thresholds as thresholds
from bise_ppl._engine.base import SHIFTS
from bise_ppl._engine.findings import Findings
from bise_ppl._engine.reader import Reader, Reading
from bise_ppl._engine.request import Request
from bise_ppl._progress import progress
from bise_ppl._sample import WeightedSample
from bise_ppl._targets.folds import Folds, FullData
from bise_ppl.core import response
from bise_ppl.core.weights import Estimate, Weights

# Quantities are handled this many at a time, so that their error terms for a block of folds take under 20 MB.
_MOST_COLUMNS = 256


@dataclass(frozen=True)
class Shifts:
    """`SHIFTS` as `(fold, statistic, quantity)`. A shift is the fold's mean less the full-data one."""

    statistics: np.ndarray

    def put(self, rows: np.ndarray, other: "Shifts", other_rows: np.ndarray) -> None:
        """Replace some rows by those of `other`."""
        self.statistics[rows] = other.statistics[other_rows]


def _weighted(values: np.ndarray, weights: Weights) -> np.ndarray:
    """`values` `(draw, quantity)` in float64. A draw that has no weight may hold anything, so it gets 0."""
    return np.where(weights.values.any(axis=0)[:, None], values, np.zeros((1, 1)))


@dataclass(frozen=True)
class ShiftReader(Reader[Shifts]):
    """Reads how far each fold's means lie from those of the full-data sample `full`.

    `values_at(sample)` gives the quantities `(draw, quantity)` at the draws of any sample.
    """

    full: WeightedSample
    values_at: Callable[[WeightedSample], np.ndarray]

    @cached_property
    def full_values(self) -> np.ndarray:
        """The quantities at the full-data draws."""
        return _weighted(self.values_at(self.full), self.full.weights)

    @cached_property
    def _full_means(self) -> Estimate:
        with np.errstate(invalid="ignore"):
            return self.full.weights.means(self.full_values)

    @cached_property
    def _full_sds(self) -> tuple[np.ndarray, np.ndarray]:
        """The full-data sds, which are NaN for a constant, and the error terms of their logs."""
        weights = self.full.weights
        with np.errstate(all="ignore"):
            # Subtracting one draw's value first leaves a constant at exactly zero.
            values = self.full_values - self.full_values[weights.values.argmax()]
            variance = weights.means(np.square(values - weights.values @ values))
            sd = np.sqrt(np.where(variance.value > 0, variance.value, np.nan))
            return sd, variance.error_terms / (2 * variance.value)

    def blank(self, count: int) -> Shifts:
        """The table for `count` folds that have no sample."""
        return Shifts(np.full((count, len(SHIFTS), self.full_values.shape[1]), np.nan))

    def read(self, sample: WeightedSample) -> Reading[Shifts]:
        """The shifts of a sample's folds. Where they share the full-data draws, most of the error cancels."""
        weights = sample.weights
        same_draws = sample.mixture is not None and sample.mixture is self.full.mixture
        has_all = same_draws and self.full.weights.values.all()
        values = self.full_values if has_all else _weighted(self.values_at(sample), weights)
        shift, error, standardized_error = np.empty((3, len(sample.index), values.shape[1]))
        sd, log_sd_terms = self._full_sds
        with np.errstate(invalid="ignore"):
            for start in range(0, values.shape[1], _MOST_COLUMNS):
                columns = slice(start, start + _MOST_COLUMNS)
                means, full_terms = (
                    weights.means(values[:, columns]),
                    self._full_means.error_terms[..., columns],
                )
                with_all_rows = self._full_means.value[:, columns]
                difference = means.value - with_all_rows
                shift[:, columns] = difference
                error[:, columns] = self._error(weights, means.error_terms, full_terms, same_draws)
                # The standardized shift divides by an sd that is also estimated from the full-data draws, so
                # the sd's error is added to the full-data error terms.
                full_terms = full_terms + difference * log_sd_terms[..., columns]
                standardized_error[:, columns] = self._error(
                    weights, means.error_terms, full_terms, same_draws
                )
        return Reading(Shifts(np.stack([shift, error, shift / sd, standardized_error / sd], axis=1)))

    def _error(
        self, weights: Weights, terms: np.ndarray, full_terms: np.ndarray, same_draws: bool
    ) -> np.ndarray:
        full = self.full.weights
        if weights.error_model.batches is not full.error_model.batches:
            return np.hypot(weights.error(terms), full.error(full_terms))
        difference = terms - full_terms
        if same_draws:
            # The last error term is for the mass beyond the draws. That mass moves the fold's mean and the
            # full-data mean alike, so most of it cancels. The share `added` does not. It is
            # 1 - (full-data weight) / (fold's weight), with both summed over the fold's heaviest draws.
            own = np.take_along_axis(weights.values, weights.heaviest, axis=1).sum(axis=1)
            added = 1 - full.values[0, weights.heaviest].sum(axis=1) / own
            difference[-1] = terms[-1] * np.clip(added, 0, 1)[:, None]
        else:
            unseen, full_unseen = terms[-1], full_terms[-1]
            difference[-1] = np.hypot(unseen, full_unseen)
        return weights.error(difference)


# A callback that receives some folds, and the log ratio of each fold's density to the full-data density at
# the full-data draws.
Observer = Callable[[np.ndarray, np.ndarray], None]


def find_shifts(
    request: Request,
    reader: ShiftReader,
    index: np.ndarray,
    observe: Observer = lambda folds, log_ratios: None,
) -> Findings[Shifts]:
    """The shifts of the folds `index`, with their verdicts. `observe` sees the log ratios of all of them."""
    problem, ladder = request.problem, request.ladder(reader)
    findings = Findings.blank(index, len(problem.pooled.runs), reader)
    diagnostics = findings.diagnostics
    with progress("Leaving out rows", len(index), "fold", request.options.progress_bar) as bar:
        for folds, log_ratios, are_exact in _log_ratios(request, reader.full, index):
            observe(folds, log_ratios)
            is_mild, statistics = _of_mild_folds(reader, log_ratios, are_exact)
            rows = findings.rows(folds[is_mild])
            findings.results.statistics[rows] = statistics
            diagnostics.route[rows], diagnostics.ess[rows] = reader.full.route, reader.full.weights.ess[0]
            bar.update(len(folds))
    ladder.review(ladder.routes[0], index[findings.served], findings)
    others = index[~findings.reliable]
    if len(others):
        findings.take_over(ladder.climb(others), others)
    return findings


def _log_ratios(
    request: Request, sample: WeightedSample, index: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Yield `(folds, log_ratios, are_exact)` for the folds `index`, a chunk at a time.

    `log_ratios` compare each fold's density with the full-data density, at the draws of `sample`. They hold
    only where `are_exact`. For the other folds, the model must be traced again.
    """
    folds = request.problem.targets
    assert isinstance(folds, Folds)
    full = folds.full_data(request.problem, 0)
    assert isinstance(full, FullData), "it has a sample"
    are_exact = ~np.isin(index, folds.needing_a_trace(request.problem, full, index))
    start = 0
    for log_ratios in full.log_ratios(folds.deletions[index], sample.draws):
        chunk = slice(start, start + len(log_ratios))
        yield index[chunk], log_ratios, are_exact[chunk]
        start = chunk.stop


def _of_mild_folds(
    reader: ShiftReader, log_ratios: np.ndarray, are_exact: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Which of some folds are mild, and the `SHIFTS` of those."""
    weights, memory = reader.full.weights, reader.full.problem.pooled.memory
    with np.errstate(all="ignore"):
        ratios = log_ratios - log_ratios.max(axis=1, keepdims=True)
        means = np.exp(ratios, out=ratios) @ weights.values[0]
        ratios /= means[:, None]
    is_mild = are_exact & (means > 1 / thresholds.MILD_RATIO)
    mild = ratios if is_mild.all() else ratios[is_mild]
    return is_mild, response.responses(weights, mild.T, reader.full_values, None, memory)
