"""Cross-validation of the runs' model, or of any target."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import xarray as xr

from bise_ppl._engine import validation_result
from bise_ppl._engine.folds import FullFit, rows_of
from bise_ppl._engine.options import Options, whole_number
from bise_ppl._engine.reader import VerdictOnly
from bise_ppl._engine.request import Request
from bise_ppl._engine.validation import Scheme, Validation
from bise_ppl._errors import BiseError, refuses_loose_settings
from bise_ppl._model.settings import Model
from bise_ppl._runs.pool import Runs, as_pool
from bise_ppl._targets.change import Change
from bise_ppl._targets.grid import Grid
from bise_ppl._targets.scored import check_constants

if TYPE_CHECKING:
    from distributed import Client


@refuses_loose_settings
def cross_validate(
    runs: Runs,
    settings: Mapping[str, object] | None = None,
    *,
    folds: object = None,
    future: int | None = None,
    horizon: int = 1,
    time: str | int | None = None,
    site: str | Sequence[str] | None = None,
    priors: Mapping[str, object] | None = None,
    model: Model | None = None,
    powers: Mapping[str, float] | None = None,
    row_weights: Mapping[str, object] | None = None,
    moment_match: bool = False,
    transport: bool = True,
    probe: bool | int = True,
    seed: int = 0,
    dims: Mapping[str, Sequence[str]] | None = None,
    coords: Mapping[str, object] | None = None,
    progress_bar: bool = True,
    client: "Client | None" = None,
) -> xr.Dataset:
    """How well a model predicts the rows that it is not given, with an error and a verdict for each fold.

    Each fold takes the cheapest route that passes. The parameters that are not listed here are those of
    `sweep`, so a changed model can be scored without being fitted.

    Parameters
    ----------
    folds
        None or `"rows"` for leave-one-out, a number of random folds, or a label for each row. With several
        sites, give one list for all their rows end to end, one list for every site, or a dict by site.
    future
        For leave-future-out: how many steps come before the first prediction.
    horizon
        How many steps are predicted together from each origin, which is the step where a forecast starts.
    time
        The plate, dim or axis that `future` follows. It is needed only where the rows have several axes and
        no `scan`.
    site
        The observed sites whose rows are left out and scored. The default is all that hold data.
    transport
        Whether a fold that its weights cannot reach gets fresh draws.
    probe
        Whether to look for mass that no draw reached, such as a mode that only one row rules out.
    seed
        Also seeds the random folds. They depend only on the seed and the number of rows, so different models
        get the same folds.

    Returns
    -------
    xarray.Dataset
        `elpd` with its sampling error `se`, `mcse_elpd` and `p`. Along `observation`: `elpd_i`, `mcse_elpd_i`
        and `fold_of`. Along `fold`: the joint `elpd_fold`, `mcse_elpd_fold`, `reliable`, `reason`, `faults`,
        `route`, `probed`, `pareto_k` and `ess`. With `future`, an observation is an origin, and `elpd_i`
        is its `elpd_fold`.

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
    horizon = whole_number(horizon, "horizon", 1)
    if future is None and (horizon != 1 or time is not None):
        option = "time" if horizon == 1 else "horizon"
        raise BiseError(
            f"{option} is for leave-future-out. Give future, the steps before the first prediction."
        )
    if future is not None:
        future = whole_number(future, "future", 1)
    options = Options(
        "mixture",
        moment_match=moment_match,
        transport=transport,
        probe=probe,
        seed=seed,
        progress_bar=progress_bar,
        client=client,
    )
    if options.transport == "always":
        raise BiseError('transport="always" would refit every fold. Use True, or update() for one fold.')
    target = Grid(Change.of(settings, priors, model, powers, row_weights))
    with Request.of(as_pool(runs).pooled, target, options, dims=dims, coords=coords) as request:
        rows = rows_of(request, site, time=time)
        if site is None:
            check_constants(request.first)
        if future is None:
            scheme = Scheme.by_folds(request, rows, folds)
        else:
            scheme = Scheme.by_origins(request, rows, future, horizon)
        validation = Validation.of(FullFit.of(request, VerdictOnly()), scheme)
    return validation_result.dataset(validation, rows.notes(request.first, site))
