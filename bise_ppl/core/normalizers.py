"""The normalising constants of several densities, from draws of each (reverse logistic regression; MBAR).

`log_density[i, n]` is run i's log density at draw n, up to a constant for each run and one for each draw.
`owner[n]` is the run that made draw n.
"""

import itertools
from collections.abc import Iterator

import numpy as np
from scipy.optimize import brentq
from scipy.sparse import csgraph
from scipy.special import expit

# The overlap of two runs is Σ p (1 - p) over their draws, where p is the chance that a draw came from the
# second run. The variance of the log ratio of their constants is about 1 / overlap. With less overlap than
# this, the ratio is taken to be unknown, and the two runs are not linked directly.
LEAST_OVERLAP = 5.0
# The search for Bennett's root extends this far beyond the extreme log ratios, where the logistic function is
# 0 or 1 to double precision.
_BEYOND = 50.0

# One weight for each draw, or one for them all.
Weight = np.ndarray | float


def bennett(
    at_first: np.ndarray, at_second: np.ndarray, first_weights: Weight = 1.0, second_weights: Weight = 1.0
) -> float:
    """The root `c` of Bennett's (1976) equation, from `r = log(p2 / p1)` at draws of each of two densities.

        Σ w1 expit(r - c) over the first's draws = Σ w2 expit(c - r) over the second's

    Then `log(Z2 / Z1) = c + log(Σ w2 / Σ w1)`. The root is NaN if a density is zero at all the other's draws.
    """

    def imbalance(root: float) -> float:
        from_first = np.sum(first_weights * expit(at_first - root))
        from_second = np.sum(second_weights * expit(root - at_second))
        return float(from_first - from_second)

    both = np.concatenate([at_first, at_second], axis=None)
    finite = both[np.isfinite(both)]
    if not len(finite):
        return np.nan
    low, high = finite.min() - _BEYOND, finite.max() + _BEYOND
    if not imbalance(low) > 0 > imbalance(high):
        return np.nan
    # The limit on iterations is high because log ratios can span hundreds of orders of magnitude, and
    # bisection may have to cross them all.
    return brentq(imbalance, low, high, xtol=1e-8, maxiter=2000)


def _link(at_first: np.ndarray, at_second: np.ndarray) -> tuple[float, float]:
    """`log(Z2 / Z1)` and the overlap of two runs, from `log(p2 / p1)` at the draws of each."""
    root = bennett(at_first, at_second)
    if np.isnan(root):
        return 0.0, 0.0
    chance = expit(np.concatenate([at_first, at_second]) - root)
    return root + np.log(len(at_second) / len(at_first)), float(chance @ (1 - chance))


def connect(log_density: np.ndarray, owner: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each group of runs that are linked by overlapping pairs, with a first guess at their log constants."""
    count = len(log_density)
    own = [np.flatnonzero(owner == run) for run in range(count)]
    step, overlap = np.zeros((2, count, count))
    for i, j in itertools.combinations(range(count), 2):
        at_i = log_density[j, own[i]] - log_density[i, own[i]]
        at_j = log_density[j, own[j]] - log_density[i, own[j]]
        step[i, j], overlap[i, j] = _link(at_i, at_j)
    step -= step.T
    tree = csgraph.minimum_spanning_tree(np.where(overlap >= LEAST_OVERLAP, -overlap, 0))
    guess = np.full(count, np.nan)
    for root in range(count):
        if np.isnan(guess[root]):
            order, parent = csgraph.breadth_first_order(tree, root, directed=False)
            guess[root] = 0.0
            for run in order[1:]:
                guess[run] = guess[parent[run]] + step[parent[run], run]
            yield np.sort(order), guess[np.sort(order)]


def mix(log_density: np.ndarray, counts: np.ndarray, log_z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`log Σ_i n_i p_i / Z_i` at each draw, and each run's share of that sum, `(run, draw)`."""
    parts = log_density + (np.log(counts) - log_z)[:, None]
    peak = parts.max(axis=0)
    parts -= peak
    total = np.exp(parts, out=parts).sum(axis=0)
    parts /= total
    return peak + np.log(total), parts


def curvature(parts: np.ndarray) -> np.ndarray:
    """The Hessian of the objective of `solve`, with the first run's constant held at 1."""
    return (np.diag(parts.sum(axis=1)) - parts @ parts.T)[1:, 1:]


def solve(log_density: np.ndarray, counts: np.ndarray, guess: np.ndarray) -> np.ndarray:
    """`log(Z_i / Z_0)` for connected runs, by Newton on `Σ_n log Σ_i n_i p_i / Z_i + Σ n_i log Z_i`."""
    log_z = guess - guess[0]
    log_mixture, parts = mix(log_density, counts, log_z)
    for _ in range(200):
        step = np.r_[0.0, np.linalg.lstsq(curvature(parts), (parts.sum(axis=1) - counts)[1:])[0]]
        step /= max(1.0, np.abs(step).max() / 4)
        while np.abs(step).max() > 1e-6:
            trial, parts = mix(log_density, counts, log_z + step)
            if np.sum(trial - log_mixture) + counts @ step <= 0:
                break
            step /= 2
        else:
            return log_z + step
        log_z, log_mixture = log_z + step, trial
    raise ArithmeticError("The normalising constants did not converge.")
