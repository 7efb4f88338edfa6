"""The checks that a referee asks for, made through the public calls on one pool."""

import platform
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import metadata
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from bise_ppl._api.reweight import expect, sweep
from bise_ppl._engine.folds import is_by_row
from bise_ppl._engine.options import Options
from bise_ppl._engine.quantities import Function
from bise_ppl._errors import BiseError, UnreliableWarning, refuses_loose_settings, warn_unreliable
from bise_ppl._model import elements
from bise_ppl._model.parts import Role
from bise_ppl._model.settings import show
from bise_ppl._progress import progress
from bise_ppl._result.labels import legal
from bise_ppl._result.quantities import Names
from bise_ppl._runs.pool import Pool, Runs, as_pool
from bise_ppl._runs.run import Run
from bise_ppl._studies import conclusion as conclusions
from bise_ppl._studies.conclusion import Conclusion, Outcome, Values, was_made
from bise_ppl._studies.focus import listed
from bise_ppl._studies.prior_changes import PriorChange, prior_changes
from bise_ppl._studies.sensitivity import sensitivity
from bise_ppl._studies.tipping import tipping_point
from bise_ppl._studies.tipping_rows import interval_for, tipping_rows
from bise_ppl._targets.change import is_number
from bise_ppl._targets.rows import Rows
from bise_ppl._verdict import wording

# Factors on a prior's scale, and shifts of its location in prior sds. The ranges are a convention, which the
# report states. Nine points show a curve's shape, and each far one may cost fresh draws.
AMOUNTS = {"scale": np.geomspace(0.25, 4, 9), "location": np.linspace(-2, 2, 9)}
# A sweep is too close to call if its statistic lies within Monte Carlo error of the threshold. If it has at
# most `_MOST_REPEATED` targets, it is then run once more with more draws. For a quantile or an sd, the repeat
# asks for a largest error that is `_SHARPER` times smaller. Both numbers are judgements, which trade time
# against the number of checks that stay undecided.
_MOST_REPEATED, _SHARPER = 50, 4
_PACKAGES = ("bise_ppl", "numpyro", "jax", "numpy")


@dataclass(frozen=True)
class _Calls:
    """The public calls, each on the one `pool`, for the same quantities and with the `shared` options."""

    pool: Pool
    var_names: list[str] | None
    fn: Function | None
    ci_prob: float | None
    prior_sites: list[str] | None
    likelihood_sites: list[str] | None
    shared: Mapping[str, Any]

    def summaries(self, **targets: Any) -> xr.DataTree:
        """The quantities' summaries at some targets, which are given as to `sweep`."""
        options = {"ci_prob": self.ci_prob, **targets, **self.shared}
        if self.fn is not None:
            return expect(self.pool, self.fn, **options)
        return sweep(self.pool, var_names=self.var_names, **options)

    def powers(self) -> xr.DataTree:
        """Power scaling."""
        study = sensitivity(
            self.pool,
            var_names=self.var_names,
            fn=self.fn,
            prior_sites=self.prior_sites,
            likelihood_sites=self.likelihood_sites,
            **self.shared,
        )
        return xr.DataTree(study)

    def folds(self, folds: object, **precision: object) -> xr.DataTree:
        """The posterior without each row or group."""
        return self.summaries(folds=folds, likelihood_sites=self.likelihood_sites, base={}, **precision)

    def prior(self, change: PriorChange, **precision: object) -> xr.DataTree:
        """A sweep of one prior, along its setting if that is one number, and else along the amount."""
        amounts = AMOUNTS[change.kind]
        values = [change.settings(amount) for amount in amounts]
        if change.setting is not None:
            grid = {change.setting: [each[change.setting] for each in values]}
            return self.summaries(grid=grid, base={}, **precision)
        alternatives = dict(zip(map(str, amounts), values, strict=True))
        result = self.summaries(alternatives=alternatives, base={}, **precision)
        old = result["diagnostics"]["reliable"].dims[0]
        new = f"{legal(change.site)}_{'scale_factor' if change.kind == 'scale' else 'shift_in_sds'}"
        return result.map_over_datasets(
            lambda group: (
                group.assign_coords({old: amounts}).rename({old: new}) if old in group.dims else group
            )
        )

    def fewest_rows(self, conclusion: Conclusion, folds: object, max_share: float) -> xr.DataTree:
        """`tipping_rows` for the quantity that lies nearest the threshold."""
        found = tipping_rows(
            self.pool,
            conclusion.most_fragile().name,
            conclusion.threshold,
            statistic=conclusion.statistic,
            fn=self.fn,
            folds=folds,
            max_share=max_share,
            likelihood_sites=self.likelihood_sites,
            # `tipping_rows` refuses transport="always", which would refit at every step, so it gets True
            # instead.
            **{**self.shared, "transport": bool(self.shared["transport"])},
        )
        return xr.DataTree(found)


