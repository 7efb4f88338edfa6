"""Hamiltonian moves for a cloud of particles, and the test for mass that they find and the draws did not."""

from collections.abc import Callable

import numpy as np

# Points `(particle, dimension)` to their log densities and gradients.
LogDensity = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]

LEAPS = 8
# How far past the draws' largest log ratio a particle must go, at each level of the test.
MARGINS = np.array([0.05, 1.0, 3.0, 8.0])
FALSE_ALARM = 0.004


class Metric:
    """The spread of `points`: their covariance where there are enough of them, else their variances."""

    def __init__(self, points: np.ndarray) -> None:
        count, size = points.shape
        self.scale = points.std(axis=0) * (np.ptp(points, axis=0) > 0)
        self._root = None
        if size <= min(count / 20, 200):
            standard = (points - points.mean(axis=0)) / np.where(self.scale > 0, self.scale, np.inf)
            self._root = self.scale[:, None] * np.linalg.cholesky(
                standard.T @ standard / count + 1e-10 * np.eye(size)
            )

    def colour(self, white: np.ndarray) -> np.ndarray:
        """A whitened step as a step among the points."""
        return white * self.scale if self._root is None else white @ self._root.T

    def whiten(self, step: np.ndarray) -> np.ndarray:
        """The inverse of `colour`, with 0 for a coordinate that never moves."""
        free = self.scale > 0
        white = np.zeros_like(step)
        if self._root is None:
            white[:, free] = step[:, free] / self.scale[free]
        else:
            white[:, free] = np.linalg.solve(self._root[np.ix_(free, free)], step[:, free].T).T
        return white

    def force(self, gradient: np.ndarray) -> np.ndarray:
        """A gradient with respect to the whitened coordinates."""
        return gradient * self.scale if self._root is None else gradient @ self._root


def move(
    log_density: LogDensity, points: np.ndarray, metric: Metric, steps: int, rng: np.random.Generator
) -> tuple[np.ndarray, float]:
    """The points after `steps` steps of HMC, and the fraction of them that moved at all."""
    count, size = points.shape
    start, typical = points, 0.8 * size**-0.25
    level, gradient = log_density(points)
    with np.errstate(all="ignore"):
        for _ in range(steps):
            # A range of step sizes serves both narrow necks and the wide regions beyond the draws.
            step = typical * np.exp(rng.uniform(-1.0, 0.7, (count, 1)))
            momentum = rng.standard_normal((count, size))
            energy = np.square(momentum).sum(axis=1) / 2 - level
            trial, trial_gradient = points, gradient
            for leap in range(LEAPS):
                momentum = momentum + (1.0 if leap else 0.5) * step * metric.force(trial_gradient)
                trial = trial + step * metric.colour(momentum)
                trial_level, trial_gradient = log_density(trial)
            momentum = momentum + 0.5 * step * metric.force(trial_gradient)
            gain = energy - np.square(momentum).sum(axis=1) / 2 + trial_level
            accept = (np.log(rng.uniform(size=count)) < gain) & np.isfinite(trial_level)
            points = np.where(accept[:, None], trial, points)
            gradient = np.where(accept[:, None], trial_gradient, gradient)
            level = np.where(accept, trial_level, level)
            typical *= np.exp(1.5 * (accept.mean() - 0.7))
    return points, float((points != start).any(axis=1).mean())


def is_unseen(excess: np.ndarray, top_weight: float, pareto_k: float, r_eff: float) -> bool:
    """Whether more particles passed the draws' largest log ratio, by `excess`, than chance would send.

    For Pareto weights the target's mass past the largest is `top_weight / (1 - k)` times an exponential
    variable, so the count of particles there is geometric. A margin `m` thins it by `exp(-m (1 - k) / k)`.
    """
    shape = float(np.clip(pareto_k + 0.1, 0.35, 0.65))
    expected = (
        len(excess) * top_weight / (1 - shape) / np.sqrt(r_eff) * np.exp(-MARGINS * (1 - shape) / shape)
    )
    counts = (excess[:, None] > MARGINS).sum(axis=0)
    return bool(((expected / (1 + expected)) ** counts < FALSE_ALARM).any())
