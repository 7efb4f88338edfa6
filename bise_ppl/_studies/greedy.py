"""Greedy deletion: the search behind `tipping_rows`. A unit is a row, or a group of rows.

One first-order ranking is not enough, since dropping a row changes what the others do, and outliers mask each
other. So the search drops the strongest, moves to that posterior, and ranks again (Huang et al., 2024).
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from bise_ppl import _thresholds as thresholds
from bise_ppl._engine import limits
from bise_ppl._engine.findings import Findings
from bise_ppl._engine.folds import FullFit
from bise_ppl._engine.ladder import routes_for
from bise_ppl._engine.options import Options
from bise_ppl._engine.reader import PerTarget, Reader, Reading
from bise_ppl._engine.request import Request
from bise_ppl._engine.shifts import ShiftReader, find_shifts
from bise_ppl._engine.summarizer import Summarizer
from bise_ppl._sample import WeightedSample
from bise_ppl._targets.folds import Deletions, Folds
from bise_ppl._targets.grid import Grid
from bise_ppl._targets.row_terms import Spans
from bise_ppl._verdict import rules, wording
from bise_ppl.core import summaries
from bise_ppl.core.columns import Columns

# The constants below trade time against the number of rows that the search needs. They are judgements, which
# `benchmarks/deletion.py` compares with exact greedy deletion. None of them can make the search report that
# the statistic crossed its threshold when it did not.
# A posterior with fewer effective draws than this gets fresh draws, since the rows' effects would be too
# noisy to rank.
_RANKING_ESS = 800
# The rows are dropped in batches, one for each ranking. A batch holds at most this share of the rows, and
# moves the statistic by at most about one sd.
_BATCH_SHARE = 0.01
# A batch ends early where the statistic's move differs from its first-order prediction by more than this
# share of the prediction.
_STRAY = 0.25
# A row is hard if importance weights cannot reach the posterior without it, so that its effect needs a
# costlier route. Each ranking computes the newly hard rows that way, and recomputes this many older ones.
_RECHECKED = 4
# Near the threshold, the Monte Carlo error is brought under this share of one row's effect, so that doubt
# about a crossing costs at most one more row.
_RESOLUTION = 0.25
# To reach that error, the search uses at most `_MOST_ESS` effective draws, and fewer where the number of
# draws times the number of rows would exceed `_MOST_TERMS`.
_MOST_ESS, _MOST_TERMS = 50_000, 1e8
# Fresh draws replace the old draws and do not add to them. So they are made only if the Monte Carlo error is
# more than this many times the error that is wanted.
_SLACK = 1.5


class Estimated(NamedTuple):
    """A statistic under one posterior, with its error, and the quantity's mean and sd."""

    value: float
    mcse: float
    mean: float
    sd: float


@dataclass(frozen=True)
class Statistic:
    """The statistic `name` of the element `position` of the quantity `site`, and its `threshold`."""

    summarizer: Summarizer
    site: str
    position: int
    name: str
    ci_prob: float | None
    threshold: float

    def values(self, sample: WeightedSample) -> np.ndarray:
        """The quantity at a sample's draws, `(draw, 1)`."""
        wanted = self.summarizer.quantities(sample.problem, sample.block)
        values = wanted.at([self.site], sample.draws, sample.problem.pooled.memory, {})[self.site]
        return values.reshape(len(values), -1)[:, [self.position]].astype(float)

    def side(self, value: float) -> float:
        """1 if a value lies above the threshold, and else -1."""
        return 1.0 if value > self.threshold else -1.0

    def is_in_doubt(self, value: float, mcse: float) -> bool:
        """Whether a value is within its Monte Carlo error of the threshold."""
        return abs(value - self.threshold) <= thresholds.CROSSING * mcse

    def has_crossed(self, start: Estimated, step: "Step") -> bool:
        """Whether `step` is reliable, and across the threshold from `start` by more than its error."""
        clearance = self.side(start.value) * (self.threshold - step.value)
        return not step.reason and clearance > thresholds.CROSSING * step.mcse

    def gains(self, shifts: np.ndarray, now: Estimated) -> np.ndarray:
        """How far the statistic moves from `now` when each unit is dropped.

        `shifts` is `(unit, 2)`: the changes in the means of `x` and of `(x - now.mean)**2`, for the quantity
        `x`. A quantile is assumed to stay the same number of sds from the mean. That is far less noisy than
        estimating it directly, and it serves only to rank.
        """
        mean, squares = shifts.T
        sd = np.sqrt(np.maximum(now.sd**2 + squares - mean**2, 0.0)) - now.sd
        if self.name == "sd":
            return sd
        return mean if self.name == "mean" else mean + (now.value - now.mean) / now.sd * sd