def _without_result(**reason: str) -> xr.DataTree:
    """A check that was `skipped`, since it does not apply, or that `failed`."""
    attrs = {key: wording.sentence(why.rstrip(".")) for key, why in reason.items()}
    return xr.DataTree(xr.Dataset(attrs=attrs))


def _attempt(check: Callable[[], xr.DataTree]) -> xr.DataTree:
    """A check's result, or why it was refused. That must not stop the other checks."""
    try:
        return check()
    except BiseError as error:
        return _without_result(failed=str(error))


def _precision(result: xr.DataTree, conclusion: Conclusion) -> dict[str, object]:
    """The option that asks for more draws where a sweep is too close to the threshold to call.

    The option applies to whole sites, and not to single elements.
    """
    is_close = (conclusion.outcomes(result) == Outcome.TOO_CLOSE).any(axis=0)
    sites = {each.site for each, close in zip(conclusion.quantities, is_close, strict=True) if close}
    if conclusion.statistic == "mean":
        return {"threshold": dict.fromkeys(sites, conclusion.threshold)}
    # `mcse=` controls only the error of a mean, but the errors of quantiles and sds shrink along with it.
    mcse = {}
    for site in sites:
        errors = Values.of(result, conclusions.quantities_of(conclusion.fit, [site]), "mean").error
        mcse[site] = float(np.nanmax(errors)) / _SHARPER
    return {"mcse": mcse}


def _settled(
    result: xr.DataTree, repeat: Callable[..., xr.DataTree], conclusion: Conclusion | None
) -> xr.DataTree:
    """A sweep's `result`, or a more precise `repeat` of it where only noise leaves the conclusion open."""
    if conclusion is None or not was_made(result) or not conclusion.survives(conclusion.fit):
        return result
    outcomes = conclusion.outcomes(result)
    if outcomes.max() != Outcome.TOO_CLOSE or len(outcomes) > _MOST_REPEATED:
        return result
    again = _attempt(partial(repeat, **_precision(result, conclusion)))
    is_sound = was_made(again) and not (conclusion.outcomes(again) == Outcome.UNRELIABLE).any()
    return again if is_sound else result


def _priors(calls: _Calls, conclusion: Conclusion | None) -> xr.DataTree:
    """A child for each prior's scale, for its location, and for each prior that has neither."""
    changes, skipped = prior_changes(calls.pool[0].program)
    if calls.prior_sites is not None and "prior" not in calls.prior_sites:
        named = [elements.whole(name) for name in calls.prior_sites]
        changes = [change for change in changes if change.site in named]
        others = [site for site in named if site not in {change.site for change in changes}]
        skipped = {site: skipped.get(site, "it is not a top-level prior") for site in others}
    children = {}
    with progress("priors", len(changes), "prior", calls.shared["progress_bar"]) as bar:
        for change in changes:
            check = partial(calls.prior, change)
            child = _settled(_attempt(check), check, conclusion)
            child.attrs.update(site=change.site, change=change.kind, prior=change.family)
            children[f"{legal(change.site)}_{change.kind}"] = child
            bar.update()
    for site, reason in skipped.items():
        child = children[f"{legal(site)}_prior"] = _without_result(skipped=reason)
        child.attrs["site"] = site
    if not children:
        return _without_result(skipped="The model has no top-level prior")
    return xr.DataTree(children=children)


def _single_rows(calls: _Calls) -> xr.DataTree:
    """Each row left out, if the model has rows."""
    program = calls.pool[0].program
    try:
        Rows.of(program, calls.likelihood_sites, option="likelihood_sites")
    except BiseError as error:
        # If a factor's role is ambiguous, the model may still have rows whose loss could overturn the
        # conclusion. The check then counts as failed, and not as skipped.
        is_unclear = program.parts.named(Role.AMBIGUOUS) and program.parts.named(Role.ROWS)
        return _without_result(**{"failed" if is_unclear else "skipped": str(error)})
    return _attempt(partial(calls.folds, "rows"))


