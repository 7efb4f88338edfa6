"""Power-scaling sensitivity to the prior and to the likelihood, with a diagnosis for each site."""

from collections.abc import Hashable, Mapping
from numbers import Real

import numpy as np
import xarray as xr

from bise_ppl import _thresholds as thresholds
from bise_ppl._engine.options import Options
from bise_ppl._engine.quantities import Function
from bise_ppl._engine.request import Request
from bise_ppl._errors import BiseError, refuses_loose_settings
from bise_ppl._model.parts import Role
from bise_ppl._model.pointwise import log_densities
from bise_ppl._model.settings import Model, show
from bise_ppl._runs.pool import Runs
from bise_ppl._studies.arguments import listed
from bise_ppl._studies.focus import Focus, labelled, question_of
from bise_ppl._targets.change import Change
from bise_ppl._targets.naming import by_position
from bise_ppl._types import Dims, Names
from bise_ppl.core import power_scaling
from bise_ppl.core.estimators import Method, kish_size

# Each draw of a quantity takes about a dozen float64 numbers of working memory, so quantities are processed
# in chunks.
_CHUNK_BYTES, _BYTES_FOR_A_VALUE = 2**26, 100


def _components(
    request: Request, prior_sites: Names | None, likelihood_sites: Names | None
) -> dict[str, list[str]]:
    """The sites of the prior and of the likelihood.

    A site that the user names for one of the two is removed from the default sites of the other.
    """
    program, parts, named = request.first, request.first.parts, {}
    for component, names in {"prior": prior_sites, "likelihood": likelihood_sites}.items():
        if names is not None:
            given = listed(names, f"{component}_sites")
            by_site = [program.component(by_position(name, program, request.naming.labels)) for name in given]
            named[component] = list(dict.fromkeys(site for sites in by_site for site in sites))
    taken = [site for sites in named.values() for site in sites]
    twice = [site for site in taken if taken.count(site) > 1]
    if twice:
        raise BiseError(f"The site {twice[0]!r} is in both prior_sites and likelihood_sites. Put it in one.")
    if len(named) < 2:
        parts.refuse_ambiguous("Name it in prior_sites= or in likelihood_sites=.", settled=taken)
    defaults = {"prior": parts.prior, "likelihood": parts.likelihood}
    components = {}
    for component, default in defaults.items():
        sites = named.get(component)
        if sites is None:
            sites = [site for site in default if site not in taken and parts.hosts.get(site) not in taken]
        # A row's Jacobian or censoring term belongs to the same component as the row's site.
        row_terms = [factor for site in sites for factor in parts.row_terms(site) if factor not in taken]
        components[component] = list(dict.fromkeys([*sites, *row_terms]))
    return components


def _log_density(focus: Focus, sites: list[str]) -> np.ndarray:
    """The log density of some sites at every draw, with the target's own powers."""
    terms = log_densities(focus.program, sites, focus.draws, focus.memory)
    return sum((focus.power_of(site) * term for site, term in terms.items()), np.zeros(focus.count))


def _sensitivities(focus: Focus, components: Mapping[str, list[str]]) -> tuple[dict[str, np.ndarray], str]:
    """Each quantity's sensitivities `(component, element)`, and a warning that is empty if all is well."""
    # The draws with weight, in the order in which they were drawn.
    kept = np.argsort(focus.sample.rows)
    kept = kept[focus.weights.values[0, kept] > 0]
    weights = focus.weights.values[0, kept]
    log_components = [_log_density(focus, sites)[kept] for sites in components.values()]
    scaled = np.stack([power_scaling.scaled_weights(weights, each) for each in log_components])

    pooled = focus.sample.problem.pooled
    longest = max(pooled.runs[number].size for number in np.unique(pooled.owner[focus.sample.rows]))
    width = max(1, int(min(_CHUNK_BYTES, focus.memory / 4) / (_BYTES_FOR_A_VALUE * focus.count)))
    arrays = {}
    with np.errstate(invalid="ignore"):
        for name, values in focus.values.items():
            chunks = (values[kept, start : start + width] for start in range(0, values.shape[1], width))
            found = [power_scaling.sensitivities(weights, scaled, chunk, longest) for chunk in chunks]
            arrays[name] = np.hstack(found)
    return arrays, _too_coarse(weights, scaled, focus.weights.ess[0])


