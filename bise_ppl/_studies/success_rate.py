"""A design's power or type I error: the share of simulated data sets in which it succeeds."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import xarray as xr

from bise_ppl._errors import refuses_loose_settings, unknown_name, warn_unreliable
from bise_ppl._faults import Fault
from bise_ppl._routes.moment_match import MomentMatching
from bise_ppl._routes.transport.route import Transport
from bise_ppl._studies.arguments import finite_threshold
from bise_ppl._studies.grids import SweptStatistic, grid_of
from bise_ppl._targets.change import as_names
from bise_ppl.core import rates


class _Cell(NamedTuple):
    """One success rate with its bounds and verdict. Each field becomes a variable of the result."""

    rate: float
    mcse_rate: float
    lower: float
    upper: float
    count: int  # type: ignore[assignment]  # It hides the method of a tuple.
    reliable: bool
    reason: str
    probed: bool


def _cell(
    margins: np.ndarray, errors: np.ndarray, usable: np.ndarray, share_draws: np.ndarray, probed: np.ndarray
) -> _Cell:
    count, unusable = len(margins), np.count_nonzero(~usable)
    found = rates.rate(margins, np.where(usable, errors, 0.0), share_draws)
    lower = np.count_nonzero(usable & (margins > 0)) / count
    upper = lower + unusable / count
    error = float(np.hypot(found.sampling, found.noise))
    reason = ""
    # A target with no reliable estimate could be a success or a failure. The rate still counts as reliable if
    # the share of such targets is no larger than the rate's standard error.
    if upper - lower > error:
        reason = (
            f"{unusable:,} of {count:,} targets have no reliable estimate, so the rate may lie anywhere from "
            f"{lower:.3g} to {upper:.3g}. The sweep's diagnostics say why."
        )
    doubt = max(found.value - lower, upper - found.value)
    mcse = float(np.hypot(error, doubt))
    return _Cell(found.value, mcse, lower, upper, count, not reason, reason, bool(probed[usable].all()))


@refuses_loose_settings
def success_rate(
    result: xr.DataTree,
    var_name: str,
    threshold: float,
    *,
    statistic: str = "mean",
    dim: str | Sequence[str] = "replicate",
) -> xr.Dataset:
    """The share of targets at which a statistic is over a threshold: a design's power, or its type I error.

    Give the same `threshold` to `sweep` or `expect` too. They then spend more draws on the close decisions,
    and Monte Carlo noise adds next to nothing to the error.

    Parameters
    ----------
    result
        From `sweep` or `expect`, usually with `datasets`.
    var_name
        A site, or an element such as `"theta[0]"`. For `expect` it is `"value"`, or a key that `fn` returns.
    threshold
        The level that the statistic must exceed for a success.
    statistic
        Any that has an error, such as `"mean"` or `"q5"`, or with a base `"shift"`.
    dim
        The dim, or dims, along which the targets are independent repeats of the experiment.

    Returns
    -------
    xarray.Dataset
        Over the other dims: `rate`, and `mcse_rate`, which counts the simulation and each decision's Monte
        Carlo noise. `lower` and `upper` are the rates if every unreliable target failed, or succeeded, and
        `count` is the number of targets. `reliable` is false, with a `reason`, where those bounds are farther
        apart than the error. `probed` says whether all the reliable targets were probed.

    Warns
    -----
    UnreliableWarning
        If any rate cannot be trusted.

    Examples
    --------
    >>> simulated = y + np.random.default_rng(0).normal(0, 1, (20, 8))
    >>> trials = bise.expect(mcmc, lambda draw: draw["mu"] > 0, datasets={"y": simulated})
    >>> float(bise.success_rate(trials, "value", 0.5)["rate"])
    1.0
    """
    grid = grid_of(result, "success_rate")
    threshold = finite_threshold(threshold)
    dims = as_names(dim, "dim")
    for name in dims or [""]:
        if name not in grid.dims:
            raise unknown_name("dim", name, map(str, grid.dims))
    swept, diagnostics = SweptStatistic.of(result, var_name, statistic), result["diagnostics"].dataset
    margins = swept.values.values - threshold
    # A target whose only fault is to miss the requested precision still has a valid standard error. It is
    # used, since the error of the rate includes that error.
    has_error = grid.values | (diagnostics["faults"].values == Fault.IMPRECISE.code)
    usable = swept.spread(has_error) & swept.base_reliable & ~swept.heavy_tailed
    usable &= np.isfinite(margins + swept.errors)
    has_own_draws = np.isin(diagnostics["route"].values, [MomentMatching.name, Transport.name])
    # The Monte Carlo errors of targets that reweight the same draws are correlated. Predictions use the same
    # simulation noise at all targets, so they count as sharing draws even where a target has its own.
    share_draws = swept.spread(~has_own_draws | ("predict" in result.attrs))
    probed = swept.spread(diagnostics["probed"].values)

    axes = [grid.dims.index(name) for name in dims]
    found = swept.reduce(axes, _cell, margins, swept.errors, usable, share_draws, probed)
    reasons = [reason for reason in found["reason"].values.flat if reason]
    if reasons:
        count = found["rate"].size
        which = "The rate is" if count == 1 else f"{len(reasons)} of {count} rates are"
        warn_unreliable(f"{which} unreliable: {reasons[0]}")
    return found.assign_attrs(
        var_name=var_name, statistic=statistic, threshold=threshold, dim=", ".join(dims)
    )
