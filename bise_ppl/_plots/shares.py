"""A figure of how much of each target's weight comes from each run."""

from typing import TYPE_CHECKING

import numpy as np
import xarray as xr

from bise_ppl._errors import BiseError
from bise_ppl._plots import canvas, curves
from bise_ppl._plots.estimates import Estimates
from bise_ppl._report.tree import ResultTree

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def plot_shares(result: xr.DataTree, *, ax: "Axes | None" = None) -> "Axes":
    """Each run's share of the weight along a sweep. A triangle of the same colour marks where the run lies.

    Parameters
    ----------
    result
        From `sweep` or `expect`, over one dim.
    ax
        Where to draw. The default is a new figure.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> study = bise.sweep([narrow, mcmc], {"tau_scale": np.geomspace(0.5, 5, 20)}, var_names="tau")
    >>> [text.get_text() for text in bise.plot_shares(study).get_legend().get_texts()]
    ['run 0, at 0.5', 'run 1, at 5']
    """
    targets = ResultTree(result)
    layout = curves.Curves.of(targets.axes)
    if len(layout.members) > 1:
        other = next(targets.axes[at] for at in targets.varied if targets.axes[at] is not layout.scale.axis)
        raise BiseError(f"Shares are drawn along one dim. Take a part, such as result.isel({other.name}=0).")
    ax, scale = canvas.axes(ax), layout.scale
    scale.apply(ax, "x")
    places, shares = targets.runs_along(scale.axis), []
    for run, share in enumerate(np.moveaxis(targets.diagnostic("share"), -1, 0)):
        shares.append(Estimates.bare(share, np.nan, targets.reliable).take(layout.members[0]))
        name = f"run {run}, at {places[run]:.3g}" if np.isfinite(places[run]) else f"run {run}"
        # With more than `MOST_CURVES` runs the colours repeat, so the runs are left out of the legend and
        # only the triangles tell them apart.
        color = curves.draw(ax, scale, shares[-1], name if len(places) <= curves.MOST_CURVES else "")
        curves.mark_runs(ax, places[[run]][scale.holds(places[[run]])], color=color)
    ax.set_ylim(0, 1.03)
    curves.finish(ax, scale, shares, np.empty(0), "share of the weight", canvas.unprobed(targets.verdicts))
    return ax
