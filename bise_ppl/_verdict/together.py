"""One line scan for many targets that share their draws and have no order: folds, replicates or data sets.

A fold's log density is the full-data log density minus the log likelihoods of the fold's rows. So the rows'
log likelihoods at one set of nodes serve to look for every fold's unseen modes at once. More nodes are needed
only for a target that has a peak of its own between them.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from bise_ppl import _thresholds as thresholds
from bise_ppl._model.density import Draws
from bise_ppl._verdict.particles import Particles
from bise_ppl._verdict.scan import Lines
from bise_ppl.core import lines as quadrature
from bise_ppl.core.lines import Nodes

# A callable that takes the positions of some targets, and some draws. It yields their log densities minus
# that of a reference target, as arrays `(target, draw)` for consecutive chunks of targets.
LogRatios = Callable[[np.ndarray, Draws], Iterable[np.ndarray]]
# A target's log ratios at the nodes are compared with its largest log ratio at this many draws. Few draws are
# enough, because the comparison only has to tell a new mode from a mode that the reference target also has,
# such as a mirror image.
_COMPARED_DRAWS = 64
# Targets that have peaks of their own are refined in groups of this size, and each group shares its new
# nodes. The size affects only the running time.
_GROUP = 32


@dataclass(frozen=True)
class _Scan:
    """Many targets along `lines` through the reference target's `particles`.

    Each target's largest log ratio at the draws is taken from the particles `compared`.
    """

    particles: Particles
    lines: Lines
    log_ratios: LogRatios
    compared: np.ndarray

    def log_reference(self, line: np.ndarray, position: np.ndarray) -> np.ndarray:
        return self.particles.log_density(self.lines.points(line, position), self.lines.start[line])

    def excesses(self, targets: np.ndarray, nodes: Nodes) -> Iterator[np.ndarray]:
        """Each log ratio at the nodes, minus its largest at the draws, in chunks `(target, node)`."""
        particles, count = self.particles, len(self.compared)
        points = np.concatenate([particles.points[self.compared], self.lines.points(*nodes)])
        draws = particles.draws_at(points, np.r_[self.compared, self.lines.start[nodes.line]])
        for chunk in self.log_ratios(targets, draws):
            yield chunk[:, count:] - chunk[:, :count].max(axis=1, keepdims=True)

    def severity(self, nodes: Nodes, log_density: np.ndarray, excess: np.ndarray) -> np.ndarray:
        """Each target's largest `Lines.severity` over the directions.

        Mass counts as unseen if it is outside the draws' range, and its ratio is larger than at the draws.
        """
        kept = quadrature.has_mass(nodes, log_density)
        unseen = self.lines.is_outside(nodes)[kept] & (excess[:, kept] > thresholds.SCAN_MARGIN)
        if not unseen.any():
            return np.zeros(len(excess))
        share = quadrature.shares(nodes.take(kept), log_density[:, kept] + np.log(nodes.widths[kept]))
        return self.lines.severity(nodes.take(kept), share * unseen).max(axis=1)

    def refined_severity(self, targets: np.ndarray, nodes: Nodes) -> np.ndarray:
        """Like `severity`, for a few targets, after adding nodes that resolve their own peaks."""

        def log_density(line: np.ndarray, position: np.ndarray) -> np.ndarray:
            excess = np.concatenate(list(self.excesses(targets, Nodes(line, position))))
            return self.log_reference(line, position) + excess

        nodes, values = quadrature.refine(nodes, log_density)
        return self.severity(nodes, values, values - self.log_reference(*nodes))


def have_unseen_mass(
    particles: Particles, lines: Lines, log_ratios: LogRatios, ess: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Which targets have too much mass outside the draws' range, for their effective sizes `ess`."""
    scan = _Scan(particles, lines, log_ratios, rng.integers(len(particles.points), size=_COMPARED_DRAWS))
    nodes, log_reference = quadrature.refine(lines.first_nodes(rng), scan.log_reference)
    outside, severity, has_own_peak = lines.is_outside(nodes), np.zeros(len(ess)), np.zeros(len(ess), bool)
    start = 0
    for excess in scan.excesses(np.arange(len(ess)), nodes):
        log_density = log_reference + excess
        log_density[~np.isfinite(log_density)] = -np.inf
        severity[start : start + len(excess)] = scan.severity(nodes, log_density, excess)
        # The limit for a resolved peak is doubled here. Otherwise a peak that the nodes barely resolve for
        # the reference target would count as a new peak of every target.
        rows, peaks = quadrature.unresolved_peaks(nodes, log_density, 2 * quadrature.RESOLVED)
        peaked = rows[outside[peaks]]
        has_own_peak[start + peaked] = True
        start += len(excess)
    suspects = np.flatnonzero(has_own_peak)
    for start in range(0, len(suspects), _GROUP):
        group = suspects[start : start + _GROUP]
        severity[group] = scan.refined_severity(group, nodes)
    return severity * np.sqrt(ess) > 1
