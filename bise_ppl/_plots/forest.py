"""Alternatives side by side."""

from typing import TYPE_CHECKING

import xarray as xr

from bise_ppl._errors import BiseError
from bise_ppl._plots import canvas, estimates, rows
from bise_ppl._report.tree import ResultTree

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MOST_ROWS = 100


def plot_forest(
    result: xr.DataTree,
    var_name: str | None = None,
    *,
    statistic: str = "mean",
    threshold: float | None = None,
    interval: bool = True,
    ax: "Axes | None" = None,
) -> "Axes":
    """A row for each target: its estimate, its Monte Carlo error and its posterior interval.

    An unreliable target is a grey cross with no bars, and its label says so. The parameters that are not
    listed here are those of `plot_sweep`.

    Parameters
    ----------
    result
        From `sweep` over alternatives or a short grid, or from `reweight` or `expect`.
    var_name
        A site, or an element such as `"theta[0]"`. A site with several elements gives rows for each.
    threshold
        Where to draw a vertical line.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> study = bise.sweep(mcmc, alternatives={"as fitted": {}, "sceptical": {"mu_scale": 2.0}})
    >>> [text.get_text() for text in bise.plot_forest(study, "mu", threshold=0).get_yticklabels()]
    ['as fitted', 'sceptical']
    """
    targets = ResultTree(result)
    quantities = targets.sites.of_one(var_name)
    if (size := len(quantities) * targets.reliable.size) > MOST_ROWS:
        raise BiseError(
            f"That would be {size} rows, and {MOST_ROWS} fit. Name one element, take a part with "
            "result.isel(), or use plot_sweep()."
        )
    canvas.check_threshold(threshold)
    parts = [estimates.of(targets, each, statistic, interval).take(targets.order) for each in quantities]
    points = estimates.Estimates.joined(parts)
    names = [
        ", ".join(filter(None, [each.name if len(quantities) > 1 else "", targets.name(target)])) or each.name
        for each in quantities
        for target in targets.order
    ]

    ax = canvas.axes(ax, names)
    rows.draw(ax, names, points, estimates.title(statistic, ""))
    if threshold is not None:
        ax.axvline(threshold, **canvas.threshold_style(threshold))
    rows.finish(ax, size, quantities[0].name if len(quantities) == 1 else quantities[0].site)
    return ax
