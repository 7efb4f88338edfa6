"""The result's group `batches`, which tells `combine` how the errors of a sweep's targets covary.

Every run is cut into the same number of batches, and batch b is the b-th piece of all the runs together. Each
resampled draw records its batch. The batches are the same for every target, whether its route weighed the
runs' draws, moved them or made its own.
"""

from collections.abc import Mapping

import numpy as np
import xarray as xr

from bise_ppl._result.labels import Labels
from bise_ppl._runs.pooled import PooledDraws
from bise_ppl._sample import WeightedSample
from bise_ppl.core.combination import BATCHES

GROUP = "batches"


def _batch_of_draw(pooled: PooledDraws) -> np.ndarray:
    batch = np.zeros(pooled.num_draws, np.int8)
    for run in range(len(pooled.runs)):
        rows = pooled.rows_by_batch(run)
        batch[rows] = np.arange(len(rows)) * BATCHES // max(len(rows), 1)
    return batch


def of_sample(sample: WeightedSample, resampled: np.ndarray, shape: tuple[int, int]) -> dict[str, np.ndarray]:
    """For one target, each `resampled` draw's batch, and each batch's error term for the log evidence."""
    pooled, log_evidence = sample.problem.pooled, sample.log_evidence
    if pooled.are_linked(0, sample.leading_run):
        log_evidence = log_evidence - pooled.log_constant(0)
    batch, own = _batch_of_draw(pooled), pooled.batches.of_draw
    by_draw = log_evidence.error_terms[own, 0] / np.bincount(own)[own]
    return {
        "batch": batch[sample.rows[resampled]].reshape(1, *shape),
        "log_evidence_error": np.bincount(batch, by_draw, BATCHES)[None],
    }


def dataset(arrays: Mapping[str, np.ndarray], grid: Mapping[str, np.ndarray]) -> xr.Dataset:
    """The arrays from `of_sample` for all the targets, as a labelled dataset."""
    return Labels(grid, {"batch": ("chain", "draw"), "log_evidence_error": ("batch_number",)}).dataset(arrays)
