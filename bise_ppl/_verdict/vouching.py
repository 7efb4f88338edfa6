"""Rule 5 for many targets: the probe looks at a few, and they vouch for the rest."""

import functools
from collections.abc import Callable, Iterator

import numpy as np

from bise_ppl._targets.problem import Chain
from bise_ppl._verdict.probe import Sighting

# Bisection stops within this part of a chain's length, so its cost does not grow with a grid's fineness.
_RESOLUTION = 64


def vouch(
    chain: Chain, ess: np.ndarray, look: Callable[[int], Sighting]
) -> Iterator[tuple[np.ndarray, Sighting]]:
    """The targets of a chain in stretches, each with what the probe found for it.

    The probe looks at the farthest target along each axis, and at the one with the least `ess`. After a
    failure it bisects for the nearest target that fails, fails all beyond it, and starts again on the rest.
    """
    if chain.exchangeable:
        order = np.argsort(-ess, kind="stable")
        chain, ess = Chain(chain.targets[order], chain.steps[order]), ess[order]

    @functools.cache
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
