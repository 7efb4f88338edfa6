"""Reading the `DataTree` that `reweight`, `sweep` or `expect` returns.

Dims are found by position, since a dim gains a "_" in a group where a variable has its name. The "base" is
the target from which shifts are measured. "Reading order" has numbers ascending, and names as given.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeAlias

import numpy as np
import pandas as pd
import xarray as xr

from bise_ppl._errors import BiseError
from bise_ppl._report import text
from bise_ppl._result.quantities import Quantity, Sites, stacked
from bise_ppl.core.summaries import STATISTICS, interval_names

# Arrays by the name of a statistic.
Statistics: TypeAlias = dict[str, np.ndarray]
# The labels along these dims are names, even where they are numbers, so the first and last labels are not the
# ends of a range.
UNORDERED_DIMS = ("fold", "replicate")


def labels(values: np.ndarray, digits: int = 3) -> list[str]:
    """Labels as text. Floats get `digits` digits, or as many more as it takes to tell them apart."""
    if values.dtype.kind in "mM":
        return pd.Index(values).astype(str).tolist()
    if values.dtype.kind != "f":
        return list(map(str, values))
    for enough in range(digits, 18):
        texts = [f"{float(f'{value:.{enough}g}'):.{max(enough, 6)}g}" for value in values]
        if len(set(texts)) == len(np.unique(values)):
            break
    return texts


def names(values: np.ndarray) -> list[str]:
    """The labels of rows or folds as text. A year such as 1991.0 is a name, and must not be rounded."""
    return labels(values, digits=7)


def is_event(statistics: Statistics) -> np.ndarray:
    """A mask of the events: quantities that take only the values 0 and 1, so quantiles say nothing."""
    quantiles = np.stack([values for name, values in statistics.items() if name.startswith("q")])
    quantiles = quantiles.reshape(-1, quantiles.shape[-1])
    binary = np.isin(quantiles, (0, 1))
    # A count that is rarely over 1 has the same quantiles as an event. But only an event has a variance of
    # p (1 - p), here to within 2% and the rounding of float32.
    mean, sd = (statistics[name].reshape(-1, quantiles.shape[-1]) for name in ("mean", "sd"))
    tolerance = 0.02 * sd**2 + 1e-6
    is_count = sd**2 - mean * (1 - mean) > tolerance
    return binary.any(axis=0) & (binary | np.isnan(quantiles)).all(axis=0) & ~is_count.any(axis=0)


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

    @property
    def ordered(self) -> bool:
        """Whether neighbouring values stand for similar targets."""
        return self.numeric and self.name not in UNORDERED_DIMS

    @cached_property
    def order(self) -> np.ndarray:
        """The positions in reading order: numbers ascending, and names as given."""
        return np.argsort(self.values, kind="stable") if self.numeric else np.arange(len(self.values))

    @property
    def prefix(self) -> str:
        """What goes before a label. An alternative's name stands alone."""
        if self.name == "fold":
            return "without "
        return "" if self.name == "alternative" and not self.numeric else f"{self.name} = "

    @cached_property
    def labels(self) -> list[str]:
        """The values as text."""
        return labels(self.values) if self.ordered else names(self.values)


def reading_order(axes: Sequence[GridDim]) -> np.ndarray:
    """An array of the grid's shape that holds each target's flat index, with each dim in reading order."""
    shape = [len(axis.values) for axis in axes]
    return np.arange(np.prod(shape, dtype=int)).reshape(shape)[np.ix_(*(axis.order for axis in axes))]


def target_name(axes: Sequence[GridDim], target: int, dims: Iterable[int]) -> str:
    """The name of the target at a flat index, such as "tau_scale = 2", from its labels along `dims`."""
    places = np.unravel_index(target, [len(axis.values) for axis in axes]) if axes else ()
    return ", ".join(axes[dim].prefix + axes[dim].labels[places[dim]] for dim in dims)


