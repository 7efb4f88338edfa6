"""The normal distribution whose scores best match a cloud of points and their gradients.

Its covariance is the geometric mean of the points' covariance and the inverse of the gradients' (nutpie's
metric, which minimises a Fisher divergence). For a normal target that is exact wherever the points lie, so
the draws of another posterior already give this one's metric.
"""

from dataclasses import dataclass

import numpy as np

from bise_ppl.core.hmc import FULL_METRIC
from bise_ppl.core.leapfrog import MOST_RANK

# A point, or its gradient, counts as if it lay at most this many times the median distance from the centre.
_FARTHEST = 4.0


@dataclass(frozen=True)
class Normal:
    """A normal of root `diag(scale)`, times `widths` along the orthonormal columns of `basis`.

    A coordinate whose `scale` is 0 never moves.
    """

    mean: np.ndarray
    scale: np.ndarray
    basis: np.ndarray
    widths: np.ndarray

    def _stretched(self, vectors: np.ndarray, widths: np.ndarray) -> np.ndarray:
        return vectors + vectors @ self.basis * (widths - 1) @ self.basis.T

    def whiten(self, points: np.ndarray) -> np.ndarray:
        """Points as standard normal ones."""
        scaled = (points - self.mean) / np.where(self.scale > 0, self.scale, np.inf)
        return self._stretched(scaled, 1 / self.widths)

    def colour(self, white: np.ndarray) -> np.ndarray:
        """The inverse of `whiten`."""
        return self.mean + self.scale * self._stretched(white, self.widths)

    def force(self, gradients: np.ndarray) -> np.ndarray:
        """Gradients with respect to the whitened coordinates."""
        return self._stretched(self.scale * gradients, self.widths)

    @property
    def log_volume(self) -> float:
        """The log determinant of the root."""
        return float(np.log(self.scale[self.scale > 0]).sum() + np.log(self.widths).sum())


def tamed(*clouds: np.ndarray) -> list[np.ndarray]:
    """Clouds `(point, coordinate)`, centred, with the points that are outliers in any of them drawn in.

    All are treated alike, so a linear relation between them survives.
    """
    weights = np.ones(len(clouds[0]))
    for cloud in clouds:
        sample = cloud[:: max(1, len(cloud) // 64)]
        centre = np.median(sample, axis=0)
        unit = np.median(np.abs(sample - centre), axis=0)
        distance = np.linalg.norm((cloud - centre) / np.where(unit > 0, unit, np.inf), axis=1) + 1e-12
        weights = np.minimum(weights, _FARTHEST * np.median(distance) / distance)
    return [(cloud - weights**2 @ cloud / (weights @ weights)) * weights[:, None] for cloud in clouds]


def leading_directions(cloud: np.ndarray, count: int) -> np.ndarray:
    """About the first `count` principal directions of a centred cloud, by subspace iteration."""
    basis = cloud.T @ np.random.default_rng(0).standard_normal((len(cloud), count))
    for _ in range(2):
        basis = cloud.T @ (cloud @ np.linalg.qr(basis)[0])
    return np.linalg.qr(basis)[0]


def _power(matrix: np.ndarray, exponent: float) -> np.ndarray:
    values, vectors = np.linalg.eigh(matrix)
    return vectors * np.maximum(values, 1e-16 * values[-1]) ** exponent @ vectors.T


def _axes(points: np.ndarray, gradients: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The directions in which centred, scaled clouds show a width other than 1, and those widths."""
    count, size = points.shape
    space = np.eye(size) if size <= FULL_METRIC else None
    if space is None:
        # The points show the wide directions, and the gradients the narrow ones.
        both = [leading_directions(cloud, MOST_RANK // 2) for cloud in (points, gradients)]
        space = np.linalg.qr(np.concatenate(both, axis=1))[0]
    # The ridge and the noise level are by trial on the transport benchmark. Both vanish with many points.
    crowding = space.shape[1] / count
    ridge = (0.1 * crowding**2 + 1e-9) * min(1.0, np.median(points.var(axis=0))) + 1e-100
    spread, curvature = (
        part.T @ part / count + ridge * np.eye(part.shape[1]) for part in (points @ space, gradients @ space)
    )
    half, inverse = _power(curvature, 0.5), _power(curvature, -0.5)
    variances, vectors = np.linalg.eigh(inverse @ _power(half @ spread @ half, 0.5) @ inverse)
    variances = np.clip(variances, 1e-10, 1e10)
    clear = np.abs(np.log(variances)) > np.sqrt(crowding)
    return space @ vectors[:, clear], np.sqrt(variances[clear])


def fit(points: np.ndarray, gradients: np.ndarray, fallback: np.ndarray) -> Normal:
    """The normal for `points`. `fallback` is the scale where they do not vary, and 0 holds a coordinate."""
    moving = fallback > 0
    steps, pulls = tamed(points[:, moving].astype(float), gradients[:, moving].astype(float))
    spread, curvature = steps.std(axis=0), pulls.std(axis=0)
    with np.errstate(all="ignore"):
        # A constant gradient, as between two walls, says nothing of the width.
        own = np.where(curvature * spread > 1e-6, np.sqrt(spread / curvature), spread)
    own = np.where((own > 0) & np.isfinite(own), own, fallback[moving])
    informative = curvature * spread > 1e-6
    directions, widths = _axes(steps / own * informative, pulls * own * informative)
    scale, basis = np.zeros(len(moving)), np.zeros((len(moving), len(widths)))
    scale[moving], basis[moving] = own, directions
    return Normal(points.mean(axis=0, dtype=float), scale, basis, widths)
