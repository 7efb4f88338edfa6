"""Guides that draw auxiliary values and map them to the model's sites.

The density of such a guide is known only at the draws that it makes.
"""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from numpyro import handlers
from numpyro.distributions import biject_to
from numpyro.infer import autoguide

from bise_ppl._errors import BiseError
from bise_ppl._jaxpr.versions import enable_x64
from bise_ppl._model import execute, sites, supports
from bise_ppl._model.execute import Message, Spec, Trace
from bise_ppl._model.program import Program
from bise_ppl._runs.adapters import guides, proposals
from bise_ppl._types import Array, Arrays

# To test that a guide's map covers a site's support, `_TRIALS` draws of its inputs are spread `_STRETCH`
# times as wide. Some outputs must then lie over `_REACH` sds from the mean on each side. These numbers are a
# judgement: a linear map reaches about 25 sds, and a bounded map stops short.
_STRETCH, _REACH, _TRIALS = 10, 6, 256
_DIRECTLY = "Draw each of the model's sites from a distribution of its own, or use an automatic guide."


def _at(spec: Spec, values: Arrays, otherwise: execute.Chooser) -> Trace:
    def choose(site: Message) -> Array | None:
        return execute.this_step(site, values[site["name"]]) if site["name"] in values else otherwise(site)

    return execute.execute(spec, choose)


def _values(trace: Trace) -> dict[str, Array]:
    return {name: site["value"] for name, site in proposals.latent(trace).items()}


class _Map:
    """From a guide's auxiliary values to the unconstrained values of the sites that it sets with `Delta`."""

    def __init__(self, guide: Spec, model: Program) -> None:
        self.guide, self.model = guide, model
        drawn = proposals.latent(guides.trace_of(guide))
        self.points = [name for name, site in drawn.items() if guides.is_point(site)]
        self.auxiliary = {name: site for name, site in drawn.items() if name not in model.named("latent")}
        self.held = {name: site["value"] for name, site in drawn.items() if name not in self.points}
        self.start, self.unravel = ravel_pytree(
            {name: site["value"] for name, site in self.auxiliary.items()}
        )

    def __call__(self, point: jax.Array) -> tuple[Array, Array]:
        """The sites' unconstrained values at the auxiliary values `point`, and this map's log Jacobian.

        The Jacobian is the one that the guide states, through the `log_density` of each `Delta`.
        """
        trace = _at(self.guide, self.held | self.unravel(point), proposals.sampler(jax.random.key(0)))
        model = _at(self.model.spec, _values(trace), execute.any_value)
        free, stated = [], jnp.asarray(0.0)
        for name in self.points:
            value = trace[name]["value"]
            free.append(biject_to(model[name]["fn"].support).inv(value))
            stated -= jnp.sum(sites.log_prob(trace[name], plain=True))
            stated -= jnp.sum(execute.log_jacobian(model[name], free[-1], value))
        return ravel_pytree(free)[0], stated

    def check(self) -> None:
        """Refuse a map that is not one to one and onto, or whose Jacobian the guide does not state."""
        names = ", ".join(map(repr, self.points or self.auxiliary))
        if not self.auxiliary or self.auxiliary.keys() & set(self.points):
            raise BiseError(f"The guide is a point mass at {names}, which no weights can spread. {_DIRECTLY}")
        real = all(supports.is_real(site["fn"].support) for site in self.auxiliary.values())
        if not real or not self.points or jax.eval_shape(self, self.start)[0].size != self.start.size:
            raise BiseError(
                f"The guide draws {', '.join(map(repr, self.auxiliary))}, which the model lacks, "
                f"so its density over the model's sites is not known. {_DIRECTLY}"
            )
        jacobian, stated = jax.jit(jax.jacfwd(self, has_aux=True))(self.start)
        if not np.isclose(np.linalg.slogdet(np.asarray(jacobian, float))[1], stated, rtol=1e-3, atol=1e-3):
            raise BiseError(
                f"The log_density of the guide's Delta at {names} is not its Jacobian's. {_DIRECTLY}"
            )
        if not self._reaches_out():
            raise BiseError(f"The guide's map to {names} does not cover the model's support. {_DIRECTLY}")

    def _reaches_out(self) -> bool:
        def draw(key: jax.Array) -> Array:
            values = _values(execute.execute(self.guide, proposals.sampler(key)))
            return ravel_pytree({name: values[name] for name in self.auxiliary})[0]

        points = proposals.draw_many(draw, _TRIALS, 0, self.model.graph.x64)[0]
        stretched = points + (_STRETCH - 1) * (points - points.mean(axis=0))
        near, far = np.split(np.asarray(jax.jit(jax.vmap(self))(np.concatenate([points, stretched]))[0]), 2)
        with np.errstate(invalid="ignore"):
            far = (far - near.mean(axis=0)) / near.std(axis=0)
        return bool(np.all((far > _REACH).any(axis=0) & (far < -_REACH).any(axis=0)))


def _check_supports(guide: guides.Guide, spec: Spec, model: Program) -> None:
    trace = _at(model.spec, _values(guides.trace_of(spec)), execute.any_value)
    for name, support in guides.fitted_supports(guide).items():
        if trace[name]["fn"].support != support:
            raise BiseError(
                f"The support of {name!r} is not always the one that the guide took it to have. Use MCMC."
            )


def _log_prob(site: Message, annealed: bool) -> Array | float:
    if site["type"] != "sample" or (site["is_observed"] and not annealed):
        return 0.0
    fn = site["fn"] if annealed else supports.base(site["fn"])
    return (
        fn.log_prob(site["value"], site["intermediates"])
        if site["intermediates"]
        else fn.log_prob(site["value"])
    )


def draw(
    guide: guides.Guide, model: Program, params: Mapping[str, object], count: int, seed: int
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Draws of a guide, and its log density at each."""
    spec = guides.spec_of(guide, model.spec, params)
    with enable_x64(model.graph.x64):
        if isinstance(guide, autoguide.AutoContinuous):
            _check_supports(guide, spec, model)
        else:
            _Map(spec, model).check()
    # DAIS gives the weight of its annealing path through a mask and a factor, so for that guide both must
    # count in the log density.
    annealed = isinstance(guide, autoguide.AutoDAIS)

    def sample(key: jax.Array) -> tuple[dict[str, Array], Array | float]:
        # The guide runs under `seed` so that each site keeps the intermediate values of its draw. A
        # normalising flow needs those values to compute the draw's log density.
        seeded = handlers.substitute(handlers.seed(spec.model, key), dict(params))
        trace = execute.run(handlers.trace(seeded).get_trace, spec)
        return _values(trace), sum(jnp.sum(_log_prob(site, annealed)) for site in trace.values())

    return proposals.draw_many(sample, count, seed, model.graph.x64)
