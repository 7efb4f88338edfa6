"""Folds that share no row: leave-one-out, K-fold and leave-group-out."""

from collections.abc import Iterator

import numpy as np

from bise_ppl._engine.validation.integrated import Integrated
from bise_ppl._engine.validation.reader import JOINT, POINTWISE
from bise_ppl._engine.validation.table import Table
from bise_ppl._engine.validation.terms import Stream
from bise_ppl._engine.validation.whole import Whole
from bise_ppl._faults import Fault
from bise_ppl._progress import progress
from bise_ppl._routes.integrate.route import Integration
from bise_ppl._targets.folds import Fold
from bise_ppl._targets.partition import Partition


def _in_chunks(parts: Partition, folds: np.ndarray, size: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Some of `folds` at a time, with the edges of their rows among those of all `folds`."""
    edges = np.r_[0, np.cumsum(np.diff(parts.edges)[folds])]
    return ((folds[at : at + size], edges[at : at + size + 1]) for at in range(0, len(folds), size))


def _weigh(
    whole: Whole, table: Table, parts: Partition, folds: np.ndarray, stream: Stream, route: str
) -> None:
    """Score `folds`, whose rows are those of `stream`, at the whole's draws."""
    scorer, order, is_plain = whole.scorer, parts.rows(folds), (whole.rows.counts == 1).all()
    with progress("Cross-validating", len(folds), "fold", whole.progress_bar) as bar:
        for some, edges in _in_chunks(parts, folds, stream.chunk):
            fitted, joint = stream.sums(edges)
            without = scorer.weigh(-fitted, fit_tail=True)
            table.judge(some, route, without)
            with np.errstate(invalid="ignore"):
                table.joint[some] = scorer.score(
                    scorer.itself if is_plain else scorer.weigh(joint - fitted), without
                )
                for places, terms in stream.chunks(edges[0], edges[-1]):
                    if route == whole.sample.route:
                        table.in_sample += scorer.log_means(terms.alone).sum()
                    if table.pointwise is not table.joint:
                        fold = np.searchsorted(edges, places, "right") - 1
                        with_row = scorer.weigh(terms.alone - fitted[fold])
                        table.pointwise[order[places]] = scorer.score(
                            with_row, without.for_rows(fold, np.diff(edges))
                        )
            bar.update(len(some))


def _integration_helps(whole: Whole, integrated: Integrated, parts: Partition, failed: np.ndarray) -> bool:
    """Whether some of the `failed` folds would pass, but for the rows that have effects."""
    stream = integrated.others().in_order(parts.rows(failed))
    sums = (stream.sums(edges)[0] for _, edges in _in_chunks(parts, failed, stream.chunk))
    return any(whole.scorer.weigh(-fitted, fit_tail=True).passes.any() for fitted in sums)


def _widening(whole: Whole, parts: Partition, folds: np.ndarray) -> Iterator[tuple[int, dict[Fault, str]]]:
    """Those of `folds` that hold a row which bounds the posterior, found by halving, with that fault."""
    if faults := whole.support_faults(parts.rows(folds)):
        if len(folds) == 1:
            yield int(folds[0]), faults
        else:
            for half in np.array_split(folds, 2):
                yield from _widening(whole, parts, half)


def score(whole: Whole, parts: Partition) -> Table:
    """Every fold, by the cheapest route that passes."""
    table, every = Table.blank(len(parts), len(whole.rows), whole.batches), np.arange(len(parts))
    _weigh(whole, table, parts, every, whole.likelihood.in_order(parts.order), whole.sample.route)
    freeing = np.zeros(0, int)
    if not table.passes.all():
        integrated = Integrated.of(whole.likelihood, parts)
        freeing = np.unique(parts.of_row[integrated.has_effect])
        # Weights that pass by chance would be biased, so all the folds that free an effect go together.
        if _integration_helps(whole, integrated, parts, freeing[~table.passes[freeing]]):
            stream = integrated.in_order(parts.rows(freeing), whole.options.seed)
            _weigh(whole, table, parts, freeing, stream, Integration.name)
    table.faults |= dict(_widening(whole, parts, every))
    if whole.may_climb:
        _climb(whole, table, parts, freeing)
    table.bias = _bias(table, np.diff(parts.edges))
    return table


def _bias(table: Table, sizes: np.ndarray) -> float:
    """About how much too high the sum of the scores may be, for folds with `sizes` rows.

    Weights pass more often when the draws missed the fold's tail, which is where its rows fit worst. So the
    errors of the folds that pass add up, and do not cancel. That shows once weights have no fourth moment.
    One row gains at most the missed mass, and many rows up to 5 times that. The 5 and the third are from the
    closed forms in `benchmarks/validation.py`.
    """
    is_heavy = table.pareto_k > 1 / 4
    return float((table.unseen * np.minimum(np.sqrt(sizes), 5))[is_heavy].sum() / 3)


def _climb(whole: Whole, table: Table, parts: Partition, freeing: np.ndarray) -> None:
    """Take the folds that failed up the ladder, then any score that a fold's own sample does not reach."""
    has_rows = table.pointwise is not table.joint
    failed = np.flatnonzero(~table.passes)
    folds = [Fold(parts.rows(fold)) for fold in failed]
    climbed = whole.climb(
        folds,
        [table.faults[fold] for fold in failed.tolist()],
        parts if np.isin(failed, freeing).any() else None,
    )
    for target, (number, fold) in enumerate(zip(failed.tolist(), folds, strict=True)):
        if table.take_over(number, climbed.findings, target):
            joint = climbed.scores(JOINT, target)
            # Putting back rows that count once gives the whole, so their density is the fold's constant.
            if (whole.rows.counts[fold.out] == 1).all():
                joint = joint.or_better(-climbed.constants[[target]], whole.batches)
            table.joint[[number]] = joint
            if has_rows:
                table.pointwise[fold.out] = climbed.scores(POINTWISE, target, len(fold.out))
    weighted = np.isin(np.arange(len(parts)), parts.of_row[whole.rows.counts != 1])
    missed = np.flatnonzero(table.passes & weighted & ~table.joint.reached).tolist()
    whole.put_back(table.joint, {fold: Fold(*[parts.rows(fold)] * 2) for fold in missed})
    if has_rows:
        missed = np.flatnonzero(table.passes[parts.of_row] & ~table.pointwise.reached).tolist()
        whole.put_back(
            table.pointwise, {row: Fold(parts.rows(parts.of_row[row]), np.array([row])) for row in missed}
        )
