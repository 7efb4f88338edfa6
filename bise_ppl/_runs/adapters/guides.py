"""The density of a fitted guide, as a function that can be evaluated at any draw. Some guides have none."""

import copy
import inspect
from collections.abc import Mapping
from inspect import Parameter
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import distributions as dist
from numpyro import handlers
from numpyro.infer import autoguide

from bise_ppl._errors import BiseError
from bise_ppl._jaxpr.versions import enable_x64
from bise_ppl._model import coverage, execute, program, settings, supports
from bise_ppl._model.execute import Spec, Trace
from bise_ppl._model.program import Program
from bise_ppl._runs.adapters import proposals
from bise_ppl._runs.adapters.proposals import Joint, Proposal

Guide: TypeAlias = settings.Model | autoguide.AutoGuide

USE_ANOTHER = "Fit AutoNormal, AutoMultivariateNormal or AutoLaplaceApproximation instead."


def _positional(parameters: Mapping[str, Parameter]) -> list[str]:
    return [name for name, each in parameters.items() if each.kind <= Parameter.POSITIONAL_OR_KEYWORD]


def _call_as_model(guide: Guide, model: settings.Model, values: settings.Settings) -> object:
    """Call a guide that hands its arguments on to the model."""
    return settings.call(guide, values, model)


def spec_of(guide: Guide, model: Spec, params: Mapping[str, object]) -> Spec:
    """The guide with the model's settings as its arguments.

    SVI passes the same arguments to both, so they are matched by name, or else by position.
    """
    if not callable(guide):
        raise BiseError(f"The guide must be a function or an AutoGuide, not a {type(guide).__name__}.")
    of_guide, of_model = (inspect.signature(each).parameters for each in (guide, model.model))
    if not _positional(of_guide) and settings.takes_any_name(guide):
        return Spec(_call_as_model, {"guide": guide, "model": model.model, "values": model.settings}, params)
    renamed = {
        name: own
        for name, own in zip(_positional(of_model), _positional(of_guide), strict=False)
        if name not in of_guide and own not in model.settings
    }
    given = {}
    for name, value in model.settings.items():
        own = renamed.get(name, name)
        at_default = name in of_model and value is of_model[name].default
        needed = own in of_guide and of_guide[own].default is Parameter.empty
        if needed or (not at_default and (own in of_guide or settings.takes_any_name(guide))):
            given[own] = value
    return Spec(guide, settings.bind(guide, (), given), params)


def _set_up(guide: Guide, model: Spec) -> Guide:
    """The guide, ready to use.

    An automatic guide learns its model's sites when it is first called. So if it has never been called, a
    copy of it is called here.
    """
    if not isinstance(guide, autoguide.AutoGuide) or guide.prototype_trace is not None:
        return guide
    guide = copy.deepcopy(guide)
    execute.run(handlers.seed(guide, 0), model)
    return guide


def _require_param(params: Mapping[str, object], name: str) -> object:
    if name not in params:
        raise BiseError(
            f"The guide has the param {name!r}, and the params do not. Give the result of its own fit."
        )
    return params[name]


def trace_of(spec: Spec) -> Trace:
    """The guide's trace at one draw."""
    try:
        trace = execute.execute(spec, proposals.sampler(jax.random.key(0)))
    except Exception as error:
        raise BiseError(
            f"The guide cannot run at these settings and params: {program.explain(error)}."
        ) from error
    for name, site in trace.items():
        if site["type"] == "param":
            _require_param(spec.params, name)
    return trace


def fitted_supports(guide: autoguide.AutoGuide) -> dict[str, dist.constraints.Constraint]:
    """Each site's support, as an automatic guide recorded it when it first ran the model."""
    return {name: site["fn"].support for name, site in proposals.latent(guide.prototype_trace).items()}


def _mean_field(guide: autoguide.AutoNormal, params: Mapping[str, object]) -> Spec:
    """`AutoNormal` rebuilt from its params, which cover all rows even after a fit to subsamples."""
    marginals = {}
    for name, support in fitted_supports(guide).items():
        loc, scale = (_require_param(params, f"{name}_{guide.prefix}_{part}") for part in ("loc", "scale"))
        normal, transform = dist.Normal(loc, scale), dist.biject_to(support)
        marginals[name] = (
            normal if supports.is_real(support) else dist.TransformedDistribution(normal, transform)
        )
    return Spec(proposals.independent, {"distributions": marginals})


