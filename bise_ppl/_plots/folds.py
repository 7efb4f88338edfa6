"""How well each row is predicted without its fold."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import xarray as xr

from bise_ppl._errors import BiseError
from bise_ppl._plots import canvas, legends
from bise_ppl._report import text, validation
from bise_ppl._report.tree import names

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# A route keeps its colour and its marker from one figure to the next.
_MARKERS = {"weights": "o", "integrate": "s", "moment_match": "^", "transport": "D", "mixture": "v"}
NAMED, MOST_NAMED_FOLDS = 3, 30
# More points than this are drawn as an image, or a PDF would take minutes to open.
MOST_VECTOR_POINTS = 5000


def _rows(result: object) -> pd.DataFrame:
    """A result's table, in the order of drawing, with each row's place on the axis as its index."""
    if not isinstance(result, xr.Dataset) or "elpd_i" not in result:
        raise BiseError("plot_folds needs a result of cross_validate(), or a dict of them by name.")
    rows = validation.frame(result).assign(verdict=text.verdicts_of)
    if _names_folds(result):
        rows = rows.iloc[np.argsort(validation.fold_places(result), kind="stable")].reset_index(drop=True)
    rows.index += result.attrs.get("future", 0)
    return rows


def _names_folds(result: xr.Dataset) -> bool:
    return result.attrs["kind"] == "folds" and result.sizes["fold"] <= MOST_NAMED_FOLDS


def _label_rows(ax: "Axes", result: xr.Dataset) -> None:
    """Label the horizontal axis: with the folds' names if they are few, and else with row numbers."""
    if not _names_folds(result):
        ax.locator_params(axis="x", integer=True)
        ax.set_xlabel("first step predicted" if result.attrs["kind"] == "future" else "observation")
        return
    sizes = np.bincount(validation.fold_places(result), minlength=result.sizes["fold"])
    ends = np.cumsum(sizes) - 0.5
    labels = list(map(canvas.escaped, names(result["fold"].values)))
    ax.set_xticks(ends - sizes / 2, labels, rotation=90 * (sum(map(len, labels)) > 40))
    ax.set_xticks(ends[:-1], minor=True)
    ax.tick_params(axis="x", which="both", length=0)
    ax.grid(False, axis="x")
    ax.grid(which="minor", axis="x", color="0.9")
    ax.set_xlabel("fold")


def _draw_points(ax: "Axes", rows: pd.DataFrame, total: int, marker: str, colour: str, label: str) -> None:
    """Draw each of `rows` as a point with its Monte Carlo error, or as a cross if it is unreliable.

    `total` is the number of points in the whole figure, which sets their size.
    """
    size, as_image = np.clip(40 / np.sqrt(total), 1.5, 5), total > MOST_VECTOR_POINTS
    good, failed = rows[rows["reliable"]], rows[~rows["reliable"]]
    if len(good):
        value, margin = good["elpd_i"], canvas.ERRORS * good["mcse_elpd_i"]
        ax.vlines(good.index, value - margin, value + margin, colour, linewidth=0.8, rasterized=as_image)
        (points,) = ax.plot(good.index, value, marker, color=colour, markersize=size, rasterized=as_image)
        points.set(label=canvas.legend_label(label), gid="estimate")
    if len(failed):
        (crosses,) = ax.plot(failed.index, failed["elpd_i"], "x", markersize=size, rasterized=as_image)
        crosses.set(color=canvas.GREY, label=canvas.UNRELIABLE, gid="unreliable")


def _name_rows(ax: "Axes", named: pd.DataFrame, middle: float) -> None:
    """Write each row's name beside its point, on the side that faces the `middle`."""
    for place, row in named.iterrows():
        side = -1 if place > middle else 1
        ax.annotate(
            canvas.escaped(str(row["observation"])),
            (place, row["elpd_i"]),
            (5 * side, 0),
            textcoords="offset points",
            ha="left" if side > 0 else "right",
            va="center",
            fontsize="small",
        )


