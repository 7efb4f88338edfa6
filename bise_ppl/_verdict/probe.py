"""Rule 5: looking for target mass that no draw reached.

Weights cannot show such mass. So particles are resampled from the draws and moved under the target, and those
that pass the largest target-to-pool ratio of any draw are counted. Scouts then try jumps that the
particles could not make.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from bise_ppl._engine.analysis import Analysis
from bise_ppl._engine.findings import Findings
from bise_ppl._model import density
from bise_ppl._model.density import Draws
from bise_ppl._model.potential import Potential
from bise_ppl._model.program import KEY
from bise_ppl._model.space import Space
from bise_ppl._runs.pooled import PooledDraws, take
from bise_ppl._targets.blocks import Block
from bise_ppl._verdict import scouts
from bise_ppl.core import hmc, jumps
from bise_ppl.core.mixture import Weights
from bise_ppl.core.summaries import resample

# One target's budget. A cheap model gets the most steps, and a costly one what WORK pays for. One for which
# even the fewest steps would cost MOST_WORK is not probed unless the user gives a number of gradients.
MOST_STEPS, FEWEST_STEPS = 40, 4
WORK, MOST_WORK = 1.5e9, 2e10
FEWEST_PARTICLES = 32

# The density that the weights divide by. It is asked at moved particles: as draws, as points of the space,
# and with the rows of the draws from which they started.
LogSource = Callable[[Draws, np.ndarray, np.ndarray], np.ndarray]


@dataclass(frozen=True)
class Outcome:
    """The rule that a probe found broken, if any, and whether it could look everywhere."""

    rule: str | None = None
    complete: bool = False


def _plan(potential: Potential, probe: bool | int) -> tuple[int, int]:
    """The particles and steps that the budget pays for."""
    particles = potential.particles
    if probe is not True:
        particles = particles if probe >= particles * hmc.LEAPFROG_STEPS * FEWEST_STEPS else FEWEST_PARTICLES
        return particles, probe // (particles * hmc.LEAPFROG_STEPS)
    step = potential.work * particles * hmc.LEAPFROG_STEPS
    return particles, 0 if step * FEWEST_STEPS > MOST_WORK else int(
        np.clip(WORK / step, FEWEST_STEPS, MOST_STEPS)
    )


def _metric(analysis: Analysis, space: Space, weights: Weights, draws: Draws) -> hmc.Metric:
    """From a resample, mixed with plain draws of the leading run so that few weights cannot flatten it."""
    leading = weights.mixture.owner == weights.share[0].argmax()
    rows = resample(weights.reach.weights[0] + 0.3 * leading / leading.sum(), 2048, np.random.default_rng(0))
    points = space.unconstrain(take(draws, rows), analysis.pooled.memory)
    return hmc.Metric(points[np.isfinite(points).all(axis=1)])


@dataclass(frozen=True)
class _Search:
    """One target's particles, which start as the `rows` of `draws`, at the points `start` of `space`."""

    pooled: PooledDraws
    space: Space
    target: Block
    weights: Weights
    log_source: LogSource
    potential: Potential
    metric: hmc.Metric
    draws: Draws
    rows: np.ndarray
    start: np.ndarray

    def _others(self, rows: np.ndarray) -> Draws:
        return {name: value[rows] for name, value in self.draws.items() if name not in self.space.free}

    def _excess(self, points: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """How far the log ratio at `points` passes the draws' largest."""
        pooled, reach = self.pooled, self.weights.reach
        ends = self.space.constrain(points, self._others(rows), pooled.memory)[0]
        log_ratio = density.log_density(self.target.density, pooled.common, ends, pooled.memory)
        log_ratio -= self.log_source(ends, points, rows) + reach.log_evidence[0] + reach.log_weights.max()
        return np.where(np.isnan(log_ratio), -np.inf, log_ratio)

    def _standard(self, points: np.ndarray) -> np.ndarray:
        scale = self.metric.scale
        return (points - self.start.mean(axis=0)) / np.where(scale > 0, scale, np.inf)

    def walk(self, steps: int, rng: np.random.Generator) -> tuple[str | None, float]:
        """The rule that steps of HMC show to be broken, if any, and the part of the particles that moved."""
        weights, others = self.weights, self._others(self.rows)
        level = self.potential.at(others, self.start)[0]
        leap = partial(self.potential.leap, others, self.metric)
        points, moved = hmc.move(leap, self.start, level, steps, rng)
        excess = self._excess(points, self.rows)
        if (excess == np.inf).mean() > 0.01:
            return "support", moved
        top, r_eff = weights.reach.weights.max(), weights.mixture.r_eff.mean()
        pull = self._standard(points) * (excess > hmc.MARGINS[0])[:, None]
        found = hmc.is_unseen(excess, top, weights.pareto_k[0], r_eff) or hmc.is_material(
            pull, weights.ess[0]
        )
        return "unseen" if found else None, moved

    def jump(self, count: int, rng: np.random.Generator) -> str | None:
        """The rule that `count` scouts for each particle show to be broken, if any."""
        particles, sd = take(self.draws, self.rows), self.metric.scale
        sent = scouts.send(self.pooled, self.space, self.target, particles, self.start, sd, count, rng)
        if sent is None:
            return None
        shape, points = sent.log_proposal.shape, sent.points.reshape(-1, len(sd))
        rows = np.repeat(self.rows, count + 1)
        if not (beyond := self._excess(points, rows).reshape(shape) > hmc.MARGINS[0]).any():
            return None
        level = self.potential.at(self._others(rows), points)[0].reshape(shape)
        chance = jumps.chances(level - sent.log_proposal) * beyond
        # A spike at the mean moves no mean, so the last column is the mass itself, which moves the evidence.
        pull = np.c_[np.einsum("pc,pcd->pd", chance, self._standard(sent.points)), chance.sum(axis=1)]
        parties = (pull[sent.coordinate == each] for each in np.unique(sent.coordinate))
        return "unseen" if any(hmc.is_material(party, self.weights.ess[0]) for party in parties) else None


def look(
    analysis: Analysis, space: Space, target: Block, weights: Weights, draws: Draws, log_source: LogSource
) -> Outcome:
    """Probe one target, whose `weights` on `draws` divide by `log_source`."""
    pooled, memory = analysis.pooled, analysis.pooled.memory
    potential = Potential.of(space, target.density, memory) if analysis.options.probe else None
    particles, steps = (0, 0) if potential is None else _plan(potential, analysis.options.probe)
    if potential is None or steps < FEWEST_STEPS:
        return Outcome()
    rng = np.random.default_rng([analysis.options.seed, 2])
    rows = resample(weights.reach.weights[0], particles, rng)
    start = space.unconstrain(take(draws, rows), memory)
    inside = np.isfinite(start).all(axis=1)
    if inside.mean() < 0.5:
        return Outcome()
    metric = _metric(analysis, space, weights, draws)
    search = _Search(
        pooled, space, target, weights, log_source, potential, metric, draws, rows[inside], start[inside]
    )
    with np.errstate(all="ignore"):
        rule, moved = search.walk(steps, rng)
        rule = rule or search.jump(min(steps, MOST_STEPS), rng)
    drew_new_values = any(KEY in term.graph.reads(term.key) for term in target.density.values())
    return Outcome(rule, rule is not None or (moved > 0.5 and not space.held and not drew_new_values))


def look_at(analysis: Analysis, target: int) -> Outcome:
    """Probe one target of a design, under the weights of the pool's own draws."""
    pooled, block = analysis.pooled, analysis.targets.one(target)
    found = next(analysis.weigh(Findings(block.index), block), None) if isinstance(block, Block) else None
    if found is None or not isinstance(block, Block):
        return Outcome()
    weights = found[1]
    mixture = weights.mixture
    if pooled.runs[mixture.runs[0]].graph is None:
        return Outcome()

    def log_source(draws: Draws, points: np.ndarray, rows: np.ndarray) -> np.ndarray:
        return mixture.at(
            np.stack(
                [
                    density.log_density(pooled.densities[run], pooled.common, draws, pooled.memory)
                    for run in mixture.runs
                ]
            )
        )

    space = pooled.runs[mixture.runs[weights.share[0].argmax()]].space
    return look(analysis, space, block, weights, analysis.draws_of(mixture), log_source)
