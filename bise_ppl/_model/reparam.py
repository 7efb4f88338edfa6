"""Recovers the priors that `handlers.reparam` hides, so that reparameterising does not alter a power.

A reparameteriser makes its site deterministic, and adds latent sites or factors of its own. Those hold the
site's prior mixed with a Jacobian, or in other coordinates, so they are neither prior nor likelihood.
"""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpyro

from bise_ppl._jaxpr.graph import Outputs
from bise_ppl._model import messages, private, terms, weights
from bise_ppl._model.execute import Spec
from bise_ppl._model.messages import Message, Trace
from bise_ppl._types import Array


@dataclass
class Originals:
    """Records, during one pass of a model, the original site behind each site that `reparam` adds."""

    # We keep the replaced site's message and not its name, because the name is complete only after the
    # message has passed through every `scope`.
    _replaced: dict[str, Message] = field(default_factory=dict)

    def watch(self, site: Message) -> None:
        """If a reparameteriser is adding `site`, put the distribution that it replaces in the trace."""
        original = None if messages.MARK in site["name"] else private.being_reparameterised()
        if original is not None and not original["is_observed"]:
            self._replaced[site["name"]], mask = original, numpyro.get_mask()
            fn = original["fn"] if mask is None else original["fn"].mask(mask)
            numpyro.deterministic(messages.mark("prior", site["name"]), fn)

    def stand_ins(self, trace: Trace) -> dict[str, str]:
        """For each site that a reparameteriser added, the deterministic site that it stands for."""
        names = {added: original["name"] for added, original in self._replaced.items()}
        priors = messages.marked(trace, "prior")
        return {
            added: name
            for added, name in names.items()
            if added in priors and added in trace and trace.get(name, {}).get("type") == "deterministic"
        }

    def outputs(self, trace: Trace, spec: Spec) -> Outputs:
        """The graph's outputs for each replaced site's prior.

        Its `term` is marked `counted`, because the terms of the added sites already include that prior.
        """
        priors = messages.marked(trace, "prior")
        outputs: Outputs = {}
        # A reparameteriser may add several sites for one original. We use the last, which carries any `scale`
        # on the original's density.
        for name, added in {name: added for added, name in self.stand_ins(trace).items()}.items():
            fn, value = priors[added]["value"], trace[name]["value"]
            fn = _Steps(fn, jnp.shape(value)) if messages.is_stacked(trace[added]) else fn
            site = trace[added] | {"name": name, "fn": fn, "value": value, "is_observed": False}
            powers = weights.of_site(name, site, spec)
            outputs["elements", name], outputs["term", name] = terms.elements_and_rows(site, powers)
            outputs["counted", name], outputs["parents", name] = True, terms.at_any_value(site)
            if powers is not None:
                outputs["extra", f"{name} (powers)"] = outputs["term", name] - terms.log_prob(site)
        return outputs


class _Steps(numpyro.distributions.Distribution):
    """One distribution for all the steps of a `scan`, from the parameters that the `scan` has stacked."""

    support = numpyro.distributions.constraints.real

    def __init__(self, stacked: numpyro.distributions.Distribution, shape: tuple[int, ...]) -> None:
        self.stacked, batch = stacked, len(shape) - stacked.event_dim
        super().__init__(shape[:batch], shape[batch:], validate_args=False)

    def log_prob(self, value: Array) -> Array:
        return jax.vmap(lambda fn, step: fn.log_prob(step))(self.stacked, value)