def _too_coarse(weights: np.ndarray, scaled: np.ndarray, ess: float) -> str:
    """A warning if the `scaled` weights leave too few effective draws, and otherwise "".

    Even a power of 1.01 can do that when there are very many latent values.
    """
    left = kish_size(scaled).min() / kish_size(weights)
    # The warning blames the power, so it is given only if the power has cost over half of the effective
    # draws.
    if left > 0.5 or left * ess > thresholds.LEAST_ESS:
        return ""
    return "A power of 1.01 leaves too few effective draws. Name fewer prior_sites or likelihood_sites."


def _account(focus: Focus, components: Mapping[str, list[str]]) -> dict[str, str]:
    """The result's attributes that list the sites of the prior, the likelihood and the hierarchy."""
    scaled = [site for sites in components.values() for site in sites]
    hierarchy = [site for site in focus.program.parts.named(Role.HIERARCHY) if site not in scaled]
    return {
        f"{part}_sites": ", ".join(sites) for part, sites in {**components, "hierarchy": hierarchy}.items()
    }


def _diagnose(site: xr.DataArray, threshold: float) -> tuple[tuple[Hashable, ...], np.ndarray]:
    prior, likelihood = site.values
    cases = [np.isnan(prior + likelihood), prior < threshold, likelihood < threshold]
    return site.dims[1:], np.select(cases, ["undefined", "ok", "weak likelihood"], "prior-data conflict")


@refuses_loose_settings
def sensitivity(
    runs: Runs,
    settings: Mapping[str, object] | None = None,
    *,
    prior_sites: Names | None = None,
    likelihood_sites: Names | None = None,
    var_names: Names | None = None,
    fn: Function | None = None,
    threshold: float = 0.05,
    priors: Mapping[str, object] | None = None,
    model: Model | None = None,
    powers: Mapping[str, float] | None = None,
    row_weights: Mapping[str, object] | None = None,
    predict: Mapping[str, object] | None = None,
    method: Method = "normalized_balanced",
    moment_match: bool = False,
    transport: bool | str = True,
    probe: bool | int = True,
    seed: int = 0,
    dims: Dims | None = None,
    coords: Mapping[str, object] | None = None,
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
        The sites, or elements such as `"b[1]"`, that make the prior. The default is the top-level prior,
        without the hierarchy, whether that is centred or not.
    likelihood_sites
        The sites that make the likelihood. The default is the observed sites and factors that hold data.
    predict
        As in `reweight`: the quantities are then the sites of the model run forward at these settings.
    threshold
        The sensitivity from which a component counts as mattering.

    Returns
    -------
    xarray.Dataset
        One variable a site, with the dim `component`: `"prior"` and `"likelihood"`. A coordinate such as
        `mu_diagnosis` says `"prior-data conflict"` where both matter, `"weak likelihood"` where the prior
        alone does, and else `"ok"`. The coordinates `reliable` and `reason` are the target's verdict.
        The attrs `prior_sites`, `likelihood_sites` and `hierarchy_sites` say what was taken for each.

    Warns
    -----
    UnreliableWarning
        If a run is unsound, or the runs do not reach the target.

    Examples
    --------
    >>> dataset = bise.sensitivity(mcmc)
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
    change = Change.of(settings, priors, model, powers, row_weights)
    question = question_of(runs, change, options, var_names, dims, coords)
    components = _components(question.request, prior_sites, likelihood_sites)
    focus = Focus(question, question.findings())
    arrays, coarse = _sensitivities(focus, components)
    focus.warn(coarse)

    dataset = focus.dataset(arrays, {"component": list(components)})
    diagnoses = {f"{name}_diagnosis": _diagnose(site, threshold) for name, site in dataset.items()}
    reason = f"{focus.reason} {coarse}".strip()
    dataset = labelled(dataset, diagnoses | {"reliable": not reason, "reason": reason})
    return dataset.assign_attrs(_account(focus, components), threshold=float(threshold))
