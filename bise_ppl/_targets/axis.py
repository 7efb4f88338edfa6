"""One dim of a grid."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from bise_ppl._model import elements, written
from bise_ppl._model.program import Program
from bise_ppl._model.settings import show
from bise_ppl._targets.change import Change, as_python, is_number
from bise_ppl.core.curves import stretches

Kind = Literal["setting", "power", "prior", "replicate", "dataset", "alternative", "fold"]


def _labels(values: list[object]) -> Sequence[object]:
    """The labels of an axis's values. Numbers, strings or bools are their own labels.

    Other values are described in words, and numbered if two descriptions are the same.
    """
    if all(map(is_number, values)) or any(all(isinstance(v, kind) for v in values) for kind in (str, bool)):
        return values
    labels = [value if isinstance(value, str) else show(value) for value in values]
    if len(set(labels)) == len(labels):
        return labels
    return [f"{at}: {label}" for at, label in enumerate(labels)]


@dataclass(frozen=True)
class Axis:
    """One dim of a grid.

    By its `kind`, `values` holds the values of the setting, power or prior named `key`, or sets of row
    weights, or whole changes. On an axis of data sets it holds only their positions.
    """

    kind: Kind
    key: str
    values: Sequence[Any]
    labels: np.ndarray
    # If the user named an element by its label, `alias` is the name as they wrote it, and `key` is the same
    # name with the element's position in place of the label.
    alias: str = ""

    @classmethod
    def of(cls, kind: Kind, key: str, given: Any) -> "Axis":
        """An axis from a sequence of values, or from a dict that labels them."""
        if kind == "dataset":
            return cls(kind, key, list(range(len(given))), given)
        values = [as_python(value) for value in (given.values() if isinstance(given, Mapping) else given)]
        if kind == "replicate":
            return cls(kind, key, values, np.arange(len(values)))
        shown = ["as written" if value is None and kind == "prior" else value for value in values]
        labels = [str(label) for label in given] if isinstance(given, Mapping) else _labels(shown)
        return cls(kind, key, values, np.array(labels))

    @property
    def dim(self) -> str:
        """The axis's name in a result."""
        name = self.alias or self.key
        return f"{name}_{self.kind}" if self.kind in ("power", "prior") else name

    @property
    def numeric(self) -> bool:
        """Whether the values are plain numbers, which label themselves."""
        return self.kind in ("setting", "power") and self.labels.dtype.kind in "fi"

    @property
    def exchangeable(self) -> bool:
        """Whether its targets come in no order, as resamples and simulated data sets do."""
        return self.kind in ("replicate", "dataset")

    @property
    def scales_terms(self) -> bool:
        """Whether it is a power of whole sites, whose values can all share one trace of the model."""
        return self.kind == "power" and elements.whole(self.key) == self.key

    def place_of(self, run: Program) -> float:
        """A run's own value on a numeric axis. NaN unless that is a number, or an array of equal numbers."""
        own = run.spec.powers.get(self.key, 1.0) if self.kind == "power" else written.look_up(run, self.key)
        values = np.ravel(np.asarray(own))
        return float(values[0]) if values.dtype.kind in "fiub" and len(np.unique(values)) == 1 else np.nan

    def where(self, positions: np.ndarray) -> str:
        """Describe some positions in a few words, or return "" if they are spread over the whole axis."""
        labels = np.unique(self.labels) if self.numeric else np.array(list(dict.fromkeys(self.labels)))
        chosen = np.isin(labels, self.labels[positions])
        if chosen.all() and len(labels) > 1:
            return ""
        if not self.numeric:
            return f"{self.dim} = {', '.join(map(show, labels[chosen]))}" if chosen.sum() <= 3 else ""
        parts = []
        for span in stretches(chosen):
            low, high = show(labels[span][0]), show(labels[span][-1])
            if low == high:
                parts.append(f"{self.dim} = {low}")
            elif span.start == 0 or span.stop == len(labels):
                parts.append(f"{self.dim} <= {high}" if span.start == 0 else f"{self.dim} >= {low}")
            else:
                parts.append(f"{self.dim} between {low} and {high}")
        return " or ".join(parts) if len(parts) <= 3 else f"{len(parts)} stretches of {self.dim}"

    def change(self, position: int) -> Change:
        """What one position on the axis changes."""
        value = self.values[position]
        if self.kind == "alternative":
            return value
        if self.kind == "replicate":
            return Change(row_weights=value)
        if self.kind == "power":
            return Change.of(powers={self.key: value})
        if self.kind == "prior":
            return Change(priors={self.key: value})
        return Change() if self.kind == "dataset" else Change({self.key: value})


def positions_of(axes: Sequence[Axis], index: np.ndarray) -> np.ndarray:
    """Where some targets of a grid lie along each of its axes, `(target, axis)`."""
    if not axes:
        return np.zeros((len(index), 0), int)
    return np.stack(np.unravel_index(index, [len(axis.values) for axis in axes]), axis=1)
