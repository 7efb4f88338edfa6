"""Estimates along one dim of a grid. What is unreliable is dotted, has no bands, and lies on hatching."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from bise_ppl._errors import BiseError
from bise_ppl._plots import canvas, legends
from bise_ppl._plots.estimates import Estimates
from bise_ppl._plots.scales import Scale
from bise_ppl._report import text
from bise_ppl._report.tree import GridDim, reading_order, target_name
from bise_ppl.core.curves import crossings, stretches

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.typing import ColorType

# Matplotlib's default cycle has this many colours.
MOST_CURVES = 10
# On a grid with at most this many targets, the line between two targets is a guess, so each target gets a
# marker.
FEW_TARGETS = 12


@dataclass(frozen=True)
class Curves:
    """A grid split into curves along one `scale`. `members` holds their targets, `(curve, point)`."""

    scale: Scale
    names: list[str]
    members: np.ndarray

    @classmethod
    def of(cls, axes: Sequence[GridDim]) -> "Curves":
        """Curves run along the longest numeric dim, and there is one for each combination of the others."""
        varied = [at for at, axis in enumerate(axes) if len(axis.values) > 1]
        if not varied:
            raise BiseError(
                "A curve needs a sweep of several targets. For one, use plot_forest() or report()."
            )
        along = max(varied, key=lambda at: (axes[at].ordered, axes[at].numeric, len(axes[at].values)))
        members = np.moveaxis(reading_order(axes), along, -1).reshape(-1, len(axes[along].values))
        others = [at for at in varied if at != along]
        return cls(Scale(axes[along]), [target_name(axes, each[0], others) for each in members], members)

    def split(
        self, *estimates: Estimates, remedy: str = "Take a part with result.isel()."
    ) -> list[Estimates]:
        """Split each set of `estimates` into its curves. More than `MOST_CURVES` in all are refused."""
        count = len(self.members) * len(estimates)
        if count > MOST_CURVES:
            raise BiseError(f"That would be {count} curves, and {MOST_CURVES} fit. {remedy}")
        return [each.take(members) for each in estimates for members in self.members]


class Figure(NamedTuple):
    """What a figure of curves shows: its `lines` along a `scale`, and their `names` for the legend.

    A line with no name is labelled `statistic`. `title` labels the vertical axis, `runs` are the runs'
    positions on the horizontal axis, and `note` is the legend's title.
    """

    scale: Scale
    lines: list[Estimates]
    names: list[str]
    title: str
    statistic: str
    runs: np.ndarray = np.empty(0)
    note: str = ""
    # This is false if positions between two points have no meaning. Crossings of a threshold are then not
    # marked.
    interpolates: bool = True


def _band(ax: "Axes", x: np.ndarray, ends: np.ndarray, alone: np.ndarray, **options: Any) -> None:
    """Shade between the two `ends`. A target that is `alone`, with no neighbour to join, gets a bar."""
    low, high = ends.T
    known = np.isfinite(low) & np.isfinite(high)
    if (known & ~alone).any():
        ax.fill_between(x, low, high, where=known & ~alone, linewidth=0, **options)
    bars = known & alone
    if bars.any():
        ax.vlines(x[bars], low[bars], high[bars], linewidth=8, capstyle="butt", **options)


def _draw_unreliable(ax: "Axes", scale: Scale, curve: Estimates, color: "ColorType") -> None:
    from matplotlib.lines import Line2D

    # The dotted line includes the neighbouring reliable targets, so that it joins the solid curve.
    near = np.convolve(~curve.trusted, np.ones(3))[1:-1] > 0 if scale.continuous else ~curve.trusted
    marked = ~curve.trusted if len(near) <= FEW_TARGETS or not scale.continuous else np.zeros(len(near), bool)
    line = Line2D(scale.places, np.where(near, curve.value, np.nan), color=color, alpha=0.8)
    line.set_linestyle(":" if scale.continuous else "none")
    line.set(marker="x", markevery=marked.tolist(), markeredgewidth=1, gid="unreliable")
    ax.add_artist(line)
    in_view = curve.unreliable_in_view()
    ax.update_datalim(np.c_[np.full(len(in_view), scale.places[0]), in_view])
    ax.update_datalim(np.c_[scale.places[[0, -1]], [0, 0]], updatey=False)


def draw(
    ax: "Axes", scale: Scale, curve: Estimates, label: str, color: "ColorType | None" = None
) -> "ColorType":
    """Draw one curve with its bands, and return its colour."""
    x, shown = scale.places, curve.trusted & np.isfinite(curve.value)
    joined = scale.continuous & (np.convolve(shown, [1, 0, 1])[1:-1] > 0)
    value, alone = np.where(shown, curve.value, np.nan), shown & ~joined
    marked = shown if len(x) <= FEW_TARGETS else alone
    (line,) = ax.plot(x, value, color=color, markevery=marked.tolist(), markersize=4, gid="estimate")
    line.set(linestyle="-" if scale.continuous else "none", marker="o" if marked.any() else "")
    line.set_label(canvas.legend_label(label))
    color = line.get_color()
    interval, band = (np.where(shown[:, None], ends, np.nan) for ends in (curve.interval, curve.band))
    _band(ax, x, interval, alone, color=color, alpha=0.15, label=curve.interval_label, gid="posterior")
    _band(ax, x, band, alone, color=color, alpha=0.35, label=canvas.MONTE_CARLO, gid="mcse")
    if not curve.trusted.all():
        _draw_unreliable(ax, scale, curve, color)
    return color


def _mark_crossings(
    ax: "Axes", scale: Scale, curve: Estimates, threshold: float, color: "ColorType"
) -> list[str]:
    """Circle each crossing of the threshold between trusted targets, and return their places as text."""
    if not scale.continuous:
        return []
    places, first = np.unique(scale.places, return_index=True)
    excess, margin = curve.value[first] - threshold, np.diff(curve.band[first]).ravel() / 2
    usable = curve.trusted[first] & np.isfinite(excess + margin)
    marked = []
    for crossing in crossings(np.log(places) if scale.log else places, excess, margin, usable):
        root, lower, upper = np.exp(crossing[:3]) if scale.log else crossing[:3]
        if np.isfinite(root):
            ax.plot(
                root, threshold, "o", color=color, fillstyle="none", markersize=10, zorder=4, gid="crossing"
            )
            marked.append(text.rounded(root, min(root - lower, upper - root) / canvas.ERRORS))
    return marked


def mark_runs(ax: "Axes", places: np.ndarray, **options: Any) -> None:
    """Mark the runs' `places` with triangles just above the horizontal axis."""
    from matplotlib.transforms import offset_copy

    if len(places):
        foot = offset_copy(ax.get_xaxis_transform(), ax.figure.figure, y=6, units="points")
        ax.plot(
            places, np.zeros(len(places)), "^", markersize=8, transform=foot, zorder=4, gid="runs", **options
        )


