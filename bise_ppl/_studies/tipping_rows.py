"""Few rows or groups whose loss takes a statistic across a threshold.

One first-order ranking is not enough, since dropping a row changes what the others do, and outliers mask each
other. So the search drops the strongest, moves to that posterior, and ranks again (Huang et al., 2024).
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import xarray as xr

from bise_ppl import _thresholds as thresholds
from bise_ppl._engine import limits
from bise_ppl._engine.findings import Findings
from bise_ppl._engine.folds import FullFit, folds_of, is_by_row, rows_of
from bise_ppl._engine.ladder import routes_for
from bise_ppl._engine.options import Options
from bise_ppl._engine.quantities import Function
from bise_ppl._engine.question import Question
from bise_ppl._engine.reader import PerTarget, Reader, Reading
from bise_ppl._engine.request import Request
from bise_ppl._engine.shifts import ShiftReader, find_shifts
from bise_ppl._engine.summarizer import Summarizer
from bise_ppl._errors import BiseError, refuses_loose_settings, warn_unreliable
from bise_ppl._model.settings import Model, show
from bise_ppl._progress import progress
from bise_ppl._result.quantities import Sites, unknown_statistic
from bise_ppl._runs.pool import Runs, as_pool
from bise_ppl._sample import WeightedSample
from bise_ppl._targets.block import Block
from bise_ppl._targets.change import Change, as_python, is_number
from bise_ppl._targets.folds import Deletions, Folds
from bise_ppl._targets.grid import Grid
from bise_ppl._targets.row_terms import Spans
from bise_ppl._types import Dims, Names
from bise_ppl._verdict import rules, wording
from bise_ppl.core import summaries
from bise_ppl.core.columns import Columns

# The constants below trade time against the number of rows found, and are judgements that
# `benchmarks/deletion.py` holds against exact greedy deletion. None can make a crossing count that should
# not. With fewer effective draws than this, shifts are too noisy to rank, and the posterior gets fresh draws.
_RANKING_ESS = 800
# One ranking drops at most this share of the rows, and moves the statistic by at most about one sd.
_BATCH_SHARE = 0.01
# Such a batch ends where the statistic strays from the first-order prediction by more than this part of it.
_STRAY = 0.25
# Each ranking takes this many rows that weights cannot reach up the ladder again, beside any new ones.
_RECHECKED = 4
# Near the threshold the error is brought under this part of one row's effect, so that the doubt about a
# crossing costs at most one more row.
_RESOLUTION = 0.25
# That takes at most this many effective draws, and fewer where the draws times the rows would pass the
# second.
_MOST_ESS, _MOST_TERMS = 50_000, 1e8


class Estimated(NamedTuple):
    """A statistic under one posterior, with its error, and the quantity's mean and sd."""

    value: float
    mcse: float
    mean: float
    sd: float


@dataclass(frozen=True)
class _Statistic:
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

    def gains(self, shifts: np.ndarray, now: Estimated) -> np.ndarray:
        """How far the statistic moves, given the `shifts` of the quantity and of its squared deviation.

        A quantile is taken to keep its distance from the mean in sds. That is far less noisy than its own
        estimate would be, and it serves only to rank.
        """
        mean, squares = shifts.T
        sd = np.sqrt(np.maximum(now.sd**2 + squares - mean**2, 0.0)) - now.sd
        if self.name == "sd":
            return sd
        return mean if self.name == "mean" else mean + (now.value - now.mean) / now.sd * sd


