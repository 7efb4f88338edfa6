"""The check that the targets of a finished sweep have evidences that can be compared."""

import numpy as np
import xarray as xr

from bise_ppl._errors import BiseError
from bise_ppl._targets import comparable

UNRECORDED = (
    "this result was stored by a release that did not record whether its targets have the same data and "
    "normalised priors"
)


def _is_reweighted(diagnostics: xr.Dataset, dim: str) -> bool:
    """Whether a dim of the sweep varies the weights of the rows, or a power on some density.

    An ordinary setting's name may also end in "_power". So such a dim counts as a power only if some run has
    the value 1 on it.
    """
    is_power = dim.endswith("_power") and np.any(diagnostics.get(f"run_{dim}", np.nan) == 1)
    return dim == "replicate" or bool(is_power)


def check_comparable(diagnostics: xr.Dataset, dims: list[str], caller: str) -> bool:
    """Refuse a sweep whose targets' evidence cannot be compared along `dims`.

    Returns False for an older result that did not record what this check needs. Only the names of its dims
    can then be checked.
    """
    is_recorded = comparable.FIELD in diagnostics.data_vars
    if is_recorded:
        keys = diagnostics[comparable.FIELD].transpose(..., *dims).values
        by_place = keys.reshape(-1, np.prod([diagnostics.sizes[dim] for dim in dims], dtype=int))
        obstacle = next(filter(None, map(comparable.obstacle, by_place)), "")
    else:
        is_reweighted = any(_is_reweighted(diagnostics, dim) for dim in dims)
        obstacle = "have different powers or row weights, so they are not normalised" if is_reweighted else ""
    if obstacle:
        raise BiseError(
            f"{caller} has no evidence to compare, since the targets along {', '.join(map(repr, dims))} "
            f"{obstacle}. Sweep proper priors or models of the same data, or select such targets with "
            'result.sel(). diagnostics["log_evidence_ratio"] is the plain ratio of their constants.'
        )
    return is_recorded
