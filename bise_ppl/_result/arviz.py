"""Handing a result to ArviZ."""

from typing import Any

import xarray as xr

from bise_ppl._errors import BiseError


def to_arviz(result: xr.DataTree) -> Any:
    """A result as the installed ArviZ reads it: the tree itself on 1.x, and an `InferenceData` on 0.23.

    ArviZ sees the equally weighted resample in `posterior`. For numbers to publish, prefer the result's own
    `summary`, which comes from the weights.

    Examples
    --------
    >>> import arviz as az
    >>> result = bise.reweight(mcmc, {"tau_scale": 2.0})
    >>> list(az.summary(bise.to_arviz(result), var_names=["mu", "tau"]).index)
    ['mu', 'tau']
    """
    import arviz

    if not isinstance(result, xr.DataTree):
        raise BiseError(f"Expected a result of reweight, sweep or expect, not a {type(result).__name__}.")
    if not arviz.__version__.startswith("0."):
        return result
    groups = {name: group.to_dataset() for name, group in result.children.items()}
    return arviz.InferenceData(attrs=result.attrs, **groups)
