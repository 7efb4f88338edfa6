"""Handing a result or a run to ArviZ."""

from typing import Any

import numpy as np
import xarray as xr
from numpyro.infer import MCMC

from bise_ppl._api.reweight import reweight
from bise_ppl._errors import BiseError
from bise_ppl._result.elpd import elpd_data
from bise_ppl._result.resample import guarded
from bise_ppl._runs.run import Run


def to_arviz(result: xr.DataTree | xr.Dataset | Run | MCMC, *, joint: bool = False) -> Any:
    """A result as the installed ArviZ reads it: a tree on 1.x, and an `InferenceData` on 0.22 and 0.23.

    ArviZ sees the equally weighted resample in `posterior`. For numbers to publish, prefer the result's own
    `summary`, which comes from the weights. Where the resample repeats draws, `arviz.loo` would misjudge its
    Pareto k, so it raises: `log_likelihood` then has the dim `resampled_draw`. Use `cross_validate` with the
    same change instead.

    Parameters
    ----------
    result
        A result of `reweight`, `sweep` or `expect`, or a run, which stands for its own posterior. Or a result
        of `cross_validate`, which becomes an `ELPDData` that `arviz.compare` takes beside ArviZ's own. There,
        an unreliable fold has a Pareto k of infinity, and the comparison warns of it. With a `horizon` over
        1, neighbouring forecasts share rows, so their scores are correlated. If all the compared results come
        from `cross_validate`, their pointwise differences are spread out until `dse` allows for that, which
        also makes the stacking weights more equal. If any is ArviZ's own, the comparison warns instead.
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
    # Keep `arviz.loo` from repeated draws. New results have this guard, but those that an earlier release
    # stored do not.
    result = guarded(result)
    if not arviz.__version__.startswith("0."):
        return result
    groups = {name: group.to_dataset() for name, group in result.children.items()}
    return arviz.InferenceData(attrs=result.attrs, **groups)
