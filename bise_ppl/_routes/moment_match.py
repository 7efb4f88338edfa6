"""Moving the nearest run's draws to a target that their weights cannot reach.

A map fitted to the draws that it then weighs flatters them. So each half of every chain is moved by the map
fitted to the other half, and the verdict, with its probe, judges draws that no fit has seen.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np

from bise_ppl._engine import suggest
from bise_ppl._engine.analysis import Analysis
from bise_ppl._engine.findings import Findings
from bise_ppl._model import density
from bise_ppl._model.density import Draws
from bise_ppl._runs.pooled import take
from bise_ppl._targets.blocks import Block
from bise_ppl._verdict import probe, rules
from bise_ppl.core import affine
from bise_ppl.core.mixture import Mixture, Reach, Weights


def candidates(findings: Findings) -> np.ndarray:
    """The targets whose only fault is that they lie too far from the draws."""
    return np.array(
        sorted(target for target, faults in findings.faults.items() if faults.keys() <= rules.OUT_OF_REACH),
        int,
    )


class _Mover:
    """One run's draws on their way to one target. Densities here are whole, and include the Jacobian."""

    def __init__(self, analysis: Analysis, block: Block, number: int) -> None:
        pooled, run = analysis.pooled, analysis.pooled.runs[number]
        self.pooled, self.number, self.space = pooled, number, run.space
        self.source, self.target = pooled.densities[number], block.density
        rows = pooled.rows(number)
        late = np.arange(run.size) % run.shape[1] >= run.shape[1] // 2
        # A mixture keeps its draws sorted by batch.
        order = np.argsort(pooled.batches.of_draw[rows], kind="stable")
        order = order[pooled.usable[rows[order]]]
        self.rows, self.late = rows[order], late[order]
        draws = take(analysis.targets.draws, self.rows)
        self.others = {name: value for name, value in draws.items() if name not in run.space.free}
        self.points = run.space.unconstrain(draws, pooled.memory)
        # A guide that cannot score new draws has no terms, and its recorded density stands in for them.
        recorded = 0.0 if self.source else pooled.own_log_density[self.rows]
        self.log_source = self.log_density(self.source, self.points, self.others) + recorded
        kept = np.isfinite(self.log_source)
        self.maps = [self._fit(np.flatnonzero(kept & half)) for half in (self.late, ~self.late)]
        self.moved = np.where(self.late[:, None], self.maps[1](self.points), self.maps[0](self.points))
        self.log_det = np.where(self.late, self.maps[1].log_det, self.maps[0].log_det)

    def log_density(self, terms: density.Density, points: np.ndarray, others: Draws) -> np.ndarray:
        draws, log_jacobian = self.space.constrain(points, others, self.pooled.memory)
        total = density.log_density(terms, {}, draws, self.pooled.memory) + log_jacobian
        return np.where(np.isfinite(total), total, -np.inf)

    def _fit(self, rows: np.ndarray) -> affine.Affine:
        log_target = partial(self.log_density, self.target, others=take(self.others, rows))
        return affine.match(self.points[rows], self.log_source[rows], log_target)

    def reach(self, covers: np.ndarray) -> Reach:
        """The moved draws as a pool of one. Its density is divided out already, so it is flat."""
        pooled, runs, count = self.pooled, np.array([self.number]), len(self.rows)
        flat = np.zeros((1, count))
        mixture = Mixture(
            runs, self.rows, flat, np.zeros(count, int), pooled.r_eff[runs], pooled.batches, np.zeros(1)
        )
        log_target = self.log_density(self.target, self.moved, self.others) + self.log_det
        log_ratio = np.full((1, pooled.size), -np.inf)
        log_ratio[0, self.rows] = log_target - np.where(self.log_source > -np.inf, self.log_source, np.inf)
        return Reach(mixture, log_ratio, covers)

    def log_mixture(self, draws: Draws, points: np.ndarray, starts: np.ndarray) -> np.ndarray:
        """What the weights divide by, at new points, in the half of the draws from which each started."""
        others = {name: draws[name] for name in self.others}
        before = np.where(self.late[starts, None], self.maps[1].invert(points), self.maps[0].invert(points))
        log_moved = self.log_density(self.source, before, others) - self.log_det[starts]
        return np.log(len(self.rows)) + log_moved - self.log_density(self.pooled.common, points, others)


def _match(analysis: Analysis, findings: Findings, block: Block, number: int) -> None:
    mover = _Mover(analysis, block, number)
    reach = mover.reach(analysis.covers(block)[0])
    if not reach.possible[0]:
        return
    weights = Weights(reach, analysis.options.method)
    draws = mover.space.constrain(mover.moved, mover.others, analysis.pooled.memory)[0]
    analysis.record(findings, block, weights, draws)
    outcome = probe.Outcome()
    if block.index[0] not in findings.faults and mover.source:
        outcome = probe.look(analysis, mover.space, block, weights, draws, mover.log_mixture)
    if outcome.rule:
        findings.fail(block.index, outcome.rule)
    findings.put(block.index, "diagnostics", {"moment_matched": True, "probed": outcome.complete})


def match(analysis: Analysis, findings: Findings) -> Iterator[int]:
    """Fill in `findings` from moved draws, target by target. One that cannot be moved to stays empty."""
    for target in findings.index:
        block, plain = analysis.targets.one(target), Findings(np.array([target]))
        if isinstance(block, Block):
            next(analysis.weigh(plain, block), None)
            number = suggest.nearest_run(analysis.pooled, plain.get("log_ratio", "sketch")[0])
            if analysis.pooled.runs[number].space.free:
                _match(analysis, findings, block, number)
        yield 1


def keep_better(findings: Findings, moved: Findings) -> None:
    """Take over the targets for which moving the draws helped."""
    before = findings.get("ess")[np.searchsorted(findings.index, moved.index)]
    better = (moved.get("moment_matched") == 1) & (moved.reliable | (moved.get("ess") > before))
    findings.update(moved, moved.index[better])
