"""A dim of the grid as an axis of a figure."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Literal

import numpy as np

from bise_ppl._plots import canvas
from bise_ppl._report.tree import GridDim
from bise_ppl.core.curves import is_geometric

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MOST_NAMES = 30


@dataclass(frozen=True)
class Scale:
    """Where the values of `axis` are drawn. Names, or numbers that include infinity, are evenly spaced."""

    axis: GridDim

    @cached_property
    def continuous(self) -> bool:
        """Whether the axis is a continuous scale, so that points between two values have a meaning."""
        return self.axis.numeric and bool(np.isfinite(self.axis.values).all())

    @cached_property
    def places(self) -> np.ndarray:
        """The values' coordinates, ascending."""
        order = self.axis.order
        return (self.axis.values[order] if self.continuous else np.arange(len(order))).astype(float)

    @cached_property
    def log(self) -> bool:
        """Whether the values are about geometric, over a range that is wide enough for a log axis."""
        values = np.unique(self.places)
        return is_geometric(values) and values[-1] >= 3 * values[0]

    @cached_property
    def edges(self) -> np.ndarray:
        """The bounds of each value's cell, which reaches halfway to its neighbours."""
        places = np.log(self.places) if self.log else self.places
        steps = np.diff(places) if len(places) > 1 else np.ones(1)
        edges = np.r_[places[0] - steps[0] / 2, (places[1:] + places[:-1]) / 2, places[-1] + steps[-1] / 2]
        return np.exp(edges) if self.log else edges

    def holds(self, values: np.ndarray) -> np.ndarray:
        """A mask of the `values` of the setting that lie within the axis's range."""
        return self.continuous & (values >= self.edges[0]) & (values <= self.edges[-1])

    def apply(self, ax: "Axes", which: Literal["x", "y"]) -> None:
        """Give one axis of `ax` this scale, its name and its ticks."""
        from matplotlib import ticker

        drawn = ax.xaxis if which == "x" else ax.yaxis
        drawn.set_label_text(canvas.escaped(self.axis.name))
        if not self.continuous:
            names = [canvas.escaped(self.axis.labels[at]) for at in self.axis.order]
            crowded = which == "x" and len(names) * max(map(len, names)) > 50
            # Of many names, only some are written, so that they do not run into each other.
            some = slice(None, None, math.ceil(len(names) / MOST_NAMES))
            drawn.set_ticks(self.places[some], names[some])
            if crowded:
                for label in drawn.get_ticklabels():
                    label.set(rotation=30, horizontalalignment="right", rotation_mode="anchor")
        elif self.log:
            (ax.set_xscale if which == "x" else ax.set_yscale)("log")
            decades = np.log10(self.places[-1] / self.places[0])
            if decades < 2.5:
                drawn.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
            if decades < 5:
                drawn.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
                drawn.set_minor_formatter(ticker.NullFormatter())
        elif self.axis.values.dtype.kind in "iu":
            drawn.set_major_locator(ticker.MaxNLocator("auto", integer=True))
