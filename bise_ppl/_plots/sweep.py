"""A quantity along a sweep."""

from typing import TYPE_CHECKING, Any

import xarray as xr

from bise_ppl._plots import canvas, curves, estimates
from bise_ppl._report.tree import ResultTree

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def plot_sweep(
    result: xr.DataTree,
    var_name: str | None = None,
    *,
    statistic: str = "mean",
    threshold: float | None = None,
    interval: bool = True,
    label: str | None = None,
    color: Any = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """A quantity along a sweep, with its posterior interval and its Monte Carlo error.

    Triangles mark the runs. An unreliable stretch is dotted, has no bands, and is hatched. A geometric grid
    gets a log axis. A second, short dim of the grid gives a curve for each of its values.

    Parameters
    ----------
    result
        From `sweep`, or from `expect` with a grid.
    var_name
        A site, or an element such as `"theta[0]"`. A site with several elements gives a curve for each. It
        can be left out where the result has one site.
    statistic
        `"mean"`, `"sd"`, or a quantile of the result such as `"q50"`; with a base, also `"shift"` or
        `"standardized_shift"`.
    threshold
        Where to draw a horizontal line.
    interval
        Whether a lone curve of means or medians gets its posterior interval: that of the result's `ci_prob`,
        or else the 90% one. A probability never does.
    label, color
        The curve's name in the legend and its colour, for several calls on one `ax`.
    ax
        Where to draw. The default is a new figure.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> study = bise.sweep(mcmc, {"tau_scale": np.geomspace(1, 10, 20)})
    >>> ax = bise.plot_sweep(study, "theta[0]", threshold=0)
    >>> ax.get_xscale(), ax.get_ylabel()
    ('log', 'theta[0]')
    """
    targets = ResultTree(result)
    layout, quantities = curves.Curves.of(targets), targets.sites.of_one(var_name)
    layout.check(len(quantities), "Name one element, take a part with result.isel(), or use plot_map().")
    canvas.check_threshold(threshold)
    lone, lines, names = len(quantities) * len(layout.members) == 1, [], []
    for quantity in quantities:
        every = estimates.of(targets, quantity, statistic, interval and lone)
        for name, members in zip(layout.names, layout.members, strict=True):
            lines.append(every.take(members))
            names.append(", ".join(filter(None, [label, quantity.name if len(quantities) > 1 else "", name])))

    ax = canvas.axes(ax)
    layout.scale.apply(ax, "x")
    for each, name in zip(lines, names, strict=True):
        curves.draw(ax, layout.scale, each, name or estimates.title(statistic, ""), color)
    if threshold is not None:
        ax.axhline(threshold, **canvas.threshold_style(threshold))
    subject = quantities[0].name if len(quantities) == 1 else quantities[0].site
    title = estimates.title(statistic, subject) if names[0] or statistic != "mean" else subject
    curves.finish(ax, layout.scale, lines, targets.runs_along(layout.scale.axis), title)
    return ax
