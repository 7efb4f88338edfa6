"""Mass that lies where a site's value rounds onto its bound, or overflows.

Under Gamma(0.001, 0.001), nine tenths of the mass is below the least float32. No sampler can go there, so its
draws stop short while the density is still high. We call the point where they stop the *wall*. Near a bound,
a density is close to a power of the distance to the bound, and so is exponential in the log distance.
Extending that exponential from the draws just before the wall tells how much mass lies behind it.
"""

from collections.abc import Iterator

import numpy as np

from bise_ppl._jaxpr.compiled import evaluate
from bise_ppl._model.density import Draws
from bise_ppl._model.program import Program

# Draws within this many rounding errors of a bound may have met the wall. The threshold serves only to skip
# the test for sites whose draws stay farther away.
_ROUNDINGS = 16


def is_bounded(program: Program, name: str) -> bool:
    """Whether a latent site has a finite bound."""
    bounds = (program.graph.constant((side, name)) for side in ("lower", "upper"))
    return any(bound is None or np.isfinite(bound).any() for bound in bounds)


def _behind_the_wall(log_distance: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Each target's share of mass under the least `log_distance`, by extending an exponential tail.

    The tail is fitted to the weight in two windows, each a quarter of the way from the wall to the median.
    Draws that lie at the wall itself were rounded onto it, so their weight is behind it too.
    """
    wall = log_distance.min()
    piled = log_distance < wall + 1e-6
    if piled.all():
        return np.ones(len(weights))
    # Each draw's window: 0 and 1 are the first two quarters of the way from the wall to the median.
    window = np.floor(4 * (log_distance - wall) / (np.median(log_distance[~piled]) - wall))
    first, second = weights @ ((window == 0) & ~piled), weights @ (window == 1)
    # The mass behind the wall is the sum of a geometric series. The floor of 0.05 keeps it finite: where the
    # density does not fall at all, the mass is taken to go on for twenty more windows.
    behind = first / np.maximum(second / np.maximum(first, 1e-300) - 1, 0.05)
    return np.maximum(behind / (1 + behind), weights @ piled if piled.sum() > 1 else 0.0)


def _log_distances(program: Program, name: str, draws: Draws, memory: float) -> Iterator[np.ndarray]:
    """The draws' log distances from a bound, for each element that comes within rounding of that bound.

    For an element that comes near overflow, the distance is taken to be `1 / abs(value)`.
    """
    floats = np.finfo(program.latents[name].dtype)
    values = draws[name].reshape(len(draws[name]), -1)
    # A model's arithmetic overflows well before its values do, when it squares them or sooner. So a value
    # counts as huge from the cube root of the largest float.
    huge = floats.max ** (1 / 3)
    if values.size and max(values.max(), -values.min()) > huge:
        sizes = np.clip(np.abs(values, dtype=float), floats.tiny, floats.max)
        yield from -np.log(sizes[:, sizes.max(axis=0) > huge].T)
    if not is_bounded(program, name):
        return
    if program.sites[name].support == "simplex":
        # A sampler makes a simplex by breaking a stick, and the fraction that it breaks off can round to 1.
        # So each wall is in the fraction that is left after an element, and not in the elements themselves.
        lengths = np.cumsum(draws[name][..., ::-1], axis=-1, dtype=float) + floats.tiny
        left = (lengths[..., :-1] / lengths[..., 1:]).reshape(len(values), -1)
        yield from np.log(left[:, left.min(axis=0) < _ROUNDINGS * floats.eps].T)
    for bound in evaluate(program.graph, [("lower", name), ("upper", name)], draws, memory).values():
        if not np.isfinite(bound[0]).any():
            continue
        # With the draws on the last axis, a bound of any rank broadcasts against the site.
        bound, site = np.moveaxis(bound, 0, -1), np.moveaxis(draws[name], 0, -1)
        distance = np.abs(site - bound)
        near = distance.min(axis=-1) < np.maximum(_ROUNDINGS * floats.eps * np.abs(bound[..., 0]), 1 / huge)
        finest = np.maximum(floats.eps * np.abs(np.broadcast_to(bound, site.shape)[near]), floats.tiny)
        yield from np.log(np.maximum(distance[near], finest), dtype=float)


def mass_beyond(program: Program, draws: Draws, weights: np.ndarray, memory: float) -> dict[str, np.ndarray]:
    """For each site whose draws may have met a wall, each target's share of mass behind that wall.

    `weights` is `(target, draw)`. The share is that of the site's worst element.
    """
    shares = {}
    for name in program.named("latent"):
        site = program.sites[name]
        has_own_draws = name in program.latents and name in draws and name not in program.resized
        if site.discrete or site.fixed or not has_own_draws:
            continue
        found = [_behind_the_wall(each, weights) for each in _log_distances(program, name, draws, memory)]
        if found:
            shares[name] = np.max(found, axis=0)
    return shares
