"""The evidence that lies so near a bound that floats cannot tell it from the bound.

Under Beta(10.05, 0.05), nearly half of the mass rounds to 1 in float32. Draws so near a bound say nothing of
the density, so the support is cut a safe distance before the bound. We call that cut a wall. The gap between
wall and bound is "behind" the wall, and the rest of the support is "outside" it. Bridge sampling uses only
the draws outside the walls. Behind a wall, the density is a power of the distance to the bound, so its
integral is known.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from bise_ppl import _thresholds as thresholds
from bise_ppl._model import density, floats
from bise_ppl._model import program as programs
from bise_ppl._model.density import Draws
from bise_ppl._model.program import Program

# A wall stands 512 float32 rounding steps from its bound. For a bound of 0 that would be no gap at all, so
# the gap is at least `_LEAST_GAP`, which is well above the smallest float32.
_RELATIVE_GAP, _LEAST_GAP = 2.0**-14, 1e-25
# The density is evaluated at these fractions of the gap between the bound and the wall. Float64 can still
# tell such points from the bound.
_DEPTHS = (1e-3, 1e-5, 1e-7)
# No wall is built if less than this share of the mass rounds onto a bound. It is under a tenth of the
# smallest error that an estimate of the evidence usually has.
_NEGLIGIBLE = 3e-4


class Wall(NamedTuple):
    """A cut at the distance `gap` from the `bound` of one element of a site.

    `inward` is 1 for a lower bound, and -1 for an upper bound.
    """

    site: str
    element: tuple[int, ...]
    bound: float
    inward: int
    gap: float
    in_simplex: bool = False

    @property
    def _index(self) -> tuple[slice | int, ...]:
        return slice(None), *self.element

    def distance(self, draws: Draws) -> np.ndarray:
        """How far each draw is from the bound."""
        return self.inward * (draws[self.site][self._index].astype(float) - self.bound)

    def placed(self, draws: Draws, distance: float) -> dict[str, np.ndarray]:
        """`draws` with this element at a `distance` from its bound."""
        values = draws[self.site].astype(float)
        if self.in_simplex:
            # The other elements keep their proportions, and make up the rest of 1.
            values[self._index] = 0.0
            simplex = values[self._index[:-1]]
            simplex *= (1 - distance) / simplex.sum(axis=-1, keepdims=True)
        values[self._index] = self.bound + self.inward * distance
        return {**draws, self.site: values}

    def log_jacobian(self, draws: Draws) -> np.ndarray:
        """The log Jacobian for changing this element's coordinate to its log distance from the bound.

        In a simplex, the other elements are also changed, to their shares of what this element leaves.
        """
        distance = self.distance(draws)
        if not self.in_simplex:
            return np.log(distance)
        return np.log(distance) + (draws[self.site].shape[-1] - 2) * np.log1p(-distance)


def _of_a_simplex(name: str, values: np.ndarray, epsilon: float) -> list[Wall]:
    """A wall for each element of a simplex that is often lost to rounding in the draws `values`.

    Samplers find the last element by subtracting the others from 1, so it is lost once it is about as small
    as the machine `epsilon`.
    """
    walls = []
    for element in np.ndindex(values.shape[1:]):
        is_last = element[-1] == values.shape[-1] - 1
        lost_under, gap = (2 * epsilon, _RELATIVE_GAP) if is_last else (_LEAST_GAP, _LEAST_GAP)
        if np.mean(values[:, *element] < lost_under) >= _NEGLIGIBLE:
            walls.append(Wall(name, element, 0.0, 1, gap, in_simplex=True))
    return walls


def find(program: Program, draws: Draws, memory: float) -> list[Wall]:
    """A wall at each bound where the equally weighted `draws` lose mass to rounding.

    The list is empty if no mass is lost, and also if some of the lost mass cannot be put behind a wall.
    """
    size = len(next(iter(draws.values())))
    walls = []
    for name, share in floats.mass_beyond(program, draws, np.full((1, size), 1 / size), memory).items():
        if program.sites[name].support == "simplex":
            walls += _of_a_simplex(name, draws[name], float(np.finfo(program.latents[name].dtype).eps))
            continue
        if share[0] < _NEGLIGIBLE:
            continue
        span = program.sites[name].span
        if span is None or span.kind != "interval" or np.abs(draws[name]).max() > 1 / _LEAST_GAP:
            return []
        possible = [
            Wall(name, element, float(bound), inward, max(_RELATIVE_GAP * abs(float(bound)), _LEAST_GAP))
            for bound, inward in ((span.lower, 1), (span.upper, -1))
            if bound is not None
            for element in np.ndindex(draws[name].shape[1:])
        ]
        reached = [wall for wall in possible if np.any(wall.distance(draws) < wall.gap)]
        if not reached:
            return []
        walls += reached
    return walls


def outside(walls: Sequence[Wall], draws: Draws) -> np.ndarray:
    """Which draws lie outside all the walls."""
    clear = np.ones(len(next(iter(draws.values()))), bool)
    for wall in walls:
        clear &= wall.distance(draws) >= wall.gap
    return clear


def _in_float64(program: Program) -> Program:
    latents = {
        name: each if program.sites[name].discrete else jax.ShapeDtypeStruct(each.shape, np.float64)
        for name, each in program.latents.items()
    }
    return programs.trace(program.spec, latents, True)


def _factor(wall: Wall, program: Program, draws: Draws, memory: float) -> np.ndarray | None:
    """For each draw outside a wall, a factor on its weight that adds the mass behind the wall.

    In `t = log distance` the density is `f(t) = f(t0) exp(a (t - t0))` behind the wall at `t0`, so the mass
    there is `f(t0) / a`. That mass is added to the half of the draws that lie nearest the wall, each in
    proportion to `1 / f(t)`. None means that the density does not have this form.
    """
    distance = wall.distance(draws)
    reach = np.median(distance)
    near = distance <= reach
    some = {name: values[near] for name, values in draws.items()}

    def log_f(at: Draws) -> np.ndarray:
        return density.log_density(program.density(), {}, at, memory) + wall.log_jacobian(at)

    at_wall, first, second, third = (log_f(wall.placed(some, wall.gap * depth)) for depth in (1, *_DEPTHS))
    step = np.log(_DEPTHS[0] / _DEPTHS[1])
    with np.errstate(invalid="ignore"):
        slope, deeper_slope = (first - second) / step, (second - third) / step
        extended = first - slope * np.log(_DEPTHS[0])
        bend = np.maximum(np.abs(deeper_slope - slope), np.abs(extended - at_wall) * slope**2)
    if not np.all(bend < thresholds.POWER_LAW_BEND * slope) or not reach > wall.gap:
        return None
    factor = np.ones(len(distance))
    factor[near] += np.exp(extended - log_f(some)) / slope / np.log(reach / wall.gap)
    return factor


def factors(walls: Sequence[Wall], program: Program, draws: Draws, memory: float) -> np.ndarray | None:
    """A factor for each draw. Multiplying bridge sampling's evidence by their mean gives the true evidence.

    It is None if too few draws lie outside the walls, if the model cannot run in float64, or if the density
    behind some wall is not a power of the distance.
    """
    clear = outside(walls, draws)
    if clear.sum() < thresholds.LEAST_BRIDGE_OVERLAP:
        return None
    try:
        precise = _in_float64(program)
    except Exception:
        # The user's model may run only in float32, and the mass behind the walls then cannot be computed.
        return None
    total, some = clear.astype(float), {name: values[clear] for name, values in draws.items()}
    for wall in walls:
        factor = _factor(wall, precise, some, memory)
        if factor is None:
            return None
        total[clear] *= factor
    return total
