"""The probe's jumps, to mass that no gradient leads to: a spike in a prior, or a plateau in a likelihood."""

from typing import NamedTuple

import numpy as np

from bise_ppl._jaxpr.compiled import evaluate
from bise_ppl._model.density import Density, Draws
from bise_ppl._model.program import Program
from bise_ppl._model.space import Space
from bise_ppl.core import jumps

# At least this many particles vary the same coordinate, so that no single one decides.
FEWEST_FOR_A_COORDINATE = 8
# Only this many of a mixture's components are tried, the narrowest first.
MOST_PEAKS = 4


class Scouts(NamedTuple):
    """`points` is `(particle, copy, coordinate)`: each particle, then copies that differ in its `coordinate`.

    `log_proposal` is `(particle, copy)`: the density from which that coordinate was drawn.
    """

    points: np.ndarray
    log_proposal: np.ndarray
    coordinate: np.ndarray


def _coordinates(space: Space, names: list[str]) -> np.ndarray:
    """Which coordinates belong to the sites `names`."""
    return (
        space.flatten({name: np.full((1, *shape), name in names) for name, shape in space.shapes.items()})[0]
        > 0
    )


def _in_turn(space: Space, names: list[str], movable: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A random coordinate of each site in turn, so that a large site does not crowd out a small one."""
    turn = np.full(len(movable), np.inf)
    for name in names:
        own = _coordinates(space, [name]) & movable
        turn[own] = rng.permutation(own.sum())
    return np.argsort(turn, kind="stable")[: np.isfinite(turn).sum()]


def _peaks(space: Space, target: Program, names: list[str], particles: Draws, memory: float) -> np.ndarray:
    """Where a spike may lie, `(particle, coordinate, peak)`: at 0, or at a mean of a mixture's component."""
    keys = [key for key in target.graph.keys("peaks") if key[1] in names and key[1] not in target.resized]
    means = {name: value for (_, name), value in evaluate(target.graph, keys, particles, memory).items()}
    mixed = _coordinates(space, list(means))
    peaks = [np.zeros((len(particles[names[0]]), len(mixed)))]
    for at in range(min(max((value.shape[-1] for value in means.values()), default=0), MOST_PEAKS)):
        moved = {name: value[..., at % value.shape[-1]] for name, value in means.items()}
        points = space.unconstrain({**particles, **moved}, memory)
        peaks.append(np.where(mixed & np.isfinite(points), points, 0.0))
    return np.stack(peaks, axis=-1)


def send(
    space: Space,
    target: Program,
    changed: Density,
    particles: Draws,
    start: np.ndarray,
    sd: np.ndarray,
    count: int,
    rng: np.random.Generator,
    memory: float,
) -> Scouts | None:
    """`count` scouts for each particle, in the sites that the `changed` terms read, if any."""
    reached = {name for term in changed.values() for name in term.graph.reads(term.key)} - set(
        space.program.angles
    )
    names = [name for name in space.free if name in reached]
    chosen = _in_turn(space, names, sd > 0, rng)[: len(start) // FEWEST_FOR_A_COORDINATE]
    if not len(chosen):
        return None
    each, own = np.arange(len(start)), np.resize(chosen, len(start))
    peaks = _peaks(space, target, names, particles, memory)[each, own]
    tried, log_proposal = jumps.propose(start[each, own], start.mean(axis=0)[own], sd[own], peaks, count, rng)
    points = np.repeat(start[:, None], count + 1, axis=1)
    points[each, :, own] = tried
    return Scouts(points, log_proposal, own)
