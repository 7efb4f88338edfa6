"""Makes a new run where it helps most, and reweights it for the targets that have not yet passed.

Transport and `explore` both do this, and differ only in how they make the run.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Generic

import numpy as np

from bise_ppl._engine.findings import Findings
from bise_ppl._engine.reader import R, Reader
from bise_ppl._faults import Fault
from bise_ppl._routes import placement
from bise_ppl._routes.moment_match import MomentMatching
from bise_ppl._routes.route import Prospects, Route
from bise_ppl._sample import Failed, NoSample, Outcome
from bise_ppl._targets.problem import Problem

# After this many new runs have failed, no more are made, since they would probably fail in the same way. The
# number is a judgement, which trades time against targets that are left unreliable.
MOST_FAILURES = 3
# After this many new runs in a row have served no neighbouring target, the remaining targets get fresh draws
# together, in blocks. The number is a judgement, and affects only the running time.
MOST_IDLE_RUNS = 3
# These faults concern the user's quantity. Once the weights have passed, such a heavy tail is a property of
# the target itself, so no new run would mend it.
_OF_THE_QUANTITY = {Fault.HEAVY_QUANTITY, Fault.INFINITE_VARIANCE}


@dataclass
class Waiting(Generic[R]):
    """The `pending` targets, which need a new run near them to be added to the pool of `problem`.

    Attributes
    ----------
    reuse
        A function that gives some targets' findings from the runs that a problem already has.
    needs_precision
        Whether a target waits until its errors are those asked for, or only until it is reliable.
    urgent
        Targets that only a new run can help, since moment matching has failed for them.
    """

    problem: Problem
    pending: Prospects
    reuse: Callable[[Problem, np.ndarray], Findings[R]]
    needs_precision: bool
    urgent: np.ndarray = field(default_factory=lambda: np.zeros(0, int))

    def __len__(self) -> int:
        return len(self.pending.index)

    def best(self) -> Prospects:
        """The pending target at which a new run would help the most targets."""
        goal = np.maximum(self.pending.goal, placement.GOAL)
        target = placement.best_target(self.problem.pooled, self.pending, goal, self.urgent)
        return self.pending.of(np.array([target]))

    def drop(self, targets: np.ndarray) -> None:
        """Stop waiting for some targets."""
        self.pending = self.pending.of(np.setdiff1d(self.pending.index, targets))

    def serve(self, problem: Problem) -> tuple[Findings[R], np.ndarray]:
        """Try the pending targets on `problem`, whose pool has gained a run.

        Returns their findings, and the targets that are now settled. Those stop waiting.
        """
        self.problem = problem
        found = self.reuse(problem, self.pending.index)
        sound = [found.faults.get(each, {}).keys() <= _OF_THE_QUANTITY for each in found.index.tolist()]
        is_settled = found.served & np.array(sound, bool)
        if self.needs_precision:
            is_settled &= ~found.imprecise
        settled = found.index[is_settled]
        self.drop(settled)
        left = self.pending
        self.pending = replace(found.prospects(left.index), goal=left.goal, attempt=left.attempt)
        self.urgent = unmoved(found)
        return found, settled


def unmoved(findings: Findings[R]) -> np.ndarray:
    """The targets for which moment matching was tried and failed."""
    return np.array(sorted(findings.tried[MomentMatching.name] & findings.faults.keys()), int)


def _part(findings: Findings[R], targets: np.ndarray, problem: Problem, reader: Reader[R]) -> Findings[R]:
    """The findings of some targets."""
    part = Findings.blank(targets, len(problem.pooled.runs), reader)
    part.take_over(findings, targets)
    return part


def serve_neighbours(
    waiting: Waiting[R], route: Route, reader: Reader[R], read: Callable[[Outcome], Findings[R]]
) -> Iterator[Findings[R]]:
    """Make a run by `route` where it helps most, reweight it for the other waiting targets, and repeat."""
    failures = idle_runs = 0
    # A target that passes with an effective size under `placement.GOAL` is marginal. Its findings are held
    # back, and it is weighed again at the end, when a later run may lie nearer.
    marginal = Findings.blank(waiting.pending.index, len(waiting.problem.pooled.runs), reader)
    while len(waiting) and idle_runs < MOST_IDLE_RUNS:
        place = waiting.best()
        (outcome,) = route.outcomes(waiting.problem, place)
        yield read(outcome)
        waiting.drop(place.index)
        if isinstance(outcome, NoSample) or outcome.faults:
            failures += 1
            if failures == MOST_FAILURES and len(waiting):
                rest = waiting.pending.index
                detail = f"at {waiting.problem.targets.where(place.index)}, so it was not tried here"
                faults = tuple(Failed(rest, failed.fault, detail) for failed in outcome.faults)
                yield read(NoSample(rest, faults))
                waiting.drop(rest)
        elif outcome.problem.pooled is waiting.problem.pooled:
            # The pool has not grown, so the route makes no reusable runs for targets of this kind.
            break
        elif len(waiting):
            found, settled = waiting.serve(outcome.problem)
            is_marginal = found.diagnostics.ess[found.rows(settled)] < placement.GOAL
            marginal.take_over(found, settled[is_marginal])
            yield _part(found, settled[~is_marginal], waiting.problem, reader)
            idle_runs = 0 if len(settled) else idle_runs + 1
            # Meeting a precision takes long runs, which would soon fill the memory. So we stop adding
            # runs once the pool holds more draws than `most_ess`.
            if waiting.needs_precision and outcome.problem.pooled.num_draws > reader.most_ess:
                break
    held = marginal.index[marginal.served]
    if len(held):
        again = waiting.reuse(waiting.problem, held)
        marginal.take_over(again, held[again.reliable])
        marginal.remark(again.signs_of_more_mass())
        yield _part(marginal, held, waiting.problem, reader)
    if len(waiting):
        yield from map(read, route.outcomes(waiting.problem, waiting.pending))
