"""Separate modes among the chains, and jumps between them that give each its share of the target."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.sparse.csgraph import connected_components

from bise_ppl._routes.transport.chains import Chains, History
from bise_ppl.core import fisher

# Chains are apart if, in some coordinate, their means differ by this many times the sum of their sds.
APART = 2.0
# More groups than this are no modes to jump between, but chains that mix slowly or a rugged density.
MOST_GROUPS = 8
# In nats: how far the density must dip between two groups.
VALLEY = 0.5


def _overlapping(points: np.ndarray) -> np.ndarray:
    """A label for each chain of `points` `(transition, chain, coordinate)`, equal where they overlap."""
    mean, sd = points.mean(axis=0, dtype=float), points.std(axis=0, dtype=float)
    sd = np.maximum(sd, np.median(sd, axis=0) / 2)
    near = [
        (np.abs(mean - own) <= APART * (sd + width)).all(axis=1) for own, width in zip(mean, sd, strict=True)
    ]
    return connected_components(np.array(near), directed=False)[1]


def _separate(chains: Chains, points: np.ndarray) -> np.ndarray:
    """A label for each chain, equal unless a valley lies between them. A chain in a tail is in no valley."""
    labels = _overlapping(points)
    count = labels.max() + 1
    if not 1 < count <= MOST_GROUPS:
        return np.zeros_like(labels)
    means = np.array([points[:, labels == label].mean(axis=(0, 1), dtype=float) for label in range(count)])
    first, second = np.triu_indices(count, 1)
    lines = np.linspace(means[first], means[second], 9)
    heights = chains.log_density(lines.reshape(-1, lines.shape[-1])).reshape(lines.shape[:2])
    linked = np.zeros((count, count), bool)
    linked[first, second] = heights[1:-1].min(axis=0) > heights[[0, -1]].min(axis=0) - VALLEY
    return connected_components(linked, directed=False)[1][labels]


def _fit(points: np.ndarray, gradients: np.ndarray, fallback: np.ndarray) -> fisher.Normal:
    normal = fisher.fit(points, gradients, fallback)
    # The mean gradient is zero in truth, so what is left of it corrects the mean of a few points.
    return replace(normal, mean=normal.colour(np.clip(normal.force(gradients.mean(axis=0)), -1, 1)))


@dataclass(frozen=True)
class Modes:
    """A normal for each mode, and how many chains found it by themselves."""

    normals: list[fisher.Normal]
    finders: np.ndarray

    @classmethod
    def among(cls, chains: Chains, history: History) -> "Modes | None":
        """The modes in which the chains lie, or None if there is one, or too many."""
        labels = _separate(chains, history.points)
        if not labels.any():
            return None
        parts = [history.take(chains=labels == label) for label in range(labels.max() + 1)]
        # A chain that was replaced has the history of the one that it was copied from.
        finders = [len(np.unique(part.log_density[0])) for part in parts]
        return cls([_fit(*part.cloud(), chains.metric.scale) for part in parts], np.array(finders))

    def label(self, points: np.ndarray) -> np.ndarray:
        """The mode whose normal is densest at each point."""
        costs = [np.square(each.whiten(points)).sum(axis=-1) / 2 + each.log_volume for each in self.normals]
        return np.argmin(costs, axis=0)

    def refitted(self, points: np.ndarray, gradients: np.ndarray) -> "Modes":
        """The same modes, each fitted anew if enough of a cloud lies in it."""
        labels = self.label(points)
        normals = [
            _fit(points[own], gradients[own], normal.scale) if (own := labels == at).sum() >= 32 else normal
            for at, normal in enumerate(self.normals)
        ]
        return replace(self, normals=normals)

    def centred(self, points: np.ndarray) -> np.ndarray:
        """Points less the means of their modes."""
        return points - np.array([normal.mean for normal in self.normals])[self.label(points)]

    def jump(self, chains: Chains, log_density: np.ndarray) -> None:
        """Offer each chain the matching point of another mode, under a Metropolis test.

        The map from one mode to another is affine, and the map back is its inverse. So the move leaves the
        target as it is however poorly the normals fit, and a poor fit only makes jumps rare.
        """
        count, here = len(self.normals), self.label(chains.points)
        there, each = (here + chains.rng.integers(1, count, len(here))) % count, np.arange(len(here))
        white = np.array([normal.whiten(chains.points) for normal in self.normals])[here, each]
        proposal = np.array([normal.colour(white) for normal in self.normals])[there, each]
        volumes = np.array([normal.log_volume for normal in self.normals])
        log_ratio = chains.log_density(proposal) - log_density + volumes[there] - volumes[here]
        accept = (log_ratio > -chains.rng.exponential(size=len(here))) & (self.label(proposal) == there)
        # Between two equal modes a chain would otherwise alternate for ever.
        accept &= chains.rng.uniform(size=len(here)) < 0.75
        chains.points = np.where(accept[:, None], proposal, chains.points)
