"""A result tree. Dims are read by position, since one gains a "_" in a group where its name is taken."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from bise_ppl._errors import BiseError
from bise_ppl._result.quantities import Quantity, Sites, stacked
from bise_ppl.core.summaries import STATISTICS, interval_names


def labels(values: np.ndarray) -> list[str]:
    """Labels as text, with as many digits as it takes to tell them apart."""
    if values.dtype.kind != "f":
        return list(map(str, values))
    for digits in range(3, 18):
        texts = [f"{float(f'{value:.{digits}g}'):.{max(digits, 6)}g}" for value in values]
        if len(set(texts)) == len(np.unique(values)):
            break
    return texts


def is_event(statistics: dict[str, np.ndarray]) -> np.ndarray:
    """Which quantities are 0 or 1 at every target. Their quantiles say nothing."""
    quantiles = np.stack([values for name, values in statistics.items() if name.startswith("q")])
    quantiles = quantiles.reshape(-1, quantiles.shape[-1])
    binary = np.isin(quantiles, (0, 1))
    return binary.any(axis=0) & (binary | np.isnan(quantiles)).all(axis=0)


class Interval(NamedTuple):
    """A credible interval: its `level`, such as "95%", and the statistics that are its `ends`."""

    level: str
    ends: tuple[str, str]


@dataclass(frozen=True)
class GridDim:
    """One dim of the grid."""

    name: str
    values: np.ndarray

    @property
    def numeric(self) -> bool:
        """Whether the values are numbers, and so have an order of their own."""
        return self.values.dtype.kind in "iuf"

    @cached_property
    def order(self) -> np.ndarray:
        """The positions in reading order: numbers ascending, and names as given."""
        return np.argsort(self.values, kind="stable") if self.numeric else np.arange(len(self.values))

    @property
    def prefix(self) -> str:
        """What goes before a label. An alternative's name stands alone."""
        return "" if self.name == "alternative" and not self.numeric else f"{self.name} = "

    @cached_property
    def labels(self) -> list[str]:
        """The values as text."""
        return labels(self.values)


class ResultTree:
    """What `reweight`, `sweep` or `expect` returned. Arrays come with the grid's shape."""

    def __init__(self, result: Any) -> None:
        if not isinstance(result, xr.DataTree) or not {"summary", "diagnostics"} <= result.children.keys():
            hint = " Pass the second of the pair that explore() returns." if isinstance(result, tuple) else ""
            raise BiseError(
                "Expected a whole result of reweight(), sweep() or expect(), "
                f"not a {type(result).__name__}.{hint}"
            )
        self.tree = result
        self.diagnostics = result["diagnostics"].to_dataset()
        self.reliable = self.diagnostics["reliable"].values.astype(bool)
        self.shape = self.reliable.shape
        summary, rank = result["summary"].to_dataset(), len(self.shape)
        self.statistic_names: list[str] = []
        for site in summary.values():
            if site.ndim > rank and site.shape[:rank] == self.shape:
                self.statistic_names = site[site.dims[rank]].values.tolist()
            if site.shape[:rank] != self.shape or not set(STATISTICS) <= set(self.statistic_names):
                raise BiseError(
                    "Expected a result with all its statistics, and the same targets in each group."
                )
        self.sites = Sites(summary, rank + 1)

    @cached_property
    def axes(self) -> list[GridDim]:
        """The grid's dims, under the settings' own names."""
        axes = []
        for dim in map(str, self.diagnostics["reliable"].dims):
            clashes = dim.endswith("_") and dim[:-1] in self.diagnostics.data_vars
            axes.append(GridDim(dim[:-1] if clashes else dim, self.diagnostics[dim].values))
        return axes

    @property
    def has_base(self) -> bool:
        """Whether the targets were compared with a base."""
        return "shift" in self.tree.children

    def diagnostic(self, name: str) -> np.ndarray:
        """One diagnostic."""
        return self.diagnostics[name].values

    def texts(self, name: str) -> list[str]:
        """A diagnostic in words or codes, for each target in C order."""
        return list(map(str, np.ravel(self.diagnostic(name))))

    @cached_property
    def interval(self) -> Interval:
        """The credible interval that `ci_prob` asked for, or else the 90% one, which every result has."""
        prob = self.tree.attrs.get("ci_prob")
        if prob is None or not set(interval_names(prob)) <= set(self.statistic_names):
            prob = 0.9
        return Interval(f"{100 * prob:.6g}%", interval_names(prob))

    def trusted(self, group: str) -> np.ndarray:
        """Which targets have a reliable entry in `group`. A shift also rests on the base."""
        if group == "shift":
            return self.reliable & self.diagnostic("base_reliable").astype(bool)
        return self.reliable

    def statistics(self, quantities: list[Quantity], group: str = "summary") -> dict[str, np.ndarray]:
        """Each statistic of a group, `(*grid, quantity)`."""
        data = self.tree[group].to_dataset()
        values = stacked(data, quantities)
        dim = data[quantities[0].site].dims[len(self.shape)]
        return {str(name): values[..., at, :] for at, name in enumerate(data[dim].values)}

    def shifts(self, quantities: list[Quantity]) -> dict[str, np.ndarray]:
        """The shifts. At a target that is the base they are zero, whatever rounding has left of them."""
        statistics = self.statistics(quantities, "shift")
        same = np.hypot(statistics["standardized_shift"], statistics["mcse_standardized_shift"]) < 1e-12
        return {name: np.where(same, 0.0, values) for name, values in statistics.items()}

    def runs_along(self, axis: GridDim) -> np.ndarray:
        """Where each run lies on an axis. NaN for a run that lies nowhere on it."""
        name = f"run_{axis.name}"
        known = name in self.diagnostics.coords and axis.numeric
        return self.diagnostic(name) if known else np.full(self.diagnostics["share"].shape[-1], np.nan)

    def name(self, target: int, dims: list[int] | None = None) -> str:
        """A target, numbered in C order, by its place along all the grid's dims or some of them."""
        places = np.unravel_index(target, self.shape) if self.shape else ()
        dims = list(range(len(self.shape))) if dims is None else dims
        return ", ".join(self.axes[dim].prefix + self.axes[dim].labels[places[dim]] for dim in dims)

    @property
    def varied(self) -> list[int]:
        """The grid's dims that have several values."""
        return [dim for dim, size in enumerate(self.shape) if size > 1]

    @cached_property
    def order(self) -> np.ndarray:
        """The targets in reading order."""
        numbers = np.arange(self.reliable.size).reshape(self.shape)
        return np.ravel(numbers[np.ix_(*(axis.order for axis in self.axes))])
