"""All that is known so far of the folds, before it has labels."""

from dataclasses import dataclass, field

import numpy as np

from bise_ppl._engine.findings import Findings
from bise_ppl._engine.validation.scores import Ratios, Scores
from bise_ppl._faults import Fault
from bise_ppl._verdict import rules
from bise_ppl.core.batches import Batches


@dataclass
class Table:
    """Each fold's `joint` score and verdict, and the `pointwise` scores, which may be the same ones.

    `faults` are those of a fold's own posterior, by fold, and `unseen` is about how much of it lies beyond
    draws that were only weighed. `in_sample` is the pointwise scores' sum under the whole, with no row left
    out, and `bias` is about how much too high their own sum may be.
    """

    joint: Scores
    pointwise: Scores
    route: np.ndarray
    ess: np.ndarray
    pareto_k: np.ndarray
    unseen: np.ndarray
    faults: dict[int, dict[Fault, str]] = field(default_factory=dict)
    in_sample: float = 0.0
    bias: float = 0.0

    @classmethod
    def blank(cls, folds: int, rows: int, batches: Batches) -> "Table":
        """The table before any route."""
        joint = Scores.blank(folds, batches)
        pointwise = joint if rows == folds else Scores.blank(rows, batches)
        ess, unseen = np.zeros((2, folds))
        return cls(joint, pointwise, np.full(folds, "", object), ess, np.full(folds, np.nan), unseen)

    @property
    def passes(self) -> np.ndarray:
        """Which folds have a posterior with no fault."""
        return (self.route != "") & ~np.isin(np.arange(len(self.route)), list(self.faults))

    def by_row(self, fold_of: np.ndarray) -> Scores:
        """The pointwise scores, in the order of the rows."""
        return self.joint[fold_of] if self.pointwise is self.joint else self.pointwise

    def judge(self, folds: np.ndarray, route: str, ratios: Ratios) -> None:
        """Record that a route has served some folds, with the `ratios` of their posteriors."""
        self.route[folds], self.ess[folds], self.pareto_k[folds] = route, ratios.ess, ratios.pareto_k
        self.unseen[folds] = ratios.unseen
        for fold in self.faults.keys() & folds.tolist():
            del self.faults[fold]
        for failed in rules.judge_tail_and_size(folds, ratios.pareto_k, ratios.ess):
            for fold in failed.targets.tolist():
                self.faults.setdefault(fold, {})[failed.fault] = failed.detail

    def take_over(self, fold: int, findings: Findings, target: int) -> bool:
        """Record the verdict on a `target` of the ladder as that of `fold`, if it is the better one."""
        diagnostics = findings.diagnostics
        if diagnostics.route[target] == "" or not (
            findings.reliable[target] or diagnostics.ess[target] > self.ess[fold]
        ):
            self.faults[fold] = self.faults[fold] | findings.faults.get(target, {})
            return False
        self.route[fold], self.ess[fold] = diagnostics.route[target], diagnostics.ess[target]
        self.pareto_k[fold], self.unseen[fold] = diagnostics.pareto_k[target], 0.0
        del self.faults[fold]
        self.faults |= {fold: findings.faults[target]} if target in findings.faults else {}
        return True
