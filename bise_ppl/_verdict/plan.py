"""How large a probe the user's `probe=` pays for, given the cost of the model."""

from typing import NamedTuple

import numpy as np

from bise_ppl._sample import WeightedSample
from bise_ppl._verdict import alone
from bise_ppl.core.hmc import LEAPFROG_STEPS

# The budget for probing one target, in the operations that `Slice.work` counts. It amounts to a few tenths of
# a second. The walk and the scan are each made as large as this budget allows, within the limits below.
WORK = 1.5e9
# `benchmarks/unseen_mass.py` shows what the walk finds with each number of particles and steps. The smallest
# walk takes 1,024 gradients, which is a few percent of the cost of a fit, however costly the model.
FEWEST_STEPS, MOST_STEPS = 4, 40
FEWEST_PARTICLES, MOST_PARTICLES = 32, 256
FEWEST_GRADIENTS = FEWEST_PARTICLES * FEWEST_STEPS * LEAPFROG_STEPS
FEWEST_LINES, MOST_LINES = 16, 256
# The cost of scanning one line, and the cost of one gradient, both in evaluations of the density.
_PER_LINE, _PER_GRADIENT = 32, 3
# The bytes to budget for each latent value at a node of the scan. A value and its copies take 32 bytes, and
# the factor of 4 keeps the nodes to a quarter of the memory budget.
_BYTES = 4 * 32
# A model counts as cheap if one gradient takes less work than `_CHEAP`, and as costly if it takes more than
# `_COSTLY`, as a regression on 100,000 rows does. Both limits are judgements about running time.
_CHEAP, _COSTLY = 2e4, 1e7


def _gradient_work(sample: WeightedSample) -> float:
    keys = tuple(sorted(term.key for term in sample.block.density.values()))
    return _PER_GRADIENT * max(sample.block.program.graph.slice(keys).work, 1)


def is_costly(budget: bool | int, sample: WeightedSample) -> bool:
    """Whether the model is so costly that the probe should avoid its likelihood where it can.

    This is never so if the user's `budget` is a number of gradients.
    """
    return budget is True and _gradient_work(sample) > _COSTLY


def lines_that_fit(values: int, memory: float) -> int:
    """How many lines fit in `memory`, if the scan stores `values` numbers at each node."""
    return int(np.clip(memory / (_BYTES * _PER_LINE * values), FEWEST_LINES, MOST_LINES))


def lines_for_many(targets: int) -> int:
    """How many lines a scan can afford, if it evaluates `targets` targets at each node.

    A target is taken to cost 100 operations at a node. `FEWEST_LINES` are always allowed, since they have
    only an eighth as many nodes as a usual run has draws.
    """
    return max(int(WORK / (100 * _PER_LINE * targets)), FEWEST_LINES)


class Plan(NamedTuple):
    """The size of the probe: the walk's `particles` and `steps`, and the scan's numbers of lines.

    The ratio of target to runs is evaluated on `screened` lines, and the whole density on at most `lines`.
    """

    particles: int
    steps: int
    lines: int
    screened: int
    is_costly: bool

    @classmethod
    def of(cls, budget: bool | int, sample: WeightedSample) -> "Plan":
        """The largest walk and scan that the budget pays for, at the one target of `sample`."""
        work, costly = _gradient_work(sample), is_costly(budget, sample)
        gradients = WORK / work if budget is True else budget
        particles = MOST_PARTICLES if work < _CHEAP else MOST_PARTICLES // 4
        if costly or (budget is not True and gradients < particles * LEAPFROG_STEPS * FEWEST_STEPS):
            particles = FEWEST_PARTICLES
        steps = max(int(gradients / (particles * LEAPFROG_STEPS)), FEWEST_STEPS)
        if budget is True:
            steps = min(steps, MOST_STEPS)

        latent_values = sum(value[0].size for value in sample.draws.values())
        most = lines_that_fit(latent_values, sample.problem.pooled.memory)
        # We cannot count the work of a callback into Python, so we assume that it is costly.
        if sample.block.program.graph.calls_python:
            most = FEWEST_LINES
        lines = int(np.clip(gradients * _PER_GRADIENT / _PER_LINE, FEWEST_LINES, most))
        ratio_work = sum(term.graph.slice((term.key,)).work for term in alone.changed_terms(sample))
        screened = int(np.clip(WORK / (_PER_LINE * max(ratio_work, 1)), lines, most))
        return cls(particles, steps, lines, screened, costly)
