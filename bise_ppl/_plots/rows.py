"""Named estimates, one under another. An unreliable one is a grey cross, and its label says so."""

from typing import TYPE_CHECKING

import numpy as np

from bise_ppl._plots import canvas, legends
from bise_ppl._plots.estimates import Estimates
from bise_ppl._report.columns import shortened

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def draw(ax: "Axes", names: list[str], estimates: Estimates, label: str) -> None:
    """Draw each estimate as a point, with a thick Monte Carlo bar and a thin credible interval, if any."""
    from matplotlib.lines import Line2D

    rows, good = np.arange(len(names)), estimates.trusted
    (points,) = ax.plot(estimates.value[good], rows[good], "o", markersize=5, zorder=3, gid="estimate")
    if good.any():
        points.set_label(canvas.legend_label(label))
        thick = ax.hlines(rows[good], *estimates.band[good].T, color=points.get_color(), gid="mcse")
        thick.set(linewidth=9, alpha=0.4, capstyle="butt", label=canvas.MONTE_CARLO)
    if np.isfinite(estimates.interval[good]).any():
        thin = ax.hlines(rows[good], *estimates.interval[good].T, color=points.get_color())
        thin.set(linewidth=1.5, label=estimates.interval_label, gid="posterior")
    if not good.all():
        crosses = Line2D(estimates.value[~good], rows[~good], color=canvas.GREY, linestyle="none", marker="x")
        crosses.set(markeredgewidth=1.2, gid="unreliable")
        ax.add_artist(crosses)
        wild = estimates.unreliable_in_view()
        ax.update_datalim(np.c_[wild, np.zeros(len(wild))])
        ax.autoscale_view()
    suffixes = np.where(good, "", f" ({canvas.UNRELIABLE})")
    ax.set_yticks(
        rows, [canvas.escaped(shortened(name) + suffix) for name, suffix in zip(names, suffixes, strict=True)]
    )
    for row in rows[~good]:
        ax.get_yticklabels()[row].set_color(canvas.GREY)
    ax.tick_params(axis="y", length=0)


def finish(ax: "Axes", rows: int, title: str, note: str) -> None:
    """Put the first row on top, and label the axes."""
    ax.set_ylim(rows - 0.4, -0.6)
    ax.set_xlabel(canvas.escaped(title))
    legends.place(ax, note)
