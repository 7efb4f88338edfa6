"""The first route: the runs' own draws, weighted by the user's `method`."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from bise_ppl import _thresholds as thresholds
from bise_ppl._errors import NeedsFreshDraws
from bise_ppl._faults import Fault, Faults
from bise_ppl._model.program import KEY, explain
from bise_ppl._routes.review import Fixed, Review
from bise_ppl._routes.route import Prospects, Route
from bise_ppl._routes.transport.blocks import needs_no_weights
from bise_ppl._runs.pooled import take
from bise_ppl._sample import Failed, NoSample, Note, Outcome, WeightedSample, about
from bise_ppl._targets.block import Block, Invalid
from bise_ppl._targets.problem import LARGEST_BLOCK, Problem
from bise_ppl._targets.tracing import FEW
from bise_ppl._verdict import rules
from bise_ppl._verdict.rays import Stretches
from bise_ppl.core.mixture import Mixture, Reach

# When transport is allowed, weights are tried only if the data bear on at most this many new latent values,
# which have to be drawn from their prior. Each such value divides the effective size several times over. The
# limit is a judgement, and affects only the running time.
MOST_NEW_VALUES = 4


def _is_better_transported(problem: Problem, block: Block) -> bool:
    """Whether to skip weights, because the data depend on a new latent site or on many new latent values.

    Weights would draw those values from their prior. Such draws seldom fit the data, and compiling their
    sampler takes longer than transport does. With more than a few targets, weights are never skipped.
    """
    program = block.program
    count = sum(np.inf if plan is None else plan.fresh.sum() for plan in program.resized.values())
    bear = any(KEY in program.graph.reads(("term", site)) for site in program.parts.likelihood)
    return problem.targets.size <= FEW and count > MOST_NEW_VALUES and bear


@dataclass(frozen=True)
class Weighing(Route):
    """Importance weights on the runs' own draws, which all the targets share.

    `a_step` says that transport comes later on the ladder. Targets that would be slow or hopeless to weigh
    are then left to it.
    """

    method: str
    a_step: bool = False

    name = "weights"
    label = "Reweighting"
    task_size = LARGEST_BLOCK

    def suits(self, faults: Faults) -> bool:
        """Every target starts here."""
        return True

    def outcomes(self, problem: Problem, prospects: Prospects) -> Iterator[Outcome]:
        """The samples of whole blocks of targets, judged by all rules but the probe."""
        for block in problem.blocks(prospects.index):
            yield from self.weigh(problem, block)

    def weigh(self, problem: Problem, block: Block | Invalid) -> Iterator[Outcome]:
        """Weigh a block's targets. Yield a sample for each group of runs that is the best for some targets.

        A group holds runs whose posteriors overlap. Targets that cannot be weighed come as a `NoSample`.
        """
        pooled, index = problem.pooled, block.index
        if isinstance(block, Invalid):
            fault = Fault.OTHER_SITES if isinstance(block.error, NeedsFreshDraws) else Fault.INVALID
            yield NoSample(index, (Failed(index, fault, explain(block.error)),))
            return
        if self.a_step and _is_better_transported(problem, block):
            yield NoSample(index, (Failed(index, Fault.OTHER_SITES, "data bear on new latent values"),))
            return
        if self.a_step and needs_no_weights(problem, block):
            yield NoSample(index, (Failed(index, Fault.FEW_DRAWS, "the data differ from the runs'"),))
            return
        values = problem.evaluate(block)
        covers, uncovered = rules.judge_support(problem, block)
        faults = [*rules.judge_density(index, values), uncovered]
        log_target = values.log_density
        log_target[~(log_target < np.inf)] = -np.inf
        with np.errstate(invalid="ignore"):
            sketch = log_target[:, pooled.sampled] - pooled.own_log_density[pooled.sampled]

        reaches = [mixture.reach(log_target, covers) for mixture in pooled.mixtures]
        ess = np.stack([_best_ess(*pair) for pair in zip(pooled.mixtures, reaches, strict=True)])
        possible = ess.max(axis=0) >= 0
        faults += rules.judge_possible(index, values, possible)
        # A target fails if two groups of runs that do not overlap both give it a fair effective size. A guide
        # whose density is known only at its own draws is not counted, because it forms a group of its own
        # even where it overlaps a run.
        linkable = [pooled.runs[mixture.runs[0]].graph is not None for mixture in pooled.mixtures]
        faults.append(Failed(index[(ess[linkable] > thresholds.RIVAL_ESS).sum(axis=0) > 1], Fault.SPLIT))
        notes = [Note(index, text) for text in block.notes]

        if not possible.all():
            yield NoSample(index[~possible], about(index[~possible], faults), sketch[~possible])
        for number, (mixture, reach) in enumerate(zip(pooled.mixtures, reaches, strict=True)):
            rows = np.flatnonzero(possible & (ess.argmax(axis=0) == number))
            if len(rows):
                sample = self._sample(problem, block.take(rows), mixture, reach.take(rows), sketch[rows])
                yield rules.judge_weights(sample.remarked([*faults, *notes]))

    def _sample(
        self, problem: Problem, block: Block, mixture: Mixture, reach: Reach, sketch: np.ndarray
    ) -> WeightedSample:
        pooled, weights = problem.pooled, mixture.weigh(reach, self.method)
        share = np.zeros((len(block.index), len(pooled.runs)))
        log_kappa = np.full_like(share, np.inf)
        share[:, mixture.runs], log_kappa[:, mixture.runs] = mixture.share(weights.values), reach.log_kappa
        return WeightedSample(
            problem,
            block,
            self.name,
            draws=take(problem.draws, mixture.index),
            rows=mixture.index,
            mixture=mixture,
            weights=weights,
            log_evidence=mixture.log_evidence(reach, weights),
            share=share,
            log_kappa=log_kappa[:, pooled.twins],
            sketch=sketch,
        )

    def review(self, problem: Problem, passed: Prospects, fixed: Fixed = lambda target: {}) -> Stretches:
        """What the probe finds. `fixed` gives the latent values that a target's folds integrate out."""
        return Review(self.probe, replace(self, a_step=False).weigh, problem, passed).results(fixed)


@dataclass(frozen=True)
class MixtureWeighing(Weighing):
    """The same draws, weighted against the mixture of all the runs, so one run can fill another's tails."""

    method: str = "mixture"

    name = "mixture"

    def suits(self, faults: Faults) -> bool:
        """Only the targets that the first route found to be within reach of the mixture's weights."""
        return Fault.NEEDS_MIXTURE in faults


def _best_ess(mixture: Mixture, reach: Reach) -> np.ndarray:
    """Each target's effective size with runs weighted by 1 / κ, or -1 if the target rules out every draw."""
    return np.where(reach.log_evidence > -np.inf, mixture.ess(reach.log_kappa, -reach.log_kappa), -1)
