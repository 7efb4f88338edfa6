"""Posteriors laid over each other."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import xarray as xr
from scipy.ndimage import gaussian_filter1d

from bise_ppl._errors import BiseError
from bise_ppl._plots import canvas, legends
from bise_ppl._plots.curves import MOST_CURVES
from bise_ppl._plots.scales import Scale
from bise_ppl._report import text
from bise_ppl._report.tree import GridDim, ResultTree
from bise_ppl._result.quantities import stacked

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.typing import ColorType

# A density is estimated on a grid of `BINS` bins. A discrete quantity with at most `MOST_VALUES` values is
# drawn as a probability for each value.
BINS, MOST_VALUES = 1024, 50


@dataclass(frozen=True)
class Sample:
    """One target's finite draws of the quantity called `subject`."""

    name: str
    subject: str
    draws: np.ndarray
    ess: float
    verdict: str

    @property
    def reliable(self) -> bool:
        """Whether the target failed no check."""
        return self.verdict != text.UNRELIABLE


def _samples(targets: ResultTree, var_name: str | None, label: str) -> list[Sample]:
    """Every target's draws, in reading order. A predicted site has its own group."""
    quantity, order = targets.sites.one(var_name), targets.order
    groups = [
        targets.tree[name].to_dataset()
        for name in ("predictions", "posterior")
        if name in targets.tree.children
    ]
    holders = [group for group in groups if quantity.site in group]
    if not holders:
        raise BiseError(
            f'The result holds no draws of {quantity.site!r}. Pass groups="posterior" to the call that '
            'made it, or groups="predictions" with predict=.'
        )
    draws = stacked(holders[0], [quantity]).reshape(targets.size, -1)[order].astype(float)
    names = [", ".join(filter(None, [label, targets.name(target)])) for target in order]
    ess, verdicts = targets.diagnostic("ess").ravel()[order], targets.verdicts.ravel()[order]
    return [
        Sample(name, quantity.name, each[np.isfinite(each)], size, verdict)
        for name, each, size, verdict in zip(names, draws, ess, verdicts, strict=True)
    ]


def _colour_bar(ax: "Axes", axis: GridDim) -> Sequence["ColorType"]:
    """Draw a colour bar for the values of `axis`, and return their colours in reading order."""
    from matplotlib import colors
    from matplotlib.cm import ScalarMappable

    scale = Scale(axis)
    norm = (colors.LogNorm if scale.log else colors.Normalize)(scale.places[0], scale.places[-1])
    shades = ScalarMappable(norm)
    scale.apply(ax.figure.colorbar(shades, ax=ax).ax, "y")
    return [tuple(colour) for colour in shades.to_rgba(scale.places)]


def _varying(results: list[ResultTree], samples: list[Sample]) -> GridDim:
    """What tells the curves apart: the one dim of one sweep, or else the curves' names."""
    if len(results) == 1 and len(results[0].varied) == 1:
        return results[0].axes[results[0].varied[0]]
    return GridDim("", np.array([each.name for each in samples]))


def _density(sample: Sample) -> tuple[np.ndarray, np.ndarray]:
    """A kernel estimate, reflected at the extreme draws so that no mass crosses a bound of the support."""
    draws = sample.draws
    low, first, third, high = np.quantile(draws, [0.02, 0.25, 0.75, 0.98])
    span = (high - low) or np.ptp(draws)
    # The range is cut short, since a heavy tail would otherwise squeeze the bulk of the draws into a few
    # bins.
    ends = max(draws.min(), low - span / 2), min(draws.max(), high + span / 2)
    counts, edges = np.histogram(draws, BINS, ends)
    step = edges[1] - edges[0]
    # The bandwidth follows Silverman's rule. It uses the effective sample size, since a resample repeats
    # draws.
    width = (
        0.9 * min(draws.std(), (third - first) / 1.34 or np.inf) * np.clip(sample.ess, 1, len(draws)) ** -0.2
    )
    return edges[:-1] + step / 2, gaussian_filter1d(counts / (len(draws) * step), max(width / step, 1))


def _masses(sample: Sample, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return values, (sample.draws[:, None] == values).mean(axis=0)


def _discrete_values(samples: list[Sample]) -> np.ndarray | None:
    """The distinct values of a constant or whole-number quantity, if they are few. Otherwise None."""
    values = np.unique(np.concatenate([each.draws for each in samples]))
    constant = all(each.reliable and not np.ptp(each.draws) for each in samples if len(each.draws))
    return values if len(values) <= MOST_VALUES and (constant or (values % 1 == 0).all()) else None


def _draw(ax: "Axes", sample: Sample, values: np.ndarray | None, color: "ColorType | None") -> float:
    """Draw one posterior, as a density or as the probabilities of `values`, and return its height.

    A posterior that has a `color` from a colour bar needs no entry in the legend.
    """
    (line,) = ax.plot([], [], color=color, linestyle="-" if sample.reliable else ":")
    line.set_gid("density" if sample.reliable else "unreliable")
    if color is None:
        name = sample.name if sample.reliable else f"{sample.name} ({canvas.UNRELIABLE})".lstrip()
        line.set_label(canvas.legend_label(name))
    if not len(sample.draws):
        return 0.0
    if values is None and not np.ptp(sample.draws):
        # A point mass has no density, so it is drawn as a vertical line as tall as the axes.
        line.set(xdata=sample.draws[[0, 0]], ydata=[0, 1], transform=ax.get_xaxis_transform())
        ax.update_datalim([[sample.draws[0], 0]])
        return 0.0
    x, y = _density(sample) if values is None else _masses(sample, values)
    line.set_data(x, y)
    ax.update_datalim(np.c_[x, y])
    if values is not None:
        line.set_marker("o" if sample.reliable else "x")
    return float(y.max())


def plot_densities(
    result: xr.DataTree | Mapping[str, xr.DataTree] | Sequence[xr.DataTree],
    var_name: str | None = None,
    *,
    ax: "Axes | None" = None,
) -> "Axes":
    """The posterior of one quantity under each target, overlaid. An unreliable one is dotted, and called so.

    Up to ten curves are named in a legend. More take their colours from a colour bar.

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

    if isinstance(result, list | tuple):
        result = {f"result {at}": each for at, each in enumerate(result)}
    named = result if isinstance(result, dict) and result else {"": result}
    results = {str(label): ResultTree(each) for label, each in named.items()}
    samples = [sample for label, each in results.items() for sample in _samples(each, var_name, label)]
    values, ax = _discrete_values(samples), canvas.axes(ax)
    earlier = ax.get_ylim()[1] if ax.has_data() else 0
    many = len(samples) > MOST_CURVES
    colors = _colour_bar(ax, _varying(list(results.values()), samples)) if many else [None] * len(samples)
    heights = [_draw(ax, sample, values, color) for sample, color in zip(samples, colors, strict=True)]
    if many and not all(sample.reliable for sample in samples):
        ax.plot([], [], ":", color=canvas.GREY, label=canvas.UNRELIABLE)
    ax.autoscale_view()
    peak = max(height if sample.reliable else 0 for height, sample in zip(heights, samples, strict=True))
    # An unreliable target may repeat a few draws, which makes a spike. The axis is capped so that the spike
    # does not flatten the reliable curves.
    ax.set_ylim(0, max(earlier, min(1.05 * max(heights), 1.5 * peak or np.inf)) or None)
    if values is not None:
        ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
    ax.set(xlabel=canvas.escaped(samples[0].subject), ylabel="density" if values is None else "probability")
    legends.place(ax, canvas.unprobed(np.array([sample.verdict for sample in samples])))
    return ax