def show(
    ax: "Axes | None",
    figure: Figure,
    threshold: float | None = None,
    label: str | None = None,
    color: "ColorType | None" = None,
) -> "Axes":
    """Draw a whole figure. A threshold gets a line, and a ring wherever a curve crosses it."""
    ax, crossed = canvas.axes(ax), []
    figure.scale.apply(ax, "x")
    for line, name in zip(figure.lines, figure.names, strict=True):
        drawn = draw(
            ax, figure.scale, line, ", ".join(filter(None, [label, name])) or figure.statistic, color
        )
        if threshold is not None and figure.interpolates:
            crossed += _mark_crossings(ax, figure.scale, line, threshold, drawn)
    if threshold is not None:
        ax.axhline(threshold, **canvas.threshold_style(threshold))
    if crossed:
        ring = {"color": canvas.style("text.color"), "fillstyle": "none", "markersize": 8}
        ax.plot([], [], "o", label=f"crossed at {text.listed(crossed)}", **ring)
    finish(ax, figure.scale, figure.lines, figure.runs, figure.title, figure.note)
    return ax


def finish(
    ax: "Axes", scale: Scale, curves: list[Estimates], runs: np.ndarray, title: str, note: str
) -> None:
    """Hatch the stretches where no curve is trusted, mark the runs, and label the axes."""
    trusted, edges = np.array([each.trusted for each in curves]), scale.edges
    for part in stretches(~trusted.any(axis=0)):
        ax.axvspan(edges[part.start], edges[part.stop], label=canvas.UNRELIABLE, zorder=0.6, **canvas.HATCHED)
    if trusted.any(axis=0).all() and not trusted.all():
        ax.plot(
            [], [], color=canvas.GREY, linestyle=":", marker="x", markeredgewidth=1, label=canvas.UNRELIABLE
        )
    mark_runs(ax, runs[scale.holds(runs)], color=canvas.style("text.color"), label="runs")
    if not scale.continuous:
        ax.set_xlim(edges[0], edges[-1])
    ax.autoscale_view()
    ax.set_ylabel(canvas.escaped(title))
    legends.place(ax, note)
