"""A fitted model run forward from one of its draws, at other settings, as NumPyro's `Predictive` runs it."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import jax.numpy as jnp
import numpy as np
from numpyro import distributions as dist

from bise_ppl._errors import BiseError
from bise_ppl._jaxpr.graph import Graph, Outputs
from bise_ppl._model import execute, messages, program, settings, sites, tracer
from bise_ppl._model.execute import Spec
from bise_ppl._model.messages import Message, Trace
from bise_ppl._model.parts import Role
from bise_ppl._model.program import KEY, Program
from bise_ppl._model.resize import Resize
from bise_ppl._model.settings import Settings
from bise_ppl._model.sites import Site
from bise_ppl._targets import inherit
from bise_ppl._targets.forward import noise, old_values
from bise_ppl._types import Array, Arrays


@dataclass(frozen=True)
class Forward:
    """A model run forward. Its `program` takes the fitted program's inputs, and gives the sites' values.

    `predicted` are the sites that it adds or changes. `notes` say which values were kept from the draws.
    """

    program: Program
    predicted: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    def check_predicts(self) -> None:
        """Refuse a `predict` that changes no site, and so would only give the posterior again."""
        if not self.predicted:
            raise BiseError(f"predict changes no site of the model.{_advice(self.program, {})}")


def run(fitted: Program, predict: Mapping[str, object] | None) -> Forward:
    """The forward run of `fitted` at `predict`.

    `predict` holds settings. Where it names a site, None draws the site afresh, and a value fixes it. Without
    `predict`, a model is run forward only if it makes its own random numbers and has deterministic sites,
    since those sites then need fresh random numbers.
    """
    if not predict and not (fitted.has_noise and fitted.named("deterministic")):
        return Forward(fitted)
    predict = predict or {}
    known = dict(settings.leaves(fitted.spec.settings)) | fitted.spec.settings
    site_names = (predict.keys() & fitted.sites.keys()) - known.keys()
    # This call refuses unknown names. Inside the `try` below, they would be blamed on the model.
    inherit.with_settings(fitted.spec, fitted, {name: predict[name] for name in predict.keys() - site_names})
    try:
        try:
            return _trace(fitted, predict, site_names)
        except settings.WRONG_FORM:
            # The trace is tried again, with remedies for three causes. Pandas data may have reached JAX.
            # Float32 data may have met float64 draws in a `scan`. Or the model needs its data even to predict
            # them, as in `len(y)`: it then keeps them, and the site of that name is drawn afresh.
            site_names |= {name for name in fitted.observed if predict.get(name, 0) is None}
            x64 = fitted.graph.x64
            wide = replace(fitted.spec, settings=settings.widened(fitted.spec.settings, x64))
            return _trace(replace(fitted, spec=wide), settings.plain_form(dict(predict), x64), site_names)
    except Exception as error:
        cause = f"The model cannot be run forward: {program.explain(error)}."
        is_ours, has_new_rows = isinstance(error, BiseError), _has_arrays(predict)
        raise BiseError(cause + (_advice(fitted, predict) if has_new_rows and not is_ours else "")) from error


def _has_arrays(given: Mapping[str, object]) -> bool:
    return any(
        getattr(value, "shape", ()) or isinstance(value, list) for _, value in settings.leaves(dict(given))
    )


def _advice(fitted: Program, predict: Mapping[str, object]) -> str:
    """Advice for the usual mistake, which is to give new covariates and leave the old data in place."""
    observed = fitted.observed
    if not observed or any(value is None for value in predict.values()):
        return ""
    return f" To predict {observed[0]!r}, set its data to None."


def _trace(fitted: Program, predict: Mapping[str, object], site_names: Collection[str]) -> Forward:
    given = {name: value for name, value in predict.items() if name not in site_names}
    of_sites = {name: value for name, value in predict.items() if name in site_names}
    fixed = {name: value for name, value in of_sites.items() if value is not None}
    redrawn = _redrawn(fitted, of_sites) if predict else set()
    return _Tracer(fitted, given, fixed, redrawn).forward()


def _redrawn(fitted: Program, of_sites: Mapping[str, object]) -> set[str]:
    """The sites that are drawn afresh, and so ignore their draws or their data.

    They are the sites that the user sets to None, and the model's own predictions, because the draws of those
    predictions belong to the old settings.
    """
    names = {name for name, value in of_sites.items() if value is None}
    names |= set(fitted.parts.named(Role.PREDICTION))
    stand_ins = {name: site.stands_for for name, site in fitted.sites.items() if site.stands_for in names}
    for name in sorted(names - set(stand_ins.values())):
        kind = fitted.sites[name].kind
        if kind not in ("latent", "enumerated") and name not in fitted.observed:
            raise BiseError(f"predict[{name!r}] is None, but a {kind} site has no distribution to draw from.")
    return names | stand_ins.keys()


@dataclass
class _Tracer:
    """Traces the forward run at the settings `given`, with some sites `fixed` and some `redrawn`."""

    fitted: Program
    given: Settings
    fixed: Mapping[str, object]
    redrawn: Collection[str]
    sites: dict[str, Site] = field(default_factory=dict)
    # Tracing fills these in: the sites that keep all of their values from the draw, and for each site that
    # changes size, where its old values go.
    kept: set[str] = field(default_factory=set)
    resized: dict[str, Resize] = field(default_factory=dict)
    # Whether a `scan` runs on past its data.
    is_forecast: bool = False

    @cached_property
    def _outcomes(self) -> list[str]:
        """The settings that hold observed data."""
        graph = self.fitted.graph
        data = [graph.constant(key) for key in graph.keys("observed")]
        return [
            name
            for name, value in settings.leaves(self.fitted.spec.settings)
            if any(each is not None and settings.same(value, each) for each in data)
        ]

    def forward(self) -> Forward:
        fitted, spec = self.fitted, self._changed(self.fitted.spec)
        fitted_calls = noise.fitted_calls(fitted)
        graph = Graph(
            lambda inputs: self._outputs(inputs, spec.settings, fitted_calls),
            fitted.graph.inputs,
            fitted.graph.x64,
        )
        traced = Program(spec, fitted.latents, self.sites, graph)
        predicted = [
            name
            for name in traced.quantities
            if graph.ids["value", name] != fitted.graph.ids.get(("value", name))
        ]
        self._check_gaussian_process(graph, spec.settings)
        notes = [*self._check_indices(graph), *self._notes(spec.settings)]
        return Forward(traced, tuple(predicted), tuple(notes))

    def _changed(self, spec: Spec) -> Spec:
        priors = {name: dist.Delta(jnp.asarray(value)) for name, value in self.fixed.items()}
        spec = inherit.with_settings(spec, self.fitted, self.given)
        return replace(spec, priors={**spec.priors, **priors})

    def _outputs(self, inputs: Arrays, new_settings: Settings, fitted_calls: Collection[int]) -> Outputs:
        fitted = self.fitted
        latent = [name for name in fitted.named("latent") if name not in self.redrawn]
        arrays = fitted.graph.call(inputs, [("value", name) for name in latent])
        draw = {name: fitted.sites[name].reorder(arrays["value", name]) for name in latent}
        trace = execute.execute(
            self._changed(tracer.spec_at(fitted.spec, inputs)),
            lambda site: self._value(site, draw, new_settings, noise.for_site(inputs[KEY], site)),
            noise.for_model(inputs[KEY], fitted_calls),
            self._forget_data,
        )
        self._check_forecast(trace)
        self.sites = sites.describe(trace)
        self._check_summed_out()
        outputs: Outputs = {}
        for name, site in self.sites.items():
            if name in self.kept and not site.fixed:
                outputs["value", name] = arrays["value", name]
            elif site.kind in ("latent", "deterministic") or messages.FORECAST in trace[name]:
                value = jnp.asarray(messages.shown_value(trace[name]))
                outputs["value", name] = fitted.sites[name].reorder(value) if name in draw else value
            if site.kind == "latent" and (missing := messages.missing_data(trace[name])) is not None:
                outputs["used", name] = missing
        return outputs

    def _forget_data(self, site: Message) -> None:
        """Make an observed site that is to be drawn afresh a latent one, in the shape of its data."""
        if site["is_observed"] and site["name"] in self.redrawn:
            fn = site["fn"]
            # A distribution's shape may be smaller than that of its data, so it is expanded to theirs. A
            # batched distribution is not expanded if `predict` brings new rows, to which the old shape does
            # not apply.
            if not fn.batch_shape or not _has_arrays(self.given):
                of_data = jnp.shape(site["value"])[: jnp.ndim(site["value"]) - fn.event_dim]
                site["fn"] = fn.expand(jnp.broadcast_shapes(fn.batch_shape, of_data))
            site["is_observed"], site["value"] = False, None

    def _value(self, site: Message, draw: Arrays, new_settings: Settings, key: Array) -> Array:
        """A latent site's value: the draw's where there is one, and otherwise a new one."""
        name = site["name"]
        if name not in draw:
            return self._new(site, key)
        steps = site[messages.FLOW] if messages.is_stacked(site) else ""
        shape = (*([site[messages.STEPS]] if steps else []), *messages.shape_of(site))
        if shape == draw[name].shape:
            self.kept.add(name)
            return execute.this_step(site, draw[name])
        old_settings = self.fitted.spec.settings
        plan = old_values.match(
            name, draw[name].shape, shape, old_settings, new_settings, outcomes=self._outcomes, steps=steps
        )
        self.resized[name] = plan
        old = execute.this_step(site, plan.padded(draw[name]))
        return old_values.complete(site, plan, old, self._new(site, key)) if plan.fresh.any() else old

    def _new(self, site: Message, key: Array) -> Array:
        """New values for a site. That is refused if a `factor` or an observed site adds to its prior."""
        fitted, name = self.fitted, site["name"]
        for other in fitted.named("factor", "observed"):
            is_prior = other in fitted.terms and other not in fitted.parts.likelihood
            if is_prior and name in fitted.graph.reads(("term", other)):
                raise BiseError(f"{name!r} needs new values, and {other!r} is a part of its prior")
        return old_values.draw(site, key)

    def _check_summed_out(self) -> None:
        """Refuse to draw a summed-out discrete site from its prior, unless it has a value for each new row.

        A new row has a new value of such a site. But the data hold information on the value of a row that is
        still observed, and on any other discrete site, and the draws do not.
        """
        known = self.fitted.sites
        rows = [set(filter(None, known[name].plates)) for name in self.fitted.observed]
        members = {member for site in known.values() for member in site.members}
        keeps_data = any(site.kind == "observed" for name, site in self.sites.items() if name in members)
        for name in (name for site in known.values() for name in site.summed_out):
            if name in self.redrawn or name in self.fixed or name not in self.sites:
                continue
            plates = set(filter(None, known[name].plates))
            is_by_row = plates and plates in rows and not any(plates < each for each in rows)
            if keeps_data or known[name].stacked or not is_by_row:
                raise BiseError(
                    f"the discrete site {name!r} is summed out, so the draws do not hold what the data say "
                    f"of it. Sample it with DiscreteHMCGibbs, or add {name!r}: None to draw it from its prior"
                )

    def _check_forecast(self, trace: Trace) -> None:
        """Refuse a forecast if the target's change, and not `predict`, has added latent steps to a `scan`.

        Those steps were drawn with the fitted model's fixed noise, so they do not follow the fresh noise.
        """
        self.is_forecast = any(messages.FORECAST in site for site in trace.values())
        if self.is_forecast:
            for name in self.kept & self.fitted.resized.keys():
                if messages.is_stacked(trace[name]):
                    raise BiseError(f"the change runs {name!r} on past the data. Ask for that with predict=")

    def _check_gaussian_process(self, graph: Graph, new_settings: Settings) -> None:
        """Refuse new inputs to a Gaussian process, unless they are appended to the old inputs.

        The draws of values that a covariance ties together belong to the old inputs. They stay valid only if
        the new rows come last, since the leading block of the Cholesky factor then stays the same.
        """
        old_factors = self.fitted.graph.cholesky_factors
        sizes = {size for name, size in graph.cholesky_factors.items() if name not in old_factors}
        for name in [*sorted(self.kept), *self.resized]:
            shape = self.sites[name].shape
            if not shape or shape[-1] not in sizes or self._changed_rows({shape[-1]}, new_settings) is None:
                continue
            plan = self.resized.get(name)
            if plan is None or not old_values.is_extended(plan):
                raise BiseError(
                    f"a covariance ties the values of {name!r} together, and their draws belong to the old "
                    "inputs. Give all the old rows, followed by the new"
                )

    def _changed_rows(self, sizes: Collection[int], new_settings: Settings) -> str | None:
        """A setting that `predict` has changed, and whose length is one of `sizes`."""
        old = dict(settings.leaves(self.fitted.spec.settings))
        for name, value in settings.leaves(new_settings):
            shape = getattr(value, "shape", ())
            if shape and shape[0] in sizes and not settings.same(value, old.get(name)):
                return name
        return None

    def _check_indices(self, graph: Graph) -> list[str]:
        """Refuse an index past the end of its array. A forecast may read past its data, and gets a note."""
        shapes = program.overrun_shapes(graph, self.fitted.graph)
        of_latents = {str(value.shape) for value in self.fitted.latents.values()}
        if not self.is_forecast or of_latents.intersection(shapes):
            program.check_indices(graph, self.fitted.graph)
        return [
            f"the forecast reads past the end of an array of shape {shape}, where JAX gives its last element"
            for shape in dict.fromkeys(shapes)
        ]

    def _notes(self, new_settings: Settings) -> list[str]:
        notes = [
            f"{name!r} is predicted with {np.sum(~plan.fresh)} old and {plan.fresh.sum()} new values"
            for name, plan in self.resized.items()
        ]
        for name in sorted(self.kept):
            site = self.sites[name]
            sizes = {size for size, plate in zip(site.shape, site.plates, strict=False) if plate}
            setting = self._changed_rows(sizes, new_settings)
            if setting is not None:
                notes.append(
                    f"{name!r} keeps its draws, as {setting!r} is taken to describe the old rows. "
                    f"For new rows, add {name!r}: None to predict"
                )
        return notes
