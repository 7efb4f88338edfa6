"""Known densities from which draws are made in place of a posterior: a prior, or a variational guide."""

import math
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro.distributions import Distribution, biject_to
from numpyro.distributions.constraints import Constraint

from bise_ppl._errors import BiseError
from bise_ppl._jaxpr.graph import Graph, Outputs
from bise_ppl._jaxpr.versions import enable_x64
from bise_ppl._model import execute, private, sites, supports
from bise_ppl._model.execute import Message, Spec
from bise_ppl._runs.adapters import intake
from bise_ppl._types import Array, Arrays

_ROLES = ("term", "lower", "upper", "possible", "form")
# Draws are made this many at a time, so that one compiled function serves any number of them.
_BATCH = 256


def independent(distributions: Mapping[str, Distribution]) -> None:
    """A model with one independent site for each distribution. A file can store it as its `distributions`."""
    for name, fn in distributions.items():
        numpyro.sample(name, fn)


def sampler(key: jax.Array) -> execute.Chooser:
    """Draws each latent site from its own distribution."""

    def choose(site: Message) -> Array:
        site_key = jax.random.fold_in(key, np.uint32(zlib.crc32(site["name"].encode())))
        step = private.scan_step(site)
        if step is not None:
            site_key = jax.random.fold_in(site_key, step)
        return site["fn"].sample(site_key, site["kwargs"]["sample_shape"])

    return choose


def latent(trace: execute.Trace) -> execute.Trace:
    """The sites of a trace that are drawn."""
    return {name: trace[name] for name, site in sites.describe(trace).items() if site.kind == "latent"}


@dataclass(frozen=True)
class Joint:
    """A joint distribution of several sites, over their unconstrained values joined in one vector."""

    fn: Distribution
    supports: dict[str, Constraint]
    shapes: dict[str, tuple[int, ...]]

    def sample(self, key: jax.Array) -> dict[str, Array]:
        """One draw of the sites."""
        ends = np.cumsum([math.prod(shape) for shape in self.shapes.values()])
        parts = zip(self.shapes.items(), jnp.split(self.fn.sample(key), ends[:-1]), strict=True)
        return {name: biject_to(self.supports[name])(part.reshape(shape)) for (name, shape), part in parts}

    def outputs(self, draw: Arrays) -> Outputs:
        """The log density at a draw, and the bounds of each site."""
        outputs: Outputs = {}
        free, jacobian, outside = [], jnp.asarray(0.0), jnp.asarray(False)
        for name in self.shapes:
            transform = biject_to(self.supports[name])
            _, lower, upper = supports.describe(self.supports[name])
            free.append(transform.inv(draw[name]))
            jacobian += jnp.sum(transform.log_abs_det_jacobian(free[-1], draw[name]))
            lower, upper = -np.inf if lower is None else lower, np.inf if upper is None else upper
            outside |= jnp.any((draw[name] < lower) | (draw[name] > upper))
            outputs |= {("lower", name): lower, ("upper", name): upper}
        density = jnp.sum(self.fn.log_prob(jnp.concatenate([part.ravel() for part in free]))) - jacobian
        return outputs | {("term", "+".join(self.shapes)): jnp.where(outside, -jnp.inf, density)}


@dataclass(frozen=True)
class Proposal:
    """The density of a prior or a guide, as a product of independent `parts`.

    Each of those is a `Joint`, or a model whose latent sites are drawn in turn. `used` marks the values of
    `obs_mask` sites that stand for missing data, and their other values have no density. `flipped` are the
    sites of a reverse `scan` whose steps are in opposite orders in the draws and in the trace. `params` are
    the fitted guide's, if there is a guide.
    """

    parts: tuple[Spec | Joint, ...]
    used: Mapping[str, np.ndarray] = field(default_factory=dict)
    params: Mapping[str, object] = field(default_factory=dict)
    flipped: tuple[str, ...] = ()

    def _reordered(self, draw: Arrays) -> dict[str, Array]:
        return {name: value[::-1] if name in self.flipped else value for name, value in draw.items()}

    def sample(self, key: jax.Array) -> dict[str, Array]:
        """One draw of every site."""
        draw: dict[str, Array] = {}
        for part, own in zip(self.parts, jax.random.split(key, len(self.parts)), strict=True):
            if isinstance(part, Joint):
                draw |= part.sample(own)
            else:
                trace = execute.execute(part, sampler(own))
                draw |= {name: site["value"] for name, site in latent(trace).items()}
        return self._reordered(draw)

    def __call__(self, draw: Arrays) -> Outputs:
        """The log density at a draw, by site, and the supports."""
        outputs: Outputs = {}
        draw = self._reordered(draw)
        for part in self.parts:
            outputs |= part.outputs(draw) if isinstance(part, Joint) else _outputs(part, draw)
        for name, used in self.used.items():
            term = outputs["term", name]
            outputs["term", name] = jnp.where(used.all(axis=tuple(range(term.ndim, used.ndim))), term, 0.0)
        return outputs


def _outputs(spec: Spec, draw: Arrays) -> Outputs:
    def choose(site: Message) -> Array:
        name = site["name"]
        return execute.this_step(site, draw[name]) if name in draw else execute.any_value(site)

    trace = execute.execute(spec, choose)
    outputs = sites.outputs(trace, sites.describe(trace), plain=True)
    return {(role, name): value for (role, name), value in outputs.items() if role in _ROLES and name in draw}


def distributions(spec: Spec, graph: Graph) -> dict[str, Distribution] | None:
    """The distribution of each latent site of `spec`, in the form that `independent` takes.

    It is None if `graph` shows that the sites depend on each other, or if a site is inside control flow.
    """
    with enable_x64(graph.x64):
        drawn = latent(execute.execute(spec, execute.any_value))
    for name, site in drawn.items():
        if private.left_control_flow(site) or not graph.reads(("term", name)) <= {name}:
            return None
    return {name: site["fn"].expand_by(site["kwargs"]["sample_shape"]) for name, site in drawn.items()}


def draw_many(sample: Callable[[jax.Array], object], count: int, seed: int, x64: bool) -> Any:
    """`count` results of `sample(key)`, as one chain `(1, count, ...)`."""
    for name, value, least in (("num_draws", count, 4), ("seed", seed, 0)):
        if not isinstance(value, int | np.integer) or not least <= value < 2**63:
            raise BiseError(f"{name} must be a whole number, {least} or more and under 2**63, not {value!r}.")
    with enable_x64(x64):
        batch = jax.jit(lambda key: jax.vmap(sample)(jax.random.split(key, _BATCH)))
        key = jax.random.key(seed)
        numbers = sum(leaf.size for leaf in jax.tree.leaves(batch.eval_shape(key))) // _BATCH
        intake.check_size(int(count), numbers)
        # A pool assumes that its runs are independent, so two proposals with the same seed must not share
        # random numbers. A hash of a pilot batch, which differs between proposals, is therefore mixed into
        # the key.
        pilot = b"".join(np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(batch(key)))
        key = jax.random.fold_in(key, np.uint32(zlib.crc32(pilot)))
        batches = [batch(jax.random.fold_in(key, start)) for start in range(0, count, _BATCH)]
    return jax.tree.map(lambda *parts: np.concatenate(parts)[None, :count], *batches)
