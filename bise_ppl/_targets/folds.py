"""Folds: the targets of a grid, each without some of its rows.

A fold's log density is the full-data one less the log likelihoods of its rows. So one matrix of pointwise log
likelihoods serves all the folds. Only a few folds need their own trace of the model, such as one whose rows
limit the posterior's support.
"""

import math
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import sparse

from bise_ppl._errors import BiseError
from bise_ppl._model import coverage
from bise_ppl._model.density import Draws
from bise_ppl._model.program import Program
from bise_ppl._runs.pooled import PooledDraws, take
from bise_ppl._targets.axis import Axis
from bise_ppl._targets.block import Block, Invalid
from bise_ppl._targets.change import Change
from bise_ppl._targets.grid import Grid
from bise_ppl._targets.naming import Naming
from bise_ppl._targets.partition import Partition
from bise_ppl._targets.problem import Problem
from bise_ppl._targets.row_terms import PlainTerms, RowTerms, Spans, Tiles
from bise_ppl._targets.rows import Rows

# These two thresholds affect only speed. They decide when one new run is tried for all the failing folds of a
# target. With more than `_MANY_FOLDS` folds, each holds under 3% of the rows, so a run at one fold serves
# most others. `_NEARLY_ALL` is the share of folds that must have failed. It is below 1 because a few folds
# may pass by chance when their full-data target does not.
_MANY_FOLDS, _NEARLY_ALL = 32, 0.9
# Log likelihoods are evaluated a tile of rows at a time, and a small tile has this many rows. At a few
# thousand draws, evaluating them takes about as long as the overhead of the call, so a narrower tile would
# save little.
_NARROW_TILE = 512


@dataclass(frozen=True)
class Deletions:
    """The rows that each fold leaves out, as a span of positions `out` in the list of rows `order`.

    A fold may put the span `back` of those rows in again, each counted once, without its weight or power.
    """

    order: np.ndarray
    out: Spans
    back: Spans | None = None

    def __len__(self) -> int:
        return len(self.out)

    def __getitem__(self, folds: np.ndarray | slice) -> "Deletions":
        return Deletions(self.order, self.out[folds], None if self.back is None else self.back[folds])

    @cached_property
    def are_nested(self) -> bool:
        """Whether all the folds leave out some of the same rows, as forecast origins do."""
        return len(self) > 1 and self.back is None and bool(self.out.start.max() < self.out.stop.min())

    def rows_out(self) -> np.ndarray:
        """The rows that the folds leave out, end to end."""
        return self.order[self.out.positions]

    def rows_back(self) -> np.ndarray:
        """The rows that the folds put back, end to end."""
        return self.order[:0] if self.back is None else self.order[self.back.positions]

    def log_ratios(self, terms: RowTerms) -> np.ndarray:
        """Each fold's log density less the full-data one, `(fold, draw)`."""
        log_ratios = -terms.sums(self.out, "fitted")
        if self.back is not None:
            with np.errstate(invalid="ignore"):
                log_ratios += terms.sums(self.back, "joint")
        return log_ratios

    def as_matrix(self, count: int) -> sparse.csr_array:
        """A matrix `(fold, row)` over `count` rows: -1 where a fold leaves a row out, and else 0."""

        def marks(spans: Spans) -> sparse.csr_array:
            rows, ends = self.order[spans.positions], np.r_[0, np.cumsum(spans.sizes)]
            return sparse.csr_array((np.ones(len(rows)), rows, ends), (len(spans), count))

        return -marks(self.out) if self.back is None else marks(self.back) - marks(self.out)


