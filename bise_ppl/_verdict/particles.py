"""Particles: a resample of one target's weighted draws, as points of the unconstrained space."""

from dataclasses import dataclass

import numpy as np

from bise_ppl._model import density
from bise_ppl._model.density import Density, Draws
from bise_ppl._model.space import Space
from bise_ppl._runs.pooled import take
from bise_ppl._sample import WeightedSample
from bise_ppl._targets.block import Block
from bise_ppl._targets.folds import FoldBlock
from bise_ppl._targets.replicates import weighted_change
from bise_ppl.core.summaries import resample


def log_densities(block: Block, own: Density, minus: Density, draws: Draws, memory: float) -> np.ndarray:
    """The sum of the log density terms `own` minus the terms `minus`, at any `draws`, as `(target, draw)`.

    It includes the change from any rows that the block's targets leave out or weight differently.
    """
    terms, count = density.difference(own, minus), len(next(iter(draws.values())))
    values = density.term_values(terms, draws, memory, block.inputs)
    total = density.add_up(terms, values, own, (len(block.index), count)).log_density
    if isinstance(block, FoldBlock):
        total += np.concatenate(list(block.full.log_ratios(block.deletions, draws)))
    elif block.extra_weights:
        total += weighted_change(block, draws, memory)
    return total


@dataclass(frozen=True)
class Particles:
    """Some draws of a one-target `sample`: their indices `rows`, and their `points` in `space`."""

    sample: WeightedSample
    space: Space
    rows: np.ndarray
    points: np.ndarray

    @classmethod
    def of(
        cls, sample: WeightedSample, weights: np.ndarray, count: int, rng: np.random.Generator
    ) -> "Particles":
        """`count` draws picked by `weights`, less any that lie outside the leading run's support."""
        pooled, rows = sample.problem.pooled, resample(weights, count, rng)
        space = pooled.runs[sample.leading_run].space
        points = space.unconstrain(take(sample.draws, rows), pooled.memory)
        inside = np.isfinite(points).all(axis=1)
        return cls(sample, space, rows[inside], points[inside])

    @property
    def memory(self) -> float:
        """The memory budget."""
        return self.sample.problem.pooled.memory

    def held(self, which: np.ndarray | slice = slice(None)) -> Draws:
        """The values that stay fixed as the particles `which` move: discrete sites and random keys."""
        rows = self.rows[which]
        return {name: value[rows] for name, value in self.sample.draws.items() if name not in self.space.free}

    def draws_at(self, points: np.ndarray, which: np.ndarray) -> Draws:
        """The particles `which`, moved to `points`, as draws."""
        return self.space.constrain(points, self.held(which), self.memory)[0]

    def log_density(self, points: np.ndarray, which: np.ndarray) -> np.ndarray:
        """The target's log density at `points`, with the Jacobian. It needs no gradient."""
        draws, log_jacobian = self.space.constrain(points, self.held(which), self.memory)
        block = self.sample.block
        return log_densities(block, block.density, {}, draws, self.memory)[0] + log_jacobian

    def excess(self, points: np.ndarray, which: np.ndarray) -> np.ndarray:
        """How far the log ratio of target to runs at `points` exceeds the largest at the draws.

        The terms and the rows that the two share are not evaluated, so a change of prior never reads the
        data, and appended rows cost only themselves.
        """
        sample, draws = self.sample, self.draws_at(points, which)
        pooled, mixture = sample.problem.pooled, sample.mixture
        assert mixture is not None, "only the runs' own draws have a density to compare with"
        own, common = sample.problem.without_shared_rows(sample.block)
        log_target = log_densities(sample.block, own, common, draws, self.memory)[0]
        by_run = [
            density.log_density(pooled.densities[run], pooled.common, draws, self.memory)
            for run in mixture.runs
        ]
        largest = sample.log_evidence.value[0] + np.log(sample.weights.ratios.max())
        excess = log_target - mixture.at(np.stack(by_run)) - largest
        return np.where(np.isnan(excess), -np.inf, excess)
