"""A costly term of the log density across a fine grid, from its values at a few nodes.

Where the graph shows that the term is smooth in the traced settings, each draw's value is interpolated. Every
target is still evaluated exactly at a few draws, including the hardest to interpolate. This checks the
interpolation. It also corrects each target's additive constant, which float32 can round differently from one
target to the next.
"""

import functools
import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from bise_ppl._jaxpr.compiled import evaluate
from bise_ppl._model.density import Draws, Term
from bise_ppl._runs.pooled import take
from bise_ppl.core.chebyshev import Nodes

# A term is interpolated only if it takes at least this many operations for each draw. A cheaper term is
# evaluated about as fast as it is interpolated. The value is a judgement, and affects only speed.
LEAST_WORK = 2000
# `NODE_COUNTS` are the numbers of interpolation nodes to try along each setting. A fit has at least
# `FEWEST_NODES` in total, because a compiled batch takes 32 targets, so fewer nodes would save nothing.
NODE_COUNTS, FEWEST_NODES = (4, 8, 16, 32), 32
# This is the interpolation error allowed in a log density, in nats. It changes a weight by 0.1%, whereas the
# Monte Carlo error of 4,000 draws is 1.6% of a standard deviation.
TOLERANCE = 1e-3
# To check the interpolation, every target is evaluated exactly at this many draws. Half are the draws that
# are hardest to interpolate, and half are evenly spaced through the sample.
_CHECKED_DRAWS = 8


@dataclass(frozen=True)
class _Fit:
    """A term at every combination of `nodes`, `(combination, draw)`, and the draws at which to check it."""

    nodes: Mapping[str, Nodes]
    values: np.ndarray
    checked: np.ndarray

    def at(self, inputs: Mapping[str, np.ndarray]) -> np.ndarray:
        def combine(left: np.ndarray, right: np.ndarray) -> np.ndarray:
            return (left[:, :, None] * right[:, None]).reshape(len(left), -1)

        return (
            functools.reduce(combine, (each.weights(inputs[name]) for name, each in self.nodes.items()))
            @ self.values
        )


@dataclass
class Interpolant:
    """Interpolates `term` at `draws`. `ranges` has the sorted values that the grid gives each setting."""

    term: Term
    ranges: Mapping[str, np.ndarray]
    draws: Draws
    memory: float
    _fit: _Fit | None = field(default=None, init=False)

    def _exact(self, inputs: Mapping[str, np.ndarray], draws: Draws) -> np.ndarray:
        return evaluate(self.term.graph, [self.term.key], draws, self.memory, inputs)[self.term.key]

    def _agrees(self, values: np.ndarray, exact: np.ndarray, tolerance: float) -> bool:
        """Whether `values` match `exact` within `tolerance` and rounding, up to each target's constant."""
        output, gap = self.term.graph.shapes[self.term.key], exact - values
        # The rounding error of a sum grows as the square root of the number of elements. The factor 30 leaves
        # ample room above that estimate.
        rounding = 30 * np.finfo(output.dtype).eps * np.abs(exact).max() / np.sqrt(output.size)
        return bool(np.isfinite(gap).all() and np.ptp(gap, axis=1).max() <= tolerance + rounding)

    def _counts_to_try(self, name: str, ranges: Mapping[str, np.ndarray]) -> tuple[int, ...]:
        """The numbers of nodes to try along the setting `name`.

        They start at the smallest number that is accurate at a few draws, with the other settings held fixed.
        """
        count = len(next(iter(self.draws.values())))
        few = take(self.draws, np.linspace(0, count - 1, _CHECKED_DRAWS, dtype=int))

        def along(values: np.ndarray) -> np.ndarray:
            held = {other: np.full(len(values), each[len(each) // 2]) for other, each in ranges.items()}
            return self._exact(held | {name: values}, few)

        exact = along(ranges[name])
        for start, size in enumerate(NODE_COUNTS[:-1]):
            nodes = Nodes.spanning(ranges[name], size)
            # The tolerance is tighter here, because the worst error over all the draws will be larger than
            # the worst over these few.
            if self._agrees(nodes.weights(ranges[name]) @ along(nodes.values), exact, TOLERANCE / 4):
                return NODE_COUNTS[start:]
        return NODE_COUNTS[-1:]

    @property
    def _most_nodes(self) -> float:
        """The most nodes worth using. More than a third of the number of targets would save too little."""
        return math.prod(map(len, self.ranges.values())) / 3

    @functools.cached_property
    def _meshes(self) -> list[dict[str, Nodes]]:
        """The nodes that are left to try, from coarse to fine. Each setting starts at the number it needs."""
        if self._most_nodes < FEWEST_NODES:
            return []
        read = self.term.graph.reads(self.term.key)
        ranges = {name: values for name, values in self.ranges.items() if name in read}
        counts = [self._counts_to_try(name, ranges) if len(ranges) > 1 else NODE_COUNTS for name in ranges]
        return [
            {name: Nodes.spanning(ranges[name], size) for name, size in zip(ranges, sizes, strict=True)}
            for sizes in itertools.zip_longest(*counts, fillvalue=NODE_COUNTS[-1])
        ]

    def _next_fit(self) -> _Fit | None:
        """The fit with the next larger number of nodes that would save work, and fits the memory."""
        count = len(next(iter(self.draws.values())))
        while self._meshes:
            nodes = self._meshes.pop(0)
            shape = [len(each.values) for each in nodes.values()]
            saves_work = FEWEST_NODES <= math.prod(shape) <= self._most_nodes
            if not saves_work or 8 * math.prod(shape) * count > self.memory / 8:
                continue
            mesh = np.meshgrid(*(each.values for each in nodes.values()), indexing="ij")
            values = self._exact(dict(zip(nodes, map(np.ravel, mesh), strict=True)), self.draws)
            if not np.isfinite(values).all():
                self._meshes.clear()
                return None
            centred = (values - values.mean(axis=1, keepdims=True)).reshape(*shape, -1)
            roughness = np.zeros(count)
            for axis, each in enumerate(nodes.values()):
                if each.interpolates:
                    roughness += np.abs(each.last_terms(centred, axis)).reshape(-1, count).max(axis=0)
            half = _CHECKED_DRAWS // 2
            return _Fit(
                nodes,
                values,
                np.r_[np.argsort(-roughness)[:half], np.linspace(0, count - 1, half, dtype=int)],
            )
        return None

    def at(self, inputs: Mapping[str, np.ndarray]) -> np.ndarray | None:
        """The term `(target, draw)`, or None if no fit is worth making or passes the check."""
        fit = self._fit or self._next_fit()
        while fit is not None:
            values, exact = fit.at(inputs), self._exact(inputs, take(self.draws, fit.checked))
            if self._agrees(values[:, fit.checked], exact, TOLERANCE):
                self._fit = fit
                return values + (exact - values[:, fit.checked]).mean(axis=1, keepdims=True)
            self._fit, fit = None, self._next_fit()
        return None
