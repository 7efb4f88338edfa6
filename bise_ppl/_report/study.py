"""A Dataset from `sensitivity`, `derivatives` or `influence`, read by position."""

from typing import Any

import numpy as np
import xarray as xr

from bise_ppl._errors import BiseError
from bise_ppl._report.text import UNPROBED
from bise_ppl._result.quantities import Quantity, Sites, stacked

# For each kind of row, how many dims come before a site's own.
_LEADING = {"component": 1, "setting": 2, "observation": 2}


class Study:
    """Rows of one `kind`: components, settings or observations."""

    def __init__(self, result: Any) -> None:
        variables = list(result.data_vars.values()) if isinstance(result, xr.Dataset) else []
        dims = [str(dim) for dim in variables[0].dims] if variables else []
        self.kind = dims[0].rstrip("_") if dims else ""
        leading = _LEADING.get(self.kind, 0)
        if not leading or [dim.rstrip("_") for dim in dims[1:leading]] != ["statistic"][: leading - 1]:
            raise BiseError(
                "Expected a result of sensitivity(), derivatives() or influence() with all its dims, not "
                f"this {type(result).__name__}. Of a tree, pass the whole and not one group."
            )
        self.data, self.dims = result, dims[:leading]
        self.names = result[dims[0]].values.astype(str)
        self.sites = Sites(result, leading)

    @property
    def columns(self) -> dict[str, np.ndarray]:
        """The coordinates that describe rows, by their plain names."""
        return {
            str(name).rstrip("_"): np.broadcast_to(coordinate.values, len(self.names))
            for name, coordinate in self.data.coords.items()
            if name not in self.data.dims
            and coordinate.dims in ((), (self.dims[0],))
            and "_diagnosis" not in str(name)
        }

    @property
    def remarks(self) -> list[str]:
        """What is worth knowing about the target, whatever its verdict."""
        lines = [f"Note: {note}."] if (note := self.data.attrs.get("note")) else []
        return lines if np.all(self.columns.get("probed", True)) else [*lines, f"Not probed: {UNPROBED}."]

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

    def statistics(self, quantities: list[Quantity]) -> dict[str, np.ndarray]:
        """Each statistic of a derivative, `(row, quantity)`."""
        values = stacked(self.data, quantities)
        return {str(name): values[:, at] for at, name in enumerate(self.data[self.dims[1]].values)}

    def ranking(self, quantities: list[Quantity]) -> tuple[np.ndarray, list[Quantity], dict[str, np.ndarray]]:
        """The rows, most important first, with the quantity that each moves most and its statistics."""
        statistics = self.statistics(quantities)
        size = np.nan_to_num(np.abs(statistics["standardized"]), nan=-1.0)
        order = np.argsort(-size.max(axis=1), kind="stable")
        most = size.argmax(axis=1)[order]
        moved = [quantities[at] for at in most]
        return order, moved, {name: each[order, most] for name, each in statistics.items()}
