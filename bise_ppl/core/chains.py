"""How well chains have mixed, and how far apart their independent draws lie."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpyro.diagnostics import effective_sample_size, split_gelman_rubin
from scipy.special import chdtri, ndtri
from scipy.stats import rankdata

RHAT_LIMIT = 1.05
# Ranks and autocorrelations are costly, so they are found for this many columns of a larger model.
COLUMNS = 64


@dataclass(frozen=True)
class Mixing:
    """R-hat with the limit that it must stay under, and the typical and longest autocorrelation times."""

    rhat: float = 1.0
    rhat_limit: float = RHAT_LIMIT
    typical_time: float = 1.0
    longest_time: float = 1.0


def _normal_scores(draws: np.ndarray) -> np.ndarray:
    ranks = rankdata(draws.reshape(-1, draws.shape[-1]), axis=0)
    return ndtri((ranks - 0.375) / (len(ranks) + 0.25)).reshape(draws.shape)


def _rhat_limit(chains: int, length: int, columns: int) -> float:
    """1.05, or more for chains so short that independent draws would pass 1.05 by chance."""
    freedom = 2 * chains - 1
    excess = 1.5 * chdtri(freedom, 0.002 / columns) / freedom - 1
    return max(RHAT_LIMIT, float(np.sqrt(1 + excess / (length // 2))))


def _chosen_columns(draws: np.ndarray) -> np.ndarray:
    """At most `COLUMNS` columns: those with the worst plain R-hat, and an even spread of the rest."""
    size = draws.shape[-1]
    if size <= COLUMNS:
        return np.arange(size)
    plain = np.concatenate([split_gelman_rubin(draws[..., at : at + 512]) for at in range(0, size, 512)])
    worst = np.argsort(-plain)[: COLUMNS // 4]
    return np.union1d(worst, np.linspace(0, size - 1, COLUMNS - len(worst)).astype(int))


def mixing(arrays: Iterable[np.ndarray]) -> Mixing:
    """Rank-normalised, folded, split R-hat (Vehtari et al., 2021) of arrays `(chain, draw, ...)`."""
    draws = np.concatenate([array.reshape(*array.shape[:2], -1) for array in arrays], axis=-1)
    moving = np.flatnonzero((draws != draws[:1, :1]).any(axis=(0, 1)))
    if not len(moving):
        return Mixing(rhat=np.inf)
    chains, length = draws.shape[:2]
    with np.errstate(all="ignore"):
        draws = draws[..., moving]
        draws = draws[..., _chosen_columns(draws)].astype(float)
        scores = _normal_scores(np.concatenate([draws, np.abs(draws - np.median(draws, axis=(0, 1)))], -1))
        rhat = np.nan_to_num(split_gelman_rubin(scores), nan=1.0, posinf=np.inf)
        times = np.clip(np.nan_to_num(chains * length / effective_sample_size(scores), nan=1.0), 0, None)
    return Mixing(
        rhat=float(rhat.max()),
        rhat_limit=_rhat_limit(chains, length, len(moving)),
        typical_time=max(1.0, float(times[: draws.shape[-1]].mean())),
        longest_time=max(1.0, float(times.max())),
    )
