"""A model at its settings, traced into a graph from one draw to every site's density and value."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from weakref import WeakKeyDictionary

import jax
import jax.numpy as jnp
import numpy as np

from bise_ppl._errors import BiseError, unknown_name
from bise_ppl._jaxpr.compiled import evaluate
from bise_ppl._jaxpr.graph import Graph, Key, Outputs
from bise_ppl._model import density, elements, execute, weights
from bise_ppl._model.density import Power
from bise_ppl._model.enumerate import Joint
from bise_ppl._model.execute import Spec
from bise_ppl._model.parts import Parts
from bise_ppl._model.resize import Resize, needs_fresh_draws
from bise_ppl._model.roles import Reading
from bise_ppl._model.sites import Site
from bise_ppl._model.tracer import ABSENT, KEY, KEY_TYPE, Shapes, Tracer, setting_input
from bise_ppl._types import Arrays

__all__ = ["ABSENT", "KEY", "Program", "explain", "random_params", "setting_input", "term_keys", "trace"]

# Programs that differ only in their powers share a graph, and so their parts are read once.
_parts: WeakKeyDictionary[Graph, Parts] = WeakKeyDictionary()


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
    # For each latent site that has another shape here than in the draws, this says where the draws' values
    # go. It holds None for a site that the draws lack.
    resized: Mapping[str, Resize | None] = field(default_factory=dict)
    # This is true if the model draws random noise of its own. The graph holds that noise fixed, as NumPyro's
    # samplers do.
    has_noise: bool = False
    # These are example values for the graph's inputs that are traced settings.
    examples: Mapping[str, np.ndarray] = field(default_factory=dict)

    @property
    def parts(self) -> Parts:
        """The role of each site: prior, hierarchy, rows of data, and so on."""
        if self.graph not in _parts:
            _parts[self.graph] = Reading(self.sites, self.graph, self.resized, self.examples).parts()
        return _parts[self.graph]

    def named(self, *kinds: str) -> list[str]:
        """The sites of some kinds, in the model's order."""
        return [name for name, site in self.sites.items() if site.kind in kinds]

    @property
    def observed(self) -> list[str]:
        """The sites that observe values, including those that summing out discrete sites made factors."""
        return [name for name in self.sites if ("observed", name) in self.graph.ids]

    @property
    def quantities(self) -> list[str]:
        """The sites that have a posterior."""
        return [name for name in self.sites if ("value", name) in self.graph.ids]

    @property
    def angles(self) -> list[str]:
        """The latent sites that `CircularReparam` adds.

        Adding a whole turn to such an angle does not change the density, so its draws drift.
        """
        wrapped = {name.removesuffix("_factor") + "_unwrapped" for name in self.named("factor")}
        return [name for name in self.latents if name in wrapped]

    @property
    def terms(self) -> list[str]:
        """The sites that have a log density, in the model's order."""
        return [name for name in self.sites if ("term", name) in self.graph.ids]

    def is_baked(self, name: str) -> bool:
        """Whether `name` is one element, such as "b[1]", whose power is a constant inside the graph."""
        return name not in self.sites and elements.whole(name) != name

    def position(self, name: str) -> tuple[int, ...]:
        """The index of the element `name` in the graph's output `("elements", site)`."""
        site = elements.whole(name)
        if site not in self.terms:
            raise unknown_name("site", site, self.terms)
        if ("elements", site) not in self.graph.ids:
            raise BiseError(f"{name!r} has no density of its own, since discrete sites are summed out of it")
        shape = self.graph.shapes["elements", site].shape
        weights.check_independent(name, shape, self.sites[site].shape)
        return elements.position(name, np.broadcast_to(False, shape))

    def component(self, name: str) -> list[str]:
        """The sites, or the one element, to which a power called `name` applies.

        `name` is a site, an element, "prior" or "likelihood".
        """
        if name in self.terms:
            return [name]
        if self.is_baked(name):
            self.position(name)
            return [name]
        if name not in ("prior", "likelihood"):
            raise unknown_name("site", name, [*self.terms, "prior", "likelihood"])
        self.parts.refuse_ambiguous(f"In place of {name!r}, name its sites one by one in powers=.")
        return self.parts.prior if name == "prior" else self.parts.likelihood

    def is_exact_in(self, traced: Iterable[str]) -> bool:
        """Whether the model is sure to compute the same with these settings traced as with plain numbers."""
        names = set(map(setting_input, traced))
        whole = [key for key in self.graph.keys("counts") if self.graph.reads(key) & names]
        return not whole and self.graph.is_exact_in(names)

    def is_smooth_in(self, traced: Iterable[str]) -> bool:
        """Whether every draw's log density is smooth in these traced settings: no jump, kink or bound."""
        names = set(map(setting_input, traced))
        bounds = self.graph.keys("lower", "upper", "form", "room below", "room above", "counts")
        return not any(self.graph.reads(key) & names for key in bounds) and self.graph.is_smooth_in(names)

    def site_powers(self, powers: Mapping[str, Power] | None = None) -> dict[str, Power]:
        """The power of each site that has one. `powers` replace those of the spec by name."""
        named = {**self.spec.powers, **(powers or {})}
        if named and self.named("factor"):
            named = self.parts.with_row_terms(named)
        by_site: dict[str, Power] = {}
        for name, power in named.items():
            for site in () if self.is_baked(name) else self.component(name):
                by_site[site] = by_site.get(site, 1.0) * power
        return by_site

    @property
    def row_weights(self) -> Mapping[str, np.ndarray]:
        """The weights on each site's rows. A row's factors take its weight, unless they have their own."""
        by_site = dict(self.spec.row_weights)
        if not by_site or not self.named("factor"):
            return by_site
        for name, host in self.parts.hosts.items():
            members = self.sites[host].members or (host,)
            if name in by_site or any(member not in by_site for member in members):
                continue
            site, shape = self.sites[host], self.sites[name].elements
            own = weights.of_rows(host, site.elements, site.bundled, by_site[members[0]])
            # `host` is the site to whose rows this factor belongs. The factor may have one term for each row
            # or one for each value, so the host's weights are reshaped, or averaged within rows, to fit it.
            own = np.broadcast_to(own, site.elements)
            own = own.reshape(own.shape + (1,) * (len(shape) - own.ndim))
            by_site[name] = own.mean(axis=tuple(range(len(shape), own.ndim)))
        return by_site

    def density(self, powers: Mapping[str, Power] | None = None) -> density.Density:
        """The log density. `powers` replace those of the spec by name, and may be one for each target."""
        return density.of(self.graph, self.site_powers(powers))