@dataclass(frozen=True)
class _StatisticReader(Reader[PerTarget[Estimated]]):
    """Reads the statistic from a sample, and asks for more draws where they are needed.

    It asks for enough to rank the rows, and for an error as small as `resolution` near the threshold.
    """

    statistic: Statistic
    resolution: float = np.inf
    most_ess: float = 0.0

    def blank(self, count: int) -> PerTarget[Estimated]:
        return PerTarget([None] * count)

    def read(self, sample: WeightedSample) -> Reading[PerTarget[Estimated]]:
        statistic, ess = self.statistic, sample.weights.ess
        columns = Columns(statistic.values(sample))
        is_function = statistic.summarizer.options.fn is not None
        summary = summaries.summarize(
            sample.weights,
            columns,
            np.zeros(1),
            np.ones(1, bool),
            asked=is_function,
            ci_prob=statistic.ci_prob,
        )
        by_name = dict(
            zip(summaries.statistic_names(statistic.ci_prob), summary.statistics[..., 0].T, strict=True)
        )
        value, mcse = by_name[statistic.name], by_name[f"mcse_{statistic.name}"]
        rows = np.c_[value, mcse, by_name["mean"], by_name["sd"]].tolist()
        # A heavy tail invalidates the error of a mean or an sd, but not the error of a quantile.
        tail = np.zeros(len(ess)) if statistic.name.startswith("q") else summary.pareto_k[:, 0]
        faults = list(rules.judge_expectation(sample.index, statistic.site, tail, value))
        wanted = np.maximum(self.resolution, np.abs(value - statistic.threshold) / (thresholds.CROSSING + 1))
        excess = np.nan_to_num(mcse / wanted)
        needed = np.maximum(np.where(excess > _SLACK, ess * excess**2, 0.0), _RANKING_ESS)
        shortfall = np.minimum(needed, self.most_ess / 2) / np.maximum(ess, 1.0)
        return Reading(PerTarget([Estimated(*row) for row in rows]), faults, shortfall=shortfall)


class Step(NamedTuple):
    """The statistic once `unit` and all earlier units are gone. `reason` is empty if it is reliable."""

    unit: int
    value: float
    mcse: float
    reason: str
    probed: bool


class Position(NamedTuple):
    """Where the search stands: the `fit` without the dropped units, and the statistic's value `now`.

    `folds` leaves out each unit in turn from that fit.
    """

    fit: FullFit
    folds: Folds
    now: Estimated

    def step(self, unit: int) -> Step:
        """The step that has led here, by dropping `unit`."""
        reason = wording.reason(self.fit.faults, self.fit.remedy)
        probed = bool(self.fit.findings.diagnostics.probed[0])
        return Step(unit, self.now.value, self.now.mcse, reason, probed)


