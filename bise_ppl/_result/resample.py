"""Keeps `arviz.loo` from a resample that repeats draws.

It takes the draws for independent ones in the tail of its weights. Even at a Kish size of 80%, repeats
doubled the spread of its Pareto k, and at 4% they gave -1.2 where 0.44 is right.
"""

import numpy as np
import xarray as xr

# Where the weights are equal, up to this share of draws may repeat the draw before them. Such repeats are put
# down to rejected MCMC proposals, and not to resampling. The value is a judgement: NUTS repeats far fewer of
# its draws, and resampling for a target that cuts off part of the support repeats more.
_MOST_REPEATS = 0.25


def _has_resampled_repeats(result: xr.DataTree) -> bool:
    """Whether resampling repeated some target's draws. It keeps their order, so repeats are neighbours."""
    is_repeat = xr.DataArray(True)
    for values in result["log_likelihood"].data_vars.values():
        own_dims = values.dims[values.dims.index("draw") + 1 :]
        is_same = values.variable.isel(draw=slice(1, None)) == values.variable.isel(draw=slice(-1))
        is_repeat = is_repeat & is_same.all(own_dims)
    share = is_repeat.mean("draw")
    has_equal_weights = "diagnostics" in result and result["diagnostics"].get("pareto_k") == -np.inf
    return bool((share > xr.where(has_equal_weights, _MOST_REPEATS, 0.0)).any())


def guarded(result: xr.DataTree) -> xr.DataTree:
    """A result whose `log_likelihood`, if it repeats draws, has the dim `resampled_draw` in place of `draw`.

    The values can be read as before, but ArviZ finds no draws there, and raises.
    """
    if "log_likelihood" not in result.children or "draw" not in result["log_likelihood"].dims:
        return result
    if not _has_resampled_repeats(result):
        return result
    renamed = result.copy()
    renamed["log_likelihood"] = result["log_likelihood"].to_dataset().rename(draw="resampled_draw")
    return renamed
