"""What the calls that leave out rows share: the user's rows and folds, and the full-data target."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Generic

import numpy as np

from bise_ppl._engine import limits
from bise_ppl._engine.findings import Findings
from bise_ppl._engine.ladder import routes_for
from bise_ppl._engine.reader import R, Reader
from bise_ppl._engine.request import Request
from bise_ppl._errors import BiseError
from bise_ppl._faults import TOO_FAR, Faults, describe, to_codes
from bise_ppl._routes.weights import Weighing
from bise_ppl._runs.pooled import PooledDraws
from bise_ppl._sample import WeightedSample
from bise_ppl._targets.folds import Folds
from bise_ppl._targets.grid import Grid
from bise_ppl._targets.partition import Partition
from bise_ppl._targets.rows import Rows
from bise_ppl._verdict import wording
from bise_ppl._verdict.probe import Probe


def rows_of(
    request: Request,
    site: str | Sequence[str] | None = None,
    *,
    time: str | int | None = None,
    option: str = "site",
    summed: bool = False,
) -> Rows:
    """The rows of data at the observed `site`, or at every likelihood site if it is None.

    The user's `dims` and `coords` label the rows, and the first run's labels fill any gaps.
    """
    program, given = request.first, request.labels
    plates = {name: each.plates for name, each in program.sites.items()}
    shapes = {name: each.shape for name, each in program.sites.items()}
    # With `fn` or `predict`, the labels may also describe their outputs, which are not known here. `Question`
    # checks the labels in that case.
    if request.options.fn is None and request.options.predict is None:
        replace(given, plates=plates).check(shapes)
    labels = replace(request.naming.labels, plates=plates)
    is_all = isinstance(site, str) and site == "likelihood" and site not in program.sites
    return Rows.of(program, None if is_all else site, time=time, labels=labels, option=option, summed=summed)


def is_by_row(folds: object) -> bool:
    """Whether the user's `folds` leave out one row at a time."""
    return folds is None or (isinstance(folds, str) and folds == "rows")


def folds_of(request: Request, rows: Rows, folds: object) -> Folds:
    """The targets that leave out each of the user's `folds` in turn.

    With `folds` of None or "rows", each fold is labelled by the name of its row.
    """
    grid = request.problem.targets
    assert isinstance(grid, Grid)
    partition = Partition.of(rows, folds, request.options.seed)
    return Folds.of_parts(grid, rows, partition, rows.names() if is_by_row(folds) else partition.labels)


def with_folds(request: Request, folds: object, likelihood_sites: str | Sequence[str] | None) -> Request:
    """A request for summaries with one more dim, `fold`, if the user has given `folds`."""
    if folds is None:
        if likelihood_sites is not None:
            raise BiseError(
                'likelihood_sites names the rows that folds leave out. Give folds="rows" or labels.'
            )
        return request
    targets = folds_of(request, rows_of(request, likelihood_sites, option="likelihood_sites"), folds)
    limits.check_result(request.problem.pooled, targets.size, request.options)
    # Folds need the same rows at every target of the grid. The last target is the likeliest to differ from
    # the first, so we trace it now, to raise that error early.
    targets.full_data(request.problem, targets.size - 1)
    return request.at(targets)


