"""What all figures share: their axes, their text, and the look of what is unreliable."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from bise_ppl._errors import BiseError
from bise_ppl._report import escaping, text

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
UNRELIABLE = text.UNRELIABLE
# A Monte Carlo band reaches this many standard errors either way, which covers about 95%.
ERRORS = 2
MONTE_CARLO = f"± {ERRORS} Monte Carlo errors"


def style(name: Any) -> Any:
    """A value from Matplotlib's current `rcParams`."""
    import matplotlib

    return matplotlib.rcParams[name]


def points(size: str | float) -> float:
    """A font size, such as "small", in points."""
    from matplotlib.font_manager import FontProperties

    return FontProperties(size=size).get_size_in_points()


def size_for(rows: Sequence[str]) -> tuple[float, float]:
    """A figure's size in inches: the default, or enough for the labels `rows`, one under another."""
    width, height = style("figure.figsize")
    if not rows:
        return width, height
    line, tick = points("medium") / 72, points(style("ytick.labelsize")) / 72
    # A letter's width is about 0.6 of its height. The axes get a width of 36 line heights, and the labels
    # around them get a height of 9 lines.
    return max(width, 0.6 * tick * max(map(len, rows)) + 36 * line), 1.9 * tick * len(rows) + 9 * line


def axes(ax: "Axes | None", rows: Sequence[str] = ()) -> "Axes":
    """The user's axes, or else new axes with room for the labels `rows`, one under another."""
    from matplotlib.axes import Axes

    if ax is None:
        import matplotlib.pyplot as plt

        return plt.subplots(figsize=size_for(rows), layout="constrained")[1]
    if not isinstance(ax, Axes):
        raise BiseError(f"ax must be one Matplotlib Axes, such as axes[0], not a {type(ax).__name__}.")
    return ax


def escaped(words: str) -> str:
    """A user's words, escaped so that they are drawn as typed and never as mathematics."""
    if style("text.usetex"):
        return "\n".join(map(escaping.latex, words.split("\n")))
    return words.replace("$", r"\$") if style("text.parse_math") else words


def legend_label(words: str) -> str:
    """An artist's label. A leading "_" would keep it out of the legend, so a space goes before that."""
    return escaped(f" {words}" if words.startswith("_") else words)


def unprobed(verdicts: np.ndarray) -> str:
    """A legend's title that says how many reliable targets were not probed, or "" if all were."""
    number = np.sum(verdicts == text.NOT_PROBED)
    if number == np.sum(verdicts != text.UNRELIABLE):
        return text.NOT_PROBED if number else ""
    return f"{number:,} of {verdicts.size:,} {text.NOT_PROBED}" if number else ""


def threshold_style(threshold: float) -> dict[str, Any]:
    """The look of a threshold's line."""
    return {
        "color": style("text.color"),
        "linestyle": "--",
        "linewidth": 1,
        "label": f"threshold {threshold:.12g}",
    }


def clip_unreliable(unreliable: np.ndarray, trusted: np.ndarray) -> np.ndarray:
    """Unreliable values clipped near the trusted values, so that they cannot stretch the axis."""
    unreliable, trusted = unreliable[np.isfinite(unreliable)], trusted[np.isfinite(trusted)]
    if not trusted.size or not np.ptp(trusted):
        return unreliable
    return np.clip(unreliable, trusted.min() - np.ptp(trusted), trusted.max() + np.ptp(trusted))
