"""A model's log density, element by element, as a function of single latent values."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from bise_ppl._jaxpr.compiled import evaluate
from bise_ppl._jaxpr.graph import Graph, Key, Outputs
from bise_ppl._model.density import Draws
from bise_ppl._model.program import Program
from bise_ppl._types import Arrays, Shape

Values = TypeVar("Values", np.ndarray, jax.Array)


def to_line(values: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    """Map `values` from between their bounds, which may be infinite, to the real line by a log or a logit."""
    tiny = np.finfo(np.float32).tiny
    to_lower, to_upper = np.maximum(values - lower, tiny), np.maximum(upper - values, tiny)
    above = np.where(lower > -np.inf, np.log(to_lower), 0.0)
    below = np.where(upper < np.inf, np.log(to_upper), 0.0)
    return np.where((lower > -np.inf) | (upper < np.inf), above - below, values)


def from_line(points: jax.Array, lower: np.ndarray, upper: np.ndarray) -> tuple[jax.Array, jax.Array]:
    """The inverse of `to_line`, and its log Jacobian."""
    has_lower, has_upper = lower > -np.inf, upper < np.inf
    low, high = np.where(has_lower, lower, 0.0), np.where(has_upper, upper, 1.0)
    values, log_jacobian = points, jnp.zeros_like(points)
    bounded, between = has_lower ^ has_upper, has_lower & has_upper
    if bounded.any():
        outwards = jnp.where(has_lower, points, -points)
        distance = jnp.exp(outwards)
        values = jnp.where(bounded, jnp.where(has_lower, low + distance, high - distance), values)
        log_jacobian = jnp.where(bounded, outwards, log_jacobian)
    if between.any():
        width = np.where(between, high - low, 1.0)
        slope = np.log(width) + jax.nn.log_sigmoid(points) + jax.nn.log_sigmoid(-points)
        values = jnp.where(between, low + width * jax.nn.sigmoid(points), values)
        log_jacobian = jnp.where(between, slope, log_jacobian)
    return values, log_jacobian


def _has_fixed_bounds(program: Program, name: str) -> bool:
    reads = program.graph.reads(("lower", name)) | program.graph.reads(("upper", name))
    return program.sites[name].support == "interval" and reads.isdisjoint(program.latents)


@dataclass(frozen=True)
class Coordinates:
    """A model's latent values as one flat vector, and the elements of its log density as another.

    The vector holds only the latent values that can vary one at a time between fixed bounds, so a simplex is
    left out. `terms` are the graph's outputs that make up the log density.
    """

    program: Program
    terms: Sequence[Key]

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        """The sites' shapes."""
        latents = self.program.latents
        return {name: latents[name].shape for name in latents if _has_fixed_bounds(self.program, name)}

    @cached_property
    def spans(self) -> dict[str, range]:
        """Where each site's values lie in the flat vector."""
        edges = np.cumsum([0, *map(math.prod, self.shapes.values())])
        return {name: range(*ends) for name, ends in zip(self.shapes, pairwise(edges), strict=True)}

    @cached_property
    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        """Each value's lower and upper bound."""
        graph = self.program.graph
        draw = {name: np.zeros((1, *value.shape), value.dtype) for name, value in graph.inputs.items()}
        keys = [(role, name) for role in ("lower", "upper") for name in self.shapes]
        found = evaluate(graph, keys, draw)

        def end_to_end(role: str) -> np.ndarray:
            bounds = [np.broadcast_to(found[role, name][0], shape) for name, shape in self.shapes.items()]
            return np.concatenate(bounds, axis=None, dtype=float)

        return end_to_end("lower"), end_to_end("upper")

    @property
    def sizes(self) -> list[int]:
        """The number of elements in each term."""
        return [self.program.graph.shapes[key].size for key in self.terms]

    def graph(
        self,
        function: Callable[[dict[str, jax.Array]], Outputs],
        more_inputs: Mapping[str, jax.ShapeDtypeStruct],
    ) -> Graph:
        """`function`, traced at the model's inputs and at `more_inputs`."""
        graph = self.program.graph
        return Graph(function, {**graph.inputs, **more_inputs}, graph.x64)

    def join(self, draws: Draws) -> np.ndarray:
        """The draws as flat vectors, `(draw, value)`."""
        return np.concatenate([draws[name].reshape(len(draws[name]), -1) for name in self.shapes], axis=1)

    def split(self, values: Values) -> dict[str, Values]:
        """The inverse of `join`, for any leading axes."""
        by_site = {}
        for name, span in self.spans.items():
            shape: Shape = values.shape[:-1] + self.shapes[name]
            by_site[name] = values[..., span.start : span.stop].reshape(shape)
        return by_site

    def elements(self, draw: Arrays) -> list[jax.Array]:
        """Each term's elements at one draw, in a way that JAX can trace."""
        outputs = self.program.graph.call(draw, self.terms)
        return [jnp.ravel(outputs[key]) * 1.0 for key in self.terms]
