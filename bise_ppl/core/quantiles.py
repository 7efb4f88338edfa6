"""Weighted quantiles for many rows of weights, from one sort of each quantity.

The sorted draws are cut into blocks. One sparse product gives every block's weight under every row, and
only the block that holds a quantile is summed draw by draw.
"""

import math

import numpy as np
from scipy import sparse


def _interpolate(level: np.ndarray, mass: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """The value at `level` `(quantity, row)`, between the `edges` of blocks with cumulative `mass`."""
    block = np.clip((mass < level[:, None]).sum(axis=1), 1, mass.shape[1] - 1)
    low, high = (np.take_along_axis(mass, at[:, None], 1)[:, 0] for at in (block - 1, block))
    left, right = (np.take_along_axis(edges, at, 1) for at in (block - 1, block))
    return left + (right - left) * np.clip((level - low) / np.maximum(high - low, 1e-300), 0, 1)


def quantiles(
    by_draw: np.ndarray, values: np.ndarray, order: np.ndarray, levels: tuple[float, ...], stretch: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Quantiles `(level, row, quantity)` of `values` `(draw, quantity)`, and their standard errors.

    `by_draw` holds the weights `(draw, row)` and their squares, and `order` `(quantity, draw)` sorts each
    quantity. `stretch` `(row, quantity)` is the error of a sum over these draws against independent ones.
    """
    weights = by_draw[0]
    (size, count), rows = order.shape, weights.shape[1]
    width = math.isqrt(count)
    starts = np.arange(0, count, width)
    pointers = np.r_[(np.arange(size)[:, None] * count + starts).ravel(), order.size]
    blocks = sparse.csr_array(
        (np.ones(order.size), order.ravel(), pointers), shape=(len(pointers) - 1, count)
    )
    mass, squares = np.zeros((2, size, len(starts) + 1, rows))
    np.cumsum((blocks @ weights).reshape(size, -1, rows), axis=1, out=mass[:, 1:])
    np.cumsum((blocks @ by_draw[1]).reshape(size, -1, rows), axis=1, out=squares[:, 1:])
    quantity, row = np.arange(size)[:, None], np.arange(rows)
    edges = values[order[:, np.r_[starts, count - 1]], quantity].astype(float)

    found, errors = np.empty((2, len(levels), rows, size))
    for at, level in enumerate(levels):
        block = np.minimum((mass[:, 1:] < level).sum(axis=1), len(starts) - 1)
        draws = order[quantity[..., None], np.minimum(starts[block][..., None] + np.arange(width), count - 1)]
        inside = weights[draws, row[:, None]]
        under = np.cumsum(inside, axis=-1) < (level - mass[quantity, block, row])[..., None]
        chosen = np.minimum(under.sum(axis=-1), width - 1)
        found[at] = values[draws[quantity, row, chosen], quantity].T
        # The error of the distribution function at the quantile, read back through its inverse.
        below = squares[quantity, block, row] + np.einsum("qrd,qrd->qr", inside * under, inside)
        spread = np.sqrt((1 - level) ** 2 * below + level**2 * np.abs(squares[:, -1] - below)) * stretch.T
        low, high = np.maximum(level - 2 * spread, level / 4), np.minimum(level + 2 * spread, (3 + level) / 4)
        slope = (_interpolate(high, mass, edges) - _interpolate(low, mass, edges)) / np.maximum(
            high - low, 1e-300
        )
        errors[at] = (slope * spread).T
    return found, errors
