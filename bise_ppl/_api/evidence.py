"""The marginal likelihood of a run's model, or of any target."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from bise_ppl._engine import evidence as target_evidence
from bise_ppl._engine.options import Options
from bise_ppl._engine.request import Request
from bise_ppl._errors import refuses_loose_settings, warn_unreliable
from bise_ppl._faults import Fault, to_codes
from bise_ppl._model.settings import Model
from bise_ppl._progress import progress
from bise_ppl._runs.evidence import Evidence, with_aligned_chains
from bise_ppl._runs.pool import Pool, Runs, as_pool
from bise_ppl._targets.change import Change
from bise_ppl._targets.grid import Grid
from bise_ppl._verdict import wording


def _aligned(pool: Pool) -> tuple[Pool, list[str]]:
    """Relabel chains that disagree only in labels, such as the order of a mixture's components.

    Returns the pool, and a note for each run that was relabelled.
    """
    found = [with_aligned_chains(run, pool.memory) for run in pool]
    notes = [
        f"the chains of run {number} took different labellings of {', '.join(map(repr, sites))}, and were "
        "relabelled to match"
        for number, (_, sites) in enumerate(found)
        if sites
    ]
    return Pool([run for run, _ in found], memory=pool.memory) if notes else pool, notes


@refuses_loose_settings
def evidence(
    runs: Runs,
    settings: Mapping[str, Any] | None = None,
    *,
    priors: Mapping[str, Any] | None = None,
    model: Model | None = None,
    powers: Mapping[str, float] | None = None,
    row_weights: Mapping[str, Any] | None = None,
    moment_match: bool = False,
    transport: bool | str = True,
    probe: bool | int = True,
    seed: int = 0,
    progress_bar: bool = True,
) -> xr.Dataset:
    """The log marginal likelihood of the runs' model, or of a changed one, by bridge sampling.

    The parameters are those of `reweight`. Every term of the model counts, a `factor` too, so a constant
    that the model leaves out is missing here. Equivalent modes that the chains never visited are counted,
    such as other orders of a mixture's components, or other signs in a factor model. So is mass where a value
    rounds onto its bound.

    Returns
    -------
    xarray.Dataset
        `log_evidence`, `mcse_log_evidence`, and the verdict: `reliable`, `reason`, `faults`, `probed` and
        `route`. `note` names any improper prior and any likelihood `factor`, whose constant may be missing.

    Warns
    -----
    UnreliableWarning
        If the number cannot be trusted.

    Examples
    --------
    >>> round(float(bise.evidence(mcmc)["log_evidence"]))
    -31
    >>> round(float(bise.evidence(mcmc, {"tau_scale": 25.0})["log_evidence"]))
    -32
    """
    change = Change.of(settings, priors, model, powers, row_weights)
    options = Options(
        "mixture",
        moment_match=moment_match,
        transport=transport,
        probe=probe,
        seed=seed,
        progress_bar=progress_bar,
    )
    pool, notes = _aligned(as_pool(runs))
    findings = Request.of(pool.pooled, Grid(change), options).climb()
    faults = dict(findings.faults.get(0, {}))
    own = Evidence(np.nan, np.nan)
    if findings.sample is not None:
        with progress("Bridging", 1, "target", progress_bar):
            own = target_evidence.of_sample(findings.sample, seed)
        # Draws cannot represent mass that rounds onto a bound, but the evidence may have counted that mass
        # anyway. So this fault is dropped here, and `own.faults` brings it back if the mass could not be
        # found.
        faults.pop(Fault.BEYOND_FLOATS, None)
    faults = {**own.faults, **faults}
    tried = [route for route, targets in findings.tried.items() if 0 in targets]
    remedy = wording.remedy(faults, tried) if faults else ""
    if faults:
        warn_unreliable(wording.warning(faults, remedy))
    return xr.Dataset(
        {
            "log_evidence": own.value,
            "mcse_log_evidence": own.mcse,
            "reliable": not faults,
            "reason": wording.reason(faults, remedy),
            "faults": to_codes(faults),
            "probed": findings.diagnostics.probed[0],
            "route": findings.diagnostics.route[0],
            "note": "; ".join([*notes, *own.notes, *findings.notes.get(0, ())]),
        }
    )
