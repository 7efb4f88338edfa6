"""A run's continuous sites as one unconstrained vector, and any log density as a function of that vector."""

import itertools
import math
from collections.abc import Callable, Mapping
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro.distributions import biject_to

from bise_ppl._jaxpr.compiled import evaluate
from bise_ppl._jaxpr.graph import Graph, Outputs
from bise_ppl._model import coverage, execute, floats, supports
from bise_ppl._model.density import Draws
from bise_ppl._model.execute import Message
from bise_ppl._model.program import Program
from bise_ppl._types import Array, Arrays

POINT = "\0point"
JACOBIAN = ("extra", "(Jacobian)")


def _by_coordinate(events: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Convert a mask of a site's values, constant within each event, to its unconstrained `shape`."""
    while events.shape != shape[: events.ndim]:
        events = events.any(axis=-1)
    return np.broadcast_to(events[(..., *[None] * (len(shape) - events.ndim))], shape)


class Space:
    """The coordinates in which NumPyro's samplers move. Discrete sites have none, and are `held`."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.held = [name for name in program.latents if program.sites[name].discrete]
        self.free = [name for name in program.latents if name not in self.held]

    def walk(self, inputs: Arrays, step: Callable[[Message, Array], tuple[Array, Array]]) -> Outputs:
        """Run the model with `step(site, input)` giving each free site's value and an extra output.

        For a site in a reverse `scan`, the inputs and the extra outputs have their steps in the order of the
        model's trace. The returned values have them in the order of the draws.
        """
        program, extras = self.program, {}

        def choose(site: Message) -> Array:
            name = site["name"]
            if name not in program.latents:
                return execute.any_value(site)
            value = execute.this_step(site, inputs[name])
            if name in self.free:
                value, extras[name] = step(site, value)
                numpyro.deterministic(execute.mark("extra", name), extras[name])
            return value

        trace = execute.execute(program.spec, choose)
        extras |= {name: site["value"] for name, site in execute.marked(trace, "extra").items()}
        values = {name: trace[name]["value"].reshape(program.latents[name].shape) for name in self.free}
        return {("value", name): program.sites[name].reorder(value) for name, value in values.items()} | {
            ("extra", name): extras[name] for name in self.free
        }

    def _reordered(self, inputs: Arrays, names: list[str]) -> dict[str, Array]:
        return {name: self.program.sites[name].reorder(inputs[name]) for name in names}

    def by_step(self, name: str, value: Array) -> Array:
        """Convert between the trace's order and the samplers' order, in which `scan` takes its steps."""
        return value[::-1] if self.program.sites[name].backward else value

    @cached_property
    def _inverse(self) -> Graph:
        def step(site: Message, value: Array) -> tuple[Array, Array]:
            exact = supports.onto_support(site["fn"], execute.without_placeholders(site, value))
            return value, biject_to(site["fn"].support).inv(exact)

        def outputs(inputs: Arrays) -> Outputs:
            walked = self.walk(self._reordered(inputs, list(inputs)), step)
            return {("free", name): self.by_step(name, walked["extra", name]) for name in self.free}

        return Graph(outputs, self.program.latents, self.program.graph.x64)

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Each free site's unconstrained shape."""
        return {name: self._inverse.shapes["free", name].shape for name in self.free}

    @cached_property
    def coordinates(self) -> dict[str, np.ndarray]:
        """The numbers of each free site's coordinates, in the site's unconstrained shape."""
        edges = np.cumsum([0, *map(math.prod, self.shapes.values())])
        spans = zip(self.shapes.items(), itertools.pairwise(edges), strict=True)
        return {name: np.arange(*span).reshape(shape) for (name, shape), span in spans}

    def _marked(self, masks: Mapping[str, np.ndarray | bool], default: bool) -> np.ndarray:
        """The `masks` of some sites, and `default` for the rest, as one mask of the coordinates."""
        parts = {
            name: _by_coordinate(np.asarray(masks.get(name, default)), shape)[None]
            for name, shape in self.shapes.items()
        }
        return self.flatten(parts)[0] > 0

    @cached_property
    def moving(self) -> np.ndarray:
        """A mask of the coordinates that have a posterior. The rest are unused, as under `obs_mask`."""
        return self._marked(coverage.used_values(self.program), True)

    @cached_property
    def angles(self) -> np.ndarray:
        """The coordinates that are angles, so that adding 2π to them changes nothing."""
        return self._marked(dict.fromkeys(self.program.angles, True), False)

    @cached_property
    def logarithms(self) -> np.ndarray:
        """The coordinates of bounded sites, which are logarithms or logits."""
        return self._marked({name: floats.is_bounded(self.program, name) for name in self.free}, False)

    def site_at(self, coordinate: int) -> str:
        """The site to which a coordinate belongs."""
        return next(name for name, own in self.coordinates.items() if coordinate in own)

    @property
    def size(self) -> int:
        """The number of coordinates."""
        return sum(map(math.prod, self.shapes.values()))

    @property
    def point(self) -> jax.ShapeDtypeStruct:
        """The shape and the type of a point."""
        return jax.ShapeDtypeStruct((self.size,), np.float64 if self.program.graph.x64 else np.float32)

    def by_site(self, values: Array) -> dict[str, Array]:
        """Split `values` `(coordinate, ...)` into an array for each free site, as `walk` takes them."""
        ends, sites = np.cumsum([math.prod(shape) for shape in self.shapes.values()]), {}
        for (name, shape), part in zip(self.shapes.items(), jnp.split(values, ends[:-1]), strict=True):
            own = part.reshape((*shape, *values.shape[1:])).astype(self.program.latents[name].dtype)
            sites[name] = self.by_step(name, own)
        return sites

    def with_jacobian(self, walked: Outputs) -> Outputs:
        """The values of a `walk`, and the sum of its extra outputs as the log Jacobian."""
        values = {("value", name): walked["value", name] for name in self.free}
        return values | {JACOBIAN: sum(jnp.sum(walked["extra", name]) for name in self.free)}

    @cached_property
    def forward(self) -> Graph:
        """From a point and the held sites to the free sites' values and the log Jacobian."""

        def step(site: Message, free: Array) -> tuple[Array, Array]:
            value = biject_to(site["fn"].support)(free)
            return value, jnp.sum(execute.log_jacobian(site, free, value))

        def outputs(inputs: Arrays) -> Outputs:
            sites = self._reordered(inputs, self.held) | self.by_site(inputs[POINT])
            return self.with_jacobian(self.walk(sites, step))

        held = {name: self.program.latents[name] for name in self.held}
        return Graph(outputs, {POINT: self.point, **held}, self.program.graph.x64)

    def flatten(self, sites: Arrays) -> np.ndarray:
        """Unconstrained sites `(point, ...)` as points."""
        return np.concatenate(
            [np.reshape(sites[name], (len(sites[name]), -1)) for name in self.free], axis=1, dtype=float
        )

    def unconstrain(self, draws: Draws, memory: float) -> np.ndarray:
        """Convert draws to unconstrained points.

        A draw that was rounded onto a bound would be infinite, so it is clipped to the most extreme finite
        point. A draw beyond a bound becomes NaN.
        """
        free = evaluate(self._inverse, self._inverse.keys("free"), draws, memory)
        points = self.flatten({name: free["free", name] for name in self.free})
        finite = np.where(np.isfinite(points), points, np.nan)
        return np.clip(points, np.fmin.reduce(finite, axis=0), np.fmax.reduce(finite, axis=0))

    def constrain(
        self, points: np.ndarray, others: Draws, memory: float
    ) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """Convert points to draws, and return those with the log Jacobian.

        `others` supplies the draws' discrete sites and random keys.
        """
        sites = evaluate(self.forward, self.forward.ids, {**others, POINT: points}, memory)
        return {**others, **{name: sites["value", name] for name in self.free}}, sites[JACOBIAN]
