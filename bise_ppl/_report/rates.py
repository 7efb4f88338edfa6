"""A result of `success_rate` as a page or a table."""

import numpy as np
import pandas as pd
import xarray as xr

from bise_ppl._report import columns, frames, readings, text
from bise_ppl._report.page import Page
from bise_ppl._report.tree import labels

MOST_ROWS = 30


def success(result: xr.Dataset) -> str:
    """What counts as a success, such as "the mean of effect is over 0"."""
    attrs = result.attrs
    return f"the {text.statistic(attrs['statistic'])} of {attrs['var_name']} is over {text.threshold(attrs)}"


def frame(result: xr.Dataset) -> pd.DataFrame:
    """A row for each rate."""
    return readings.frame(result, like="rate")


def for_print(result: xr.Dataset) -> pd.DataFrame:
    """The rates as text, rounded by their errors."""
    rows = frame(result)
    places = {str(dim): labels(rows[dim].to_numpy()) for dim in result["rate"].dims}
    return frames.one_estimate(places, rows, "rate")


def page(result: xr.Dataset) -> Page:
    """The rates with their errors. If there are too many to show, the unreliable ones have priority."""
    rows = frame(result)
    verdicts = text.verdicts_of(rows)
    shown = np.sort(np.argsort(rows["reliable"].to_numpy(), kind="stable")[:MOST_ROWS])
    few = rows.iloc[shown]
    table = [
        *(columns.words(str(dim), labels(few[dim].to_numpy())) for dim in result["rate"].dims),
        columns.estimates("rate ± mcse", few["rate"], few["mcse_rate"]),
        columns.verdicts(verdicts[shown]),
    ]
    key = "mcse counts both the number of data sets and each decision's Monte Carlo error"
    footnotes = [*text.left_out(rates=(len(few), len(rows))), key]
    reasons = [reason for reason in dict.fromkeys(rows["reason"]) if reason][: text.MOST_REASONS]
    failed = int((~rows["reliable"]).sum())
    advice = f"Do not use the {text.count(failed, 'unreliable rate')}." if failed else ""
    heading = f"The share of targets in which {success(result)}:"
    return Page(heading, [table], [*reasons, *text.unprobed(verdicts)], advice, footnotes)
