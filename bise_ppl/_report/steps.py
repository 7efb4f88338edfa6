"""A result of `tipping_rows` as a page or a table."""

import math

import pandas as pd
import xarray as xr

from bise_ppl._report import columns, frames, text
from bise_ppl._report.page import Page
from bise_ppl._report.tree import names

MOST_ROWS = 15


def subject(result: xr.Dataset) -> str:
    """The statistic that was followed, such as "mean of effect"."""
    return f"{text.statistic(result.attrs['statistic'])} of {result.attrs['var_name']}"


def _share(result: xr.Dataset) -> str:
    """How much of the data the search left out, such as "5 of 170 rows (2.9%)"."""
    attrs = result.attrs
    share = text.percent(attrs["share_of_rows"]) + ("" if attrs["unit"] == "row" else " of the rows")
    return f"{result.sizes['step']:,} of {text.count(int(attrs['units']), attrs['unit'])} ({share})"


def _value(result: xr.Dataset, step: int) -> str:
    return text.rounded(result["value"].values[step], result["mcse_value"].values[step])


def finding(result: xr.Dataset) -> str:
    """What the search found, in a sentence or two."""
    attrs, count = result.attrs, result["count"].item()
    threshold, unit = text.threshold(attrs), attrs["unit"]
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


def for_print(result: xr.Dataset) -> pd.DataFrame:
    """The steps as text, rounded by their errors."""
    rows = frame(result)
    labels = {name: names(rows[name].to_numpy()) for name in ("step", "removed")}
    return frames.one_estimate(labels, rows, "value").rename(columns={"value": subject(result)})


def page(result: xr.Dataset) -> Page:
    """The finding, and a table of the steps. A long search shows only its first and last steps."""
    rows = frame(result)
    remarks = [*text.unprobed(text.verdicts_of(rows)), *text.parts(result.attrs), *text.notes(result.attrs)]
    if rows.empty:
        return Page(finding(result), remarks=remarks)
    few = rows if len(rows) <= MOST_ROWS else pd.concat([rows.head(MOST_ROWS - 3), rows.tail(3)])
    table = [
        columns.numbers("step", map(str, few["step"])),
        columns.words("also left out", names(few["removed"].to_numpy())),
        columns.estimates(subject(result), few["value"], few["mcse_value"]),
        columns.verdicts(text.verdicts_of(few)),
    ]
    footnotes = [*text.left_out(steps=(len(few), len(rows))), "± is the Monte Carlo error"]
    return Page(finding(result), [table], remarks, footnotes=footnotes)
