"""The paper's loop: climb the ladder, run where that would help most, and climb again."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np
from tqdm import tqdm

from bise_ppl._engine.base import Base
from bise_ppl._engine.findings import Findings
from bise_ppl._engine.question import Question
from bise_ppl._engine.request import refuse_if_all_invalid
from bise_ppl._engine.summarizer import Summarizer
from bise_ppl._errors import first_line
from bise_ppl._faults import Fault
from bise_ppl._routes import placement
from bise_ppl._routes.moment_match import MomentMatching
from bise_ppl._runs.pooled import PooledDraws
from bise_ppl._runs.run import Run
from bise_ppl._sample import Failed
from bise_ppl._targets.problem import Problem
from bise_ppl.core.summaries import STATISTICS

MOST_FAILURES = 3
# A new run aims this far over the effective size that `mcse` needs, since that is itself an estimate.
_MARGIN = 1.3


@dataclass
class Explorer:
    """Grows the pool of `request` by `run_at(problem, target, sketch, seed)`, and gives each to `keep`."""

    question: Question
    run_at: Callable[[Problem, int, np.ndarray | None, int], Run]
    max_runs: int
    mcse: Mapping[str, float]
    keep: Callable[[PooledDraws], None]
    # What went wrong with each refit that was left out, by its target.
    failures: dict[int, str] = field(default_factory=dict, init=False)
    base: Base | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        self._moved = Findings.blank(
            np.arange(self.question.grid.size), self.max_runs, Summarizer(self.question.request.options)
        )

    @property
    def pooled(self) -> PooledDraws:
        """The runs so far."""
        return self.question.request.problem.pooled

    @property
    def runs_spent(self) -> int:
        """Those in the pool, and those left out."""
        return len(self.pooled.runs) + len(self.failures)

    @property
    def _can_refit(self) -> bool:
        return self.runs_spent < self.max_runs and len(self.failures) < MOST_FAILURES

    def assess(self) -> Findings:
        """The findings for the pool as it stands."""
        # Where transport makes the new runs, the ladder stops short of it.
        request = self.question.with_options(transport=False).request
        self.base = self.question.base()
        ladder = request.ladder(Summarizer(request.options, self.base))
        findings = refuse_if_all_invalid(ladder.climb(known=self._moved, give_up_early=self._can_refit))
        moved = findings.reliable & (findings.diagnostics.route == MomentMatching.name)
        self._moved.take_over(findings, findings.index[moved])
        imprecise = findings.reliable & (self._shortfall(findings) > 1)
        findings.remark([Failed(findings.index[imprecise], Fault.IMPRECISE)])
        findings.tried["refit"].update(findings.faults)
        return findings

    def _shortfall(self, findings: Findings) -> np.ndarray:
        """How many times its effective size each target needs for the standard errors asked of it."""
        ratio, summary = (
            np.zeros(len(findings.index)),
            findings.results.statistics.arrays,
        )
        for name in self.mcse.keys() & summary.keys():
            errors = summary[name][:, STATISTICS.index("mcse_mean")].reshape(len(ratio), -1)
            ratio = np.fmax(ratio, np.fmax.reduce(errors, axis=1) / self.mcse[name])
        return np.square(ratio)

    def _next_target(self, findings: Findings) -> int | None:
        targets = np.setdiff1d(placement.mendable(findings.faults), list(self.failures))
        if not len(targets):
            return None
        imprecise = np.array([Fault.IMPRECISE in findings.faults[target] for target in targets])
        needed = _MARGIN * (self._shortfall(findings) * findings.diagnostics.ess)[targets]
        goal = np.maximum(np.where(imprecise, needed, 0), placement.GOAL)
        # Where moving the draws has failed, nothing but a run will do.
        urgent = np.intersect1d(targets[~imprecise], list(findings.tried[MomentMatching.name]))
        return placement.best_target(self.pooled, findings.prospects(targets), goal, urgent)

    def _extend(self, target: int, findings: Findings) -> bool:
        """Refit at a target. A run that fails or cannot be trusted is left out, and that is recorded."""
        entropy = [self.question.request.options.seed, len(self.pooled.runs), len(self.failures)]
        seed = int(np.random.default_rng(entropy).integers(2**31))
        try:
            run = self.run_at(
                self.question.request.problem,
                target,
                findings.prospects(np.array([target])).sketches[0],
                seed,
            )
            troubles = [*run.health.clauses(Fault.UNCONVERGED), *run.health.clauses(Fault.MISMATCHED)]
            pooled = self.pooled if troubles else self.pooled.with_runs([run])
        except Exception as error:
            troubles = [f"failed: {first_line(error, 'it')}"]
        if troubles:
            self.failures[target] = " and ".join(troubles)
            return False
        self.question = self.question.on(pooled)
        self.keep(pooled)
        return True

    def explore(self, bar: tqdm) -> Findings:
        """The findings once every target is reliable, or no further run may be made."""
        findings = self.assess()
        while self._can_refit and (target := self._next_target(findings)) is not None:
            where = self.question.grid.where(np.array([target]))
            bar.set_postfix_str(f"{len(findings.faults)} targets to go, fitting {where}")
            if self._extend(target, findings) or not self._can_refit:
                findings = self.assess()
            bar.update()
        # A run of other latent sites cannot join the pool, so such targets are transported as in a sweep.
        if self.question.request.options.transport and any(
            Fault.OTHER_SITES in own for own in findings.faults.values()
        ):
            return self.question.findings(self.base)
        return findings

    def remarks(self, findings: Findings) -> list[str]:
        """Why the exploration left anything undone."""
        remarks = [
            f"the refit at {self.question.grid.where(np.array([target]))} was left out, as it {why}"
            for target, why in self.failures.items()
        ]
        if len(placement.mendable(findings.faults)) and self.runs_spent >= self.max_runs:
            remarks.append(f"the budget of max_runs={self.max_runs} is spent")
        elif len(self.failures) >= MOST_FAILURES:
            remarks.append(f"after {MOST_FAILURES} such refits no more were tried: pass a better one as fit=")
        return remarks
