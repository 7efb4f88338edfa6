"""Draws that come back later in a run, as they do after resampling with replacement.

A Metropolis chain repeats a draw at once, and its autocorrelation shows that. Scattered copies show in no
autocorrelation until they are put side by side.
"""

from dataclasses import dataclass

import numpy as np
from scipy.stats import iqr

# The next four constants are judgements. They trade the risk of missing a slight resampling against the risk
# of taking rounded draws for copies. Copies that raise a variance by less than this factor are ignored,
# because error bars are no more exact than that.
LEAST_INFLATION = 1.05
# Fewer repeats of earlier draws than this are ignored. Rounding may have caused them, in a run that is too
# short for us to see that its values are rounded.
FEWEST_RETURNS = 20
# Equal draws count as copies only if they are this many times as common as rounding alone would make them,
# assuming that the columns are independent.
OVER_CHANCE = 10
# At most this many columns are compared, and draws that agree in all of them are taken to be copies.
COLUMNS = 16


@dataclass(frozen=True)
class Repeats:
    """The number of `distinct` draws, and an `order` of all the draws that makes copies neighbours.

    `inflation` is the factor by which the copies raise the variance of a mean of independent draws.
    """

    distinct: int
    inflation: float
    order: np.ndarray


def _equal_by_rounding(column: np.ndarray) -> float:
    """The chance that two different draws are equal in this column. It is 0 unless they lie on a grid."""
    values, counts = np.unique(column, return_counts=True)
    gaps = np.diff(values)
    # Rounded values lie on a grid, so neighbouring gaps between them are often equal. Without rounding, only
    # about one gap in 200 is within 1% of the next gap.
    even = np.isclose(gaps[1:], gaps[:-1], rtol=0.01, atol=0)
    on_grid = even.sum() > min(len(even) / 2, 3 + 0.03 * len(even))
    return float(np.sum((counts / len(column)) ** 2)) if on_grid else 0.0


def _is_piled_up(column: np.ndarray) -> np.ndarray:
    """Which draws lie far closer to their neighbours than is usual.

    This happens at a pole of the density, where rounding can make distinct draws equal.
    """
    values, which = np.unique(column, return_inverse=True)
    padded = np.r_[[-np.inf] * 3, values, [np.inf] * 3]
    span = np.minimum(padded[6:] - values, values - padded[:-6])
    # `span` is the distance from a value to its third neighbour, on the nearer side. In the bulk of a normal
    # sample, that distance is a hundred times the limit used here.
    return (span < 0.05 * iqr(values) / len(values))[which]


def find(draws: np.ndarray, in_sequence: bool) -> Repeats | None:
    """The scattered copies among continuous `draws` `(draw, column)`, or None if there are too few to matter.

    If the draws are `in_sequence`, and so autocorrelated, `order` keeps the distinct draws in the order of
    their first appearance. Otherwise it shuffles them, since a draw with many copies tends to appear early.
    """
    moving = np.flatnonzero((draws != draws[0]).any(axis=0))
    if not len(moving):
        return None
    draws = draws[:, moving[np.unique(np.linspace(0, len(moving) - 1, COLUMNS).astype(int))]]
    piled_up = np.all([_is_piled_up(column) for column in draws.T], axis=0)
    # Piled-up draws may be equal without being copies, so each gets its own number in one more column.
    marked = np.c_[draws, np.where(piled_up, np.arange(len(draws)), -1)]
    _, first, group, copies = np.unique(
        marked, axis=0, return_index=True, return_inverse=True, return_counts=True
    )
    group = group.ravel()
    # A visit is an unbroken stretch of equal draws. Only copies in separate visits count as scattered.
    starts = np.flatnonzero(np.r_[True, group[1:] != group[:-1]])
    lengths, visits = np.diff(np.r_[starts, len(group)]), np.bincount(group[starts])
    if np.sum(copies**2) < LEAST_INFLATION * np.sum(lengths**2) or len(starts) - len(first) < FEWEST_RETURNS:
        return None
    equal = np.sum(visits * (visits - 1)) / len(starts) ** 2
    if equal <= OVER_CHANCE * np.prod([_equal_by_rounding(column) for column in draws[starts].T]):
        return None
    rank = first if in_sequence else np.random.default_rng(0).permutation(len(first))
    return Repeats(len(first), float(np.sum(copies**2) / len(group)), np.argsort(rank[group], kind="stable"))
