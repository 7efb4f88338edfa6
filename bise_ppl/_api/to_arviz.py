"""Handing a result or a run to ArviZ."""

from typing import Any

import numpy as np
import xarray as xr
from numpyro.infer import MCMC

from bise_ppl._api.reweight import reweight
from bise_ppl._errors import BiseError
from bise_ppl._result.elpd import elpd_data
from bise_ppl._runs.run import Run

# Where the weights are equal, up to this share of draws may repeat the draw before them. Such repeats are put
# down to rejected MCMC proposals, and not to resampling. The value is a judgement: NUTS repeats far fewer of
# its draws, and resampling for a target that cuts off part of the support repeats more.
_MOST_REPEATS = 0.25


def _has_resampled_repeats(result: xr.DataTree) -> bool:
    """Whether resampling repeated some target's draws. It keeps their order, so repeats are neighbours.

    `arviz.loo` takes the draws for independent ones in the tail of its weights. Even at a Kish size of 80%,
    repeats doubled the spread of its Pareto k, and at 4% they gave -1.2 where 0.44 is right.
    """
    is_repeat = xr.DataArray(True)
    for values in result["log_likelihood"].data_vars.values():
        own_dims = values.dims[values.dims.index("draw") + 1 :]
        is_repeat = is_repeat & (values.diff("draw") == 0).all(own_dims)
    share = is_repeat.mean("draw")
    has_equal_weights = "diagnostics" in result and result["diagnostics"].get("pareto_k") == -np.inf
    return bool((share > xr.where(has_equal_weights, _MOST_REPEATS, 0.0)).any())


def _for_arviz(result: xr.DataTree) -> xr.DataTree:
    if "log_likelihood" not in result.children or "draw" not in result["log_likelihood"].dims:
        return result
    if not _has_resampled_repeats(result):
        return result
    groups = {path.removeprefix("/") or "/": group for path, group in result.to_dict().items()}
    groups["resampled_log_likelihood"] = groups.pop("log_likelihood")
    return xr.DataTree.from_dict(groups)


def to_arviz(result: xr.DataTree | xr.Dataset | Run | MCMC, *, joint: bool = False) -> Any:
    """A result as the installed ArviZ reads it: a tree on 1.x, and an `InferenceData` on 0.22 and 0.23.

    ArviZ sees the equally weighted resample in `posterior`. For numbers to publish, prefer the result's own
    `summary`, which comes from the weights. Where the resample repeats draws, `arviz.loo` would misjudge its
    Pareto k, so `log_likelihood` is handed over as `resampled_log_likelihood`. Use `cross_validate` with the
    same change instead.

    Parameters
    ----------
    result
        A result of `reweight`, `sweep` or `expect`, or a run, which stands for its own posterior. Or a result
        of `cross_validate`, which becomes an `ELPDData` that `arviz.compare` takes beside ArviZ's own. There,
        an unreliable fold has a Pareto k of infinity, and the comparison warns of it. With a `horizon` over
        1, a comparison of our results alone widens their differences until `dse` allows for the overlap of
        the origins. That also draws the stacking weights towards equal ones.
    joint
        For a cross-validation: whether the observations are the folds, each scored by the joint density of
        its rows. That asks how well a whole new group is predicted.

    Examples
    --------
    >>> import arviz as az
    >>> result = bise.reweight(mcmc, {"tau_scale": 2.0})
    >>> list(az.summary(bise.to_arviz(result), var_names=["mu", "tau"]).index)
    ['mu', 'tau']
    """
    import arviz

    if not isinstance(joint, bool | np.bool_):
        raise BiseError(f"joint must be True or False, not {joint!r}.")
    if isinstance(result, xr.Dataset) and "elpd_i" in result:
        return elpd_data(result, joint=bool(joint))
    if joint:
        raise BiseError("joint=True is for a result of cross_validate.")
    if isinstance(result, Run | MCMC):
        result = reweight(result)
    if not isinstance(result, xr.DataTree):
        raise BiseError(
            "Expected a run, or a result of reweight, sweep, expect or cross_validate, not a "
            f"{type(result).__name__}."
        )
    result = _for_arviz(result)
    if not arviz.__version__.startswith("0."):
        return result
    groups = {name: group.to_dataset() for name, group in result.children.items()}
    return arviz.InferenceData(attrs=result.attrs, **groups)
