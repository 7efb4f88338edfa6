"""One target, judged as `reweight` judges it, with its weights kept for a closer look."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from bise_ppl._engine.findings import Findings
from bise_ppl._engine.options import Options
from bise_ppl._engine.request import Request
from bise_ppl._errors import BiseError, warn_unreliable
from bise_ppl._model import settings
from bise_ppl._runs.pool import Runs, as_pool
from bise_ppl._targets.blocks import Block
from bise_ppl._targets.grid import Change, Design
from bise_ppl._verdict import rules
from bise_ppl.core import response

Names = str | Sequence[str]
Dims = Mapping[str, Sequence[str]]


def listed(names: Names, option: str) -> list[str]:
    """One name, or several, as a list."""
    found = list(names) if np.iterable(names) and not isinstance(names, str) else [names]
    if not found or not all(isinstance(name, str) for name in found):
        raise BiseError(f"{option} must be a name or a list of names, not {settings.show(names)}.")
    return list(dict.fromkeys(map(str, found)))


def labelled(dataset: xr.Dataset, coords: Mapping[str, Any]) -> xr.Dataset:
    """`dataset` with more coordinates. One whose name is taken gains a trailing underscore."""
    for name, values in coords.items():
        while name in dataset.variables:
            name += "_"
        dataset = dataset.assign_coords({name: values})
    return dataset


class Focus:
    """A target's `program`, its `weights` on `draws`, and its quantities' `values` `(draw, element)`."""

    def __init__(
        self,
        runs: Runs,
        change: Change,
        options: Options,
        var_names: Names | None,
        dims: Dims | None,
        coords: Mapping[str, Any] | None,
    ) -> None:
        if options.fn is not None and not callable(options.fn):
            raise BiseError(f"fn must be a function of one draw, not {settings.show(options.fn)}.")
        if options.fn is not None and var_names is not None:
            raise BiseError("Give var_names or fn, not both. fn can return a dict of all that you want.")
        self.pooled, self.change = as_pool(runs).pooled, change
        self._request = Request(self.pooled, Design(change), options, var_names, dims=dims, coords=coords)
        self.analysis, self._findings = self._request.analysis, self._request.findings()
        self.reason = rules.reason(self._findings.faults.get(0, {}))
        block = self.analysis.targets.one(0)
        weighed = (
            next(self.analysis.weigh(Findings(block.index), block), None)
            if isinstance(block, Block)
            else None
        )
        if weighed is None or not isinstance(block, Block):
            raise BiseError(f"The target has no weights. {self.reason}")
        self.program, self.weights = block.program, weighed[1]
        self.draws = self.analysis.draws_of(self.weights.mixture)
        self.count = len(self.weights.mixture.index)
        self.quantities = found = self.analysis.quantities(block)
        self.shapes = {name: found.shape(name) for name in found.names if math.prod(found.shape(name))}
        if not self.shapes:
            raise BiseError("There is no quantity to study. Name a site in var_names, or leave it out.")
        self.values = {
            name: value.reshape(self.count, -1)
            for name, value in found.at(list(self.shapes), self.draws, self.pooled.memory, {}).items()
        }
        self.labels = replace(self._request.labels, plates=self._findings.plates)

    def terms(self, names: Names, option: str) -> list[str]:
        """The sites of some components, each a site, the "prior" or the "likelihood"."""
        return list(
            dict.fromkeys(site for name in listed(names, option) for site in self.program.component(name))
        )

    def blank(self, changes: int, what: str) -> dict[str, np.ndarray]:
        """Room for each quantity's response to some changes, `(change, statistic, element)`."""
        sizes = {name: value.shape[1] for name, value in self.values.items()}
        size = 8 * len(response.STATISTICS) * changes * sum(sizes.values())
        if size > self.pooled.memory / 4:
            raise BiseError(
                f"The result for {changes:,} {what} and {sum(sizes.values()):,} quantities needs "
                f"{4 * size:.2g} bytes, and the budget is {self.pooled.memory:.2g}. Use fewer var_names, or "
                "raise Pool(runs, memory=)."
            )
        return {name: np.full((changes, len(response.STATISTICS), n), np.nan) for name, n in sizes.items()}

    def dataset(self, arrays: Mapping[str, np.ndarray], leading: Mapping[str, Any]) -> xr.Dataset:
        """Arrays `(*leading, element)` by quantity, labelled."""
        shaped = {
            name: array.reshape(1, *array.shape[:-1], *self.shapes[name]) for name, array in arrays.items()
        }
        notes = [*self._findings.notes.get(0, ()), *self._request.remarks]
        found = self.labels.dataset(shaped, leading)
        found.attrs = {"method": self.analysis.options.method, "note": "; ".join(notes)}
        return labelled(found, {"probed": bool(self._findings.get("probed")[0] == 1)})

    def ranked(
        self, arrays: dict[str, np.ndarray], dim: str, names: Sequence[str], coords: Mapping[str, Any]
    ) -> xr.Dataset:
        """Responses, with the change that moves any quantity most first. `coords` may be by change."""
        at = response.STATISTICS.index("standardized")
        largest = np.fmax.reduce([np.fmax.reduce(np.abs(array[:, at]), axis=1) for array in arrays.values()])
        order = np.argsort(-largest, kind="stable")
        for name in arrays:
            arrays[name] = arrays[name][order]
        found = self.dataset(arrays, {dim: np.array(names)[order], "statistic": response.STATISTICS})
        dim = str(next(iter(found.values())).dims[0])
        return labelled(
            found,
            {name: (dim, np.array(each)[order]) if np.ndim(each) else each for name, each in coords.items()},
        )

    def warn(self, *more: str) -> None:
        """Warn once, if the target is unreliable or there is `more` to say."""
        own = [f"The target is unreliable: {self.reason[0].lower()}{self.reason[1:]}"] if self.reason else []
        if messages := [*own, *filter(None, more)]:
            warn_unreliable(" ".join(messages))
