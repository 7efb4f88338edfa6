"""Where one more run would help most, by the paper's effective size `Σ n / κ`.

A run that does not exist has no draws to estimate κ from. But for nearby densities `log κ` is the variance of
their log ratio, and the nearest run's draws give that. Each target keeps a *sketch* for this: its log ratio
to each run, at a few of that run's draws.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from bise_ppl import _thresholds as thresholds
from bise_ppl._faults import Fault, Faults
from bise_ppl._routes.route import Prospects
from bise_ppl._runs.pooled import SAMPLED, PooledDraws

# The constants below are judgements, which trade the number of new runs against the time to place them.
# A new run aims at an effective size well over the verdict's limit, because κ is only roughly known and the
# weights must also pass the check on their tail.
GOAL = 3.0 * thresholds.LEAST_ESS
# Placing a run compares every pair of candidate targets. To bound that cost, the candidates are limited to an
# evenly spaced subset and a few urgent targets.
MOST_CANDIDATES, MOST_URGENT = 256, 32


def spread(length: int, most: int) -> np.ndarray:
    """At most `most` evenly spaced positions in a sequence, with both its ends."""
    return np.linspace(0, length - 1, min(length, most)).round().astype(int)


def _log_kappa(log_ratio: np.ndarray) -> np.ndarray:
    """Approximate log κ: the variance of the finite log ratios, minus the log of the share that is finite."""
    finite = np.isfinite(log_ratio)
    count = np.maximum(finite.sum(axis=-1), 1e-9)
    values = np.where(finite, log_ratio, 0)
    centred = np.where(finite, values - (values.sum(axis=-1) / count)[..., None], 0)
    loss = np.where(count < 1, np.inf, np.log(finite.shape[-1] / count))
    with np.errstate(over="ignore"):
        return np.square(centred).sum(axis=-1) / count + loss


def _or_blank(pooled: PooledDraws, sketch: np.ndarray | None) -> np.ndarray:
    """The sketch, or NaN for a target that has none, which puts it infinitely far from every run."""
    return np.full((len(pooled.runs), SAMPLED), np.nan) if sketch is None else sketch


def nearest_run(pooled: PooledDraws, sketch: np.ndarray | None) -> int:
    """The run whose draws are nearest to one target. A sound run comes before a faulty one."""
    faulty = [not run.health.sound for run in pooled.runs]
    return int(pooled.twins[np.lexsort(np.stack([_log_kappa(_or_blank(pooled, sketch)), faulty]))[0]])


def mendable(faults: Mapping[int, Faults]) -> np.ndarray:
    """The unreliable targets that another run in their pool could help."""
    targets = [
        target
        for target, own in faults.items()
        if own.keys().isdisjoint([Fault.INVALID, Fault.OTHER_SITES]) and any(fault.mendable for fault in own)
    ]
    return np.array(sorted(targets), int)


def best_target(
    pooled: PooledDraws,
    prospects: Prospects,
    goal: np.ndarray | float = GOAL,
    urgent: np.ndarray | Sequence[int] = (),
) -> int:
    """The target of `prospects` at which a run would bring most of them up to their `goal` in effective size.

    If some targets are `urgent`, each candidate's score is scaled by how well it mends one of them.
    """
    count = len(prospects.index)
    if count == 1:
        return int(prospects.index[0])
    urgent_rows = np.flatnonzero(np.isin(prospects.index, urgent))
    chosen = np.union1d(spread(count, MOST_CANDIDATES), urgent_rows[:MOST_URGENT])
    targets, goal = prospects.index[chosen], np.broadcast_to(goal, count)[chosen]
    sketches = prospects.sketches[chosen]
    run_ess = float(np.median([run.size for run in pooled.runs] * pooled.r_eff))
    # `gains[i, j]` is the effective size that a run at candidate `i` would add for candidate `j`.
    gains = np.empty((len(targets), len(targets)))
    for at, sketch in enumerate(sketches):
        run = nearest_run(pooled, sketch)
        with np.errstate(invalid="ignore"):
            gains[at] = run_ess * np.exp(-_log_kappa(sketches[:, run] - sketch[run]))
    np.fill_diagonal(gains, run_ess)
    # A target that fails despite a large effective size has heavy-tailed weights, so its present effective
    # size counts for at most half of its goal.
    ess = prospects.ess[chosen]
    known: np.ndarray = np.nan_to_num(ess)
    have = np.minimum(known, goal / 2)
    # `mended` is the share of each target's shortfall that a run would make up. It is raised to the fourth
    # power so that a run that half mends many targets does not beat a run that wholly mends a few.
    mended = np.minimum(gains / np.minimum(goal - have, run_ess), 1.0) ** 4
    # A target that few candidates could mend counts for more, because it would need a run of its own if it
    # were left behind.
    scores = mended @ (1 / mended.sum(axis=0))
    pressing = np.isin(targets, urgent)
    if pressing.any():
        scores *= mended[:, pressing].max(axis=1)
    # Of candidates that tie, the middle one is the least likely to lie at an edge of the grid.
    tied = np.flatnonzero(scores >= scores.max() * (1 - 1e-9))
    return int(targets[tied[len(tied) // 2]])
