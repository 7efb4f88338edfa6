"""One pass of a model over a draw: where each latent value comes from, and what the graph puts out."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bise_ppl._jaxpr.equations import trusting
from bise_ppl._jaxpr.graph import Graph, Outputs
from bise_ppl._jaxpr.versions import enable_x64
from bise_ppl._model import execute, inline, messages, private, resize, settings, sites, terms, weights
from bise_ppl._model.enumerate import Joint
from bise_ppl._model.execute import Message, Spec, Trace
from bise_ppl._model.reparam import Originals
from bise_ppl._model.resize import Resize, needs_fresh_draws
from bise_ppl._model.sites import Site
from bise_ppl._types import Array

# The graph has two inputs beside the latent sites. `KEY` is each draw's own random key. `ABSENT` is a dummy
# input that every value missing from the draws is made to read, so that we can see what depends on such
# values.
KEY, ABSENT = "\0key", "\0absent"
KEY_TYPE = jax.ShapeDtypeStruct((2,), np.uint32)
Shapes = Mapping[str, jax.ShapeDtypeStruct]
Inputs = Mapping[str, Any]


def setting_input(name: str) -> str:
    """The graph's input for a traced setting. A site may have the same name as a setting."""
    return f"\0setting {name}"


def spec_at(spec: Spec, inputs: Inputs) -> Spec:
    """`spec` with each traced setting among a graph's `inputs` in place of its own value."""
    values, prefix = spec.settings, setting_input("")
    # Settings are assigned shortest name first. A whole array then comes before its elements, and does not
    # overwrite them.
    for name in sorted((name for name in inputs if name.startswith(prefix)), key=len):
        values = settings.assign(values, name.removeprefix(prefix), inputs[name])
    return replace(spec, settings=values)


def site_key(data: Array, name: str) -> jax.Array:
    """A separate random key for the site `name`, derived from a draw's raw key `data`."""
    key = jax.random.wrap_key_data(jnp.asarray(data), impl="threefry2x32")
    return jax.random.fold_in(key, np.uint32(zlib.crc32(name.encode())))


