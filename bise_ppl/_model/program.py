"""A model at its settings, traced into a graph from one draw to every site's density and value."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bise_ppl._errors import BiseError, unknown_name
from bise_ppl._model import execute, private, resize, settings, sites
from bise_ppl._model.enumerate import marginal_log_density
from bise_ppl._model.execute import Message, Spec
from bise_ppl._model.graph import Graph, Key, Outputs
from bise_ppl._model.sites import Site

# Inputs beside the latent sites: a draw's own random key, and a stand-in for any value that no draw gives.
KEY, ABSENT = "\0key", "\0absent"
_KEY_TYPE = jax.ShapeDtypeStruct((2,), np.uint32)
Shapes = Mapping[str, jax.ShapeDtypeStruct]


def setting_input(name: str) -> str:
    """The graph's input for a traced setting. A site may have the same name as a setting."""
    return f"\0setting {name}"


def explain(error: Exception) -> str:
    """The first line of what a model raised."""
    line = str(error).strip().partition("\n")[0].rstrip(".")
    return line if isinstance(error, BiseError) else f"the model raised {type(error).__name__}: {line}"


@dataclass(frozen=True)
class Program:
    """A traced model. `sites.outputs` lists the roles of the graph's outputs."""

    spec: Spec
    latents: Shapes
    sites: dict[str, Site]
    graph: Graph

    def named(self, *kinds: str) -> list[str]:
        """The sites of some kinds, in the model's order."""
        return [name for name, site in self.sites.items() if site.kind in kinds]

    @property
    def quantities(self) -> list[str]:
        """The sites that have a posterior."""
        return [name for name in self.sites if ("value", name) in self.graph.ids]

    def component(self, name: str) -> list[str]:
        """The terms that a power called `name` applies to: one site, the "prior" or the "likelihood"."""
        terms = [site for site in self.sites if ("term", site) in self.graph.ids]
        if name in terms:
            return [name]
        if name == "likelihood":
            return [site for site in terms if self.sites[site].kind != "latent"]
        if name == "prior":
            latent = self.latents.keys()
            return [
                site
                for site in terms
                if site in latent and self.graph.reads(("term", site)) & latent <= {site}
            ]
        raise unknown_name("site", name, [*terms, "prior", "likelihood"])


class _Tracer:
    """Traces one model at the draws of `latents`, whether or not its own latent sites have their shapes."""

    def __init__(
        self, spec: Spec, latents: Shapes, x64: bool, traced: Mapping[str, Any], plain: bool
    ) -> None:
        self.spec, self.latents, self.x64, self.traced, self.plain = spec, latents, x64, traced, plain
        self.sites: dict[str, Site] = {}
        self.resized: dict[str, resize.Resize | None] = {}
        self.lost: dict[str, np.ndarray] = {}
        self.source = spec
        self.joined: list[str] = []

    def graph(self) -> Graph:
        inputs = {setting_input(name): jax.typeof(value) for name, value in self.traced.items()}
        return Graph(
            self._outputs,
            {**self.latents, **inputs, KEY: _KEY_TYPE, ABSENT: jax.ShapeDtypeStruct((), bool)},
            self.x64,
        )

    def _value(self, site: Message, inputs: Mapping[str, Any]) -> Any:
        name, step = site["name"], private.scan_step(site)
        if name in self.resized:
            resize.check_proper(site)
            key = jax.random.fold_in(
                jax.random.wrap_key_data(inputs[KEY], impl="threefry2x32"),
                np.uint32(zlib.crc32(name.encode())),
            )
            value = site["fn"].sample(
                key if step is None else jax.random.fold_in(key, step), site["kwargs"]["sample_shape"]
            )
            if (plan := self.resized[name]) is not None:
                old = execute.this_step(site, plan.padded(inputs[name]))
                value = (
                    jnp.where(execute.this_step(site, plan.fresh), value, old) if plan.fresh.any() else old
                )
            return value
        if name in self.latents and self.latents[name].shape[step is not None :] == execute.shape_of(site):
            return execute.this_step(site, inputs[name])
        value = execute.any_value(site)
        return jnp.where(inputs[ABSENT], value, value)

    def _outputs(self, inputs: dict[str, Any]) -> Outputs:
        spec, given = self.spec, {}
        for name in self.traced:
            spec = replace(spec, settings=settings.assign(spec.settings, name, inputs[setting_input(name)]))

        def choose(site: Message) -> Any:
            value = self._value(site, inputs)
            execute.add_jacobian(site, value)
            return value

        trace = execute.execute(spec, choose)
        self.sites = self.sites or sites.describe(trace)
        self.order = {name: private.left_control_flow(site) for name, site in trace.items()}
        for name in self.latents.keys() & self.sites.keys() - self.resized.keys():
            # `scan` stacks the values again, which hides that they are the draw's own.
            if self.sites[name].kind == "latent" and self.sites[name].shape == self.latents[name].shape:
                given[name] = trace[name] | {"value": inputs[name]}
        outputs = sites.outputs(trace | given, self.sites, plain=self.plain)
        for name, plan in self.resized.items():
            fresh = np.ones(self.sites[name].shape, bool) if plan is None else plan.fresh
            outputs["extra", f"{name} (new values)"] = -resize.conditional_log_prob(trace[name], fresh)
        if self.lost:
            before = execute.execute(
                self.source,
                lambda site: (
                    execute.this_step(site, inputs[site["name"]])
                    if site["name"] in inputs
                    else execute.any_value(site)
                ),
            )
            for name, lost in self.lost.items():
                resize.check_proper(before[name])
                outputs["extra", f"{name} (lost values)"] = resize.conditional_log_prob(before[name], lost)
        if self.joined:
            apart = [name for name in trace if name not in self.joined and not self.order[name]]
            inside = [name for name in trace if name not in apart]
            nesting = -min(
                (frame.dim for site in trace.values() for frame in site.get("cond_indep_stack", ())),
                default=0,
            )
            joint = marginal_log_density(
                spec, lambda site: self._value(site, inputs), self.sites, apart, nesting
            )
            outputs = {
                key: value for key, value in outputs.items() if key[0] != "term" or key[1] not in inside
            }
            outputs["term", self.joint_name] = joint
        return outputs

    def enumerate(self, hidden: list[str], draft: Graph) -> None:
        """Sum out `hidden`. What they reach in `draft` becomes one term, named after its observed sites."""
        reached = [key for key in draft.keys("term", "value") if ABSENT in draft.reads(key)]
        self.joined = [name for role, name in reached if role == "term"]
        observed = [name for name in self.sites if name in self.joined and self.sites[name].kind != "latent"]
        self.joint_name = "+".join(observed or hidden)
        for name in (name for role, name in reached if role == "value"):
            self.sites[name] = replace(self.sites[name], kind="enumerated")
        self.sites.setdefault(self.joint_name, Site("factor"))
        self.sites[self.joint_name] = (
            self.sites[self.joint_name]
            if observed == []
            else replace(self.sites[self.joint_name], kind="factor")
        )