def trace(
    spec: Spec,
    latents: Shapes,
    x64: bool,
    *,
    source: Program | None = None,
    traced: Mapping[str, object] | None = None,
    plain: bool = False,
) -> Program:
    """Trace `spec` for draws with the shapes of `latents`.

    `source` is the program that made the draws, and is needed if `spec` may have other latent sites or
    shapes. `traced` gives example values of the settings that become inputs of the graph. With `plain`, the
    density is that of drawing the latent sites from their priors in turn.
    """
    tracer = Tracer(spec, latents, x64, traced or {}, plain)
    if source is not None:
        tracer.source, tracer.source_sites = source.spec, source.sites
    graph = tracer.graph()
    if x64 and not jax.config.read("jax_enable_x64") and graph.calls_python:
        # JAX may run a Python callback in another thread. That thread sees only the global precision, and not
        # our temporary switch to float64.
        raise BiseError(
            "a pure_callback can run in float64 only after numpyro.enable_x64(); or give float32 draws"
        )
    _check_names(spec, tracer.sites, graph)
    if source is not None:
        check_indices(graph, source.graph)
    own = {name: site for name, site in tracer.sites.items() if site.kind == "latent"}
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
    examples = {setting_input(name): np.asarray(value) for name, value in tracer.traced.items()}
    program = Program(spec, latents, tracer.sites, graph, tracer.resized, tracer.has_noise, examples)
    return program if plain else _with_whole_rows(program, tracer)


def _with_whole_rows(program: Program, tracer: Tracer) -> Program:
    """The program, traced again if it has imputed data, or factors that must take their rows' weights.

    Imputed elements get a term of their own, apart from the data.
    """
    graph = program.graph
    if any(not graph.reads(key).isdisjoint(program.latents) for key in graph.keys("observed")):
        tracer.imputed = program.parts.imputed
    if not tracer.imputed and program.row_weights.keys() == program.spec.row_weights.keys():
        return program
    tracer.spec = replace(program.spec, row_weights=program.row_weights)
    graph = tracer.graph()
    _parts[graph] = program.parts
    return replace(program, graph=graph)


def _orient(tracer: Tracer, source: Program | None) -> None:
    """Mark the reverse-scan sites whose draws hold the last step first.

    The order is decided by the model that made the draws, and not by the target's model.
    """
    makers = tracer.sites if source is None else source.sites
    tracer.flipped = {name for name in tracer.latents if name in makers and makers[name].flipped}
    for name in tracer.latents.keys() & tracer.sites.keys():
        tracer.sites[name] = replace(tracer.sites[name], flipped=name in tracer.flipped)


def _plan_resizing(tracer: Tracer, source: Program, needed: list[str]) -> None:
    """Find the values of the sites `needed` that the draws lack, and the draws' values that are lost."""
    latents = tracer.latents
    for name in (name for name in latents if name not in needed):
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


