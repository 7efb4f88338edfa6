"""A quantity over two settings."""

from typing import TYPE_CHECKING

import numpy as np
import xarray as xr

from bise_ppl._errors import BiseError
from bise_ppl._plots import canvas, estimates, legends
from bise_ppl._plots.scales import Scale
from bise_ppl._report.tree import ResultTree
from bise_ppl._studies.arguments import finite_threshold

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def _contour(ax: "Axes", x: Scale, y: Scale, values: np.ma.MaskedArray, threshold: float) -> None:
    """The line on which `values` cross the threshold. The legend says so if there is none."""
    from matplotlib.patheffects import withStroke

    options = canvas.threshold_style(threshold)
    if values.count() and values.min() < threshold < values.max():
        lines = {"colors": [options["color"]], "linestyles": options["linestyle"], "linewidths": 1.5}
        halo = withStroke(linewidth=3, foreground=canvas.style("figure.facecolor"))
        ax.contour(x.places, y.places, values, [threshold], **lines).set(gid="threshold", path_effects=[halo])
        ax.plot([], [], **options)
    else:
        ax.plot([], [], color="none", label=f"{options['label']} is not crossed")


def _mark_runs(ax: "Axes", x: Scale, y: Scale, targets: ResultTree) -> None:
    across, up = targets.runs_along(x.axis), targets.runs_along(y.axis)
    inside = x.holds(across) & y.holds(up)
    if inside.any():
        # A white marker with a black edge shows on any colour map.
        (marks,) = ax.plot(across[inside], up[inside], "^", clip_on=False, zorder=5, label="runs", gid="runs")
        marks.set(color="white", markeredgecolor="black", markeredgewidth=1, markersize=8)


def draw(
    ax: "Axes | None",
    targets: ResultTree,
    cells: estimates.Estimates,
    title: str,
    threshold: float | None = None,
) -> "Axes":
    """Colour each trusted target's cell. The other cells are left clear, and show the hatching behind."""
    from matplotlib.patches import Rectangle

    ax, (x, y) = canvas.axes(ax), (Scale(targets.axes[at]) for at in targets.varied)
    cells = cells.take(targets.order.reshape(len(x.places), -1).T)
    values = np.ma.masked_where(~cells.trusted | ~np.isfinite(cells.value), cells.value)
    x.apply(ax, "x")
    y.apply(ax, "y")
    if not cells.trusted.all():
        corner, size = (x.edges[0], y.edges[0]), (np.ptp(x.edges), np.ptp(y.edges))
        ax.add_patch(Rectangle(corner, *size, zorder=0.6, label=canvas.UNRELIABLE, **canvas.HATCHED))
    # As an image, the cells have no seams between them in a PDF.
    mesh = ax.pcolormesh(x.edges, y.edges, values, rasterized=True)
    if values.count():
        ax.figure.colorbar(mesh, ax=ax, label=canvas.escaped(title))
    if threshold is not None:
        _contour(ax, x, y, values, threshold)
    _mark_runs(ax, x, y, targets)
    ax.grid(False)
    ax.set(xlim=x.edges[[0, -1]], ylim=y.edges[[0, -1]])
    legends.place(ax, canvas.unprobed(targets.verdicts))
    return ax


def plot_map(
    result: xr.DataTree,
    var_name: str | None = None,
    *,
    statistic: str = "mean",
    threshold: float | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """A quantity over two settings, in the style's colour map. Unreliable targets are hatched, not coloured.

    The parameters that are not listed here are those of `plot_sweep`.

    Parameters
    ----------
    result
        From `sweep` or `expect`, over two dims. The first runs along the horizontal axis.
    var_name
        A scalar site, or an element such as `"theta[0]"`.
    threshold
        The level at which to draw a contour.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> study = bise.sweep(mcmc, {"tau_scale": [1, 2, 4], "mu_scale": [3, 4, 5]}, var_names="mu")
    >>> ax = bise.plot_map(study, "mu", threshold=3)
    >>> ax.get_xlabel(), ax.get_ylabel()
    ('tau_scale', 'mu_scale')
    """
    targets = ResultTree(result)
    if len(targets.varied) != 2:
        remedy = (
            "Take a part with result.isel()"
            if len(targets.varied) > 2
            else "Use plot_sweep() or plot_forest()"
        )
        raise BiseError(f"A map needs a grid that varies along 2 dims, not {len(targets.varied)}. {remedy}.")
    threshold = None if threshold is None else finite_threshold(threshold)
    quantity = targets.sites.one(var_name)
    cells = estimates.of(targets, quantity, statistic)
    return draw(ax, targets, cells, estimates.title(statistic, quantity.name), threshold)
