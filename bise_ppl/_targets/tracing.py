"""One program for many targets of a grid, with the settings that vary as its inputs.

Tracing a setting lets one compiled function serve a whole grid, but it can change what the model computes. So
there are two checks. A comparison or a division of whole numbers may give another result on traced values
than on plain numbers, so the graph is searched for those. A model may also branch on a setting's type, which
leaves no mark in the graph, so the traced model is compared with the *concrete* one, whose settings are plain
numbers. Where either check fails, or tracing does, each target is traced by itself.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from bise_ppl._jaxpr.compiled import evaluate
from bise_ppl._model import density
from bise_ppl._model.density import Density, Draws
from bise_ppl._model.program import KEY, Program, setting_input
from bise_ppl._runs.pooled import take
from bise_ppl._targets import replicates
from bise_ppl._targets.axis import Axis, positions_of
from bise_ppl._targets.block import Block, Invalid
from bise_ppl._targets.change import Change, as_python
from bise_ppl._targets.datasets import Datasets
from bise_ppl._targets.problem import Problem

# With up to this many targets, tracing each target is quicker than compiling one program for all and checking
# it. The check alone traces the model four times, and compiling costs about as much again.
FEW = 8
# The program with traced settings is compared with the model at plain settings at this many targets: both
# ends of the grid and its middle.
_CHECKED = 3


def blocks(
    problem: Problem, axes: Sequence[Axis], datasets: Datasets, index: np.ndarray
) -> Iterator[Block | Invalid]:
    """The targets `index` of a grid, with as many of its settings traced as the model allows."""
    layout = _Layout(problem, axes, datasets)
    if any(axis.kind == "replicate" for axis in axes):
        return layout.replicate_blocks(index)
    numeric = [at for at, axis in enumerate(axes) if axis.kind == "setting" and axis.numeric]
    # If tracing fails, axes are dropped from the front of this list. Integer settings come first, because
    # they are the likeliest to set an array's shape. Data sets come last.
    numeric.sort(key=lambda at: axes[at].labels.dtype.kind == "f")
    return layout.blocks(index, (*numeric, *layout.data_axes), ())


@dataclass(frozen=True)
class _Layout:
    """Sorts the targets of a grid into blocks. `traced` always lists the axes whose values are inputs."""

    problem: Problem
    axes: Sequence[Axis]
    datasets: Datasets

    @property
    def data_axes(self) -> list[int]:
        return [at for at, axis in enumerate(self.axes) if axis.kind == "dataset"]

    def _cells(self, index: np.ndarray, free: Sequence[int]) -> dict[tuple[int, ...], list[int]]:
        """Group the targets `index` by their positions on the axes that need a trace for each value.

        Those are all the axes except the `free` ones and the powers of whole sites.
        """
        fixed = [at for at, axis in enumerate(self.axes) if at not in free and not axis.scales_terms]
        cells = defaultdict(list)
        for target, cell in zip(
            index.tolist(), positions_of(self.axes, index)[:, fixed].tolist(), strict=True
        ):
            cells[tuple(cell)].append(target)
        return cells

    def replicate_blocks(self, index: np.ndarray) -> Iterator[Block | Invalid]:
        """Blocks of replicates. If weights only scale terms, they share the program with all weights 1."""
        problem = self.problem
        at = next(at for at, axis in enumerate(self.axes) if axis.kind == "replicate")
        weights = self.axes[at].values
        ones = Change(row_weights={site: np.ones_like(each) for site, each in weights[0].items()})
        for targets in self._cells(index, [at]).values():
            is_valid = isinstance(problem.one(targets[0]), Block)
            program = problem.trace(problem.targets.change(targets[0]).then(ones)) if is_valid else None
            if program is None or not replicates.is_linear(program, weights[0]):
                yield from map(problem.one, targets)
                continue
            members = np.array(targets)
            chosen = [weights[position] for position in positions_of(self.axes, members)[:, at]]
            extra = {site: np.stack([each[site].ravel() for each in chosen]) - 1 for site in ones.row_weights}
            yield replace(self._block(members, program, ()), extra_weights=extra)

    def blocks(
        self, index: np.ndarray, traced: tuple[int, ...], notes: tuple[str, ...]
    ) -> Iterator[Block | Invalid]:
        """Blocks with the `traced` axes as inputs. If tracing fails, it is retried without the first axis."""
        problem = self.problem
        if math.prod(len(self.axes[at].values) for at in traced) <= FEW:
            traced = ()
        for cell, targets in self._cells(index, traced).items():
            members = np.array(targets)
            if not traced:
                first = problem.one(targets[0])
                if isinstance(first, Invalid):
                    yield Invalid(members, first.error)
                else:
                    yield replace(self._block(members, first.program, ()), notes=notes)
                continue
            if (traced, cell) not in problem.cache.traced:
                problem.cache.traced[traced, cell] = self._trace(targets[0], traced)
            program = problem.cache.traced[traced, cell]
            if program is not None:
                ranges = self._smooth_ranges(program, traced)
                yield replace(self._block(members, program, traced), notes=notes, smooth_ranges=ranges)
                continue
            is_data = traced[0] in self.data_axes
            each = "data set" if is_data else f"value of {self.axes[traced[0]].key!r}"
            note = f"the model was traced anew for each {each}, which is slower"
            yield from self.blocks(members, () if is_data else traced[1:], (*notes, note))

    def _smooth_ranges(self, program: Program, traced: tuple[int, ...]) -> dict[str, np.ndarray]:
        axes = [self.axes[at] for at in traced]
        if not all(axis.numeric for axis in axes) or not program.is_smooth_in(axis.key for axis in axes):
            return {}
        return {setting_input(axis.key): np.unique(axis.labels) for axis in axes}

    def _values(self, index: np.ndarray, traced: tuple[int, ...]) -> dict[str, np.ndarray]:
        """The traced settings by name, each `(target, ...)`."""
        positions = positions_of(self.axes, index)
        numeric = [at for at in traced if self.axes[at].numeric]
        values = {self.axes[at].key: self.axes[at].labels[positions[:, at]] for at in numeric}
        return (
            values if len(numeric) == len(traced) else values | self.datasets.at(positions[:, self.data_axes])
        )

    def _block(self, index: np.ndarray, program: Program, traced: tuple[int, ...]) -> Block:
        inputs = {setting_input(name): values for name, values in self._values(index, traced).items()}
        powers = {
            axis.key: np.take(axis.values, positions)
            for axis, positions in zip(self.axes, positions_of(self.axes, index).T, strict=True)
            if axis.scales_terms
        }
        of_data_sets = any(self.axes[at].kind == "dataset" for at in traced)
        return Block(index, program, inputs, powers, of_data_sets=of_data_sets)

    def _checked_targets(self, member: int, traced: tuple[int, ...]) -> tuple[list[int], list[int]]:
        """Two lists of targets at which to check a traced program.

        The first has the data sets with the extreme integers, and the second is spread along the `traced`
        axes. All agree with the target `member` on the other axes.
        """
        sizes = [len(axis.values) for axis in self.axes]
        position = positions_of(self.axes, np.array([member]))[0]
        spread: list[int] = []
        extreme = []
        for fraction in (0.75, 0.25, 0.5, 1, 0):
            for at in traced:
                order = np.argsort(self.axes[at].labels) if self.axes[at].numeric else np.arange(sizes[at])
                position[at] = order[round(fraction * (sizes[at] - 1))]
            spread.insert(0, int(np.ravel_multi_index(tuple(position), sizes)))
        for place in self.datasets.extremes() if traced[-1] in self.data_axes else ():
            position[self.data_axes] = place
            extreme.append(int(np.ravel_multi_index(tuple(position), sizes)))
        return extreme, spread

    def _trace(self, member: int, traced: tuple[int, ...]) -> Program | None:
        """The program with the `traced` axes as inputs. None if it fails or differs from the concrete one."""
        problem = self.problem
        examples = {
            name: as_python(values[0]) for name, values in self._values(np.array([member]), traced).items()
        }
        try:
            program = problem.trace(problem.targets.change(member), examples)
            forward = problem.forward(program).program
        except Exception:
            return None
        # Data that lose no digits in the program's precision give the same comparisons and indices as in
        # NumPy. So only the other traced settings need the check for exactness.
        whole = [name for name, stack in self.datasets.stacks.items() if _keeps_digits(stack, program)]
        rounded = examples.keys() - whole
        if not program.is_exact_in(rounded) or not (forward is program or forward.is_exact_in(rounded)):
            return None
        extreme, spread = self._checked_targets(member, traced)
        agreed = 0
        for target in [*extreme, *spread]:
            concrete = problem.one(target)
            if not _agree(problem, self._block(concrete.index, program, traced), concrete):
                return None
            agreed += isinstance(concrete, Block)
            if agreed == max(_CHECKED, len(extreme) + 1):
                break
        return program if agreed else None


def _keeps_digits(stack: np.ndarray, program: Program) -> bool:
    """Whether data lose nothing in the precision of a program."""
    if program.graph.x64 or stack.dtype.itemsize < 8:
        return True
    return np.array_equal(stack, stack.astype(f"{stack.dtype.kind}4"), equal_nan=True)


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
    graphs = [problem.forward(block.program).program.graph for block in (traced, concrete)]
    few = take(draws, np.arange(4))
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
