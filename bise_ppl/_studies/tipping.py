"""The value of a setting at which a conclusion changes."""

from dataclasses import dataclass
from numbers import Real
from typing import NamedTuple

import numpy as np
import xarray as xr
from scipy.special import ndtri

from bise_ppl._errors import BiseError
from bise_ppl._model.settings import show
from bise_ppl._result.rounding import rounded
from bise_ppl._studies.arguments import finite_threshold
from bise_ppl._studies.grids import NOT_PROBED, Scale, SweptStatistic, axis_of, grid_of, is_numeric
from bise_ppl.core import curves
from bise_ppl.core.curves import Crossing

_VERBS = {1: "rises above", -1: "falls below", 0: "touches"}


class _Point(NamedTuple):
    """The tipping point of one curve. Each field becomes a variable of the result."""

    value: float
    lower: float
    upper: float
    crossings: int
    reliable_from: float
    reliable_to: float
    heavy_tailed: bool
    probed: bool
    message: str


@dataclass(frozen=True)
class _Finder:
    """Finds threshold crossings along one dim. `home` is the first run's value on that dim, or NaN."""

    dim: str
    scale: Scale
    home: float
    subject: str
    threshold: float
    prob: float

    def _error(self, crossing: Crossing) -> float:
        """A crossing's standard error, implied by the nearer end of its interval. NaN without a root."""
        root, *ends = map(self.scale.value, (crossing.root, crossing.lower, crossing.upper))
        return float(np.abs(np.subtract(ends, root)).min() / ndtri((1 + self.prob) / 2))

    def _clause(self, crossing: Crossing) -> str:
        def shown(point: float) -> str:
            value, error = self.scale.value(point), self._error(crossing)
            return rounded(value, error) if 0 < error < np.inf else show(value)

        start = f"{_VERBS[crossing.direction]} {show(self.threshold)}"
        lower = shown(crossing.lower) if np.isfinite(crossing.lower) else "below the reliable range"
        upper = shown(crossing.upper) if np.isfinite(crossing.upper) else "beyond the reliable range"
        if np.isnan(crossing.root):
            return (
                f"{start} among unreliable targets, from {self.dim} = {lower} to {upper}, so add a run there"
            )
        interval = f"{100 * self.prob:g}% interval: from {lower} to {upper}"
        return f"{start} at {self.dim} = {shown(crossing.root)} ({interval})"

    def _range(self, usable: np.ndarray) -> str:
        ends = [
            (self.scale.values[part][0], self.scale.values[part][-1]) for part in curves.stretches(usable)
        ]
        spans = [" to ".join(dict.fromkeys(map(show, pair))) for pair in ends]
        return f"the reliable range, {self.dim} = {' and '.join(spans)}"

    def _without_crossing(self, excess: np.ndarray, margin: np.ndarray, usable: np.ndarray) -> str:
        if not usable.any():
            return f"{self.subject} has no reliable value on this grid. Add a run there, or use explore()."
        text = f"{self.subject} does not cross {show(self.threshold)} within {self._range(usable)}."
        side = {1: "above", -1: "below", 0: "at"}[int(np.sign(excess[usable][0]))]
        near = self.scale.values[usable & (np.abs(excess) <= margin)]
        doubt = f", but comes within its error of it at {self.dim} = {show(near[0])}" if len(near) else ""
        return f"{text} It stays {side} it{doubt}."

    def _nearest(self, found: list[Crossing]) -> Crossing:
        def distance(crossing: Crossing) -> float:
            lower, upper = self.scale.value(crossing.lower), self.scale.value(crossing.upper)
            if self.scale.logarithmic and self.home > 0:
                return max(crossing.lower - np.log(self.home), np.log(self.home) - crossing.upper)
            return max(lower - self.home, self.home - upper)

        return min(found, key=distance) if np.isfinite(self.home) else found[0]

    def point(self, *by_label: np.ndarray) -> _Point:
        """The tipping point of one curve.

        `by_label` is its values, errors, and flags for reliable, heavy-tailed and probed, in the sweep's
        order.
        """
        values, errors, reliable, heavy, probed = (each[self.scale.index] for each in by_label)
        excess, margin = values.astype(float) - self.threshold, ndtri((1 + self.prob) / 2) * errors
        usable = reliable & np.isfinite(excess + margin)
        found = curves.crossings(self.scale.points, excess, margin, usable)
        value = lower = upper = np.nan
        if found:
            nearest = self._nearest(found)[:3]
            value, lower, upper = (self.scale.value(at) if np.isfinite(at) else at for at in nearest)
            message = f"{self.subject} {', and '.join(map(self._clause, found))}."
            if not usable.all():
                message += f" Nothing is known outside {self._range(usable)}."
        else:
            message = self._without_crossing(excess, margin, usable)
        is_heavy, is_probed = bool(heavy[usable].any()), bool(probed[usable].all())
        if is_heavy:
            message += " Its tail is heavy, so a quantile is safer."
        if not is_probed:
            message += f" {NOT_PROBED}"
        first, last = self.scale.values[usable][[0, -1]] if usable.any() else (np.nan, np.nan)
        return _Point(value, lower, upper, len(found), first, last, is_heavy, is_probed, message)


