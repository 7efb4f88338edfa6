"""What all figures share: their axes, their text, their legend, and the look of what is unreliable."""

import re
from collections.abc import Sequence
from numbers import Real
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from bise_ppl._errors import BiseError

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# A middle grey shows on light and dark styles, and in print.
GREY = "0.5"
HATCHED: dict[str, Any] = {
    "facecolor": "none",
    "edgecolor": (0.5, 0.5, 0.5, 0.45),
    "hatch": "///",
    "linewidth": 0,
}
UNRELIABLE, POSTERIOR = "unreliable", "90% posterior interval"
ERRORS, MOST_INSIDE = 2, 7
MONTE_CARLO = f"± {ERRORS} Monte Carlo errors"
_TEX = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\^{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
}


def style(name: Any) -> Any:
    """A value from the user's style."""
    import matplotlib

    return matplotlib.rcParams[name]


def _points(size: Any) -> float:
    from matplotlib.font_manager import FontProperties

    return FontProperties(size=size).get_size_in_points()


def axes(ax: "Axes | None", rows: Sequence[str] = ()) -> "Axes":
    """The user's axes, or new ones of the style's size. A figure of named `rows` is as large as they need."""
    import matplotlib.pyplot as plt
    from matplotlib.axes import Axes

    if ax is None:
        width, height = style("figure.figsize")
        if rows:
            line, tick = _points("medium") / 72, _points(style("ytick.labelsize")) / 72
            width = max(width, 0.6 * tick * max(map(len, rows)) + 36 * line)
            height = 1.9 * tick * len(rows) + 9 * line
        return plt.subplots(figsize=(width, height), layout="constrained")[1]
    if not isinstance(ax, Axes):
        raise BiseError(f"ax must be one Matplotlib Axes, such as axes[0], not a {type(ax).__name__}.")
    return ax


def escaped(text: str) -> str:
    """A user's words, escaped so that they are drawn as typed and never as mathematics."""
    if style("text.usetex"):
        return re.sub(r"[\\~^<>$_%&#{}]", lambda match: _TEX.get(match[0], "\\" + match[0]), text)
    return text.replace("$", r"\$") if style("text.parse_math") else text


def legend_label(text: str) -> str:
    """An artist's label. Matplotlib leaves one that starts with "_" out of legends, so a space goes first."""
    return escaped(f" {text}" if text.startswith("_") else text)


def _outside(ax: "Axes", place: str, entries: int) -> dict[str, Any]:
    """Where a legend goes to be clear of the data. Only a figure that lays itself out has room for it."""
    if ax.figure.figure.get_layout_engine() is None:
        return {"frameon": True}
    if place == "right":
        return {"loc": "upper left", "bbox_to_anchor": (1, 1), "frameon": False}
    ticks, label, own = map(_points, (style("xtick.labelsize"), style("axes.labelsize"), "small"))
    if any(text.get_rotation() for text in ax.get_xticklabels()):
        return {"frameon": True}
    gap = (1.2 * (ticks + label * (1 + ax.get_xlabel().count("\n"))) + 12) / own
    columns = 2 if entries == 4 else 3
    return {
        "loc": "upper center",
        "bbox_to_anchor": (0.5, 0),
        "borderaxespad": gap,
        "ncols": columns,
        "frameon": False,
    }


def legend(ax: "Axes", place: Literal["inside", "right", "below"] = "inside") -> None:
    """One entry for each label on the axes, those of earlier calls included, with the curves first."""
    entries: dict[str, Any] = {}
    for handle, label in zip(*ax.get_legend_handles_labels(), strict=True):
        entries.setdefault(label, handle)
    labels = sorted(entries, key=lambda label: entries[label].get_gid() != "estimate")
    if labels:
        place = "right" if place == "inside" and len(labels) > MOST_INSIDE else place
        # Words cannot be read on hatching, whatever the style says of frames.
        inside = {"frameon": True} if UNRELIABLE in labels else {}
        options = inside if place == "inside" else _outside(ax, place, len(labels))
        box = ax.legend([entries[each] for each in labels], labels, fontsize="small", **options)
        for text in box.get_texts():
            text.set_text(re.sub("^ _", "_", text.get_text()))


def check_threshold(threshold: float | None) -> None:
    """Refuse a threshold that has no place on an axis."""
    number = np.asarray(threshold).tolist()
    if threshold is not None and not (isinstance(number, Real) and np.isfinite(float(number))):
        raise BiseError(f"threshold must be one finite number, not {threshold!r}.")


def threshold_style(threshold: float) -> dict[str, Any]:
    """The look of a threshold's line."""
    return {
        "color": style("text.color"),
        "linestyle": "--",
        "linewidth": 1,
        "label": f"threshold {threshold:g}",
    }


def clip_unreliable(unreliable: np.ndarray, trusted: np.ndarray) -> np.ndarray:
    """Unreliable values clipped near the trusted ones, so that a wild one cannot stretch the axis."""
    unreliable, trusted = unreliable[np.isfinite(unreliable)], trusted[np.isfinite(trusted)]
    if not trusted.size or not np.ptp(trusted):
        return unreliable
    return np.clip(unreliable, trusted.min() - np.ptp(trusted), trusted.max() + np.ptp(trusted))
