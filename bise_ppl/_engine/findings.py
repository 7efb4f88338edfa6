"""All that is known so far about some targets, before it has labels."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from bise_ppl._faults import Fault
from bise_ppl._routes.route import Prospects
from bise_ppl._sample import Failed, Note, WeightedSample
from bise_ppl._verdict import wording


@dataclass(frozen=True)
class Diagnostics:
    """One entry for each target. `route` is empty, and the numbers are NaN, where there is no sample."""

    route: np.ndarray
    probed: np.ndarray
    served_by: np.ndarray
    ess: np.ndarray
    pareto_k: np.ndarray
    log_evidence_ratio: np.ndarray
    mcse_log_evidence_ratio: np.ndarray
    log_bayes_factor: np.ndarray
    mcse_log_bayes_factor: np.ndarray

    @classmethod
    def blank(cls, count: int) -> "Diagnostics":
        """Those of targets that no route has served."""
        numbers = np.full((6, count), np.nan)
        return cls(np.full(count, "", object), np.zeros(count, bool), np.zeros(count, int), *numbers)


class Arrays(dict[str, np.ndarray]):
    """Arrays by name, with `count` rows. What was never filled, or pads a short row, is NaN."""

    def __init__(self, count: int) -> None:
        self.count = count

    def clear_rows(self, rows: np.ndarray) -> None:
        """Forget some rows, which another route's may not cover: its sites and runs can be others."""
        if self.count == 1:
            self.clear()
        for values in self.values():
            values[rows] = np.nan

    def put(self, rows: np.ndarray, arrays: Mapping[str, np.ndarray]) -> None:
        """Store some rows. Where there is only one row in all, nothing is padded and its type is kept."""
        for name, values in arrays.items():
            if self.count == 1:
                self[name] = np.array(values)
                continue
            old = self.get(name)
            shape = values.shape[1:] if old is None else tuple(map(max, old.shape[1:], values.shape[1:]))
            if old is None or shape != old.shape[1:]:
                self[name] = np.full((self.count, *shape), np.nan, np.result_type(values.dtype, np.float32))
                if old is not None:
                    self[name][tuple(map(slice, old.shape))] = old
            if values.shape[1:] != shape:
                self[name][rows] = np.nan
            corner: Any = (rows, *map(slice, values.shape[1:]))
            self[name][corner] = values


class Findings:
    """The sorted targets `index`, with their verdicts and their numbers."""

    def __init__(self, index: np.ndarray) -> None:
        self.index, self.diagnostics = index, Diagnostics.blank(len(index))
        # `share` and `log_kappa`, `(target, run)`.
        self.by_run = Arrays(len(index))
        # The result's groups, such as "summary", with their arrays by site, and the sites' plates.
        self.groups: dict[str, Arrays] = {}
        self.plates: dict[str, Sequence[str | None]] = {}
        # By target. One that is missing has none.
        self.faults: dict[int, dict[Fault, str]] = {}
        self.notes: dict[int, list[str]] = {}
        self.sketches: dict[int, np.ndarray] = {}
        # The targets that each route has been tried on, by its name.
        self.tried: defaultdict[str, set[int]] = defaultdict(set)
        self.interrupted = False
        # The sample itself, kept only where a request has one target and runs in this process.
        self.sample: WeightedSample | None = None

    def rows(self, targets: np.ndarray) -> np.ndarray:
        """Where some targets are in the arrays."""
        return np.searchsorted(self.index, targets)

    @property
    def reliable(self) -> np.ndarray:
        """Which targets have a sample and no fault."""
        return (self.diagnostics.route != "") & ~np.isin(self.index, list(self.faults))

    def prospects(self, targets: np.ndarray) -> Prospects:
        """What a route needs to know of some targets."""
        rows, numbers = self.rows(targets), targets.tolist()
        faults, sketches = [self.faults.get(t, {}) for t in numbers], [self.sketches.get(t) for t in numbers]
        return Prospects(
            targets, faults, self.diagnostics.ess[rows], self.diagnostics.served_by[rows], sketches
        )

    def remedy(self, target: int) -> str:
        """What to do about a target's faults. Empty if it has none."""
        tried = [route for route, targets in self.tried.items() if target in targets]
        return wording.remedy(self.faults[target], tried) if target in self.faults else ""

    def put(self, targets: np.ndarray, group: str, arrays: Mapping[str, np.ndarray]) -> None:
        """Store some targets' rows in a group."""
        self.groups.setdefault(group, Arrays(len(self.index))).put(self.rows(targets), arrays)

    def remark(self, remarks: Iterable[Failed | Note]) -> None:
        """Record faults and notes."""
        for remark in remarks:
            for target in remark.targets.tolist():
                if isinstance(remark, Failed):
                    self.faults.setdefault(target, {})[remark.fault] = remark.detail
                else:
                    self.notes.setdefault(target, []).append(remark.text)

    def take_over(self, other: "Findings", targets: np.ndarray) -> None:
        """Replace what is known of some targets by what `other` has found."""
        if not len(targets):
            return
        ours, theirs = self.rows(targets), other.rows(targets)
        for arrays in (self.by_run, *self.groups.values()):
            arrays.clear_rows(ours)
        for field in fields(Diagnostics):
            getattr(self.diagnostics, field.name)[ours] = getattr(other.diagnostics, field.name)[theirs]
        self.by_run.put(ours, {name: values[theirs] for name, values in other.by_run.items()})
        for group, arrays in other.groups.items():
            self.put(targets, group, {name: values[theirs] for name, values in arrays.items()})
        self.plates |= other.plates
        self.sample = other.sample
        for target in targets.tolist():
            _copy(other.faults, self.faults, target)
            _copy(other.notes, self.notes, target)
            if target in other.sketches:
                self.sketches.setdefault(target, other.sketches[target])


def _copy(source: dict[int, Any], destination: dict[int, Any], target: int) -> None:
    if target in source:
        destination[target] = source[target].copy()
    else:
        destination.pop(target, None)
