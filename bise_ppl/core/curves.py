"""Where a curve known at a few points, with errors, crosses zero, and where a surface peaks."""

from collections.abc import Sequence
from itertools import compress, pairwise
from typing import NamedTuple

import numpy as np
from scipy.interpolate import PchipInterpolator
from scipy.optimize import minimize

# Each step of the grid is cut into this many parts. The error of linear interpolation falls with the square
# of the width, so across one part it is a thousandth of what it is across the whole step.
_PARTS = 32


class Crossing(NamedTuple):
    """Where a curve crosses zero, with an interval.

    `root` is NaN if the crossing lies in a gap between usable points. A bound is infinite if the interval
    runs off the end of the curve. `direction` is 1 if the curve rises, -1 if it falls, and 0 if it crosses
    back.
    """

    root: float
    lower: float
    upper: float
    direction: int


def stretches(mask: np.ndarray) -> list[slice]:
    """The unbroken stretches of true values."""
    edges = np.flatnonzero(np.diff(np.r_[False, mask, False]))
    return [slice(start, stop) for start, stop in edges.reshape(-1, 2)]


def is_geometric(values: np.ndarray) -> bool:
    """Whether distinct rising values are more evenly spaced on a logarithmic scale than on a linear one."""
    if len(values) < 3 or values[0] <= 0:
        return False
    linear, logarithmic = (np.std(np.log(np.diff(each))) for each in (values, np.log(values)))
    return bool(logarithmic < linear)


def _refined(x: np.ndarray, y: np.ndarray, margin: np.ndarray) -> np.ndarray:
    """`x`, `y` and `margin` on a finer grid, as three rows. The margins include the interpolation's error."""
    if len(x) == 1:
        return np.stack([x, y, margin])
    position = np.arange((len(x) - 1) * _PARTS + 1) / _PARTS
    fine = np.interp(position, np.arange(len(x)), x)
    curve = PchipInterpolator(x, y)(fine)
    curve[::_PARTS] = y
    # The error of interpolation is taken as the gap between the cubic and the straight line. With only two
    # points there is no such gap to measure, so the whole difference between their values is used.
    doubt = np.abs(curve - np.interp(fine, x, y)) if len(x) > 2 else np.ptp(y) * (position % 1 > 0)
    return np.stack([fine, curve, np.interp(fine, x, margin) + doubt])


def _zero(x: np.ndarray, y: np.ndarray, at: int) -> float:
    """Where the line through the points `at` and `at + 1` is zero."""
    return float(x[at] + (x[at + 1] - x[at]) * y[at] / (y[at] - y[at + 1]))


def crossings(x: np.ndarray, y: np.ndarray, margin: np.ndarray, usable: np.ndarray) -> list[Crossing]:
    """The crossings of zero along a rising `x`. Each interval is where `y ± margin` may hold zero.

    Changes of sign within one such interval are one crossing, since noise alone could make them many. Points
    that are not `usable` leave gaps in the curve.
    """
    pieces = [_refined(x[part], y[part], margin[part]) for part in stretches(usable)]
    if not pieces:
        return []
    x, y, margin = np.hstack(pieces)
    joined = np.diff(np.repeat(np.arange(len(pieces)), [piece.shape[1] for piece in pieces])) == 0
    # A point is called clear if its interval, `y ± margin`, excludes zero.
    side, clear = np.sign(y), np.flatnonzero(np.abs(y) > margin)

    def bound(point: int, segment: int) -> float:
        return _zero(x, y - side[point] * margin, segment) if joined[segment] else float(x[point])

    # A crossing can lie between two consecutive clear points only if they differ in sign, or if there are
    # points between them whose intervals include zero.
    ends = np.r_[-1, clear, len(x)]
    doubtful = (np.diff(ends) > 1) | np.r_[False, np.diff(side[clear]) != 0, False][: len(ends) - 1]
    found = []
    for start, stop in compress(pairwise(ends.tolist()), doubtful):
        span = np.arange(max(start, 0), min(stop, len(x) - 1))
        changes = span[side[span] != side[span + 1]]
        if len(changes):
            roots = [_zero(x, y, at) for at in changes if joined[at]]
            found.append(
                Crossing(
                    roots[(len(roots) - 1) // 2] if roots else np.nan,
                    bound(start, start) if start >= 0 else -np.inf,
                    bound(stop, stop - 1) if stop < len(x) else np.inf,
                    int(np.sign(side[span[-1] + 1] - side[span[0]])),
                )
            )
    return found


def peak(axes: Sequence[np.ndarray], values: np.ndarray, start: Sequence[float]) -> tuple[np.ndarray, float]:
    """The highest point near `start` of the polynomial through `values` on a small grid, and its height."""
    lows, spans = np.array([axis[0] for axis in axes]), np.array([np.ptp(axis) or 1.0 for axis in axes])
    units = [(axis - low) / span for axis, low, span in zip(axes, lows, spans, strict=True)]
    inverses = [np.linalg.inv(np.vander(unit)) for unit in units]
    top, depth = values.max(), np.ptp(values) or 1.0

    def fall(point: np.ndarray) -> float:
        rest = (top - values) / depth
        for at, inverse in zip(point, inverses, strict=True):
            rest = np.tensordot(np.vander([at], len(inverse))[0] @ inverse, rest, 1)
        return float(rest)

    bounds = [(0, unit[-1]) for unit in units]
    best = minimize(fall, (np.array(start) - lows) / spans, bounds=bounds, tol=1e-12)
    return lows + best.x * spans, float(top - depth * best.fun)