@dataclass(frozen=True)
class Search:
    """A search for `units` to drop from the request's one target, to take `statistic` over its threshold."""

    request: Request
    units: Folds
    statistic: Statistic

    def move(self, gone: list[int], last: Position | None, resolution: float) -> Position:
        """The posterior without the units `gone`, starting from the draws that the `last` position used.

        `resolution` is the Monte Carlo error that is wanted if the statistic lies near the threshold.
        """
        rows, deletions = self.units.rows, self.units.deletions
        change, weights = self.request.change, rows.weights.copy()
        if gone:
            weights[deletions[np.array(gone)].rows_out()] = 0.0
            change = rows.weighted(change, weights)
        request = self.request.at(Grid(change), None if last is None else last.fit.sample.problem)
        affordable = limits.most_ess(request.problem.pooled, request.first, 1)
        most_ess = min(affordable, np.clip(_MOST_TERMS / len(rows), 2 * _RANKING_ESS, _MOST_ESS))
        fit = FullFit.of(request, _StatisticReader(self.statistic, resolution, most_ess))
        folds = replace(self.units, full=Grid(change), rows=replace(rows, weights=weights))
        now = fit.findings.results.values[0]
        assert now is not None, "a fit has a sample, which is always read"
        return Position(fit, folds, now)

    def gains(
        self, position: Position, left: np.ndarray, by_ladder: dict[int, float], side: float
    ) -> np.ndarray:
        """The gain of each unit in `left`: how far dropping it moves the statistic towards the threshold.

        Where importance weights are unreliable they understate a gain, so those units take the costlier
        routes. `by_ladder` caches these gains from one call to the next, and only the largest are computed
        again.
        """
        now, request = position.now, position.fit.without(position.folds)
        request = replace(request, options=replace(request.options, probe=False))

        def moments(sample: WeightedSample) -> np.ndarray:
            deviations = self.statistic.values(sample) - now.mean
            return np.c_[deviations, deviations**2]

        def climb(options: Options, index: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            findings = find_shifts(replace(request, options=options), reader, index)
            gains = -side * self.statistic.gains(findings.results.statistics[:, 0], now)
            return np.nan_to_num(gains, nan=-np.inf), findings.reliable

        reader = ShiftReader(position.fit.sample, moments)
        gains, reliable = climb(replace(request.options, transport=False, moment_match=False), left)
        hard = np.flatnonzero(~reliable)
        if not len(hard) or not (request.options.transport or request.options.moment_match):
            return gains
        earlier = np.array([by_ladder.get(unit, np.inf) for unit in left[hard].tolist()])
        gains[hard] = np.maximum(gains[hard], earlier)
        again = np.sort(hard[np.argsort(-gains[hard])][: np.count_nonzero(earlier == np.inf) + _RECHECKED])
        gains[again] = climb(request.options, left[again])[0]
        by_ladder.update(zip(left[again].tolist(), gains[again].tolist(), strict=True))
        return gains

    def on_the_way(
        self, position: Position, batch: np.ndarray, gains: np.ndarray, side: float
    ) -> Iterator[Step]:
        """Drop the units of `batch` one after another, all but the last, by importance weights alone.

        It stops early if the weights become unreliable, if the statistic strays from the move that `gains`
        predicts, or if it may have crossed the threshold.
        """
        if len(batch) < 2:
            return
        deletions = self.units.deletions[batch[:-1]]
        ends = np.cumsum(deletions.out.sizes)
        nested = Deletions(deletions.rows_out(), Spans(np.zeros_like(ends), ends))
        request = position.fit.without(Folds.deleting(position.folds.full, position.folds.rows, nested))
        routes = routes_for(replace(request.options, transport=False, moment_match=False))
        findings: Findings[PerTarget[Estimated]] = request.climb(_StatisticReader(self.statistic), routes)
        reliable, probed = findings.reliable, findings.diagnostics.probed
        for row, found in enumerate(findings.results.values):
            if found is None or not reliable[row]:
                return
            predicted = gains[: row + 1].sum()
            moved = side * (position.now.value - found.value)
            strays = abs(moved - predicted) > _STRAY * predicted + 2 * found.mcse
            # A step that may have crossed the threshold ends the batch, because the last step of a batch gets
            # enough draws to decide whether it did.
            if strays or side * (found.value - self.statistic.threshold) < 0:
                return
            yield Step(int(batch[row]), found.value, found.mcse, "", bool(probed[row]))

    def steps(self, start: Position, most: int) -> Iterator[Step]:
        """Drop units until the statistic has crossed, or `most` are gone, or a posterior is unreliable."""
        side, position = self.statistic.side(start.now.value), start
        gone: list[int] = []
        by_ladder: dict[int, float] = {}
        candidates = np.flatnonzero(has_weight(self.units))
        while len(gone) < most and not position.fit.faults and position.now.sd > 0:
            left = np.setdiff1d(candidates, gone)
            gains = self.gains(position, left, by_ladder, side)
            order = np.argsort(-gains, kind="stable")
            within_an_sd = np.count_nonzero(np.cumsum(np.abs(gains[order])) < position.now.sd)
            order = order[: max(1, min(within_an_sd, int(_BATCH_SHARE * len(left)), most - len(gone)))]
            passed = list(self.on_the_way(position, left[order], gains[order], side))
            yield from passed
            gone += left[order[: len(passed) + 1]].tolist()
            position = self.move(gone, position, _RESOLUTION * abs(gains[order[len(passed)]]))
            step = position.step(gone[-1])
            yield step
            if self.statistic.has_crossed(start.now, step):
                return


def has_weight(units: Folds) -> np.ndarray:
    """A mask of the units that hold at least one row that counts in the likelihood."""
    return units.deletions.out.count(units.rows.counts[units.deletions.order] > 0) > 0
