"""A costly term of the log density across a fine grid, from its values at a few nodes.

Where the graph shows that the term is smooth in the traced settings, each draw's value is interpolated. Every
target is still evaluated exactly at a few draws, those hardest to interpolate among them. That checks it, and
sets its constant, which float32 can round differently from one target to the next.
"""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from bise_ppl._jaxpr.compiled import evaluate
from bise_ppl._model.density import Draws, Term
from bise_ppl._runs.pooled import take
from bise_ppl.core.chebyshev import Nodes

# A term of less work for each draw is evaluated about as fast as it is interpolated.
LEAST_WORK = 2000
# The nodes to try along each setting. A compiled batch takes 32 targets, so fewer in all would save nothing.
NODE_COUNTS, FEWEST_NODES = (8, 16, 32), 32
# In nats. An error this small in a log weight is far inside any Monte Carlo error.
TOLERANCE = 1e-3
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
    """`term` at `draws`, for targets whose traced inputs take the sorted values in `ranges`."""

    term: Term
    ranges: Mapping[str, np.ndarray]
    draws: Draws
    memory: float
    _counts: list[int] = field(default_factory=lambda: list(NODE_COUNTS), init=False)
    _fit: _Fit | None = field(default=None, init=False)

    def _exact(self, inputs: Mapping[str, np.ndarray], draws: Draws) -> np.ndarray:
        return evaluate(self.term.graph, [self.term.key], draws, self.memory, inputs)[self.term.key]

    def _next_fit(self) -> _Fit | None:
        """The fit with the next larger number of nodes that would save work, and fits the memory."""
        read, count = self.term.graph.reads(self.term.key), len(next(iter(self.draws.values())))
        ranges = {name: values for name, values in self.ranges.items() if name in read}
        while self._counts:
            per_setting = self._counts.pop(0)
            nodes = {name: Nodes.spanning(values, per_setting) for name, values in ranges.items()}
            shape = [len(each.values) for each in nodes.values()]
            saves_work = FEWEST_NODES <= math.prod(shape) <= math.prod(map(len, self.ranges.values())) / 3
            if not saves_work or 8 * math.prod(shape) * count > self.memory / 8:
                continue
            mesh = np.meshgrid(*(each.values for each in nodes.values()), indexing="ij")
            values = self._exact(dict(zip(nodes, map(np.ravel, mesh), strict=True)), self.draws)
            if not np.isfinite(values).all():
                self._counts.clear()
                return None
            centred, roughness = (
                (values - values.mean(axis=1, keepdims=True)).reshape(*shape, -1),
                np.zeros(count),
            )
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
        output = self.term.graph.shapes[self.term.key]
        while (fit := self._fit or self._next_fit()) is not None:
            values, exact = fit.at(inputs), self._exact(inputs, take(self.draws, fit.checked))
            gap = exact - values[:, fit.checked]
            rounding = 30 * np.finfo(output.dtype).eps * np.abs(exact).max() / np.sqrt(output.size)
            if np.isfinite(gap).all() and np.ptp(gap, axis=1).max() <= TOLERANCE + rounding:
                self._fit = fit
                return values + gap.mean(axis=1, keepdims=True)
            self._fit = None
        return None
