"""Moving the nearest run's draws to a target that their weights cannot reach.

A map fitted to the draws that it then weighs flatters them. So each half of every chain is moved by the map
fitted to the other half, and the verdict, with its probe, judges draws that no fit has seen.
"""

from collections.abc import Iterator

import numpy as np

from bise_ppl._model import density
from bise_ppl._model.density import Draws
from bise_ppl._pool.table import take
from bise_ppl._workflows import probe, suggest, verdict
from bise_ppl._workflows.analysis import Analysis
from bise_ppl._workflows.findings import Findings
from bise_ppl._workflows.targets import Block
from bise_ppl.core import affine
from bise_ppl.core.mixture import Mixture, Reach, Weights


def candidates(findings: Findings) -> np.ndarray:
    """The targets whose only fault is that they lie too far from the draws."""
    return np.array(
        sorted(target for target, faults in findings.faults.items() if faults.keys() <= verdict.OUT_OF_REACH),
        int,
    )


def _match(analysis: Analysis, findings: Findings, block: Block, number: int) -> None:
    table, memory = analysis.table, analysis.table.memory
    run, space, target = table.runs[number], table.runs[number].space, block.density
    rows = table.rows(number)
    half = (np.arange(run.size) % run.shape[1] >= run.shape[1] // 2)[table.usable[rows]]
    rows = rows[table.usable[rows]]
    draws = take(analysis.targets.draws, rows)
    others = {name: value for name, value in draws.items() if name not in space.free}
    points = space.unconstrain(draws, memory)
    if not np.isfinite(points).all():
        return

    def log_density(terms: density.Density, points: np.ndarray, others: Draws) -> np.ndarray:
        """At moved points no term cancels, so this is the whole density, with its Jacobian."""
        moved, log_jacobian = space.constrain(points, others, memory)
        return np.nan_to_num(
            density.log_density(terms, {}, moved, memory) + log_jacobian,
            nan=-np.inf,
            posinf=-np.inf,
            neginf=-np.inf,
        )

    source = table.densities[number]
    log_source = (
        log_density(source, points, others)
        if source
        else table.own_log_density[rows] + space.constrain(points, others, memory)[1]
    )
    kept = np.isfinite(log_source)
    maps = []
    for fitted in (np.flatnonzero(half & kept), np.flatnonzero(~half & kept)):
        own = take(others, fitted)
        maps.append(
            affine.match(points[fitted], log_source[fitted], lambda at, own=own: log_density(target, at, own))
        )
    moved = np.where(half[:, None], maps[1](points), maps[0](points))
    log_det = np.where(half, maps[1].log_det, maps[0].log_det)
    log_ratio = np.full((1, table.size), -np.inf)
    log_ratio[0, rows[kept]] = (log_density(target, moved, others) + log_det)[kept] - log_source[kept]

    # The moved draws are a pool of one, whose density is divided out already.
    owner = np.zeros(len(rows), int)
    mixture = Mixture(
        np.array([number]),
        rows,
        np.zeros((1, len(rows))),
        owner,
        table.r_eff[[number]],
        table.batches,
        np.zeros(1),
    )
    reach = Reach(mixture, log_ratio, analysis.covers(block)[0])
    if not reach.possible[0]:
        return
    order = np.searchsorted(rows, mixture.index)
    weights, moved_draws = (
        Weights(reach, analysis.options.method),
        take(space.constrain(moved, others, memory)[0], order),
    )
    analysis.record(findings, block, weights, moved_draws)

    def log_moved(draws: Draws, points: np.ndarray, starts: np.ndarray) -> np.ndarray:
        """The density of the moved draws, on the scale of `Table`, in the half from which each particle came."""
        own, held = order[starts], {name: draws[name] for name in others}
        before = np.where(half[own, None], maps[1].invert(points), maps[0].invert(points))
        return log_density(source, before, held) - log_det[own] - log_density(table.common, points, held)

    outcome = probe.Outcome()
    if findings.reliable[np.searchsorted(findings.index, block.index[0])] and source:
        outcome = probe.look(analysis, space, target, weights, moved_draws, log_moved)
    if outcome.rule:
        findings.fail(block.index, outcome.rule)
    findings.put(block.index, "diagnostics", {"moment_matched": True, "probed": outcome.complete})


def match(analysis: Analysis, findings: Findings) -> Iterator[int]:
    """Fill in `findings` from moved draws, target by target. One that cannot be moved to stays empty."""
    for target in findings.index:
        block, plain = analysis.targets.one(target), Findings(np.array([target]))
        if isinstance(block, Block):
            next(analysis.weigh(plain, block), None)
            number = suggest.nearest_run(analysis.table, plain.get("log_ratio", "sketch")[0])
            if analysis.table.runs[number].space.free:
                _match(analysis, findings, block, number)
        yield 1


def keep_better(findings: Findings, moved: Findings) -> None:
    """Take over the targets for which moving the draws helped."""
    before = findings.get("ess")[np.searchsorted(findings.index, moved.index)]
    better = (moved.get("moment_matched") == 1) & (moved.reliable | (moved.get("ess") > before))
    findings.update(moved, moved.index[better])
