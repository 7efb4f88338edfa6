"""Leave-future-out: from each origin on, all rows are left out, and the next few steps are predicted.

The whole's draws serve the late origins. The earliest origin that they miss climbs the ladder, and its sample
then serves those after it, since adding data gives weights that are bounded. So a few samples serve them all.
"""

from bisect import bisect_left
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from bise_ppl._engine.reader import VerdictOnly
from bise_ppl._engine.validation.integrated import Integrated
from bise_ppl._engine.validation.reader import likelihood_at
from bise_ppl._engine.validation.scores import Ratios, Scorer
from bise_ppl._engine.validation.table import Table
from bise_ppl._engine.validation.terms import Likelihood, Stream
from bise_ppl._engine.validation.whole import Whole
from bise_ppl._faults import TOO_FAR
from bise_ppl._progress import progress
from bise_ppl._routes.integrate.route import Integration
from bise_ppl._targets.folds import Fold
from bise_ppl._targets.partition import Partition


@dataclass(frozen=True)
class _Series:
    """Fold `n` has its origin at the step `first + n`, and predicts `horizon` steps from there."""

    whole: Whole
    steps: Partition
    first: int
    horizon: int
    table: Table

    def rows(self, fold: int, count: int | None = None) -> np.ndarray:
        """The rows from a fold's origin on, or those of `count` steps."""
        return self.steps.rows(np.arange(self.first + fold, len(self.steps))[:count])

    def effects(self, likelihood: Likelihood) -> Integrated | None:
        """The effects of single steps, unless there are none, or they depend on each other as states do."""
        integrated = Integrated.of(likelihood, self.steps)
        return integrated if len(integrated.turns) == 1 else None

    def walk(
        self, scorer: Scorer, stream: Stream, start: int, *, has_rows: bool
    ) -> tuple[Ratios, Ratios, float]:
        """The folds from `start` on, without and with their next steps, and those steps' in-sample score.

        `stream` has the rows from that fold's origin on. Without them in the sample, the walk ends with its
        reach.
        """
        edges = self.steps.edges[self.first + start :] - self.steps.edges[self.first + start]
        folds, without, with_next, in_sample = len(self.table.route) - start, [], [], 0.0
        with np.errstate(invalid="ignore"):
            level = -stream.sums(edges[[0, -1]])[0] if has_rows else np.zeros(scorer.weights.ratios.shape)
            for at in range(0, folds, stream.chunk):
                count = min(stream.chunk, folds - at)
                fitted, joint = stream.sums(edges[at : at + count + self.horizon])
                ahead = sliding_window_view(joint, self.horizon, axis=0).sum(axis=-1)
                levels = np.cumsum(np.r_[level, fitted[:count]], axis=0)
                without.append(scorer.weigh(levels[:-1], fit_tail=True))
                with_next.append(scorer.weigh(levels[:-1] + ahead))
                level, in_sample = levels[-1:], in_sample + scorer.log_means(ahead).sum()
                if not has_rows and not without[-1].passes[-1]:
                    break
        return Ratios.joined(without), Ratios.joined(with_next), in_sample

    def from_whole(self, stream: Stream, route: str) -> float:
        """Score every fold at the whole's draws, and give the sum of the scores with no row left out."""
        scorer, every = self.whole.scorer, np.arange(len(self.table.route))
        without, with_next, in_sample = self.walk(scorer, stream, 0, has_rows=True)
        self.table.judge(every, route, without)
        self.table.joint[every] = scorer.score(with_next, without)
        return in_sample

    def from_fold(self, fold: int, integrates: bool) -> np.ndarray:
        """Take a fold up the ladder, and score those that its sample serves better. These are returned."""
        whole, table = self.whole, self.table
        findings = whole.ladder([Fold(self.rows(fold))], [table.faults[fold]], VerdictOnly())
        sample, faults = findings.sample, findings.faults.get(0, {})
        if not table.take_over(fold, findings, 0) or sample is None:
            return np.array([fold])
        likelihood = likelihood_at(sample, whole.folds([]))
        scorer = Scorer(
            sample.weights,
            sample.mixture,
            whole.batches,
            sample.problem.pooled is whole.sample.problem.pooled,
        )
        if integrates and (effects := self.effects(likelihood)):
            stream = effects.in_order(self.rows(fold), whole.options.seed, left_out=True)
        else:
            stream = likelihood.in_order(self.rows(fold))
        without, with_next, _ = self.walk(scorer, stream, fold, has_rows=False)
        folds = fold + np.arange(len(without.ess))
        better = without.passes & (~table.passes[folds] | ((without.ess > table.ess[folds]) & (not faults)))
        better[0], better[1:] = True, better[1:] & TOO_FAR.isdisjoint(faults)
        table.judge(folds[better][1:], sample.route, without.take(better).take(slice(1, None)))
        table.faults |= {int(each): dict(faults) for each in folds[better] if faults}
        table.joint[folds[better]] = scorer.score(with_next.take(better), without.take(better))
        return folds[better]


def score(whole: Whole, steps: Partition, first: int, horizon: int) -> Table:
    """Every origin from the step `first` on."""
    count = len(steps) - first - horizon + 1
    table = Table.blank(count, count, whole.batches)
    series, effects = _Series(whole, steps, first, horizon, table), None
    table.in_sample = series.from_whole(whole.likelihood.in_order(series.rows(0)), whole.sample.route)
    if not table.passes.all() and (effects := series.effects(whole.likelihood)):
        series.from_whole(effects.in_order(series.rows(0), whole.options.seed), Integration.name)
    # The support widens for all the origins up to some one.
    narrow = bisect_left(range(count), True, key=lambda fold: not whole.support_faults(series.rows(fold)))
    table.faults |= dict.fromkeys(range(narrow), whole.support_faults(series.rows(0)))
    if whole.may_climb:
        pending = ~table.passes
        with progress("Moving the origin", int(pending.sum()), "fold", whole.progress_bar) as bar:
            while pending.any():
                served = series.from_fold(int(pending.argmax()), effects is not None)
                bar.update(pending[served].sum())
                pending[served] = False
        missed = np.flatnonzero(table.passes & ~table.joint.reached).tolist()
        whole.put_back(
            table.joint, {fold: Fold(series.rows(fold), series.rows(fold, horizon)) for fold in missed}
        )
    return table
