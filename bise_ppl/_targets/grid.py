"""What the user asked for: changes to the runs' model, laid out on a grid."""

import math
from collections.abc import Mapping, Sequence, Sized
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np

from bise_ppl._errors import BiseError
from bise_ppl._model.settings import Model, Settings, look_up, show
from bise_ppl.core.curves import stretches

# No budget holds a result for more targets than this, so a longer grid is refused before it is listed.
MOST_TARGETS = 10**8
_PARTS = ("settings", "priors", "model", "powers")


def _mapping(value: Any, name: str, example: str) -> dict[str, Any]:
    if value is None:
        return {}
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise BiseError(f"{name} must be a dict with names for keys, such as {example}, not {show(value)}.")
    return dict(value)


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def _plain(value: Any) -> Any:
    """A NumPy or JAX scalar as Python's own, which is what a model that branches on a setting expects."""
    return value.item() if getattr(value, "shape", None) == () and hasattr(value, "item") else value


@dataclass(frozen=True)
class Change:
    """One target, as it differs from the runs."""

    settings: Mapping[str, Any] = field(default_factory=dict)
    priors: Mapping[str, Any] = field(default_factory=dict)
    model: Model | None = None
    powers: Mapping[str, float] = field(default_factory=dict)

    @classmethod
    def of(
        cls, settings: Any = None, priors: Any = None, model: Model | None = None, powers: Any = None
    ) -> "Change":
        """A change from the user's arguments."""
        powers = {name: _plain(power) for name, power in _mapping(powers, "powers", '{"prior": 0.5}').items()}
        for name, power in powers.items():
            if not _is_number(power) or not 0 <= power < np.inf:
                raise BiseError(f"The power of {name!r} must be a number, 0 or more, not {show(power)}.")
        if model is not None and not callable(model):
            raise BiseError(f"model must be a NumPyro model function, not {show(model)}.")
        settings = _mapping(settings, "settings", '{"scale": 2.0}')
        return cls(settings, _mapping(priors, "priors", '{"tau": dist.HalfNormal(3)}'), model, powers)

    @classmethod
    def read(cls, change: Any, own_names: Sequence[str]) -> "Change":
        """A dict of settings, or `reweight`'s arguments, or both. The model's `own_names` are settings."""
        change = _mapping(change, "A change", '{"scale": 2.0} or {"priors": {"tau": dist.HalfNormal(3)}}')
        explicit = "settings" in change and "settings" not in own_names
        parts = {
            name: change.pop(name)
            for name in _PARTS
            if name in change and (explicit or name not in own_names)
        }
        return cls.of(**parts).then(cls(change))

    def then(self, other: "Change") -> "Change":
        """Both changes, with `other` winning where they meet."""
        return Change(
            {**self.settings, **other.settings},
            {**self.priors, **other.priors},
            other.model or self.model,
            {**self.powers, **other.powers},
        )


@dataclass(frozen=True)
class Axis:
    """One dim of a grid. Its `values` are those of a setting or of a power called `key`, or whole changes."""

    kind: str
    key: str
    values: list[Any]
    labels: np.ndarray

    @classmethod
    def of(cls, kind: str, key: str, given: Any) -> "Axis":
        """An axis from a sequence of values, or from a dict that labels them."""
        values = [_plain(value) for value in (given.values() if isinstance(given, Mapping) else given)]
        labels: list[Any] = values
        if isinstance(given, Mapping):
            labels = [str(label) for label in given]
        elif not any(
            all(map(test, values))
            for test in (_is_number, lambda v: isinstance(v, str), lambda v: isinstance(v, bool))
        ):
            labels = [value if isinstance(value, str) else show(value) for value in values]
            labels = (
                labels
                if len(set(labels)) == len(labels)
                else [f"{at}: {label}" for at, label in enumerate(labels)]
            )
        return cls(kind, key, values, np.array(labels))

    @property
    def dim(self) -> str:
        """The axis's name in a result."""
        return f"{self.key}_power" if self.kind == "power" else self.key

    @property
    def numeric(self) -> bool:
        """Whether the values are plain numbers, which label themselves."""
        return self.labels.dtype.kind in "fi"

    def place_of(self, settings: Settings) -> float:
        """Where a run lies on a numeric axis. NaN unless its setting is one number, or repeats one."""
        values = np.ravel(1.0 if self.kind == "power" else look_up(settings, self.key))
        return float(values[0]) if values.dtype.kind in "fiub" and len(np.unique(values)) == 1 else np.nan

    def where(self, positions: np.ndarray) -> str:
        """Some positions in a few words, or none if they are all over the axis."""
        labels = np.unique(self.labels)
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
        return Change.of(powers={self.key: value}) if self.kind == "power" else Change({self.key: value})


