"""The ladder: routes in turn, the cheapest first, each on the targets that those before it did not settle."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bise_ppl._dask import Workers
from bise_ppl._engine.findings import Findings
from bise_ppl._engine.options import Options
from bise_ppl._engine.progress import progress
from bise_ppl._engine.reader import Summarizer
from bise_ppl._routes.integrate.route import Integration
from bise_ppl._routes.moment_match import MomentMatching
from bise_ppl._routes.placement import spread
from bise_ppl._routes.route import Prospects, Route
from bise_ppl._routes.transport.route import Transport
from bise_ppl._routes.weights import MixtureWeighing, Weighing
from bise_ppl._sample import Outcome, WeightedSample
from bise_ppl._targets.problem import Problem
from bise_ppl._verdict.probe import Probe

# Reads what a request wants from a sample, and puts it in the findings. It is sent to workers.
Reader = Callable[[WeightedSample, Findings], None]
# Where a refit could follow, a costly route is tried on this many targets first.
TRIALS = 4


def routes_for(options: Options) -> list[Route]:
    """The rungs that the options allow."""
    probe = Probe(options.probe, options.seed, None if options.fn is None else Summarizer(options).values)
    weighing = Weighing(probe, options.method, a_step=bool(options.transport))
    rungs: list[tuple[object, Route]] = [
        (True, weighing),
        (options.transport is True, MixtureWeighing(probe)),
        (options.transport is True, Integration(probe)),
        (options.moment_match or options.transport is True, MomentMatching(probe, not options.moment_match)),
        (options.transport, Transport(probe, weighing, options.transport == "always")),
    ]
    return [route for allowed, route in rungs if allowed]


def _record(outcome: Outcome, findings: Findings, read: Reader | None) -> None:
    findings.remark(outcome.faults)
    if outcome.sketch is not None:
        findings.sketches.update(zip(outcome.index.tolist(), outcome.sketch, strict=True))
    if isinstance(outcome, WeightedSample):
        rows, diagnostics, weights = findings.rows(outcome.index), findings.diagnostics, outcome.weights
        diagnostics.route[rows], diagnostics.probed[rows] = outcome.route, outcome.probed
        diagnostics.ess[rows], diagnostics.pareto_k[rows] = weights.ess, weights.pareto_k
        diagnostics.served_by[rows] = outcome.share.argmax(axis=1)
        ratio, error = outcome.log_evidence_ratio()
        diagnostics.log_evidence_ratio[rows], diagnostics.mcse_log_evidence_ratio[rows] = ratio, error
        if outcome.problem.holds_origin:
            findings.by_run.put(rows, {"log_kappa": outcome.log_kappa, "share": outcome.share})
        findings.remark(outcome.notes)
        if read is not None:
            read(outcome, findings)


def _keep_better(findings: Findings, attempt: Findings, route: Route) -> None:
    served = attempt.diagnostics.route != ""
    better = attempt.reliable | (attempt.diagnostics.ess > findings.diagnostics.ess[attempt.index])
    findings.take_over(attempt, attempt.index[served if route.final else better])
    if route.final:
        for target in attempt.faults.keys() & attempt.index[~served].tolist():
            findings.faults[target] = attempt.faults[target]


def _on_worker(shared: tuple[Problem, Reader], route: Route, prospects: Prospects) -> Findings:
    (problem, read), findings = shared, Findings(prospects.index)
    for outcome in route.outcomes(problem, prospects):
        _record(outcome, findings, read)
    return findings


@dataclass
class Ladder:
    """`routes` for the targets of `problem`, with `read` applied to each sample."""

    problem: Problem
    routes: Sequence[Route]
    read: Reader
    progress_bar: bool = False
    workers: Workers | None = None

    def climb(self, known: Findings | None = None, *, give_up_early: bool = False) -> Findings:
        """The best that the routes can do for every target.

        What a costly route has settled in `known` is not done again. With `give_up_early`, such a route stops
        after a few targets if any of them fails, since a new run is then needed whatever the others do.
        """
        findings = Findings(np.arange(self.problem.targets.size))
        for route in self.routes:
            pending = self._pending(route, findings)
            if route.costly and known is not None:
                settled = pending[(known.reliable & (known.diagnostics.route == route.name))[pending]]
                findings.take_over(known, settled)
                pending = np.setdiff1d(pending, settled)
            first = pending[spread(len(pending), TRIALS)] if route.costly and give_up_early else pending
            findings = self._try(route, first, findings)
            if findings.reliable[first].all():
                findings = self._try(route, np.setdiff1d(pending, first), findings)
        if findings.sample is not None and self._is_read_last(findings.sample):
            self.read(findings.sample, findings)
        return findings

    def _is_read_last(self, outcome: Outcome) -> bool:
        """Whether a lone target's sample has failed, and so is read only if the final route leaves it."""
        return self.problem.targets.size == 1 and bool(outcome.faults) and self.routes[-1].final

    def _pending(self, route: Route, findings: Findings) -> np.ndarray:
        suited = [route.suits(findings.faults.get(target, {})) for target in findings.index.tolist()]
        return route.worth_trying(self.problem, findings.index[suited])

    def _try(self, route: Route, index: np.ndarray, findings: Findings) -> Findings:
        """`findings`, with those of the targets `index` replaced for which `route` does better.

        An interrupt of the final route, which is the slow one, keeps what is finished.
        """
        if not len(index):
            return findings
        attempt, done = Findings(index), list[int]()
        with progress(route.label, len(index), "target", self.progress_bar) as bar:
            try:
                for targets in self._fill(attempt, route, findings.prospects(index)):
                    done += targets.tolist()
                    bar.update(len(targets))
            except KeyboardInterrupt:
                if not route.final or not done:
                    raise
                findings.interrupted, index, whole = True, np.unique(done), attempt
                (attempt := Findings(index)).take_over(whole, index)
        self._review(attempt, route)
        if findings.tried:
            _keep_better(findings, attempt, route)
        else:
            findings = attempt
        findings.tried[route.name].update(index.tolist())
        return findings

    def _fill(self, attempt: Findings, route: Route, prospects: Prospects) -> Iterator[np.ndarray]:
        """Record a route's outcomes, here or on the workers, and yield the targets of each."""
        if self.workers is None:
            for outcome in route.outcomes(self.problem, prospects):
                _record(outcome, attempt, None if self._is_read_last(outcome) else self.read)
                if self.problem.targets.size == 1 and isinstance(outcome, WeightedSample):
                    attempt.sample = outcome
                yield outcome.index
            return
        tasks = [(route, prospects.of(part)) for part in route.tasks(self.problem, prospects.index)]
        for part in self.workers.map(_on_worker, self._shared, tasks):
            attempt.take_over(part, part.index)
            yield part.index

    @cached_property
    def _shared(self) -> tuple[Problem, Reader]:
        """One object for all the tasks, so that each worker gets it and traces it once."""
        return self.problem, self.read

    def _review(self, attempt: Findings, route: Route) -> None:
        passed = attempt.prospects(attempt.index[attempt.reliable])
        with progress("Probing", len(passed.index), "target", self.progress_bar) as bar:
            for targets, probe_result in route.review(self.problem, passed):
                attempt.diagnostics.probed[attempt.rows(targets)] = probe_result.complete
                attempt.remark(probe_result.faults(targets))
                bar.update(len(targets))
