"""A cross-validation as a labelled result, with one warning if any of it is unreliable."""

from collections.abc import Sequence

import numpy as np
import xarray as xr

from bise_ppl import _thresholds as thresholds
from bise_ppl._engine.folds import Verdicts
from bise_ppl._engine.scoring import is_reached
from bise_ppl._engine.validation import Validation
from bise_ppl._errors import warn_unreliable
from bise_ppl._faults import Fault, Faults
from bise_ppl.core.scores import sampling_error


def _unreached(validation: Validation) -> dict[int, Faults]:
    """Faults for the folds whose posterior is reliable, but whose scores rest on too few effective draws."""
    scheme, reliable = validation.scheme, validation.findings.reliable
    faults: dict[int, Faults] = {}

    def fail(fold: int | np.integer, ess: float, rows: str) -> None:
        detail = f"{ess:.0f} predict {rows}, and over {thresholds.LEAST_ESS} are needed"
        faults[int(fold)] = {Fault.FEW_DRAWS: detail}

    for fold in np.flatnonzero(reliable & ~is_reached(validation.joint)):
        fail(fold, validation.joint.ess[fold], "its rows")
    for row in np.flatnonzero(reliable[scheme.fold_of] & ~is_reached(validation.pointwise)):
        fail(scheme.fold_of[row], validation.pointwise.ess[row], scheme.names[row])
    return faults


def _bias(validation: Validation) -> float:
    """An estimate of how much too high the sum of the scores may be.

    A fold's weights pass the verdict more often when the draws missed the tail of its posterior, where its
    rows fit worst. So the folds that pass tend to score too high, and these errors add up. The bias shows
    once Pareto k is over 1/4, where the weights have no fourth moment.

    The bias of a fold of one row is at most the share of its posterior that the draws missed. For many rows
    the bound is up to 5 times that, and a typical bias is a third of its bound. The 5 and the third were
    measured on the closed forms in `benchmarks/validation.py`.
    """
    # In leave-future-out, mass that is missing from one origin's normalising constant raises that origin's
    # score and lowers the score of the origin before it. So the biases cancel in the sum.
    if validation.scheme.folds.deletions.are_nested:
        return 0.0
    findings, sizes = validation.findings, validation.scheme.predicted.sizes
    gains = findings.results.unseen * np.minimum(np.sqrt(sizes), 5)
    return float(gains[findings.diagnostics.pareto_k > 1 / 4].sum() / 3)


def dataset(validation: Validation, notes: Sequence[str]) -> xr.Dataset:
    """The result of `cross_validate`, with some `notes` on its rows."""
    scheme, full, diagnostics = validation.scheme, validation.full, validation.findings.diagnostics
    verdicts = Verdicts.of(full, validation.findings, _unreached(validation))
    if verdicts.faults:
        warn_unreliable(verdicts.warning("folds", "and so is elpd"))
    labels, pointwise, total = scheme.folds.axes[-1].labels, validation.pointwise, validation.pointwise.sum()
    errors = full.sample.problem.pooled.batches, validation.evidence_error
    return xr.Dataset(
        {
            "elpd": total.value[0],
            "se": sampling_error(pointwise.value, int(scheme.attrs.get("horizon", 1))),
            "mcse_elpd": np.hypot(total.error(*errors)[0], _bias(validation)),
            "p": validation.in_sample - total.value[0],
            "elpd_i": ("observation", pointwise.value),
            "mcse_elpd_i": ("observation", pointwise.error(*errors)),
            "fold_of": ("observation", labels[scheme.fold_of]),
            "elpd_fold": ("fold", validation.joint.value),
            "mcse_elpd_fold": ("fold", validation.joint.error(*errors)),
            "reliable": ("fold", verdicts.reliable),
            "reason": ("fold", verdicts.reasons),
            "faults": ("fold", verdicts.codes),
            "route": ("fold", diagnostics.route.astype(str)),
            "probed": ("fold", diagnostics.probed & full.findings.diagnostics.probed),
            "pareto_k": ("fold", diagnostics.pareto_k),
            "ess": ("fold", np.nan_to_num(diagnostics.ess)),
            "note": "; ".join(dict.fromkeys([*notes, *full.notes, *verdicts.notes])),
        },
        coords={"observation": scheme.names, "fold": labels},
        attrs={**scheme.attrs, "draws": len(full.sample.rows), **scheme.folds.rows.attrs()},
    )
