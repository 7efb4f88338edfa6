"""Rule 5 for a sweep: the probe looks at a few targets, and its result holds for those nearer the runs.

A *ray* is a sequence of targets that leads away from a run. A *stretch* is some consecutive targets of a ray
that share one result of the probe.
"""

import functools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from bise_ppl._targets.problem import Ray
from bise_ppl._verdict.probe import ProbeResult

# Bisection stops once the interval is at most the ray's length divided by this number, so that a finer grid
# does not cost more probes.
_RESOLUTION = 64
# This many of the rays between runs are probed first, starting from the least effective size. Each gap
# between runs holds two rays, one from each side, so two are enough to cover the worst gap.
_WEAKEST = 2

Look = Callable[[int], ProbeResult]
Stretches = Iterator[tuple[np.ndarray, ProbeResult]]


def probe_rays(rays: Sequence[Ray], ess_of: Callable[[np.ndarray], np.ndarray], look: Look) -> Stretches:
    """The targets of some rays in stretches, each with the result of the probe that covers it.

    A ray between two runs has draws at both its ends. So among such rays, only those with the least effective
    size are probed at first. If they pass, the others are taken to pass too.
    """
    look = functools.cache(look)
    inner = sorted((ray for ray in rays if ray.between_runs), key=lambda ray: ess_of(ray.targets).min())
    weakest, others = inner[:_WEAKEST], inner[_WEAKEST:]
    results = []
    for ray in weakest:
        for targets, result in _probe_ray(ray, ess_of(ray.targets), look):
            results.append(result)
            yield targets, result
    if all(result.complete and not result.fault for result in results):
        yield from ((ray.targets, ProbeResult()) for ray in others)
        others = []
    for ray in [*others, *(ray for ray in rays if not ray.between_runs)]:
        yield from _probe_ray(ray, ess_of(ray.targets), look)


def _probe_ray(ray: Ray, ess: np.ndarray, look: Look) -> Stretches:
    """The targets of one ray in stretches.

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
            yield ray.targets[:stop], min(map(at, picks), key=lambda result: result.complete)
            return
        passes, fails = -1, min(failed)
        while fails - passes > max(1, len(ray.targets) // _RESOLUTION):
            middle = (passes + fails) // 2
            if at(middle).fault:
                fails = middle
            else:
                passes = middle
        yield ray.targets[passes + 1 : stop], at(fails)
        stop = passes + 1
