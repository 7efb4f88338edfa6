"""Forest plots: a line of the figure for each target, with its estimate and intervals."""

from typing import TYPE_CHECKING

import numpy as np
import xarray as xr

from bise_ppl._errors import BiseError
from bise_ppl._plots import canvas, estimates, rows
from bise_ppl._plots.estimates import Estimates
from bise_ppl._report.tree import ResultTree
from bise_ppl._result.quantities import Quantity
from bise_ppl._studies.arguments import finite_threshold

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MOST_ROWS = 100


def _draw_base(ax: "Axes", base: Estimates, rows_of_quantity: range) -> None:
    """Draw a vertical line at the base's value, and shade its posterior interval, for one quantity."""
    if not np.isfinite(base.value[0]):
        return
    ends = [rows_of_quantity.start - 0.5, rows_of_quantity.stop - 0.5]
    (line,) = ax.plot(base.value[[0, 0]], ends, color=canvas.GREY, linewidth=1.2, zorder=1.5, gid="base")
    if not base.trusted[0]:
        line.set(linestyle=":", label=f"base ({canvas.UNRELIABLE})")
        return
    line.set_label("base")
    if np.isfinite(base.interval[0]).all():
        ax.fill_betweenx(
            ends, *base.interval[0], color=canvas.GREY, alpha=0.12, linewidth=0, gid="base interval"
        )


def draw(
    ax: "Axes | None",
    targets: ResultTree,
    quantities: list[Quantity],
    shown: np.ndarray,
    statistic: str = "mean",
    threshold: float | None = None,
    interval: bool = True,
) -> "Axes":
    """A row for each quantity at each of the targets that are `shown`."""
    parts = [estimates.of(targets, each, statistic, interval).take(shown) for each in quantities]
    names = [
        ", ".join(filter(None, [each.name if len(quantities) > 1 else "", targets.name(target)])) or each.name
        for each in quantities
        for target in shown
    ]
    ax = canvas.axes(ax, names)
    rows.draw(ax, names, Estimates.joined(parts), estimates.title(statistic, ""))
    if targets.has_base:
        for number, quantity in enumerate(quantities):
            base = estimates.of_base(targets, quantity, statistic, interval)
            _draw_base(ax, base, range(number * len(shown), (number + 1) * len(shown)))
    if threshold is not None:
        ax.axvline(threshold, **canvas.threshold_style(threshold))
    sites = list(dict.fromkeys(each.site for each in quantities))
    title = quantities[0].name if len(quantities) == 1 else sites[0] if len(sites) == 1 else "value"
    rows.finish(ax, len(names), title, canvas.unprobed(targets.verdicts.ravel()[shown]))
    return ax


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

    A result's base is a grey line, in a strip for its interval. So `sweep(folds="rows", base={})` gives the
    leave-one-out forest plot of a meta-analysis. An unreliable target is a grey cross with no bars, and its
    label says so. The parameters that are not listed here are those of `plot_sweep`.

    Parameters
    ----------
    result
        From `sweep` over alternatives, folds or a short grid, or from `reweight` or `expect`.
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
    size = len(quantities) * targets.size
    if size > MOST_ROWS:
        raise BiseError(
            f"That would be {size} rows, and {MOST_ROWS} fit. Name one element, take a part with "
            "result.isel(), or use plot_sweep()."
        )
    threshold = None if threshold is None else finite_threshold(threshold)
    return draw(ax, targets, quantities, targets.order, statistic, threshold, interval)
