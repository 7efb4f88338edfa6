"""Rule 5 for many targets: the probe looks at a few, and they vouch for the rest."""

import functools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from bise_ppl._targets.problem import Ray
from bise_ppl._verdict.probe import ProbeResult

# Bisection stops within this part of a ray's length, so its cost does not grow with a grid's fineness.
_RESOLUTION = 64
# As many as lie on both sides of one gap between runs.
WEAKEST = 2

Look = Callable[[int], ProbeResult]
Stretches = Iterator[tuple[np.ndarray, ProbeResult]]


def vouch(rays: Sequence[Ray], ess_of: Callable[[np.ndarray], np.ndarray], look: Look) -> Stretches:
    """The targets of some rays in stretches, each with what the probe found for it.

    Between runs, each side has been explored already. So there the few weakest rays are probed first, and
    if they pass they vouch for the others.
    """
    look = functools.cache(look)
    inner = sorted((ray for ray in rays if ray.between_runs), key=lambda ray: ess_of(ray.targets).min())
    weakest, others = inner[:WEAKEST], inner[WEAKEST:]
    probe_results = []
    for ray in weakest:
        for targets, probe_result in _vouch_along(ray, ess_of(ray.targets), look):
            probe_results.append(probe_result)
            yield targets, probe_result
    if all(probe_result.complete and not probe_result.fault for probe_result in probe_results):
        yield from ((ray.targets, ProbeResult(complete=True)) for ray in others)
        others = []
    for ray in [*others, *(ray for ray in rays if not ray.between_runs)]:
        yield from _vouch_along(ray, ess_of(ray.targets), look)


def _vouch_along(ray: Ray, ess: np.ndarray, look: Look) -> Stretches:
    """The same for one ray.

    The probe looks at the farthest target along each axis, and at the one with the least `ess`. After a
    failure it bisects for the nearest target that fails, fails all beyond it, and starts again on the rest.
    """
    if ray.exchangeable:
        order = np.argsort(-ess, kind="stable")
        ray, ess = Ray(ray.targets[order], ray.steps[order]), ess[order]

    def at(position: int) -> ProbeResult:
        return look(int(ray.targets[position]))

    stop = len(ray.targets)
    while stop:
        farthest = stop - 1 - ray.steps[:stop][::-1].argmax(axis=0)
        picks = {stop - 1, int(ess[:stop].argmin()), *farthest.tolist()}
        failed = [pick for pick in picks if at(pick).fault]
        if not failed:
            yield ray.targets[:stop], ProbeResult(complete=all(at(pick).complete for pick in picks))
            return
        passes, fails = -1, min(failed)
        while fails - passes > max(1, len(ray.targets) // _RESOLUTION):
            middle = (passes + fails) // 2
            passes, fails = (passes, middle) if at(middle).fault else (middle, fails)
        yield ray.targets[passes + 1 : stop], at(fails)
        stop = passes + 1
