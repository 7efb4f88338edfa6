"""Reading the grid of a finished sweep."""

from dataclasses import dataclass

import numpy as np
import xarray as xr

from bise_ppl._errors import BiseError


def grid_of(result: object, caller: str) -> xr.DataArray:
    """A sweep's verdicts, whose dims and labels are its grid."""
    if not isinstance(result, xr.DataTree) or not {"summary", "diagnostics"} <= set(result.children):
        raise BiseError(
            f"{caller} takes the whole result of sweep() or expect(), not a {type(result).__name__}."
        )
    reliable = result["diagnostics"].to_dataset()["reliable"]
    if not reliable.ndim:
        raise BiseError(f"{caller} needs a grid, and this result has one target. Use sweep(runs, grid).")
    return reliable


def is_numeric(labels: xr.DataArray) -> bool:
    """Whether a grid dim's labels are its values."""
    return labels.dtype.kind in "fiu"


@dataclass(frozen=True)
class Scale:
    """A numeric dim's distinct finite `values`, rising, and their positions `index` in the result."""

    values: np.ndarray
    index: np.ndarray
    logarithmic: bool

    @classmethod
    def of(cls, labels: xr.DataArray) -> "Scale":
        """The scale, linear or logarithmic, on which the labels are the more evenly spaced."""
        values, index = np.unique(labels.values.astype(float), return_index=True)
        values, index = values[np.isfinite(values)], index[np.isfinite(values)]
        if len(values) < 3 or values[0] <= 0:
            return cls(values, index, False)
        linear, logarithmic = (np.std(np.log(np.diff(each))) for each in (values, np.log(values)))
        return cls(values, index, bool(logarithmic < linear))

    @property
    def points(self) -> np.ndarray:
        """The values on that scale, where curves are interpolated."""
        return np.log(self.values) if self.logarithmic else self.values

    def value(self, point: float) -> float:
        """A point of that scale in the setting's own units."""
        return float(np.exp(point) if self.logarithmic else point)
