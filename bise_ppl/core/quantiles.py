"""Weighted quantiles under many sets of weights, from one sort of each quantity.

In this file a *row* is one set of weights, a *block* is a stretch of consecutive sorted draws, and an *edge*
is a boundary of a block. One sparse product gives every block's weight under every row, and only the block
that holds a quantile is summed draw by draw.
"""

import math
from functools import partial

import numpy as np
from scipy import sparse

from bise_ppl.core.low_rank import Factored
from bise_ppl.core.weights import ErrorModel


def _block_width(count: int) -> int:
    """The number of sorted draws in a block.

    A width near the square root of `count` balances the cost of summing over blocks against the cost of
    stepping through one block.
    """
    return max(1, math.isqrt(count) // 2)


class Ranked:
    """Quantities `(draw, quantity)` in sorted order, in blocks of `width` draws."""

    def __init__(self, values: np.ndarray) -> None:
        count, size = values.shape
        self.values, self.width = values, _block_width(count)
        self.order = np.argsort(np.ascontiguousarray(values.T), axis=1).astype(np.int32)
        quantity = np.arange(size)[:, None]
        self.edges = values[self.order[:, np.r_[0 : count : self.width, count - 1]], quantity].astype(float)
        blocks = np.empty((size, count), np.uint16)
        blocks[quantity, self.order] = np.arange(count) // self.width
        self._blocks = np.ascontiguousarray(blocks.T)

    def cumulative(self, weights: np.ndarray) -> np.ndarray:
        """The sum of `weights` `(draw, row)` under each edge, `(edge, quantity, row)`."""
        (count, size), edges = self.values.shape, self.edges.shape[1]
        # The sparse matrix is stored by columns, so that the product reads the weights once and in order, and
        # adds into sums that fit the CPU's cache.
        cells = ((self._blocks + np.int32(1)) * np.int32(size) + np.arange(size, dtype=np.int32)).ravel()
        pointers = np.arange(0, cells.size + 1, size, dtype=np.int32)
        members = sparse.csc_array(
            (np.ones(cells.size, weights.dtype), cells, pointers), (edges * size, count)
        )
        total = (members @ weights).reshape(edges, size, -1)
        # A loop makes the cumulative sum, because NumPy's cumsum is several times slower along a leading
        # axis.
        for edge in range(1, edges):
            total[edge] += total[edge - 1]
        return total


def _at(cumulative: np.ndarray, edge: np.ndarray) -> np.ndarray:
    """`cumulative` `(edge, quantity, row)` at the indices `edge` `(level, quantity, row)`. Rows broadcast."""
    cumulative = np.ascontiguousarray(cumulative)
    cells = np.arange(cumulative[0].size).reshape(cumulative.shape[1:])
    return cumulative.take(edge * cells.size + cells)


def _locate(mass: np.ndarray, level: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The block in which the cumulative `mass` reaches each `level`, by bisection, and how far through it."""
    block, last = np.zeros(np.broadcast_shapes(level.shape, mass.shape[1:]), np.intp), len(mass) - 2
    for bit in reversed(range(last.bit_length())):
        trial = np.minimum(block + 2**bit, last)
        block = np.where(_at(mass, trial) < level, trial, block)
    low, high = _at(mass, block), _at(mass, block + 1)
    return block, np.clip((level - low) / np.maximum(high - low, 1e-300), 0, 1)


def _read_off(mass: np.ndarray, table: np.ndarray, level: np.ndarray) -> np.ndarray:
    """A `table` of values at the edges, interpolated at where the cumulative `mass` reaches each `level`."""
    block, part = _locate(mass, level)
    return (1 - part) * _at(table, block) + part * _at(table, block + 1)


def _through_constants(
    ranked: Ranked, weights: Factored, model: ErrorModel, mass: np.ndarray, level: np.ndarray
) -> np.ndarray | float:
    """The error that the runs' estimated constants give the distribution function at each `level`.

    It can be large in a tail that one run covers and the others do not, even where the mean hardly feels it.
    """
    if model.constants is None:
        return 0.0

    def in_part(part: np.ndarray, columns: np.ndarray) -> np.ndarray:
        return ranked.cumulative(np.multiply(columns, part[:, None], dtype=columns.dtype))

    slopes = []
    # The first run's constant is held fixed, so it has no error.
    for part in model.constants.parts[1:]:
        cumulative = weights.through(partial(in_part, part))
        slopes.append(_read_off(mass, cumulative, level) - level * cumulative[-1])
    return model.batches.error(np.tensordot(model.constants.error_terms[:, 1:], slopes, 1))


def quantiles(
    ranked: Ranked,
    weights: np.ndarray,
    factored: tuple[Factored, Factored],
    levels: tuple[float, ...],
    stretch: np.ndarray,
    model: ErrorModel,
) -> tuple[np.ndarray, np.ndarray]:
    """Quantiles `(level, row, quantity)` under `weights` `(draw, row)`, and their standard errors.

    `factored` holds the weights and their squares. `stretch` `(row, quantity)` is the factor by which
    standard errors exceed those of independent draws.
    """
    (size, count), rows = ranked.order.shape, weights.shape[1]
    level, quantity = np.reshape(levels, (-1, 1, 1)), np.arange(size)[:, None]
    mass = factored[0].through(ranked.cumulative)
    block, _ = _locate(mass, level)

    # Within the block that holds the quantile, count the draws at which the cumulative weight is still under
    # the level. The next draw is the quantile.
    first, wanting = quantity * count + block * ranked.width, level - _at(mass, block)
    last, short = quantity * count + count - 1, np.zeros_like(block)
    for step in range(ranked.width - 1):
        wanting -= weights.take(ranked.order.take(np.minimum(first + step, last)) * rows + np.arange(rows))
        short += wanting > 0
    points = ranked.values[ranked.order.take(np.minimum(first + short, last)), quantity]

    squares = factored[1].through(ranked.cumulative)
    inherited = _through_constants(ranked, factored[0], model, mass, level)
    return points.swapaxes(1, 2), _errors(mass, squares, ranked.edges.T[..., None], level, stretch, inherited)


def sorted_quantiles(
    values: np.ndarray, weights: np.ndarray, levels: tuple[float, ...], stretch: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Like `quantiles`, for unshared draws: sorted `values` and their `weights`, `(row, quantity, draw)`.

    `weights` may have length 1 along the quantities, if they are in the same order for all of them.
    """
    count, level = values.shape[2], np.reshape(levels, (-1, 1, 1))
    running = np.cumsum(weights, axis=2)
    # With equal weights the cumulative sum can equal a level exactly. The tolerance keeps rounding from
    # deciding which of two draws is then the quantile.
    short = np.count_nonzero(running < level[..., None] - 1e-9, axis=3)
    points = np.take_along_axis(values[None], np.minimum(short, count - 1)[..., None], axis=3)[..., 0]

    starts = np.arange(0, count, _block_width(count))

    def under_each_edge(terms: np.ndarray) -> np.ndarray:
        sums = np.cumsum(np.add.reduceat(terms, starts, axis=2), axis=2)
        sums = np.broadcast_to(sums, (*values.shape[:2], len(starts)))
        return np.ascontiguousarray(np.pad(sums, [(0, 0), (0, 0), (1, 0)]).T)

    mass, squares = under_each_edge(weights), under_each_edge(np.square(weights))
    edges = np.ascontiguousarray(values[..., np.r_[starts, count - 1]].T, float)
    return points, _errors(mass, squares, edges, level, stretch)


def _errors(
    mass: np.ndarray,
    squares: np.ndarray,
    edges: np.ndarray,
    level: np.ndarray,
    stretch: np.ndarray,
    inherited: np.ndarray | float = 0.0,
) -> np.ndarray:
    """The standard errors `(level, row, quantity)` of quantiles.

    Each is the error of the distribution function there, times the slope of the quantile function over two
    such errors to either side. `mass` and `squares` sum the weights and their squares under each of the
    blocks' `edges`, and all three are `(edge, quantity, row)`. Shared draws have one row of edges.
    `inherited` is a further error of the distribution function.
    """
    below = _read_off(mass, squares, level)
    above = squares[-1] - below
    spread = stretch.T * np.sqrt((1 - level) ** 2 * np.abs(below) + level**2 * np.abs(above))
    spread = np.hypot(spread, inherited)
    # The slope is taken between two levels. They stop short of 0 and 1 by a quarter of the quantile's own
    # distance from those ends, so that there are still draws to show the slope.
    lower = np.maximum(level - 2 * spread, level / 4)
    upper = np.minimum(level + 2 * spread, (3 + level) / 4)
    low, high = _read_off(mass, edges, np.stack([lower, upper]))
    return (spread * (high - low) / np.maximum(upper - lower, 1e-300)).swapaxes(1, 2)
