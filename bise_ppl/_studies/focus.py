"""The one target of a study, with its verdict, its weighted draws and its quantities at those draws."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from bise_ppl._engine.findings import Findings
from bise_ppl._engine.options import Options
from bise_ppl._engine.quantities import Quantities
from bise_ppl._engine.question import Question
from bise_ppl._engine.request import Request
from bise_ppl._engine.summarizer import Summaries, Summarizer
from bise_ppl._errors import BiseError, warn_unreliable
from bise_ppl._model import elements
from bise_ppl._result.labels import legal
from bise_ppl._runs.pool import Runs, as_pool
from bise_ppl._targets.block import Block
from bise_ppl._targets.change import Change
from bise_ppl._targets.grid import Grid
from bise_ppl._types import Dims, Given, Names
from bise_ppl._verdict import wording
from bise_ppl.core.summaries import STATISTICS


def labelled(dataset: xr.Dataset, coords: Given) -> xr.Dataset:
    """`dataset` with more coordinates. A coordinate whose name is taken gains a trailing underscore."""
    for name, values in coords.items():
        while name in dataset.variables:
            name += "_"
        dataset = dataset.assign_coords({name: values})
    return dataset


def question_of(
    runs: Runs,
    change: Change,
    options: Options,
    var_names: Names | None,
    dims: Dims | None,
    coords: Given | None,
) -> Question:
    """Check a study's arguments, and return the `Question` for its one target. No heavy work is done yet."""
    request = Request.of(as_pool(runs).pooled, Grid(change), options, dims=dims, coords=coords)
    return Question.of(request, var_names)


def check_size(question: Question, count: int, what: str) -> None:
    """Refuse a result for `count` settings or folds that does not fit the memory budget."""
    quantities = sum(map(math.prod, question.shapes.values()))
    # A result holds up to eight statistics in float64, and ranking it makes a copy.
    size, memory = 2 * 8 * 8 * count * quantities, question.request.problem.pooled.memory
    if size > memory:
        raise BiseError(
            f"The result for {count:,} {what} and {quantities:,} quantities needs {size / 1e9:.3g} GB, and "
            f"the budget is {memory / 1e9:.3g} GB. Use fewer var_names, or raise Pool(runs, memory=)."
        )


class Focus:
    """The one target of a study: its `program`, its `draws` and their `weights`.

    `values` holds each quantity at the draws, `(draw, element)`. `reason` is empty if the target is reliable.
    """

    def __init__(self, question: Question, findings: Findings[Summaries]) -> None:
        self._faults, self._remedy = findings.faults.get(0, {}), findings.remedy(0)
        self.reason = wording.reason(self._faults, self._remedy)
        if findings.sample is None:
            raise BiseError(f"The target has no weights. {self.reason}")
        self.sample, self.change = findings.sample, question.request.change
        self.program = self.sample.block.program
        self.weights, self.draws = self.sample.weights, self.sample.draws
        self.memory, self.count = self.sample.problem.pooled.memory, len(self.sample.rows)
        self._summarizer = Summarizer(question.request.options)
        self.quantities = self.quantities_of(self.sample.block).filled()
        if not self.quantities.names:
            raise BiseError("There is no quantity to study. Name a site in var_names, or leave it out.")
        values = self.quantities.at(self.quantities.names, self.draws, self.memory, {})
        self.values = {name: value.reshape(self.count, -1) for name, value in values.items()}
        self.labels = replace(question.labels, plates=findings.results.plates)
        self.notes = [*findings.notes.get(0, ()), *question.notes]
        self._probed = bool(findings.diagnostics.probed[0])
        summaries, heavy = findings.results.statistics.of_row(0), STATISTICS.index("heavy_tailed")
        self._heavy_tailed = [legal(name) for name, each in summaries.items() if (each[heavy] == 1).any()]

    def quantities_of(self, block: Block) -> Quantities:
        """The study's quantities for `block`, which is the target traced with other inputs or settings."""
        return self._summarizer.quantities(self.sample.problem, block)

    def power_of(self, site: str) -> float:
        """The power to which the target raises the density of `site`, which may be one element of a site."""
        own = self.program.spec.powers.get(site, 1.0) if self.program.is_baked(site) else 1.0
        whole = elements.whole(site) if self.program.is_baked(site) else site
        return float(own * self.program.site_powers().get(whole, 1.0))

    def dataset(self, arrays: Mapping[str, np.ndarray], leading: Given) -> xr.Dataset:
        """A Dataset of one array `(*leading, element)` for each quantity. `leading` labels the first dims."""
        shaped = {
            name: array.reshape(1, *array.shape[:-1], *self.quantities.shapes[name])
            for name, array in arrays.items()
        }
        dataset = self.labels.dataset(shaped, leading)
        method, note = self._summarizer.options.method, "; ".join(self.notes)
        dataset.attrs = {"method": method, "note": note, "route": self.sample.route}
        return labelled(dataset, {"probed": self._probed})

    def ranked(
        self,
        arrays: Mapping[str, np.ndarray],
        dim: str,
        names: np.ndarray,
        statistics: Sequence[str],
        by: str,
        coords: Mapping[str, ArrayLike],
    ) -> xr.Dataset:
        """A Dataset of one array `(change, statistic, element)` for each quantity, sorted by importance.

        The changes, which are settings or folds, have the labels `names` along `dim`. They are sorted by the
        largest absolute value of the statistic `by` over all quantities. Each of `coords` is one value, or
        has a value for each change.
        """
        sizes = np.hstack([np.abs(array[:, statistics.index(by)]) for array in arrays.values()])
        order = np.argsort(-np.fmax.reduce(sizes, axis=1), kind="stable")
        in_order = {name: array[order] for name, array in arrays.items()}
        dataset = self.dataset(in_order, {dim: names[order], "statistic": statistics})
        dataset.attrs["heavy_tailed_sites"] = ", ".join(self._heavy_tailed)
        # The dim has gained an underscore if a quantity has its name.
        dim = str(next(iter(dataset.values())).dims[0])
        ordered = {
            name: (dim, np.asarray(each)[order]) if np.ndim(each) else each for name, each in coords.items()
        }
        return labelled(dataset, ordered)

    def warn(self, *more: str) -> None:
        """Warn once, if the target is unreliable or there is `more` to say."""
        own = [wording.warning(self._faults, self._remedy)] if self._faults else []
        messages = [*own, *filter(None, more)]
        if messages:
            warn_unreliable(" ".join(messages))
