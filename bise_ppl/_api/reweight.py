"""The public calls. `reweight` is a sweep of one target, and `expect` a sweep of the user's own quantity."""

from collections.abc import Mapping

import xarray as xr

from bise_ppl._engine.folds import with_folds
from bise_ppl._engine.options import Baseline, ByName, Options
from bise_ppl._engine.quantities import Function
from bise_ppl._engine.question import Question
from bise_ppl._engine.request import Request
from bise_ppl._errors import BiseError, refuses_loose_settings
from bise_ppl._model.settings import Model
from bise_ppl._runs.pool import Runs, as_pool
from bise_ppl._targets.change import Change, as_names
from bise_ppl._targets.grid import Grid
from bise_ppl._types import Dims, Given, Names
from bise_ppl.core.estimators import Method


@refuses_loose_settings
def reweight(
    runs: Runs,
    settings: Given | None = None,
    *,
    priors: Given | None = None,
    model: Model | None = None,
    powers: Mapping[str, float] | None = None,
    row_weights: Given | None = None,
    predict: Given | None = None,
    base: Given | None = None,
    method: Method = "normalized_balanced",
    baseline: Baseline = 0.0,
    moment_match: bool = False,
    transport: bool | str = True,
    probe: bool | int = True,
    seed: int = 0,
    ci_prob: float | None = None,
    mcse: ByName | None = None,
    threshold: ByName | None = None,
    var_names: Names | None = None,
    groups: Names = (),
    dims: Dims | None = None,
    coords: Given | None = None,
    progress_bar: bool = True,
) -> xr.DataTree:
    """The posterior of a changed model, from the draws of earlier runs.

    Parameters
    ----------
    runs
        An `MCMC`, a `Run`, a list of them, or a `Pool`.
    settings
        New values for the model's arguments, data included. A key of a nested dict is `"outer.inner"`, and a
        constant parameter of a site's distribution is `"tau.scale"`. What is left out is inherited from the
        runs.
    priors
        New distributions for latent sites, or for elements such as `"b[1]"`. One that depends on earlier
        sites is a function of a dict of their values. `dist.Delta(value)` fixes a site or an element.
    model
        Another model. One with other latent sites gets fresh draws.
    powers
        Powers for the densities of some sites or elements, or of the whole `"prior"` or `"likelihood"`.
    row_weights
        For some observed sites, a weight on each row's log likelihood. A weight of 0 drops its row.
    predict
        Settings at which the model is run forward from each draw, as `Predictive` does, such as
        `{"x": new_x, "y": None}`. The quantities are then the sites of that run.
    base
        A target to compare with: a dict of settings, which may also hold `"priors"`, `"model"`, `"powers"`
        and `"row_weights"`. `{}` is the runs' own model. It adds the groups `base` and `shift`, and Bayes
        factors.
    method
        `"normalized_balanced"`, `"balanced"`, `"normalized"`, `"standard"` or `"mixture"`.
    baseline
        The paper's `c`, for `"standard"` and `"balanced"`: a number, or a dict of them by site.
    moment_match
        With `transport=False`, whether a target that weights cannot reach gets draws from a fitted proposal.
    transport
        Whether to try every route in turn until one passes. The last makes fresh draws at the target, by MCMC
        that starts from the old ones. `"always"` makes them even where weights pass, as a second opinion.
    probe
        Whether to look for target mass that no draw reached, or the number of gradients to spend on that.
    seed
        Seeds the resample, the probe, predictions and any fresh draws.
    ci_prob
        The probability of an equal-tailed interval to add to `summary`. 0.95 adds `q2.5` and `q97.5`.
    mcse
        The largest standard error to accept for a mean: a number, or a dict of them by name. A target with a
        larger error gets as many fresh draws as it needs. If its error stays too large, it is unreliable, and
        `reason` gives the error and the number of draws that it would need.
    threshold
        A value that a mean will be compared with, such as 0.975 for a probability, or a dict of them by name.
        A target gets more draws only while its mean is within three standard errors of the threshold. They
        stop once it meets `mcse`, or if no `mcse` is given, at 40,000 effective draws.
    var_names
        The sites to summarise. An element, such as `"theta[0]"`, brings its whole site. The default is every
        latent and deterministic site.
    groups
        More groups, from `"predictions"`, `"posterior_predictive"`, `"log_likelihood"`, `"log_prior"` and
        `"observed_data"`.
    dims, coords
        Names and labels for the sites' axes, as for `arviz.from_numpyro`. Plates name the rest.
    progress_bar
        Whether work that lasts more than two seconds shows its progress.

    Returns
    -------
    xarray.DataTree
        The groups `summary`, `diagnostics`, `posterior` and `weights`, and any asked for.

    Warns
    -----
    UnreliableWarning
        If the result cannot be trusted. `diagnostics["reason"]` says why.

    Examples
    --------
    >>> result = bise.reweight(mcmc, {"tau_scale": 2.0})
    >>> bool(result["diagnostics"]["reliable"])
    True
    >>> round(float(result["summary"]["tau"].sel(statistic="mean")))
    2
    """
    targets = Grid(Change.of(settings, priors, model, powers, row_weights))
    options = Options(
        method,
        baseline,
        groups=["posterior", "weights", *as_names(groups, "groups")],
        moment_match=moment_match,
        transport=transport,
        probe=probe,
        seed=seed,
        ci_prob=ci_prob,
        mcse=mcse,
        threshold=threshold,
        predict=predict,
        progress_bar=progress_bar,
    )
    request = Request.of(as_pool(runs).pooled, targets, options, dims=dims, coords=coords)
    return Question.of(request, var_names, base).answer()


