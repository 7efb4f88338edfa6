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

# The first nodes are at sinh(SPACING * k), for k up to NODES_PER_SIDE: half an sd apart near the draw, then
# each 1.65 times as far as the last, out to about 300 sds. At that ratio, a second normal mode that is over
# half as wide as the first is sure to make a local maximum among the nodes, however far away it is.
SPACING, NODES_PER_SIDE = 0.5, 13
# A peak is resolved once its neighbours are within this many nats of it. For a normal the nodes are then
# under 2 sds apart, where the trapezoidal rule is right to 2%.
RESOLVED = 2.0
# Each round cuts the cells beside a peak into four, so these rounds resolve a spike of 1e-10 sds.
MOST_ROUNDS = 17
# The most peaks that one round refines on a line. It bounds the time, and lower peaks wait for a later round.
MOST_PEAKS = 8
# Mass this many nats under the density at a line's draw cannot show in any estimate: it is 1e-11 of the rest.
NEGLIGIBLE = 25.0

# The log density at some positions on some lines, both given as flat arrays of one length. It may have a
# leading axis, for several densities that share their nodes.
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
    """Nodes out to each line's `reach`, and at its row of `landmarks`, where a peak is likely.

    Each line's nodes are shifted by a random part of their spacing, so that lines cover each other's gaps.
    """
    steps = np.arange(-NODES_PER_SIDE, NODES_PER_SIDE) + rng.uniform(size=(len(reach), 1))
    regular = np.clip(np.sinh(SPACING * steps), -reach[:, None], reach[:, None])
    # The outermost landmarks get a neighbour on their far side, so that they can be local maxima.
    ends = np.c_[landmarks.min(axis=1) - 1, landmarks.max(axis=1) + 1]
    positions = np.sort(np.c_[np.zeros(len(reach)), regular, landmarks, ends], axis=1)
    # Of two nodes on one spike, only one would count as its peak, and the other's wide cell would stay whole.
    gaps = np.diff(positions, axis=1, append=np.inf)
    distinct = gaps > np.where(positions == 0, 0.0, 1e-9)
    return Nodes(np.nonzero(distinct)[0], positions[distinct])


def unresolved_peaks(
    nodes: Nodes, values: np.ndarray, limit: float = RESOLVED
) -> tuple[np.ndarray, np.ndarray]:
    """The local maxima of log densities `(row, node)` that are too sharp for their neighbours, as indices.

    Those that cannot hold any mass are left out.
    """
    before, middle, after = values[:, :-2], values[:, 1:-1], values[:, 2:]
    on_one_line = nodes.line[:-2] == nodes.line[2:]
    is_peak = (middle > before) & (middle >= after) & on_one_line
    rows, peaks = np.nonzero(is_peak)
    peaks += 1
    sides, heights = np.stack([peaks - 1, peaks + 1]), values[rows, peaks]
    falls, cells = heights - values[rows, sides], np.abs(nodes.position[sides] - nodes.position[peaks])
    # A concave log density stays under each side's slope, continued across the other side's cell. Twice that
    # rise leaves room for peaks that are not concave.
    rise = 2 * (np.nan_to_num(falls, posinf=0.0) / cells * cells[::-1]).max(axis=0)
    may_hold_mass = heights + rise + np.log(cells.sum(axis=0)) > values[rows, nodes.draws[peaks]] - NEGLIGIBLE
    unresolved = (falls.max(axis=0) > limit) & may_hold_mass
    return rows[unresolved], peaks[unresolved]


def refine(nodes: Nodes, log_density: LogDensity) -> tuple[Nodes, np.ndarray]:
    """`nodes` with more round each peak, and the log density at all of them. It is -inf where not finite."""

    def evaluate(line: np.ndarray, position: np.ndarray) -> np.ndarray:
        values = log_density(line, position)
        return np.where(np.isfinite(values), values, -np.inf)

    values = evaluate(*nodes)
    for _ in range(MOST_ROUNDS):
        peaks = unresolved_peaks(nodes, np.atleast_2d(values))[1]
        if not len(peaks):
            break
        # Rounding noise has a peak at every other node, so only each line's highest peaks are refined.
        peaks = peaks[np.lexsort((-np.atleast_2d(values)[:, peaks].max(axis=0), nodes.line[peaks]))]
        peaks = peaks[
            np.arange(len(peaks)) - np.searchsorted(nodes.line[peaks], nodes.line[peaks]) < MOST_PEAKS
        ]
        # A cell is known by the node at its upper end. Each of those beside a peak gets three new nodes.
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
