"""Affine maps that carry draws towards a target (Paananen, Piironen, Bürkner and Vehtari, 2021).

A map matches the draws' plain moments to their weighted ones. Far from the target the weights rest on a
single draw, so they are tempered until enough draws speak, and the map is built over several rounds.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.optimize import brentq

from bise_ppl.core.estimators import kish_size

MOST_ROUNDS = 40
TEMPERED_FRACTION = 0.3


@dataclass(frozen=True)
class Affine:
    """`u ↦ offset + matrix u`. A one-dimensional `matrix` is a diagonal."""

    offset: np.ndarray
    matrix: np.ndarray

    def __call__(self, points: np.ndarray) -> np.ndarray:
        return self.offset + (points * self.matrix if self.matrix.ndim == 1 else points @ self.matrix.T)

    def invert(self, points: np.ndarray) -> np.ndarray:
        """The points that map to `points`."""
        moved = points - self.offset
        return moved / self.matrix if self.matrix.ndim == 1 else np.linalg.solve(self.matrix, moved.T).T

    def then(self, other: "Affine") -> "Affine":
        """This map, followed by `other`."""
        if self.matrix.ndim == other.matrix.ndim == 1:
            return Affine(other(self.offset), other.matrix * self.matrix)
        first, second = (np.diag(m) if m.ndim == 1 else m for m in (self.matrix, other.matrix))
        return Affine(other(self.offset), second @ first)

    @property
    def log_det(self) -> float:
        """The log Jacobian."""
        return float(
            np.log(self.matrix).sum() if self.matrix.ndim == 1 else np.linalg.slogdet(self.matrix)[1]
        )


def _weights(log_ratio: np.ndarray, power: float = 1.0) -> np.ndarray:
    weights = np.exp(power * (log_ratio - log_ratio.max()))
    return weights / weights.sum()


def _ess(log_ratio: np.ndarray, power: float = 1.0) -> float:
    return kish_size(_weights(log_ratio, power)) if np.isfinite(log_ratio.max()) else 0.0


def _power(log_ratio: np.ndarray) -> float:
    """The largest power, up to 1, at which a fair fraction of the possible draws still carries weight."""
    goal = TEMPERED_FRACTION * np.isfinite(log_ratio).sum()
    if _ess(log_ratio) >= goal:
        return 1.0
    if _ess(log_ratio, np.exp(-60.0)) <= goal:
        return float(np.exp(-60.0))
    return float(
        np.exp(brentq(lambda log_power: _ess(log_ratio, np.exp(log_power)) - goal, -60, 0, xtol=0.02))
    )


def _candidates(points: np.ndarray, weights: np.ndarray) -> list[Affine]:
    """The maps that match the covariance (if it can be estimated), the variances, and the mean alone."""
    mean, goal = points.mean(axis=0), weights @ points
    free = np.ptp(points, axis=0) > 0
    spread = np.where(free, points.std(axis=0), np.inf)
    plain, weighted = (points - mean) / spread, np.sqrt(weights)[:, None] * (points - goal) / spread
    matrices = [np.where(free, np.maximum(np.linalg.norm(weighted, axis=0), 0.05), 1.0), np.ones(len(mean))]
    if 1 < len(mean) <= 0.05 * kish_size(weights):
        ridge = np.diag(np.where(free, 1e-10, 1.0))
        have = np.linalg.cholesky(plain.T @ plain / len(points) + ridge)
        want = np.linalg.cholesky(weighted.T @ weighted + ridge)
        units = np.where(free, spread, 1.0)
        matrices.insert(0, units[:, None] * np.linalg.solve(have.T, want.T).T / units)
    return [Affine(goal - Affine(0 * goal, matrix)(mean), matrix) for matrix in matrices]


def match(
    points: np.ndarray, log_source: np.ndarray, log_target: Callable[[np.ndarray], np.ndarray]
) -> Affine:
    """The map under which `points`, drawn from `log_source`, best stand for the target.

    A step is kept only if it helps: if it raises the effective size or, while the weights are still too
    uneven to show that, the mean log ratio, which is minus a divergence from the target.
    """
    best = Affine(np.zeros(points.shape[1]), np.ones(points.shape[1]))
    log_ratio = log_target(points) - log_source if len(points) else np.array([-np.inf])
    for _ in range(MOST_ROUNDS):
        ess = _ess(log_ratio)
        if not 0 < ess < 0.9 * len(points):
            break
        power = _power(log_ratio)
        for step in _candidates(best(points), _weights(log_ratio, power)):
            trial = best.then(step)
            ratio = log_target(trial(points)) + trial.log_det - log_source
            both = np.isfinite(ratio) & np.isfinite(log_ratio)
            nearer = power < 1 and both.any() and np.mean(ratio[both] - log_ratio[both]) > 0.05
            if nearer or _ess(ratio) > 1.03 * ess:
                best, log_ratio = trial, ratio
                break
        else:
            break
    return best