def _tipping(
    calls: _Calls,
    checks: Mapping[str, xr.DataTree],
    conclusion: Conclusion,
    folds: object,
    max_share: float,
) -> xr.DataTree:
    """Where each prior's sweep crosses the threshold, and how few rows take the statistic across it."""
    name, points = conclusion.most_fragile().name, {}
    for key, result in checks["priors"].children.items():
        if was_made(result):
            point = tipping_point(result, name, conclusion.threshold, statistic=conclusion.statistic)
            points[key] = xr.DataTree(point)
    if "skipped" in checks["folds"].attrs:
        rows = checks["folds"].copy()
    else:
        rows = _attempt(partial(calls.fewest_rows, conclusion, folds, max_share))
    children = {"priors": xr.DataTree(children=points), "rows": rows}
    return xr.DataTree(xr.Dataset(attrs={"var_name": name}), children)


def _interval(statistic: str, ci_prob: float | None) -> float | None:
    """The `ci_prob` under which results hold the statistic. `"q2.5"` needs 0.95."""
    needed = interval_for(statistic)
    if needed is not None and ci_prob not in (None, needed):
        raise BiseError(f"statistic={statistic!r} needs ci_prob={needed:g}. Leave ci_prob out.")
    return ci_prob if needed is None else needed


def _names(given: Names | None, option: str) -> list[str] | None:
    return None if given is None else listed(given, option)


def _described(run: Run) -> str:
    """A run's draws and its signs of convergence, as a clause."""
    chains, length = run.shape
    clause = f"{chains * length:,} draws (source: {run.source})"
    if run.recording.proposal is not None:
        return clause
    clause += f" in {chains} chain{'s' * (chains != 1)}, with a largest R-hat of {run.mixing.rhat:.3f}"
    diverging = run.recording.diverging
    if diverging is None:
        return clause
    return f"{clause} and {diverging.sum() or 'no'} divergent transition{'s' * int(diverging.sum() != 1)}"


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "from a source folder"


def _record(pool: Pool) -> dict[str, object]:
    """What a reader needs to repeat the checks."""
    versions = [f"{name} {_version(name)}" for name in _PACKAGES]
    return {
        "model": show(pool[0].model),
        "runs": [_described(run) for run in pool],
        "versions": ", ".join([*versions, f"Python {platform.python_version()}"]),
        **pool[0].program.parts.attrs(),
    }


def _warn(result: xr.DataTree) -> None:
    """One warning for all the checks that failed, or that hold anything unreliable."""
    doubtful = []
    for name, check in result.children.items():
        for node in check.subtree:
            verdicts = [node[key] for key in ("reliable", "reliable_") if key in node.variables]
            if "failed" in node.attrs or any(each.dtype == bool and not each.all() for each in verdicts):
                doubtful.append(name)
                break
    if doubtful:
        warn_unreliable(
            f"Some checks are unreliable or could not be made: {', '.join(doubtful)}. report() says why."
        )


