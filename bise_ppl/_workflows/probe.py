"""Rule 5: looking for target mass that no draw reached.

Weights cannot show such mass. So particles are resampled from the draws and moved under the target, and those
that pass the largest target-to-pool ratio of any draw are counted.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from bise_ppl._model import density
from bise_ppl._model.density import Density, Draws
from bise_ppl._model.potential import Potential
from bise_ppl._model.program import KEY
from bise_ppl._model.space import Space
from bise_ppl._pool.table import take
from bise_ppl._workflows.analysis import Analysis
from bise_ppl._workflows.findings import Findings
from bise_ppl._workflows.targets import Block
from bise_ppl.core import hmc
from bise_ppl.core.mixture import Weights
from bise_ppl.core.summaries import resample

# One target's budget. A cheap model gets the most steps, and a costly one what WORK pays for. One for which
# even the fewest steps would cost MOST_WORK is not probed unless the user gives a number of gradients.
MOST_STEPS, FEWEST_STEPS = 40, 4
WORK, MOST_WORK = 1.5e9, 2e10
FEWEST_PARTICLES = 32


@dataclass(frozen=True)
class Outcome:
    """The rule that a probe found broken, if any, and whether it could look everywhere."""

    rule: str | None = None
    complete: bool = False


def _plan(potential: Potential, probe: bool | int) -> tuple[int, int]:
    """The particles and steps that the budget pays for."""
    particles = potential.particles
    if probe is not True:
        particles = particles if probe >= particles * hmc.LEAPS * FEWEST_STEPS else FEWEST_PARTICLES
        return particles, probe // (particles * hmc.LEAPS)
    step = potential.work * particles * hmc.LEAPS
    return particles, 0 if step * FEWEST_STEPS > MOST_WORK else int(
        np.clip(WORK / step, FEWEST_STEPS, MOST_STEPS)
    )


def _metric(analysis: Analysis, space: Space, weights: Weights, draws: Draws) -> hmc.Metric:
    """From a resample, mixed with plain draws of the leading run so that few weights cannot flatten it."""
    leading = weights.mixture.owner == weights.share[0].argmax()
    rows = resample(weights.reach.weights[0] + 0.3 * leading / leading.sum(), 2048, np.random.default_rng(0))
    points = space.unconstrain(take(draws, rows), analysis.table.memory)
    return hmc.Metric(points[np.isfinite(points).all(axis=1)])


def _broken_rule(weights: Weights, log_ratio: np.ndarray, standard: np.ndarray) -> str | None:
    reach, r_eff = weights.reach, weights.mixture.r_eff.mean()
    excess = (
        np.where(np.isnan(log_ratio), -np.inf, log_ratio) - reach.log_evidence[0] - reach.log_weights.max()
    )
    if (excess == np.inf).mean() > 0.01:
        return "support"
    many = hmc.is_unseen(excess, reach.weights.max(), weights.pareto_k[0], r_eff)
    return "unseen" if many or hmc.is_material(excess, standard, weights.ess[0]) else None


def look(
    analysis: Analysis,
    space: Space,
    target: Density,
    weights: Weights,
    draws: Draws,
    log_source: Callable[[Draws, np.ndarray, np.ndarray], np.ndarray],
) -> Outcome:
    """Probe one target. `log_source(draws, points, rows)` is the density that the weights divide by.

    It is asked at moved particles, as draws and as points of `space`, that started from `rows` of `draws`.
    """
    table, memory = analysis.table, analysis.table.memory
    potential = Potential.of(space, target, memory) if analysis.options.probe else None
    particles, steps = (0, 0) if potential is None else _plan(potential, analysis.options.probe)
    if potential is None or steps < FEWEST_STEPS:
        return Outcome()
    rng = np.random.default_rng([analysis.options.seed, 2])
    rows = resample(weights.reach.weights[0], particles, rng)
    start = space.unconstrain(take(draws, rows), memory)
    inside = np.isfinite(start).all(axis=1)
    if inside.mean() < 0.5:
        return Outcome()
    rows, start = rows[inside], start[inside]
    others = {name: value[rows] for name, value in draws.items() if name not in space.free}
    metric = _metric(analysis, space, weights, draws)
    points, moved = hmc.move(
        partial(potential.leap, others, metric), start, potential.at(others, start)[0], steps, rng
    )
    ends = space.constrain(points, others, memory)[0]
    with np.errstate(invalid="ignore"):
        log_ratio = density.log_density(target, table.common, ends, memory) - log_source(ends, points, rows)
    standard = (points - start.mean(axis=0)) / np.where(metric.scale > 0, metric.scale, np.inf)
    rule = _broken_rule(weights, log_ratio, standard)
    drew_new_values = any(KEY in term.graph.reads(term.key) for term in target.values())
    return Outcome(rule, rule is not None or (moved > 0.5 and not space.held and not drew_new_values))


def _look_at(analysis: Analysis, target: int) -> Outcome:
    table, block = analysis.table, analysis.targets.one(target)
    found = next(analysis.weigh(Findings(block.index), block), None) if isinstance(block, Block) else None
    if found is None or not isinstance(block, Block):
        return Outcome()
    weights = found[1]
    mixture = weights.mixture
    if table.runs[mixture.runs[0]].graph is None:
        return Outcome()

    def log_source(draws: Draws, points: np.ndarray, rows: np.ndarray) -> np.ndarray:
        return mixture.at(
            np.stack(
                [
                    density.log_density(table.densities[run], table.common, draws, table.memory)
                    for run in mixture.runs
                ]
            )
        )

    space = table.runs[mixture.runs[weights.share[0].argmax()]].space
    return look(analysis, space, block.density, weights, analysis.draws_of(mixture), log_source)


def _cells(analysis: Analysis, findings: Findings) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The targets that passed so far, by the run that serves them most and the side of it on which they lie.

    Each cell comes nearest first, with how many grid steps its targets are from the run along each axis.
    """
    design, index = analysis.design, findings.index[findings.reliable]
    if not len(index):
        return
    positions, served_by = design.positions(index), findings.get("share")[findings.reliable].argmax(axis=1)
    sides, steps = positions.copy(), np.zeros_like(positions)
    for at, axis in ((at, axis) for at, axis in enumerate(design.axes) if axis.numeric):
        places = np.array([axis.place_of(run.settings) for run in analysis.table.runs])
        origins = np.where(np.isnan(places), np.median(axis.labels), places)
        values = np.sort(axis.labels)
        offset = (
            np.searchsorted(values, axis.labels[positions[:, at]])
            - np.searchsorted(values, origins)[served_by]
            + 0.5
        )
        sides[:, at], steps[:, at] = offset > 0, np.abs(offset) + 0.5
    cell = np.unique(np.c_[served_by, sides], axis=0, return_inverse=True)[1].ravel()
    for members in np.split(np.lexsort((steps.sum(axis=1), cell)), np.cumsum(np.bincount(cell))[:-1]):
        yield index[members], steps[members]