@refuses_loose_settings
def sweep(
    runs: Runs,
    grid: Given | None = None,
    *,
    settings: Given | None = None,
    alternatives: Mapping[str, Given] | None = None,
    folds: object = None,
    likelihood_sites: Names | None = None,
    datasets: Given | None = None,
    priors: Given | None = None,
    model: Model | None = None,
    powers: Given | None = None,
    row_weights: Given | None = None,
    predict: Given | None = None,
    base: Given | str | None = None,
    method: Method = "normalized_balanced",
    baseline: Baseline = 0.0,
    moment_match: bool = False,
    transport: bool | str = True,
    probe: bool | int = True,
    seed: int = 0,
    ci_prob: float | None = None,
    mcse: ByName | None = None,
    threshold: ByName | None = None,
    var_names: Names | None = None,
    groups: Names = (),
    dims: Dims | None = None,
    coords: Given | None = None,
    progress_bar: bool = True,
    client: object = None,
) -> xr.DataTree:
    """The posterior at many targets, each with its own verdict.

    The parameters that are not listed here are those of `reweight`, and apply to every target.

    Parameters
    ----------
    grid
        Values for some settings, each a list, or a dict that labels them. Every combination is a target.
    alternatives
        Changes by name, along the dim `alternative`. Each is a dict of settings, which may also hold
        `"priors"`, `"model"`, `"powers"` and `"row_weights"`.
    folds
        `"rows"`, or a label for each row as in `cross_validate`. It adds the dim `fold`, whose targets each
        lack one row or group. A latent effect that belongs only to that group is then that of a new group.
    likelihood_sites
        The sites whose rows `folds` leave out. The default is all that hold data.
    datasets
        Settings that vary together along one more leading axis, the dim `replicate`, such as what
        `Predictive` returns. A DataArray may have several leading dims, which keep their names.
    priors
        As for `reweight`. A list of priors for a site, or a dict that labels them, adds a dim such as
        `tau_prior`.
    powers
        As for `reweight`. A list of powers adds a dim, such as `prior_power`.
    row_weights
        As for `reweight`. One more leading axis adds the dim `replicate`, as for a bootstrap.
    base
        As for `reweight`, or the name of an alternative.
    groups
        As for `reweight`, and also `"posterior"` and `"weights"`, which a sweep leaves out unless asked.
    client
        A `dask.distributed.Client`, on whose workers blocks of targets then run.

    Returns
    -------
    xarray.DataTree
        As from `reweight`, with the grid's dims first. An invalid target is NaN, and has a `reason`.

    Examples
    --------
    >>> study = bise.sweep([narrow, mcmc], {"tau_scale": np.geomspace(0.5, 5, 50)}, var_names="tau")
    >>> study["summary"]["tau"].dims
    ('tau_scale', 'statistic')
    """
    options = Options(
        method,
        baseline,
        groups=groups,
        moment_match=moment_match,
        transport=transport,
        probe=probe,
        seed=seed,
        ci_prob=ci_prob,
        mcse=mcse,
        threshold=threshold,
        predict=predict,
        progress_bar=progress_bar,
        client=client,
    )
    pooled = as_pool(runs).pooled
    targets = Grid.of(
        pooled,
        grid,
        alternatives,
        settings=settings,
        priors=priors,
        model=model,
        powers=powers,
        row_weights=row_weights,
        datasets=datasets,
    )
    with Request.of(pooled, targets, options, dims=dims, coords=coords) as request:
        return Question.of(with_folds(request, folds, likelihood_sites), var_names, base).answer()


