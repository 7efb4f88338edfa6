"""The settings at which to run next."""

import numpy as np

from bise_ppl._engine.options import Options
from bise_ppl._engine.request import Request
from bise_ppl._errors import refuses_loose_settings
from bise_ppl._model.settings import Model
from bise_ppl._routes import placement
from bise_ppl._runs.pool import Runs, as_pool
from bise_ppl._targets.grid import Grid
from bise_ppl._types import Given
from bise_ppl.core.estimators import Method


@refuses_loose_settings
def next_run(
    runs: Runs,
    grid: Given | None = None,
    *,
    settings: Given | None = None,
    priors: Given | None = None,
    model: Model | None = None,
    powers: Given | None = None,
    row_weights: Given | None = None,
    method: Method = "normalized_balanced",
    moment_match: bool = False,
    transport: bool | str = False,
    probe: bool | int = True,
    seed: int = 0,
    progress_bar: bool = True,
) -> dict[str, object]:
    """The point of a grid at which one more run would help most.

    A run there would bring the largest number of unreliable targets up to a good effective size, as measured
    by the paper's `Σ 1/κ`. If every target is reliable, the point is the target with the smallest effective
    size. The parameters are those of `sweep`.

    Returns
    -------
    dict
        A value for each setting of the grid. A swept power appears under its dim's name, as `prior_power`.

    Examples
    --------
    >>> bise.next_run(mcmc, {"tau_scale": [0.001, 1.0, 5.0]})
    {'tau_scale': 0.001}
    """
    pooled = as_pool(runs).pooled
    targets = Grid.of(
        pooled, grid, settings=settings, priors=priors, model=model, powers=powers, row_weights=row_weights
    )
    options = Options(
        method,
        moment_match=moment_match,
        transport=transport,
        probe=probe,
        seed=seed,
        progress_bar=progress_bar,
    )
    findings = Request.of(pooled, targets, options).climb()
    mendable = placement.mendable(findings.faults)
    if len(mendable):
        target = placement.best_target(pooled, findings.prospects(mendable))
    else:
        target = int(np.nanargmin(findings.diagnostics.ess))
    return {
        axis.dim: position if axis.kind == "replicate" else axis.values[position]
        for axis, position in targets.places(target)
    }
