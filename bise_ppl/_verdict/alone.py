"""The line scan for one target by itself.

The runs have covered their own posteriors, so the target can have unseen mass only where its ratio to them is
larger than at any draw. Its whole density is evaluated only along the lines on which that happens.
"""

import numpy as np

from bise_ppl import _thresholds as thresholds
from bise_ppl._faults import Fault
from bise_ppl._model import density
from bise_ppl._model.density import Term
from bise_ppl._runs.pooled import take
from bise_ppl._sample import WeightedSample
from bise_ppl._verdict import scan
from bise_ppl._verdict.particles import Particles
from bise_ppl.core import lines as quadrature


def changed_terms(sample: WeightedSample) -> list[Term]:
    """The terms of the ratio: those of the target and of the runs, less those that all of them share."""
    pooled = sample.problem.pooled
    densities = [*pooled.densities, sample.block.density]
    differences = (density.difference(each, pooled.common) for each in densities)
    return list({name: term for terms in differences for name, term in terms.items()}.values())


def suspect_lines(
    particles: Particles, most: int, screened: int, rng: np.random.Generator
) -> tuple[scan.Lines, quadrature.Nodes] | None:
    """Up to `most` lines along which the ratio passes the draws' largest, with their first nodes, if any.

    The ratio is cheap where only a prior changes, so it is evaluated on more lines: `screened` of them.
    """
    sample, space = particles.sample, particles.space
    names = {name for term in changed_terms(sample) for name in term.graph.reads(term.key)}
    draws = take(sample.draws, particles.rows)
    peaks = scan.component_means(space, sample.block.program, draws, particles.memory)
    repeats = 8 if most >= 4 * scan.MOST_DIRECTIONS else 4
    lines = scan.lay_lines(
        space, particles.points[None], screened, rng, most_repeats=repeats, names=names, peaks=peaks
    )
    if lines is None:
        return None
    nodes = lines.first_nodes(rng)
    excess = particles.excess(lines.points(*nodes), lines.start[nodes.line])
    # Only some directions can be followed up, so they are ranked by a rough guess at their unseen mass. The
    # guess takes the source to be normal along the line, and uses the nodes where the ratio is large.
    direction, promise = nodes.line // lines.shape[2], np.full(lines.shape[1], -np.inf)
    large = excess > thresholds.SCAN_MARGIN
    np.maximum.at(promise, direction[large], (excess - np.square(nodes.position) / 2)[large])
    followed = np.argsort(-promise)[: min(most // lines.shape[2], np.count_nonzero(promise > -np.inf))]
    return (lines, nodes.take(np.isin(direction, followed))) if len(followed) else None


def judge(particles: Particles, lines: scan.Lines, nodes: quadrature.Nodes) -> Fault | None:
    """The fault, if too much mass along some lines lies where the ratio passes the draws' largest."""

    def log_density(line: np.ndarray, position: np.ndarray) -> np.ndarray:
        return particles.log_density(lines.points(line, position), lines.start[line])

    nodes, values = quadrature.refine(nodes, log_density)
    excess = particles.excess(lines.points(*nodes), lines.start[nodes.line])
    unseen = quadrature.shares(nodes, values + np.log(nodes.widths)) * (excess > thresholds.SCAN_MARGIN)
    if lines.severity(nodes, unseen).max() * np.sqrt(particles.sample.weights.ess[0]) <= 1:
        return None
    # The ratio is infinite where the runs have zero density. If most of the unseen mass lies there, the fault
    # is that the target's support is wider than the runs'.
    return Fault.SUPPORT if unseen[excess == np.inf].sum() > unseen.sum() / 2 else Fault.UNSEEN_MASS
