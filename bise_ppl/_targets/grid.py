"""Targets on a grid: every combination of some settings, powers and named alternatives."""

import math
from collections.abc import Hashable, Iterator, Sequence, Sized
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from bise_ppl._errors import BiseError, unknown_name
from bise_ppl._model.settings import names_of, show
from bise_ppl._runs.pooled import PooledDraws
from bise_ppl._runs.run import Run
from bise_ppl._targets import rows, tracing
from bise_ppl._targets.axis import Axis, Kind, positions_of
from bise_ppl._targets.block import Block, Invalid
from bise_ppl._targets.change import Change, as_dict
from bise_ppl._targets.problem import Problem, Ray, Targets

# No budget holds a result for more targets than this, so a longer grid is refused before it is listed.
MOST_TARGETS = 10**8


def _is_list(value: Any) -> bool:
    return isinstance(value, Sized) and not isinstance(value, str) and getattr(value, "ndim", 1) > 0


def _length(name: str, values: Any) -> int:
    if isinstance(values, set) or not _is_list(values):
        raise BiseError(
            f"The grid must give {name!r} a list of values, not {show(values)}. One value goes in settings=."
        )
    if not len(values):
        raise BiseError(f"The grid gives {name!r} no values.")
    return len(values)


@dataclass(frozen=True)
class Grid(Targets):
    """`fixed`, with every combination of `axes` applied to it. Targets are numbered in C order."""

    fixed: Change
    axes: tuple[Axis, ...] = ()

    @classmethod
    def of(
        cls,
        pooled: PooledDraws,
        grid: Any = None,
        alternatives: Any = None,
        *,
        powers: Any = None,
        **fixed: Any,
    ) -> "Grid":
        """A grid from the user's arguments. A power with several values is an axis, and so are replicates."""
        grid = as_dict(grid, "grid", '{"scale": [1, 2, 5]}')
        powers = as_dict(powers, "powers", '{"prior": [0.5, 2]}')
        given: list[tuple[Kind, str, Any]] = [("setting", name, values) for name, values in grid.items()]
        given += [("power", name, powers.pop(name)) for name in list(powers) if _is_list(powers[name])]
        change = Change.of(powers=powers, **fixed)
        shared, replicates = rows.split_replicates(pooled.program, change.row_weights)
        if replicates is not None:
            given.append(("replicate", "replicate", replicates))
        if alternatives is not None:
            named = as_dict(alternatives, "alternatives", '{"weak": {"scale": 10}}')
            changes = {
                name: Change.read(each, names_of(pooled.runs[0].model)) for name, each in named.items()
            }
            given.append(("alternative", "alternative", changes))
        size = math.prod(_length(name, values) for _, name, values in given)
        if size > MOST_TARGETS:
            raise BiseError(
                f"The grid has {size:,} targets, and no result that large can fit. Use a coarser grid."
            )
        made = cls(replace(change, row_weights=shared), tuple(Axis.of(*axis) for axis in given))
        made._check()
        return made

    def _check(self) -> None:
        fixed = {name for change in (self.fixed, *self.alternatives.values()) for name in change.settings}
        for axis in self.axes:
            if axis.kind == "setting" and axis.key in fixed:
                raise BiseError(
                    f"The setting {axis.key!r} is in the grid, and is also given a fixed value. Give it once."
                )
            if axis.kind == "power":
                for power in axis.values:
                    Change.of(powers={axis.key: power})

    @property
    def alternatives(self) -> dict[str, Change]:
        """The named changes, which are the last axis if there are any."""
        if not self.axes or self.axes[-1].kind != "alternative":
            return {}
        return dict(zip(map(str, self.axes[-1].labels), self.axes[-1].values, strict=True))

    def base(self, base: Any, own_names: Sequence[str]) -> "Grid":
        """The one target that the user's `base` names, from which shifts are taken."""
        if isinstance(base, str) and base not in self.alternatives:
            raise unknown_name("alternative", base, self.alternatives)
        change = self.alternatives[base] if isinstance(base, str) else Change.read(base, own_names)
        # In a grid, the base shares what is fixed. For one target, what is fixed is the change itself.
        return replace(self, fixed=self.fixed.then(change) if self.axes else change, axes=())

    @cached_property
    def size(self) -> int:
        """The number of targets."""
        return math.prod(len(axis.values) for axis in self.axes)

    def places(self, target: int) -> Iterator[tuple[Axis, int]]:
        """Each axis, with a target's position along it."""
        return zip(self.axes, positions_of(self.axes, np.array([target]))[0].tolist(), strict=True)

    def change(self, target: int) -> Change:
        """One target's change."""
        change = self.fixed
        # A power along an axis holds even where an alternative names the same one.
        for axis, position in sorted(self.places(target), key=lambda place: place[0].kind == "power"):
            change = change.then(axis.change(position))
        return change

    def where(self, index: np.ndarray) -> str:
        """Where some targets are along each axis."""
        axes = zip(self.axes, positions_of(self.axes, index).T, strict=True)
        return ", ".join(filter(None, (axis.where(positions) for axis, positions in axes)))

    def model_key(self, target: int) -> Hashable:
        """A target's positions along all axes but the powers of whole sites."""
        return tuple(position for axis, position in self.places(target) if not axis.scales_terms)

    def blocks(self, problem: Problem, index: np.ndarray) -> Iterator[Block | Invalid]:
        """Targets that differ in numbers alone share a program, where the model allows that."""
        return tracing.blocks(problem, self.axes, index)

    def rays(self, index: np.ndarray, served_by: np.ndarray, runs: Sequence[Run]) -> Iterator[Ray]:
        """A ray for each side of each run along numeric axes, and for each label along named ones."""
        positions = positions_of(self.axes, index)
        sides, steps = positions.copy(), np.zeros_like(positions)
        between = np.full(len(index), all(axis.numeric for axis in self.axes))
        for at, axis in enumerate(self.axes):
            if axis.kind == "replicate":
                sides[:, at] = 0
            elif axis.numeric:
                places = np.array([axis.place_of(run.program.spec) for run in runs])
                origins = np.where(np.isnan(places), np.median(axis.labels), places)
                values = np.sort(axis.labels)
                rank = np.searchsorted(values, axis.labels[positions[:, at]])
                offset = rank - np.searchsorted(values, origins)[served_by] + 0.5
                sides[:, at], steps[:, at] = offset > 0, np.abs(offset) + 0.5
                own = axis.labels[positions[:, at]]
                between &= (own >= origins.min()) & (own <= origins.max()) & ~np.isnan(places).any()
        cell = np.unique(np.c_[served_by, sides], axis=0, return_inverse=True)[1].ravel()
        has_replicates = any(axis.kind == "replicate" for axis in self.axes)
        for members in np.split(np.lexsort((steps.sum(axis=1), cell)), np.cumsum(np.bincount(cell))[:-1]):
            yield Ray(index[members], steps[members], has_replicates, bool(between[members].all()))

    def neighbourhoods(self, index: np.ndarray) -> list[np.ndarray]:
        """Targets that differ along numeric axes alone, or in their replicate."""
        apart = [at for at, axis in enumerate(self.axes) if not axis.numeric and axis.kind != "replicate"]
        cell = np.unique(positions_of(self.axes, index)[:, apart], axis=0, return_inverse=True)[1].ravel()
        return [index[cell == each] for each in np.unique(cell)]