@dataclass(frozen=True)
class _StatisticReader(Reader[PerTarget[Estimated]]):
    """Reads the statistic. It asks for draws to rank by, and for an error of `resolution` if in doubt."""

    statistic: _Statistic
    resolution: float = np.inf
    most_ess: float = 0.0

    def blank(self, count: int) -> PerTarget[Estimated]:
        return PerTarget([None] * count)

    def read(self, sample: WeightedSample) -> Reading[PerTarget[Estimated]]:
        statistic, ess = self.statistic, sample.weights.ess
        columns = Columns(statistic.values(sample))
        summary = summaries.summarize(
            sample.weights, columns, np.zeros(1), np.ones(1, bool), asked=True, ci_prob=statistic.ci_prob
        )
        by_name = dict(
            zip(summaries.statistic_names(statistic.ci_prob), summary.statistics[..., 0].T, strict=True)
        )
        value, mcse = by_name[statistic.name], by_name[f"mcse_{statistic.name}"]
        rows = np.c_[value, mcse, by_name["mean"], by_name["sd"]].tolist()
        # A heavy tail spoils the error of a mean or an sd, and not that of a quantile.
        tail = np.zeros(len(ess)) if statistic.name.startswith("q") else summary.pareto_k[:, 0]
        faults = list(rules.judge_expectation(sample.index, statistic.site, tail, value))
        wanted = np.maximum(self.resolution, np.abs(value - statistic.threshold) / (thresholds.CROSSING + 1))
        needed = np.maximum(ess * np.nan_to_num(mcse / wanted) ** 2, _RANKING_ESS)
        shortfall = np.minimum(needed, self.most_ess / 2) / np.maximum(ess, 1.0)
        return Reading(PerTarget([Estimated(*row) for row in rows]), faults, shortfall=shortfall)


class _Step(NamedTuple):
    """The statistic once `unit` and all before it are gone. The `reason` is empty if that is reliable."""

    unit: int
    value: float
    mcse: float
    reason: str
    probed: bool


class _Position(NamedTuple):
    """The posterior without some units, and the statistic there."""

    fit: FullFit
    folds: Folds
    now: Estimated

    def step(self, unit: int) -> _Step:
        reason = wording.reason(self.fit.faults, self.fit.remedy)
        probed = bool(self.fit.findings.diagnostics.probed[0])
        return _Step(unit, self.now.value, self.now.mcse, reason, probed)


@dataclass(frozen=True)
class _Search:
    """The search among the `units`, which are the folds of the request's one target."""

    request: Request
    units: Folds
    statistic: _Statistic

    def move(self, gone: list[int], last: _Position | None, resolution: float) -> _Position:
        """The posterior without the units `gone`, from the runs that served the `last` one."""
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
        return _Position(fit, folds, fit.findings.results.values[0])

    def gains(
        self, position: _Position, left: np.ndarray, by_ladder: dict[int, float], side: float
    ) -> np.ndarray:
        """How far dropping each of the units `left` takes the statistic towards the threshold.

        Weights understate the shifts that they cannot reach, so those units climb the ladder. `by_ladder`
        keeps what that has found, and only the most promising of those climb again.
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
        self, position: _Position, batch: np.ndarray, gains: np.ndarray, side: float
    ) -> Iterator[_Step]:
        """The steps of a batch of units before its last, for as long as weights and the ranking hold."""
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
            # A step that may have crossed is the batch's last, so that it gets the draws to decide that.
            if strays or side * (found.value - self.statistic.threshold) < 0:
                return
            yield _Step(int(batch[row]), found.value, found.mcse, "", bool(probed[row]))

    def steps(self, start: _Position, most: int) -> Iterator[_Step]:
        """Drop units until the statistic has crossed, or `most` are gone, or a posterior is unreliable."""
        side, position = _side_of(start.now, self.statistic), start
        gone: list[int] = []
        by_ladder: dict[int, float] = {}
        candidates = np.flatnonzero(_has_weight(self.units))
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
            if _has_crossed(step, side, self.statistic):
                return


def _side_of(start: Estimated, statistic: _Statistic) -> float:
    """1 if the statistic starts above its threshold, and else -1."""
    return 1.0 if start.value > statistic.threshold else -1.0


def _has_weight(units: Folds) -> np.ndarray:
    """Which units have any row that counts."""
    return units.deletions.out.count(units.rows.counts[units.deletions.order] > 0) > 0


def _has_crossed(step: _Step, side: float, statistic: _Statistic) -> bool:
    """Whether a step is reliably on the other side of the threshold, by more than its error."""
    return not step.reason and side * (statistic.threshold - step.value) > thresholds.CROSSING * step.mcse


def interval_for(statistic: object) -> float | None:
    """The `ci_prob` that has the statistic for one of its ends, where it is not among the usual ones."""
    if not isinstance(statistic, str):
        raise BiseError(f'statistic must be a name, such as "mean" or "q2.5", not {show(statistic)}.')
    known = ["mean", "sd", *map(summaries.quantile_name, summaries.LEVELS)]
    if statistic in known:
        return None
    if re.fullmatch(r"q\d\d?(\.\d+)?", statistic) and float(statistic[1:]) not in (0, 50):
        ci_prob = round(abs(1 - float(statistic[1:]) / 50), 10)
        if statistic in summaries.interval_names(ci_prob):
            return ci_prob
    raise unknown_statistic(statistic, [*known, "q2.5", "q97.5"])


def _element(question: Question, var_name: str) -> tuple[str, int]:
    """The quantity that holds the one element `var_name`, and the element's position in it."""
    problem = question.request.problem
    program = question.summarizer().program(problem, Block(np.zeros(1, int), question.request.first))
    has_plates = question.request.options.fn is None
    labels = replace(
        question.labels, plates={name: site.plates for name, site in program.sites.items() if has_plates}
    )
    blank = {name: np.zeros((1, *shape), bool) for name, shape in question.shapes.items()}
    dataset = labels.dataset(blank)
    found = Sites(dataset, 0).one(var_name)
    site = list(blank)[list(dataset.data_vars).index(found.site)]
    return site, int(np.ravel_multi_index(found.index, question.shapes[site])) if found.index else 0


