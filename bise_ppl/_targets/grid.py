"""Targets on a grid: every combination of some settings, powers and named alternatives."""

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from bise_ppl._errors import BiseError, unknown_name
from bise_ppl._model.settings import Model, names_of, show
from bise_ppl._runs.pooled import PooledDraws
from bise_ppl._runs.run import Run
from bise_ppl._targets import replicates, tracing
from bise_ppl._targets.axis import Axis, Kind, positions_of
from bise_ppl._targets.block import Block, Invalid
from bise_ppl._targets.change import Change, as_dict
from bise_ppl._targets.datasets import REPLICATE, Datasets
from bise_ppl._targets.naming import Naming
from bise_ppl._targets.problem import Problem, Ray, Targets

# A result takes at least this many bytes for each target. This lower bound lets us refuse a grid that cannot
# fit in memory before listing its targets. The request computes the exact size later.
_LEAST_BYTES = 900


def _is_list(value: object) -> bool:
    return isinstance(value, Sized) and not isinstance(value, str) and getattr(value, "ndim", 1) > 0


def _length(name: str, values: Any) -> int:
    if isinstance(values, set) or not _is_list(values):
        raise BiseError(
            f"The grid must give {name!r} a list of values, not {show(values)}. One value goes in settings=."
        )
    if not len(values):
        raise BiseError(f"The grid gives {name!r} no values.")
    return len(values)


def _is_several(prior: object) -> bool:
    return isinstance(prior, Mapping | list | tuple)


