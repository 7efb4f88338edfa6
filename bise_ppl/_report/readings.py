"""A "reading", which is a result of `tipping_point` or `empirical_bayes`, as a page or a table."""

import re
from collections.abc import Iterable

import numpy as np
import pandas as pd
import xarray as xr

from bise_ppl._report import frames, text
from bise_ppl._report.page import Page
from bise_ppl._report.tree import labels

# The formatted table shows these variables as one verdict.
_FLAGS = {"heavy_tailed": False, "probed": True}


def frame(result: xr.Dataset, like: str = "message") -> pd.DataFrame:
    """A table with a row for each entry of the variable `like`. Its labels are the first columns."""
    if result.dims:
        return result.to_dataframe(result[like].dims).reset_index()
    return pd.DataFrame({name: [result[name].item()] for name in result.variables})


def _rounded(rows: pd.DataFrame) -> pd.DataFrame:
    """A reading's rows as text. A number is rounded by its error or its interval, if it has either."""
    columns: dict[str, Iterable[str]] = {}
    for name in rows.columns.drop(["message", *_FLAGS], errors="ignore"):
        values, stem = rows[name].to_numpy(), re.sub("(^|_)(value|lower|upper)$", "", name)
        lower, upper = (f"{stem}_{end}".lstrip("_") for end in ("lower", "upper"))
        error = f"mcse_{name.removeprefix('mcse_')}"
        if values.dtype.kind != "f":
            columns[name] = labels(values)
        elif error in rows:
            columns[name] = frames.rounded(values, rows[error])
        elif lower in rows and upper in rows:
            # A bound lies about two standard errors from its estimate. The nearer bound is used, since the
            # other may be infinite.
            estimate = rows[stem or "value"]
            columns[name] = frames.rounded(
                values, np.fmin(estimate - rows[lower], rows[upper] - estimate) / 2
            )
        else:
            columns[name] = labels(values, digits=4)
    return pd.DataFrame(columns)


def _of_crossings(cells: pd.DataFrame, result: xr.Dataset) -> pd.DataFrame:
    """The formatted table for `tipping_point`: the quantity, the threshold, and where it is crossed."""
    attrs, interval = result.attrs, "[" + cells["lower"] + ", " + cells["upper"] + "]"
    places = cells.iloc[:, : list(cells).index("value")].rename(columns=lambda name: f"at {name}")
    return pd.DataFrame(
        {
            "quantity": f"{attrs['statistic']} of {attrs['var_name']}",
            "threshold": text.threshold(attrs),
            **places,
            f"{attrs['dim']} at crossing": cells["value"],
            f"{100 * attrs['prob']:g}% Monte Carlo interval": interval,
            "crossings": cells["crossings"],
        }
    )


def for_print(result: xr.Dataset) -> pd.DataFrame:
    """A reading's numbers. A verdict is added if any rests on a heavy tail, or was not probed."""
    rows = frame(result)
    cells = _of_crossings(_rounded(rows), result) if "threshold" in result.attrs else _rounded(rows)
    heavy, probed = (rows.get(name, default) for name, default in _FLAGS.items())
    verdicts = np.where(heavy, text.HEAVY_TAIL, text.verdicts(np.ones(len(rows)), probed))
    return cells if (verdicts == text.RELIABLE).all() else cells.assign(verdict=verdicts)


def page(result: xr.Dataset) -> Page:
    """Each reading's sentence."""
    rows, lines = frame(result), []
    places = {dim: labels(rows[dim].to_numpy()) for dim in result["message"].dims}
    for row, message in enumerate(rows["message"]):
        place = ", ".join(f"{dim} = {names[row]}" for dim, names in places.items())
        lines.append(f"At {place}: {message}" if place else message)
    return Page("", remarks=lines)
