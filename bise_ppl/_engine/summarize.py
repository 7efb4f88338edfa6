"""Quantities under some targets' weights: evaluated, sorted once, and summarised in chunks of columns."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from bise_ppl._engine.findings import Findings
from bise_ppl._engine.options import Options
from bise_ppl._engine.quantities import Quantities
from bise_ppl._model.density import Draws
from bise_ppl._runs.pooled import PooledDraws
from bise_ppl.core import summaries
from bise_ppl.core.mixture import Means, Mixture, Weights
from bise_ppl.core.summaries import Columns

# The working arrays of a chunk stay near the cache.
_CHUNK_BYTES = 2**26
Shapes = Mapping[str, tuple[int, ...]]


def _chunks(arrays: Sequence[np.ndarray], width: int) -> Iterator[Columns]:
    """The columns of `arrays` `(draw, column)`, side by side, `width` at a time."""
    starts = np.cumsum([0, *(array.shape[1] for array in arrays)])
    for start in range(0, starts[-1], width):
        within = (slice(max(start - own, 0), max(start + width - own, 0)) for own in starts)
        parts = [array[:, span] for array, span in zip(arrays, within, strict=False)]
        yield Columns(np.concatenate(parts, axis=1, dtype=np.result_type(np.float32, *parts)))


def columns(
    pooled: PooledDraws,
    mixture: Mixture,
    found: Quantities,
    draws: Draws,
    inputs: Mapping[str, np.ndarray],
    targets: int,
) -> Iterable[Columns]:
    """`found` at `draws`, in chunks for `targets` rows of weights. The pool keeps the last, if they fit."""
    count, keys = len(mixture.index), [("value", name) for name in found.names]
    column_bytes = targets * (48 * pooled.batches.count + 64 * math.isqrt(count)) + 64 * count
    width = max(1, int(min(_CHUNK_BYTES, pooled.memory / 8) // column_bytes))
    identity = width, [found.graph.ids[key] for key in keys]
    keep = mixture in pooled.mixtures and all(found.graph.reads(key) <= pooled.draws.keys() for key in keys)
    if keep and pooled.columns.get(mixture, [None])[0] == identity:
        return pooled.columns[mixture][1]
    arrays = [
        value.reshape(count, -1) for value in found.at(found.names, draws, pooled.memory, inputs).values()
    ]
    if not keep or sum(array.nbytes + 6 * array.size for array in arrays) > pooled.memory / 2:
        return _chunks(arrays, width)
    pooled.columns[mixture] = identity, list(_chunks(arrays, width))
    return pooled.columns[mixture][1]


def _base_rows(base: Findings, shapes: Shapes, batches: int) -> np.ndarray:
    """The base target's mean, sd and batch influences. NaN for a site that has another shape there."""
    parts = []
    for name, shape in shapes.items():
        summary, error_terms = base.get(name, "summary")[0], base.get(name, "influence")[0]
        fits = summary.ndim and summary.shape[1:] == shape
        rows = np.concatenate([summary[:2], error_terms]) if fits else np.full((2 + batches, *shape), np.nan)
        parts.append(rows.reshape(len(rows), -1))
    return np.concatenate(parts, axis=1)


def _by_site(chunks: list[np.ndarray], shapes: Shapes) -> dict[str, np.ndarray]:
    ends = np.cumsum([math.prod(shape) for shape in shapes.values()])
    parts = zip(shapes.items(), np.split(np.concatenate(chunks, axis=-1), ends[:-1], axis=-1), strict=True)
    return {name: part.reshape(*part.shape[:-1], *shape) for (name, shape), part in parts}


def summarize(
    options: Options, weights: Weights, chunks: Iterable[Columns], shapes: Shapes
) -> dict[str, dict[str, np.ndarray]]:
    """Arrays `(target, ...)` by group and site: the summary, each quantity's own k, and any shifts."""
    baseline, start = options.baselines(shapes), 0
    base = None if options.base is None else _base_rows(options.base, shapes, weights.mixture.batches.count)
    parts = defaultdict(list)
    for chunk in chunks:
        span = slice(start, start := start + len(chunk.centre))
        summary = summaries.summarize(weights, chunk, baseline[span], asked=options.fn is not None)
        parts["summary"].append(summary.statistics)
        parts["own_k"].append(summary.pareto_k)
        if options.is_base:
            parts["influence"].append(summary.means.error_terms.swapaxes(0, 1))
        if base is not None:
            against = Means(base[None, 0, span], base[2:, None, span])
            parts["shift"].append(summaries.shifts(weights, summary.means, against, base[1, span]))
    return {group: _by_site(arrays, shapes) for group, arrays in parts.items()}
