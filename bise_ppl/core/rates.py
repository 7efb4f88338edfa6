"""The share of many estimates that lie over a threshold, and its error."""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtr


class Rate(NamedTuple):
    """A share, with its standard errors from the `sampling` of cases and from their Monte Carlo `noise`."""

    value: float
    sampling: float
    noise: float


def _variance_in_step(chances: np.ndarray, groups: np.ndarray) -> float:
    """The variance of a count of events, where those of a group share one noise and groups are independent.

    Two events that share their noise happen together with the smaller of their `chances`.
    """
    order = np.lexsort((chances, groups))
    chances, groups = chances[order], groups[order]
    later = np.searchsorted(groups, groups, "right") - np.arange(len(groups)) - 1
    second_moments = np.sum(chances * (2 * later + 1))
    return max(float(second_moments - np.square(np.bincount(groups, chances)).sum()), 0.0)


def rate(margins: np.ndarray, errors: np.ndarray, share_draws: np.ndarray) -> Rate:
    """The share of independent cases whose estimated `margins` over the threshold are positive.

    Each margin has a Monte Carlo standard error in `errors`, so noise may have flipped its sign. The cases
    marked in `share_draws` are taken to share all their noise. So are cases with equal margins and errors,
    which are one case that came up several times.
    """
    count, successes = len(margins), int(np.count_nonzero(margins > 0))
    # Adding two successes and two failures (Agresti and Coull, 1998) keeps the error sound near 0 and 1.
    padded = (successes + 2) / (count + 4)
    sampling = np.sqrt(padded * (1 - padded) / (count + 4))

    is_noisy = np.isfinite(margins) & (errors > 0)
    margins, errors, share_draws = margins[is_noisy], errors[is_noisy], share_draws[is_noisy]
    chances = ndtr(margins / errors)
    repeats = np.unique(np.stack([margins, errors], axis=1), axis=0, return_inverse=True)[1].ravel()
    variance = _variance_in_step(chances, np.where(share_draws, 0, repeats + 1))
    # Noise also biases the count. More cases lie just under a high threshold than just over it, so noise
    # carries more cases up across the threshold than down. Adding the same noise a second time moves the
    # expected count about as far again, which estimates the size of the bias.
    bias = chances.sum() - np.count_nonzero(margins > 0)
    return Rate(successes / count, float(sampling), float(np.sqrt(variance + bias**2) / count))
