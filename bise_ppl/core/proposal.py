"""Densities that are fitted to draws, can be sampled, and integrate to one."""

from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr

# With more coordinates than this, a few thousand draws say little about the correlations, so the proposal
# leaves the correlations out.
MOST_CORRELATED = 1000
# Each margin is a piecewise linear map of a normal, with knots at one of these sets of normal scores. Each
# knot adds about `coordinates / (2 draws)` nats of noise, so held-out draws choose among the sets. The first
# set leaves the margins normal.
_KNOTS = (np.array([-1.0, 1.0]), np.linspace(-2.1, 2.1, 7), np.linspace(-2.4, 2.4, 13))
_FOLDS = 4


def _covariance(points: np.ndarray) -> np.ndarray:
    """The covariance of centred points, with its eigenvalues found out of sample (Lam, 2016).

    The sample covariance of 200 independent coordinates from 2,000 draws is 5 nats from the truth.
    """
    total = np.zeros((points.shape[1],) * 2)
    for held in np.array_split(np.arange(len(points)), min(_FOLDS, len(points))):
        rest = np.delete(points, held, axis=0)
        vectors = np.linalg.eigh(rest.T @ rest)[1]
        total += vectors * np.square(points[held] @ vectors).sum(axis=0) @ vectors.T
    return total / len(points)


@dataclass(frozen=True)
class _Margins:
    """Independent coordinates, each a piecewise linear map of a normal that takes `knots` to `values`."""

    knots: np.ndarray
    values: np.ndarray

    @classmethod
    def fit(cls, points: np.ndarray, knots: np.ndarray) -> "_Margins":
        if len(knots) == 2:
            values = points.mean(axis=0) + knots[:, None] * points.std(axis=0)
        else:
            values = np.quantile(points, ndtr(knots), axis=0)
        # A chain that repeats a draw can make two quantiles equal. A tiny slope is added so that the map
        # stays strictly increasing.
        return cls(knots, values + 1e-6 * knots[:, None])

    @property
    def _slopes(self) -> np.ndarray:
        return np.diff(self.values, axis=0) / np.diff(self.knots)[:, None]

    def sample(self, count: int, rng: np.random.Generator) -> np.ndarray:
        scores = rng.standard_normal((count, self.values.shape[1]))
        piece, column = np.searchsorted(self.knots[1:-1], scores), np.arange(scores.shape[1])
        return self.values[piece, column] + self._slopes[piece, column] * (scores - self.knots[piece])

    def log_density(self, points: np.ndarray) -> np.ndarray:
        piece, column = np.zeros(points.shape, np.int8), np.arange(points.shape[1])
        for inner in self.values[1:-1]:
            piece += points > inner
        slopes = self._slopes[piece, column]
        scores = self.knots[piece] + (points - self.values[piece, column]) / slopes
        return -np.sum(np.square(scores) / 2 + np.log(slopes * np.sqrt(2 * np.pi)), axis=1)


@dataclass(frozen=True)
class WarpedNormal:
    """A normal whose whitened coordinates are each bent to follow their draws' skew and tails.

    `root` is the symmetric square root of the correlation matrix, or None where correlations are left out. Of
    all the ways to whiten, it mixes the coordinates least, and so best keeps the skew that each has by
    itself.
    """

    mean: np.ndarray
    scale: np.ndarray
    root: np.ndarray | None
    margins: _Margins

    @classmethod
    def fit(cls, points: np.ndarray) -> "WarpedNormal":
        """The density fitted to `points`, `(draw, coordinate)`."""
        mean, scale, root = points.mean(axis=0), points.std(axis=0), None
        white = (points - mean) / scale
        if 1 < points.shape[1] <= MOST_CORRELATED:
            variances, vectors = np.linalg.eigh(_covariance(white))
            root = vectors * np.sqrt(np.maximum(variances, 1e-12)) @ vectors.T
            white = np.linalg.solve(root, white.T).T
        held, rest = np.split(white, [len(white) // _FOLDS])
        knots = max(_KNOTS, key=lambda knots: _Margins.fit(rest, knots).log_density(held).sum())
        return cls(mean, scale, root, _Margins.fit(white, knots))

    def sample(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Independent points."""
        white = self.margins.sample(count, rng)
        return self.mean + self.scale * (white if self.root is None else white @ self.root)

    def log_density(self, points: np.ndarray) -> np.ndarray:
        """The normalised log density at each point."""
        white, log_det = (points - self.mean) / self.scale, np.log(self.scale).sum()
        if self.root is not None:
            white, log_det = np.linalg.solve(self.root, white.T).T, log_det + np.linalg.slogdet(self.root)[1]
        return self.margins.log_density(white) - log_det


@dataclass(frozen=True)
class Frequencies:
    """Independent discrete coordinates, each with the frequencies that it has in `draws`."""

    draws: np.ndarray

    def sample(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Independent points."""
        rows = rng.integers(len(self.draws), size=(count, self.draws.shape[1]))
        return np.take_along_axis(self.draws, rows, axis=0)

    def log_density(self, points: np.ndarray) -> np.ndarray:
        """The log probability of each point, which is `-inf` at a value that the draws never took."""
        total = np.zeros(len(points))
        for seen, values in zip(np.sort(self.draws, axis=0).T, points.T, strict=True):
            counts = np.searchsorted(seen, values, "right") - np.searchsorted(seen, values, "left")
            with np.errstate(divide="ignore"):
                total += np.log(counts / len(seen))
        return total
