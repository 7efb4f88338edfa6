"""Which call made a result. Results are plain xarray objects, so this is inferred from their contents."""

from enum import Enum, auto
from typing import TypeAlias

import xarray as xr
from numpyro.infer import MCMC

from bise_ppl._api.reweight import reweight
from bise_ppl._errors import BiseError
from bise_ppl._runs.run import Run
from bise_ppl._types import Names

Result: TypeAlias = xr.DataTree | xr.Dataset


class Kind(Enum):
    """The kinds of result that reports and figures tell apart."""

    TARGETS = auto()  # reweight, sweep, expect, explore and combine
    STUDY = auto()  # sensitivity, derivatives and influence
    READING = auto()  # tipping_point and empirical_bayes
    VALIDATION = auto()  # cross_validate and evidence
    RATES = auto()  # success_rate
    STEPS = auto()  # tipping_rows
    ROBUSTNESS = auto()


def as_result(given: Result | Run | MCMC) -> Result:
    """The result to report. A run is summarised by `reweight`, and a leaf node gives its Dataset."""
    if isinstance(given, Run | MCMC):
        return reweight(given)
    if isinstance(given, xr.DataTree) and given.is_leaf:
        return given.to_dataset()
    return given


def _holds_text(result: xr.Dataset, name: str) -> bool:
    """Whether `result` has a text field `name`. A site of the same name would hold numbers."""
    return name in result.data_vars and result[name].dtype.kind in "OU"


def kind_of(result: Result) -> Kind:
    """The kind of a result.

    Anything unrecognised counts as `TARGETS` or `STUDY`. `ResultTree` or `Study` then raises an error that
    says what it expected.
    """
    if not isinstance(result, xr.Dataset):
        is_checks = isinstance(result, xr.DataTree) and result.attrs.get("kind") == "robustness"
        return Kind.ROBUSTNESS if is_checks else Kind.TARGETS
    if result.attrs.get("kind") == "tipping_rows":
        return Kind.STEPS
    if _holds_text(result, "reason") and "mcse_rate" in result:
        return Kind.RATES
    if _holds_text(result, "message"):
        return Kind.READING
    if _holds_text(result, "faults") and ("mcse_elpd_i" in result or "mcse_log_evidence" in result):
        return Kind.VALIDATION
    return Kind.STUDY


def check_names(kind: Kind, var_names: Names | None) -> None:
    """Refuse `var_names` for a result that has no quantities."""
    if var_names is not None and kind not in (Kind.TARGETS, Kind.STUDY, Kind.ROBUSTNESS):
        raise BiseError("This result has no quantities to choose from. Leave out var_names.")
