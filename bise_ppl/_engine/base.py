"""The target that others are compared with: shifts of means from it, and Bayes factors against it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from bise_ppl._engine.evidence import Reference
from bise_ppl._faults import Faults
from bise_ppl._sample import WeightedSample
from bise_ppl.core.weights import Estimate

SHIFTS = ("shift", "mcse_shift", "standardized_shift", "mcse_standardized_shift")


@dataclass(frozen=True)
class Kept:
    """What is kept of the base's sample. Unlike the sample, it can be sent to a worker.

    `moments` holds each site's mean, its sd, the mean's error, and then its error terms, along a first axis.
    """

    evidence: Reference
    moments: Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Base:
    """The base's verdict, and its sample and `statistics` by site if it has any."""

    faults: Faults
    reason: str
    kept: Kept | None = None
    statistics: Mapping[str, np.ndarray] = field(default_factory=dict)

    def _shares_draws(self, sample: WeightedSample) -> bool:
        return self.kept is not None and self.kept.evidence.pooled is sample.problem.pooled

    def columns(self, shapes: Mapping[str, tuple[int, ...]]) -> np.ndarray:
        """The moments of some sites, side by side. NaN for a site that has another shape in the base."""
        moments, batches = (
            ({}, 0) if self.kept is None else (self.kept.moments, self.kept.evidence.pooled.batches.count)
        )
        parts = []
        for name, shape in shapes.items():
            fits = name in moments and moments[name].shape[1:] == shape
            rows = moments[name] if fits else np.full((4 + batches, *shape), np.nan)
            parts.append(rows.reshape(len(rows), -1))
        return np.concatenate(parts, axis=1)

    def shifts(self, sample: WeightedSample, means: Estimate, moments: np.ndarray) -> np.ndarray:
        """`SHIFTS` as `(target, statistic, quantity)`. Shared draws cancel in the error."""
        (mean, sd, mcse), error_terms = moments[:3], moments[3:, None]
        if self._shares_draws(sample):
            error = sample.weights.error(means.error_terms - error_terms)
        else:
            error = np.hypot(sample.weights.error(means.error_terms), mcse)
        with np.errstate(all="ignore"):
            return np.stack([means.value - mean, error, (means.value - mean) / sd, error / sd], axis=1)
