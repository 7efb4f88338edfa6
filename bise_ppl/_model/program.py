"""A model at its settings, traced into a graph from one draw to every site's density and value."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bise_ppl._errors import BiseError, unknown_name
from bise_ppl._jaxpr.graph import Graph, Key, Outputs
from bise_ppl._model import density, execute
from bise_ppl._model.enumerate import Joint
from bise_ppl._model.execute import Spec
from bise_ppl._model.resize import Resize
from bise_ppl._model.sites import Site
from bise_ppl._model.tracer import ABSENT, KEY, KEY_TYPE, Shapes, Tracer, setting_input

__all__ = ["ABSENT", "KEY", "Program", "explain", "random_params", "setting_input", "term_keys", "trace"]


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
    # How the draws fill the sites that have another shape here.
    resized: Mapping[str, Resize | None] = field(default_factory=dict)

    def named(self, *kinds: str) -> list[str]:
        """The sites of some kinds, in the model's order."""
        return [name for name, site in self.sites.items() if site.kind in kinds]

    @property
    def quantities(self) -> list[str]:
        """The sites that have a posterior."""
        return [name for name in self.sites if ("value", name) in self.graph.ids]

    @property
    def angles(self) -> list[str]:
        """The latent sites that `CircularReparam` adds. Whole turns change nothing, so they drift."""
        wrapped = {name.removesuffix("_factor") + "_unwrapped" for name in self.named("factor")}
        return [name for name in self.latents if name in wrapped]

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

    def density(self, powers: Mapping[str, Any] | None = None) -> density.Density:
        """The log density. `powers` replace those of the spec by name, and may be one for each target."""
        by_site: dict[str, Any] = {}
        for name, power in {**self.spec.powers, **(powers or {})}.items():
            for site in self.component(name):
                by_site[site] = by_site.get(site, 1.0) * power
        return density.of(self.graph, by_site)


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
    tracer = Tracer(spec, latents, x64, traced or {}, plain)
    graph = tracer.graph()
    own = {name: site for name, site in tracer.sites.items() if site.kind == "latent"}
    if strays := sorted(spec.priors.keys() - own.keys()):
        raise _not_latent(strays[0], tracer.sites)
    hidden = [name for name, site in own.items() if name not in latents and site.enumerable]
    _orient(tracer, source)
    if source is not None:
        _plan_resizing(tracer, source, [name for name in own if name not in hidden])
    if tracer.flipped or tracer.resized or tracer.lost:
        graph = tracer.graph()
    _check_served(tracer)
    if hidden and latents:
        _plan_enumeration(tracer, hidden, graph)
        graph = tracer.graph()
    return Program(spec, latents, tracer.sites, graph, tracer.resized)


def _orient(tracer: Tracer, source: Program | None) -> None:
    """The order of a reverse scan's draws is set by the model that made them."""
    makers = tracer.sites if source is None else source.sites
    tracer.flipped = {name for name in tracer.latents if name in makers and makers[name].flipped}
    for name in tracer.latents.keys() & tracer.sites.keys():
        tracer.sites[name] = replace(tracer.sites[name], flipped=name in tracer.flipped)


def _plan_resizing(tracer: Tracer, source: Program, needed: list[str]) -> None:
    """Find the values of the sites `needed` that the draws lack, and those of the draws that are not."""
    latents, tracer.source = tracer.latents, source.spec
    for name in (name for name in latents if name not in needed):
        if name in tracer.sites:
            kind = tracer.sites[name].kind
            raise BiseError(f"the site {name!r} is latent in the runs but {kind} here; that needs a refit")
        tracer.lost[name] = np.ones(latents[name].shape, bool)
    for name in needed:
        shape = tracer.sites[name].shape
        if name not in latents:
            tracer.resized[name] = None
        elif shape != latents[name].shape:
            plan = Resize.between(
                name, latents[name].shape, shape, source.spec.settings, tracer.spec.settings
            )
            tracer.resized[name] = plan
            tracer.lost |= {name: plan.lost} if plan.lost.any() else {}


def _check_served(tracer: Tracer) -> None:
    """Refuse a site that had another name or shape when it ran than the trace shows."""
    for name, site in tracer.sites.items():
        drawn = name in tracer.latents and tracer.latents[name].shape == site.shape
        if site.kind == "latent" and (drawn or name in tracer.resized) and name not in tracer.served:
            raise BiseError(
                f"the latent site {name!r} cannot be given its draws. Put a scope inside scan or cond, "
                "not around it, and sample outside a cond that is inside a scan"
            )


def _plan_enumeration(tracer: Tracer, hidden: list[str], draft: Graph) -> None:
    """Sum out `hidden`. The terms that they reach in `draft` become one, and the values have no posterior."""
    reached = [key for key in draft.keys("term", "value") if ABSENT in draft.reads(key)]
    if gaining := [name for name in tracer.resized if ("value", name) in reached]:
        raise BiseError(
            f"the site {gaining[0]!r} gains values that depend on {hidden[0]!r}, which is summed out; "
            "that needs a refit"
        )
    joint = Joint.of(hidden, [name for role, name in reached if role == "term"], tracer.sites)
    for name in (name for role, name in reached if role == "value"):
        tracer.sites[name] = replace(tracer.sites[name], kind="enumerated")
    if joint.name not in hidden:
        tracer.sites[joint.name] = replace(tracer.sites.get(joint.name, Site("factor")), kind="factor")
    tracer.joint = joint


def _not_latent(name: str, sites: dict[str, Site]) -> BiseError:
    latent = [other for other, site in sites.items() if site.kind == "latent"]
    if name not in sites:
        return unknown_name("latent site", name, latent)
    if sites[name].kind == "deterministic":
        way_out = "If `reparam` made it so, change its prior through a setting or with model="
    else:
        way_out = "Change a likelihood with model="
    return BiseError(f"The site {name!r} is {sites[name].kind}, so it has no prior to replace. {way_out}")


def random_params(spec: Spec, x64: bool) -> list[str]:
    """The `param` sites whose initial values are random."""

    def outputs(inputs: dict[str, Any]) -> Outputs:
        key = jax.random.wrap_key_data(inputs[KEY], impl="threefry2x32")
        ran = execute.execute(spec, execute.any_value, key).values()
        leaves = {site["name"]: jax.tree.leaves(site["value"]) for site in ran if site["type"] == "param"}
        return {("param", name): sum(map(jnp.sum, values), 0.0) for name, values in leaves.items()}

    graph = Graph(outputs, {KEY: KEY_TYPE}, x64)
    return [key[1] for key in graph.keys("param") if graph.reads(key)]


def term_keys(graph: Graph) -> list[Key]:
    """The outputs that add up to the log density."""
    return graph.keys("term", "extra")
