"""The paper's loop: refit where a run would help most, reweight it for the other targets, and repeat."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np

from bise_ppl._engine import serving
from bise_ppl._engine.base import Base
from bise_ppl._engine.findings import Findings
from bise_ppl._engine.question import Question
from bise_ppl._engine.request import refuse_if_all_invalid
from bise_ppl._engine.serving import MOST_FAILURES, Waiting
from bise_ppl._engine.summarizer import Summaries
from bise_ppl._errors import first_line
from bise_ppl._faults import Fault
from bise_ppl._progress import progress
from bise_ppl._routes import placement
from bise_ppl._routes.refit import Refits
from bise_ppl._routes.route import Prospects
from bise_ppl._runs.pooled import PooledDraws
from bise_ppl._targets.problem import Problem


@dataclass
class Explorer:
    """Adds runs to the pool of `question`, up to `max_runs`. After each, it calls `keep` to save the pool."""

    question: Question
    refits: Refits
    max_runs: int
    keep: Callable[[PooledDraws], None]
    # What went wrong with each refit that was left out, by its target.
    failures: dict[int, str] = field(default_factory=dict, init=False)
    base: Base | None = field(default=None, init=False)

    @property
    def pooled(self) -> PooledDraws:
        """The runs so far."""
        return self.question.request.problem.pooled

    @property
    def _is_spent(self) -> bool:
        return len(self.pooled.runs) + len(self.failures) >= self.max_runs

    @property
    def _can_refit(self) -> bool:
        return not self._is_spent and len(self.failures) < MOST_FAILURES

    def _reuse(
        self, problem: Problem, index: np.ndarray | None, known: Findings[Summaries] | None = None
    ) -> Findings[Summaries]:
        """The findings for the targets `index`, from the runs that `problem` already has.

        An imprecise target gets no more draws here, because in `explore` only a new run adds precision.
        """
        question = self.question.with_options(transport=False)
        reader = replace(question.summarizer(self.base), most_ess=0.0)
        ladder = replace(question.request, problem=problem).ladder(reader)
        return ladder.climb(index, known, give_up_early=self._can_refit)

    def assess(self, known: Findings[Summaries] | None = None) -> Findings[Summaries]:
        """Every target's findings from the current pool.

        A target that has passed by a costly route in the earlier findings `known` does not take it again.
        """
        self.base = self.question.base()
        findings = refuse_if_all_invalid(self._reuse(self.question.request.problem, None, known))
        findings.tried["refit"].update(findings.faults)
        return findings

    def _left(self, findings: Findings[Summaries]) -> np.ndarray:
        """The targets that another run could help."""
        wanting = np.union1d(placement.mendable(findings.faults), findings.index[findings.imprecise])
        return np.setdiff1d(wanting, list(self.failures))

    def _add_run(self, place: Prospects) -> bool:
        """Refit at the one target of `place`, and return whether the new run joined the pool.

        If the refit fails or cannot be trusted, the reason goes in `failures`.
        """
        request, target = self.question.request, int(place.index[0])
        entropy = [request.options.seed, len(self.pooled.runs), len(self.failures)]
        seed = int(np.random.default_rng(entropy).integers(2**31))
        try:
            run = self.refits.run_at(request.problem, target, place.sketches[0], seed)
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

    def _serve(self, findings: Findings[Summaries]) -> Findings[Summaries]:
        """Add runs until no target needs one, or no more may be made.

        Returns a copy of `findings`, updated for the targets that the new runs have settled.
        """
        request, parts = self.question.request, [(findings, findings.index)]
        waiting = Waiting(
            request.problem,
            findings.prospects(self._left(findings), with_goals=True),
            self._reuse,
            needs_precision=True,
            urgent=serving.unmoved(findings),
        )
        with progress("Exploring", len(waiting), "target", request.options.progress_bar) as bar:
            while len(waiting) and self._can_refit:
                place, before = waiting.best(), len(waiting)
                bar.set_postfix_str(f"fitting {self.question.grid.where(place.index)}")
                if self._add_run(place):
                    self.base = self.question.base()
                    found, settled = waiting.serve(self.question.request.problem)
                    parts.append((found, settled))
                    waiting.drop(np.setdiff1d(found.index, self._left(found)))
                else:
                    waiting.drop(place.index)
                bar.update(before - len(waiting))
        known = Findings.blank(findings.index, len(self.pooled.runs), self.question.summarizer())
        for found, targets in parts:
            known.take_over(found, targets)
        return known

    def explore(self) -> Findings[Summaries]:
        """The findings once every target is reliable, or no further run may be made."""
        findings = self.assess()
        while self._can_refit and len(self._left(findings)):
            # The new runs help the other targets too, so all are weighed again.
            findings = self.assess(self._serve(findings))
        # A run cannot join the pool if its latent sites differ from the pool's. So targets with other latent
        # sites get fresh draws by transport, as in a sweep.
        has_other_sites = any(Fault.OTHER_SITES in faults for faults in findings.faults.values())
        if has_other_sites and self.question.request.options.transport:
            return self.question.findings(self.base)
        return findings

    def remarks(self, findings: Findings[Summaries]) -> list[str]:
        """Why the exploration left anything undone."""
        remarks = [
            f"the refit at {self.question.grid.where(np.array([target]))} was left out, as it {why}"
            for target, why in self.failures.items()
        ]
        if self._is_spent and (len(placement.mendable(findings.faults)) or findings.imprecise.any()):
            remarks.append(f"the budget of max_runs={self.max_runs} is spent")
        elif len(self.failures) >= MOST_FAILURES:
            remarks.append(f"after {MOST_FAILURES} such refits no more were tried: pass a better one as fit=")
        return remarks
