"""How well chains have mixed, and how far apart their independent draws lie."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpyro.diagnostics import autocorrelation, split_gelman_rubin
from scipy.special import chdtri

from bise_ppl.core.autocorrelation import autocorrelation_time
from bise_ppl.core.ranks import normal_scores

# Stan warns at this R-hat. An R-hat over the stricter 1.01 of Vehtari et al. (2021) only earns a note.
RHAT_LIMIT = 1.05
# Ranks and autocorrelations are costly, so they are computed for at most this many columns of the draws.
COLUMNS = 64
# For the many short chains of transport, `least_ess` ranks a number of columns between these two limits.
FEWEST_RANKED, MOST_RANKED = 3, 16


@dataclass(frozen=True)
class Mixing:
    """R-hat with the limit that it must stay under, and the typical and longest autocorrelation times.

    `period` is the number of chains whose draws were interleaved and given as one chain. It is normally 1.
    """

    rhat: float = 1.0
    rhat_limit: float = RHAT_LIMIT
    typical_time: float = 1.0
    longest_time: float = 1.0
    period: int = 1


def _rhat_limit(chains: int, length: int, columns: int) -> float:
    """The limit on R-hat: 1.05, or more for chains so short that independent draws could exceed 1.05."""
    freedom = 2 * chains - 1
    excess = 1.5 * chdtri(freedom, 0.002 / columns) / freedom - 1
    return max(RHAT_LIMIT, float(np.sqrt(1 + excess / (length // 2))))


def _chosen_columns(draws: np.ndarray) -> np.ndarray:
    """At most `COLUMNS` columns: those with the worst plain R-hat, and an even spread of the rest."""
    size = draws.shape[-1]
    if size <= COLUMNS:
        return np.arange(size)
    plain = np.concatenate(
        [split_gelman_rubin(draws[..., at : at + 512].astype(float)) for at in range(0, size, 512)]
    )
    worst = np.argsort(-plain)[: COLUMNS // 4]
    return np.union1d(worst, np.linspace(0, size - 1, COLUMNS - len(worst)).astype(int))


def _period(scores: np.ndarray) -> int:
    """How many chains were interleaved to make each chain of `scores`, or 1 if there is no sign of that.

    No reversible chain is more autocorrelated at a long lag than at lag 2, but n interleaved chains are, at
    lag n. Two interleaved chains show only if they disagree: the autocorrelations then alternate at all lags.
    """
    chains, length = scores.shape[:2]
    # Columns that take one value in three quarters of the draws or more are dropped, because the
    # autocorrelation of a rare event is too noisy to read.
    scores = scores[..., np.mean(scores == np.median(scores, axis=(0, 1)), axis=(0, 1)) < 0.75]
    if length < 32 or not scores.size:
        return 1
    by_lag = np.nan_to_num(autocorrelation(scores, axis=1)).mean(axis=0)[: length // 16 * 2]
    # The threshold is six standard errors because up to 1e6 pairs of a lag and a column are tested, and
    # chance reaches six standard errors only once in 1e9 tests.
    noise = max(6 / np.sqrt(chains * length), 0.05)
    rise = by_lag[3:] - np.maximum(by_lag[1:3].max(axis=0), 0)
    if rise.max() > noise:
        rise = rise[:, rise.max(axis=0).argmax()]
        return 3 + int(np.argmax(rise > 0.7 * rise.max()))
    # Two interleaved chains are not looked for in under 400 draws. NUTS often gives autocorrelations that
    # alternate in sign, and these may not have died out at the lags that so short a chain shows.
    if length < 400:
        return 1
    late = by_lag[len(by_lag) // 4 * 2 :]
    alternation = (late[::2] - late[1::2]).mean(axis=0) / 2
    return 2 if ((alternation > noise) & (alternation > 0.7 * (by_lag[2] - by_lag[1]) / 2)).any() else 1


def mixing(arrays: Iterable[np.ndarray], *, find_period: bool = False) -> Mixing:
    """Rank-normalised, folded, split R-hat (Vehtari et al., 2021) of arrays `(chain, draw, ...)`."""
    draws = np.concatenate([array.reshape(*array.shape[:2], -1) for array in arrays], axis=-1)
    moving = np.flatnonzero((draws != draws[:1, :1]).any(axis=(0, 1)))
    if not len(moving):
        return Mixing(rhat=np.inf)
    chains, length = draws.shape[:2]
    with np.errstate(all="ignore"):
        draws = draws[..., moving]
        draws = draws[..., _chosen_columns(draws)].astype(float)
        centred = draws - np.median(draws, axis=(0, 1))
        folded = np.abs(centred)
        scores = normal_scores(np.concatenate([draws, folded], -1))
        rhat = np.nan_to_num(split_gelman_rubin(scores), nan=1.0, posinf=np.inf)
        times = np.clip(np.nan_to_num(autocorrelation_time(scores), nan=1.0), 0, None)
        period = _period(scores) if find_period else 1
    return Mixing(
        rhat=float(rhat.max()),
        rhat_limit=_rhat_limit(chains, length, len(moving)),
        typical_time=max(1.0, float(times[: draws.shape[-1]].mean())),
        longest_time=max(1.0, float(times.max())),
        period=period,
    )


def least_ess(draws: np.ndarray) -> np.ndarray:
    """For each target, the smallest rank-normalised effective sample size of any column.

    `draws` is `(target, draw, chain, column)`. Each chain is split in two, so that a drift which all the
    chains share lowers the effective size.
    """
    targets, length, chains, size = draws.shape
    half = length // 2
    halves = draws[:, length % 2 :].reshape(targets, 2, half, chains, size)
    with np.errstate(all="ignore"):
        # Only the columns whose chain means vary most, relative to their total variance, are ranked. With
        # many chains, that cheap test already picks out the columns that mix most slowly.
        origin = halves[:, :1, :1, :1]
        offsets = np.subtract(halves, origin, dtype=np.float32)
        means = offsets.mean(axis=2).reshape(targets, -1, size)
        total = np.einsum("thdck,thdck->tk", offsets, offsets) / (2 * half * chains) - means.mean(axis=1) ** 2
        count = int(np.clip(size // 6, FEWEST_RANKED, MOST_RANKED))
        slowest = np.argsort(-means.var(axis=1) / total, axis=1)[:, :count]
        chosen = offsets[np.arange(targets)[:, None], ..., slowest].swapaxes(-1, -2)
        by_column = np.moveaxis(chosen.reshape(-1, 2 * chains, half), 0, -1)
        times = autocorrelation_time(normal_scores(by_column)).reshape(slowest.shape)
    return 2 * half * chains / np.fmax.reduce(times, axis=1, initial=1.0)