@refuses_loose_settings
def robustness(
    runs: Runs,
    var_names: Names | None = None,
    *,
    fn: Function | None = None,
    threshold: float | None = None,
    statistic: str = "mean",
    folds: object = None,
    predict: Mapping[str, object] | None = None,
    max_share: float = 0.1,
    prior_sites: Names | None = None,
    likelihood_sites: Names | None = None,
    ci_prob: float | None = None,
    transport: bool | str = True,
    probe: bool | int = True,
    seed: int = 0,
    dims: Mapping[str, Sequence[str]] | None = None,
    coords: Mapping[str, ArrayLike] | None = None,
    progress_bar: bool = True,
) -> xr.DataTree:
    """Whether a result rests on the prior, or on a few rows: the checks that a referee asks for, in one call.

    `report(result, path="appendix.html")` writes them up. The parameters that are not listed here are those
    of `sweep`.

    Parameters
    ----------
    runs
        The fit to check: an `MCMC`, a `Run`, or several of the same posterior.
    var_names
        Sites, or elements such as `"beta[1]"`. The default is all of them.
    fn
        In place of `var_names`, a function of one draw, as for `expect`.
    threshold
        The level at which the conclusion would change.
    statistic
        What is compared with the threshold: `"mean"`, `"sd"`, or a quantile such as `"q50"` or `"q2.5"`.
    folds
        A label for each row, to leave out whole groups. The default is each row by itself.
    max_share
        The largest share of the rows or groups to leave out in the search for a few that cross the threshold.
    prior_sites, likelihood_sites
        As for `sensitivity`. Only those priors are swept, and only those rows are left out.

    Returns
    -------
    xarray.DataTree
        With these children. One that does not apply has only the attribute `skipped`, and one that was
        refused only `failed`. Either gives the reason.

        - `fit`: the estimates and their verdict, as from `reweight`.
        - `powers`: from `sensitivity`.
        - `priors`: a `sweep` for each top-level prior's scale, from a quarter to four times its own, and for
          its location, by up to two of its sds. They have names such as `tau_scale` and `mu_location`.
        - `folds`: a `sweep` that leaves out each row or group.
        - `tipping`: with a threshold, for the quantity nearest to it, `priors` from `tipping_point` and
          `rows` from `tipping_rows`.

        With a threshold, the root's `holds` is true if the statistic stayed on its side, beyond its Monte
        Carlo error, at every target of `fit`, `priors` and `folds`. It is false if any of those is unreliable
        or was refused.

    Warns
    -----
    UnreliableWarning
        If a check was refused, or any part of one is unreliable.

    Examples
    --------
    >>> checks = bise.robustness(mcmc, "mu", threshold=3)
    >>> bool(checks["holds"]), list(checks["priors"].children)
    (False, ['mu_scale', 'mu_location', 'tau_scale'])
    >>> bise.report(checks, path="appendix.html")
    """
    options = Options(
        fn=fn,
        predict=predict,
        transport=transport,
        probe=probe,
        seed=seed,
        ci_prob=ci_prob,
        progress_bar=progress_bar,
    )
    if fn is not None and var_names is not None:
        raise BiseError("Give var_names or fn, not both. fn can return a dict of all that you want.")
    if threshold is not None and not (is_number(np.asarray(threshold).tolist()) and np.isfinite(threshold)):
        raise BiseError(f"threshold must be one finite number, not {show(threshold)}.")
    if not (is_number(max_share) and 0 < max_share <= 1):
        raise BiseError(f"max_share must lie between 0 and 1, such as 0.1, not {show(max_share)}.")
    names = _names(var_names, "var_names")
    sites = _names(prior_sites, "prior_sites"), _names(likelihood_sites, "likelihood_sites")
    interval, pool = _interval(statistic, options.ci_prob), as_pool(runs)
    if pool.pooled.differing:
        raise BiseError(
            f"The runs differ in {next(iter(pool.pooled.differing))!r}, so it is unclear which posterior to "
            "check. Give only the runs that were fitted to that one."
        )
    # An unknown site name is the user's mistake, so it raises here and is not reported as a failed check.
    for name in [*(sites[0] or ()), *(sites[1] or ())]:
        pool[0].program.component(name)
    shared = {
        name: getattr(options, name) for name in ("predict", "transport", "probe", "seed", "progress_bar")
    }
    calls = _Calls(pool, names, fn, interval, *sites, shared | {"dims": dims, "coords": coords})

    # The calls' own warnings are silenced. Their results hold the same verdicts, and `_warn` gives one
    # warning for all of them.
    with warnings.catch_warnings(action="ignore", category=UnreliableWarning):
        # The user's own folds come first, so that labels that do not fit are refused before any other work.
        by_fold = None if folds is None else calls.folds(folds)
        fit = calls.summaries()
        quantities = conclusions.quantities_of(fit, names)
        conclusion = None if threshold is None else Conclusion(fit, quantities, statistic, float(threshold))
        checks = {"fit": fit, "powers": _attempt(calls.powers), "priors": _priors(calls, conclusion)}
        by_fold = _single_rows(calls) if by_fold is None else by_fold
        checks["folds"] = _settled(
            by_fold, partial(calls.folds, "rows" if folds is None else folds), conclusion
        )
        checks["folds"].attrs["unit"] = "row" if is_by_row(folds) else "group"
        checks["tipping"] = _without_result(skipped="No threshold was given")
        if conclusion is not None:
            checks["tipping"] = _tipping(calls, checks, conclusion, folds, max_share)

    attrs = {"kind": "robustness", "statistic": statistic, "seed": options.seed, **_record(pool)}
    for key, named in zip(("prior_sites", "likelihood_sites"), sites, strict=True):
        if named is not None:
            attrs[key] = checks["powers"].attrs.get(key, ", ".join(named))
    if names is not None:
        attrs["var_names"] = names
    if predict is not None:
        attrs["predict"] = ", ".join(f"{name}={show(value)}" for name, value in predict.items())
    result = xr.DataTree(xr.Dataset(attrs=attrs), checks)
    if conclusion is not None:
        result.attrs["threshold"] = conclusion.threshold
        result["holds"] = xr.DataArray(conclusions.holds(result, conclusion))
    _warn(result)
    return result
