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


def _share(result: xr.Dataset, steps: int) -> str:
    """Such as "5 of 170 rows (2.9%)"."""
    units = int(result.attrs["units"])
    return f"{steps:,} of {text.count(units, result.attrs['unit'])} ({text.percent(steps / units)})"


def _value(result: xr.Dataset, step: int) -> str:
    return text.rounded(result["value"].values[step], result["mcse_value"].values[step])


def is_settled(result: xr.Dataset) -> bool:
    """Whether the search found a crossing, or went as far as it might and found none."""
    if not math.isnan(result["count"].item()):
        return True
    return bool(result.sizes["step"] and result["reliable"].all())


def finding(result: xr.Dataset) -> str:
    """What the search found, in a sentence or two."""
    attrs, count, steps = result.attrs, result["count"].item(), result.sizes["step"]
    threshold, unit = f"{attrs['threshold']:g}", attrs["unit"]
    start = text.rounded(attrs["start"], attrs["mcse_start"])
    if not steps:
        return (
            f"With all the data, the {subject(result)} is {start}, which is within its Monte Carlo error of "
            f"{threshold}. So there is no conclusion for the loss of a {unit} to change."
        )
    if not math.isnan(count):
        count = int(count)
        removed = text.listed(names(result["removed"].values[:count]), 5)
        bound = f" That count is an upper bound: fewer {unit}s may do it too." if count > 1 else ""
        return (
            f"Leaving out {_share(result, count)} takes the {subject(result)} across {threshold}, from "
            f"{start} to {_value(result, count - 1)}: {removed}.{bound}"
        )
    if not is_settled(result):
        return (
            f"The search for {unit}s whose loss takes the {subject(result)} across {threshold} is "
            f"unreliable from step {np.argmin(result['reliable'].values) + 1}, and found none before that."
        )
    return (
        f"No set of {unit}s whose loss takes the {subject(result)} across {threshold} was found within "
        f"max_share = {attrs['max_share']:g}. Without the {_share(result, steps)} that the search chose, it "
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


def troubles(result: xr.Dataset) -> list[str]:
    """Why the first unreliable step is so, and whether any step was not probed."""
    rows, lines = frame(result), []
    failed = rows[~rows["reliable"].astype(bool)]
    if len(failed):
        lines.append(f"Step {failed['step'].iloc[0]} is unreliable. {failed['reason'].iloc[0]}")
    if text.NOT_PROBED in _verdicts(rows):
        lines.append(f"Not probed: {text.UNPROBED}.")
    return lines


def page(result: xr.Dataset) -> Page:
    """The finding, and the steps. Of a long search, the first and the last are shown."""
    rows = frame(result)
    remarks = [*troubles(result), *text.parts(result.attrs), *text.notes(result.attrs)]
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
