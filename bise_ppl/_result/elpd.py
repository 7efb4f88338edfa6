"""A cross-validation as ArviZ's `ELPDData`, in a form from which `arviz.compare` gets right answers.

`arviz.compare` subtracts pointwise scores without flattening them, exponentiates them without an offset, and
treats them as independent. The remedy for each depends on the other models in the comparison. `compare` makes
deep copies of its arguments, so `_Scores.__deepcopy__` looks up those models, and returns adjusted scores.

ArviZ promises none of that, and offers no other hook. So `_compare_adapts` checks it against a known answer.
"""

import functools
import inspect
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from bise_ppl._errors import warn_unreliable
from bise_ppl.core.scores import sampling_error

# This is the largest Pareto k that the verdict ever accepts. ArviZ is given it as `good_k`.
_GOOD_K = 0.7
# Scores larger than this in size are shifted before a comparison. Stacking exponentiates the scores in
# float64, whose range ends near exp(±708), and then divides by mixtures of the results.
_LARGEST_SCORE = 300.0


class _Scores(xr.DataArray):
    """Pointwise scores. Their attrs hold the `horizon`, and how many folds are `unreliable`."""

    __slots__ = ()

    # The copy that `az.compare` gets is a plain DataArray, which breaks the base class's promise of `Self`.
    def __deepcopy__(self, memo: dict[int, Any] | None = None) -> xr.DataArray:  # type: ignore[override]
        arguments = _arguments_of_compare()
        if "compare_dict" not in arguments:
            return super().__deepcopy__(memo)
        scores = {name: _scores_of(model, self.size) for name, model in arguments["compare_dict"].items()}
        name = next((name for name, own in scores.items() if own is self), None)
        # Arithmetic on the scores keeps their class but may drop their attrs, so "unreliable" may be missing.
        if self.attrs.get("unreliable"):
            warn_unreliable(
                f"The elpd of {name!r} is unreliable, in {self.attrs['unreliable']} of its folds, and so is "
                "this comparison. report() of its cross-validation says why."
            )
        if all(isinstance(each, _Scores) for each in scores.values()):
            return _among_ours(self, {name: each.values for name, each in scores.items()}, arguments)
        if self.attrs.get("horizon", 1) > 1:
            warn_unreliable(
                f"The forecasts of {name!r} overlap. Beside a score of ArviZ's own, dse is too small, as "
                "it does not allow for that. Score every model with cross_validate."
            )
        return xr.DataArray(
            self.values.reshape(max((each.shape for each in scores.values()), key=len)).copy()
        )


def _arguments_of_compare() -> Mapping[str, Any]:
    """The arguments of `arviz.compare`, if it is among the callers."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "compare" and frame.f_globals["__name__"].startswith("arviz"):
            return frame.f_locals
        frame = frame.f_back
    return {}


def _scores_of(model: Any, size: int) -> xr.DataArray:
    """A compared model's `size` pointwise scores. For a fit not yet scored, an array of the same shape."""
    if hasattr(model, "log_likelihood"):
        sites = model.log_likelihood.data_vars.values()
        arrays = [site.isel(chain=0, draw=0, missing_dims="ignore") for site in sites]
    else:
        arrays = [getattr(model, name, None) for name in ("elpd_i", "loo_i")]
    # ArviZ itself refuses a model that has no scores of this size, so any array will do for such a model.
    return next(
        (each for each in arrays if each is not None and each.size == size), xr.DataArray(np.zeros(size))
    )


def _among_ours(
    own: _Scores, everyone: Mapping[str, np.ndarray], arguments: Mapping[str, Any]
) -> xr.DataArray:
    """`own`, adjusted for a comparison in which the scores of `everyone` come from `cross_validate`.

    ArviZ then gets the right differences, errors and stacking weights. `arguments` are those of `compare`.
    """
    values, scores = own.values, list(everyone.values())
    if own.attrs.get("horizon", 1) > 1:
        reference = everyone.get(arguments.get("reference", ""), max(scores, key=np.sum))
        values = _with_overlap(values, reference, own.attrs["horizon"])
    # Subtracting the same offset from every model's score for a fold changes neither the differences nor the
    # stacking weights, and keeps the exponentials in range.
    offset = np.nan_to_num(np.max(scores, axis=0), nan=0.0, posinf=0.0, neginf=0.0)
    return xr.DataArray(values - (offset if np.abs(offset).max() > _LARGEST_SCORE else 0.0))


def _with_overlap(scores: np.ndarray, reference: np.ndarray, horizon: int) -> np.ndarray:
    """Widen the spread of the differences between `scores` and `reference`, for overlapping forecasts.

    The standard error that assumes independence then equals the one that allows for the overlap.
    """
    differences = scores - reference
    independent, overlapping = sampling_error(differences), sampling_error(differences, horizon)
    if not overlapping > independent:
        return scores
    return scores + (overlapping / independent - 1) * (differences - differences.mean())