@refuses_loose_settings
def tipping_rows(
    runs: Runs,
    var_name: str,
    threshold: float,
    *,
    statistic: str = "mean",
    fn: Function | None = None,
    folds: object = None,
    max_share: float = 0.1,
    likelihood_sites: Names | None = None,
    settings: Mapping[str, object] | None = None,
    priors: Mapping[str, object] | None = None,
    model: Model | None = None,
    powers: Mapping[str, float] | None = None,
    row_weights: Mapping[str, object] | None = None,
    predict: Mapping[str, object] | None = None,
    moment_match: bool = False,
    transport: bool = True,
    probe: bool | int = True,
    seed: int = 0,
    dims: Dims | None = None,
    coords: Mapping[str, object] | None = None,
    progress_bar: bool = True,
) -> xr.Dataset:
    """Few rows or groups whose loss takes a statistic across a threshold.

    It drops the row whose loss moves the statistic most towards the threshold, moves to that posterior, and
    ranks the rest again. The count is an upper bound: some smaller set of rows may do it too. The parameters
    that are not listed here are those of `influence`.

    Parameters
    ----------
    var_name
        One number: a site, or an element such as `"b[1]"`. With `fn` it is `"value"`, or a key that `fn`
        returns.
    threshold
        The level at which the conclusion changes.
    statistic
        `"mean"`, `"sd"`, or any quantile, such as `"q50"` or `"q2.5"`.
    folds
        A label for each row, to drop whole groups. The default is to drop single rows.
    max_share
        The largest share of the rows, or of the groups, to drop. One is always tried.

    Returns
    -------
    xarray.Dataset
        Along `step`: the label `removed`, and `value`, `mcse_value`, `reliable` and `reason` once it and all
        before it are gone. `count` is the number of steps that takes the statistic across the threshold by
        more than 1.96 errors, or NaN if none was found. `attrs["start"]` is the statistic with all the rows.

    Warns
    -----
    UnreliableWarning
        If the search had to stop early, at a posterior that cannot be trusted.

    Examples
    --------
    >>> found = bise.tipping_rows(mcmc, "mu", 3.5, max_share=0.25)
    >>> int(found["count"]), str(found["removed"].values[0])
    (1, 'y[6]')
    """
    threshold, max_share = as_python(threshold), as_python(max_share)
    if not isinstance(var_name, str):
        raise BiseError(f'var_name must name one quantity, such as "mu" or "b[1]", not {show(var_name)}.')
    if not is_number(threshold) or not np.isfinite(threshold):
        raise BiseError(f"threshold must be one finite number, not {show(threshold)}.")
    if not is_number(max_share) or not 0 < max_share <= 1:
        raise BiseError(f"max_share must be a share of the data over 0, such as 0.1, not {show(max_share)}.")
    ci_prob = interval_for(statistic)
    options = Options(
        "mixture",
        fn=fn,
        predict=predict,
        moment_match=moment_match,
        transport=transport,
        probe=probe,
        seed=seed,
        progress_bar=progress_bar,
    )
    if options.transport == "always":
        raise BiseError(
            'transport="always" would refit at every step. Use True, or update() for the last one.'
        )
    target = Grid(Change.of(settings, priors, model, powers, row_weights))
    request = Request.of(as_pool(runs).pooled, target, options, dims=dims, coords=coords)
    question = Question.of(request, None if fn else var_name)
    rows = rows_of(request, likelihood_sites, option="likelihood_sites")
    units = folds_of(request, rows, folds)
    wanted = _Statistic(
        question.summarizer(), *_element(question, var_name), statistic, ci_prob, float(threshold)
    )
    # The search has one bar of its own. The probe need not look at the tails of all that `fn` returns.
    quiet = replace(question.request, options=replace(question.request.options, progress_bar=False, fn=None))
    search = _Search(quiet, units, wanted)

    count = int(np.count_nonzero(_has_weight(units)))
    most = min(max(1, int(max_share * count + 1e-9)), count - 1)
    steps = []
    with progress("Dropping", most, "row" if is_by_row(folds) else "group", options.progress_bar) as bar:
        start = search.move([], None, np.inf)
        for step in search.steps(start, most):
            steps.append(step)
            bar.update()
    attrs = {
        "var_name": var_name,
        "max_share": float(max_share),
        "units": count,
        "unit": "row" if is_by_row(folds) else "group",
        **rows.attrs(),
    }
    notes = [*rows.notes(request.first, likelihood_sites), *start.fit.notes]
    return _dataset(search, start, steps, most, notes, attrs)