@dataclass(frozen=True)
class Grid(Targets):
    """The change `fixed`, with each combination of values on `axes`. Targets are numbered in C order.

    The axes of the kind "dataset" are the dims of `datasets`. The settings in `checked` are already known to
    have an effect elsewhere in the request, so they are not tested for one again.
    """

    fixed: Change
    axes: tuple[Axis, ...] = ()
    datasets: Datasets = field(default_factory=Datasets)
    checked: tuple[str, ...] = ()

    @classmethod
    def of(
        cls,
        pooled: PooledDraws,
        grid: object = None,
        alternatives: object = None,
        *,
        settings: object = None,
        priors: object = None,
        model: Model | None = None,
        powers: object = None,
        row_weights: object = None,
        datasets: object = None,
    ) -> "Grid":
        """A grid from the user's arguments. Several powers, priors or sets of row weights make an axis."""
        grid = as_dict(grid, "grid", '{"scale": [1, 2, 5]}')
        powers = as_dict(powers, "powers", '{"prior": [0.5, 2]}')
        priors = as_dict(priors, "priors", '{"tau": dist.HalfNormal(3)}')
        given: list[tuple[Kind, str, Any]] = [("setting", name, values) for name, values in grid.items()]
        given += [("prior", name, priors.pop(name)) for name in list(priors) if _is_several(priors[name])]
        given += [("power", name, powers.pop(name)) for name in list(powers) if _is_list(powers[name])]
        change = Change.of(settings, priors, model, powers, row_weights)
        shared, varied = replicates.split_replicates(pooled.program, change.row_weights)
        if varied is not None:
            given.append(("replicate", REPLICATE, varied))
        data = Datasets.of(datasets, pooled.program, change.settings)
        given += [("dataset", dim, labels) for dim, labels in data.labels.items()]
        if alternatives is not None:
            named = as_dict(alternatives, "alternatives", '{"weak": {"scale": 10}}')
            changes = {
                name: Change.read(each, names_of(pooled.runs[0].model)) for name, each in named.items()
            }
            given.append(("alternative", "alternative", changes))
        size = math.prod(_length(name, values) for _, name, values in given)
        if size * _LEAST_BYTES > pooled.memory:
            raise BiseError(
                f"The result for {size:,} targets needs over {size * _LEAST_BYTES / 1e9:,.1f} GB, and the "
                f"budget is {pooled.memory / 1e9:.3g} GB. Use a coarser grid, or raise Pool(runs, memory=)."
            )
        made = cls(replace(change, row_weights=shared), tuple(Axis.of(*axis) for axis in given), data)
        made._check()
        return made

    def _check(self) -> None:
        """Refuse what is given twice, and values that their axis cannot take."""
        alternatives = self.alternatives.values()
        fixed = {name for change in (self.fixed, *alternatives) for name in change.settings}
        keys = [(axis.kind, axis.key) for axis in self.axes]
        for name in self.datasets.stacks:
            if any(name in change.settings for change in alternatives) or name in self.dims:
                raise BiseError(
                    f"The setting {name!r} is in datasets, and varies in the grid too. Give it once."
                )
        for axis in self.axes:
            if self.dims.count(axis.dim) > 1 or keys.count((axis.kind, axis.key)) > 1:
                raise BiseError(f"Two dims of the grid are both {axis.dim!r}. Rename or drop one.")
            if axis.kind == "setting" and axis.key in fixed:
                raise BiseError(
                    f"The setting {axis.key!r} is in the grid, and is also given a fixed value. Give it once."
                )
            if axis.kind == "prior" and any(axis.key in change.priors for change in alternatives):
                raise BiseError(
                    f"The prior of {axis.key!r} is in the grid, and in an alternative. Give it once."
                )
            for value in axis.values if axis.kind in ("power", "prior") else ():
                if axis.kind == "power":
                    Change.of(powers={axis.key: value})
                elif isinstance(value, type) or not (value is None or callable(value)):
                    raise BiseError(
                        f"Each prior for {axis.key!r} must be a NumPyro distribution, not {show(value)}."
                    )

    @property
    def dims(self) -> list[str]:
        """The names of the axes in a result."""
        return [axis.dim for axis in self.axes]

    @property
    def alternatives(self) -> dict[str, Change]:
        """The named changes, which are the last axis if there are any."""
        if not self.axes or self.axes[-1].kind != "alternative":
            return {}
        return dict(zip(map(str, self.axes[-1].labels), self.axes[-1].values, strict=True))

    def by_position(self, naming: Naming) -> "Grid":
        """The grid with elements named by position and not by label, and row weights in the rows' order."""
        first, axes = self.change(0), []
        for axis in self.axes:
            if axis.kind == "alternative":
                values: list[Any] = [naming.change(change, self.fixed.then(change)) for change in axis.values]
                axes.append(replace(axis, values=values))
            elif axis.kind == "replicate":
                axes.append(replace(axis, values=[naming.weights(each, first) for each in axis.values]))
            else:
                key = naming.element(axis.key, first, is_setting=axis.kind == "setting")
                axes.append(replace(axis, key=key, alias=axis.key))
        grid = replace(self, fixed=naming.change(self.fixed, first), axes=tuple(axes))
        grid._check()
        return grid

    def base(self, base: object, naming: Naming) -> "Grid":
        """The one target that the user's `base` names, from which shifts are taken."""
        if isinstance(base, str):
            if base not in self.alternatives:
                raise unknown_name("alternative", base, self.alternatives)
            change = self.fixed.then(self.alternatives[base])
            return Grid(change, checked=tuple(change.settings))
        # In a sweep, the base also gets the changes that are fixed across the grid. With a single target, the
        # fixed change is the very thing to be compared, so the base does not get it.
        shared = self.fixed if self.axes else Change()
        own = Change.read(base, names_of(naming.pooled.runs[0].model))
        return Grid(shared.then(naming.change(own, shared.then(own))), checked=tuple(shared.settings))

    @cached_property
    def size(self) -> int:
        """The number of targets."""
        return math.prod(len(axis.values) for axis in self.axes)

    @cached_property
    def data_axes(self) -> list[int]:
        """Which of the axes are the dims of the data sets. They are next to each other."""
        return [at for at, axis in enumerate(self.axes) if axis.kind == "dataset"]

    @cached_property
    def first_equal(self) -> np.ndarray:
        """For each target, the first target that has the same changes and an identical data set."""
        targets = np.arange(self.size)
        if not self.data_axes:
            return targets
        after = math.prod(len(axis.values) for axis in self.axes[self.data_axes[-1] + 1 :])
        first = self.datasets.first_equal()
        return targets.reshape(-1, len(first), after)[:, first].ravel()

    def places(self, target: int) -> Iterator[tuple[Axis, int]]:
        """Each axis, with a target's position along it."""
        return zip(self.axes, positions_of(self.axes, np.array([target]))[0].tolist(), strict=True)

    def change(self, target: int) -> Change:
        """One target's change."""
        change = self.fixed
        # Power axes are applied last, so that their values win if an alternative sets the same power.
        for axis, position in sorted(self.places(target), key=lambda place: place[0].kind == "power"):
            change = change.then(axis.change(position))
        data_set = positions_of(self.axes, np.array([target]))[0, self.data_axes]
        return change.then(Change(self.datasets.one(data_set)))

    def where(self, index: np.ndarray) -> str:
        """Where some targets are along each axis."""
        axes = zip(self.axes, positions_of(self.axes, index).T, strict=True)
        return ", ".join(filter(None, (axis.where(positions) for axis, positions in axes)))

    def model_key(self, target: int) -> Hashable:
        """A target's positions along all axes but the powers of whole sites."""
        return tuple(position for axis, position in self.places(target) if not axis.scales_terms)

    def blocks(self, problem: Problem, index: np.ndarray) -> Iterator[Block | Invalid]:
        """Targets that differ in numbers alone share a program, where the model allows that."""
        return tracing.blocks(problem, self.axes, self.datasets, index)

    def rays(self, index: np.ndarray, served_by: np.ndarray, runs: Sequence[Run]) -> Iterator[Ray]:
        """Group the targets into rays. `served_by` gives the run that carries most of each target's weight.

        The targets of a ray share that run, and lie on the same side of it along every numeric axis. They
        agree on all other axes, except those of replicates and data sets.
        """
        positions = positions_of(self.axes, index)
        sides, steps = positions.copy(), np.zeros_like(positions)
        between = np.full(len(index), all(axis.numeric for axis in self.axes))
        for at, axis in enumerate(self.axes):
            if axis.exchangeable:
                sides[:, at] = 0
            elif axis.numeric:
                places = np.array([axis.place_of(run.program) for run in runs])
                origins = np.where(np.isnan(places), np.median(axis.labels), places)
                # A target's distance from its run is counted in steps of the grid. Adding 0.5 keeps the
                # offset from being zero, so that every target lies on one side of its run.
                values = np.sort(axis.labels)
                labels = axis.labels[positions[:, at]]
                offset = np.searchsorted(values, labels) - np.searchsorted(values, origins)[served_by] + 0.5
                sides[:, at], steps[:, at] = offset > 0, np.abs(offset) + 0.5
                between &= (labels >= origins.min()) & (labels <= origins.max()) & ~np.isnan(places).any()
        cell = np.unique(np.c_[served_by, sides], axis=0, return_inverse=True)[1].ravel()
        has_replicates = any(axis.exchangeable for axis in self.axes)
        for members in np.split(np.lexsort((steps.sum(axis=1), cell)), np.cumsum(np.bincount(cell))[:-1]):
            yield Ray(index[members], steps[members], has_replicates, bool(between[members].all()))

    def neighbourhoods(self, index: np.ndarray) -> list[np.ndarray]:
        """Split `index` into sets of targets that differ only along numeric axes."""
        apart = [at for at, axis in enumerate(self.axes) if not axis.numeric]
        cell = np.unique(positions_of(self.axes, index)[:, apart], axis=0, return_inverse=True)[1].ravel()
        return np.split(index[np.argsort(cell, kind="stable")], np.cumsum(np.bincount(cell))[:-1])
