"""`explore`: a sweep that adds the runs that it needs."""

import os
from dataclasses import replace
from pathlib import Path

import xarray as xr

from bise_ppl._api import resume
from bise_ppl._engine.explorer import Explorer
from bise_ppl._engine.options import Baseline, ByName, Options, whole_number
from bise_ppl._engine.question import Question
from bise_ppl._engine.request import Request
from bise_ppl._errors import BiseError, refuses_loose_settings
from bise_ppl._model import settings as model_settings
from bise_ppl._model.settings import Model
from bise_ppl._routes.refit import Fit, Refits
from bise_ppl._runs.pool import Pool, Runs, as_pool, pool_of
from bise_ppl._runs.pooled import PooledDraws
from bise_ppl._store import files
from bise_ppl._targets.grid import Grid
from bise_ppl._types import Dims, Given, Names
from bise_ppl.core.estimators import Method


@refuses_loose_settings
def explore(
    runs: Runs,
    grid: Given | None = None,
    *,
    max_runs: int = 20,
    moment_match: bool = True,
    transport: bool = False,
    mcse: ByName | None = None,
    fit: Fit | None = None,
    path: str | os.PathLike[str] | None = None,
    settings: Given | None = None,
    priors: Given | None = None,
    model: Model | None = None,
    powers: Given | None = None,
    row_weights: Given | None = None,
    predict: Given | None = None,
    base: Given | None = None,
    method: Method = "normalized_balanced",
    baseline: Baseline = 0.0,
    probe: bool | int = True,
    seed: int = 0,
    ci_prob: float | None = None,
    var_names: Names | None = None,
    groups: Names = (),
    dims: Dims | None = None,
    coords: Given | None = None,
    progress_bar: bool = True,
    client: object = None,
) -> tuple[Pool, xr.DataTree]:
    """A sweep that adds the few refits that it needs to make every target reliable.

    A refit uses the kernel and options of the first run that came from an `MCMC`, or else NUTS, and starts
    from the nearest run's draws. One that raises an error or does not converge is left out, with a warning.
    After an interrupt, or at `max_runs`, the result so far is returned, with the unfinished targets marked.

    The parameters that are not listed here are those of `sweep`.

    Parameters
    ----------
    max_runs
        The most runs in all, counting those given and any refit that is left out.
    moment_match
        Whether to try draws from a fitted proposal before making a new run.
    transport
        Whether to make all new runs by transport, in place of refits. Transport is always used if the change
        involves anything but the model's arguments.
    mcse
        The largest standard error to accept for a mean: a number, or a dict of them by site.
    fit
        Your own way to refit. It takes a dict of all the settings, and returns an `MCMC` that has run, a
        `Run`, or a dict of draws. It cannot be told of `priors`, `powers` or `row_weights`.
    path
        A file to which the pool is saved after each run. A second call with the same runs resumes from it.

    Returns
    -------
    pool : Pool
        The given runs, then the new ones.
    result : xarray.DataTree
        As from `sweep`.

    Examples
    --------
    >>> pool, study = bise.explore(mcmc, {"tau_scale": [2.0, 5.0, 8.0]})
    >>> len(pool), bool(study["diagnostics"]["reliable"].all())
    (1, True)
    """
    max_runs = whole_number(max_runs, "max_runs", 1)
    if fit is not None and not callable(fit):
        raise BiseError(f"fit must be a function of a dict of settings, not {model_settings.show(fit)}.")
    if fit is not None and (priors or powers or row_weights or transport):
        raise BiseError(
            "fit is given the settings alone, so it does not go with priors, powers, row_weights "
            "or transport."
        )
    if not isinstance(path, str | os.PathLike | None):
        raise BiseError(f"path must be the name of a file, not {model_settings.show(path)}.")
    if path is not None and model is not None:
        raise BiseError("A file holds the runs of one model, so path does not go with model=.")
    pool = as_pool(runs)
    file = None if path is None else Path(path).expanduser()
    targets = Grid.of(
        pool.pooled,
        grid,
        settings=settings,
        priors=priors,
        model=model,
        powers=powers,
        row_weights=row_weights,
    )
    options = Options(
        method,
        baseline,
        groups=groups,
        moment_match=moment_match,
        transport=transport,
        probe=probe,
        seed=seed,
        ci_prob=ci_prob,
        predict=predict,
        mcse=mcse,
        progress_bar=progress_bar,
        client=client,
    )

    def keep(pooled: PooledDraws) -> None:
        if file is not None:
            files.save(pool_of(pooled), file)

    with Request.of(pool.pooled, targets, options, dims=dims, coords=coords) as request:
        question = Question.of(request, var_names, base)
        targets = question.grid
        inline = model_settings.inline(request.first.spec.settings)
        if fit is not None and inline:
            raise BiseError(
                f"fit is given the model's arguments, and {next(iter(inline))!r} is none of them. Make it an "
                "argument of the model, or leave out fit."
            )
        if file is not None and file.exists():
            pool = resume.resumed(pool, file, map(targets.change, range(targets.size)))
        else:
            keep(pool.pooled)
        refits = Refits.like(pool.pooled, targets, fit, bool(transport), request.workers)
        explorer = Explorer(question.on(pool.pooled), refits, max_runs, keep)
        remarks = []
        try:
            findings = explorer.explore()
        except KeyboardInterrupt:
            if explorer.pooled is pool.pooled:
                raise
            remarks.append("the exploration was interrupted")
            explorer.question = explorer.question.with_options(moment_match=False, transport=False)
            findings = explorer.assess()
    question = replace(explorer.question, notes=[*question.notes, *refits.refitter.notes])
    result = question.result(findings, explorer.base, [*remarks, *explorer.remarks(findings)])
    return pool if explorer.pooled is pool.pooled else pool_of(explorer.pooled), result
