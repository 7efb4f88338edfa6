"""Adaptive quadrature of a density along many lines at once.

The density along a line through a draw is a conditional distribution. The share of it that lies in some
region, averaged over draws, estimates how much mass that region holds beside the mass that the draws cover.

Positions on a line are in posterior standard deviations from its draw. The first nodes are spaced about
evenly in the logarithm of that distance. A far mode need not be hit: a node on its slopes is higher than its
neighbours, and more nodes are then put round that node until the mode is resolved.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

# The first nodes are at sinh(SPACING * k), for k up to NODES_PER_SIDE. They are half an sd apart near the
# draw, and then each is 1.65 times as far out as the last, up to about 300 sds. At that ratio, a second
# normal mode that is over half as wide as the first is sure to make a local maximum among the nodes, however
# far away it is.
SPACING, NODES_PER_SIDE = 0.5, 13
# A peak is resolved once the log density at the neighbouring nodes is within this many nats of the peak's.
# For a normal density the nodes are then under 2 sds apart, where the trapezoidal rule is right to 2%.
RESOLVED = 2.0
# Each round cuts the cells beside a peak into four, so this many rounds resolve a spike 1e-10 sds wide.
MOST_ROUNDS = 17
# One round refines at most this many peaks on a line, to bound its time. Lower peaks wait for a later round.
MOST_PEAKS = 8
# Mass that is this many nats under the density at the line's own draw is ignored. It is about 1e-11 of the
# line's mass, which cannot show in any estimate.
NEGLIGIBLE = 25.0

# A function that gives the log density at some points, from two flat arrays of equal length: each point's
# line, and its position on that line. The result may have a leading axis, for several densities that share
# their nodes.
LogDensity = Callable[[np.ndarray, np.ndarray], np.ndarray]


class Nodes(NamedTuple):
    """Points sorted by their `line`, then by their `position` on it. Every line has a node at 0."""

    line: np.ndarray
    position: np.ndarray

    def take(self, kept: np.ndarray) -> "Nodes":
        """Some of the nodes."""
        return Nodes(self.line[kept], self.position[kept])

    @property
    def draws(self) -> np.ndarray:
        """For each node, the index of the node at 0 on its line."""
        at_zero = np.flatnonzero(self.position == 0)
        their_lines = self.line[at_zero]
        own = np.searchsorted(their_lines, self.line)
        return at_zero[own]

    @property
    def starts(self) -> np.ndarray:
        """Where each line's nodes begin."""
        return np.flatnonzero(np.diff(self.line, prepend=-1))

    @property
    def widths(self) -> np.ndarray:
        """The nodes' weights in the trapezoidal rule."""
        cells = np.diff(self.position) * (np.diff(self.line) == 0)
        return (np.r_[0, cells] + np.r_[cells, 0]) / 2


def first_nodes(reach: np.ndarray, landmarks: np.ndarray, rng: np.random.Generator) -> Nodes:
    """The starting nodes: out to `reach` on both sides of each line's draw, and at its `landmarks`.

    `landmarks` `(line, landmark)` are positions where a peak is likely. Each line's regular nodes are shifted
    by a random fraction of their spacing, so that lines cover each other's gaps.
    """
    steps = np.arange(-NODES_PER_SIDE, NODES_PER_SIDE) + rng.uniform(size=(len(reach), 1))
    regular = np.clip(np.sinh(SPACING * steps), -reach[:, None], reach[:, None])
    # The outermost landmarks get a neighbour on their far side, so that they can be local maxima.
    ends = np.c_[landmarks.min(axis=1) - 1, landmarks.max(axis=1) + 1]
    positions = np.sort(np.c_[np.zeros(len(reach)), regular, landmarks, ends], axis=1)
    # Nodes that almost coincide are merged. If two lay on the same spike, only one of them would count as the
    # peak, and the wide cell beside the other would never be refined.
    gaps = np.diff(positions, axis=1, append=np.inf)
    distinct = gaps > np.where(positions == 0, 0.0, 1e-9)
    return Nodes(np.nonzero(distinct)[0], positions[distinct])


