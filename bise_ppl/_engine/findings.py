"""All that is known so far about some targets, before it has labels."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np


class Findings:
    """Arrays by group and name, with a row for each target in the sorted `index`, and each target's faults.

    A row that was never filled is NaN. So is the padding of a site that is shorter in some targets.
    """

    def __init__(self, index: np.ndarray) -> None:
        self.index = index
        self.groups: dict[str, dict[str, np.ndarray]] = {}
        self.plates: dict[str, Sequence[str | None]] = {}
        # For each target, the rules that it fails, with the particulars, and any remarks.
        self.faults: dict[int, dict[str, str]] = {}
        self.notes: dict[int, list[str]] = {}

    def put(self, targets: np.ndarray, group: str, arrays: Mapping[str, Any]) -> None:
        """Store the rows of some targets."""
        if not len(targets):
            return
        stored, rows = self.groups.setdefault(group, {}), np.searchsorted(self.index, targets)
        for name, values in arrays.items():
            values = np.asarray(values)
            values = np.broadcast_to(values, len(targets)) if values.ndim == 0 else values
            if len(self.index) == 1 and name not in stored:
                stored[name] = np.array(values)
                continue
            dtype = np.result_type(values.dtype, np.float32)
            old = stored.get(name, np.empty((len(self.index),) + (0,) * (values.ndim - 1), dtype))
            shape = np.maximum(old.shape[1:], values.shape[1:]).astype(int)
            if name not in stored or tuple(shape) != old.shape[1:]:
                grown = np.full((len(self.index), *shape), np.nan, dtype)
                if name in stored:
                    grown[tuple(map(slice, old.shape))] = old
                stored[name] = grown
            if values.shape[1:] != stored[name].shape[1:]:
                stored[name][rows] = np.nan
            corner: Any = (rows, *map(slice, values.shape[1:]))
            stored[name][corner] = values

    def get(self, name: str, group: str = "diagnostics") -> np.ndarray:
        """One array, with a row for every target."""
        return self.groups.get(group, {}).get(name, np.full(len(self.index), np.nan))

    def fail(self, targets: Sequence[int] | np.ndarray, rule: str, detail: str = "") -> None:
        """Record that some targets fail a rule of the verdict."""
        for target in targets:
            self.faults.setdefault(int(target), {})[rule] = detail

    def note(self, targets: Sequence[int] | np.ndarray, text: str) -> None:
        """Record something that is worth knowing and does not make the targets unreliable."""
        for target in targets:
            self.notes.setdefault(int(target), []).append(text)

    def update(self, other: "Findings", targets: np.ndarray | None = None) -> None:
        """Take over what `other` has found for `targets`, by default all of its own."""
        targets = other.index if targets is None else targets
        rows = np.searchsorted(other.index, targets)
        for group, arrays in other.groups.items():
            self.put(targets, group, {name: values[rows] for name, values in arrays.items()})
        self.plates |= other.plates
        for target in targets.tolist():
            self.faults.pop(target, None)
            self.notes.pop(target, None)
            self.faults |= {target: other.faults[target]} if target in other.faults else {}
            self.notes |= {target: other.notes[target]} if target in other.notes else {}

    @property
    def reliable(self) -> np.ndarray:
        """Which targets fail no rule."""
        return ~np.isin(self.index, list(self.faults))
