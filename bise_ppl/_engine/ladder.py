"""The ladder tries the routes in turn, the cheapest first. Each gets the targets that have not yet passed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Generic

import numpy as np

from bise_ppl._dask import Workers
from bise_ppl._engine.findings import Findings
from bise_ppl._engine.options import Options
from bise_ppl._engine.reader import R, Reader
from bise_ppl._engine.serving import Waiting, serve_neighbours
from bise_ppl._engine.summarizer import Summarizer
from bise_ppl._progress import progress
from bise_ppl._routes import placement
from bise_ppl._routes.integrate.route import Integration
from bise_ppl._routes.moment_match import MomentMatching
from bise_ppl._routes.route import Prospects, Route
from bise_ppl._routes.transport.route import Transport
from bise_ppl._routes.weights import MixtureWeighing, Weighing
from bise_ppl._sample import NoSample, Outcome
from bise_ppl._targets.problem import Problem
from bise_ppl._verdict.probe import Probe

# The constants below are judgements that affect only the running time. None can make a wrong answer pass.

# In `explore`, which can refit instead, a costly route is first tried on only this many targets.
TRIALS = 4
# A route is asked for more draws at most `MOST_ROUNDS` times. It is asked again only if it reached at least
# the share `DELIVERED` of the effective size that it was asked for.
MOST_ROUNDS, DELIVERED = 4, 0.5


def routes_for(options: Options) -> list[Route]:
    """The routes that the options allow, the cheapest first."""
    probe = Probe(options.probe, options.seed, None if options.fn is None else Summarizer(options).values)
    weighing = Weighing(probe, options.method, a_step=bool(options.transport))
    routes: list[tuple[object, Route]] = [
        (True, weighing),
        (options.transport is True, MixtureWeighing(probe)),
        (options.transport != "always", Integration(probe)),
        (options.moment_match or options.transport is True, MomentMatching(probe, not options.moment_match)),
        (options.transport, Transport(probe, weighing, options.transport == "always")),
    ]
    return [route for allowed, route in routes if allowed]


def _keep_better(findings: Findings[R], found: Findings[R], route: Route) -> np.ndarray:
    """Copy into `findings` the targets for which `found` is better, and return those targets."""
    rows = findings.rows(found.index)
    had_sample = findings.diagnostics.route[rows] != ""
    had_faults = np.array([target in findings.faults for target in found.index.tolist()], bool)
    is_first = ~had_sample & ~had_faults
    # Of two samples that both fail, the one with more effective draws is kept.
    fails_less = had_faults & (~had_sample | (found.diagnostics.ess > findings.diagnostics.ess[rows]))
    better = found.served & (route.final | found.reliable | fails_less)
    taken = found.index[better | is_first]
    findings.take_over(found, taken)
    if route.final:
        # Where the last route made no sample, the target keeps its earlier estimates. Its faults are replaced
        # by the last route's, which say why it could not be mended.
        for target in found.faults.keys() & found.index[~found.served].tolist():
            findings.faults[target] = found.faults[target]
    return taken


def _keep_more_precise(findings: Findings[R], found: Findings[R], route: Route) -> np.ndarray:
    """Copy into `findings` the reliable targets of `found` that gained effective draws, and return them."""
    # Choose by effective size, and not by the new standard errors. Choosing by those would favour samples
    # whose errors are underestimated by chance.
    larger = found.diagnostics.ess > findings.diagnostics.ess[findings.rows(found.index)]
    taken = found.index[found.reliable & larger]
    findings.take_over(found, taken)
    if route.final:
        # If the new chains failed, for instance by not converging, the earlier sample is still trusted. But
        # if they found signs of more posterior mass, the earlier sample has missed it too, and gets that
        # fault.
        findings.remark(found.signs_of_more_mass())
    return taken


def _on_worker(
    ladder: "Ladder[R]", route: Route, prospects: Prospects, are_neighbours: bool
) -> list[Findings[R]]:
    """One task on a worker. Only the findings go back, and not the sample, which holds compiled code."""
    found = list(ladder.task(route, prospects, are_neighbours))
    for each in found:
        each.sample = None
    return found


@dataclass(frozen=True)
class Ladder(Generic[R]):
    """Takes the targets of `problem` through `routes`, and applies `reader` to each sample.

    With `reads_failures=False`, a sample whose targets all fail is not read, which saves time.
    """

    problem: Problem
    routes: Sequence[Route]
    reader: Reader[R]
    progress_bar: bool = False
    workers: Workers | None = None
    reads_failures: bool = True

    def climb(
        self,
        index: np.ndarray | None = None,
        known: Findings[R] | None = None,
        *,
        give_up_early: bool = False,
    ) -> Findings[R]:
        """The best that the routes can do for the targets `index`, which are all of them by default.

        Only `explore` passes `known` and `give_up_early`, which `_left_for_costly` explains.
        """
        if index is None:
            return self._climb_all(known, give_up_early)
        findings = Findings.blank(index, len(self.problem.pooled.runs), self.reader)
        for route in self.routes:
            if findings.interrupted:
                break
            pending = self._pending(route, findings)
            if route.costly:
                pending = self._left_for_costly(route, pending, findings, known, give_up_early)
            goal = np.full(len(pending), self.reader.first_goal)
            self._try(route, replace(findings.prospects(pending), goal=goal), findings)
        if findings.sample is not None and self._is_read_last(findings.sample):
            findings.read(findings.sample, self.reader)
        for route in self.routes:
            if route.refines:
                self._refine(route, findings)
        return findings

    def _left_for_costly(
        self,
        route: Route,
        pending: np.ndarray,
        findings: Findings[R],
        known: Findings[R] | None,
        give_up_early: bool,
    ) -> np.ndarray:
        """The `pending` targets that a costly route still has to try.

        Targets that passed by this route in the earlier findings `known` are copied into `findings`. With
        `give_up_early`, the route is tried here on a few targets. If any of them fails, no target is
        returned, since a refit is then needed anyway.
        """
        if known is not None:
            settled = known.index[known.reliable & (known.diagnostics.route == route.name)]
            findings.take_over(known, np.intersect1d(pending, settled))
            pending = np.setdiff1d(pending, settled)
        if not give_up_early:
            return pending
        trials = pending[placement.spread(len(pending), TRIALS)]
        self._try(route, findings.prospects(trials), findings)
        all_pass = findings.reliable[findings.rows(trials)].all()
        return np.setdiff1d(pending, trials) if all_pass else pending[:0]

    def _climb_all(self, known: Findings[R] | None, give_up_early: bool) -> Findings[R]:
        """`climb` for all the targets. Identical targets climb once, and share the findings."""
        first_equal = self.problem.targets.first_equal
        found = self.climb(np.unique(first_equal), known, give_up_early=give_up_early)
        if len(found.index) == len(first_equal):
            return found
        findings = Findings.blank(np.arange(len(first_equal)), len(self.problem.pooled.runs), self.reader)
        findings.take_over(found, findings.index, first_equal)
        findings.interrupted = found.interrupted
        for name, targets in found.tried.items():
            findings.tried[name].update(np.flatnonzero(np.isin(first_equal, list(targets))).tolist())
        return findings

    def _refine(self, route: Route, findings: Findings[R]) -> None:
        """Give the targets that are reliable but imprecise as many fresh draws as they need.

        The new draws replace the old, and are not averaged with them. So the draws that chose the size of a
        sample are not in it, as in Stein's two-stage rule, and its error is not biased by that choice.
        """
        index = findings.index
        for attempt in range(1, MOST_ROUNDS + 1):
            needed = findings.diagnostics.shortfall * findings.diagnostics.ess
            index = np.intersect1d(
                index, findings.index[findings.imprecise & (needed <= self.reader.most_ess)]
            )
            if findings.interrupted or not len(index):
                return
            prospects = findings.prospects(index, with_goals=True)
            goal = np.minimum(prospects.goal, self.reader.most_ess)
            prospects = replace(prospects, goal=goal, attempt=attempt)
            before = findings.diagnostics.ess[findings.rows(index)]
            self._try(route, prospects, findings)
            after = findings.diagnostics.ess[findings.rows(index)]
            index = index[(after > before) & (after >= DELIVERED * goal)]

    def _is_read_last(self, outcome: Outcome) -> bool:
        """Whether to put off reading a sample until all the routes have been tried.

        That is done when a request's only target has failed, since the last route may replace its sample.
        """
        is_local_and_lone = self.problem.targets.size == 1 and self.workers is None
        return is_local_and_lone and bool(outcome.faults) and self.routes[-1].final

    def _pending(self, route: Route, findings: Findings[R]) -> np.ndarray:
        """The targets on which to try a route, given their faults so far."""
        suited = np.full(len(findings.index), route.suits({}))
        failed = findings.rows(np.fromiter(findings.faults, int))
        suited[failed] = [route.suits(faults) for faults in findings.faults.values()]
        # Choosing the targets gets a progress bar too. It can be slow, since `Integration` must first find
        # the latent effects that lose their data in each fold.
        with progress(route.label, None, "target", self.progress_bar and bool(suited.any())):
            chosen = route.worth_trying(self.problem, findings.index[suited])
        # `worth_trying` may add targets that have already passed. The intersection keeps it from adding any
        # target that is not part of this climb.
        return np.intersect1d(chosen, findings.index)

    def _try(self, route: Route, prospects: Prospects, findings: Findings[R]) -> None:
        """Replace the findings of those targets of `prospects` for which `route` does better.

        If the user interrupts while fresh draws are being made, the targets that are finished are kept.
        """
        index = prospects.index
        if not len(index):
            return
        taken = [index[:0]]
        try:
            for found in self._attempts(route, prospects):
                if prospects.attempt:
                    taken.append(_keep_more_precise(findings, found, route))
                else:
                    taken.append(_keep_better(findings, found, route))
        except KeyboardInterrupt:
            has_finished_some = prospects.attempt > 0 or len(taken) > 1
            if not (has_finished_some and route.refines and self.routes[-1].final):
                raise
            findings.interrupted = True
            index = np.concatenate(taken)
        findings.tried[route.name].update(index.tolist())
        passed = np.intersect1d(np.concatenate(taken), findings.index[findings.reliable])
        self.review(route, passed, findings)

    def review(self, route: Route, passed: np.ndarray, findings: Findings[R]) -> None:
        """Let a route probe the targets that have `passed` its other rules."""
        if not len(passed):
            return
        with progress("Probing", len(passed), "target", self.progress_bar) as bar:
            for targets, probe_result in route.review(self.problem, findings.prospects(passed)):
                findings.diagnostics.probed[findings.rows(targets)] = probe_result.complete
                findings.remark(probe_result.remarks(targets))
                bar.update(len(targets))

    def _attempts(self, route: Route, prospects: Prospects) -> Iterator[Findings[R]]:
        """Yield a route's findings for some targets as each task ends, in this process or on the workers."""
        index = prospects.index
        neighbourhoods = self.problem.targets.neighbourhoods(index) if route.reused_by() else []
        neighbourhoods = [each for each in neighbourhoods if len(each) > 1]
        others = np.setdiff1d(index, np.concatenate([index[:0], *neighbourhoods]))
        tasks = [(route, prospects.of(neighbours), True) for neighbours in neighbourhoods]
        if len(others):
            parts = [others] if self.workers is None else route.tasks(self.problem, others)
            tasks += [(route, prospects.of(part), False) for part in parts]

        if self.workers is None:
            done = (self.task(*task) for task in tasks)
        else:
            done = (iter(each) for each in self.workers.map(_on_worker, self._for_workers, tasks))
        label = "Drawing more" if prospects.attempt else route.label
        with progress(label, len(index), "target", self.progress_bar) as bar:
            for task in done:
                for found in task:
                    yield found
                    bar.update(len(found.index))

    @cached_property
    def _for_workers(self) -> "Ladder[R]":
        """The copy of the ladder that workers get. It is cached, so that each receives and traces it once."""
        return replace(self, routes=self.routes[:1], progress_bar=False, workers=None)

    def task(self, route: Route, prospects: Prospects, are_neighbours: bool) -> Iterator[Findings[R]]:
        """A route's findings for some targets, computed in this process.

        If the targets `are_neighbours`, a run that the route makes at one is reweighted for the others.
        """
        if not are_neighbours:
            return map(self._read, route.outcomes(self.problem, prospects))

        def reuse(problem: Problem, index: np.ndarray) -> Findings[R]:
            return Ladder(problem, route.reused_by(), self.reader, reads_failures=False).climb(index)

        waiting = Waiting(self.problem, prospects, reuse, needs_precision=prospects.attempt > 0)
        return serve_neighbours(waiting, route, self.reader, self._read)

    def _read(self, outcome: Outcome) -> Findings[R]:
        if isinstance(outcome, NoSample):
            return Findings.of(outcome, self.reader)
        is_wanted = self.reads_failures or bool(outcome.reliable.any())
        found = Findings.of(outcome, self.reader, read=is_wanted and not self._is_read_last(outcome))
        if self.problem.targets.size == 1:
            found.sample = outcome
        return found