def _one_model(ax: "Axes", result: xr.Dataset, rows: pd.DataFrame) -> None:
    markers = _MARKERS | {route: "P" for route in rows["route"].unique() if route not in _MARKERS}
    for number, (route, marker) in enumerate(markers.items()):
        _draw_points(
            ax, rows[rows["route"] == route], len(rows), marker, f"C{number}", route.replace("_", " ")
        )
    _name_rows(ax, rows.nsmallest(NAMED, "elpd_i"), np.mean(rows.index))
    ax.set_ylabel(f"log predictive density\n{canvas.MONTE_CARLO}")
    elpd, se, mcse = (result[name].item() for name in ("elpd", "se", "mcse_elpd"))
    score = f"{text.rounded(elpd, mcse)}, se {text.rounded(se, se / 10)}, mcse {text.rounded(mcse, mcse)}"
    if not rows["reliable"].all():
        score += f" ({canvas.UNRELIABLE})"
    ax.set_title(f"{validation.heading(result)}\nelpd {score}", fontsize="medium")


def _check_comparable(results: Mapping[str, xr.Dataset]) -> None:
    """Refuse scores that are not of the same rows in the same folds."""
    (first_name, first), *others = results.items()
    for name, other in others:
        same_rows = first.sizes["observation"] == other.sizes["observation"]
        same_kind = all(first.attrs.get(key) == other.attrs.get(key) for key in ("future", "horizon"))
        # Folds are numbered by their first rows, so that their labels do not matter.
        folds = [pd.factorize(validation.fold_places(each))[0] for each in (first, other)]
        if not (same_rows and same_kind and np.array_equal(*folds)):
            raise BiseError(
                f"{first_name!r} and {name!r} do not score the same rows in the same folds, so they cannot "
                "be compared row by row. Give cross_validate the same data and folds for both."
            )


def _several_models(ax: "Axes", results: Mapping[str, xr.Dataset], reference: pd.DataFrame) -> None:
    """Draw each later model's scores minus those of the first model, whose table is `reference`."""
    (first_name, first), *others = results.items()
    order = np.argsort(validation.fold_places(first), kind="stable") if _names_folds(first) else slice(None)
    for number, (name, result) in enumerate(others):
        own = validation.frame(result).iloc[order].set_axis(reference.index)
        rows = own.assign(
            elpd_i=own["elpd_i"] - reference["elpd_i"],
            mcse_elpd_i=np.hypot(own["mcse_elpd_i"], reference["mcse_elpd_i"]),
            reliable=own["reliable"] & reference["reliable"],
        )
        error = np.hypot(result["mcse_elpd"].item(), first["mcse_elpd"].item())
        total = text.rounded(result["elpd"].item() - first["elpd"].item(), error)
        label = f"{name}: {total} in all" + ("" if rows["reliable"].all() else f" ({canvas.UNRELIABLE})")
        _draw_points(ax, rows, len(rows), "osD^v"[number % 5], f"C{number}", label)
        if len(others) == 1:
            _name_rows(ax, rows.loc[rows["elpd_i"].abs().nlargest(NAMED).index], np.mean(rows.index))
    ax.axhline(0, color=canvas.style("text.color"), linewidth=0.8)
    ax.set_ylabel(canvas.escaped(f"log predictive density minus that of {first_name}\n{canvas.MONTE_CARLO}"))
    ax.set_title(validation.heading(first), fontsize="medium")


def plot_folds(
    result: xr.Dataset | Mapping[str, xr.Dataset] | Sequence[xr.Dataset], *, ax: "Axes | None" = None
) -> "Axes":
    """Each row's log predictive density without its fold, for one model, or as differences between several.

    One model's rows are marked by the route that served their fold, and the worst are named. Of several
    models, each later one's scores are drawn minus the first one's, so a point over zero favours the later.
    Up to 30 folds are named, and their rows drawn together. A row of an unreliable fold is a grey cross.

    Parameters
    ----------
    result
        From `cross_validate`. Or several for the same rows and folds, in a list or a dict by name.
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
    if isinstance(result, list | tuple):
        result = {f"model {at}": each for at, each in enumerate(result)}
    results: Mapping = result if isinstance(result, dict) and result else {"": result}
    tables, first = list(map(_rows, results.values())), next(iter(results.values()))
    _check_comparable(results)
    ax = canvas.axes(ax)
    if len(results) == 1:
        _one_model(ax, first, tables[0])
    else:
        _several_models(ax, results, tables[0])
    _label_rows(ax, first)
    legends.place(ax, canvas.unprobed(np.concatenate([rows["verdict"] for rows in tables])))
    return ax