class ResultTree:
    """What `reweight`, `sweep` or `expect` returned. Arrays come with the grid's shape."""

    def __init__(self, result: object) -> None:
        if not isinstance(result, xr.DataTree) or not {"summary", "diagnostics"} <= result.children.keys():
            hint = " Pass the second of the pair that explore() returns." if isinstance(result, tuple) else ""
            raise BiseError(
                "Expected a whole result of reweight(), sweep() or expect(), "
                f"not a {type(result).__name__}.{hint}"
            )
        self.tree = result
        self.diagnostics = result["diagnostics"].to_dataset()
        self.reliable = self.diagnostics["reliable"].values.astype(bool)
        self.shape, self.size = self.reliable.shape, self.reliable.size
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

    @property
    def base_reliable(self) -> bool:
        """Whether the base is reliable. The result must have a base."""
        return bool(self.diagnostic("base_reliable").all())

    @cached_property
    def verdicts(self) -> np.ndarray:
        """Each target's verdict in a word."""
        return text.verdicts(self.reliable, self.diagnostic("probed"))

    def diagnostic(self, name: str) -> np.ndarray:
        """The values of the diagnostic `name`."""
        return self.diagnostics[name].values

    def texts(self, name: str) -> list[str]:
        """A diagnostic that holds text, as a flat list with an entry for each target."""
        return list(map(str, np.ravel(self.diagnostic(name))))

    @cached_property
    def interval(self) -> Interval:
        """The credible interval that `ci_prob` asked for, or else the 90% one, which every result has."""
        prob = self.tree.attrs.get("ci_prob")
        if prob is None or not set(interval_names(prob)) <= set(self.statistic_names):
            prob = 0.9
        return Interval(f"{100 * prob:.6g}%", interval_names(prob))

    def trusted(self, group: str) -> np.ndarray:
        """Which targets have a reliable entry in `group`. A shift needs a reliable base too."""
        if group == "shift":
            return self.reliable & self.diagnostic("base_reliable").astype(bool)
        return self.reliable

    def statistics(self, quantities: list[Quantity], group: str = "summary") -> Statistics:
        """Each statistic of a group, `(*grid, quantity)`."""
        data = self.tree[group].to_dataset()
        values = stacked(data, quantities)
        dim = data[quantities[0].site].dims[values.ndim - 2]
        return {str(name): values[..., at, :] for at, name in enumerate(data[dim].values)}

    def shifts(self, quantities: list[Quantity]) -> Statistics:
        """The shifts. At a target that is the base, rounding errors are replaced by zero."""
        statistics = self.statistics(quantities, "shift")
        same = np.hypot(statistics["standardized_shift"], statistics["mcse_standardized_shift"]) < 1e-12
        return {name: np.where(same, 0.0, values) for name, values in statistics.items()}

    def at_base(self, quantities: list[Quantity]) -> np.ndarray:
        """The flat indices of the targets that equal the base, judged by their shifts being zero."""
        if not self.has_base:
            return np.zeros(0, int)
        shifts = self.shifts(quantities)
        # The base and a grid may be evaluated in float32 by different programs, which leaves a tiny shift.
        size = np.hypot(shifts["standardized_shift"], shifts["mcse_standardized_shift"])
        same = (size < 1e-4) | np.isnan(size)
        return np.flatnonzero(same.all(axis=-1) & ~np.isnan(size).all(axis=-1))

    def base(self, quantities: list[Quantity]) -> Statistics:
        """The base's statistics, `(quantity,)`.

        An older result did not store them. Its base's mean is recovered from the shifts, and the rest are
        NaN.
        """
        if "base" in self.tree.children and all(each.site in self.tree["base"] for each in quantities):
            return self.statistics(quantities, "base")
        means = self.statistics(quantities)["mean"] - self.shifts(quantities)["shift"]
        mean = np.fmax.reduce(means.reshape(-1, len(quantities)))
        return {name: np.full(len(quantities), np.nan) for name in self.statistic_names} | {"mean": mean}

    def heavy_tailed(self, quantities: list[Quantity]) -> list[str]:
        """The names of the quantities that have a heavy tail at any target."""
        heavy = self.statistics(quantities)["heavy_tailed"].reshape(-1, len(quantities)) == 1
        return [each.name for each, flag in zip(quantities, heavy.any(axis=0), strict=True) if flag]

    def runs_along(self, axis: GridDim) -> np.ndarray:
        """Each run's value of the setting on `axis`, or NaN if it has none."""
        name = f"run_{axis.name}"
        known = name in self.diagnostics.coords and axis.numeric
        return self.diagnostic(name) if known else np.full(self.diagnostics["share"].shape[-1], np.nan)

    def name(self, target: int) -> str:
        """The name of the target at a flat index, such as "tau_scale = 2, mu_scale = 5"."""
        return target_name(self.axes, target, range(len(self.shape)))

    @property
    def varied(self) -> list[int]:
        """The grid's dims that have several values."""
        return [dim for dim, size in enumerate(self.shape) if size > 1]

    @cached_property
    def order(self) -> np.ndarray:
        """The targets in reading order."""
        return np.ravel(reading_order(self.axes))
