"""What the draws of many short chains are worth."""

import numpy as np

from bise_ppl.core.autocorrelation import autocorrelation_time
from bise_ppl.core.ranks import normal_scores

# Ranks and autocorrelations are costly, so they are found for the columns in which the chains differ most.
COLUMNS = 16


def least_ess(draws: np.ndarray) -> float:
    """The least rank-normalised effective size among the columns of `draws` `(draw, chain, column)`.

    Each chain is split in two, so that a drift which all of them share counts against it.
    """
    half = len(draws) // 2
    halves = np.concatenate([draws[:half], draws[-half:]], axis=1)
    with np.errstate(all="ignore"):
        between = halves.mean(axis=0, dtype=float).var(axis=0) / halves.var(axis=(0, 1), dtype=float)
        if np.isnan(between).all():
            return float(draws[..., 0].size)
        chosen = halves[..., np.argsort(-between)[: min(COLUMNS, np.isfinite(between).sum())]].swapaxes(0, 1)
        times = autocorrelation_time(normal_scores(chosen))
    return chosen[..., 0].size / max(1.0, float(times.max()))
