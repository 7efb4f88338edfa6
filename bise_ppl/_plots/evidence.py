"""The evidence along a sweep."""

from typing import TYPE_CHECKING

import numpy as np
import xarray as xr

from bise_ppl._errors import BiseError
from bise_ppl._plots import canvas, curves, maps
from bise_ppl._plots.estimates import Estimates
from bise_ppl._report.tree import ResultTree
from bise_ppl._studies.evidence_of_sweep import check_comparable

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# This note marks a result from an earlier release, which did not record whether its targets' evidence can be
# compared.
_UNCHECKED = "not checked to be comparable"


def plot_evidence(result: xr.DataTree, *, ax: "Axes | None" = None) -> "Axes":
    """The log evidence along a sweep, with its Monte Carlo error. Two long dims give a map.

    It is measured against the base if the sweep has one, and otherwise against the first run. A sweep
    whose evidence does not compare, such as one over data sets or powers, is refused.

    Parameters
    ----------
    result
        From `sweep`, or from `expect` with a grid.
    ax
        Where to draw. The default is a new figure.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> study = bise.sweep(mcmc, {"tau_scale": np.geomspace(1, 10, 20)}, var_names="tau")
    >>> bise.plot_evidence(study).get_ylabel()
    'log evidence ratio'
    """
    targets = ResultTree(result)
    layout = curves.Curves.of(targets.axes)
    dims = list(map(str, targets.diagnostics["reliable"].dims))
    notes = [canvas.unprobed(targets.verdicts)]
    if not check_comparable(targets.diagnostics, dims, "plot_evidence"):
        notes.append(_UNCHECKED)
    name, title, against = "log_evidence_ratio", "log evidence ratio", "against the first run"
    # The targets' evidence may be comparable with each other's but not with the base's. The Bayes factors are
    # then all NaN, and the ratio to the first run is drawn instead.
    uses_base = not np.isnan(targets.diagnostics.get("log_bayes_factor", np.nan)).all()
    if uses_base:
        name, title, against = "log_bayes_factor", "log Bayes factor", "against the base"
    value, trusted = targets.diagnostic(name), targets.trusted("shift" if uses_base else "summary")
    if np.isnan(value).all():
        raise BiseError(f"No target has a {title} {against}: no overlap links them. Give the sweep a base=.")
    evidence = Estimates.bare(value, targets.diagnostic(f"mcse_{name}"), trusted & ~np.isnan(value))
    if len(targets.varied) == 2 and len(layout.members) > curves.MOST_CURVES:
        return maps.draw(ax, targets, evidence, f"{title} ({_UNCHECKED})" if _UNCHECKED in notes else title)
    runs, note = targets.runs_along(layout.scale.axis), ", ".join(filter(None, notes))
    figure = curves.Figure(layout.scale, layout.split(evidence), layout.names, title, against, runs, note)
    return curves.show(ax, figure)
