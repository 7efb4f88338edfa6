"""The base is the target that others are compared with, by shifts of their means and by Bayes factors."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from bise_ppl._engine.evidence import Reference
from bise_ppl._faults import Faults
from bise_ppl._runs.pooled import PooledDraws
from bise_ppl._sample import WeightedSample
from bise_ppl._types import Shape
from bise_ppl.core.weights import Estimate

SHIFTS = ("shift", "mcse_shift", "standardized_shift", "mcse_standardized_shift")
# The statistics of the base that a shift needs.
MOMENTS = ("mean", "sd", "mcse_mean", "mcse_sd")


@dataclass(frozen=True)
class Base:
    """The base's verdict, and what is kept of its sample. Unlike the sample, this can be sent to a worker.

    Attributes
    ----------
    pooled
        The pool from which the base's sample came.
    statistics
        Each site's summary. It is empty if the base has no sample, and so is `moments`.
    moments
        An array for each site. Its first axis holds the `MOMENTS`, and then the error terms of the mean.
    """

    faults: Faults
    reason: str
    pooled: PooledDraws
    statistics: Mapping[str, np.ndarray] = field(default_factory=dict)
    moments: Mapping[str, np.ndarray] = field(default_factory=dict)
    evidence: Reference | None = None

    def columns(self, shapes: Mapping[str, Shape]) -> np.ndarray:
        """The `moments` of some sites, side by side. NaN for a site that has another shape in the base."""
        # There is an error term for each batch of draws, and one more for the mass beyond the draws.
        count = len(MOMENTS) + self.pooled.batches.count + 1
        parts = []
        for name, shape in shapes.items():
            fits = name in self.moments and self.moments[name].shape[1:] == shape
            rows = self.moments[name] if fits else np.full((count, *shape), np.nan)
            parts.append(rows.reshape(count, -1))
        return np.concatenate(parts, axis=1)

    def shifts(self, sample: WeightedSample, means: Estimate, moments: np.ndarray) -> np.ndarray:
        """How far a sample's `means` lie from the base's: `SHIFTS`, as `(target, statistic, quantity)`.

        `moments` holds the base's `columns` for the same quantities.
        """
        mean, sd, mcse_mean, mcse_sd = moments[: len(MOMENTS)]
        if sample.problem.pooled is self.pooled:
            # Both means come from the same draws, so their error terms are subtracted, and partly cancel.
            error = sample.weights.error(means.error_terms - moments[len(MOMENTS) :, None])
        else:
            error = np.hypot(sample.weights.error(means.error_terms), mcse_mean)
        with np.errstate(all="ignore"):
            shift = means.value - mean
            # The base's sd is an estimate too, and its error dominates that of a shift of several sds.
            standardized_error = np.hypot(error, shift * np.nan_to_num(mcse_sd / sd)) / sd
            return np.stack([shift, error, shift / sd, standardized_error], axis=1)
