"""Reading a finished sweep: its grid, and one statistic over that grid."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import xarray as xr

from bise_ppl._errors import BiseError, unknown_name
from bise_ppl._result.labels import legal
from bise_ppl._result.quantities import Sites, unknown_statistic
from bise_ppl.core.curves import is_geometric

# The messages of `tipping_point` and `empirical_bayes` end with this if they use unprobed targets.
NOT_PROBED = "Not probed: the probe did not look for mass that no draw reached."


def axis_of(grid: xr.DataArray, dim: str, among: Sequence[str], kind: str) -> int:
    """The position in `grid` of the dim that the user calls `dim`. It must be `among` those of a `kind`."""
    # If a variable has the same name as a dim, the result adds an underscore to the dim. So try both.
    for name in (legal(str(dim)), f"{legal(str(dim))}_"):
        if name in among:
            return grid.dims.index(name)
    raise unknown_name(kind, str(dim), among)


def grid_of(result: object, caller: str) -> xr.DataArray:
    """A sweep's array `reliable`, whose dims and labels give its grid. Any other result is refused."""
    if not isinstance(result, xr.DataTree) or not {"summary", "diagnostics"} <= set(result.children):
        raise BiseError(
            f"{caller} takes the whole result of sweep() or expect(), not a {type(result).__name__}."
        )
    reliable = result["diagnostics"].to_dataset()["reliable"]
    if not reliable.ndim:
        raise BiseError(f"{caller} needs a grid, and this result has one target. Use sweep(runs, grid).")
    return reliable


def is_numeric(labels: xr.DataArray) -> bool:
    """Whether a grid dim's labels are numbers."""
    return labels.dtype.kind in "fiu"


@dataclass(frozen=True)
class Scale:
    """A numeric dim's distinct finite `values` in ascending order, and their positions `index` on the dim."""

    values: np.ndarray
    index: np.ndarray
    logarithmic: bool

    @classmethod
    def of(cls, labels: xr.DataArray) -> "Scale":
        """The scale, linear or logarithmic, on which the labels are the more evenly spaced."""
        values, index = np.unique(labels.values.astype(float), return_index=True)
        values, index = values[np.isfinite(values)], index[np.isfinite(values)]
        return cls(values, index, is_geometric(values))

    @property
    def points(self) -> np.ndarray:
        """The values, or their logs if the scale is logarithmic. Curves are interpolated in these."""
        return np.log(self.values) if self.logarithmic else self.values

    def value(self, point: float) -> float:
        """Convert a point back to the setting's own units. This is the inverse of `points`."""
        return float(np.exp(point) if self.logarithmic else point)


@dataclass(frozen=True)
class SweptStatistic:
    """One statistic of a site or an element, at every target of a sweep.

    `values` has the grid's dims and then the site's own, and the other arrays have its shape. They are
    matched by position, because each group of a result may have renamed a dim that clashes with a variable.
    """

    values: xr.DataArray
    errors: np.ndarray
    # A heavy tail invalidates the error of a mean or an sd, but not the error of a quantile.
    heavy_tailed: np.ndarray
    # This is false if the statistic is a shift from the sweep's base target, and that base is unreliable.
    base_reliable: bool

    @classmethod
    def of(cls, result: xr.DataTree, var_name: str, statistic: str) -> "SweptStatistic":
        """Read any statistic that has a Monte Carlo error, from the group `summary` or `shift`."""
        diagnostics = result["diagnostics"].dataset
        rank, known = diagnostics["reliable"].ndim, dict[str, xr.DataArray]()
        for group in ("summary", "shift"):
            if group in result.children:
                site = Sites(result[group].to_dataset(), rank + 1).array(var_name)
                dim = site.dims[rank]
                known |= {str(name): site.sel({dim: name}, drop=True) for name in site[dim].values}
        choices = [name for name in known if f"mcse_{name}" in known]
        if not isinstance(statistic, str) or statistic not in choices:
            raise unknown_statistic(statistic, choices)
        heavy_tailed = (known["heavy_tailed"].values == 1) & (not statistic.startswith("q"))
        base_reliable = not statistic.endswith("shift") or bool(diagnostics["base_reliable"].all())
        return cls(known[statistic], known[f"mcse_{statistic}"].values, heavy_tailed, base_reliable)

    def spread(self, by_target: np.ndarray) -> np.ndarray:
        """An array over the grid, repeated for each element of the site."""
        own_axes = (1,) * (self.values.ndim - by_target.ndim)
        return np.broadcast_to(by_target.reshape(by_target.shape + own_axes), self.values.shape)

    def reduce(self, axes: Sequence[int], read: Callable[..., NamedTuple], *arrays: np.ndarray) -> xr.Dataset:
        """Apply `read` along `axes`, once for each combination of the other dims.

        `read` gets one vector from each of `arrays`. Each field that it returns becomes a variable of the
        Dataset.
        """
        rest = self.values.isel({self.values.dims[axis]: 0 for axis in axes}, drop=True)
        vectors = [np.moveaxis(each, axes, range(-len(axes), 0)).reshape(rest.size, -1) for each in arrays]
        rows = [read(*each) for each in zip(*vectors, strict=True)]
        names = rows[0]._fields
        rest = rest.rename({name: f"{name}_" for name in names if name in rest.coords})
        variables = {
            name: (rest.dims, np.reshape(column, rest.shape))
            for name, column in zip(names, zip(*rows, strict=True), strict=True)
        }
        return xr.Dataset(variables, rest.coords)
