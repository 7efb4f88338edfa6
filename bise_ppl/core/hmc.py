"""Hamiltonian moves for a cloud of particles."""

from collections.abc import Callable, Sequence

import numpy as np

# Points, momenta and step sizes to the points, momenta and log densities at the trajectories' ends.
Trajectory = Callable[[np.ndarray, np.ndarray, np.ndarray], Sequence[np.ndarray]]

LEAPFROG_STEPS = 8
# Above this many dimensions, the metric is diagonal.
FULL_METRIC = 200


class Metric:
    """The spread of `points`. `root` is a square root of their covariance, or its diagonal alone."""

    def __init__(self, points: np.ndarray) -> None:
        count, size = points.shape
        self.root = self.scale = points.std(axis=0) * (np.ptp(points, axis=0) > 0)
        if size <= min(count / 20, FULL_METRIC):
            standard = (points - points.mean(axis=0)) / np.where(self.scale > 0, self.scale, np.inf)
            correlation = standard.T @ standard / count + 1e-10 * np.eye(size)
            self.root = self.scale[:, None] * np.linalg.cholesky(correlation)
        elif size <= FULL_METRIC:
            self.root = np.diag(self.scale)

    def colour(self, white: np.ndarray) -> np.ndarray:
        """A whitened step as a step among the points."""
        return white * self.root if self.root.ndim == 1 else white @ self.root.T

    def whiten(self, step: np.ndarray) -> np.ndarray:
        """The inverse of `colour`, with 0 for a coordinate that never moves."""
        free = self.scale > 0
        white = np.zeros_like(step)
        if self.root.ndim == 1:
            white[:, free] = step[:, free] / self.root[free]
        else:
            white[:, free] = np.linalg.solve(self.root[np.ix_(free, free)], step[:, free].T).T
        return white

    def force(self, gradient: np.ndarray) -> np.ndarray:
        """A gradient with respect to the whitened coordinates."""
        return gradient * self.root if self.root.ndim == 1 else gradient @ self.root


def move(
    trajectory: Trajectory, points: np.ndarray, log_density: np.ndarray, steps: int, rng: np.random.Generator
) -> tuple[np.ndarray, float]:
    """`points`, of the given `log_density`, after `steps` steps of HMC, and the share that moved at all."""
    start, count, step_size = points, len(points), 0.8 * points.shape[1] ** -0.25
    with np.errstate(all="ignore"):
        for _ in range(steps):
            # A range of step sizes serves both narrow necks and the wide regions beyond the draws.
            step = step_size * np.exp(rng.uniform(-1.0, 0.7, count))
            momentum = rng.standard_normal(points.shape)
            proposal, final, proposed = trajectory(points, momentum, step)
            log_ratio = proposed - log_density + (np.square(momentum) - np.square(final)).sum(axis=1) / 2
            accept = (np.log(rng.uniform(size=count)) < log_ratio) & np.isfinite(proposed)
            points = np.where(accept[:, None], proposal, points)
            log_density = np.where(accept, proposed, log_density)
            step_size *= np.exp(1.5 * (accept.mean() - 0.7))
    return points, float((points != start).any(axis=1).mean())
