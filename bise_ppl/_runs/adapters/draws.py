"""Draws from any sampler as a recording."""

import os
from collections.abc import Hashable, Mapping

import narwhals.stable.v1 as nw
import numpy as np
import pandas as pd
import xarray as xr

from bise_ppl._errors import BiseError
from bise_ppl._model.execute import Spec
from bise_ppl._runs.adapters import frames, intake, labelled, statistics
from bise_ppl._runs.adapters.recording import Recording


def _has_named_dims(value: object) -> bool:
    return isinstance(value, xr.DataArray) and {"chain", "draw"} <= set(value.dims)


def _of_arrays(spec: Spec, draws: Mapping[Hashable, np.ndarray]) -> Recording:
    arrays = {str(name): value for name, value in draws.items()}
    traced = intake.trace_sites(spec, arrays)
    sites = frames.gather(traced, arrays) if any(name.endswith("]") for name in arrays) else arrays
    chains, length = next(iter(intake.latent_draws(traced, sites).values())).shape[:2]
    named = {
        name: intake.as_array(name, value) for name, value in arrays.items() if statistics.is_statistic(name)
    }
    # A statistic has one value for each draw, by chain or with the chains end to end.
    shapes = [(chains, length), (chains, length, 1), (chains * length,)]
    columns = {name: value.reshape(chains, length) for name, value in named.items() if value.shape in shapes}
    return Recording(spec, sites, "draws", diverging=statistics.read(columns, traced))


def record(spec: Spec, draws: object) -> Recording:
    """`draws` as arrays by site. Where they have named dims or columns, the names give the order."""
    if isinstance(draws, pd.DataFrame):
        return frames.record(spec, draws)
    if isinstance(draws, xr.DataTree | xr.Dataset):
        return labelled.record(spec, draws, {}, {})
    if isinstance(draws, Mapping):
        if isinstance(draws.get("posterior"), xr.Dataset):
            return labelled.record(spec, draws, {}, {})
        if draws and all(map(_has_named_dims, draws.values())):
            return labelled.record(spec, xr.Dataset(draws), {}, {})
        return _of_arrays(spec, draws)
    if isinstance(draws, str | os.PathLike):
        raise BiseError(
            "The draws must be arrays or a data frame, not a path. Give a netCDF file to Run.from_arviz. "
            f"Read any other CSV file with pandas.read_csv(path). {labelled.READ_CMDSTAN}"
        )
    table = nw.from_native(draws, pass_through=True)
    if isinstance(table, nw.DataFrame):
        return frames.record(spec, frames.as_pandas(table))
    way_out = " Call its collect() first." if isinstance(table, nw.LazyFrame) else ""
    raise BiseError(
        f"The draws must map each site to an array or be a data frame, not a {type(draws).__name__}.{way_out}"
    )
