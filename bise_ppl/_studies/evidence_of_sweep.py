"""The evidence in a finished sweep, for the calls that compare its targets."""

import numpy as np
import xarray as xr

from bise_ppl._errors import BiseError
from bise_ppl._targets import comparable

UNRECORDED = (
    "this result was stored by a release that did not record whether its targets have the same data and "
    "normalised priors"
)


def _is_reweighted(diagnostics: xr.Dataset, dim: str) -> bool:
    """Whether a dim varies row weights or powers.

    An ordinary setting's name may also end in "_power", so a dim counts as a power only if a run lies at 1 on
    it.
    """
    is_power = dim.endswith("_power") and np.any(diagnostics.get(f"run_{dim}", np.nan) == 1)
    return dim == "replicate" or bool(is_power)


def check_comparable(diagnostics: xr.Dataset, dims: list[str], caller: str) -> bool:
    """Refuse a sweep whose targets' evidence cannot be compared along `dims`.

    Returns whether the result recorded what this check needs, which older results did not.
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
