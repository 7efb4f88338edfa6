"""How many draws of a Markov chain are worth one independent draw.

NumPyro's `effective_sample_size` is the same estimator, but before 0.22 it is NaN if one chain is constant.
We need it most in that case: for a stuck chain, or for the label of a mode that a chain never leaves.
"""

import numpy as np
from scipy import fft


def autocorrelation_time(draws: np.ndarray) -> np.ndarray:
    """The number of `draws` `(chain, draw, ...)` over their effective size. It is NaN where all are equal.

    The correlations count the spread between chains (Vehtari et al., 2021), and their sum is cut off by
    Geyer's initial monotone sequence.
    """
    chains, length = draws.shape[:2]
    means, padded = draws.mean(axis=1, dtype=float), fft.next_fast_len(2 * length, real=True)
    spectrum = np.mean(np.abs(fft.rfft(draws - means[:, None], padded, axis=1)) ** 2, axis=0)
    covariance = fft.irfft(spectrum, padded, axis=0)[:length] / length
    within = total = covariance[0]
    if chains > 1:
        within, total = within * length / (length - 1), total + means.var(axis=0, ddof=1)
    with np.errstate(invalid="ignore", divide="ignore"):
        correlation = 1 - (within - covariance) / total
    later_pairs = np.maximum(correlation[2:-1:2] + correlation[3::2], 0)
    return 1 + 2 * (correlation[1] + np.minimum.accumulate(later_pairs, axis=0).sum(axis=0))