@dataclass(frozen=True)
class FullData:
    """One target with all its `rows`, over the draws of `pooled`. Its `plain` program has no row weights."""

    block: Block
    rows: Rows
    plain: Program
    pooled: PooledDraws

    def terms(self, deletions: Deletions, draws: Draws) -> PlainTerms:
        """The log likelihoods at `draws` of the rows that some folds leave out, evaluated only when read."""
        memory, positions = self.pooled.memory, deletions.out.covered
        # Each tile width needs its own compilation, so we use only two widths: one for evaluating all the
        # rows, and one for evaluating a few.
        widest = max(1, int(memory / 8 / (self.pooled.num_draws * (8 if self.plain.graph.x64 else 4))))
        width = math.ceil(len(self.rows) / math.ceil(len(self.rows) / widest))
        if len(positions) <= _NARROW_TILE < width / 4:
            width = _NARROW_TILE

        def load(rows: np.ndarray) -> np.ndarray:
            return next(self.rows.log_likelihoods(self.plain, draws, memory, rows[:width], width=width))[1]

        tiles = Tiles(load, deletions.order, positions)
        return PlainTerms(tiles, self.rows.counts[deletions.order], len(next(iter(draws.values()))), memory)

    def log_ratios(self, deletions: Deletions, draws: Draws) -> Iterator[np.ndarray]:
        """Each fold's log density less the full-data one at any draws: `(fold, draw)`, a chunk at a time."""
        terms = self.terms(deletions, draws)
        for start in range(0, len(deletions), terms.chunk):
            yield deletions[start : start + terms.chunk].log_ratios(terms)

    @cached_property
    def elements(self) -> dict[str, sparse.csr_array]:
        """For each site, `(row, element)`: 1 where an element of its log likelihood belongs to a row."""
        ends = np.cumsum([self.plain.graph.shapes[key].size for key in self.rows.keys])
        matrices = {}
        for (_, site), row_of in zip(self.rows.keys, np.split(self.rows.of_element, ends[:-1]), strict=True):
            places = np.flatnonzero(row_of >= 0)
            entries = np.ones(len(places)), (row_of[places], places)
            matrices[site] = sparse.csr_array(entries, (len(self.rows), len(row_of)))
        return matrices


@dataclass(frozen=True)
class _ExtraWeights(Mapping[str, sparse.csr_array]):
    """`Block.extra_weights` for some folds, built on demand because only routes that make draws need it."""

    full: FullData
    deletions: Deletions

    @cached_property
    def _by_site(self) -> dict[str, sparse.csr_array]:
        by_row = self.deletions.as_matrix(len(self.full.rows))
        return {site: by_row @ elements for site, elements in self.full.elements.items()}

    def __getitem__(self, site: str) -> sparse.csr_array:
        return self._by_site[site]

    def __iter__(self) -> Iterator[str]:
        return (site for _, site in self.full.rows.keys)

    def __len__(self) -> int:
        return len(self.full.rows.keys)


@dataclass(frozen=True, kw_only=True)
class FoldBlock(Block):
    """Folds of one full-data target. Their rows' `terms` are at the draws of the problem's pool."""

    full: FullData
    deletions: Deletions
    terms: RowTerms

    @classmethod
    def of(cls, index: np.ndarray, full: FullData, deletions: Deletions, terms: RowTerms) -> "FoldBlock":
        """The targets `index`, which make these `deletions`."""
        extra = _ExtraWeights(full, deletions)
        return cls(
            index, full.block.program, extra_weights=extra, full=full, deletions=deletions, terms=terms
        )

    def take(self, rows: np.ndarray | slice) -> "FoldBlock":
        """Some of the folds."""
        return FoldBlock.of(self.index[rows], self.full, self.deletions[rows], self.terms)

    def weighted_rows(self) -> np.ndarray:
        """What leaving out the rows adds to the log density at the pool's draws."""
        return self.deletions.log_ratios(self.terms)


