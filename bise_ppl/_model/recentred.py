"""Coordinates in which a centred hierarchy has no funnel.

Suppose that a value has a prior of location `m` and precision `p`, and that the other terms look like a
normal of precision `h` and mean `y`, the *pseudo-data*. The value is then normal with precision `p + h` and
mean `(p m + h y) / (p + h)`. Its standard score under that normal is its new coordinate (Kleppe, 2019). This
gives the non-centred form where the prior is narrow, and the centred form where the data are strong.
`Recentred` makes this change, and reads `m` and `p` from the model's distributions. `Widened` removes any
other funnel, using a table of its widths.

Both maps are bijections with their Jacobians, so a poor fit slows the chains and biases nothing.
"""

from collections.abc import Mapping
from functools import cached_property, partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import distributions as dist

from bise_ppl._jaxpr.compiled import evaluate
from bise_ppl._jaxpr.graph import Graph, Outputs
from bise_ppl._model import execute, supports
from bise_ppl._model.execute import Message
from bise_ppl._model.program import Program
from bise_ppl._model.space import JACOBIAN, POINT, Space
from bise_ppl._types import Array, Arrays

# This names an extra input of the map, of shape `(coordinate, 3)`. The first column is 1 for a recentred
# coordinate and 0 otherwise. The other two are `h` and `h y`, as the module's docstring defines them.
PSEUDO_DATA = "\0pseudo-data"
_LOCATION_SCALE = (dist.Normal, dist.LogNormal, dist.StudentT, dist.Cauchy, dist.Laplace, dist.Logistic)


class Priors(NamedTuple):
    """Each coordinate's prior at some points, given the rest: its `location`, `precision` and gradient."""

    location: np.ndarray
    precision: np.ndarray
    gradient: np.ndarray


def _normal_like(site: Message, shape: tuple[int, ...]) -> tuple[Array, Array] | None:
    """A prior's approximate location and precision in unconstrained coordinates, or None if unknown."""
    fn = supports.base(site["fn"])
    if isinstance(fn, _LOCATION_SCALE):
        location, precision = fn.loc, 1 / jnp.square(fn.scale)
    elif isinstance(fn, dist.Gamma):
        shape_, rate = (jnp.broadcast_to(each, shape) for each in (fn.concentration, fn.rate))
        location, precision = jnp.log(shape_ / rate), shape_
    elif isinstance(fn, dist.Beta):
        a, b = (jnp.broadcast_to(each, shape) for each in (fn.concentration1, fn.concentration0))
        location, precision = jnp.log(a / b), a * b / (a + b)
    else:
        return None
    return jnp.broadcast_to(location, shape), jnp.broadcast_to(precision, shape)


def hierarchical_sites(program: Program) -> list[str]:
    """The latent sites whose priors depend on other latent sites."""
    graph, latents = program.graph, program.latents.keys()
    with_priors = [name for name in latents if ("term", name) in graph.ids]
    return [name for name in with_priors if graph.depends_on(("term", name)) & (latents - {name})]


def priors_graph(space: Space) -> Graph:
    """A graph from a point to the fields of `Priors`, which are 0 for a site that cannot be recentred."""
    hierarchical = hierarchical_sites(space.program)

    def step(site: Message, free: Array) -> tuple[Array, Array]:
        transform = dist.biject_to(site["fn"].support)
        prior = _normal_like(site, jnp.shape(free)) if site["name"] in hierarchical else None
        if prior is None:
            return transform(free), jnp.zeros((*jnp.shape(free), 3))

        def log_prior(free: Array) -> Array:
            value = transform(free)
            return jnp.sum(site["fn"].log_prob(value)) + jnp.sum(execute.log_jacobian(site, free, value))

        return transform(free), jnp.stack([*prior, jax.grad(log_prior)(free)], axis=-1)

    def outputs(inputs: Arrays) -> Outputs:
        walked = space.walk(space.by_site(inputs[POINT]), step)
        parts = [space.by_step(name, walked["extra", name]).reshape(-1, 3) for name in space.free]
        return {("priors", ""): jnp.concatenate(parts)}

    return Graph(outputs, space.forward.inputs, space.forward.x64)


def priors_at(space: Space, points: np.ndarray, memory: float) -> Priors:
    """The priors at `points` `(..., coordinate)`."""
    flat = {POINT: points.reshape(-1, points.shape[-1])}
    (values,) = evaluate(priors_graph(space), [("priors", "")], flat, memory).values()
    return Priors(*np.moveaxis(values.reshape(*points.shape, 3).astype(float), -1, 0))


