"""The probe's jumps, to mass that no gradient leads to: a spike in the prior, or a plateau in the likelihood.

A particle's scouts are copies of it in which one value is drawn afresh from the target's prior. Picking the
particle or a scout by its weight is a step that leaves the target as it is (iterated sampling importance
resampling). So the chance of picking one beyond the draws' reach is, on average, at most the mass there.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy.special import softmax

from bise_ppl._model import density
from bise_ppl._model.density import Density, Draws
from bise_ppl._model.redraw import redraw
from bise_ppl._model.space import Space
from bise_ppl._pool.table import take
from bise_ppl._workflows.targets import Block

# At least this many particles vary the same value, so that no single one decides.
FEWEST_IN_PARTY = 8


@dataclass(frozen=True)
class Scouts:
    """`draws` holds each particle and then its scouts. The particles of one `party` vary the same value.

    `log_prior` is `(particle, copy)`: the density from which that value was drawn.
    """

    draws: Draws
    log_prior: np.ndarray
    party: np.ndarray

    def chances(self, log_target: np.ndarray) -> np.ndarray:
        """The chance `(particle, copy)` that a particle ends at each of its copies."""
        log_weight = log_target.reshape(self.log_prior.shape) - self.log_prior
        # A particle that its prior could not have drawn stays where it is.
        log_weight[~np.isfinite(log_weight[:, 0])] = np.log(np.arange(log_weight.shape[1]) == 0)
        return softmax(np.where(np.isfinite(log_weight), log_weight, -np.inf), axis=1)


def _in_turn(events: dict[str, tuple[int, ...]], rng: np.random.Generator) -> Iterator[tuple[str, tuple]]:
    """A random event of each site in turn, so that a large site does not crowd out a small one."""
    orders = {name: rng.permutation(np.prod(shape, dtype=int)) for name, shape in events.items()}
    for turn in range(max(map(len, orders.values()), default=0)):
        for name in (name for name, order in orders.items() if turn < len(order)):
            yield name, np.unravel_index(orders[name][turn], events[name])


def send(
    space: Space,
    target: Block,
    common: Density,
    particles: Draws,
    count: int,
    memory: float,
    rng: np.random.Generator,
) -> Scouts | None:
    """`count` scouts for each particle, in the sites that the change reaches. None if it reaches none."""
    changed = density.difference(target.density, common).values()
    names = [name for name in space.free if any(name in term.graph.reads(term.key) for term in changed)]
    size = len(next(iter(particles.values())))
    copies = np.arange(size * (count + 1)).reshape(size, -1)
    draws = take(particles, copies.ravel() // (count + 1))
    fresh = redraw(target.program, names, draws, memory, rng) if names else {}
    events = {name: site.new.shape[1:] for name, site in fresh.items()}
    chosen = list(itertools.islice(_in_turn(events, rng), size // FEWEST_IN_PARTY))
    if not chosen:
        return None
    party, log_prior = np.arange(size) % len(chosen), np.empty(copies.shape)
    for number, (name, event) in enumerate(chosen):
        own = party == number
        stay, jump = (copies[own, 0], *event), (copies[own, 1:], *event)
        draws[name][jump] = fresh[name].value[jump]
        log_prior[own, 0], log_prior[own, 1:] = fresh[name].old[stay], fresh[name].new[jump]
    return Scouts(draws, log_prior, party)
