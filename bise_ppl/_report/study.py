"""A Dataset from `sensitivity`, `derivatives` or `influence`.

Its dims are found by position, since their names may have gained a "_". In this file a "row" is an entry
along the first dim: the prior or the likelihood, a setting, an observation or a fold.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import xarray as xr

from bise_ppl._errors import BiseError
from bise_ppl._report import text
from bise_ppl._report.tree import Statistics, names
from bise_ppl._result.quantities import Quantity, Sites, stacked

# For each kind of study, the number of dims that come before a site's own dims.
_LEADING = {"component": 1, "setting": 2, "observation": 2, "fold": 2}


class Ranking(NamedTuple):
    """The rows in `order` of importance.

    In that order, `moved` is the quantity that each row moves most, and `statistics` describe that effect.
    """

    order: np.ndarray
    moved: list[Quantity]
    statistics: Statistics


class Study:
    """A study's result. `kind` says what its rows are: "component", "setting", "observation" or "fold"."""

    def __init__(self, result: object) -> None:
        variables = list(result.data_vars.values()) if isinstance(result, xr.Dataset) else []
        dims = [str(dim) for dim in variables[0].dims] if variables else []
        self.kind = dims[0].rstrip("_") if dims else ""
        leading = _LEADING.get(self.kind, 0)
        has_statistics = len(dims) > 1 and dims[1].rstrip("_") == "statistic"
        if not isinstance(result, xr.Dataset) or not leading or (leading == 2 and not has_statistics):
            raise BiseError(
                "Expected a result of sensitivity(), derivatives() or influence() with all its dims, not "
                f"this {type(result).__name__}. Of a tree, pass the whole result and not one group."
            )
        self.data, self.dims = result, dims[:leading]
        self.names = np.array(names(result[dims[0]].values))
        self.sites = Sites(result, leading)

    @property
    def columns(self) -> dict[str, np.ndarray]:
        """The coordinates that have a value for each row, such as `reliable`, named without a final "_"."""
        return {
            str(name).rstrip("_"): np.broadcast_to(coordinate.values, len(self.names))
            for name, coordinate in self.data.coords.items()
            if name not in self.data.dims
            and coordinate.dims in ((), (self.dims[0],))
            and "_diagnosis" not in str(name)
        }

    @cached_property
    def has_shifts(self) -> bool:
        """Whether the result has leave-one-out shifts. Earlier releases stored only derivatives."""
        return self.kind != "component" and "standardized_shift" in self.data[self.dims[1]].values

    @property
    def effect(self) -> str:
        """The statistic by which rows are ranked."""
        return "standardized_shift" if self.has_shifts else "standardized"

    @cached_property
    def reliable(self) -> np.ndarray:
        """Which rows have an effect that can be trusted."""
        return self.columns["reliable"].astype(bool) & self.columns.get("shift_reliable", True)

    @property
    def reasons(self) -> np.ndarray:
        """Why each row's effect cannot be trusted. A fault of the whole posterior comes first."""
        whole = self.columns["reason"].astype(str)
        return np.where(whole == "", self.columns.get("shift_reason", ""), whole).astype(str)

    @property
    def verdicts(self) -> np.ndarray:
        """Each row's verdict in a word."""
        probed = self.columns.get("probed", True) & self.columns.get("shift_probed", True)
        return text.verdicts(self.reliable, probed)

    def heavy_tailed(self, quantities: list[Quantity]) -> np.ndarray:
        """Which quantities belong to a site with a heavy tail, so that their effects have no valid error."""
        sites = text.names_in(self.data.attrs, "heavy_tailed_sites")
        return np.array([each.site in sites for each in quantities])

    @property
    def remarks(self) -> list[str]:
        """The target's notes, and a remark if anything was not probed."""
        probed = self.columns.get("probed", True) & (self.columns.get("shift_probed", True) | ~self.reliable)
        return [*text.notes(self.data.attrs), *text.unprobed(text.verdicts(True, probed))]

    def sensitivities(self, quantities: list[Quantity]) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """Each component's sensitivity, and the diagnosis, by quantity."""
        diagnoses = {}
        for site in {each.site for each in quantities}:
            name = f"{site}_diagnosis"
            while name in self.data.data_vars:
                name += "_"
            diagnoses[site] = self.data[name].values
        values = dict(zip(self.names.tolist(), stacked(self.data, quantities), strict=True))
        return values, np.array([diagnoses[each.site][each.index] for each in quantities], str)

    def statistics(self, quantities: list[Quantity]) -> Statistics:
        """Each statistic, `(row, quantity)`."""
        values = stacked(self.data, quantities)
        return {str(name): values[:, at] for at, name in enumerate(self.data[self.dims[1]].values)}

    def ranking(self, quantities: list[Quantity]) -> Ranking:
        """The rows, sorted by their largest effect on any of the `quantities`."""
        statistics = self.statistics(quantities)
        size = np.nan_to_num(np.abs(statistics[self.effect]), nan=-1.0)
        order = np.argsort(-size.max(axis=1), kind="stable")
        most = size.argmax(axis=1)[order]
        moved = [quantities[at] for at in most]
        return Ranking(order, moved, {name: each[order, most] for name, each in statistics.items()})
