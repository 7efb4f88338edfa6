"""The settings that maximise the evidence."""

import numpy as np
import xarray as xr

from bise_ppl._errors import BiseError, warn_unreliable
from bise_ppl._model.settings import show
from bise_ppl._result.rounding import rounded
from bise_ppl._studies.evidence_of_sweep import UNRECORDED, check_comparable
from bise_ppl._studies.grids import NOT_PROBED, Scale, grid_of, is_numeric
from bise_ppl._verdict.wording import sentence
from bise_ppl.core import curves

# A difference in log evidence under this many standard errors may be noise, at the usual 5% level.
_ERRORS = 2.0
Place = tuple[int, ...]


def _evidence(diagnostics: xr.Dataset, grid: xr.DataArray) -> str:
    """The name of the diagnostic to maximise: whichever of two is finite at more reliable targets.

    The evidence ratio to the first run is unknown for targets too far from it. The Bayes factor against the
    sweep's base may then still be known.
    """
    names = [name for name in ("log_evidence_ratio", "log_bayes_factor") if name in diagnostics]
    return max(names, key=lambda name: int((np.isfinite(diagnostics[name]) & grid).sum()))


def _window(usable: np.ndarray, best: Place, numeric: list[int]) -> tuple[slice, ...]:
    """Slices for a box of `usable` targets around `best`, up to five wide along each numeric axis."""
    window = [slice(at, at + 1) for at in best]
    for reach in (1, 2):
        for axis in numeric:
            for side in (-1, 1):
                old, edge = window[axis], best[axis] + side * reach
                window[axis] = slice(min(old.start, edge), max(old.stop, edge + 1))
                if not 0 <= edge < usable.shape[axis] or not usable[tuple(window)].all():
                    window[axis] = old
    return tuple(window)


def _edges(usable: np.ndarray, axis: int) -> dict[str, np.ndarray]:
    """Two masks of usable targets: those at an end of `axis`, and those next to an unusable target on it.

    Each mask's key is the end of a sentence that describes that kind of edge.
    """
    rows = np.moveaxis(usable, axis, 0)
    ends, brinks = np.zeros_like(rows), np.zeros_like(rows)
    ends[[0, -1]] = True
    brinks[1:] |= ~rows[:-1]
    brinks[:-1] |= ~rows[1:]
    found = {"the grid in {}, so widen the grid": ends, "the runs' reach in {}, so add a run there": brinks}
    return {text: np.moveaxis(mask, 0, axis) & usable for text, mask in found.items()}


def _doubts(
    values: np.ndarray, usable: np.ndarray, close: np.ndarray, best: Place, dims: dict[int, str]
) -> list[str]:
    """Sentences on why the maximum may lie elsewhere than at `best`.

    `close` marks the targets whose evidence is within error of the highest. `dims` names the numeric axes
    that have more than one value.
    """
    edges = {
        text.format(dim): mask for axis, dim in dims.items() for text, mask in _edges(usable, axis).items()
    }
    if doubts := [f"That is at the edge of {text}." for text, mask in edges.items() if mask[best]]:
        return doubts
    doubts = [
        f"The evidence is as high, within its error, at the edge of {text}."
        for text, mask in edges.items()
        if (mask & close).any()
    ]
    if (~usable & (values > values[best])).any():
        doubts.append("The evidence may be higher at some unreliable targets, so add a run there.")
    elif not usable.any(axis=tuple(dims)).all():
        doubts.append("Some targets are unreliable, and could not be compared.")
    return doubts


def _bounds(scale: Scale, close: np.ndarray, axis: int) -> tuple[float, float]:
    """The nearest grid values below and above all the `close` targets, or infinity where the grid ends."""
    at, padded = np.nonzero(close)[axis], np.r_[-np.inf, scale.values, np.inf]
    return float(padded[at.min()]), float(padded[at.max() + 2])


