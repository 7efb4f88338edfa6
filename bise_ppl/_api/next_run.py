"""The settings at which to run next."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from bise_ppl._engine import suggest
from bise_ppl._engine.options import Options
from bise_ppl._engine.request import Request
from bise_ppl._errors import refuses_loose_settings
from bise_ppl._runs.pool import Runs, as_pool
from bise_ppl._targets.grid import Design
from bise_ppl.core.estimators import Method


@refuses_loose_settings
def next_run(
    runs: Runs,
    grid: Mapping[str, Any],
    *,
    settings: Mapping[str, Any] | None = None,
    method: Method = "normalized_balanced",
    probe: bool | int = True,
    seed: int = 0,
) -> dict[str, Any]:
    """The point of a grid at which one more run would help most.

    That is where it would lift the most unreliable targets to a good effective size, the paper's `Σ 1/κ`. If
    every target is reliable, it is the one with the smallest effective size. The parameters are those of
    `sweep`.

    Returns
    -------
    dict
        A value for each setting of the grid.

    Examples
    --------
    >>> bise.next_run(mcmc, {"tau_scale": [0.001, 1.0, 5.0]})
    {'tau_scale': 0.001}
    """
    pooled, design = as_pool(runs).pooled, Design.of((), grid, settings=settings)
    findings = Request(pooled, design, Options(method, probe=probe, seed=seed), var_names=()).findings()
    if len(needy := suggest.needy(findings)):
        target = suggest.best_target(pooled, findings, needy)
    else:
        target = int(np.nanargmin(findings.get("ess")))
    return {name: design.change(target).settings[name] for name in grid}
