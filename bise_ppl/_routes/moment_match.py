"""Moving the nearest run's draws to a target that their weights cannot reach.

A map fitted to the draws that it then weighs flatters them. So each half of every chain is moved by the map
fitted to the other half, and the verdict, with its probe, judges draws that no fit has seen.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from bise_ppl._faults import TOO_FAR, Faults
from bise_ppl._model import density
from bise_ppl._model.density import Density, Draws
from bise_ppl._routes import placement
from bise_ppl._routes.route import Prospects, Route
from bise_ppl._runs.pooled import take
from bise_ppl._sample import Outcome, WeightedSample, of_one_run
from bise_ppl._targets.block import Block
from bise_ppl._targets.problem import Problem
from bise_ppl._verdict import rules
from bise_ppl.core import affine

# On the way to transport: the most neighbours that are each moved to. And the effective draws for each
# dimension under which the tempered moments of half a run add about 1 to log κ by their noise alone.
CROWD, LEAST_DRAWS_PER_DIMENSION = 8, 15
# Fitting the maps takes tens of passes over the draws, which is several times the gradients of transport.
# From this much work for a pass on, that outweighs what transport spends beside its gradients.
MOST_WORK = 2e7


@dataclass(frozen=True)
class _Densities:
    """Whole log densities at points of one run's unconstrained space, the Jacobian included."""

    problem: Problem
    run: int

    def at(self, terms: Density, points: np.ndarray, held: Draws) -> np.ndarray:
        pooled = self.problem.pooled
        draws, log_jacobian = pooled.runs[self.run].space.constrain(points, held, pooled.memory)
        total = density.log_density(terms, {}, draws, pooled.memory) + log_jacobian
        return np.where(np.isfinite(total), total, -np.inf)


@dataclass(frozen=True)
class _Move:
    """The maps for the early and the `late` half of the draws."""

    early_map: affine.Affine
    late_map: affine.Affine
    late: np.ndarray

    def __call__(self, points: np.ndarray) -> np.ndarray:
        return np.where(self.late[:, None], self.late_map(points), self.early_map(points))

    def invert(self, points: np.ndarray, starts: np.ndarray) -> np.ndarray:
        """Where `points` come from, each under the map of the draw from which it started."""
        return np.where(self.late[starts, None], self.late_map.invert(points), self.early_map.invert(points))

    @property
    def log_det(self) -> np.ndarray:
        return np.where(self.late, self.late_map.log_det, self.early_map.log_det)


def _moved_sample(problem: Problem, block: Block, number: int) -> WeightedSample | None:
    """The draws of the run `number`, moved and weighed. None if all are then impossible."""
    pooled, run, densities = problem.pooled, problem.pooled.runs[number], _Densities(problem, number)
    rows, target = pooled.rows_by_batch(number), block.density
    draws = take(problem.draws, rows)
    held = {name: value for name, value in draws.items() if name not in run.space.free}
    points = run.space.unconstrain(draws, pooled.memory)
    # A guide that cannot score new draws has no terms, and its recorded density stands in for them.
    log_own = densities.at(run.density, points, held) + (0.0 if run.density else pooled.own_log_density[rows])

    def fitted_to(half: np.ndarray) -> affine.Affine:
        used = np.flatnonzero(half & np.isfinite(log_own))
        return affine.match(points[used], log_own[used], partial(densities.at, target, held=take(held, used)))

    late = (rows - pooled.rows(number)[0]) % run.shape[1] >= run.shape[1] // 2
    move = _Move(fitted_to(late), fitted_to(~late), late)
    moved = move(points)
    log_ratio = (
        densities.at(target, moved, held) + move.log_det - np.where(log_own > -np.inf, log_own, np.inf)
    )
    if not (log_ratio > -np.inf).any():
        return None

    def log_source(ends: Draws, points: np.ndarray, starts: np.ndarray) -> np.ndarray:
        others = {name: ends[name] for name in held}
        log_moved = densities.at(run.density, move.invert(points, starts), others) - move.log_det[starts]
        log_scale = np.log(len(rows)) - pooled.log_constant(number).value
        return log_scale + log_moved - densities.at(pooled.common, points, others)

    draws = run.space.constrain(moved, held, pooled.memory)[0]
    return of_one_run(
        problem,
        block,
        MomentMatching.name,
        number,
        draws,
        log_ratio[None],
        log_source if run.density else None,
    )


def _is_better_transported(problem: Problem, block: Block, number: int) -> bool:
    """New latent values are not moved, a map fitted in many dimensions is noisy, and a pass may be costly."""
    run = problem.pooled.runs[number]
    dimensions = sum(math.prod(shape) for shape in run.space.shapes.values())
    draws_per_dimension = run.size * problem.pooled.r_eff[number] / dimensions
    work = run.size * block.program.graph.slice(tuple(term.key for term in block.density.values())).work
    return bool(block.program.resized) or draws_per_dimension < LEAST_DRAWS_PER_DIMENSION or work > MOST_WORK


@dataclass(frozen=True)
class MomentMatching(Route):
    """For a posterior that has moved or stretched, and kept its shape.

    If it is only `a_step` on the way to transport, it leaves to that what would be slow or hopeless here.
    """

    a_step: bool = False

    name = "moment_match"
    label = "Moving draws"
    task_size = 4
    costly = True

    def suits(self, faults: Faults) -> bool:
        """Targets whose only fault is that they lie too far from the draws."""
        return bool(faults) and faults.keys() <= TOO_FAR

    def worth_trying(self, problem: Problem, index: np.ndarray) -> np.ndarray:
        """A few transported runs serve a crowd of neighbours for less than moving the draws to each."""
        if not self.a_step:
            return index
        few = [each for each in problem.targets.neighbourhoods(index) if len(each) <= CROWD]
        return np.sort(np.concatenate([index[:0], *few]))

    def outcomes(self, problem: Problem, prospects: Prospects) -> Iterator[Outcome]:
        """A sample for each target, probed by itself."""
        for target, sketch in zip(prospects.index.tolist(), prospects.sketches, strict=True):
            block, number = problem.one(target), placement.nearest_run(problem.pooled, sketch)
            if not isinstance(block, Block) or not problem.pooled.runs[number].space.free:
                continue
            if self.a_step and _is_better_transported(problem, block, number):
                continue
            covers = rules.judge_support(problem, block)[0][0, number]
            if covers and (sample := _moved_sample(problem, block, number)) is not None:
                yield self.probe.judge(rules.judge_weights(sample))
