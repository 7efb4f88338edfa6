"""The settings or observations that matter most."""

from numbers import Integral
from typing import TYPE_CHECKING

import numpy as np
import xarray as xr

from bise_ppl._errors import BiseError
from bise_ppl._plots import canvas, rows
from bise_ppl._plots.estimates import Estimates
from bise_ppl._report.kinds import as_result
from bise_ppl._report.study import Study
from bise_ppl._report.text import count
from bise_ppl._result.quantities import Quantity

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def draw(ax: "Axes | None", study: Study, quantities: list[Quantity], top: int) -> "Axes":
    """Draw the `top` settings or observations, each with its effect on the quantity that it moves most."""
    order, moved, statistics = study.ranking(quantities)
    value = statistics[study.effect]
    trusted = study.reliable[order] & np.isfinite(value) & ~study.heavy_tailed(moved)
    names = [
        f"{name} on {quantity.name}" if len(quantities) > 1 and np.isfinite(each) else name
        for name, quantity, each in zip(study.names[order].tolist(), moved, value, strict=True)
    ][:top]
    effects = Estimates.bare(value, statistics[f"mcse_{study.effect}"], trusted).take(np.arange(len(names)))

    ax = canvas.axes(ax, names)
    ax.axvline(0, color=canvas.style("text.color"), linewidth=0.8)
    step = "for one step up" if study.kind == "setting" else "for one more unit of weight"
    rows.draw(ax, names, effects, "when it is left out" if study.has_shifts else step)
    title = f"shift in {quantities[0].name if len(quantities) == 1 else 'the mean'}, in posterior sds"
    hidden = int((~trusted[top:]).sum())
    if hidden and trusted.any():
        title += f"\n({count(hidden, 'unreliable row')} not shown)"
    rows.finish(ax, len(names), title, canvas.unprobed(study.verdicts[order[:top]]))
    return ax


def plot_ranking(
    result: xr.Dataset, var_name: str | None = None, *, top: int = 15, ax: "Axes | None" = None
) -> "Axes":
    """The settings or observations that move a quantity most, in posterior sds, with Monte Carlo errors.

    Observations and folds are ranked by what leaving each out really does, and settings by their derivatives.
    An unreliable row is a grey cross with no bar, and its label says so. Such a row might belong anywhere, so
    the axis's label counts those that are cut off.

    Parameters
    ----------
    result
        From `derivatives` or `influence`.
    var_name
        A site, or an element such as `"theta[0]"`. The default is all of them. Of several quantities, each
        row shows the one that it moves most.
    top
        How many rows to draw.
    ax
        Where to draw. The default is a new figure.

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> ax = bise.plot_ranking(bise.derivatives(mcmc, var_names="mu"))
    >>> [text.get_text() for text in ax.get_yticklabels()]
    ['mu_scale', 'mu.loc', 'tau_scale']
    """
    study = Study(as_result(result))
    if study.kind == "component":
        raise BiseError("A ranking needs derivatives() or influence(). Read a sensitivity() with report().")
    if not isinstance(top, Integral) or top < 1:
        raise BiseError(f"top must be a whole number, 1 or more, not {top!r}.")
    return draw(ax, study, study.sites.pick(var_name), top)
