"""Grouping the targets that are too far for weights into blocks that share one compiled program."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from bise_ppl._faults import Faults
from bise_ppl._model.potential import Potential
from bise_ppl._model.program import KEY, Program
from bise_ppl._model.space import Space
from bise_ppl._routes import placement
from bise_ppl._routes.route import Prospects
from bise_ppl._routes.transport.posteriors import Posteriors
from bise_ppl._runs.evidence import log_evidence
from bise_ppl._runs.run import Run
from bise_ppl._sample import Failed
from bise_ppl._targets.block import Block, Invalid
from bise_ppl._targets.problem import Problem

# A route first tries this many targets of a large block. If half of the targets could pass, the chance that
# all the trials fail is 1 in 256.
TRIALS = 8
# The kinds of a program's outputs that determine its unconstrained space, or where that space is searched for
# unseen mass.
_OF_THE_SPACE = ("lower", "upper", "form", "used", "peaks")


@dataclass(frozen=True)
class FarBlock:
    """A `block` of the targets of `problem`, and the pooled `run` that is nearest to them."""

    problem: Problem
    block: Block
    run: int
    posteriors: Posteriors

    def take(self, rows: np.ndarray) -> "FarBlock":
        """Some of the targets."""
        return replace(self, block=self.block.take(rows), posteriors=self.posteriors.take(rows))

    def parts(self, bytes_each: float, most: int) -> Iterator["FarBlock"]:
        """Split the block into even pieces of at most `most` targets and half the memory budget."""
        count = len(self.block.index)
        most = int(np.clip(self.posteriors.memory / 2 / bytes_each, 1, most))
        return map(self.take, np.array_split(np.arange(count), -(-count // most)))

    def trials(self) -> "tuple[FarBlock, FarBlock] | None":
        """Split into a few trial targets and the rest. None if the block is too small for trials."""
        rows = np.arange(len(self.block.index))
        if len(rows) < 4 * TRIALS:
            return None
        first = placement.spread(len(rows), TRIALS)
        return self.take(first), self.take(np.setdiff1d(rows, first))

    def expecting(self, gradients: float) -> "FarBlock":
        """The block, set to compile for a job of about `gradients` gradients per target of the problem."""
        potential = self.posteriors.potential.expecting(gradients * self.problem.targets.size)
        return replace(self, posteriors=replace(self.posteriors, potential=potential))

    def generator(self, attempt: int) -> np.random.Generator:
        """Random numbers that depend on the targets alone, and not on the worker that has them."""
        return np.random.default_rng([self.problem.seed, int(self.block.index[0]), attempt])

    def failed(self, faults: Sequence[Faults]) -> tuple[Failed, ...]:
        """Convert one dict of faults per target into the `Failed` records that a sample holds."""
        pairs = zip(self.block.index[:, None], faults, strict=True)
        return tuple(Failed(index, fault, detail) for index, own in pairs for fault, detail in own.items())

    def log_constants(self, absolute: np.ndarray) -> np.ndarray:
        """The targets' `absolute` log normalising constants minus the run's, and the run's standard error.

        The result is `(2, target)`. It is NaN if the run's constant is unreliable, and for targets that are
        other data sets, whose evidences cannot be compared.
        """
        unknown, pooled = np.full((2, len(absolute)), np.nan), self.problem.pooled
        if self.block.of_data_sets:
            return unknown
        own = log_evidence(pooled.runs[self.run], seed=self.problem.seed, memory=pooled.memory)
        return unknown if own.faults else np.array([absolute - own.value, np.full(len(absolute), own.mcse)])


def _form(program: Program) -> object:
    """A signature that is equal for two programs with the same unconstrained space."""
    outputs = {key: program.graph.ids[key] for key in program.graph.keys(*_OF_THE_SPACE)}
    return outputs, [program.sites[name].support for name in program.latents], program.angles


def _space_of(problem: Problem, block: Block, start: Run) -> Space | None:
    """The unconstrained space that a block's targets share.

    None if their spaces differ, or if their latent sites are not the runs'.
    """
    program, graph = block.program, block.program.graph
    lacks_a_site = program.latents.keys() - set(program.named("latent"))
    draws_values = any(KEY in graph.reads(term.key) for term in block.density.values())
    if program.resized or lacks_a_site or draws_values or start.space.held:
        return None
    if any(graph.reads(key) & block.inputs.keys() for key in graph.keys(*_OF_THE_SPACE)):
        return None
    if _form(program) == _form(start.program):
        return start.space
    concrete = problem.one(int(block.index[0]))
    return Space(concrete.program) if isinstance(concrete, Block) else None


def _potential_of(
    problem: Problem, block: Block | Invalid, start: Run, needs_gradient: bool
) -> tuple[Space, Potential] | None:
    if not isinstance(block, Block) or not start.health.sound:
        return None
    # A density merges sites whose terms are identical. The rows of two such sites could then not be given
    # different weights, so this block cannot share a potential.
    graph = block.program.graph
    ids = [graph.ids[key] for key in graph.keys("term")]
    if block.extra_weights and len(set(ids)) < len(ids):
        return None
    space = _space_of(problem, block, start)
    if space is None:
        return None
    potential = Potential.of(
        space,
        block.density,
        problem.pooled.memory,
        count=len(block.index),
        inputs=block.inputs,
        extra_weights=block.extra_weights,
        needs_gradient=needs_gradient,
    )
    return None if potential is None else (space, potential)


def far_blocks(
    problem: Problem, prospects: Prospects, *, needs_gradient: bool
) -> Iterator[FarBlock | np.ndarray]:
    """Yield blocks of targets that share a compiled program, and an index array for targets that cannot."""
    pooled, nearest = problem.pooled, np.zeros(len(prospects.index), int)
    if len(pooled.runs) > 1:
        nearest[:] = [placement.nearest_run(pooled, sketch) for sketch in prospects.sketches]
    for run in np.unique(nearest).tolist():
        start, log_weights = pooled.runs[run], np.where(pooled.owner == run, 0.0, -np.inf)
        for block in problem.blocks(prospects.index[nearest == run]):
            found = _potential_of(problem, block, start, needs_gradient)
            if found is None or isinstance(block, Invalid):
                yield block.index
                continue
            rng = np.random.default_rng([problem.seed, 4])
            posteriors = Posteriors.of(*found, start, pooled.draws, log_weights, pooled.memory, rng)
            yield FarBlock(problem, block, run, posteriors)


def needs_no_weights(problem: Problem, block: Block) -> bool:
    """Whether to skip weights, because the block's targets are other data sets that can get fresh draws.

    Weights need each data set's likelihood at every old draw, which costs more than drawing from a fitted
    proposal. The data sets would also share their Monte Carlo errors, so averaging over them would not shrink
    those errors.
    """
    return block.of_data_sets and _potential_of(problem, block, problem.pooled.runs[0], True) is not None