def _obstacle(start: _Position, steps: list[_Step], unit: str) -> str:
    """Why a search that has not crossed stopped before its limit."""
    if start.fit.faults:
        return wording.warning(start.fit.faults, start.fit.remedy)
    gone = f"{len(steps)} {unit}{'' if len(steps) == 1 else 's'}"
    if steps and steps[-1].reason:
        return f"The search stopped after {gone}, at a posterior that is unreliable. {steps[-1].reason}"
    return (
        f"The search stopped after {gone}: the quantity has one value at every draw, so no draw shows which "
        "rows move it. Ask for a quantile of a continuous quantity, in place of a probability."
    )


def _dataset(
    search: _Search,
    start: _Position,
    steps: list[_Step],
    most: int,
    notes: list[str],
    attrs: dict[str, object],
) -> xr.Dataset:
    """The result, with a warning if the search stopped early."""
    statistic, now = search.statistic, start.now
    crossed = bool(steps) and _has_crossed(steps[-1], _side_of(now, statistic), statistic)
    stopped = not crossed and (len(steps) < most or any(step.reason for step in steps))
    reason = _obstacle(start, steps, str(attrs["unit"])) if stopped else ""
    if stopped:
        warn_unreliable(reason)
    if abs(now.value - statistic.threshold) <= thresholds.CROSSING * now.mcse:
        notes = [*notes, "with all the data the statistic is already within its error of the threshold"]
    gone = np.array([step.unit for step in steps], int)
    reasons = np.array([step.reason for step in steps], object)
    return xr.Dataset(
        {
            "removed": ("step", search.units.axes[-1].labels[gone]),
            "value": ("step", np.array([step.value for step in steps], float)),
            "mcse_value": ("step", np.array([step.mcse for step in steps], float)),
            "reliable": ("step", reasons == ""),
            "reason": ("step", reasons),
            "probed": ("step", np.array([step.probed for step in steps], bool)),
            "count": float(len(steps)) if crossed else np.nan,
        },
        coords={"step": np.arange(1, len(steps) + 1)},
        attrs={
            "kind": "tipping_rows",
            "statistic": statistic.name,
            "threshold": statistic.threshold,
            "start": now.value,
            "mcse_start": now.mcse,
            "share_of_rows": float(search.units.deletions.out.sizes[gone].sum() / len(search.units.rows)),
            "stopped": reason,
            "note": "; ".join(notes),
            **attrs,
        },
    )
