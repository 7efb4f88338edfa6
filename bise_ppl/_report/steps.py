"""A result of `tipping_rows` as a page or a table."""

import math

import numpy as np
import pandas as pd
import xarray as xr

from bise_ppl._report import columns, text
from bise_ppl._report.page import Page
from bise_ppl._report.tree import names

MOST_ROWS = 15


def subject(result: xr.Dataset) -> str:
    """The statistic that was followed, such as "mean of effect"."""
    return f"{text.statistic(result.attrs['statistic'])} of {result.attrs['var_name']}"


def _share(result: xr.Dataset) -> str:
    """All that the search left out, such as "5 of 170 rows (2.9%)"."""
    attrs = result.attrs
    share = text.percent(attrs["share_of_rows"]) + ("" if attrs["unit"] == "row" else " of the rows")
    return f"{result.sizes['step']:,} of {text.count(int(attrs['units']), attrs['unit'])} ({share})"


def _value(result: xr.Dataset, step: int) -> str:
    return text.rounded(result["value"].values[step], result["mcse_value"].values[step])


def finding(result: xr.Dataset) -> str:
    """What the search found, in a sentence or two."""
    attrs, count = result.attrs, result["count"].item()
    threshold, unit = f"{attrs['threshold']:g}", attrs["unit"]
    start = text.rounded(attrs["start"], attrs["mcse_start"])
    if not math.isnan(count):
        count = int(count)
        removed = text.listed(names(result["removed"].values[:count]), 5)
        bound = f" That count is an upper bound: fewer {unit}s may do it too." if count > 1 else ""
        return (
            f"Leaving out {_share(result)} takes the {subject(result)} across {threshold}, from "
            f"{start} to {_value(result, count - 1)}: {removed}.{bound}"
        )
    if attrs["stopped"]:
        unknown = f"It is not known how few {unit}s take the {subject(result)} across {threshold}."
        return f"{unknown} {attrs['stopped']}"
    return (
        f"No set of {unit}s whose loss takes the {subject(result)} across {threshold} was found within "
        f"max_share = {attrs['max_share']:g}. Without the {_share(result)} that the search chose, it "
        f"goes from {start} to {_value(result, -1)}. The search is greedy, so such a set may still exist."
    )


def frame(result: xr.Dataset) -> pd.DataFrame:
    """A row for each step."""
    return result.drop_vars("count").to_dataframe().reset_index()


def _verdicts(rows: pd.DataFrame) -> np.ndarray:
    return text.verdicts(rows["reliable"], rows.get("probed", True))


def for_print(result: xr.Dataset) -> pd.DataFrame:
    """The steps as text, rounded by their errors."""
    rows = frame(result)
    cells = {name: names(rows[name].to_numpy()) for name in ("step", "removed")}
    cells[subject(result)] = list(map(text.rounded, rows["value"], rows["mcse_value"]))
    cells["MCSE"] = list(map(text.rounded, rows["mcse_value"], rows["mcse_value"]))
    return pd.DataFrame(cells | {"verdict": _verdicts(rows)})


def unprobed(result: xr.Dataset) -> list[str]:
    """A remark, if any step was not probed."""
    return [f"Not probed: {text.UNPROBED}."] if text.NOT_PROBED in _verdicts(frame(result)) else []


def page(result: xr.Dataset) -> Page:
    """The finding, and the steps. Of a long search, the first and the last are shown."""
    rows = frame(result)
    remarks = [*unprobed(result), *text.parts(result.attrs), *text.notes(result.attrs)]
    if rows.empty:
        return Page(finding(result), remarks=remarks)
    few = rows if len(rows) <= MOST_ROWS else pd.concat([rows.head(MOST_ROWS - 3), rows.tail(3)])
    table = [
        columns.numbers("step", map(str, few["step"])),
        columns.words("also left out", names(few["removed"].to_numpy())),
        columns.estimates(subject(result), few["value"], few["mcse_value"]),
        columns.verdicts(_verdicts(few)),
    ]
    footnotes = ["± is the Monte Carlo error"]
    if len(few) < len(rows):
        footnotes.insert(0, f"{len(few)} of {len(rows):,} steps; table() has them all")
    return Page(finding(result), [table], remarks, footnotes=footnotes)
