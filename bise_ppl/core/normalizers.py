"""The normalising constants of several densities, from draws of each (reverse logistic regression; MBAR).

`log_density[i, n]` is run i's log density at draw n, up to a constant for each run and one for each draw.
`owner[n]` is the run that made draw n.
"""

import itertools
from collections.abc import Iterator

import numpy as np
from scipy.sparse import csgraph
from scipy.special import expit

# The variance of a log ratio of constants is about 1 / overlap. Under this, the ratio is not known at all.
LEAST_OVERLAP = 5.0


def _bridge(log_ratio: np.ndarray, first: int) -> tuple[float, float]:
    """A rough `log(Z_j / Z_i)` and the two runs' overlap, from `log(p_j / p_i)` at the draws of both.

    Run i made `first` of the draws. Bennett's equation, with its logistic taken as a step, puts the answer
    at that rank.
    """
    with np.errstate(invalid="ignore"):
        middle = np.partition(log_ratio, [first - 1, first])[first - 1 : first + 1].mean()
    if not np.isfinite(middle):
        return 0.0, 0.0
    chance = expit(log_ratio - middle)
    return middle + np.log(len(log_ratio) / first - 1), float(chance @ (1 - chance))


def connect(log_density: np.ndarray, owner: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each group of runs that overlap links, with a first guess at their log constants."""
    count = len(log_density)
    own = [np.flatnonzero(owner == run) for run in range(count)]
    step, overlap = np.zeros((2, count, count))
    for i, j in itertools.combinations(range(count), 2):
        both = np.concatenate([own[i], own[j]])
        step[i, j], overlap[i, j] = _bridge(log_density[j, both] - log_density[i, both], len(own[i]))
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
    """`log Σ_i n_i p_i / Z_i` at each draw, and each run's part of that sum."""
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
