"""The folds' table as a labelled result, with one warning if any of it is unreliable."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr

from bise_ppl import _thresholds as thresholds
from bise_ppl._engine.validation.table import Table
from bise_ppl._engine.validation.whole import Whole
from bise_ppl._errors import warn_unreliable
from bise_ppl._faults import TOO_FAR, Fault, Faults, describe, to_codes
from bise_ppl._verdict import wording


def _faults(whole: Whole, table: Table, names: np.ndarray, fold_of: np.ndarray) -> dict[int, Faults]:
    """Each unreliable fold's faults: its posterior's, its scores', and the whole's."""
    faults, passes, pointwise = dict(table.faults), table.passes, table.by_row(fold_of)
    needed = f"and over {thresholds.LEAST_ESS} are needed"
    for fold in np.flatnonzero(passes & ~table.joint.reached).tolist():
        faults[fold] = {Fault.FEW_DRAWS: f"{table.joint.ess[fold]:.0f} predict its rows, {needed}"}
    for row in np.flatnonzero(passes[fold_of] & ~pointwise.reached):
        faults[fold_of[row]] = {Fault.FEW_DRAWS: f"{pointwise.ess[row]:.0f} predict {names[row]}, {needed}"}
    if whole.faults:
        return {fold: {**faults.get(fold, {}), **whole.faults} for fold in range(len(passes))}
    return dict(faults)


def _remedy(whole: Whole, faults: Faults) -> str:
    if not whole.options.transport and all(fault.mendable for fault in faults):
        return "Leave out transport=False"
    return "Refit without the fold's rows" if faults.keys() <= TOO_FAR else wording.remedy(faults, ())


def sampling_error(scores: np.ndarray, horizon: int) -> float:
    """The standard error of the scores' sum over data sets. Scores under `horizon` apart share rows."""
    centred = scores - scores.mean()
    lagged = sum(centred[lag:] @ centred[:-lag] for lag in range(1, min(horizon, len(scores))))
    return float(np.sqrt(centred @ centred + 2 * np.maximum(lagged, 0)))


def dataset(
    whole: Whole,
    table: Table,
    labels: np.ndarray,
    names: np.ndarray,
    fold_of: np.ndarray,
    notes: Sequence[str],
    attrs: Mapping[str, Any],
) -> xr.Dataset:
    """The result, for folds with `labels` and observations with `names`, each in the fold `fold_of`."""
    faults, reasons, codes = _faults(whole, table, names, fold_of), *np.full((2, len(labels)), "", object)
    for fold, own in faults.items():
        reasons[fold], codes[fold] = wording.reason(own, _remedy(whole, own)), to_codes(own)
    if faults:
        remedy = _remedy(whole, min(faults.values(), key=wording.rank))
        verb = "is" if len(faults) == 1 else "are"
        warn_unreliable(
            f"{len(faults)} of {len(labels)} folds {verb} unreliable, and so is elpd: "
            f"{describe(wording.tally(faults))}. {remedy}."
        )
    pointwise = table.by_row(fold_of)
    scores, total = pointwise.value, pointwise.sum()
    # A row that a mask hides has a log density of exactly 0, and is no datum.
    data = scores[~(np.abs(scores) < 1e-12)]
    return xr.Dataset(
        {
            "elpd": total.value[0],
            "se": sampling_error(data, attrs.get("horizon", 1)) if len(data) else np.nan,
            "mcse_elpd": np.hypot(total.error(whole.batches)[0], table.bias),
            "p": table.in_sample - total.value[0],
            "elpd_i": ("observation", scores),
            "mcse_elpd_i": ("observation", pointwise.error(whole.batches)),
            "fold_of": ("observation", labels[fold_of]),
            "elpd_fold": ("fold", table.joint.value.copy()),
            "mcse_elpd_fold": ("fold", table.joint.error(whole.batches)),
            "reliable": ("fold", codes == ""),
            "reason": ("fold", reasons),
            "faults": ("fold", codes),
            "route": ("fold", table.route.astype(str)),
            "pareto_k": ("fold", table.pareto_k),
            "ess": ("fold", table.ess),
            "note": "; ".join(notes),
        },
        coords={"observation": names, "fold": labels},
        attrs={**attrs, "draws": whole.likelihood.count},
    )
