"""One line scan for all folds, which finds a mode that opens when some rows are left out.

A fold's density at any point is that of the model with all its rows, less the fold's rows. So the same nodes,
with their pointwise log likelihoods, serve every fold.
"""

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from bise_ppl import _thresholds as thresholds
from bise_ppl._model.density import Draws
from bise_ppl._verdict.particles import Particles
from bise_ppl._verdict.scan import Lines
from bise_ppl.core import lines as quadrature
from bise_ppl.core.lines import Nodes

# Each fold's log density less that of the model with all rows, at some draws: `(fold, draw)`, in chunks of
# folds.
LogRatios = Callable[[Draws], Iterable[np.ndarray]]
# A fold's ratios at the nodes are compared with its largest at this many draws. More would cost more than the
# nodes do, and the comparison has only to tell a new mode from a mirror image of the old one.
_REFERENCE_DRAWS = 64


def have_unseen_mass(
    particles: Particles, lines: Lines, log_ratios: LogRatios, ess: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Which folds have mass outside the draws' range, where their ratios are larger than at the draws."""
    reference = rng.integers(len(particles.points), size=_REFERENCE_DRAWS)

    def log_density(line: np.ndarray, position: np.ndarray) -> np.ndarray:
        return particles.log_density(lines.points(line, position), lines.start[line])

    def excesses(nodes: Nodes) -> Iterator[np.ndarray]:
        points = np.concatenate([particles.points[reference], lines.points(*nodes)])
        for chunk in log_ratios(particles.draws_at(points, np.r_[reference, lines.start[nodes.line]])):
            yield chunk[:, len(reference) :] - chunk[:, : len(reference)].max(axis=1, keepdims=True)

    def log_envelope(line: np.ndarray, position: np.ndarray) -> np.ndarray:
        """The highest of the folds' densities, which has a peak wherever one of them does."""
        highest = np.zeros(len(line))
        for excess in excesses(Nodes(line, position)):
            highest = np.fmax(highest, np.fmax.reduce(excess, axis=0))
        return log_density(line, position) + highest

    # The main peak is resolved first, by evaluations that do not go through the folds.
    nodes = quadrature.refine(lines.first_nodes(rng), log_density)[0]
    nodes, envelope = quadrature.refine(nodes, log_envelope)
    kept = quadrature.has_mass(nodes, envelope)
    nodes, log_widths, envelope = nodes.take(kept), np.log(nodes.widths[kept]), envelope[kept]
    whole, outside = log_density(*nodes), lines.is_outside(nodes)
    if not (outside & (envelope > whole + thresholds.SCAN_MARGIN)).any():
        return np.zeros(len(ess), bool)
    sizes = []
    for excess in excesses(nodes):
        share = quadrature.shares(nodes, whole + log_widths + excess)
        sizes.append(lines.severity(nodes, share * (outside & (excess > thresholds.SCAN_MARGIN))).max(axis=1))
    return np.concatenate(sizes) * np.sqrt(ess) > 1
