"""Where one more run would help most, by the paper's effective size `Σ n / κ`.

A run that does not exist has no draws to estimate κ from. But for nearby densities `log κ` is the variance of
their log ratio, and the nearest run's draws give that. Each target keeps a *sketch* for this: its log ratio
to each run, at a few of that run's draws.
"""

from collections.abc import Sequence

import numpy as np

from bise_ppl._engine.findings import Findings
from bise_ppl._runs.pooled import PooledDraws
from bise_ppl._verdict import rules

# Aim well over the verdict's limit, since κ is only roughly known and the tail must pass too.
GOAL = 3.0 * rules.FEWEST
MOST_CANDIDATES = 256
# The faults that another run can mend.
MENDABLE = rules.OUT_OF_REACH | {"support", "impossible", "split", "imprecise"}


def spread(length: int, most: int) -> np.ndarray:
    """At most `most` evenly spaced positions in a sequence, with both its ends."""
    return np.linspace(0, length - 1, min(length, most)).round().astype(int)


def _log_kappa(log_ratio: np.ndarray) -> np.ndarray:
    """The variance over the last axis, plus the cost of losing the draws that are not finite."""
    finite = np.isfinite(log_ratio)
    count = np.maximum(finite.sum(axis=-1), 1e-9)
    values = np.where(finite, log_ratio, 0)
    centred = np.where(finite, values - (values.sum(axis=-1) / count)[..., None], 0)
    loss = np.where(count < 1, np.inf, np.log(finite.shape[-1] / count))
    with np.errstate(over="ignore"):
        return np.square(centred).sum(axis=-1) / count + loss


def nearest_run(pooled: PooledDraws, sketch: np.ndarray) -> int:
    """The run whose draws are nearest to one target. A sound run comes before a faulty one."""
    faulty = [bool(run.health.unconverged or run.health.mismatched) for run in pooled.runs]
    return int(pooled.twins[np.lexsort(np.stack([_log_kappa(sketch), faulty]))[0]])


def needy(findings: Findings) -> np.ndarray:
    """The unreliable targets that another run could mend."""
    faults = findings.faults.items()
    return np.sort([t for t, rules in faults if rules.keys() & MENDABLE and "invalid" not in rules]).astype(
        int
    )


def best_target(
    pooled: PooledDraws,
    findings: Findings,
    targets: np.ndarray,
    goal: np.ndarray | float = GOAL,
    urgent: np.ndarray | Sequence[int] = (),
) -> int:
    """The one of `targets` at which a run would bring most of them up to their `goal` in effective size.

    If some are `urgent`, it is the best of those that would mend one of these.
    """
    chosen = np.union1d(spread(len(targets), MOST_CANDIDATES), np.flatnonzero(np.isin(targets, urgent))[:32])
    targets, goal = targets[chosen], np.broadcast_to(goal, len(targets))[chosen]
    rows = np.searchsorted(findings.index, targets)
    sketches = findings.get("log_ratio", "sketch")[rows]
    size = float(np.median([run.size for run in pooled.runs] * pooled.r_eff))
    gains = np.empty((len(targets), len(targets)))
    for at, sketch in enumerate(sketches):
        run = nearest_run(pooled, sketch)
        with np.errstate(invalid="ignore"):
            gains[at] = size * np.exp(-_log_kappa(sketches[:, run] - sketch[run]))
    np.fill_diagonal(gains, size)
    have = np.minimum(np.nan_to_num(findings.get("ess")[rows]), goal / 2)
    mended = np.minimum(gains / np.minimum(goal - have, size), 1.0) ** 4
    # A target that few candidates could mend counts for more. Left behind, it would need a run of its own.
    scores = mended @ (1 / mended.sum(axis=0))
    if (pressing := np.isin(targets, urgent)).any():
        scores *= mended[:, pressing].max(axis=1)
    tied = np.flatnonzero(scores >= scores.max() * (1 - 1e-9))
    return int(targets[tied[len(tied) // 2]])