def _failed_checks(checks: Graph | None, passed: Collection[str] = ()) -> list[str]:
    """The shapes of the arrays that are indexed out of bounds. Checks with ids in `passed` are skipped."""
    if checks is None:
        return []
    values = evaluate(
        checks, [key for key, name in checks.ids.items() if name not in passed], {ABSENT: np.zeros(1, bool)}
    )
    return [shape for (_, shape), past in values.items() if past[0]]


def overrun_shapes(graph: Graph, source: Graph) -> list[str]:
    """The shapes of the arrays that `graph` indexes out of bounds.

    The list is empty if `source`, the graph of the runs' own model, also has an index out of bounds.
    """
    shapes = _failed_checks(graph.overruns, set(source.overruns.ids.values()) if source.overruns else ())
    return shapes if shapes and not _failed_checks(source.overruns) else []


def check_indices(graph: Graph, source: Graph) -> None:
    """Refuse an index past the end of its array."""
    shapes = overrun_shapes(graph, source)
    if shapes:
        raise BiseError(
            f"an index passes the end of an array of shape {shapes[0]}, and JAX would use another element or "
            "none. Indices count from 0. If the data bring a new group, give the new number of groups too"
        )


def _check_served(tracer: Tracer) -> None:
    """Refuse a latent site that has draws, but was not given them when the model ran.

    That happens if its name or shape at that moment differed from the one in the finished trace.
    """
    for name, site in tracer.sites.items():
        drawn = name in tracer.latents and tracer.latents[name].shape == site.shape
        if site.kind == "latent" and (drawn or name in tracer.resized) and name not in tracer.served:
            raise BiseError(
                f"the latent site {name!r} cannot be given its draws. Put a scope inside scan or cond, "
                "not around it, and sample outside a cond that is inside a scan"
            )


def _plan_enumeration(tracer: Tracer, hidden: list[str], draft: Graph) -> None:
    """Plan to sum out the discrete sites `hidden`.

    The terms of `draft` that depend on them become one joint term. Sites whose values depend on them then
    have no posterior draws.
    """
    reached = [key for key in draft.keys("term", "value") if ABSENT in draft.reads(key)]
    gaining = [name for name in tracer.resized if ("value", name) in reached]
    if gaining:
        raise needs_fresh_draws(
            f"the site {gaining[0]!r} gains values that depend on {hidden[0]!r}, which is summed out"
        )
    joined = [name for role, name in reached if role == "term"]
    joint = Joint.of(hidden, joined, tracer.sites)
    for name in (name for role, name in reached if role == "value"):
        tracer.sites[name] = replace(tracer.sites[name], kind="enumerated")
    tracer.sites[joint.name] = joint.site(tracer.sites)
    tracer.joint = joint


def _check_names(spec: Spec, sites: dict[str, Site], graph: Graph) -> None:
    """Refuse priors, powers of elements and row weights that name no suitable site."""
    for name in spec.priors:
        site = name if name in sites else elements.whole(name)
        if site in {each.stands_for for each in sites.values()}:
            continue
        if site not in sites or not (sites[site].kind == "latent" or sites[site].fixed):
            raise _not_latent(site, sites)
    weights.check_names(
        spec, {name: site.kind for name, site in sites.items() if ("term", name) in graph.ids}
    )


def _not_latent(name: str, sites: dict[str, Site]) -> BiseError:
    latent = [other for other, site in sites.items() if site.kind == "latent"]
    if name not in sites:
        return unknown_name("latent site", name, latent)
    if sites[name].kind == "deterministic":
        way_out = "Change the priors of the sites that it is computed from"
    else:
        way_out = "Change a likelihood with model="
    return BiseError(f"The site {name!r} is {sites[name].kind}, so it has no prior to replace. {way_out}")


def random_params(spec: Spec, x64: bool) -> list[str]:
    """The `param` sites whose initial values are random."""

    def outputs(inputs: Arrays) -> Outputs:
        key = jax.random.wrap_key_data(jnp.asarray(inputs[KEY]), impl="threefry2x32")
        ran = execute.execute(spec, execute.any_value, lambda _: key).values()
        leaves = {site["name"]: jax.tree.leaves(site["value"]) for site in ran if site["type"] == "param"}
        return {("param", name): sum(map(jnp.sum, values), 0.0) for name, values in leaves.items()}

    graph = Graph(outputs, {KEY: KEY_TYPE}, x64)
    return [key[1] for key in graph.keys("param") if graph.reads(key)]


def term_keys(graph: Graph) -> list[Key]:
    """The outputs that add up to the log density."""
    return [key for key in graph.keys("term", "extra") if ("counted", key[1]) not in graph.ids]
