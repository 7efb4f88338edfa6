"""How well each row is predicted without its fold."""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import xarray as xr

from bise_ppl._errors import BiseError
from bise_ppl._plots import canvas, legends
from bise_ppl._report import text, validation

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# A route keeps its colour and its marker from one figure to the next.
_MARKERS = {"weights": "o", "integrate": "s", "moment_match": "^", "transport": "D", "mixture": "v"}
NAMED, MOST_NAMED_FOLDS = 3, 30
# More points than this are drawn as an image, or a PDF would take minutes to open.
MOST_VECTOR_POINTS = 5000


def _name_folds(ax: "Axes", rows: pd.DataFrame) -> None:
    """Put each fold's name under its stretch of `rows`, and a line between stretches."""
    sizes = rows.groupby("fold", sort=False).size()
    ends = np.cumsum(sizes.to_numpy()) - 0.5
    names = [canvas.escaped(str(name)) for name in sizes.index]
    ax.set_xticks(ends - sizes.to_numpy() / 2, names, rotation=90 * (sum(map(len, names)) > 40))
    ax.set_xticks(ends[:-1], minor=True)
    ax.tick_params(axis="x", which="both", length=0)
    ax.grid(False, axis="x")
    ax.grid(which="minor", axis="x", color="0.9")
    ax.set_xlabel("fold")


def plot_folds(result: xr.Dataset, *, ax: "Axes | None" = None) -> "Axes":
    """Each row's log predictive density without its fold, marked by the route that served the fold.

    The worst rows are named, and so are up to 30 folds, whose rows are then drawn together. A row of an
    unreliable fold is a grey cross with no bar.

    Parameters
    ----------
    result
        From `cross_validate`.
    ax
        Where to draw. The default is a new figure.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> bise.plot_folds(bise.cross_validate(mcmc)).get_xlabel()
    'observation'
    """
    if not isinstance(result, xr.Dataset) or "elpd_i" not in result:
        raise BiseError("plot_folds needs a result of cross_validate().")
    rows, ax = validation.frame(result), canvas.axes(ax)
    by_fold = result.attrs["kind"] == "folds" and result.sizes["fold"] <= MOST_NAMED_FOLDS
    if by_fold:
        rows = rows.sort_values("fold", kind="stable", ignore_index=True)
    rows.index += result.attrs.get("future", 0)
    look = {
        "markersize": np.clip(40 / np.sqrt(len(rows)), 1.5, 5),
        "rasterized": len(rows) > MOST_VECTOR_POINTS,
    }
    for number, (route, marker) in enumerate(_MARKERS.items()):
        if len(own := rows[rows["reliable"] & (rows["route"] == route)]):
            bars, colour = canvas.ERRORS * own["mcse_elpd_i"], f"C{number}"
            ax.vlines(
                own.index,
                own["elpd_i"] - bars,
                own["elpd_i"] + bars,
                colour,
                linewidth=0.8,
                rasterized=look["rasterized"],
            )
            ax.plot(own.index, own["elpd_i"], marker, color=colour, label=route.replace("_", " "), **look)
    if len(failed := rows[~rows["reliable"]]):
        ax.plot(failed.index, failed["elpd_i"], "x", color=canvas.GREY, label=canvas.UNRELIABLE, **look)
    for place, row in rows.nsmallest(NAMED, "elpd_i").iterrows():
        side = -1 if place > np.mean(rows.index) else 1
        ax.annotate(
            canvas.escaped(str(row["observation"])),
            (place, row["elpd_i"]),
            (5 * side, 0),
            textcoords="offset points",
            ha="left" if side > 0 else "right",
            va="center",
            fontsize="small",
        )
    if by_fold:
        _name_folds(ax, rows)
    else:
        ax.locator_params(axis="x", integer=True)
        ax.set_xlabel("first step predicted" if result.attrs["kind"] == "future" else "observation")
    ax.set_ylabel(f"log predictive density\n{canvas.MONTE_CARLO}")
    elpd, se, mcse = (result[name].item() for name in ("elpd", "se", "mcse_elpd"))
    score = f"{text.rounded(elpd, mcse)}, se {text.rounded(se, se / 10)}, mcse {text.rounded(mcse, mcse)}"
    ax.set_title(
        f"{validation.heading(result)}\nelpd {score}{' (unreliable)' if len(failed) else ''}",
        fontsize="medium",
    )
    legends.place(ax)
    return ax
