"""Rule 5 for many targets: the probe looks at a few, and they vouch for the rest."""

import functools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from bise_ppl._targets.problem import Chain
from bise_ppl._verdict.probe import Sighting

# Bisection stops within this part of a chain's length, so its cost does not grow with a grid's fineness.
_RESOLUTION = 64
# As many as lie on both sides of one gap between runs.
WEAKEST = 2

Look = Callable[[int], Sighting]
Stretches = Iterator[tuple[np.ndarray, Sighting]]


def vouch(chains: Sequence[Chain], ess_of: Callable[[np.ndarray], np.ndarray], look: Look) -> Stretches:
    """The targets of some chains in stretches, each with what the probe found for it.

    Between runs, each side has been explored already. So there the few weakest chains are probed first, and
    if they pass they vouch for the others.
    """
    look = functools.cache(look)
    inner = sorted(
        (chain for chain in chains if chain.between_runs), key=lambda chain: ess_of(chain.targets).min()
    )
    weakest, others = inner[:WEAKEST], inner[WEAKEST:]
    sightings = []
    for chain in weakest:
        for targets, sighting in _vouch_along(chain, ess_of(chain.targets), look):
            sightings.append(sighting)
            yield targets, sighting
    if all(sighting.complete and not sighting.fault for sighting in sightings):
        yield from ((chain.targets, Sighting(complete=True)) for chain in others)
        others = []
    for chain in [*others, *(chain for chain in chains if not chain.between_runs)]:
        yield from _vouch_along(chain, ess_of(chain.targets), look)


def _vouch_along(chain: Chain, ess: np.ndarray, look: Look) -> Stretches:
    """The same for one chain.

    The probe looks at the farthest target along each axis, and at the one with the least `ess`. After a
    failure it bisects for the nearest target that fails, fails all beyond it, and starts again on the rest.
    """
    if chain.exchangeable:
        order = np.argsort(-ess, kind="stable")
        chain, ess = Chain(chain.targets[order], chain.steps[order]), ess[order]

    def at(position: int) -> Sighting:
        return look(int(chain.targets[position]))

    stop = len(chain.targets)
    while stop:
        farthest = stop - 1 - chain.steps[:stop][::-1].argmax(axis=0)
        picks = {stop - 1, int(ess[:stop].argmin()), *farthest.tolist()}
        failed = [pick for pick in picks if at(pick).fault]
        if not failed:
            yield chain.targets[:stop], Sighting(complete=all(at(pick).complete for pick in picks))
            return
        passes, fails = -1, min(failed)
        while fails - passes > max(1, len(chain.targets) // _RESOLUTION):
            middle = (passes + fails) // 2
            passes, fails = (passes, middle) if at(middle).fault else (middle, fails)
        yield chain.targets[passes + 1 : stop], at(fails)
        stop = passes + 1