@refuses_loose_settings
def expect(
    runs: Runs,
    fn: Function,
    settings: Given | None = None,
    *,
    grid: Given | None = None,
    alternatives: Mapping[str, Given] | None = None,
    folds: object = None,
    likelihood_sites: Names | None = None,
    datasets: Given | None = None,
    priors: Given | None = None,
    model: Model | None = None,
    powers: Given | None = None,
    row_weights: Given | None = None,
    predict: Given | None = None,
    base: Given | str | None = None,
    method: Method = "normalized_balanced",
    baseline: Baseline = 0.0,
    moment_match: bool = False,
    transport: bool | str = True,
    probe: bool | int = True,
    seed: int = 0,
    ci_prob: float | None = None,
    mcse: ByName | None = None,
    threshold: ByName | None = None,
    groups: Names = (),
    dims: Dims | None = None,
    coords: Given | None = None,
    progress_bar: bool = True,
    client: object = None,
) -> xr.DataTree:
    """The expectation of any function of a draw, under one target or many.

    The parameters that are not listed here are those of `sweep`.

    Parameters
    ----------
    fn
        Takes one draw, as a dict of latent and deterministic sites, and returns an array or a dict of them.
        It is fastest if JAX can trace it.

    Returns
    -------
    xarray.DataTree
        As from `sweep`, with the variable `value`, or one for each key that `fn` returns. `pareto_k` and the
        verdict cover the tail of `fn` as well as that of the weights.

    Examples
    --------
    >>> result = bise.expect(mcmc, lambda draw: draw["mu"] > 0, {"tau_scale": 2.0})
    >>> round(float(result["summary"]["value"].sel(statistic="mean")), 1)
    0.9
    """
    if fn is None:
        raise BiseError("fn must be a function of one draw, such as lambda draw: draw['mu'] > 0, not None.")
    options = Options(
        method,
        baseline,
        fn=fn,
        groups=groups,
        moment_match=moment_match,
        transport=transport,
        probe=probe,
        seed=seed,
        ci_prob=ci_prob,
        mcse=mcse,
        threshold=threshold,
        predict=predict,
        progress_bar=progress_bar,
        client=client,
    )
    pooled = as_pool(runs).pooled
    targets = Grid.of(
        pooled,
        grid,
        alternatives,
        settings=settings,
        priors=priors,
        model=model,
        powers=powers,
        row_weights=row_weights,
        datasets=datasets,
    )
    with Request.of(pooled, targets, options, dims=dims, coords=coords) as request:
        return Question.of(with_folds(request, folds, likelihood_sites), base=base).answer()
