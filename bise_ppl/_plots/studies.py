"""Figures of the studies that return a Dataset: success rates, rows dropped in turn, and power scaling."""

from typing import TYPE_CHECKING

import numpy as np
import xarray as xr

from bise_ppl._errors import BiseError
from bise_ppl._plots import canvas, curves, legends
from bise_ppl._plots.estimates import Estimates
from bise_ppl._plots.scales import Scale
from bise_ppl._report import rates, steps, text
from bise_ppl._report.study import Study
from bise_ppl._report.tree import GridDim
from bise_ppl._result.quantities import Quantity

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def layout_of_rates(result: xr.Dataset) -> curves.Curves:
    """How two or more success rates fall into curves."""
    return curves.Curves.of([GridDim(str(dim), result[dim].values) for dim in result["rate"].dims])


def of_rates(result: xr.Dataset) -> curves.Figure:
    """A curve of success rates along the longest numeric dim, for each combination of the other dims."""
    rate = result["rate"]
    if rate.size < 2:
        raise BiseError("A curve needs rates along a dim, such as the true effect. For one, use report().")
    layout = layout_of_rates(result)
    every = Estimates.bare(rate.values, result["mcse_rate"].values, result["reliable"].values.astype(bool))
    lines = layout.split(every._replace(band=np.clip(every.band, 0, 1)))
    title = f"share in which\n{rates.success(result)}"
    note = canvas.unprobed(text.verdicts_of(result))
    return curves.Figure(layout.scale, lines, layout.names, title, "rate", note=note)


def of_steps(result: xr.Dataset) -> curves.Figure:
    """The statistic with all the data, and then after each step of `tipping_rows`."""
    attrs = result.attrs
    if not result.sizes["step"]:
        raise BiseError(f"The search took no step, so there is nothing to draw. {attrs['stopped']}")
    # The search takes a step only from a reliable posterior, so the first point is reliable.
    value, error = np.r_[attrs["start"], result["value"]], np.r_[attrs["mcse_start"], result["mcse_value"]]
    line = Estimates.bare(value, error, np.r_[True, result["reliable"].values.astype(bool)])
    scale = Scale(GridDim(f"{attrs['unit']}s left out", np.r_[0, result["step"].values]))
    statistic, note = (
        text.statistic(attrs["statistic"]),
        canvas.unprobed(text.verdicts(True, result["probed"])),
    )
    return curves.Figure(scale, [line], [""], steps.subject(result), statistic, note=note, interpolates=False)


def draw_sensitivities(ax: "Axes", study: Study, quantities: list[Quantity]) -> None:
    """A row for each quantity, with its sensitivity to each component."""
    sensitivities, _ = study.sensitivities(quantities)
    rows, reliable = np.arange(len(quantities)), study.reliable[0]
    for (part, values), marker in zip(sensitivities.items(), "os", strict=False):
        label = part if reliable else f"{part} ({canvas.UNRELIABLE})"
        fill = "full" if reliable else "none"
        ax.plot(values, rows, marker, fillstyle=fill, alpha=0.8, clip_on=False, label=label, gid="estimate")
    if "threshold" in study.data.attrs:
        threshold = study.data.attrs["threshold"]
        ax.axvline(threshold, **canvas.threshold_style(threshold))
    ax.set_yticks(rows, [canvas.escaped(each.name) for each in quantities])
    ax.set(xlim=(0, None), ylim=(len(rows) - 0.4, -0.6), xlabel="sensitivity to a power")
    legends.place(ax, canvas.unprobed(study.verdicts[:1]))
