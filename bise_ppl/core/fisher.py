"""The normal distribution whose scores best match a cloud of points and their gradients.

Its covariance is the geometric mean of the points' covariance and the inverse of the gradients' (nutpie's
metric, which minimises a Fisher divergence). For a normal target that is exact wherever the points lie. So
the draws of another posterior, with the target's gradients at them, already give the target's metric.

Clouds are `(target, point, coordinate)`, and each target gets a normal of its own.
"""

from dataclasses import dataclass

import numpy as np

# Up to FULL_METRIC coordinates, the covariance is a dense matrix. With more, it is diagonal apart from
# MOST_RANK directions, so that applying it never costs more than a dense matrix of size FULL_METRIC.
FULL_METRIC, MOST_RANK = 200, 128
# An outlier is pulled in to this many times the points' median distance from the centre. With more than a few
# coordinates no normal draw lies that far out, so a normal cloud is left almost as it is.
_FARTHEST = 4.0
# Medians are taken over a subsample of about this many points, which estimates a scale to within 15%.
_FOR_MEDIANS = 64


@dataclass(frozen=True)
class Normal:
    """A normal distribution for each target.

    A standard normal vector is stretched by `widths` along the orthonormal columns of `basis`, multiplied by
    `scale` and added to `mean`. A coordinate whose `scale` is 0 never moves.
    """

    mean: np.ndarray
    scale: np.ndarray
    basis: np.ndarray
    widths: np.ndarray

    def take(self, rows: np.ndarray) -> "Normal":
        """The normals of some targets."""
        return Normal(self.mean[rows], self.scale[rows], self.basis[rows], self.widths[rows])

    def _stretched(self, vectors: np.ndarray, widths: np.ndarray) -> np.ndarray:
        return vectors + vectors @ self.basis @ (self.basis * (widths - 1)[:, None]).mT

    def whiten(self, points: np.ndarray) -> np.ndarray:
        """`points` in whitened coordinates, in which this distribution is a standard normal."""
        unit = np.where(self.scale > 0, self.scale, np.inf)
        return self._stretched((points - self.mean[:, None]) / unit[:, None], 1 / self.widths)

    def step(self, white: np.ndarray) -> np.ndarray:
        """Convert a step from whitened coordinates to the original ones."""
        return self.scale[:, None] * self._stretched(white, self.widths)

    def colour(self, white: np.ndarray) -> np.ndarray:
        """The inverse of `whiten`."""
        return self.mean[:, None] + self.step(white)

    def force(self, gradients: np.ndarray) -> np.ndarray:
        """Gradients with respect to the whitened coordinates."""
        return self._stretched(self.scale[:, None] * gradients, self.widths)

    @property
    def moving(self) -> np.ndarray:
        """The coordinates that move in some target."""
        return (self.scale > 0).any(axis=0)

    @property
    def log_volume(self) -> np.ndarray:
        """The log determinant of the square root of each target's covariance, over the moving coordinates."""
        return np.log(np.where(self.scale > 0, self.scale, 1.0)).sum(axis=1) + np.log(self.widths).sum(axis=1)


def of_points(points: np.ndarray) -> Normal:
    """The normal with the mean and covariance of `points`, or with their variances if they are too few."""
    targets, count, size = points.shape
    mean, scale = points.mean(axis=1, dtype=float), points.std(axis=1, dtype=float)
    scale *= np.ptp(points, axis=1) > 0
    plain = Normal(mean, scale, np.zeros((targets, size, 0)), np.ones((targets, 0)))
    # The full covariance is used only with at least 20 points for each coordinate. Even then, chance widens
    # or narrows a direction by up to 22%.
    if size > min(count / 20, FULL_METRIC):
        return plain
    standard = plain.whiten(points)
    variances, basis = np.linalg.eigh(standard.mT @ standard / count + np.eye(size) * (scale == 0)[:, None])
    return Normal(mean, scale, basis, np.sqrt(np.maximum(variances, 1e-10)))


