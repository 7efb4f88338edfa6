"""All that is known so far about some targets, before it has labels."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, fields
from typing import Generic

import numpy as np

from bise_ppl._engine.reader import R, Reader
from bise_ppl._faults import Fault
from bise_ppl._routes.route import Prospects
from bise_ppl._runs.pooled import SAMPLED
from bise_ppl._sample import Failed, Note, Outcome, WeightedSample
from bise_ppl._verdict import wording

# When more draws are needed, we aim this factor above the effective size that seems necessary. A squared
# error that is estimated from 128 batches is itself off by about 13%, and both the old and the new squared
# errors are such estimates.
_MARGIN = 1.4


@dataclass(frozen=True)
class Diagnostics:
    """The diagnostics, with a row for each target. With no sample, `route` is empty and numbers are NaN.

    `served_by` is the run that carries most of a target's weight. `share` and `log_kappa` are `(target,
    run)`, as in `WeightedSample`, and `shortfall` is as in `Reading`.
    """

    route: np.ndarray
    probed: np.ndarray
    served_by: np.ndarray
    ess: np.ndarray
    pareto_k: np.ndarray
    log_evidence_ratio: np.ndarray
    mcse_log_evidence_ratio: np.ndarray
    shortfall: np.ndarray
    share: np.ndarray
    log_kappa: np.ndarray

    @classmethod
    def blank(cls, count: int, runs: int) -> "Diagnostics":
        """The diagnostics of `count` targets that no route has served."""
        return cls(
            route=np.full(count, "", object),
            probed=np.zeros(count, bool),
            served_by=np.zeros(count, int),
            ess=np.full(count, np.nan),
            pareto_k=np.full(count, np.nan),
            log_evidence_ratio=np.full(count, np.nan),
            mcse_log_evidence_ratio=np.full(count, np.nan),
            shortfall=np.zeros(count),
            share=np.zeros((count, runs)),
            log_kappa=np.full((count, runs), np.inf),
        )

    @classmethod
    def of(cls, sample: WeightedSample) -> "Diagnostics":
        """The diagnostics of a sample's targets.

        `share` and `log_kappa` have no columns if the sample's pool does not hold the user's runs.
        """
        count = len(sample.index)
        ratio, ratio_error = sample.log_evidence_ratio()
        runs = slice(None if sample.problem.holds_origin else 0)
        return cls(
            route=np.full(count, sample.route, object),
            probed=np.full(count, sample.probed),
            served_by=sample.share.argmax(axis=1),
            ess=np.array(sample.weights.ess, float),
            pareto_k=np.array(sample.weights.pareto_k, float),
            log_evidence_ratio=ratio,
            mcse_log_evidence_ratio=ratio_error,
            shortfall=np.zeros(count),
            share=sample.share[:, runs],
            log_kappa=sample.log_kappa[:, runs],
        )

    def put(self, rows: np.ndarray, other: "Diagnostics", other_rows: np.ndarray) -> None:
        """Replace some rows by those of `other`, whose pool may have gained runs or lack some."""
        for each in fields(self):
            if each.name not in ("share", "log_kappa"):
                getattr(self, each.name)[rows] = getattr(other, each.name)[other_rows]
        runs = min(self.share.shape[1], other.share.shape[1])
        self.share[rows] = 0.0
        self.share[rows, :runs] = other.share[other_rows, :runs]
        self.log_kappa[rows] = np.inf
        self.log_kappa[rows, :runs] = other.log_kappa[other_rows, :runs]


@dataclass
class Findings(Generic[R]):
    """The sorted targets `index`, with their verdicts and their reader's `results`.

    Attributes
    ----------
    faults, notes
        By target. A target that is missing has none.
    note_codes
        The code of each note, by its text.
    sketches
        Each target's log ratios to each run at a few draws, as in `NoSample`. None until a route gives some.
    tried
        The targets that each route has been tried on, by its name.
    sample
        The sample itself. It is kept only if the request has one target, and no worker made it.
    """

    index: np.ndarray
    diagnostics: Diagnostics
    results: R
    faults: dict[int, dict[Fault, str]] = field(default_factory=dict)
    notes: dict[int, list[str]] = field(default_factory=dict)
    note_codes: dict[str, str] = field(default_factory=dict)
    sketches: np.ndarray | None = None
    tried: defaultdict[str, set[int]] = field(default_factory=lambda: defaultdict(set))
    interrupted: bool = False
    sample: WeightedSample | None = None

    @classmethod
    def blank(cls, index: np.ndarray, runs: int, reader: Reader[R]) -> "Findings[R]":
        """Empty findings for targets that no route has tried, in a pool of so many `runs`."""
        return cls(index, Diagnostics.blank(len(index), runs), reader.blank(len(index)))

    @classmethod
    def of(cls, outcome: Outcome, reader: Reader[R], *, read: bool = True) -> "Findings[R]":
        """The findings from one outcome of a route. With `read=False`, the results are left blank."""
        order = np.argsort(outcome.index)
        runs = outcome.share.shape[1] if isinstance(outcome, WeightedSample) else 0
        findings = cls.blank(outcome.index[order], runs, reader)
        findings.remark(outcome.faults)
        if outcome.sketch is not None:
            findings.sketches = outcome.sketch[order]
        if isinstance(outcome, WeightedSample):
            findings.diagnostics.put(np.arange(len(order)), Diagnostics.of(outcome), order)
            findings.remark(outcome.notes)
            if read:
                findings.read(outcome, reader)
        return findings

    def rows(self, targets: np.ndarray) -> np.ndarray:
        """Where some targets are in the arrays."""
        return np.searchsorted(self.index, targets)

    @property
    def served(self) -> np.ndarray:
        """Which targets have a sample."""
        return self.diagnostics.route != ""

    @property
    def reliable(self) -> np.ndarray:
        """Which targets have a sample and no fault."""
        reliable = self.served
        reliable[self.rows(np.fromiter(self.faults, int))] = False
        return reliable

    @property
    def imprecise(self) -> np.ndarray:
        """Which targets are reliable, but have larger standard errors than were asked for."""
        return self.reliable & (self.diagnostics.shortfall > 1)

    def prospects(self, targets: np.ndarray, *, with_goals: bool = False) -> Prospects:
        """What a route needs to know of some targets. `with_goals` adds the effective sizes to reach."""
        rows = self.rows(targets)
        if self.sketches is None:
            sketches = np.broadcast_to(np.nan, (len(rows), self.diagnostics.share.shape[1], SAMPLED))
        else:
            sketches = self.sketches[rows]
        needed = _MARGIN * self.diagnostics.shortfall[rows] * self.diagnostics.ess[rows]
        return Prospects(
            targets,
            faults=[self.faults.get(target, {}) for target in targets.tolist()],
            ess=self.diagnostics.ess[rows],
            served_by=self.diagnostics.served_by[rows],
            sketches=sketches,
            goal=np.where(self.imprecise[rows], needed, 0.0) if with_goals else np.zeros(len(rows)),
        )

    def remedy(self, target: int) -> str:
        """What to do about a target's faults. Empty if it has none."""
        tried = [route for route, targets in self.tried.items() if target in targets]
        return wording.remedy(self.faults[target], tried) if target in self.faults else ""

    def remark(self, remarks: Iterable[Failed | Note]) -> None:
        """Record faults and notes."""
        for remark in remarks:
            for target in remark.targets.tolist():
                if isinstance(remark, Failed):
                    self.faults.setdefault(target, {})[remark.fault] = remark.detail
                else:
                    self.notes.setdefault(target, []).append(remark.text)
                    self.note_codes[remark.text] = remark.code

    def read(self, sample: WeightedSample, reader: Reader[R]) -> None:
        """Record what `reader` reads from a sample."""
        count = len(sample.index)
        if sample.own_draws and count > 1 and not reader.reads_own_draws:
            for row in range(count):
                self.read(sample.one(row), reader)
            return
        rows, reading, diagnostics = self.rows(sample.index), reader.read(sample), self.diagnostics
        self.results.put(rows, reading.results, np.arange(len(rows)))
        self.remark(reading.remarks)
        if reading.pareto_k is not None:
            diagnostics.pareto_k[rows] = np.fmax(diagnostics.pareto_k[rows], reading.pareto_k)
        if reading.shortfall is not None:
            diagnostics.shortfall[rows] = reading.shortfall

    def signs_of_more_mass(self) -> Iterator[Failed]:
        """The faults that show mass beyond the draws, and so hold against any other sample of the target."""
        kinds = {Fault.UNSEEN_MASS, Fault.UNKNOWN_SHARES, Fault.SPIKE, Fault.FUNNEL}
        for target, faults in self.faults.items():
            yield from (Failed(np.array([target]), each, faults[each]) for each in faults.keys() & kinds)

    def take_over(self, other: "Findings[R]", targets: np.ndarray, sources: np.ndarray | None = None) -> None:
        """Replace the findings of `targets` by those in `other`.

        If `sources` is given, each target copies the findings of the corresponding target in `sources`.
        """
        if not len(targets):
            return
        sources = targets if sources is None else sources
        ours, theirs = self.rows(targets), other.rows(sources)
        self.diagnostics.put(ours, other.diagnostics, theirs)
        self.results.put(ours, other.results, theirs)
        self.sample = other.sample
        self.note_codes.update(other.note_codes)
        for target, source in zip(targets.tolist(), sources.tolist(), strict=True):
            self.faults.pop(target, None)
            self.notes.pop(target, None)
            if source in other.faults:
                self.faults[target] = dict(other.faults[source])
            if source in other.notes:
                self.notes[target] = list(other.notes[source])
        # A sketch holds log ratios to each run of one pool, so sketches from a pool with a different number
        # of runs cannot be used here.
        runs = self.diagnostics.share.shape[1]
        if other.sketches is not None and other.sketches.shape[1] == runs:
            if self.sketches is None:
                self.sketches = np.full((len(self.index), runs, SAMPLED), np.nan)
            self.sketches[ours] = other.sketches[theirs]