def probe(analysis: Analysis, findings: Findings) -> Iterator[int]:
    """Apply rule 5 to the targets that pass the others, and yield the number settled after each cell.

    In each cell the probe looks at the farthest target along each axis and at the weakest. They vouch for the
    rest. After a failure it bisects for the nearest target that fails, and fails all beyond it. So the cost
    does not grow with the fineness of the grid.
    """
    outcomes: dict[int, Outcome] = {}

    def fails(target: int) -> bool:
        if target not in outcomes:
            outcomes[target] = _look_at(analysis, target)
        return outcomes[target].rule is not None

    for members, steps in _cells(analysis, findings):
        ess, stop = findings.get("ess")[np.searchsorted(findings.index, members)], len(members)
        while stop:
            picks = {
                stop - 1,
                int(ess[:stop].argmin()),
                *(stop - 1 - steps[:stop][::-1].argmax(axis=0)).tolist(),
            }
            failed = [pick for pick in picks if fails(members[pick])]
            if not failed:
                findings.put(
                    members[:stop],
                    "diagnostics",
                    {"probed": all(outcomes[members[pick]].complete for pick in picks)},
                )
                break
            low, high = -1, min(failed)
            while high - low > max(1, len(members) // 64):
                middle = (low + high) // 2
                low, high = (low, middle) if fails(members[middle]) else (middle, high)
            rule = outcomes[members[high]].rule
            assert rule is not None
            findings.fail(members[low + 1 : stop], rule, "found by the probe" * (rule == "support"))
            findings.put(members[low + 1 : stop], "diagnostics", {"probed": True})
            stop = low + 1
        yield len(members)
