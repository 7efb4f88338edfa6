"""Power-scaling sensitivity to the prior and to the likelihood, with a diagnosis for each site."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
import xarray as xr

from bise_ppl import _thresholds as thresholds
from bise_ppl._engine.options import Options
from bise_ppl._engine.quantities import Function
from bise_ppl._errors import BiseError, refuses_loose_settings
from bise_ppl._model.pointwise import log_densities
from bise_ppl._model.settings import Model, show
from bise_ppl._runs.pool import Runs
from bise_ppl._studies.focus import Dims, Focus, Names, labelled
from bise_ppl._targets.change import Change
from bise_ppl.core import power_scaling
from bise_ppl.core.estimators import Method, kish_size

_CHUNK_BYTES = 2**26


def _components(
    focus: Focus, prior_sites: Names | None, likelihood_sites: Names | None
) -> dict[str, list[str]]:
    """The sites of each component. One that is named for either leaves the other's default."""
    given = {"prior": prior_sites, "likelihood": likelihood_sites}
    named = {part: focus.terms(sites, f"{part}_sites") for part, sites in given.items() if sites is not None}
    taken = [site for sites in named.values() for site in sites]
    if twice := [site for site in taken if taken.count(site) > 1]:
        raise BiseError(f"The site {twice[0]!r} is in both prior_sites and likelihood_sites. Put it in one.")
    return {
        part: named.get(part, [site for site in focus.program.component(part) if site not in taken])
        for part in given
    }


def _terms(focus: Focus, sites: list[str]) -> dict[str, np.ndarray]:
    """Each site's log density at every draw."""
    terms = log_densities(focus.program, sites, focus.draws, focus.memory)
    return {site: focus.power_of(site) * term for site, term in terms.items()}


def _is_standard_normal(focus: Focus, site: str, log_density: np.ndarray) -> bool:
    """Whether a site is an array of standard normals, as in a non-centred model."""
    values = np.reshape(focus.draws.get(site, ()), (focus.count, -1))
    if values.shape[1] < 2:
        return False
    return np.allclose(log_density, -(values**2 + np.log(2 * np.pi)).sum(axis=1) / 2, rtol=1e-4)


def _too_coarse(weights: np.ndarray, scaled: np.ndarray, ess: float) -> str:
    """A complaint if even so small a power uses up the draws, as it can with very many latent values."""
    left = kish_size(scaled).min() / kish_size(weights)
    if left > 0.5 or left * ess > thresholds.LEAST_ESS:
        return ""
    return "A power of 1.01 leaves too few effective draws. Name fewer prior_sites or likelihood_sites."


def _diagnose(site: xr.DataArray, threshold: float) -> tuple[Any, np.ndarray]:
    prior, likelihood = site.values
    cases = [np.isnan(prior + likelihood), prior < threshold, likelihood < threshold]
    return site.dims[1:], np.select(cases, ["undefined", "ok", "weak likelihood"], "prior-data conflict")


@refuses_loose_settings
def sensitivity(
    runs: Runs,
    settings: Mapping[str, Any] | None = None,
    *,
    prior_sites: Names | None = None,
    likelihood_sites: Names | None = None,
    var_names: Names | None = None,
    fn: Function | None = None,
    threshold: float = 0.05,
    priors: Mapping[str, Any] | None = None,
    model: Model | None = None,
    powers: Mapping[str, float] | None = None,
    row_weights: Mapping[str, Any] | None = None,
    predict: Mapping[str, Any] | None = None,
    method: Method = "normalized_balanced",
    moment_match: bool = False,
    transport: bool | str = True,
    probe: bool | int = True,
    seed: int = 0,
    dims: Dims | None = None,
    coords: Mapping[str, Any] | None = None,
    progress_bar: bool = True,
) -> xr.Dataset:
    """How far each site's posterior moves when the prior, or the likelihood, is raised to a power near 1.

    This is the diagnostic of Kallioinen et al. (2024), as in priorsense and `arviz.psense`. The parameters
    that are not listed here are those of `derivatives`.

    Parameters
    ----------
    settings
        The posterior to diagnose. The default is the runs' own.
    prior_sites
        The sites, or elements such as `"b[1]"`, that make the prior. The default is the latent sites that
        depend on no other latent site.
    likelihood_sites
        The sites that make the likelihood. The default is every observed site and `factor`.
    threshold
        The sensitivity from which a component counts as mattering.

    Returns
    -------
    xarray.Dataset
        One variable a site, with the dim `component`: `"prior"` and `"likelihood"`. A coordinate such as
        `mu_diagnosis` says `"prior-data conflict"` where both matter, `"weak likelihood"` where the prior
        alone does, and else `"ok"`. The coordinates `reliable` and `reason` are the target's verdict.

    Warns
    -----
    UnreliableWarning
        If a run is unsound, or the runs do not reach the target.

    Examples
    --------
    >>> dataset = bise.sensitivity(mcmc, prior_sites=["mu", "tau"])
    >>> dataset["mu"].dims, dataset["mu_diagnosis"].item()
    (('component',), 'prior-data conflict')
    """
    if not isinstance(threshold, Real) or not 0 < float(threshold) < np.inf:
        raise BiseError(f"threshold must be a positive number, such as 0.05, not {show(threshold)}.")
    options = Options(
        method,
        fn=fn,
        predict=predict,
        moment_match=moment_match,
        transport=transport,
        probe=probe,
        seed=seed,
        progress_bar=progress_bar,
    )
    focus = Focus(
        runs, Change.of(settings, priors, model, powers, row_weights), options, var_names, dims, coords
    )
    components = _components(focus, prior_sites, likelihood_sites)
    # The draws with weight, in the order in which they were drawn.
    kept = np.argsort(focus.sample.rows)
    kept = kept[focus.weights.values[0, kept] > 0]
    weights = focus.weights.values[0, kept]
    terms = {part: _terms(focus, sites) for part, sites in components.items()}
    totals = (sum(each.values(), np.zeros(focus.count))[kept] for each in terms.values())
    scaled = np.stack([power_scaling.scaled_weights(weights, each) for each in totals])
    pooled = focus.sample.problem.pooled
    longest = max(pooled.runs[number].size for number in np.unique(pooled.owner[focus.sample.rows]))
    width = max(1, int(min(_CHUNK_BYTES, focus.memory / 4) / (100 * focus.count)))
    arrays = {}
    with np.errstate(invalid="ignore"):
        for name, values in focus.values.items():
            chunks = (values[kept, start : start + width] for start in range(0, values.shape[1], width))
            arrays[name] = np.hstack(
                [power_scaling.sensitivities(weights, scaled, chunk, longest) for chunk in chunks]
            )
    coarse = _too_coarse(weights, scaled, focus.weights.ess[0])
    focus.warn(coarse)
    dataset = focus.dataset(arrays, {"component": list(components)})
    diagnoses = {f"{name}_diagnosis": _diagnose(site, threshold) for name, site in dataset.items()}
    reason = f"{focus.reason} {coarse}".strip()
    standard = [site for site, term in terms["prior"].items() if _is_standard_normal(focus, site, term)]
    return labelled(dataset, diagnoses | {"reliable": not reason, "reason": reason}).assign_attrs(
        {f"{part}_sites": ", ".join(sites) for part, sites in (components | {"standard": standard}).items()}
    )