def _can_score(fn: dist.Distribution) -> bool:
    try:
        jax.eval_shape(lambda key: fn.log_prob(fn.sample(key)), jax.random.key(0))
    except NotImplementedError:
        return False
    return True


def _joint(guide: autoguide.AutoContinuous, spec: Spec) -> Joint | None:
    (_, packed), *unpacked = proposals.latent(trace_of(spec)).items()
    fn, fitted = packed["fn"], fitted_supports(guide)
    if isinstance(guide, autoguide.AutoLaplaceApproximation):
        # When it is called as a guide, the Laplace approximation is a point mass at the mode. So its normal
        # distribution is built here from its transform.
        transform = jax.jit(guide.get_transform)(dict(spec.params))
        if not np.all(np.diagonal(transform.scale_tril) > 0):
            raise BiseError(
                "The Laplace approximation has a singular Hessian. Fit it for longer, or use AutoNormal."
            )
        fn = dist.MultivariateNormal(transform.loc, scale_tril=transform.scale_tril)
    shapes = {
        name: dist.biject_to(fitted[name]).inverse_shape(jnp.shape(site["value"])) for name, site in unpacked
    }
    return Joint(fn, fitted, shapes) if _can_score(fn) else None


def is_point(site: execute.Message) -> bool:
    """Whether a guide's site is a point mass (a `Delta`)."""
    return isinstance(supports.base(site["fn"]), dist.Delta)


def _hand_written(spec: Spec, traced: Program) -> Spec | None:
    for name, site in proposals.latent(trace_of(spec)).items():
        if name not in traced.named("latent") or is_point(site) or not _can_score(supports.base(site["fn"])):
            return None
        kind, needed = supports.describe(site["fn"].support).kind, traced.sites[name].support
        if not supports.contains(kind, needed):
            raise BiseError(
                f"The guide's support for {name!r} is of the kind {kind!r} and the model's is {needed!r}, "
                "so their densities cannot be compared. Draw it from a distribution on the model's support."
            )
    return spec


def _parts(guide: Guide, traced: Program, params: Mapping[str, object]) -> list[Spec | Joint | None]:
    if isinstance(guide, autoguide.AutoDelta):
        raise BiseError(f"AutoDelta is a point mass, which no weights can spread. {USE_ANOTHER}")
    if isinstance(guide, autoguide.AutoSemiDAIS):
        raise BiseError(
            f"AutoSemiDAIS draws a subsample of the latent values, never all of them. {USE_ANOTHER}"
        )
    if isinstance(guide, autoguide.AutoGuideList):
        return [part for each in guide for part in _parts(each, traced, params)]
    if type(guide) is autoguide.AutoNormal:
        return [_mean_field(guide, params)]
    spec = spec_of(guide, traced.spec, params)
    if isinstance(guide, autoguide.AutoDAIS):
        return [None]
    return [
        _joint(guide, spec) if isinstance(guide, autoguide.AutoContinuous) else _hand_written(spec, traced)
    ]


def prepare(guide: Guide, traced: Program, params: Mapping[str, object]) -> tuple[Guide, Proposal | None]:
    """The guide ready for use, and its density.

    The density is None if it can be computed only for draws that the guide itself makes (`pushforward.py`).
    """
    with enable_x64(traced.graph.x64):
        guide = _set_up(guide, traced.spec)
        parts = _parts(guide, traced, params)
    scored, used = tuple(part for part in parts if part is not None), coverage.used_values(traced)
    for name in used:
        if None in parts or any(isinstance(part, Joint) and name in part.shapes for part in parts):
            raise BiseError(
                f"This guide ties the placeholders in {name!r}, which obs_mask adds, to the other sites. "
                "Use AutoNormal."
            )
    return guide, None if None in parts else Proposal(scored, used, params)
