"""The chains of a block of targets, and the record of where they have been."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from bise_ppl._model.potential import SLOT_WIDTH, Potential
from bise_ppl._routes.transport.modes import Modes
from bise_ppl._verdict.modes import MOST_LOG_STEP
from bise_ppl.core import fisher, hmc

# With 32 chains, the spread of the chains' means estimates a standard error to within about 13%, and needs no
# model of their autocorrelation.
CHAINS = SLOT_WIDTH
# The lengths of successive trajectories, as multiples of the typical length. They vary so that a chain does
# not keep returning to its start when a length matches the period of some coordinate. One pass through these
# lengths is called a *window*, and the chains are tuned after each window.
_LENGTHS = np.array([1.0, 0.75, 1.2, 0.9, 1.3, 0.7, 1.1, 0.85])
WINDOW = len(_LENGTHS)
# Each transition uses its chain's step size times the cube root of a uniform random number. This constant is
# the mean of that factor. The occasional short step gets a chain out of a narrow region.
_MEAN_JITTER = 0.75


class History(NamedTuple):
    """The states that the chains have visited, as arrays `(target, transition, chain, ...)`."""

    points: np.ndarray
    log_density: np.ndarray
    gradients: np.ndarray
    diverging: np.ndarray

    @classmethod
    def joined(cls, parts: "list[History]") -> "History":
        """Join histories end to end in time."""
        return cls(*(np.concatenate(field, axis=1) for field in zip(*parts, strict=True)))

    @property
    def length(self) -> int:
        """The number of transitions."""
        return self.points.shape[1]

    def take(self, rows: np.ndarray) -> "History":
        """The history of some targets."""
        return History(*(field[rows] for field in self))

    def during(self, transitions: np.ndarray | slice) -> "History":
        """Some of the transitions."""
        return History(*(field[:, transitions] for field in self))

    def of_chains(self, chains: np.ndarray) -> "History":
        """The history of the `chains` `(target, chain)`, which may repeat."""
        targets = np.arange(len(chains))[:, None]
        return History(*(field[targets, :, chains].swapaxes(1, 2) for field in self))

    def cloud(self) -> tuple[np.ndarray, np.ndarray]:
        """The points and their gradients, each `(target, point, coordinate)`."""
        shape = len(self.points), -1, self.points.shape[-1]
        return self.points.reshape(shape), self.gradients.reshape(shape)


@dataclass(frozen=True)
class Chains:
    """Where the chains of some targets are, and how they move.

    Attributes
    ----------
    rows
        The targets' positions in their block.
    angles
        A mask of the coordinates that have a period of 2π. They are kept within π of the mean.
    duration
        A trajectory's typical length in time, for each target.
    gradients
        How many gradients each target has taken, at all its chains together.
    scales
        The coordinates `(target, scale)` that set the scales of funnels. The chains also jump along them.
    modes
        The separate modes between which the chains jump, or None. If it is set, there is only one target.
    """

    rows: np.ndarray
    potential: Potential
    angles: np.ndarray
    state: hmc.State
    metric: fisher.Normal
    step_sizes: np.ndarray
    duration: np.ndarray
    gradients: np.ndarray
    scales: np.ndarray
    modes: Modes | None = None

    def take(self, rows: np.ndarray) -> "Chains":
        """The chains of some of the targets."""
        by_target = {
            name: getattr(self, name)[rows]
            for name in ("rows", "step_sizes", "duration", "gradients", "scales")
        }
        state = hmc.State(*(field[rows] for field in self.state))
        potential, metric = self.potential.take(rows), self.metric.take(rows)
        return replace(self, potential=potential, state=state, metric=metric, **by_target)

    def reordered(self, chains: np.ndarray) -> "Chains":
        """Keep the chains with the indices `chains` `(target, chain)`, in that order. An index may repeat."""
        step_sizes = np.take_along_axis(self.step_sizes, chains, axis=1)
        return replace(self, state=self.state.of_chains(chains), step_sizes=step_sizes)


def _scale_jump(chains: Chains, state: hmc.State, rng: np.random.Generator) -> hmc.State:
    """Propose a Cauchy draw for one of the `scales` of each chain, with a Metropolis test.

    The posterior of a log scale often has a long, flat tail. Trajectories that are tuned for the bulk enter
    that tail too seldom.
    """
    targets, chain = np.indices(state.log_density.shape)
    along = chains.scales[targets, rng.integers(chains.scales.shape[1], size=chain.shape)]
    centre, width = chains.metric.mean[targets, along], chains.metric.scale[targets, along]
    here, there = (state.points[targets, chain, along] - centre) / width, rng.standard_cauchy(chain.shape)
    points = state.points.copy()
    points[targets, chain, along] = centre + width * there
    proposal = hmc.state_at(chains.potential, points)
    log_ratio = proposal.log_density - state.log_density + np.log1p(there**2) - np.log1p(here**2)
    in_reach = np.maximum(np.abs(here), np.abs(there)) < np.maximum(MOST_LOG_STEP / width, 5)
    return proposal.where(in_reach & (log_ratio > -rng.exponential(size=chain.shape)), state)


def advance(
    chains: Chains, most_steps: int, rng: np.random.Generator, *, rate: float = 0.0
) -> tuple[Chains, History]:
    """Make one window of transitions.

    At a positive `rate`, each chain adapts its own step size. At 0 the step sizes are fixed, and each
    transition is followed by a jump between `modes` or along `scales`, if the chains have any.
    """
    potential, state, step_sizes = chains.potential, chains.state, chains.step_sizes
    typical = np.minimum(chains.duration / (_MEAN_JITTER * np.median(step_sizes, axis=1)), most_steps)
    lengths = _LENGTHS[:, None] * typical
    rounded = np.rint(lengths)
    num_steps = np.maximum(rounded, 1).astype(int)
    root, transitions = hmc.root_of(chains.metric), []
    for steps in num_steps:
        jitter = np.cbrt(rng.uniform(size=step_sizes.shape))
        state, info = hmc.transition(potential, root, state, steps, step_sizes * jitter, rng)
        if chains.angles.any():
            state = state._replace(points=wrapped(state.points, chains.angles, chains.metric.mean))
        transitions.append((*state, info.diverging))
        if rate:
            step_sizes = step_sizes * np.exp(rate * (info.acceptance - hmc.ACCEPTANCE))
        elif chains.modes is not None:
            state = chains.modes.jump(potential, state, rng)
        elif chains.scales.size:
            state = _scale_jump(chains, state, rng)
    gradients = chains.gradients + CHAINS * num_steps.sum(axis=0)
    history = History(*(np.stack(field, axis=1) for field in zip(*transitions, strict=True)))
    return replace(chains, state=state, step_sizes=step_sizes, gradients=gradients), history


def wrapped(points: np.ndarray, angles: np.ndarray, centre: np.ndarray) -> np.ndarray:
    """`points` `(target, point, coordinate)`, with their `angles` within half a turn of `centre`."""
    turns = np.rint((points - centre[:, None]) / (2 * np.pi)) * angles
    return (points - 2 * np.pi * turns).astype(points.dtype)