def unresolved_peaks(
    nodes: Nodes, values: np.ndarray, limit: float = RESOLVED
) -> tuple[np.ndarray, np.ndarray]:
    """The indices `(density, node)` of the local maxima in the log densities `values` that need more nodes.

    A maximum needs more if it is over `limit` nats above a neighbouring node, unless its mass must be
    negligible.
    """
    before, middle, after = values[:, :-2], values[:, 1:-1], values[:, 2:]
    on_one_line = nodes.line[:-2] == nodes.line[2:]
    is_peak = (middle > before) & (middle >= after) & on_one_line
    rows, peaks = np.nonzero(is_peak)
    peaks += 1
    sides, heights = np.stack([peaks - 1, peaks + 1]), values[rows, peaks]
    falls, cells = heights - values[rows, sides], np.abs(nodes.position[sides] - nodes.position[peaks])
    # `rise` bounds how far the true peak may lie above the highest node. A concave log density stays under
    # the line from one neighbour through that node, continued across the cell on the other side. The rise of
    # that line is doubled, to leave room for peaks that are not concave.
    rise = 2 * (np.nan_to_num(falls, posinf=0.0) / cells * cells[::-1]).max(axis=0)
    may_hold_mass = heights + rise + np.log(cells.sum(axis=0)) > values[rows, nodes.draws[peaks]] - NEGLIGIBLE
    unresolved = (falls.max(axis=0) > limit) & may_hold_mass
    return rows[unresolved], peaks[unresolved]


def refine(nodes: Nodes, log_density: LogDensity) -> tuple[Nodes, np.ndarray]:
    """`nodes` with more nodes added around each peak, and the log density at each (-inf if not finite)."""

    def evaluate(line: np.ndarray, position: np.ndarray) -> np.ndarray:
        values = log_density(line, position)
        return np.where(np.isfinite(values), values, -np.inf)

    values = evaluate(*nodes)
    for _ in range(MOST_ROUNDS):
        peaks = unresolved_peaks(nodes, np.atleast_2d(values))[1]
        if not len(peaks):
            break
        # Rounding noise can make every second node a local maximum, so only the highest peaks of each line
        # are refined.
        peaks = peaks[np.lexsort((-np.atleast_2d(values)[:, peaks].max(axis=0), nodes.line[peaks]))]
        peaks = peaks[
            np.arange(len(peaks)) - np.searchsorted(nodes.line[peaks], nodes.line[peaks]) < MOST_PEAKS
        ]
        # A cell is the gap between two nodes, and has the index of its upper node. Each cell beside a peak
        # gets three new nodes.
        cells = np.repeat(np.union1d(peaks, peaks + 1), 3)
        low, high = nodes.position[cells - 1], nodes.position[cells]
        line, position = nodes.line[cells], low + (high - low) * np.tile([0.25, 0.5, 0.75], len(cells) // 3)
        values = np.insert(values, cells, evaluate(line, position), axis=-1)
        nodes = Nodes(np.insert(nodes.line, cells, line), np.insert(nodes.position, cells, position))
    return nodes, values


def has_mass(nodes: Nodes, log_density: np.ndarray) -> np.ndarray:
    """Which nodes hold more than `NEGLIGIBLE` mass in some row of `log_density`, or are a line's draw."""
    relative = log_density - log_density[:, nodes.draws]
    highest = np.fmax.reduce(relative, axis=0)
    return (highest + np.log(nodes.widths) > -NEGLIGIBLE) | (nodes.position == 0)


def shares(nodes: Nodes, log_mass: np.ndarray) -> np.ndarray:
    """Each node's share of its line's mass, from `log_mass` `(..., node)`. A line with none gets zeros."""
    starts = nodes.starts
    counts = np.diff(starts, append=len(nodes.line))
    log_mass = np.where(np.isfinite(log_mass), log_mass, -np.inf)
    peak = np.nan_to_num(np.maximum.reduceat(log_mass, starts, axis=-1), neginf=0.0)
    mass = np.exp(log_mass - np.repeat(peak, counts, axis=-1))
    return mass / np.repeat(np.maximum(np.add.reduceat(mass, starts, axis=-1), 1.0), counts, axis=-1)