def empirical_bayes(result: xr.DataTree) -> xr.Dataset:
    """The settings that maximise the evidence over a sweep's grid.

    Only reliable targets are read. Numeric settings are refined between the grid's points, by a polynomial
    through the nearest five along each dim. Any other dim, such as `alternative`, gives its best label.

    Parameters
    ----------
    result
        From `sweep`, over one or more settings. It is refused unless its targets' evidence compares: they
        must have the same data and weights, and priors that are proper or the very same.

    Returns
    -------
    xarray.Dataset
        The best value of each grid dim, under its name, the `log_evidence_ratio` there with its `mcse_`,
        `at_edge`, `probed` and a `message`. `at_edge` is true if the maximum may lie outside the grid, or
        outside what the runs reach reliably. Fields such as `scale_lower` and `scale_upper` enclose the
        targets whose evidence is within Monte Carlo error of the highest.

    Examples
    --------
    >>> study = bise.sweep(mcmc, {"tau_scale": np.geomspace(2, 5, 10)}, var_names="tau")
    >>> best = bise.empirical_bayes(study)
    >>> float(best["tau_scale"]), bool(best["at_edge"])
    (2.0, True)
    """
    grid = grid_of(result, "empirical_bayes")
    diagnostics, dims = result["diagnostics"].to_dataset(), [str(dim) for dim in grid.dims]
    is_checked = check_comparable(diagnostics, dims, "empirical_bayes")
    field = _evidence(diagnostics, grid)
    scales = {axis: Scale.of(grid[dim]) for axis, dim in enumerate(dims) if is_numeric(grid[dim])}
    diagnostics = diagnostics.isel({dims[axis]: scale.index for axis, scale in scales.items()})
    values, errors, reliable = (diagnostics[name].values for name in (field, f"mcse_{field}", "reliable"))
    usable = reliable & np.isfinite(values)
    if not usable.any():
        raise BiseError(
            "No target has a reliable evidence. Add a run within the grid, or if no overlap links the grid "
            "to the first run, put a nearer run first."
        )
    best = tuple(map(int, np.unravel_index(np.where(usable, values, -np.inf).argmax(), values.shape)))
    window = _window(usable, best, list(scales))
    points = [
        scales[axis].points if axis in scales else np.zeros(size) for axis, size in enumerate(values.shape)
    ]
    place, height = curves.peak(
        [row[part] for row, part in zip(points, window, strict=True)],
        values[window].astype(float),
        [row[at] for row, at in zip(points, best, strict=True)],
    )
    found: dict[str, object] = {
        dim: scales[axis].value(place[axis]) if axis in scales else diagnostics[dim].values[best[axis]]
        for axis, dim in enumerate(dims)
    }
    varied = {axis: dims[axis] for axis, scale in scales.items() if len(scale.values) > 1}
    # The two errors are combined as if independent. The targets share draws, which makes the true error of a
    # difference smaller, so this errs towards counting a target as close.
    close = usable & (values >= values[best] - _ERRORS * np.hypot(errors, errors[best]))
    doubts = _doubts(values, usable, close, best, varied)
    cautions = [] if is_checked else [f"{sentence(UNRECORDED)} Run the sweep again before you rely on it."]
    if cautions:
        warn_unreliable(cautions[0])
    is_probed = bool(diagnostics["probed"].values[usable].all())
    if not is_probed:
        cautions.append(NOT_PROBED)
    fields: dict[str, object] = {}
    shown = {dim: show(value) for dim, value in found.items()}
    for axis, dim in varied.items():
        lower, upper = _bounds(scales[axis], close, axis)
        fields[f"{dim}_lower"], fields[f"{dim}_upper"] = lower, upper
        # The bounds lie about two standard errors to each side, which gives an error to round by.
        shown[dim] = rounded(scales[axis].value(place[axis]), (upper - lower) / (2 * _ERRORS))
    where = ", ".join(f"{dim} = {text}" for dim, text in shown.items())
    fields |= {
        field: height,
        f"mcse_{field}": float(errors[best]),
        "at_edge": bool(doubts),
        "probed": is_probed,
        "message": " ".join([f"The evidence is highest at {where}.", *doubts, *cautions]),
    }
    return xr.Dataset({dim + "_" * (dim in fields): value for dim, value in found.items()} | fields)