@functools.cache
def _compare_adapts() -> bool:
    """Whether the installed `arviz.compare` gets a known stacking weight and `dse` from our `_Scores`."""
    import arviz

    # The first model is far better at three quarters of these forecasts, so its stacking weight is 3/4. The
    # scores underflow unless they are shifted. Their differences are strongly autocorrelated, so `dse` is too
    # small unless it allows for overlapping forecasts.
    differences = np.repeat([50.0, -50.0], [30, 10])
    origins = np.arange(len(differences))
    models = {}
    for name, values in (("first", differences - 1000), ("second", np.full(len(origins), -1000.0))):
        by_fold = {"reliable": ("fold", origins >= 0), "pareto_k": ("fold", 0.0 * origins)}
        by_row = {"elpd_i": ("observation", values), "fold_of": ("observation", origins)}
        result = xr.Dataset(
            {"elpd": values.sum(), "se": 1.0, "p": 1.0, **by_fold, **by_row},
            {"observation": origins, "fold": origins},
            {"kind": "future", "draws": 1000, "horizon": 4, "future": 1},
        )
        models[name] = _elpd_data(result, joint=False)
    try:
        with warnings.catch_warnings(action="ignore"):
            second = arviz.compare(models, method="stacking").loc["second"]
    except (ArithmeticError, ValueError):
        return False
    # ArviZ 1.x rounds its table to two digits.
    return np.allclose([second["weight"], second["dse"]], [0.25, sampling_error(differences, 4)], rtol=0.1)


def elpd_data(result: xr.Dataset, *, joint: bool) -> Any:
    """A cross-validation as the installed ArviZ's `ELPDData`. With `joint`, each fold is one observation."""
    if not _compare_adapts():
        warn_unreliable(
            "This version of ArviZ's compare() may give wrong differences, errors and weights for the scores "
            "of bise_ppl, and may not say which are unreliable. Upgrade bise_ppl, or install ArviZ 1.3."
        )
    return _elpd_data(result, joint=joint)


def _elpd_data(result: xr.Dataset, *, joint: bool) -> Any:
    import arviz

    attrs, is_reliable = result.attrs, result["reliable"].values.astype(bool)
    elpd, se, p = (float(result[name]) for name in ("elpd", "se", "p"))
    if joint and attrs["kind"] == "folds":
        values, labels = result["elpd_fold"].values, result["fold"].values
        fold_of = np.arange(len(labels))
        # The effective number of parameters `p` is left as NaN, because it would need each fold's joint
        # density under the full-data posterior.
        elpd, se, p = float(values.sum()), sampling_error(values), np.nan
    else:
        values, labels = result["elpd_i"].values, result["observation"].values
        fold_of = result.indexes["fold"].get_indexer(result["fold_of"].values)
    coords = {"observation": labels}
    own_attrs = {"horizon": int(attrs.get("horizon", 1)), "unreliable": int(np.sum(~is_reliable))}
    # ArviZ 1.x flags trouble in a comparison by Pareto k alone, so an unreliable fold is given an infinite k.
    pareto_k = np.where(is_reliable, result["pareto_k"].values, np.inf)[fold_of]
    counts = {
        "n_samples": int(attrs["draws"]),
        "n_data_points": len(values),
        "warning": not is_reliable.all(),
    }
    rest = {"pareto_k": xr.DataArray(pareto_k, coords, name="pareto_k"), "scale": "log", "good_k": _GOOD_K}

    entries: dict[str, Any]
    if arviz.__version__.startswith("0."):
        # ArviZ 0.x knows only the kind "loo". It prints the first entries by position, so their order
        # matters.
        scores = _Scores(values.copy(), coords, name="loo_i", attrs=own_attrs)
        entries = {"elpd_loo": elpd, "se": se, "p_loo": p, **counts, "loo_i": scores, **rest}
        return arviz.ELPDData(list(entries.values()), list(entries))
    scores = _Scores(values.copy(), coords, name="elpd_i", attrs=own_attrs)
    return _of_its_kind({"elpd": elpd, "se": se, "p": p, **counts, "elpd_i": scores, **rest}, result)


def _of_its_kind(entries: dict[str, Any], result: xr.Dataset) -> Any:
    """The `ELPDData` of ArviZ 1.x for leaving out rows, folds or the future."""
    from arviz_stats import utils

    attrs, folds = result.attrs, result.sizes["fold"]
    if not hasattr(utils, "ELPDDataLOO"):
        # Before arviz-stats 1.3, the single class `ELPDData` served every kind of cross-validation.
        kind = {"loo": "loo", "folds": "loo_kfold", "future": "lfo_cv"}[attrs["kind"]]
        entries = entries | {"kind": kind, "n_folds": folds}
        return utils.ELPDData(**entries)
    if attrs["kind"] == "loo":
        return utils.ELPDDataLOO(**entries)
    if attrs["kind"] == "folds":
        return utils.ELPDDataLOOKFold(**entries, n_folds=folds)
    return utils.ELPDDataLFO(
        **entries,
        forecast_horizon=int(attrs["horizon"]),
        min_observations=int(attrs["future"]),
        refits=result["fold"].values[:0],
        n_refits=0,
    )
