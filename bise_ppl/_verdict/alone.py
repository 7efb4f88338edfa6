"""The line scan for one target by itself.

The runs' draws cover their own posteriors. So the target can have unseen mass only where *the ratio*, its
density over the runs', is larger than at any draw. The target's whole density is evaluated only along the
lines on which that happens.
"""

from typing import NamedTuple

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


class Suspects(NamedTuple):
    """The scan's `lines`, and the first `nodes` of the directions in which the ratio gets large.

    `nearest` is the least distance, in sds, from a line's draw to a node with a large ratio.
    """

    lines: scan.Lines
    nodes: quadrature.Nodes
    nearest: float


def changed_terms(sample: WeightedSample) -> list[Term]:
    """The terms of the ratio of the target to the runs, without the terms and rows that they all share."""
    pooled = sample.problem.pooled
    differences = [density.difference(each, pooled.common) for each in pooled.densities]
    differences.append(density.difference(*sample.problem.without_shared_rows(sample.block)))
    return list({name: term for terms in differences for name, term in terms.items()}.values())


def harmless_excess(sample: WeightedSample) -> float:
    """By how much the log ratio may exceed its largest value at the draws, without failing the target.

    By the rule of three, a region where no draw landed holds at most `3 / n` of the runs' mass, for `n`
    effective draws. The target's mass there is then at most the largest weight, times three, times
    `exp(excess)`, with an allowance for autocorrelation.
    """
    weights = sample.weights
    at_largest_ratio = 3 * weights.ratios.max() / weights.error_model.r_eff
    allowed = thresholds.MOST_MISSED_MASS / np.sqrt(weights.ess[0])
    return max(float(np.log(allowed / at_largest_ratio)), thresholds.SCAN_MARGIN)


def suspect_lines(
    particles: Particles, most: int, screened: int, margin: float, rng: np.random.Generator
) -> Suspects | None:
    """Up to `most` lines on which the log ratio exceeds its largest at the draws by `margin`, or None.

    They are chosen from up to `screened` lines. That can be many more, because the ratio is cheap where only
    a prior or a few rows change.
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
    large = excess > margin
    if not large.any():
        return None
    # Only some directions can be followed up, so they are ranked by a rough guess at their unseen mass. The
    # guess takes the runs' posterior to be normal along the line, and uses the nodes with a large ratio.
    direction, promise = nodes.line // lines.shape[2], np.full(lines.shape[1], -np.inf)
    np.maximum.at(promise, direction[large], (excess - np.square(nodes.position) / 2)[large])
    followed = np.argsort(-promise)[: min(most // lines.shape[2], np.count_nonzero(promise > -np.inf))]
    return Suspects(lines, nodes.take(np.isin(direction, followed)), np.abs(nodes.position[large]).min())


def judge(particles: Particles, suspects: Suspects) -> Fault | None:
    """A fault if too much mass on the lines lies where the ratio is larger than at any draw, or else None."""
    lines = suspects.lines

    def log_density(line: np.ndarray, position: np.ndarray) -> np.ndarray:
        return particles.log_density(lines.points(line, position), lines.start[line])

    nodes, values = quadrature.refine(suspects.nodes, log_density)
    excess = particles.excess(lines.points(*nodes), lines.start[nodes.line])
    unseen = quadrature.shares(nodes, values + np.log(nodes.widths)) * (excess > thresholds.SCAN_MARGIN)
    if lines.severity(nodes, unseen).max() * np.sqrt(particles.sample.weights.ess[0]) <= 1:
        return None
    # The ratio is infinite where the runs have zero density. If most of the unseen mass lies there, the fault
    # is that the target's support is wider than the runs'.
    return Fault.SUPPORT if unseen[excess == np.inf].sum() > unseen.sum() / 2 else Fault.UNSEEN_MASS