def _axis(grid: xr.DataArray, dim: str | None) -> int:
    numeric = [str(name) for name in grid.dims if is_numeric(grid[name])]
    if dim is not None:
        return axis_of(grid, dim, numeric, "numeric grid dim")
    if not numeric:
        raise BiseError("A tipping point needs a grid of numbers, and this one has only labels.")
    if len(numeric) > 1:
        raise BiseError(f"The grid has the numeric dims {numeric}. Say with dim= which one to follow.")
    return grid.dims.index(numeric[0])


def tipping_point(
    result: xr.DataTree,
    var_name: str,
    threshold: float,
    *,
    statistic: str = "mean",
    dim: str | None = None,
    prob: float = 0.95,
) -> xr.Dataset:
    """The value of a setting at which a quantity crosses a threshold, with an interval.

    Only reliable targets are read. The interval holds the values at which the threshold lies within the
    quantity's Monte Carlo error, widened by the doubt in interpolating between the grid's points.

    Parameters
    ----------
    result
        From `sweep`, or from `expect` with a grid.
    var_name
        A site, or an element such as `"theta[Ohio]"`. For `expect` it is `"value"`, or a key that `fn`
        returns.
    threshold
        The level at which the conclusion changes.
    statistic
        `"mean"`, `"sd"`, `"q5"`, `"q50"` or `"q95"`, or with a base `"shift"` or `"standardized_shift"`.
    dim
        The grid dim to follow, if more than one is numeric.
    prob
        The interval's probability.

    Returns
    -------
    xarray.Dataset
        Over the other grid dims and the site's own: `value`, `lower` and `upper`, the number of `crossings`,
        the ends of the reliable range, `reliable_from` and `reliable_to`, and a `message`. Of several
        crossings, the message lists all, and `value` is the one nearest the first run. It is NaN where
        there is none, or where it falls among unreliable targets. A bound beyond the range is infinite.
        `probed` says whether all the reliable targets were probed. Where `heavy_tailed` is true, the interval
        rests on errors that are not valid.

    Examples
    --------
    >>> study = bise.sweep(mcmc, {"mu_scale": np.linspace(2, 5, 16)}, var_names="mu")
    >>> found = bise.tipping_point(study, "mu", 3.0)
    >>> bise.report(found)  # doctest: +ELLIPSIS
    The mean of 'mu' rises above 3.0 at mu_scale = 3... (95% interval: from 3... to 3...).
    """
    grid = grid_of(result, "tipping_point")
    threshold = finite_threshold(threshold)
    if not isinstance(prob, Real) or not 0 < float(prob) < 1:
        raise BiseError(f"prob must lie between 0 and 1, such as 0.95, not {show(prob)}.")
    axis, diagnostics = _axis(grid, dim), result["diagnostics"].to_dataset()
    swept, name = SweptStatistic.of(result, var_name, statistic), str(grid.dims[axis])
    reliable = swept.spread(grid.values & swept.base_reliable)
    probed = swept.spread(np.asarray(diagnostics.get("probed", True)))
    home = float(np.ravel(diagnostics.get(f"run_{name}", np.nan))[0])
    finder = _Finder(name, Scale.of(grid[name]), home, f"The {statistic} of {var_name!r}", threshold, prob)
    arrays = swept.values.values, swept.errors, reliable, swept.heavy_tailed, probed
    found = swept.reduce([axis], finder.point, *arrays)
    return found.assign_attrs(
        dim=name, var_name=var_name, statistic=statistic, threshold=threshold, prob=prob
    )
