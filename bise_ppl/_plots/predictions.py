"""Fan charts."""

from typing import TYPE_CHECKING

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from bise_ppl._errors import BiseError
from bise_ppl._plots import canvas, legends
from bise_ppl._plots.scales import Scale
from bise_ppl._report import selection
from bise_ppl._report.tree import GridDim, ResultTree, Statistics, is_event
from bise_ppl._result.quantities import Quantity

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# More than `MOST_FANS` bands would hide each other, so of a longer sweep only `FEW_FANS` targets are drawn.
MOST_FANS, FEW_FANS = 5, 3


def _along(targets: ResultTree, quantities: list[Quantity], x: ArrayLike | None) -> GridDim:
    """The horizontal axis: `x`, or else the labels of the site's only dim that is longer than 1."""
    name = quantities[0].site
    site = targets.tree["summary"].dataset[name]
    dims = [str(dim) for dim in site.dims[len(targets.shape) + 1 :] if site.sizes[dim] > 1]
    if len(quantities) < 2:
        raise BiseError(
            f"A fan chart needs a site with several elements, and {quantities[0].name!r} is one number. "
            "Use plot_sweep() or plot_forest()."
        )
    if len(dims) > 1:
        raise BiseError(
            f"A fan chart runs along one dim, and {name!r} has {len(dims)}: {', '.join(dims)}. "
            f"Take a part, such as result.isel({{{dims[-1]!r}: 0}})."
        )
    if x is None:
        return GridDim(dims[0], site[dims[0]].values)
    values = np.squeeze(np.asarray(x))
    if values.shape != (len(quantities),):
        raise BiseError(
            f"x must hold one value for each of the {len(quantities)} elements of {name!r}, "
            f"but its shape is {np.shape(x)}."
        )
    return GridDim(str(getattr(x, "name", None) or "x"), values)


def _chosen(targets: ResultTree, quantities: list[Quantity]) -> np.ndarray:
    """The targets to draw, which are all of them if they are few.

    A long sweep along one ordered dim shows its two ends, and its base or else its middle. Any other long
    sweep shows the targets that move most.
    """
    if targets.size <= MOST_FANS:
        return targets.order
    if len(targets.varied) == 1 and targets.axes[targets.varied[0]].ordered:
        base = targets.at_base(quantities)
        middle = base[0] if len(base) else targets.order[targets.size // 2]
        return targets.order[np.isin(targets.order, [targets.order[0], middle, targets.order[-1]])]
    return selection.that_matter(targets, quantities, FEW_FANS)


def _intervals(targets: ResultTree, statistics: Statistics, lone: bool) -> dict[str, np.ndarray]:
    """The two ends of each band, by its name. A `lone` target also gets the 90% interval."""
    level, ends = targets.interval
    named = {level: ends, "90%": ("q5", "q95")} if lone else {level: ends}
    return {f"{level} interval": np.stack([statistics[end] for end in ends]) for level, ends in named.items()}


def _draw(
    ax: "Axes", x: np.ndarray, centre: np.ndarray, bands: dict[str, np.ndarray], label: str, joined: bool
) -> None:
    """A line within its bands, or points with bars if the elements have no order and so are not `joined`."""
    (line,) = ax.plot(x, centre, "" if joined else "o", label=canvas.legend_label(label), gid="estimate")
    line.set_markersize(4)
    colour = line.get_color()
    for name, (low, high) in bands.items():
        if joined:
            # Each band has an edge line, which shows where it ends even under the bands of other targets.
            ax.fill_between(x, low, high, facecolor=(colour, 0.14), edgecolor=(colour, 0.7), linewidth=0.6)
        else:
            ax.vlines(x, low, high, color=colour, alpha=0.35, linewidth=3)
        ax.collections[-1].set(label=canvas.escaped(name), gid="posterior")


def plot_predictions(
    result: xr.DataTree, var_name: str, *, x: ArrayLike | None = None, ax: "Axes | None" = None
) -> "Axes":
    """A fan chart: a site's median and its interval along its one dim, overlaid for a few targets.

    Of a sweep of more than five targets, three are drawn: the ends, and the base or the middle. Choose others
    with `result.sel(...)`. An unreliable target is dotted and has no band. A site that is 0 or 1 is drawn as
    its probability, with the Monte Carlo error.

    Parameters
    ----------
    result
        From `reweight`, `sweep` or `expect`, usually with `predict=`.
    var_name
        A site with one dim.
    x
        Each element's place on the horizontal axis: numbers or dates, in any order. The default is the labels
        of the site's dim.
    ax
        Where to draw. The default is a new figure.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> study = bise.sweep(mcmc, {"tau_scale": [2, 5]})
    >>> ax = bise.plot_predictions(study, "theta", x=y)
    >>> [text.get_text() for text in ax.get_legend().get_texts()]
    ['tau_scale = 2', 'tau_scale = 5', '90% interval']
    """
    targets = ResultTree(result)
    quantities = targets.sites.of_one(var_name)
    axis, chosen = _along(targets, quantities, x), _chosen(targets, quantities)
    every = {name: each.reshape(targets.size, -1) for name, each in targets.statistics(quantities).items()}
    event = is_event(every).all()

    ax, scale = canvas.axes(ax), Scale(axis)
    if axis.values.dtype.kind == "M":
        order = np.argsort(axis.values)
        places, joined = axis.values[order], True
        ax.set_xlabel(canvas.escaped(axis.name))
    else:
        order, places, joined = axis.order, scale.places, scale.continuous
        scale.apply(ax, "x")
    for number, target in enumerate(chosen):
        statistics = {name: values[target, order] for name, values in every.items()}
        centre = statistics["mean" if event else "q50"]
        label = targets.name(target) or ("probability" if event else "median")
        # On an axis of names, each target is shifted a little, so that the targets' bars stand side by side.
        at = places if joined else places + 0.12 * (number - (len(chosen) - 1) / 2)
        if not targets.reliable.flat[target]:
            label = canvas.legend_label(f"{label} ({canvas.UNRELIABLE})")
            ax.plot(at, centre, ":" if joined else "x", label=label, gid="unreliable")
            continue
        if event:
            margin = canvas.ERRORS * statistics["mcse_mean"]
            bands = {canvas.MONTE_CARLO: np.clip([centre - margin, centre + margin], 0, 1)}
        else:
            bands = _intervals(targets, statistics, lone=len(chosen) == 1)
        _draw(ax, at, centre, bands, label, joined)
    ax.set_ylabel(canvas.escaped(quantities[0].site))
    legends.place(ax, canvas.unprobed(targets.verdicts.ravel()[chosen]))
    return ax
