"""The checks that a referee asks for, in one call."""

import platform
import warnings
from dataclasses import replace
from importlib import metadata

import xarray as xr

from bise_ppl._engine.options import Options
from bise_ppl._engine.quantities import Function
from bise_ppl._errors import BiseError, UnreliableWarning, refuses_loose_settings, warn_unreliable
from bise_ppl._model.settings import show
from bise_ppl._runs.pool import Pool, Runs, as_pool
from bise_ppl._runs.run import Run
from bise_ppl._studies.arguments import finite_threshold, interval_for, largest_share, listed
from bise_ppl._studies.checks import Checker, without_result
from bise_ppl._studies.conclusion import Conclusion, changes_in, holds, quantities_of, was_made
from bise_ppl._types import Dims, Given, Names

_PACKAGES = ("bise_ppl", "numpyro", "jax", "numpy")


def _interval(statistic: str, ci_prob: float | None) -> float | None:
    """The `ci_prob` to use so that the results include `statistic`. For example, "q2.5" needs 0.95."""
    needed = interval_for(statistic)
    if needed is not None and ci_prob not in (None, needed):
        raise BiseError(f"statistic={statistic!r} needs ci_prob={needed:g}. Leave ci_prob out.")
    return ci_prob if needed is None else needed


def _described(run: Run) -> str:
    """A phrase for the report: a run's number of draws, and for MCMC its chains, R-hat and divergences."""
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
    predict: Given | None = None,
    max_share: float = 0.1,
    prior_sites: Names | None = None,
    likelihood_sites: Names | None = None,
    ci_prob: float | None = None,
    transport: bool | str = True,
    probe: bool | int = True,
    seed: int = 0,
    dims: Dims | None = None,
    coords: Given | None = None,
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
        or was refused. The root's `probed` says whether all the reliable targets were probed.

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
        evidence=False,
    )
    options = replace(options, ci_prob=_interval(statistic, options.ci_prob))
    threshold = None if threshold is None else finite_threshold(threshold)
    max_share = largest_share(max_share)
    given = {"var_names": var_names, "prior_sites": prior_sites, "likelihood_sites": likelihood_sites}
    names, priors, likelihood = (None if each is None else listed(each, key) for key, each in given.items())
    pool = as_pool(runs)
    if pool.pooled.differing:
        raise BiseError(
            f"The runs differ in {next(iter(pool.pooled.differing))!r}, so it is unclear which posterior to "
            "check. Give only the runs that were fitted to that one."
        )
    checker = Checker(pool, options, names, folds, priors, likelihood, dims, coords)
    # An unknown site, or labels that do not fit the rows, are the user's mistakes. So they raise here, before
    # any other work, and are not reported as failed checks.
    for name in [*(priors or ()), *(likelihood or ())]:
        pool[0].program.component(name)
    if folds is not None:
        checker.request_for_folds()

    # The checks' own warnings are silenced. Their results hold the same verdicts, and `_warn` gives one
    # warning for all of them.
    with warnings.catch_warnings(action="ignore", category=UnreliableWarning):
        fit = checker.fit()
        quantities = quantities_of(fit, names)
        conclusion = None if threshold is None else Conclusion(fit, quantities, statistic, threshold)
        checks = {
            "fit": fit,
            "powers": checker.powers(),
            "priors": checker.priors(conclusion),
            "folds": checker.deletions(conclusion),
            "tipping": without_result(skipped="No threshold was given"),
        }
        if conclusion is not None:
            checks["tipping"] = checker.tipping(checks["priors"], checks["folds"], conclusion, max_share)

    attrs = {"kind": "robustness", "statistic": statistic, "seed": options.seed, **_record(pool)}
    for key, named in {"prior_sites": priors, "likelihood_sites": likelihood}.items():
        if named is not None:
            attrs[key] = checks["powers"].attrs.get(key, ", ".join(named))
    if names is not None:
        attrs["var_names"] = names
    if predict is not None:
        attrs["predict"] = ", ".join(f"{name}={show(value)}" for name, value in predict.items())
    result = xr.DataTree(xr.Dataset(attrs=attrs), checks)
    if conclusion is not None:
        result.attrs["threshold"] = conclusion.threshold
        result["holds"] = xr.DataArray(holds(result, conclusion))
        verdicts = [each["diagnostics"].dataset for each in [fit, *filter(was_made, changes_in(result))]]
        result["probed"] = xr.DataArray(all((each["probed"] | ~each["reliable"]).all() for each in verdicts))
    _warn(result)
    return result
