"""One target, judged as `reweight` judges it, with its weights kept for a closer look."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import xarray as xr

from bise_ppl._engine.findings import Findings
from bise_ppl._engine.options import Options
from bise_ppl._engine.quantities import Quantities
from bise_ppl._engine.question import Question
from bise_ppl._engine.request import Request
from bise_ppl._engine.summarizer import Summaries, Summarizer
from bise_ppl._errors import BiseError, warn_unreliable
from bise_ppl._model import elements, settings
from bise_ppl._runs.pool import Runs, as_pool
from bise_ppl._targets.block import Block
from bise_ppl._targets.change import Change, as_names
from bise_ppl._targets.grid import Grid
from bise_ppl._targets.naming import by_position
from bise_ppl._types import Dims, Given, Names
from bise_ppl._verdict import wording
from bise_ppl.core import response


def listed(names: Names, option: str) -> list[str]:
    """One name, or several, as a list. There must be some."""
    given = as_names(names, option)
    if not given:
        raise BiseError(f"{option} must be a name or a list of names, not {settings.show(names)}.")
    return given


def labelled(dataset: xr.Dataset, coords: Given) -> xr.Dataset:
    """`dataset` with more coordinates. One whose name is taken gains a trailing underscore."""
    for name, values in coords.items():
        while name in dataset.variables:
            name += "_"
        dataset = dataset.assign_coords({name: values})
    return dataset


class Focus:
    """A target's `program`, its `weights` on `draws`, and its quantities' `values` `(draw, element)`."""

    @classmethod
    def of(
        cls,
        runs: Runs,
        change: Change,
        options: Options,
        var_names: Names | None,
        dims: Dims | None,
        coords: Given | None,
    ) -> "Focus":
        """Weigh and judge a study's one target, by the same routes that `reweight` tries."""
        request = Request.of(as_pool(runs).pooled, Grid(change), options, dims=dims, coords=coords)
        question = Question.of(request, var_names)
        return cls(question, question.findings())

    def __init__(self, question: Question, findings: Findings[Summaries]) -> None:
        self.request = question.request
        self._faults, self._remedy = findings.faults.get(0, {}), findings.remedy(0)
        self.reason = wording.reason(self._faults, self._remedy)
        if findings.sample is None:
            raise BiseError(f"The target has no weights. {self.reason}")
        self.sample, self.change = findings.sample, self.request.change
        self.program = self.sample.block.program
        self.weights, self.draws = self.sample.weights, self.sample.draws
        self.memory, self.count = self.sample.problem.pooled.memory, len(self.sample.rows)
        self._summarizer = Summarizer(self.request.options)
        self.quantities = self.quantities_of(self.sample.block).filled()
        if not self.quantities.names:
            raise BiseError("There is no quantity to study. Name a site in var_names, or leave it out.")
        values = self.quantities.at(self.quantities.names, self.draws, self.memory, {})
        self.values = {name: value.reshape(self.count, -1) for name, value in values.items()}
        self.labels = replace(question.labels, plates=findings.results.plates)
        self.notes = [*findings.notes.get(0, ()), *question.notes]
        self._probed = bool(findings.diagnostics.probed[0])

    def quantities_of(self, block: Block) -> Quantities:
        """The study's quantities for `block`, which is the target traced with other inputs or settings."""
        return self._summarizer.quantities(self.sample.problem, block)

    def power_of(self, site: str) -> float:
        """The power to which the target raises a site's term, or an element's density."""
        own = self.program.spec.powers.get(site, 1.0) if self.program.is_baked(site) else 1.0
        whole = elements.whole(site) if self.program.is_baked(site) else site
        return float(own * self.program.site_powers().get(whole, 1.0))

    def components(self, names: Names, option: str) -> list[str]:
        """The user's names for some components, with positions where an element has a label."""
        return [by_position(name, self.program, self.labels) for name in listed(names, option)]

    def terms(self, names: Names, option: str) -> list[str]:
        """The sites of some components, each a site, the "prior" or the "likelihood"."""
        sites = [site for name in self.components(names, option) for site in self.program.component(name)]
        return list(dict.fromkeys(sites))

    def blank(self, changes: int, what: str) -> dict[str, np.ndarray]:
        """Room for each quantity's response to some changes, `(change, statistic, element)`."""
        sizes = {name: value.shape[1] for name, value in self.values.items()}
        size = 8 * len(response.STATISTICS) * changes * sum(sizes.values())
        if size > self.memory / 4:
            raise BiseError(
                f"The result for {changes:,} {what} and {sum(sizes.values()):,} quantities needs "
                f"{4 * size / 1e9:.3g} GB, and the budget is {self.memory / 1e9:.3g} GB. "
                "Use fewer var_names, or raise Pool(runs, memory=)."
            )
        return {name: np.full((changes, len(response.STATISTICS), n), np.nan) for name, n in sizes.items()}

    def dataset(self, arrays: Mapping[str, np.ndarray], leading: Given) -> xr.Dataset:
        """Arrays `(*leading, element)` by quantity, labelled."""
        shaped = {
            name: array.reshape(1, *array.shape[:-1], *self.quantities.shapes[name])
            for name, array in arrays.items()
        }
        dataset = self.labels.dataset(shaped, leading)
        method, note = self._summarizer.options.method, "; ".join(self.notes)
        dataset.attrs = {"method": method, "note": note, "route": self.sample.route}
        return labelled(dataset, {"probed": self._probed})

    def ranked(
        self, arrays: dict[str, np.ndarray], dim: str, names: Sequence[str], coords: Given
    ) -> xr.Dataset:
        """The responses as a Dataset, with the change that moves any quantity most first.

        Each of `coords` is one value, or has a value for each change.
        """
        at = response.STATISTICS.index("standardized")
        sizes = [np.abs(array[:, at]) for array in arrays.values()]
        by_site = [np.fmax.reduce(size, axis=1) for size in sizes]
        largest = np.fmax.reduce(by_site)
        order = np.argsort(-largest, kind="stable")
        for name in arrays:
            arrays[name] = arrays[name][order]
        dataset = self.dataset(arrays, {dim: np.array(names)[order], "statistic": response.STATISTICS})
        dim = str(next(iter(dataset.values())).dims[0])
        ordered = {}
        for name, each in coords.items():
            labels = np.asarray(each)
            ordered[name] = (dim, labels[order]) if labels.ndim else each
        return labelled(dataset, ordered)

    def warn(self, *more: str) -> None:
        """Warn once, if the target is unreliable or there is `more` to say."""
        own = [wording.warning(self._faults, self._remedy)] if self._faults else []
        messages = [*own, *filter(None, more)]
        if messages:
            warn_unreliable(" ".join(messages))