@dataclass(frozen=True, kw_only=True)
class Folds(Grid):
    """Each target of the grid `full`, with each of some `deletions` from its `rows`. Folds are the last axis.

    A *cell* is one target of `full`, with all of its folds.

    Attributes
    ----------
    partition
        If every fold leaves out whole groups of rows, the partition into those groups. Latent effects that
        belong to one group can then be integrated out.
    full_is_judged
        Whether the full-data target has already climbed the ladder, and the pool is the one that served it.
    need_draws
        Whether the reader needs new draws of the latent effects whose rows a fold leaves out. Predictive
        scores do not.
    """

    full: Grid
    rows: Rows
    deletions: Deletions
    partition: Partition | None = None
    full_is_judged: bool = False
    need_draws: bool = True

    @classmethod
    def deleting(
        cls, full: Grid, rows: Rows, deletions: Deletions, labels: np.ndarray | None = None
    ) -> "Folds":
        """Folds that make any given `deletions`, with a label for each fold."""
        numbers = range(len(deletions))
        axis = Axis("fold", "fold", numbers, np.array(numbers) if labels is None else labels)
        if axis.dim in full.dims:
            raise BiseError(
                'folds= adds the dim "fold", and the grid has one of that name. Rename the setting.'
            )
        axes = (*full.axes, axis)
        return cls(full.fixed, axes, full.datasets, full.checked, full=full, rows=rows, deletions=deletions)

    @classmethod
    def of_parts(
        cls, full: Grid, rows: Rows, partition: Partition, labels: np.ndarray | None = None
    ) -> "Folds":
        """A fold for each part of a partition."""
        deletions = Deletions(partition.order, Spans.between(partition.edges))
        return replace(cls.deleting(full, rows, deletions, labels), partition=partition)

    @property
    def alternatives(self) -> dict[str, Change]:
        """The named alternatives of the full-data grid."""
        return self.full.alternatives

    def base(self, base: object, naming: Naming) -> Grid:
        """The target from which shifts are measured, with all the rows and the folds' fixed changes."""
        return replace(self.full, axes=self.full.axes or self.axes).base(base, naming)

    def fold_of(self, index: np.ndarray) -> np.ndarray:
        """Which of the deletions each of some targets makes."""
        return index % len(self.deletions)

    def cells(self, index: np.ndarray) -> list[np.ndarray]:
        """The sorted targets `index`, in sets that share their full-data target."""
        starts = np.flatnonzero(np.diff(index // len(self.deletions))) + 1
        return np.split(index, starts) if len(index) else []

    def change(self, target: int) -> Change:
        """One fold as row weights."""
        cell, fold = divmod(target, len(self.deletions))
        return self._without(cell, self.deletions[fold : fold + 1])

    def _without(self, cell: int, deletions: Deletions) -> Change:
        weights, back = self.rows.weights.copy(), deletions.rows_back()
        weights[deletions.rows_out()] = 0.0
        weights[back] = 1 / self.rows.powers[back]
        return self.rows.weighted(self.full.change(cell), weights)

    def model_key(self, target: int) -> Hashable:
        """The target's own number, because no two folds can share a trace of the model."""
        return target

    def neighbourhoods(self, index: np.ndarray) -> list[np.ndarray]:
        """`index` in sets of folds, such that a run at one fold may serve the others in its set.

        This matters only for a model whose folds cannot be sampled in blocks, so that each needs a run.
        Nested folds make one set. So do many small folds that all fail because their full-data target is far
        from the runs. Any other fold is alone, as it is nearer to the full-data runs than to a run at another
        fold.
        """
        sets = []
        for targets in self.cells(index):
            cell = int(targets[0]) // len(self.deletions)
            is_changed = not self.full_is_judged and any(vars(self.full.change(cell)).values())
            all_far = is_changed and len(targets) > max(_MANY_FOLDS, _NEARLY_ALL * len(self.deletions))
            sets += [targets] if self.deletions.are_nested or all_far else list(targets[:, None])
        return sets

    def full_data(self, problem: Problem, target: int) -> FullData | Invalid:
        """The full-data target of one fold."""
        cell = int(target) // len(self.deletions)
        return problem.cache.latest("full data", cell, lambda: self._full_data(problem, cell))

    def _full_data(self, problem: Problem, cell: int) -> FullData | Invalid:
        block = replace(problem, targets=self.full).one(cell)
        if isinstance(block, Invalid):
            return block
        rows = self.rows if self.full.size == 1 else self._rows_of(block.program)
        has_weights = (rows.weights != 1).any()
        plain = problem.trace(rows.plain(self.full.change(cell))) if has_weights else block.program
        return FullData(block, rows, plain, problem.pooled)

    def _rows_of(self, program: Program) -> Rows:
        """The rows of one target of the grid. Only their powers may differ from those of the others."""
        rows = Rows.of(program, self.rows.sites)
        ours, theirs = (each.by_site(each.weights, fill=-1) for each in (self.rows, rows))
        if ours.keys() != theirs.keys() or not all(np.array_equal(ours[site], theirs[site]) for site in ours):
            raise BiseError(
                "folds= needs the same rows, with the same row_weights, at every target, and here they vary. "
                "Make one call for each set of rows."
            )
        return rows

    def blocks(self, problem: Problem, index: np.ndarray) -> Iterator[Block | Invalid]:
        """Blocks of folds. The folds of one full-data target share its program and its rows' terms."""
        for targets in self.cells(index):
            full = self.full_data(problem, targets[0])
            if isinstance(full, Invalid):
                yield Invalid(targets, full.error)
                continue
            alone = self.needing_a_trace(problem, full, targets)
            yield from map(problem.one, alone.tolist())
            targets = np.setdiff1d(targets, alone, assume_unique=True)
            if len(targets):
                terms = full.terms(self.deletions[self.fold_of(targets)], problem.draws)
                yield from self.blocks_with(full, terms, targets)

    def blocks_with(self, full: FullData, terms: RowTerms, targets: np.ndarray) -> Iterator[FoldBlock]:
        """Some folds of one full-data target, a chunk at a time."""
        starts = range(0, len(targets), terms.chunk)
        for start in reversed(starts) if self.deletions.are_nested else starts:
            some = targets[start : start + terms.chunk]
            yield FoldBlock.of(some, full, self.deletions[self.fold_of(some)], terms)

    def needing_a_trace(self, problem: Problem, full: FullData, targets: np.ndarray) -> np.ndarray:
        """The folds among `targets` that must be traced individually.

        The log density of such a fold is not simply the full-data log density minus some finite terms.
        """
        deletions = self.deletions[self.fold_of(targets)]
        alone = np.zeros(len(targets), bool)
        if deletions.back is not None:
            alone |= deletions.back.count(full.rows.counts[deletions.order] != 1) > 0
        if not np.isfinite(problem.evaluate(full.block).log_density).all():
            chunks = full.log_ratios(deletions, problem.draws)
            alone |= ~np.concatenate([np.isfinite(chunk).all(axis=1) for chunk in chunks])
        graph = full.block.program.graph
        bounds = graph.keys("room below", "room above")
        if any(graph.reads(key) & full.block.program.latents.keys() for key in bounds):
            alone |= np.isin(targets, self._widening(problem, full, targets))
        return targets[alone]

    def _widening(self, problem: Problem, full: FullData, targets: np.ndarray) -> list[int]:
        """The `targets` that widen the support, as dropping the largest row of `Uniform(0, top)` does.

        Few folds do, so they are found by bisection.
        """
        cell, pooled = targets[0] // len(self.deletions), problem.pooled
        without_all = problem.trace(
            self._without(cell, replace(self.deletions[self.fold_of(targets)], back=None))
        )
        draws, program = take(problem.draws, pooled.sampled.ravel()), full.block.program
        if not coverage.widened(without_all, program, program.graph, draws, pooled.memory, {}):
            return []
        if len(targets) == 1:
            return targets.tolist()
        return [each for half in np.array_split(targets, 2) for each in self._widening(problem, full, half)]