def _conditional(location: Array, precision: Array, pseudo_data: Array) -> tuple[Array, Array]:
    """The mean and the precision of a value, given its prior and its pseudo-data."""
    changed, data_precision, data_sum = (pseudo_data[..., at] for at in range(3))
    location, total = changed * location, changed * precision + data_precision
    return location + (data_sum - data_precision * location) / total, total


def recentre(points: np.ndarray, priors: Priors, pseudo_data: np.ndarray) -> np.ndarray:
    """Convert points from the coordinates of an ordinary `Space` to those of the `Recentred` space."""
    mean, precision = _conditional(priors.location, priors.precision, pseudo_data)
    return (points - mean) * np.sqrt(precision)


class Recentred(Space):
    """The space of `plain`, with new coordinates for the `sites`. Its map also reads PSEUDO_DATA."""

    def __init__(self, plain: Space, sites: list[str]) -> None:
        super().__init__(plain.program)
        self.shapes, self._sites = plain.shapes, sites

    @cached_property
    def forward(self) -> Graph:
        """From a point and the pseudo-data to the sites' values and the log Jacobian."""

        def step(site: Message, packed: Array) -> tuple[Array, Array]:
            free = packed[..., 0]
            log_jacobian: Array | float = 0.0
            prior = _normal_like(site, free.shape) if site["name"] in self._sites else None
            if prior is not None:
                mean, precision = _conditional(*prior, packed[..., 1:])
                free, log_jacobian = mean + free * jax.lax.rsqrt(precision), -jnp.sum(jnp.log(precision)) / 2
            value = dist.biject_to(site["fn"].support)(free)
            return value, log_jacobian + jnp.sum(execute.log_jacobian(site, free, value))

        def outputs(inputs: Mapping[str, Array]) -> Outputs:
            packed = jnp.concatenate([inputs[POINT][:, None], inputs[PSEUDO_DATA]], axis=1)
            return self.with_jacobian(self.walk(self.by_site(packed), step))

        pseudo_data = jax.ShapeDtypeStruct((self.size, 3), self.point.dtype)
        return Graph(outputs, {POINT: self.point, PSEUDO_DATA: pseudo_data}, self.program.graph.x64)


class Taper(NamedTuple):
    """A table of how a funnel's centre and widths change along the coordinate numbered `scale`.

    The table has a row for each of some evenly spaced values of that coordinate, from `first` to `last`. A
    row describes the posterior of the coordinates `fitted` given that value: its `means`, and its
    `log_widths` along the directions in `axes`. `origin` is the mean where the log widths are 0.
    """

    scale: int
    fitted: np.ndarray
    first: float
    last: float
    origin: np.ndarray
    axes: np.ndarray
    means: np.ndarray
    log_widths: np.ndarray


class Widened(Space):
    """The space of `inner`, stretched so that a funnel keeps one width along its scale."""

    def __init__(self, inner: Space, taper: Taper) -> None:
        super().__init__(inner.program)
        self.shapes, self._inner, self._taper = inner.shapes, inner, taper

    @cached_property
    def forward(self) -> Graph:
        """From a point and the inner space's other inputs to the sites' values and the log Jacobian."""
        inner, taper = self._inner.forward, self._taper
        dot, count = partial(jnp.matmul, precision="highest"), len(taper.means)

        def outputs(inputs: Mapping[str, Array]) -> Outputs:
            point = jnp.asarray(inputs[POINT])
            # The table is interpolated linearly, and is constant beyond its ends.
            position = jnp.clip((point[taper.scale] - taper.first) / (taper.last - taper.first), 0, 1)
            shares = jnp.maximum(1 - jnp.abs(position * (count - 1) - jnp.arange(count)), 0)
            log_widths = dot(shares, taper.log_widths)
            along_axes = dot(point[taper.fitted] - taper.origin, np.linalg.inv(taper.axes))
            scaled = dot(along_axes * jnp.exp(log_widths), taper.axes)
            # The means are interpolated as offsets from the last mean, so that float32 rounding stays small
            # beside the width of the funnel's neck.
            offset = dot(shares, taper.means - taper.means[-1]) + scaled
            point = point.at[taper.fitted].set(taper.means[-1] + offset)
            values = inner.call({**inputs, POINT: point}, inner.ids)
            return values | {JACOBIAN: values[JACOBIAN] + jnp.sum(log_widths)}

        return Graph(outputs, inner.inputs, inner.x64)