def _length(name: str, values: Any) -> int:
    if isinstance(values, str | set) or not isinstance(values, Sized) or getattr(values, "ndim", 1) == 0:
        raise BiseError(
            f"The grid must give {name!r} a list of values, not {show(values)}. One value goes in settings=."
        )
    if not len(values):
        raise BiseError(f"The grid gives {name!r} no values.")
    return len(values)


@dataclass(frozen=True)
class Design:
    """`fixed`, with every combination of `axes` applied to it. Targets are numbered in C order."""

    fixed: Change
    axes: tuple[Axis, ...] = ()

    @classmethod
    def of(
        cls,
        own_names: Sequence[str],
        grid: Any = None,
        alternatives: Any = None,
        *,
        powers: Any = None,
        **fixed: Any,
    ) -> "Design":
        """A design from the user's arguments. A power with several values is an axis."""
        grid, powers = (
            _mapping(grid, "grid", '{"scale": [1, 2, 5]}'),
            _mapping(powers, "powers", '{"prior": [0.5, 2]}'),
        )
        given = [("setting", name, values) for name, values in grid.items()]
        given += [("power", name, powers.pop(name)) for name in list(powers) if np.ndim(powers[name])]
        if alternatives is not None:
            changes = _mapping(alternatives, "alternatives", '{"weak": {"scale": 10}}')
            given.append(
                (
                    "alternative",
                    "alternative",
                    {name: Change.read(each, own_names) for name, each in changes.items()},
                )
            )
        size = math.prod(_length(name, values) for _, name, values in given)
        if size > MOST_TARGETS:
            raise BiseError(
                f"The grid has {size:,} targets, and no result that large can fit. Use a coarser grid."
            )
        design = cls(Change.of(powers=powers, **fixed), tuple(Axis.of(*axis) for axis in given))
        others = [
            design.fixed,
            *(change for axis in design.axes if axis.kind == "alternative" for change in axis.values),
        ]
        for name in grid.keys() & {name for change in others for name in change.settings}:
            raise BiseError(
                f"The setting {name!r} is in the grid, and is also given a fixed value. Give it once."
            )
        for axis in (axis for axis in design.axes if axis.kind == "power"):
            for position in range(len(axis.values)):
                axis.change(position)
        return design

    @cached_property
    def shape(self) -> tuple[int, ...]:
        """The grid's shape, which is `()` for one target."""
        return tuple(len(axis.values) for axis in self.axes)

    @property
    def size(self) -> int:
        """The number of targets."""
        return math.prod(self.shape)

    def positions(self, index: np.ndarray) -> np.ndarray:
        """Where some targets lie along each axis, `(target, axis)`."""
        return (
            np.stack(np.unravel_index(index, self.shape), axis=1)
            if self.axes
            else np.zeros((len(index), 0), int)
        )

    def change(self, target: int) -> Change:
        """One target's change."""
        change = self.fixed
        for axis, position in zip(self.axes, self.positions(np.array([target]))[0], strict=True):
            change = change.then(axis.change(position))
        return change

    def where(self, index: np.ndarray) -> str:
        """Where some targets are, in a few words, such as "scale >= 41.2"."""
        axes = zip(self.axes, self.positions(index).T, strict=True)
        return ", ".join(filter(None, (axis.where(positions) for axis, positions in axes)))