def trace(
    spec: Spec,
    latents: Shapes,
    x64: bool,
    *,
    source: Program | None = None,
    traced: Mapping[str, Any] | None = None,
    plain: bool = False,
) -> Program:
    """Trace `spec` for draws with the shapes of `latents`.

    `source` is the program that made the draws, if this one may have other latent values. `traced` gives
    example values of the settings that become inputs of the graph. `plain` is as in `sites.outputs`.
    """
    tracer = _Tracer(spec, latents, x64, traced or {}, plain)
    graph = tracer.graph()
    own = {name: site for name, site in tracer.sites.items() if site.kind == "latent"}
    for name in spec.priors.keys() - own.keys():
        raise _not_latent(name, tracer.sites)
    hidden = [name for name, site in own.items() if name not in latents and site.enumerable]
    if source is not None:
        tracer.source = source.spec
        for name in latents.keys() - own.keys():
            if name in tracer.sites:
                raise BiseError(
                    f"the site {name!r} is latent in the runs but {tracer.sites[name].kind} here; that needs a refit"
                )
            tracer.lost[name] = np.ones(latents[name].shape, bool)
        for name, site in own.items():
            if name not in latents and name not in hidden:
                tracer.resized[name] = None
            elif name in latents and site.shape != latents[name].shape:
                plan = resize.Resize.between(
                    name, latents[name].shape, site.shape, source.spec.settings, spec.settings
                )
                tracer.resized[name] = plan
                tracer.lost |= {name: plan.lost} if plan.lost.any() else {}
        if tracer.resized or tracer.lost:
            graph = tracer.graph()
    if hidden and latents:
        tracer.enumerate(hidden, graph)
        graph = tracer.graph()
    return Program(spec, latents, tracer.sites, graph)


def _not_latent(name: str, found: dict[str, Site]) -> BiseError:
    latent = [other for other, site in found.items() if site.kind == "latent"]
    if name not in found:
        return unknown_name("latent site", name, latent)
    if found[name].kind == "deterministic":
        way_out = "If `reparam` made it so, change its prior through a setting or with model="
    else:
        way_out = "Change a likelihood with model="
    return BiseError(f"The site {name!r} is {found[name].kind}, so it has no prior to replace. {way_out}")


def random_params(spec: Spec, x64: bool) -> list[str]:
    """The `param` sites whose initial values are random."""

    def outputs(inputs: dict[str, Any]) -> Outputs:
        key = jax.random.wrap_key_data(inputs[KEY], impl="threefry2x32")
        found = execute.execute(spec, execute.any_value, key)
        leaves = {
            name: jax.tree.leaves(site["value"]) for name, site in found.items() if site["type"] == "param"
        }
        return {("param", name): sum(map(jnp.sum, values), 0.0) for name, values in leaves.items()}

    graph = Graph(outputs, {KEY: _KEY_TYPE}, x64)
    return [key[1] for key in graph.keys("param") if graph.reads(key)]


def term_keys(graph: Graph) -> list[Key]:
    """The outputs that add up to the log density."""
    return graph.keys("term", "extra")
