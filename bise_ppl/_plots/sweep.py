"""A quantity along a sweep."""

from typing import TYPE_CHECKING

import xarray as xr

from bise_ppl._errors import BiseError
from bise_ppl._plots import canvas, curves, estimates, studies
from bise_ppl._report import kinds
from bise_ppl._report.kinds import Kind
from bise_ppl._report.tree import ResultTree
from bise_ppl._studies.arguments import finite_threshold

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.typing import ColorType


def _of_targets(
    targets: ResultTree, var_name: str | None, statistic: str, interval: bool, named: bool
) -> curves.Figure:
    """A line for each quantity at each value of the other dims.

    `named` says whether the user gave a label, which then replaces the statistic's name in the legend.
    """
    layout, quantities = curves.Curves.of(targets.axes), targets.sites.of_one(var_name)
    lone = len(quantities) * len(layout.members) == 1
    lines = layout.split(
        *(estimates.of(targets, each, statistic, interval and lone) for each in quantities),
        remedy="Name one element, take a part with result.isel(), or use plot_map().",
    )
    elements = [each.name for each in quantities] if len(quantities) > 1 else [""]
    names = [", ".join(filter(None, [element, name])) for element in elements for name in layout.names]
    subject = quantities[0].name if len(quantities) == 1 else quantities[0].site
    # Where the legend calls a lone line the posterior mean, the axis need not repeat it.
    title = subject if lone and not named and statistic == "mean" else estimates.title(statistic, subject)
    runs, note = targets.runs_along(layout.scale.axis), canvas.unprobed(targets.verdicts)
    return curves.Figure(layout.scale, lines, names, title, estimates.title(statistic, ""), runs, note)


def plot_sweep(
    result: xr.DataTree | xr.Dataset,
    var_name: str | None = None,
    *,
    statistic: str = "mean",
    threshold: float | None = None,
    interval: bool = True,
    label: str | None = None,
    color: "ColorType | None" = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """A quantity along a sweep, with its posterior interval and its Monte Carlo error.

    Triangles mark the runs. An unreliable stretch is dotted, has no bands, and is hatched. A geometric grid
    gets a log axis. A second, short dim of the grid gives a curve for each of its values.

    Parameters
    ----------
    result
        From `sweep`, or from `expect` with a grid. Or from `success_rate`, for a curve of power, or from
        `tipping_rows`, for the statistic as rows are left out.
    var_name
        A site, or an element such as `"theta[0]"`. A site with several elements gives a curve for each. It
        can be left out where the result has one site.
    statistic
        `"mean"`, `"sd"`, or a quantile of the result such as `"q50"`; with a base, also `"shift"` or
        `"standardized_shift"`.
    threshold
        Where to draw a horizontal line. A ring marks each crossing, and the legend gives its place.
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
    result = kinds.as_result(result)
    kind = kinds.kind_of(result)
    if isinstance(result, xr.Dataset) and kind in (Kind.RATES, Kind.STEPS):
        if var_name not in (None, "rate", result.attrs.get("var_name")) or statistic != "mean":
            raise BiseError(
                "This result holds one statistic of one quantity. Leave out var_name and statistic."
            )
        figure = studies.of_rates(result) if kind is Kind.RATES else studies.of_steps(result)
        if kind is Kind.STEPS and threshold is None:
            threshold = result.attrs["threshold"]
    else:
        figure = _of_targets(ResultTree(result), var_name, statistic, interval, named=bool(label))
    threshold = None if threshold is None else finite_threshold(threshold)
    return curves.show(ax, figure, threshold, label, color)
