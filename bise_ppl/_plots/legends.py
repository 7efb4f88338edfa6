"""Placing a legend clear of the data: outside the axes if the figure's layout allows, and else inside."""

import math
import re
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from bise_ppl._plots import canvas

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes
    from matplotlib.legend import Legend

# A legend with more entries than this goes beside the axes, and not under them.
MOST_BELOW = 7
Entries: TypeAlias = dict[str, "Artist"]


def _draw(ax: "Axes", entries: Entries, **options: Any) -> "Legend":
    legend = ax.legend(
        list(entries.values()), list(entries), fontsize="small", title_fontsize="small", **options
    )
    for text in legend.get_texts():
        # This removes the space that `canvas.legend_label` puts before a leading underscore.
        text.set_text(re.sub("^ _", "_", text.get_text()))
    return legend


def _in_rows(ax: "Axes", entries: Entries, width: float, **options: Any) -> "Legend":
    """The legend in as few rows as fit a width in pixels."""
    for rows in range(1, len(entries) + 1):
        legend = _draw(ax, entries, ncols=math.ceil(len(entries) / rows), **options)
        if legend.get_window_extent().width <= width:
            break
    return legend


def _outside(ax: "Axes", entries: Entries, title: str) -> None:
    if len(entries) > MOST_BELOW or any(text.get_rotation() for text in ax.get_xticklabels()):
        _draw(ax, entries, loc="upper left", bbox_to_anchor=(1, 1), frameon=False, title=title)
        return
    ticks, label = (canvas.points(canvas.style(name)) for name in ("xtick.labelsize", "axes.labelsize"))
    # The gap under the axes leaves room for the tick labels and the axis label. Matplotlib takes it in units
    # of the legend's font size.
    gap = (1.2 * (ticks + label * (1 + ax.get_xlabel().count("\n"))) + 12) / canvas.points("small")
    # The legend must fit the axes' final width. The layout has not run yet, and will narrow the axes to make
    # room for long labels on the vertical axis, so those are allowed for here.
    labels = max((label.get_window_extent().width for label in ax.get_yticklabels()), default=0.0)
    width = min(ax.bbox.width, 1.2 * ax.bbox.width - labels)
    place = {"loc": "upper center", "bbox_to_anchor": (0.5, 0), "borderaxespad": gap}
    _in_rows(ax, entries, width, frameon=False, title=title, **place)


def _hides_data(ax: "Axes", legend: "Legend") -> bool:
    """Whether any line, bar or cell of a map lies under the legend."""
    from matplotlib.collections import LineCollection, QuadMesh

    strokes = [line.get_transform().transform(line.get_xydata()) for line in ax.lines]
    for artist in ax.collections:
        if isinstance(artist, QuadMesh):
            return True
        if isinstance(artist, LineCollection):
            strokes += [artist.get_transform().transform(bar) for bar in artist.get_segments()]
    box = legend.get_window_extent().padded(4)
    between = [np.linspace(each[:-1], each[1:], 50).reshape(-1, 2) for each in strokes]
    return any(box.count_contains(points) for points in [*strokes, *between])


def _inside(ax: "Axes", entries: Entries, title: str) -> None:
    """The legend in a clear corner, or else in a strip that is added at the top."""
    from matplotlib.transforms import Bbox, TransformedBbox

    # An "unreliable" entry means that the plot may have hatched regions, over which text cannot be read. The
    # legend therefore gets a frame, whatever the user's style says.
    options = {"title": title} | ({"frameon": True} if canvas.UNRELIABLE in entries else {})
    bottom, top = ax.get_ylim()
    if not _hides_data(ax, _draw(ax, entries, loc="best", **options)):
        return
    legend = _in_rows(ax, entries, ax.bbox.width, loc="upper center", **options)
    share = min((ax.bbox.y1 - legend.get_window_extent().y0 + 4) / ax.bbox.height, 0.7)
    scale = ax.yaxis.get_transform()
    low, high = scale.transform([bottom, top])
    ax.set_ylim(bottom, scale.inverted().transform([low + (high - low) / (1 - share)])[0], auto=None)
    # Extreme unreliable values were cut off at the old top of the axes. They stay clipped there, so that they
    # do not reappear under the legend.
    for line in ax.lines:
        if line.get_gid() == "unreliable":
            line.set_clip_box(TransformedBbox(Bbox([[0, bottom], [1, top]]), ax.get_yaxis_transform()))


def place(ax: "Axes", title: str = "") -> None:
    """Draw a legend with each label on the axes once, even from earlier calls. Curves go first."""
    from matplotlib.layout_engine import ConstrainedLayoutEngine, TightLayoutEngine

    handles: Entries = {}
    for handle, label in zip(*ax.get_legend_handles_labels(), strict=True):
        handles.setdefault(label, handle)
    entries = dict(sorted(handles.items(), key=lambda entry: entry[1].get_gid() != "estimate"))
    earlier = ax.get_legend()
    if earlier is not None:
        title = title or earlier.get_title().get_text()
    if not entries:
        if title:
            ax.set_title(title, loc="right", fontsize="small")
    elif isinstance(ax.figure.figure.get_layout_engine(), ConstrainedLayoutEngine | TightLayoutEngine):
        _outside(ax, entries, title)
    else:
        _inside(ax, entries, title)
