"""One program for many targets of a grid, with the settings that vary as its inputs.

Tracing a setting lets one compiled function serve a whole grid, but it can change what the model computes. A
comparison or a division of whole numbers may come out otherwise than on plain numbers, and the graph shows if
there is any. A model may also branch on a setting's type, which leaves no mark in the graph, so the traced
model is held against the concrete one too. Where either check fails, or tracing does, each target is traced
by itself.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from bise_ppl._jaxpr.compiled import evaluate
from bise_ppl._model import density
from bise_ppl._model.density import Density, Draws
from bise_ppl._model.program import KEY, Program, setting_input
from bise_ppl._runs.pooled import take
from bise_ppl._targets import rows
from bise_ppl._targets.axis import Axis, positions_of
from bise_ppl._targets.block import Block, Invalid
from bise_ppl._targets.change import Change
from bise_ppl._targets.problem import Problem

# Up to this many targets, tracing each is quicker than compiling for all and checking that.
FEW = 8


def blocks(problem: Problem, axes: Sequence[Axis], index: np.ndarray) -> Iterator[Block | Invalid]:
    """The targets `index` of a grid, with as many of its settings traced as the model allows."""
    numeric = [at for at, axis in enumerate(axes) if axis.kind == "setting" and axis.numeric]
    # Whole numbers are the likeliest to be shapes, so they are the first to be given up.
    traced = tuple(sorted(numeric, key=lambda at: axes[at].labels.dtype.kind == "f"))
    if any(axis.kind == "replicate" for axis in axes):
        return _replicate_blocks(problem, axes, index)
    return _blocks(problem, axes, index, traced, ())


def _cells(axes: Sequence[Axis], index: np.ndarray, free: Sequence[int]) -> dict[tuple[int, ...], list[int]]:
    """The targets `index` by their positions along the axes that are not `free` and need their own trace."""
    fixed = [at for at, axis in enumerate(axes) if at not in free and not axis.scales_terms]
    cells = defaultdict(list)
    for target, cell in zip(index.tolist(), positions_of(axes, index)[:, fixed].tolist(), strict=True):
        cells[tuple(cell)].append(target)
    return cells


def _replicate_blocks(problem: Problem, axes: Sequence[Axis], index: np.ndarray) -> Iterator[Block | Invalid]:
    """Replicates share the program in which every weight is 1, where weights only scale its terms."""
    at = next(at for at, axis in enumerate(axes) if axis.kind == "replicate")
    for targets in _cells(axes, index, [at]).values():
        first, members, example = problem.one(targets[0]), np.array(targets), axes[at].values[0]
        if isinstance(first, Block):
            change = problem.targets.change(targets[0])
            ones = Change(row_weights={site: np.ones_like(weights) for site, weights in example.items()})
            program = problem.trace(change.then(ones))
        if isinstance(first, Invalid) or not rows.is_linear(program, example):
            yield from map(problem.one, targets)
            continue
        replicates = [axes[at].values[position] for position in positions_of(axes, members)[:, at]]
        extra = {site: np.stack([each[site].ravel() for each in replicates]) - 1 for site in example}
        yield replace(_block(axes, members, program, (), ()), extra_weights=extra)


def _blocks(
    problem: Problem, axes: Sequence[Axis], index: np.ndarray, traced: tuple[int, ...], notes: tuple[str, ...]
) -> Iterator[Block | Invalid]:
    if math.prod(len(axes[at].values) for at in traced) <= FEW:
        traced = ()
    for cell, targets in _cells(axes, index, traced).items():
        members = np.array(targets)
        if not traced:
            first = problem.one(targets[0])
            if isinstance(first, Invalid):
                yield Invalid(members, first.error)
            else:
                yield _block(axes, members, first.program, (), notes)
            continue
        if (traced, cell) not in problem.cache.traced:
            problem.cache.traced[traced, cell] = _trace(problem, axes, targets[0], traced)
        if (program := problem.cache.traced[traced, cell]) is not None:
            block = _block(axes, members, program, traced, notes)
            if program.is_smooth_in(axes[at].key for at in traced):
                ranges = {setting_input(axes[at].key): np.unique(axes[at].labels) for at in traced}
                block = replace(block, smooth_ranges=ranges)
            yield block
        else:
            note = f"the model was traced anew for each value of {axes[traced[0]].key!r}, which is slower"
            yield from _blocks(problem, axes, members, traced[1:], (*notes, note))


def _block(
    axes: Sequence[Axis], index: np.ndarray, program: Program, traced: tuple[int, ...], notes: tuple[str, ...]
) -> Block:
    positions = positions_of(axes, index)
    inputs = {setting_input(axes[at].key): axes[at].labels[positions[:, at]] for at in traced}
    powers = {
        axis.key: np.take(axis.values, positions[:, at]) for at, axis in enumerate(axes) if axis.scales_terms
    }
    return Block(index, program, inputs, powers, notes)


def _trace(problem: Problem, axes: Sequence[Axis], member: int, traced: tuple[int, ...]) -> Program | None:
    """The program with the `traced` axes as inputs, if it agrees with the concrete one across them."""
    examples = {axes[at].key: axes[at].labels[0].item() for at in traced}
    try:
        program = problem.trace(problem.targets.change(member), examples)
    except Exception:
        return None
    if not program.is_exact_in(examples):
        return None
    position, agreed = positions_of(axes, np.array([member]))[0], 0
    for fraction in (0, 1, 0.5, 0.25, 0.75):
        for at in traced:
            position[at] = np.argsort(axes[at].labels)[round(fraction * (len(axes[at].labels) - 1))]
        target = int(np.ravel_multi_index(tuple(position), [len(axis.values) for axis in axes]))
        concrete = problem.one(target)
        if not _agree(problem, _block(axes, concrete.index, program, traced, ()), concrete):
            return None
        agreed += isinstance(concrete, Block)
        if agreed == 3:
            break
    return program if agreed else None


def _agree(problem: Problem, traced: Block, concrete: Block | Invalid) -> bool:
    """Whether two forms of one target give the same density and quantities at a few draws."""
    pooled = problem.pooled
    draws = take(problem.draws, pooled.sampled.ravel()[:: math.ceil(len(pooled.runs) / 4)])
    if isinstance(concrete, Invalid):
        return not np.isfinite(_log_density(traced, pooled.common, draws, pooled.memory)).any()
    if traced.program.sites != concrete.program.sites:
        return False
    shared = density.shared([traced.density, concrete.density])
    one, other = (_log_density(block, shared, draws, pooled.memory) for block in (traced, concrete))
    if not np.allclose(one, other, 1e-5, 1e-3, equal_nan=True):
        return False
    graphs, few = (traced.program.graph, concrete.program.graph), take(draws, np.arange(4))
    for key in graphs[1].keys("value"):
        if graphs[0].ids.get(key) != graphs[1].ids[key]:
            one, other = (evaluate(graph, [key], few, pooled.memory, traced.inputs)[key] for graph in graphs)
            scale = np.nanmax(np.abs(other.astype(float)), initial=0)
            if not np.allclose(one, other, 1e-4, 1e-5 * scale, equal_nan=True):
                return False
    return True


def _log_density(block: Block, minus: Density, draws: Draws, memory: float) -> np.ndarray:
    terms = density.difference(block.density, minus)
    values = density.term_values(terms, draws, memory, block.inputs)
    return density.add_up(terms, values, block.density, (1, len(draws[KEY]))).log_density
