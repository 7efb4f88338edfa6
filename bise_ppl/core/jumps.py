"""Jumps of one coordinate, at every scale at once.

Picking a particle or one of its jumps by weight leaves the target as it is (iterated sampling importance
resampling). So the chance of picking a jump in some region is, on average, at most the target's mass there.
"""

import numpy as np
from scipy.special import softmax

# In posterior standard deviations: the narrowest spike that is looked for, and the longest jump.
FINEST, FARTHEST = 1e-10, 300.0


def propose(
    values: np.ndarray,
    mean: np.ndarray,
    sd: np.ndarray,
    peaks: np.ndarray,
    count: int,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Each particle's value followed by `count` jumps, and the log density of jumping to each of those.

    Half of the jumps spread out from its `mean`, and half close in on its row of `peaks`. Either way, the
    logarithm of the distance is about uniform.
    """
    centres = np.c_[mean, peaks]
    shares = np.r_[0.5, np.full(peaks.shape[1], 0.5 / peaks.shape[1])]
    finest = np.r_[1.0, np.full(peaks.shape[1], FINEST)]
    units, spans = sd[:, None] * finest, np.arcsinh(FARTHEST / finest)
    which = rng.choice(len(shares), (len(values), count), p=shares)
    steps = np.take_along_axis(units, which, 1) * np.sinh(spans[which] * rng.uniform(-1, 1, which.shape))
    tried = np.c_[values, np.take_along_axis(centres, which, 1) + steps]
    distance = np.abs(tried[..., None] - centres[:, None])
    within = distance <= FARTHEST * sd[:, None, None]
    return tried, np.log((within * shares / (2 * spans * np.hypot(distance, units[:, None]))).sum(axis=-1))


def chances(log_weight: np.ndarray) -> np.ndarray:
    """The chance that each particle stays, in the first column, or ends at each of its jumps."""
    usable = np.isfinite(log_weight)
    # A particle that no jump could have reached stays, as its weight is infinite.
    return np.where(usable[:, :1], softmax(np.where(usable, log_weight, -np.inf), axis=1), 0.0)
