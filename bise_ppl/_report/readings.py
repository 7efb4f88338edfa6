"""What `tipping_point` or `empirical_bayes` read off a sweep, as text or as a table."""

import pandas as pd
import xarray as xr

from bise_ppl._report.page import Page


def frame(result: xr.Dataset, like: str = "message") -> pd.DataFrame:
    """A row for each entry of the variable `like`, after the labels that tell it from the others."""
    if result.dims:
        return result.to_dataframe(result[like].dims).reset_index()
    return pd.DataFrame({name: [result[name].item()] for name in result.variables})


def page(result: xr.Dataset) -> Page:
    """Each reading's sentence."""
    lines = []
    for row in frame(result).to_dict("records"):
        place = ", ".join(f"{dim} = {row[dim]}" for dim in result["message"].dims)
        lines.append(f"At {place}: {row['message']}" if place else row["message"])
    return Page("", remarks=lines)