@dataclass
class Tracer:
    """Traces a model at draws with the shapes of `latents`.

    The first call of `graph()` finds the model's `sites`. The caller then sets the fields after `sites` that
    say how the model differs from the one that made the draws, and calls `graph()` again.
    """

    spec: Spec
    latents: Shapes
    x64: bool
    traced: Inputs
    plain: bool
    # If another model made the draws, these two fields hold that model and its sites.
    source: Spec | None = None
    source_sites: Mapping[str, Site] = field(default_factory=dict)
    sites: dict[str, Site] = field(default_factory=dict)
    # These are the sites in a reverse `scan` whose draws hold the last step first.
    flipped: set[str] = field(default_factory=set)
    # This gives a plan for each site whose shape differs from the draws', and None for each new site.
    resized: dict[str, Resize | None] = field(default_factory=dict)
    # For each site, this marks the values that the draws have and this model lacks.
    lost: dict[str, np.ndarray] = field(default_factory=dict)
    joint: Joint | None = None
    # For each observed site, this marks the elements that are imputed from latent values.
    imputed: Mapping[str, np.ndarray] = field(default_factory=dict)
    # These sites took their values from the draw. A site that has draws and is missing here is refused later.
    served: set[str] = field(default_factory=set)
    # This becomes true if the model asks for a random key.
    has_noise: bool = False

    def graph(self) -> Graph:
        """The model as a function of a draw, its key and the traced settings."""
        with enable_x64(self.x64):
            inputs = {setting_input(name): jax.typeof(value) for name, value in self.traced.items()}
        inputs |= {**self.latents, KEY: KEY_TYPE, ABSENT: jax.ShapeDtypeStruct((), bool)}
        watcher = inline.Watcher(list(settings.inline(self.spec.settings)))
        graph = Graph(lambda given: self._outputs(given, watcher), inputs, self.x64)
        arguments = dict(settings.leaves(settings.arguments(self.spec.settings)))
        watcher.check(graph, {*self.latents, KEY, ABSENT}, arguments)
        return graph

    def _outputs(self, inputs: Inputs, watcher: inline.Watcher) -> Outputs:
        spec, draw = (
            spec_at(self.spec, inputs),
            {**inputs, **{name: inputs[name][::-1] for name in self.flipped}},
        )
        originals = Originals()
        trace = self._execute(spec, draw, originals, watcher)
        self.sites = self.sites or sites.describe(trace, originals.stand_ins(trace))
        whole = self._whole_sites()
        # `scan` restacks the values of its steps, so the graph no longer shows that they are simply the draw.
        # We put the draw's own arrays back to show that.
        trace |= {name: trace[name] | {"value": draw[name]} for name in whole}
        # Our checks and NumPyro's densities contain branches on their parameters, but are smooth in those
        # parameters. `trusting` keeps the branches from being counted as jumps or kinks.
        with trusting():
            samples = {name: site for name, site in trace.items() if site["type"] == "sample"}
            weighted = {name: weights.of_site(name, site, spec) for name, site in samples.items()}
            outputs = sites.outputs(trace, self.sites, weighted, plain=self.plain)
            for name, is_imputed in self.imputed.items():
                outputs |= sites.imputed_apart(name, trace[name], weighted[name], is_imputed)
            outputs |= {("value", name): inputs[name] for name in whole if not self.sites[name].fixed}
            outputs |= self._new_values(trace) | self._lost_values(draw) | watcher.outputs(trace)
            outputs |= {} if self.plain else originals.outputs(trace, spec)
            if self.joint is not None:
                outputs = self.joint.put_in(outputs, spec, trace, lambda site: self._value(site, draw))
        return outputs

    def _execute(self, spec: Spec, draw: Inputs, originals: Originals, watcher: inline.Watcher) -> Trace:
        def choose(site: Message) -> Array:
            value = self._value(site, draw)
            execute.add_jacobian(site, value)
            return value

        def keys(message: Message) -> jax.Array:
            self.has_noise = True
            return execute.sampler_key(message)

        return execute.execute(spec, choose, keys, originals.watch, watcher if watcher.wanted else None)

    def _whole_sites(self) -> list[str]:
        """The latent sites that have the same shape in the draws, and so take their values unchanged."""
        own = {name: site.shape for name, site in self.sites.items() if site.kind == "latent"}
        return [name for name, value in self.latents.items() if own.get(name) == value.shape]

    def _value(self, site: Message, draw: Inputs) -> Array:
        """A latent site's value: the draw's own, a resized copy, or a dummy that reads `ABSENT`."""
        name, in_scan = site["name"], private.scan_step(site) is not None
        had = self.source_sites.get(name) if name in self.latents else None
        if name in self.spec.priors and had is not None and had.discrete != site["fn"].support.is_discrete:
            kind = "discrete" if had.discrete else "continuous"
            raise needs_fresh_draws(f"the site {name!r} is {kind} in the runs, and its new prior is not")
        if name in self.resized:
            self.served.add(name)
            return self._resized_value(site, draw)
        if name in self.latents and self.latents[name].shape[in_scan:] == messages.shape_of(site):
            self.served.add(name)
            return execute.this_step(site, draw[name])
        value = execute.any_value(site)
        return jnp.where(draw[ABSENT], value, value)

    def _resized_value(self, site: Message, draw: Inputs) -> Array:
        """The draw's values where they have a place, and elsewhere new ones from the conditional prior."""
        name, step = site["name"], private.scan_step(site)
        plan = self.resized[name]
        if plan is not None and not plan.fresh.any():
            return execute.this_step(site, plan.padded(draw[name]))
        resize.check_proper(site)
        key = site_key(draw[KEY], name)
        key = key if step is None else jax.random.fold_in(key, step)
        new = site["fn"].sample(key, site["kwargs"]["sample_shape"])
        if plan is None:
            return new
        old = execute.this_step(site, plan.padded(draw[name]))
        return jnp.where(execute.this_step(site, plan.fresh), new, old)

    def _new_values(self, trace: Trace) -> Outputs:
        """Terms that divide the weights by the conditional prior from which new values are drawn."""
        outputs = {}
        for name, plan in self.resized.items():
            fresh = np.ones(self.sites[name].shape, bool) if plan is None else plan.fresh
            if fresh.any():
                outputs["extra", f"{name} (new values)"] = -resize.conditional_log_prob(trace[name], fresh)
            if not messages.is_stacked(trace[name]):
                outputs["parents", name] = terms.at_any_value(trace[name])
        return outputs

    def _lost_values(self, draw: Inputs) -> Outputs:
        """Terms that give the runs' conditional prior to the values that the target lacks.

        That prior integrates to one, so the target's posterior for the other values is unchanged.
        """
        if not self.lost or self.source is None:
            return {}

        def choose(site: Message) -> Array:
            name = site["name"]
            return execute.this_step(site, draw[name]) if name in draw else execute.any_value(site)

        before, outputs = execute.execute(self.source, choose), {}
        for name, lost in self.lost.items():
            resize.check_proper(before[name])
            outputs["extra", f"{name} (lost values)"] = resize.conditional_log_prob(before[name], lost)
        return outputs
