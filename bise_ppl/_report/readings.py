"""What `tipping_point` or `empirical_bayes` read off a sweep, as text or as a table."""

import pandas as pd
import xarray as xr

from bise_ppl._errors import BiseError
from bise_ppl._report.page import Page
from bise_ppl._result.quantities import Names


def is_reading(result: xr.Dataset) -> bool:
    """Whether a result has a sentence. A site may be called "message" too, but holds numbers."""
    return "message" in result.data_vars and result["message"].dtype.kind in "OU"


def frame(result: xr.Dataset, var_names: Names | None) -> pd.DataFrame:
    """A row for each reading, after the labels that tell it from the others."""
    if var_names is not None:
        raise BiseError("This result has no quantities to choose from. Leave out var_names.")
    if result.dims:
        return result.to_dataframe(result["message"].dims).reset_index()
    return pd.DataFrame({name: [result[name].item()] for name in result.variables})


def page(result: xr.Dataset, var_names: Names | None) -> Page:
    """Each reading's sentence."""
    lines = []
    for row in frame(result, var_names).to_dict("records"):
        place = ", ".join(f"{dim} = {row[dim]}" for dim in result["message"].dims)
        lines.append(f"At {place}: {row['message']}" if place else row["message"])
    return Page("", [], lines, "")
