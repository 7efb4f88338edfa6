"""Finding separate modes among one target's chains, and jumping between them so each gets its true share."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.sparse.csgraph import connected_components

from bise_ppl._model.potential import Potential
from bise_ppl.core import ascent, fisher, hmc

# The next three constants are judgements. If they cause a mode to be overlooked, the chains do not mix, and
# the verdict reports that.
# Two chains are apart if, in some coordinate, their means differ by this many times the sum of their sds.
APART = 2.0
# If the chains fall into more groups than this, we do not treat the groups as modes to jump between. The
# cause is then taken to be slow mixing or a rugged density.
MOST_GROUPS = 8
# A mode's normal approximation is refitted only if at least this many points lie in the mode.
_FEWEST_POINTS = 32


def _extents(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The interval that each chain of `points` `(..., transition, chain, coordinate)` covers."""
    mean, sd = points.mean(axis=-3, dtype=float), points.std(axis=-3, dtype=float)
    sd = np.maximum(sd, np.median(sd, axis=-2, keepdims=True) / 2)
    return mean - APART * sd, mean + APART * sd


def are_apart(points: np.ndarray) -> np.ndarray:
    """Whether any two chains of each target lie apart. `points` is as in a `History`."""
    low, high = _extents(points)
    return (low.max(axis=1) > high.min(axis=1)).any(axis=1)


def _separate(potential: Potential, metric: fisher.Normal, points: np.ndarray) -> np.ndarray:
    """Label the chains by mode. All get 0 if they form one group, or too many.

    Two groups are different modes only if the density dips between them, so a chain in a tail is no new mode.
    """
    low, high = _extents(points)
    overlap = (low[:, None] <= high).all(axis=-1)
    count, labels = connected_components(overlap & overlap.T, directed=False)
    if not 1 < count <= MOST_GROUPS:
        return np.zeros_like(labels)
    means = np.array([points[:, labels == label].mean(axis=(0, 1), dtype=float) for label in range(count)])
    first, second = np.triu_indices(count, 1)
    linked = np.zeros((count, count), bool)
    linked[first, second] = ~ascent.has_valley(potential, metric, means[None, first], means[None, second])[0]
    return connected_components(linked, directed=False)[1][labels]


def _fit(points: np.ndarray, gradients: np.ndarray, fallback: np.ndarray) -> fisher.Normal:
    points, gradients = (cloud.reshape(1, -1, cloud.shape[-1]) for cloud in (points, gradients))
    normal = fisher.fit(points, gradients, fallback)
    # The gradient of a log density has expectation zero. So a nonzero mean gradient at the points shows that
    # their mean is off, and we use it to correct that mean.
    correction = np.clip(normal.force(gradients.mean(axis=1, keepdims=True)), -1, 1)
    return replace(normal, mean=normal.colour(correction)[:, 0])


@dataclass(frozen=True)
class Modes:
    """A normal approximation to each mode of one target. `finders` counts the chains that found each."""

    normals: list[fisher.Normal]
    finders: np.ndarray

    @classmethod
    def among(
        cls, potential: Potential, metric: fisher.Normal, points: np.ndarray, gradients: np.ndarray
    ) -> "Modes | None":
        """The modes of `points` `(transition, chain, coordinate)`, or None if there is one, or too many."""
        labels = _separate(potential, metric, points)
        if not labels.any():
            return None
        groups = [labels == label for label in range(labels.max() + 1)]
        # A lagging chain that was replaced by a copy of another has that chain's history. Counting distinct
        # first points therefore counts only the chains that found the mode independently.
        finders = [len(np.unique(points[0, group], axis=0)) for group in groups]
        return cls(
            [_fit(points[:, group], gradients[:, group], metric.scale) for group in groups], np.array(finders)
        )

    def label(self, points: np.ndarray) -> np.ndarray:
        """The mode whose normal is densest at each of `points` `(..., coordinate)`."""
        cloud = points.reshape(1, -1, points.shape[-1])
        costs = [np.square(each.whiten(cloud)).sum(axis=-1) / 2 + each.log_volume for each in self.normals]
        return np.argmin(costs, axis=0).reshape(points.shape[:-1])

    def refitted(self, points: np.ndarray, gradients: np.ndarray) -> "Modes":
        """The same modes, each refitted to those of `points` that lie in it, if there are enough."""
        labels, normals = self.label(points), []
        for label, normal in enumerate(self.normals):
            own = labels == label
            enough = own.sum() >= _FEWEST_POINTS
            normals.append(_fit(points[own], gradients[own], normal.scale) if enough else normal)
        return replace(self, normals=normals)

    def centred(self, points: np.ndarray) -> np.ndarray:
        """Points less the means of their modes."""
        return points - np.concatenate([normal.mean for normal in self.normals])[self.label(points)]

    def jump(self, potential: Potential, state: hmc.State, rng: np.random.Generator) -> hmc.State:
        """Propose a jump of each chain to the same standardised point in another mode (Metropolis).

        The map from one mode to another is affine, and the map back is its inverse. So the move leaves the
        target invariant however poorly the normals fit, and a poor fit only makes jumps rare.
        """
        count, here = len(self.normals), self.label(state.points)
        there = (here + rng.integers(1, count, here.shape)) % count
        chain = np.arange(here.shape[1])
        white = np.concatenate([normal.whiten(state.points) for normal in self.normals])[here, chain]
        points = np.concatenate([normal.colour(white) for normal in self.normals])[there, chain]
        proposal = hmc.state_at(potential, points)
        volumes = np.concatenate([normal.log_volume for normal in self.normals])
        log_ratio = proposal.log_density - state.log_density + volumes[there] - volumes[here]
        accepted = (log_ratio > -rng.exponential(size=here.shape)) & (self.label(points) == there)
        # A quarter of the jumps are refused at random. Otherwise a chain would alternate for ever between two
        # equal modes.
        accepted &= rng.uniform(size=here.shape) < 0.75
        return proposal.where(accepted, state)
