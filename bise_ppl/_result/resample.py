"""Stops `arviz.loo` from being used on a resample that repeats draws.

`loo` fits the tail of its weights as if the draws were independent. Even when the Kish effective size was 80%
of the draws, repeats doubled the spread of its Pareto k. At 4%, k came out as -1.2 where 0.44 is right.
"""

import numpy as np
import xarray as xr

# A target is a run's own posterior if its log κ against that run is 0, up to this rounding error.
_SAME_POSTERIOR = 1e-6


def _has_resampled_repeats(result: xr.DataTree) -> bool:
    """Whether resampling repeated some target's draws. It keeps their order, so repeats are neighbours."""
    is_repeat = xr.DataArray(True)
    for values in result["log_likelihood"].data_vars.values():
        own_dims = values.dims[values.dims.index("draw") + 1 :]
        is_same = values.variable.isel(draw=slice(1, None)) == values.variable.isel(draw=slice(-1))
        is_repeat = is_repeat & is_same.all(own_dims)
    has_repeats = is_repeat.any("draw")
    if "diagnostics" in result:
        # A run's own posterior is not resampled, so its repeats are the proposals that its sampler rejected.
        diagnostics = result["diagnostics"]
        is_near = diagnostics["log_kappa"] < _SAME_POSTERIOR
        is_a_run = is_near.any(list(is_near.dims)[-1:]) & (diagnostics["route"] == "weights")
        has_equal_weights = diagnostics["pareto_k"] == -np.inf
        has_repeats = has_repeats & ~(is_a_run & has_equal_weights)
    return bool(has_repeats.any())


def guarded(result: xr.DataTree) -> xr.DataTree:
    """A result whose `log_likelihood`, if it repeats draws, has the dim `resampled_draw` in place of `draw`.

    The values can be read as before, but ArviZ finds no draws there, and raises.
    """
    group = result.children.get("log_likelihood")
    if group is None or not group.data_vars or "draw" not in group.dims or not _has_resampled_repeats(result):
        return result
    renamed = result.copy()
    renamed["log_likelihood"] = group.to_dataset().rename(draw="resampled_draw")
    return renamed
