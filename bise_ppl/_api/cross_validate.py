"""Cross-validation of the runs' model, or of any target."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr

from bise_ppl._engine.options import Options
from bise_ppl._engine.request import Request
from bise_ppl._engine.validation import assemble, partition
from bise_ppl._engine.validation import future as leave_future_out
from bise_ppl._engine.validation.whole import Whole
from bise_ppl._errors import BiseError, refuses_loose_settings
from bise_ppl._model.program import Program
from bise_ppl._model.settings import Model
from bise_ppl._result.labels import Labels
from bise_ppl._runs.pool import Runs, as_pool
from bise_ppl._runs.run import Run
from bise_ppl._targets.change import Change
from bise_ppl._targets.grid import Grid
from bise_ppl._targets.partition import Partition, Rows
from bise_ppl._verdict import wording


def _labels(
    run: Run, program: Program, dims: Mapping[str, Sequence[str]], coords: Mapping[str, Any]
) -> Labels:
    """The user's `dims` and `coords`, over those that came with the run."""
    plates = {name: site.plates for name, site in program.sites.items()}
    Labels({}, plates, dims, coords).check({name: site.shape for name, site in program.sites.items()})
    return Labels({}, plates, {**run.recording.dims, **dims}, {**run.recording.coords, **coords})


@refuses_loose_settings
def cross_validate(
    runs: Runs,
    settings: Mapping[str, Any] | None = None,
    *,
    folds: Any = None,
    future: int | None = None,
    horizon: int = 1,
    site: str | Sequence[str] | None = None,
    priors: Mapping[str, Any] | None = None,
    model: Model | None = None,
    powers: Mapping[str, float] | None = None,
    row_weights: Mapping[str, Any] | None = None,
    moment_match: bool = False,
    transport: bool = True,
    probe: bool | int = True,
    seed: int = 0,
    dims: Mapping[str, Sequence[str]] | None = None,
    coords: Mapping[str, Any] | None = None,
    progress_bar: bool = True,
    client: Any = None,
) -> xr.Dataset:
    """How well a model predicts the rows that it is not given, with an error and a verdict for each fold.

    Each fold takes the cheapest route that passes. The parameters that are not listed here are those of
    `sweep`, so a changed model can be scored without being fitted.

    Parameters
    ----------
    folds
        None for leave-one-out, a number of random folds, or a label for each row. With several sites, the
        labels are for all their rows end to end, or for each site alike, or in a dict by site.
    future
        For leave-future-out: how many steps come before the first prediction. Time is each site's first axis.
    horizon
        How many steps are predicted together from each origin.
    site
        The observed sites whose rows are left out and scored. The default is all of them, and any `factor`
        that has several terms.
    transport
        Whether a fold that its weights cannot reach gets moved or fresh draws.
    probe
        Whether to look for mass that no draw reached, in a changed target and in the folds whose draws are
        moved.
    seed
        Also seeds the random folds. They depend on nothing else but the number of rows, so models can be
        compared.

    Returns
    -------
    xarray.Dataset
        `elpd` with its sampling error `se`, `mcse_elpd` and `p`. Along `observation`: `elpd_i`, `mcse_elpd_i`
        and `fold_of`. Along `fold`: the joint `elpd_fold`, `mcse_elpd_fold`, `reliable`, `reason`, `faults`,
        `route`, `pareto_k` and `ess`. With `future`, an observation is an origin, and `elpd_i` is its
        `elpd_fold`.

    Warns
    -----
    UnreliableWarning
        If any fold cannot be trusted.

    Examples
    --------
    >>> scores = bise.cross_validate(mcmc)
    >>> round(float(scores["elpd"])), bool(scores["reliable"].all())
    (-31, True)
    """
    if future is not None and folds is not None:
        raise BiseError("Give folds or future, not both: with future, each origin is a fold.")
    if future is None and horizon != 1:
        raise BiseError(
            "horizon is for leave-future-out. Give future, the steps before the first prediction."
        )
    if transport == "always":
        raise BiseError('transport="always" would refit every fold. Use True, or update() for one fold.')
    pooled, change = as_pool(runs).pooled, Change.of(settings, priors, model, powers, row_weights)
    options = Options(
        "mixture",
        moment_match=moment_match,
        transport=transport,
        probe=probe,
        seed=seed,
        progress_bar=progress_bar,
        client=client,
    )
    request = Request.of(pooled, Grid(change), options, dims=dims, coords=coords)
    program, change = request.first, request.change
    rows = Rows.of(program, site)
    parts = Partition.of(rows, folds, seed) if future is None else Partition.in_time(rows, future, horizon)
    names = rows.names(_labels(pooled.runs[0], program, dims or {}, coords or {}))

    findings = request.climb()
    if (sample := findings.sample) is None:
        raise BiseError(f"The target has no draws. {wording.reason(findings.faults[0], findings.remedy(0))}")
    notes = [*rows.notes(program, site), *findings.notes.get(0, ())]
    with request:
        whole = Whole(
            sample, findings.faults.get(0, {}), change, rows, request.options, progress_bar, request.workers
        )
        if future is None:
            attrs = {"kind": "loo" if len(parts) == len(rows) else "folds"}
            table = partition.score(whole, parts)
            return assemble.dataset(whole, table, parts.labels, names, parts.of_row, notes, attrs)
        table = leave_future_out.score(whole, parts, future, horizon)
    origins = np.arange(future, len(parts) - horizon + 1)
    names, series = (
        names[parts.order[parts.edges[origins]]],
        {"kind": "future", "future": future, "horizon": horizon},
    )
    return assemble.dataset(whole, table, origins, names, origins - future, notes, series)
