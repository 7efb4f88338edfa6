"""Weighted quantiles for many rows of weights, from one sort of each quantity.

The sorted draws are cut into blocks. One sparse product gives every block's weight under every row, and
only the block that holds a quantile is summed draw by draw.
"""

import math

import numpy as np
from scipy import sparse

from bise_ppl.core.low_rank import Factored


class Ranked:
    """Quantities `(draw, quantity)` in sorted order, in blocks of `width` draws."""

    def __init__(self, values: np.ndarray) -> None:
        count, size = values.shape
        self.values, self.width = values, max(1, math.isqrt(count) // 2)
        self.order = np.argsort(np.ascontiguousarray(values.T), axis=1).astype(np.int32)
        quantity = np.arange(size)[:, None]
        self.edges = values[self.order[:, np.r_[0 : count : self.width, count - 1]], quantity].astype(float)
        blocks = np.empty((size, count), np.uint16)
        blocks[quantity, self.order] = np.arange(count) // self.width
        self._blocks = np.ascontiguousarray(blocks.T)

    def cumulative(self, weights: np.ndarray) -> np.ndarray:
        """The sum of `weights` `(draw, row)` under each edge, `(edge, quantity, row)`."""
        (count, size), edges = self.values.shape, self.edges.shape[1]
        # By columns, the product reads the weights once and in order, and adds into sums that fit the cache.
        cells = ((self._blocks + np.int32(1)) * np.int32(size) + np.arange(size, dtype=np.int32)).ravel()
        pointers = np.arange(0, cells.size + 1, size, dtype=np.int32)
        members = sparse.csc_array(
            (np.ones(cells.size, weights.dtype), cells, pointers), (edges * size, count)
        )
        total = (members @ weights).reshape(edges, size, -1)
        # NumPy's own cumsum is several times slower along a leading axis.
        for edge in range(1, edges):
            total[edge] += total[edge - 1]
        return total


def _at(cumulative: np.ndarray, edge: np.ndarray) -> np.ndarray:
    """`cumulative` `(edge, quantity, row)` at edges `(level, quantity, row)`."""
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


def quantiles(
    ranked: Ranked,
    weights: np.ndarray,
    factored: tuple[Factored, Factored],
    levels: tuple[float, ...],
    stretch: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Quantiles `(level, row, quantity)` under `weights` `(draw, row)`, and their standard errors.

    `factored` holds the weights and their squares. `stretch` `(row, quantity)` is the error of a sum over
    these draws against one over independent draws.
    """
    (size, count), rows = ranked.order.shape, weights.shape[1]
    level, quantity = np.reshape(levels, (-1, 1, 1)), np.arange(size)[:, None]
    mass = factored[0].through(ranked.cumulative)
    block, part = _locate(mass, level)

    # Step through the block, counting the draws that leave the mass short of the level.
    first, wanting = quantity * count + block * ranked.width, level - _at(mass, block)
    last, short = quantity * count + count - 1, np.zeros_like(block)
    for step in range(ranked.width - 1):
        wanting -= weights.take(ranked.order.take(np.minimum(first + step, last)) * rows + np.arange(rows))
        short += wanting > 0
    points = ranked.values[ranked.order.take(np.minimum(first + short, last)), quantity]

    # The error of the distribution function at the quantile, read back through its inverse.
    summed = factored[1].through(ranked.cumulative)
    below = (1 - part) * _at(summed, block) + part * _at(summed, block + 1)
    spread = np.sqrt((1 - level) ** 2 * np.abs(below) + level**2 * np.abs(summed[-1] - below)) * stretch.T
    ends = np.stack(
        [np.maximum(level - 2 * spread, level / 4), np.minimum(level + 2 * spread, (3 + level) / 4)]
    )
    block, part = _locate(mass, ends)
    low, high = (1 - part) * ranked.edges[quantity, block] + part * ranked.edges[quantity, block + 1]
    errors = spread * (high - low) / np.maximum(ends[1] - ends[0], 1e-300)
    return points.swapaxes(1, 2), errors.swapaxes(1, 2)
