"""Handing a result to ArviZ."""

from typing import Any

import xarray as xr

from bise_ppl._errors import BiseError

# The largest Pareto k that the verdict ever passes.
_GOOD_K = 0.7


def _by_fold(result: xr.Dataset) -> xr.Dataset:
    """A cross-validation in which each fold is one observation, scored by the joint density of its rows."""
    scores = result["elpd_fold"].values
    return result.drop_dims("observation").assign(
        elpd_i=xr.DataArray(scores, {"observation": result["fold"].values}),
        fold_of=("observation", result["fold"].values),
        elpd=scores.sum(),
        se=len(scores) ** 0.5 * scores.std(),
        # It would take the joint densities under the whole posterior.
        p=float("nan"),
    )


def _elpd_data(result: xr.Dataset, arviz: Any) -> Any:
    """A cross-validation as the `ELPDData` of the installed ArviZ."""
    elpd, se, p = (float(result[name]) for name in ("elpd", "se", "p"))
    scores, attrs = result["elpd_i"].copy(), result.attrs
    shapes = scores.copy(data=result["pareto_k"].sel(fold=result["fold_of"].values).values).rename("pareto_k")
    counts = {
        "n_samples": int(attrs["draws"]),
        "n_data_points": scores.size,
        "warning": not result["reliable"].all(),
    }
    entries: dict[str, Any]
    if arviz.__version__.startswith("0."):
        # ArviZ 0.x knows no other kind than "loo", and prints the first entries by their position.
        entries = {"elpd_loo": elpd, "se": se, "p_loo": p, **counts, "loo_i": scores.rename("loo_i")}
        entries |= {"pareto_k": shapes, "scale": "log", "good_k": _GOOD_K}
        return arviz.ELPDData(list(entries.values()), list(entries))
    from arviz_stats import utils

    entries = {"elpd": elpd, "se": se, "p": p, **counts, "elpd_i": scores}
    entries |= {"pareto_k": shapes, "scale": "log", "good_k": _GOOD_K}
    if not hasattr(utils, "ELPDDataLOO"):
        # Before arviz-stats 1.3, one class served every kind.
        kind = {"loo": "loo", "folds": "loo_kfold", "future": "lfo_cv"}[attrs["kind"]]
        entries |= {"kind": kind, "n_folds": result.sizes["fold"]}
        return utils.ELPDData(**entries)
    if attrs["kind"] == "loo":
        return utils.ELPDDataLOO(**entries)
    if attrs["kind"] == "folds":
        return utils.ELPDDataLOOKFold(**entries, n_folds=result.sizes["fold"])
    entries |= {"forecast_horizon": int(attrs["horizon"]), "min_observations": int(attrs["future"])}
    return utils.ELPDDataLFO(**entries, refits=result["fold"].values[:0], n_refits=0)


def to_arviz(result: xr.DataTree | xr.Dataset, *, joint: bool = False) -> Any:
    """A result as the installed ArviZ reads it: the tree itself on 1.x, and an `InferenceData` on 0.23.

    ArviZ sees the equally weighted resample in `posterior`. For numbers to publish, prefer the result's own
    `summary`, which comes from the weights. The resample repeats draws, which can make the Pareto k of
    `arviz.loo` NaN or wrong. Use `cross_validate` with the same change instead: its result becomes an
    `ELPDData`, which `arviz.compare` takes beside ArviZ's own. With `joint=True` its observations are the
    folds, each scored by the joint density of its rows, which asks how well a whole new group is predicted.

    Examples
    --------
    >>> import arviz as az
    >>> result = bise.reweight(mcmc, {"tau_scale": 2.0})
    >>> list(az.summary(bise.to_arviz(result), var_names=["mu", "tau"]).index)
    ['mu', 'tau']
    """
    import arviz

    if isinstance(result, xr.Dataset) and "elpd_i" in result:
        return _elpd_data(_by_fold(result) if joint and result.attrs["kind"] == "folds" else result, arviz)
    if joint:
        raise BiseError("joint=True is for a result of cross_validate.")
    if not isinstance(result, xr.DataTree):
        raise BiseError(
            f"Expected a result of reweight, sweep, expect or cross_validate, not a {type(result).__name__}."
        )
    if not arviz.__version__.startswith("0."):
        return result
    groups = {name: group.to_dataset() for name, group in result.children.items()}
    return arviz.InferenceData(attrs=result.attrs, **groups)
