"""Draws as the normal quantiles of their ranks, whose moments exist however heavy the tails are."""

import numpy as np
from scipy.special import ndtri


def normal_scores(draws: np.ndarray) -> np.ndarray:
    """The normal quantile of each draw's rank in its column of `draws` `(..., column)`.

    Ties share their mean rank. SciPy's `rankdata` is not used, because its stable sort takes several times as
    long.
    """
    columns = np.ascontiguousarray(draws.reshape(-1, draws.shape[-1]).T)
    count, scores = columns.shape[1], np.empty(columns.shape)
    by_twice_the_rank = ndtri((np.arange(2 * count + 1) / 2 - 0.375) / (count + 0.25))
    for at, column in enumerate(columns):
        _, which, ties = np.unique(column, return_inverse=True, return_counts=True)
        scores[at] = by_twice_the_rank[2 * np.cumsum(ties) - ties + 1][which]
    return scores.T.reshape(draws.shape)
