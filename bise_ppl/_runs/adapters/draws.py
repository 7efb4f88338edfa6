"""Draws from any sampler as a recording."""

from collections.abc import Mapping
from typing import Any

import pandas as pd
import xarray as xr

from bise_ppl._model.execute import Spec
from bise_ppl._runs.adapters import frames, intake, labelled
from bise_ppl._runs.adapters.recording import Recording


def _has_named_dims(value: Any) -> bool:
    return isinstance(value, xr.DataArray) and {"chain", "draw"} <= set(value.dims)


def record(spec: Spec, draws: Any, check: bool) -> Recording:
    """`draws` as arrays by site. Where they have named dims or columns, the names give the order."""
    if isinstance(draws, pd.DataFrame):
        return frames.record(spec, draws, check)
    if isinstance(draws, xr.DataTree | xr.Dataset):
        return labelled.record(spec, draws, {}, {}, check)
    if isinstance(draws, Mapping) and draws and all(map(_has_named_dims, draws.values())):
        return labelled.record(spec, xr.Dataset(draws), {}, {}, check)
    if isinstance(draws, Mapping) and any(str(name).endswith("]") for name in draws):
        draws = frames.gather(
            intake.trace_sites(spec, draws), {str(name): value for name, value in draws.items()}
        )
    return Recording(spec, draws, "draws", check=check)
