"""Chains that advance side by side with one metric, and the record of where they have been."""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np

from bise_ppl._model.potential import CHAINS, TRANSITIONS, Potential
from bise_ppl.core import fisher, leapfrog


class History(NamedTuple):
    """Arrays `(transition, chain, ...)`."""

    points: np.ndarray
    gradients: np.ndarray
    log_density: np.ndarray
    diverging: np.ndarray

    @classmethod
    def joined(cls, parts: "list[History]") -> "History":
        """One history after another."""
        return cls(*(np.concatenate(field) for field in zip(*parts, strict=True)))

    def take(
        self, transitions: np.ndarray | slice = slice(None), chains: np.ndarray | slice = slice(None)
    ) -> "History":
        """A part of the history."""
        return History(*(field[transitions][:, chains] for field in self))

    def cloud(self) -> tuple[np.ndarray, np.ndarray]:
        """The points and their gradients, each `(point, coordinate)`."""
        size = self.points.shape[-1]
        return self.points.reshape(-1, size), self.gradients.reshape(-1, size)


@dataclass
class Chains:
    """Where the chains are, and how they move. `duration` is a trajectory's typical length in time."""

    potential: Potential
    rng: np.random.Generator
    points: np.ndarray
    metric: fisher.Normal
    step_sizes: np.ndarray
    # The coordinates in which a whole turn changes nothing. They are kept within half a turn of the mean.
    angles: np.ndarray
    duration: float = np.pi / 2
    # How many gradients have been taken, at all chains together.
    gradients: int = 0

    def log_density(self, points: np.ndarray) -> np.ndarray:
        """The log density at any number of points, taken a call's worth at a time to save memory."""
        self.gradients += len(points)
        parts = np.split(points, range(TRANSITIONS * CHAINS, len(points), TRANSITIONS * CHAINS))
        return np.concatenate([finite_at(self.potential, part)[0] for part in parts])

    def advance(self, most_steps: int, *, rate: float = 0.0, count: int = TRANSITIONS) -> History:
        """Make `count` transitions. At a positive `rate`, each chain adapts its own step size."""
        rng, shape = self.rng, (TRANSITIONS, CHAINS)
        # Random lengths break resonances, and an occasional short step gets a chain out of a narrow place.
        jitter = rng.uniform(size=shape) ** (1 / 3)
        typical = min(self.duration / (0.75 * np.median(self.step_sizes)), most_steps)
        num_steps = np.maximum(np.rint(typical * rng.uniform(0.7, 1.3, TRANSITIONS)), 1).astype(int)
        num_steps[count:] = 0
        momentum = rng.standard_normal((*shape, self.potential.size), np.float32)
        plan = leapfrog.Plan(
            restart=np.arange(TRANSITIONS) == 0,
            num_steps=num_steps,
            point=np.broadcast_to(self.points, momentum.shape),
            others={},
            momentum=momentum,
            jitter=jitter,
            tolerance=rng.exponential(size=shape),
        )
        # For all that is known here, a job will take half as many gradients again as it has taken.
        self.potential.reconsider(self.gradients / 2)
        root = leapfrog.root_of(self.metric.scale, self.metric.basis, self.metric.widths)
        self.step_sizes, made = self.potential.transitions(root, plan, self.step_sizes, rate)
        self.gradients += CHAINS * int(num_steps.sum() + 1)
        made = jax.tree.map(lambda field: field[:count], made)
        points = wrapped(made.state.point, self.angles, self.metric.mean)
        self.points = points[-1].astype(float)
        return History(points, made.state.gradient, made.state.log_density, made.diverging)


def wrapped(points: np.ndarray, angles: np.ndarray, centre: np.ndarray) -> np.ndarray:
    """`points`, with their `angles` turned to within half a turn of `centre`."""
    points = points.copy()
    points[..., angles] -= 2 * np.pi * np.rint((points[..., angles] - centre[angles]) / (2 * np.pi))
    return points


def finite_at(potential: Potential, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The log density and its gradient, with `-inf` for the first where either is not finite."""
    log_density, gradients = potential.at({}, points)
    usable = np.isfinite(log_density) & np.isfinite(gradients).all(axis=1)
    return np.where(usable, log_density, -np.inf), gradients
