"""A design's power or type I error: the share of simulated data sets in which it succeeds."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass, fields

import numpy as np
import xarray as xr

from bise_ppl._errors import BiseError, refuses_loose_settings, unknown_name, warn_unreliable
from bise_ppl._faults import Fault
from bise_ppl._model.settings import show
from bise_ppl._result.quantities import Sites, unknown_statistic
from bise_ppl._routes.moment_match import MomentMatching
from bise_ppl._routes.transport.route import Transport
from bise_ppl._studies.grids import grid_of
from bise_ppl._targets.change import as_names
from bise_ppl.core import rates


@dataclass(frozen=True)
class _Cell:
    """The result's variables, at one point of its dims."""

    rate: float
    mcse_rate: float
    lower: float
    upper: float
    count: int
    reliable: bool
    reason: str
    probed: bool


def _estimates(
    result: xr.DataTree, var_name: str, statistic: str, grid: xr.DataArray
) -> tuple[xr.DataArray, xr.DataArray, xr.DataArray]:
    """A statistic at every target, its error, and whether both can be trusted."""
    diagnostics = result["diagnostics"].to_dataset()
    # A target whose only fault is to miss the requested precision still has a valid standard error. It is
    # trusted, since the error of the rate includes that error.
    trusted = grid | (diagnostics["faults"] == Fault.IMPRECISE.code)
    known: dict[str, xr.DataArray] = {}
    for group in ("summary", "shift"):
        if group in result.children:
            array = Sites(result[group].to_dataset(), grid.ndim + 1).array(var_name)
            dim = array.dims[grid.ndim]
            known |= {str(name): array.sel({dim: name}, drop=True) for name in array[dim].values}
    choices = [name for name in known if f"mcse_{name}" in known]
    if not isinstance(statistic, str) or statistic not in choices:
        raise unknown_statistic(statistic, choices)
    if statistic.endswith("shift"):
        trusted = trusted & diagnostics["base_reliable"]
    # The arrays are combined by position, because a group renames a dim that clashes with one of its
    # variables, and so the groups may name a dim differently.
    values, errors = known[statistic], known[f"mcse_{statistic}"]
    own_axes = (1,) * (values.ndim - grid.ndim)
    usable = trusted.values.reshape(*grid.shape, *own_axes) & np.isfinite(values.values + errors.values)
    if not statistic.startswith("q"):
        usable &= known["heavy_tailed"].values != 1
    return values, errors, values.copy(data=usable)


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
    if np.ndim(threshold) or np.asarray(threshold).dtype.kind not in "fiu" or not np.isfinite(threshold):
        raise BiseError(f"threshold must be one finite number, not {show(threshold)}.")
    dims = as_names(dim, "dim")
    for name in dims or [""]:
        if name not in grid.dims:
            raise unknown_name("dim", name, map(str, grid.dims))
    values, errors, usable = _estimates(result, var_name, statistic, grid)
    diagnostics = result["diagnostics"].dataset
    has_own_draws = np.isin(diagnostics["route"].values, [MomentMatching.name, Transport.name])
    # Predictions use the same simulation noise at all targets, so their errors are treated as shared even
    # where a target has its own draws.
    has_own_draws &= "predict" not in result.attrs
    by_target = (*grid.shape, *(1,) * (values.ndim - grid.ndim))
    share_draws = ~has_own_draws.reshape(by_target)
    probed = diagnostics["probed"].values.reshape(by_target)

    axes = [grid.dims.index(name) for name in dims]
    rest = values.isel({values.dims[axis]: 0 for axis in axes}, drop=True)
    arrays = [values.values - float(threshold), errors.values, usable.values, share_draws, probed]
    by_cell = [
        np.moveaxis(array, axes, range(-len(axes), 0)).reshape(rest.size, -1)
        for array in np.broadcast_arrays(*arrays)
    ]
    cells = [_cell(*each) for each in zip(*by_cell, strict=True)]

    reasons = [cell.reason for cell in cells if cell.reason]
    if reasons:
        which = "The rate is" if len(cells) == 1 else f"{len(reasons)} of {len(cells)} rates are"
        warn_unreliable(f"{which} unreliable: {reasons[0]}")
    names = [each.name for each in fields(_Cell)]
    rest = rest.rename({name: f"{name}_" for name in names if name in rest.coords})
    variables = {
        name: (rest.dims, np.reshape(column, rest.shape))
        for name, column in zip(names, zip(*map(astuple, cells), strict=True), strict=True)
    }
    attrs = {
        "var_name": var_name,
        "statistic": statistic,
        "threshold": float(threshold),
        "dim": ", ".join(dims),
    }
    return xr.Dataset(variables, rest.coords, attrs)
