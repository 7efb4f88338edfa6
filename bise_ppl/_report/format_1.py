"""The verdicts of results that were stored in format 1, which has no `faults`, `remedy` or `route`.

This is the only code that reads a verdict from our own English. Those sentences can no longer change.
"""

import re

import numpy as np
import xarray as xr


def _fault(reason: str) -> str:
    """The first fault's words without their particulars, which serve as its code."""
    return re.split(r" \(|[;,] |\. ", reason)[0]


def _remedy(reason: str) -> str:
    """The last sentence, if there are several."""
    trouble, _, remedy = reason.removesuffix(".").rpartition(". ")
    return remedy if trouble else ""


def verdict_fields(diagnostics: xr.Dataset) -> dict[str, np.ndarray]:
    """What reports need of the fields that `diagnostics` lacks."""
    reasons = diagnostics["reason"].values
    return {
        "faults": np.vectorize(_fault, otypes=[object])(reasons),
        "remedy": np.vectorize(_remedy, otypes=[object])(reasons),
        "route": np.where(diagnostics["moment_matched"].values, "moment_match", "weights"),
    }
