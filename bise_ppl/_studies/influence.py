"""Derivatives of posterior means with respect to each observation's weight."""

from collections.abc import Mapping
from itertools import product
from typing import Any

import numpy as np
import xarray as xr

from bise_ppl._engine.options import Options
from bise_ppl._engine.quantities import Function
from bise_ppl._errors import BiseError, refuses_loose_settings
from bise_ppl._model.pointwise import log_likelihoods
from bise_ppl._model.settings import Model
from bise_ppl._runs.pool import Runs
from bise_ppl._studies.focus import Dims, Focus, Names
from bise_ppl._targets.change import Change
from bise_ppl.core import response
from bise_ppl.core.estimators import Method


def _row_labels(focus: Focus, site: str) -> list[str]:
    """A name for each of a site's rows, such as "y[3]", with the user's `coords` where there are any."""
    shape = focus.program.graph.shapes["term", site].shape
    own = focus.program.sites[site].shape
    dims = (
        focus.labels.site_dims(site, len(own)) if shape and own[: len(shape)] == shape else [""] * len(shape)
    )
    axes = []
    for dim, size in zip(dims, shape, strict=False):
        labels = [str(label) for label in np.asarray(focus.labels.coords.get(dim, ()))]
        axes.append(labels if len(set(labels)) == size else list(map(str, range(size))))
    return [f"{site}[{', '.join(index)}]" if index else site for index in product(*axes)]


@refuses_loose_settings
def influence(
    runs: Runs,
    settings: Mapping[str, Any] | None = None,
    *,
    likelihood_sites: Names | None = None,
    var_names: Names | None = None,
    fn: Function | None = None,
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
    """The derivative of every posterior mean with respect to each observation's weight, ranked.

    A weight multiplies one row's log likelihood, so the derivative is `Cov(f, log likelihood of the row)`.
    To first order, dropping the row moves a mean by minus that. The parameters that are not listed here are
    those of `derivatives`.

    Parameters
    ----------
    likelihood_sites
        The sites whose rows to weigh. The default is every observed site and `factor`. A row is one event,
        so a site under `to_event`, or one whose discrete parents are summed out, counts as a single row.

    Returns
    -------
    xarray.Dataset
        As from `derivatives`, with the dim `observation`, most influential first. `standardized` is the
        derivative in posterior sds. The coordinates `reliable` and `reason` are the target's verdict.

    Warns
    -----
    UnreliableWarning
        If the target is unreliable.

    Examples
    --------
    >>> found = bise.influence(mcmc, var_names="mu")
    >>> found["mu"].dims
    ('observation', 'statistic')
    >>> str(found["observation"].values[0])
    'y[6]'
    """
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
    sites = focus.terms("likelihood" if likelihood_sites is None else likelihood_sites, "likelihood_sites")
    sizes = [focus.program.graph.shapes["term", site].size for site in sites]
    if not (rows := sum(sizes)):
        raise BiseError("The model has no observations at these settings. Give it its data in settings.")
    arrays = focus.blank(rows, "observations")
    row_powers = np.repeat(list(map(focus.power_of, sites)), sizes)
    for span, log_likelihood in log_likelihoods(focus.program, sites, focus.draws, focus.memory):
        scores = log_likelihood * row_powers[span].astype(log_likelihood.dtype)
        for name, values in focus.values.items():
            arrays[name][span] = response.responses(focus.weights, scores, values, None, focus.memory)
    focus.warn()
    names = [label for site in sites for label in _row_labels(focus, site)]
    return focus.ranked(arrays, "observation", names, {"reliable": not focus.reason, "reason": focus.reason})