def median(values: np.ndarray) -> np.ndarray:
    """The upper median along the second axis, which is kept. Sorting short rows beats `np.median`."""
    ordered = np.ascontiguousarray(np.moveaxis(values, 1, -1))
    return np.sort(ordered, axis=-1)[..., values.shape[1] // 2][:, None]


def tamed(*clouds: np.ndarray) -> list[np.ndarray]:
    """The clouds, centred, with each point that is an outlier in any of them pulled towards the centre.

    A point shrinks by the same factor in every cloud, so a linear relation between the clouds survives.
    """
    weights = np.ones(clouds[0].shape[:2])
    for cloud in clouds:
        sample = cloud[:, :: max(1, cloud.shape[1] // _FOR_MEDIANS)]
        centre = median(sample)
        unit = median(np.abs(sample - centre))
        standard = (cloud - centre) / np.where(unit > 0, unit, np.inf)
        distance = np.sqrt(np.einsum("tpd,tpd->tp", standard, standard)) + 1e-12
        weights = np.minimum(weights, _FARTHEST * median(distance) / distance)
    shares = (weights**2 / np.sum(weights**2, axis=1, keepdims=True))[:, None]
    return [(cloud - shares @ cloud) * weights[..., None] for cloud in clouds]


def spread_of(cloud: np.ndarray) -> np.ndarray:
    """The root mean square `(target, coordinate)` of a centred cloud."""
    return np.sqrt(np.einsum("tpd,tpd->td", cloud, cloud) / cloud.shape[1])


def leading_directions(cloud: np.ndarray, count: int) -> np.ndarray:
    """About the first `count` principal directions of a centred cloud, by subspace iteration."""
    basis = cloud.mT @ np.random.default_rng(0).standard_normal((cloud.shape[1], count))
    for _ in range(2):
        basis = cloud.mT @ (cloud @ np.linalg.qr(basis).Q)
    return np.linalg.qr(basis).Q


def _powers(matrix: np.ndarray, *exponents: float) -> list[np.ndarray]:
    values, vectors = np.linalg.eigh(matrix)
    values = np.maximum(values, 1e-16 * values[:, -1:])[:, None]
    return [vectors * values**exponent @ vectors.mT for exponent in exponents]


def _axes(points: np.ndarray, gradients: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The directions in which centred, scaled clouds show a width other than 1, and those widths."""
    count, size = points.shape[1:]
    variance, subspace = np.median(spread_of(points), axis=1) ** 2, np.eye(size)
    if size > FULL_METRIC:
        # The principal directions of the points are the target's wide directions, and those of the gradients
        # are its narrow directions. Half of the subspace comes from each.
        both = [leading_directions(cloud, MOST_RANK // 2) for cloud in (points, gradients)]
        subspace = np.linalg.qr(np.concatenate(both, axis=-1)).Q
        points, gradients = points @ subspace, gradients @ subspace
    # The ridge added to both covariances, and the threshold `clear` under which a width counts as noise, were
    # set by trial on `benchmarks.transport`. Both vanish as the number of points grows.
    crowding = subspace.shape[-1] / count
    ridge = (0.1 * crowding**2 + 1e-9) * np.minimum(1.0, variance) + 1e-100
    ridge = ridge[:, None, None] * np.eye(subspace.shape[-1])
    spread, curvature = (cloud.mT @ cloud / count + ridge for cloud in (points, gradients))
    half, inverse = _powers(curvature, 0.5, -0.5)
    (middle,) = _powers(half @ spread @ half, 0.5)
    variances, vectors = np.linalg.eigh(inverse @ middle @ inverse)
    variances = np.clip(variances, 1e-10, 1e10)
    clear = np.abs(np.log(variances)) > np.sqrt(crowding)
    kept = np.argsort(~clear, axis=1, kind="stable")[:, : clear.sum(axis=1).max()]
    widths = np.take_along_axis(np.where(clear, np.sqrt(variances), 1.0), kept, axis=1)
    return subspace @ np.take_along_axis(vectors, kept[:, None], axis=2), widths


def fit(points: np.ndarray, gradients: np.ndarray, fallback: np.ndarray) -> Normal:
    """The normal fitted to `points` and their `gradients`.

    `fallback` is the scale of a coordinate in which the points do not vary. A `fallback` of 0 holds the
    coordinate fixed.
    """
    moving = (fallback > 0).any(axis=0)
    steps, pulls = tamed(
        *(np.compress(moving, cloud, axis=-1).astype(float) for cloud in (points, gradients))
    )
    spread, curvature = spread_of(steps), spread_of(pulls)
    # A constant gradient, as in a flat density between two bounds, says nothing about the width. Such a
    # coordinate takes its scale from the spread of the points alone.
    informative = curvature * spread > 1e-6
    with np.errstate(all="ignore"):
        own = np.where(informative, np.sqrt(spread / curvature), spread)
    own = np.where((own > 0) & np.isfinite(own), own, fallback[:, moving])
    directions, widths = _axes(steps * (informative / own)[:, None], pulls * (informative * own)[:, None])
    scale, basis = np.zeros(fallback.shape), np.zeros((*fallback.shape, widths.shape[1]))
    scale[:, moving], basis[:, moving] = own, directions
    return Normal(points.mean(axis=1, dtype=float), scale, basis, widths)
