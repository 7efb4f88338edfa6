"""Summarises quantities under a sample's weights. Each element is a column, and columns go in chunks."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from bise_ppl._engine.base import MOMENTS, Base
from bise_ppl._engine.options import Options
from bise_ppl._engine.quantities import Quantities
from bise_ppl._model.program import Program
from bise_ppl._sample import WeightedSample
from bise_ppl._targets.problem import LARGEST_BLOCK
from bise_ppl.core import summaries
from bise_ppl.core.columns import AbstractColumns, Columns, OwnColumns

# Quantities are summarised in chunks of at most this many bytes, so that the working arrays stay close to the
# size of the processor's cache.
_CHUNK_BYTES = 2**26
# The working arrays take about this many bytes for each value of a quantity. They hold its powers, its sorted
# order and their products.
_BYTES_PER_VALUE = 64
ArraysBySite = dict[str, np.ndarray]


class SiteSummaries(NamedTuple):
    """Arrays `(target, ...)` by site: the statistics, each element's Pareto k, and any shifts."""

    statistics: ArraysBySite
    pareto_k: ArraysBySite
    shifts: ArraysBySite


def _chunks(arrays: Sequence[np.ndarray], width: int) -> Iterator[np.ndarray]:
    """The columns of `arrays` `(draw, column)`, side by side, `width` at a time."""
    starts = np.cumsum([0, *(array.shape[1] for array in arrays)])
    for start in range(0, starts[-1], width):
        within = (slice(max(start - own, 0), max(start + width - own, 0)) for own in starts)
        parts = [array[:, span] for array, span in zip(arrays, within, strict=False)]
        yield np.concatenate(parts, axis=1, dtype=np.result_type(np.float32, *parts))


def _own_columns(sample: WeightedSample, wanted: Quantities) -> Iterator[OwnColumns]:
    """`wanted` in chunks, for targets with their own draws. No quantity may depend on a traced setting."""
    (targets, count), memory = sample.weights.values.shape, sample.problem.pooled.memory
    values = wanted.at(wanted.names, sample.draws, memory, sample.block.inputs)
    arrays = [value.reshape(targets * count, -1) for value in values.values()]
    width = max(1, int(min(_CHUNK_BYTES, memory / 8) // (_BYTES_PER_VALUE * targets * count)))
    for chunk in _chunks(arrays, width):
        yield OwnColumns(chunk.reshape(targets, count, -1).swapaxes(1, 2))


def _shared_columns(sample: WeightedSample, wanted: Quantities) -> Iterable[Columns]:
    """`wanted` at the sample's draws, in chunks. The pool caches the latest chunks if they fit."""
    problem, pooled, count = sample.problem, sample.problem.pooled, len(sample.rows)
    # A column also takes, for each target, a few sums by batch of draws and by block of sorted values.
    target_bytes = 48 * pooled.batches.count + 64 * math.isqrt(count)
    column_bytes = _BYTES_PER_VALUE * count + LARGEST_BLOCK * target_bytes
    width = max(1, int(min(_CHUNK_BYTES, pooled.memory / 8) // column_bytes))

    keys = [("value", name) for name in wanted.names]
    reads = set().union(*map(wanted.graph.reads, keys))
    # The seed is part of the cache's key if the quantities read the draws' random keys, which the seed fixes.
    # Quantities that read traced settings are not cached, because their values hold for only one target.
    seed = None if reads <= pooled.draws.keys() else problem.seed
    identity = seed, [wanted.graph.ids[key] for key in keys]
    owner = sample.mixture if reads <= problem.draws.keys() else None
    kept_identity, kept = pooled.columns.get(owner, (None, []))
    if kept_identity == identity:
        return kept
    values = wanted.at(wanted.names, sample.draws, pooled.memory, sample.block.inputs)
    arrays = [value.reshape(count, -1) for value in values.values()]
    if owner is None or sum(array.nbytes + 6 * array.size for array in arrays) > pooled.memory / 2:
        return map(Columns, _chunks(arrays, width))
    kept = list(map(Columns, _chunks(arrays, width)))
    pooled.columns[owner] = identity, kept
    return kept


def _by_site(chunks: list[np.ndarray], shapes: Mapping[str, tuple[int, ...]]) -> ArraysBySite:
    if not chunks:
        return {}
    ends = np.cumsum([math.prod(shape) for shape in shapes.values()])
    parts = zip(shapes.items(), np.split(np.concatenate(chunks, axis=-1), ends[:-1], axis=-1), strict=True)
    return {name: part.reshape(*part.shape[:-1], *shape) for (name, shape), part in parts}


def _may_vary(program: Program, name: str) -> bool:
    """Whether a site that is constant over the draws could still take another value where no draw went."""
    site = program.sites[name]
    return (site.discrete or site.kind == "deterministic") and bool(program.graph.reads(("value", name)))


def _summaries(
    sample: WeightedSample, program: Program, wanted: Quantities, options: Options, keep_terms: bool
) -> Iterator[tuple[slice, summaries.Summary]]:
    """The summary of each chunk, with its place among all the columns."""
    baseline, asked, start = options.baselines(wanted.shapes), options.fn is not None, 0
    sizes = list(map(math.prod, wanted.shapes.values()))
    may_vary = np.repeat([asked or _may_vary(program, name) for name in wanted.names], sizes)
    is_block = sample.own_draws and len(sample.index) > 1
    chunks: Iterable[AbstractColumns] = (_own_columns if is_block else _shared_columns)(sample, wanted)
    for chunk in chunks:
        span = slice(start, start + chunk.size)
        yield (
            span,
            summaries.summarize(
                sample.weights,
                chunk,
                baseline[span],
                may_vary[span],
                asked=asked,
                ci_prob=options.ci_prob,
                keep_terms=keep_terms,
            ),
        )
        start = span.stop


def summarize(
    sample: WeightedSample, program: Program, wanted: Quantities, options: Options, base: Base | None
) -> SiteSummaries:
    """Every statistic of `wanted`, which are quantities of `program`, under each of the sample's targets."""
    moments = None if base is None else base.columns(wanted.shapes)
    statistics, pareto_k, shifts = [], [], []
    for span, summary in _summaries(sample, program, wanted, options, keep_terms=base is not None):
        statistics.append(summary.statistics)
        pareto_k.append(summary.pareto_k)
        if base is not None and moments is not None:
            shifts.append(base.shifts(sample, summary.means, moments[:, span]))
    return SiteSummaries(*(_by_site(chunks, wanted.shapes) for chunks in (statistics, pareto_k, shifts)))


def base_moments(
    sample: WeightedSample, program: Program, wanted: Quantities, options: Options
) -> ArraysBySite:
    """`Base.moments`, from the sample of one target."""
    rows = [summaries.STATISTICS.index(name) for name in MOMENTS]
    chunks = [
        np.concatenate([summary.statistics[0, rows], summary.means.error_terms[:, 0]])
        for _, summary in _summaries(sample, program, wanted, options, keep_terms=True)
    ]
    return _by_site(chunks, wanted.shapes)
