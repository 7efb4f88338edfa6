"""The target that others are compared with: shifts of means from it, and Bayes factors against it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from bise_ppl._faults import Faults
from bise_ppl._runs.pooled import PooledDraws
from bise_ppl._sample import WeightedSample
from bise_ppl.core.weights import Estimate

SHIFTS = ("shift", "mcse_shift", "standardized_shift", "mcse_standardized_shift")


@dataclass(frozen=True)
class Base:
    """What is kept of the base's sample, if it has one.

    `moments` holds each site's mean, its sd, and then the mean's error terms, along a first axis.
    """

    faults: Faults
    reason: str
    pooled: PooledDraws | None = None
    leading_run: int = 0
    log_evidence: Estimate | None = None
    moments: Mapping[str, np.ndarray] = field(default_factory=dict)

    def log_bayes_factor(self, sample: WeightedSample) -> tuple[np.ndarray, np.ndarray]:
        """The log evidence of a sample's targets over the base's, and its error."""
        pooled = sample.problem.pooled
        if self.log_evidence is None or not pooled.are_linked(self.leading_run, sample.leading_run):
            return np.full(len(sample.index), np.nan), np.full(len(sample.index), np.nan)
        factor = sample.log_evidence - self.log_evidence
        return factor.value, sample.weights.error(factor.error_terms)

    def columns(self, shapes: Mapping[str, tuple[int, ...]], batches: int) -> np.ndarray:
        """The `moments` of some sites, side by side. NaN for a site that has another shape in the base."""
        parts = []
        for name, shape in shapes.items():
            fits = name in self.moments and self.moments[name].shape[1:] == shape
            rows = self.moments[name] if fits else np.full((2 + batches, *shape), np.nan)
            parts.append(rows.reshape(len(rows), -1))
        return np.concatenate(parts, axis=1)

    def shifts(self, sample: WeightedSample, means: Estimate, moments: np.ndarray) -> np.ndarray:
        """`SHIFTS` as `(target, statistic, quantity)`. Shared draws cancel in the error."""
        shift, sd = means - Estimate(moments[None, 0], moments[2:, None]), moments[1]
        error = sample.weights.error(shift.error_terms)
        with np.errstate(all="ignore"):
            return np.stack([shift.value, error, shift.value / sd, error / sd], axis=1)