@dataclass(frozen=True)
class FullFit(Generic[R]):
    """The fit to the full data: the `findings` and the `sample` of a request's one target.

    The sample is weighed by the method "mixture", as the folds will be, so that Monte Carlo error partly
    cancels when a fold is compared with it.
    """

    request: Request
    findings: Findings[R]
    sample: WeightedSample

    @classmethod
    def of(cls, request: Request, reader: Reader[R]) -> "FullFit[R]":
        """Climb the ladder for the target.

        Folds can be weighed only from the draws of runs. So if weights cannot reach the target, it skips
        moment matching, and goes straight to transport, which makes a new run.
        """
        options, routes = request.options, routes_for(request.options)
        if options.transport:
            routes = [route for route in routes if isinstance(route, Weighing) or route.final]
        findings = request.climb(reader, routes)
        sample = findings.sample
        if sample is None:
            raise BiseError(
                f"The target has no draws. {wording.reason(findings.faults[0], findings.remedy(0))}"
            )
        problem = sample.problem
        if problem.pooled is not request.problem.pooled:
            # Only the new run is kept for the folds. The earlier runs could not serve the full-data target,
            # so they would add little to its folds and much to their cost.
            problem = replace(problem, pooled=PooledDraws(problem.pooled.runs[-1:], problem.pooled.memory))
        has_other_weights = sample.mixture is not None and sample.weights.values is not sample.weights.ratios
        if problem is not sample.problem or has_other_weights:
            weighed = next(Weighing(Probe(False, options.seed), "mixture").weigh(problem, problem.one(0)))
            sample = weighed if isinstance(weighed, WeightedSample) else sample
        return cls(request, findings, sample)

    @property
    def faults(self) -> Faults:
        """The rules that the target fails."""
        return self.findings.faults.get(0, {})

    @property
    def remedy(self) -> str:
        """What to do about the target's faults."""
        return self.findings.remedy(0)

    @property
    def notes(self) -> Sequence[str]:
        """The notes on the target."""
        return self.findings.notes.get(0, ())

    def without(self, folds: Folds) -> Request:
        """The request for some `folds` of this target, over the pool from which its sample came.

        If the full-data target is unreliable, so is every fold, and no fold gets fresh draws.
        """
        request = self.request.at(replace(folds, full_is_judged=True), self.sample.problem)
        climbs = not self.faults
        options = replace(
            request.options,
            method="mixture",
            transport=climbs and bool(request.options.transport),
            moment_match=climbs and request.options.moment_match,
        )
        return replace(request, options=options)


@dataclass(frozen=True)
class Verdicts:
    """The verdicts of `count` folds. `faults` are by fold, and include those of the full-data target.

    `notes` say why some folds were not fully probed.
    """

    full: FullFit
    count: int
    faults: Mapping[int, Faults]
    notes: Sequence[str]

    @classmethod
    def of(cls, full: FullFit, findings: Findings[R], more: Mapping[int, Faults] | None = None) -> "Verdicts":
        """The verdicts in `findings`, with `more` faults that a caller has found."""
        count, faults = len(findings.index), {**findings.faults, **(more or {})}
        if full.faults:
            faults = {fold: {**faults.get(fold, {}), **full.faults} for fold in range(count)}
        unprobed = np.flatnonzero(findings.reliable & ~findings.diagnostics.probed)
        notes = findings.notes.get(int(unprobed[0]), []) if len(unprobed) else []
        return cls(full, count, faults, notes)

    def _remedy(self, faults: Faults) -> str:
        if self.full.faults:
            return self.full.remedy
        if not self.full.request.options.transport and all(fault.mendable for fault in faults):
            return "Leave out transport=False"
        return "Refit without the fold's rows" if faults.keys() <= TOO_FAR else wording.remedy(faults, ())

    def _texts(self, text_of: Callable[[Faults], str]) -> np.ndarray:
        texts = np.full(self.count, "", object)
        for fold, faults in self.faults.items():
            texts[fold] = text_of(faults)
        return texts

    @property
    def reliable(self) -> np.ndarray:
        """Which folds have no fault."""
        return ~np.isin(np.arange(self.count), list(self.faults))

    @property
    def reasons(self) -> np.ndarray:
        """Each fold's faults in words, with what to do."""
        return self._texts(lambda faults: wording.reason(faults, self._remedy(faults)))

    @property
    def codes(self) -> np.ndarray:
        """Each fold's faults as codes, with commas between."""
        return self._texts(to_codes)

    def warning(self, what: str, consequence: str = "") -> str:
        """One message for all the unreliable folds.

        `what` is the user's word for the folds, and `consequence` is a clause such as "and so is elpd".
        """
        verb = "is" if len(self.faults) == 1 else "are"
        start = ", ".join(
            filter(None, [f"{len(self.faults)} of {self.count} {what} {verb} unreliable", consequence])
        )
        remedy = self._remedy(min(self.faults.values(), key=wording.rank))
        return f"{start}: {describe(wording.tally(self.faults))}. {remedy}."
