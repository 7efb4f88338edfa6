"""What all figures share: their axes, their text, and the look of what is unreliable."""

from collections.abc import Sequence
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np

from bise_ppl._errors import BiseError
from bise_ppl._report.text import as_latex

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
UNRELIABLE = "unreliable"
ERRORS = 2
MONTE_CARLO = f"± {ERRORS} Monte Carlo errors"


def style(name: Any) -> Any:
    """A value from the user's style."""
    import matplotlib

    return matplotlib.rcParams[name]


def points(size: Any) -> float:
    """A font size, such as "small", in points."""
    from matplotlib.font_manager import FontProperties

    return FontProperties(size=size).get_size_in_points()


def axes(ax: "Axes | None", rows: Sequence[str] = ()) -> "Axes":
    """The user's axes, or new ones of the style's size. A figure of named `rows` is as large as they need."""
    import matplotlib.pyplot as plt
    from matplotlib.axes import Axes

    if ax is None:
        width, height = style("figure.figsize")
        if rows:
            line, tick = points("medium") / 72, points(style("ytick.labelsize")) / 72
            width = max(width, 0.6 * tick * max(map(len, rows)) + 36 * line)
            height = 1.9 * tick * len(rows) + 9 * line
        return plt.subplots(figsize=(width, height), layout="constrained")[1]
    if not isinstance(ax, Axes):
        raise BiseError(f"ax must be one Matplotlib Axes, such as axes[0], not a {type(ax).__name__}.")
    return ax


def escaped(text: str) -> str:
    """A user's words, escaped so that they are drawn as typed and never as mathematics."""
    if style("text.usetex"):
        return as_latex(text)
    return text.replace("$", r"\$") if style("text.parse_math") else text


def legend_label(text: str) -> str:
    """An artist's label. Matplotlib leaves one that starts with "_" out of legends, so a space goes first."""
    return escaped(f" {text}" if text.startswith("_") else text)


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
