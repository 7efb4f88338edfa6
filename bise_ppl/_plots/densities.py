"""Posteriors laid over each other."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr
from scipy.ndimage import gaussian_filter1d

from bise_ppl._errors import BiseError
from bise_ppl._plots import canvas, legends
from bise_ppl._plots.curves import MOST_CURVES
from bise_ppl._report.tree import ResultTree
from bise_ppl._result.quantities import stacked

if TYPE_CHECKING:
    from matplotlib.axes import Axes

BINS, SPREAD_OVER, MOST_VALUES = 1024, 5, 50


@dataclass(frozen=True)
class Sample:
    """One target's finite draws of the quantity called `subject`."""

    name: str
    subject: str
    draws: np.ndarray
    ess: float
    reliable: bool


def _samples(result: xr.DataTree, var_name: str | None, label: str) -> list[Sample]:
    targets = ResultTree(result)
    quantity, chosen = targets.sites.one(var_name), targets.order
    if "posterior" not in result.children:
        raise BiseError('The result holds no draws. Pass groups="posterior" to the call that made it.')
    if len(chosen) > MOST_CURVES:
        if len(targets.varied) > 1 or not targets.axes[targets.varied[0]].numeric:
            raise BiseError(
                f"That would be {len(chosen)} curves, and {MOST_CURVES} fit. Take a part with result.isel()."
            )
        chosen = chosen[np.linspace(0, len(chosen) - 1, SPREAD_OVER).round().astype(int)]
    draws = (
        stacked(result["posterior"].to_dataset(), [quantity])
        .reshape(targets.reliable.size, -1)[chosen]
        .astype(float)
    )
    names = [", ".join(filter(None, [label, targets.name(target)])) for target in chosen]
    verdicts = np.ravel(targets.diagnostic("ess"))[chosen], np.ravel(targets.reliable)[chosen]
    return [
        Sample(name, quantity.name, each[np.isfinite(each)], ess, reliable)
        for name, each, ess, reliable in zip(names, draws, *verdicts, strict=True)
    ]


def _density(sample: Sample) -> tuple[np.ndarray, np.ndarray]:
    """A kernel estimate, reflected at the extreme draws so that no mass crosses a bound of the support."""
    draws = sample.draws
    low, first, third, high = np.quantile(draws, [0.02, 0.25, 0.75, 0.98])
    span = (high - low) or np.ptp(draws)
    # A heavy tail would leave the bulk a few bins.
    ends = max(draws.min(), low - span / 2), min(draws.max(), high + span / 2)
    counts, edges = np.histogram(draws, BINS, ends)
    step = edges[1] - edges[0]
    # Silverman's rule. A resample repeats its draws, so it counts for their effective number.
    width = (
        0.9 * min(draws.std(), (third - first) / 1.34 or np.inf) * np.clip(sample.ess, 1, len(draws)) ** -0.2
    )
    return edges[:-1] + step / 2, gaussian_filter1d(counts / (len(draws) * step), max(width / step, 1))


def _masses(sample: Sample, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return values, (sample.draws[:, None] == values).mean(axis=0)


def _discrete_values(samples: list[Sample]) -> np.ndarray | None:
    """The values of a quantity that is whole or constant, if they are few enough to draw one by one."""
    values = np.unique(np.concatenate([each.draws for each in samples]))
    constant = all(each.reliable and not np.ptp(each.draws) for each in samples if len(each.draws))
    return values if len(values) <= MOST_VALUES and (constant or (values % 1 == 0).all()) else None


def _draw(ax: "Axes", sample: Sample, values: np.ndarray | None) -> float:
    """Draw one posterior, as a density or as the probabilities of `values`, and return its height."""
    name = sample.name if sample.reliable else f"{sample.name} ({canvas.UNRELIABLE})".lstrip()
    options: dict[str, Any] = {
        "linestyle": "-" if sample.reliable else ":",
        "label": canvas.legend_label(name),
    }
    if not len(sample.draws):
        ax.plot([], [], **options)
        return 0.0
    if values is not None:
        x, y = _masses(sample, values)
        options["marker"] = "o" if sample.reliable else "x"
    elif np.ptp(sample.draws):
        x, y = _density(sample)
    else:
        # A point mass has no density. It is a line as tall as the axes.
        ax.plot(sample.draws[[0, 0]], [0, 1], transform=ax.get_xaxis_transform(), **options)
        return 0.0
    ax.plot(x, y, **options)
    return float(y.max())


def plot_densities(
    result: xr.DataTree | dict[str, xr.DataTree] | list[xr.DataTree],
    var_name: str | None = None,
    *,
    ax: "Axes | None" = None,
) -> "Axes":
    """The posterior of one quantity under each target, overlaid. An unreliable one is dotted, and called so.

    Of a long sweep over one setting, five evenly spaced targets are drawn.

    Parameters
    ----------
    result
        From `reweight`, or from `sweep` with `groups="posterior"`. Or several, in a list or a dict by name.
    var_name
        A scalar site, or an element such as `"theta[0]"`. A discrete one is drawn as probabilities.
    ax
        Where to draw. The default is a new figure.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> study = bise.sweep(mcmc, {"tau_scale": [1, 5]}, groups="posterior")
    >>> [text.get_text() for text in bise.plot_densities(study, "tau").get_legend().get_texts()]
    ['tau_scale = 1', 'tau_scale = 5']
    """
    from matplotlib.ticker import MaxNLocator

    if isinstance(result, list):
        result = {f"result {at}": each for at, each in enumerate(result)}
    named: dict[str, Any] = result if isinstance(result, dict) and result else {"": result}
    samples = [sample for label, each in named.items() for sample in _samples(each, var_name, str(label))]
    values, ax = _discrete_values(samples), canvas.axes(ax)
    earlier = ax.get_ylim()[1] if ax.has_data() else 0
    heights = [_draw(ax, sample, values) for sample in samples]
    peak = max(height if sample.reliable else 0 for height, sample in zip(heights, samples, strict=True))
    # A few repeated draws make a spike, which must not flatten the reliable curves.
    ax.set_ylim(0, max(earlier, min(1.05 * max(heights), 1.5 * peak or np.inf)) or None)
    if values is not None:
        ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
    ax.set(xlabel=canvas.escaped(samples[0].subject), ylabel="density" if values is None else "probability")
    legends.place(ax)
    return ax
