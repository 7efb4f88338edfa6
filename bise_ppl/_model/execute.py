"""Running a model the way NumPyro's samplers do, with the caller choosing each latent value."""

import re
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro import distributions as dist
from numpyro import handlers
from numpyro.distributions.util import sum_rightmost
from numpyro.infer.reparam import Reparam
from numpyro.primitives import Messenger

from bise_ppl._errors import BiseError, unknown_name
from bise_ppl._model import elements, inline, intercept, messages, priors, private, settings, supports
from bise_ppl._model.messages import (
    FIXED,
    FLOW,
    MARK,
    STEPS,
    Message,
    Trace,
    any_value,
    mark,
    marked,
    this_step,
    without_placeholders,
)
from bise_ppl._types import Array

__all__ = ["Chooser", "Message", "Spec", "Trace", "any_value", "mark", "marked", "this_step"]

Chooser = Callable[[Message], Array | None]
# A function that supplies the random key for a call of `numpyro.prng_key()`, or for a `scan` that runs on
# past its data.
Keys = Callable[[Message], jax.Array]
# A callback that receives a site's name and its distribution.
Observer = Callable[[str, dist.Distribution], None]

# This key marks a site's message once its new prior and inline settings are in place, so that they are not
# applied twice.
_EDITED = "\0edited"
# NumPyro keeps its handlers on one stack for the whole process, so only one thread may run a model at a time.
_stack_lock = threading.RLock()


@dataclass(frozen=True)
class Spec:
    """All that fixes a joint density: a model, its settings and `param` values, and what is done to it.

    `settings` hold the model's arguments, and any inline settings such as "tau.scale".
    `priors` replace those of latent sites or of their elements. `powers` are by site or element, or for the
    "prior" or the "likelihood". `row_weights` multiply the log likelihood of each row of an observed site.
    """

    model: settings.Model
    settings: settings.Settings
    params: Mapping[str, Any] = field(default_factory=dict)
    priors: Mapping[str, object] = field(default_factory=dict)
    powers: Mapping[str, float] = field(default_factory=dict)
    row_weights: Mapping[str, np.ndarray] = field(default_factory=dict)


def sampler_key(_: Message) -> jax.Array:
    """The key that NumPyro's samplers give a model, whenever it asks for one."""
    return jax.random.key(0)


class _Context(Messenger):
    """A handler that supplies random keys, and notes which `scan` or `cond` is running.

    Where a `Delta` prior fixes single elements of a site, it also gives the model their fixed values.
    """

    def __init__(self, fn: settings.Model, keys: Keys) -> None:
        self.keys, self.flow, self.steps = keys, "", 0
        # For each site, this holds the data that `condition` gives the running `scan`, if those data have
        # fewer steps than the `scan` has.
        self.short_data: dict[str, Array] = {}
        super().__init__(fn)

    def process_message(self, msg: Message) -> None:
        if msg["type"] == "prng_key" and msg["value"] is None:
            msg["value"] = self.keys(msg)
        elif msg["type"] == "control_flow":
            self.flow, self.steps = private.flow_kind(msg), private.scan_length(msg)
            self.short_data = {
                name: data
                for name, data in private.conditioned(msg).items()
                if jnp.ndim(data) and len(data) < self.steps
            }
            msg["kwargs"]["rng_key"] = self.keys(msg) if self.short_data else sampler_key(msg)

    def mask_forecast(self, site: Message) -> None:
        """Mask the steps of an observed site that lie past the end of its data, where `scan` draws it."""
        data, step = self.short_data.get(site["name"]), private.scan_step(site)
        if data is not None and step is not None and jnp.ndim(data) > len(messages.shape_of(site)):
            site["fn"] = site["fn"].mask(step < len(data))
            site[messages.FORECAST] = True

    def postprocess_message(self, msg: Message) -> None:
        if msg["type"] == "control_flow":
            self.flow, self.short_data = "", {}
        elif FIXED in msg:
            # The outer handlers have already recorded the site's placeholder values, so we can now put in the
            # fixed elements for the model to see.
            msg["value"] = messages.shown_value(msg)


class _Earlier(dict[str, Array | None]):
    """The earlier sites' values by name, on which a new prior for `site` may depend."""

    def __init__(self, site: str, values: Mapping[str, Array | None]) -> None:
        self.site = site
        super().__init__({name: value for name, value in values.items() if MARK not in name})

    def __missing__(self, name: str) -> Array:
        raise unknown_name(f"earlier site, in the prior for {self.site!r}:", name, self)


class _Editor:
    """Puts the priors and the inline settings of a spec into the model's sites."""

    def __init__(self, spec: Spec, see: Observer | None) -> None:
        self.priors, self.inline, self.see = spec.priors, settings.inline(spec.settings), see
        # A new prior may depend on the values of earlier sites. `earlier` records those, but gets no site
        # from inside a `scan` until the `scan` has ended, so `chosen` records latent values too.
        self.earlier = handlers.trace()
        self.chosen: dict[str, Array | None] = {}

    @contextmanager
    def active(self) -> Iterator[None]:
        """The context for one pass of the model."""
        self.chosen.clear()
        with ExitStack() as stack:
            stack.enter_context(intercept.scale_of_zero())
            if self.priors:
                stack.enter_context(self.earlier)
            if self.priors or self.inline or self.see is not None:
                stack.enter_context(intercept.before_reparam(self._edit_reparameterised))
            yield

    def _prior(self, name: str) -> dist.Distribution:
        prior = self.priors[name]
        if callable(prior) and not isinstance(prior, dist.Distribution | type):
            done = {known: messages.shown_value(site) for known, site in self.earlier.trace.items()}
            prior = prior(_Earlier(name, self.chosen | done))
        return priors.checked(name, prior)

    def edit(self, site: Message, name: str) -> None:
        """Apply the spec's changes to one site.

        A new prior for the whole site goes in first, so that an inline setting can change it. Priors for
        single elements go in last.
        """
        if site.get(_EDITED):
            return
        site[_EDITED], is_latent = True, not site["is_observed"]
        if is_latent and name in self.priors:
            priors.replace_whole(site, self._prior(name))
        if site["type"] == "sample" and self.see is not None:
            self.see(name, site["fn"])
        if site["type"] == "sample" and self.inline:
            site["fn"] = inline.applied(name, site["fn"], self.inline)
        for element in elements.of(name, self.priors) if is_latent else ():
            priors.replace_element(site, element, self._prior(element))

    def _edit_reparameterised(self, site: Message, name: str, reparam: Reparam) -> Reparam | None:
        """Edit a site that is about to be reparameterised, and return the reparameteriser to use.

        A reparameteriser that does not suit the new prior is dropped, and the site is then edited later.
        """
        if elements.of(name, self.priors):
            return None
        suited = priors.reparameteriser_for(self._prior(name), reparam) if name in self.priors else reparam
        if suited is not None:
            self.edit(site, name)
        return suited


def _check_plate(plate: Message) -> None:
    name, size = plate["name"], plate["args"][0]
    if plate["value"] is None:
        raise BiseError(
            f"the plate {name!r} subsamples, so the model has no single density; use subsample_size=None"
        )
    if size != int(size):
        # A fractional size is refused because NumPyro would round it up, and scale every term in the plate.
        raise BiseError(f"the plate {name!r} has the size {size}, which is not a whole number")


def handled(
    spec: Spec,
    choose: Chooser,
    keys: Keys = sampler_key,
    watch: Chooser | None = None,
    see: Observer | None = None,
) -> settings.Model:
    """The model with the changes in `spec` applied, and with `choose` giving each latent site's value.

    `watch` is called with every sample site. `see` is called with each site's name and distribution before
    inline settings change it, even if a reparameteriser then replaces the site.
    """
    editor, context = _Editor(spec, see), _Context(spec.model, keys)

    def visit(site: Message) -> Array | None:
        name = site["name"]
        if site["type"] == "plate":
            _check_plate(site)
        if site["type"] in ("param", "mutable"):
            return spec.params.get(name)
        if site["type"] != "sample" or private.is_markov_copy(name):
            return None
        site[FLOW], site[STEPS] = context.flow, context.steps
        if watch is not None:
            watch(site)
        if MARK not in name:
            editor.edit(site, name)
        if site["is_observed"]:
            context.mask_forecast(site)
            return None
        editor.chosen[name] = choose(site) if site["type"] == "sample" else site["value"]
        return editor.chosen[name]

    def model(*args: object, **kwargs: object) -> object:
        with editor.active():
            return handlers.substitute(context, substitute_fn=visit)(*args, **kwargs)

    return model


def run(model: settings.Model, spec: Spec) -> Any:
    """Call a handled model with the settings of `spec`."""
    with _stack_lock, handlers.block(), warnings.catch_warnings():
        # Values outside the support get a density of zero here, and the verdict reports that, so NumPyro's
        # warning is not needed.
        warnings.filterwarnings("ignore", "Out-of-support values")
        return settings.call(model, spec.settings, spec.model)


def execute(
    spec: Spec,
    choose: Chooser,
    keys: Keys = sampler_key,
    watch: Chooser | None = None,
    see: Observer | None = None,
) -> Trace:
    """The model's trace, with `choose` giving the value of each latent site."""
    return run(handlers.trace(handled(spec, choose, keys, watch, see)).get_trace, spec)


class _Started(Exception):
    """The model has reached its first site."""


class _StopAtOnce(Messenger):
    def process_message(self, msg: Message) -> None:
        raise _Started


def unexpected_setting(spec: Spec) -> str:
    """The name of a setting that the model rejects as an unexpected keyword, or "".

    The model is run only as far as its first site.
    """
    try:
        run(_StopAtOnce(spec.model), spec)
    except Exception as error:
        # Only an unexpected keyword matters here. Any other error will be raised again when the model is
        # traced.
        found = re.search(r"got an unexpected keyword argument '([^']+)'", str(error))
        return found[1] if found and isinstance(error, TypeError) else ""
    return ""


def log_jacobian(site: Message, free: Array, value: Array) -> Array:
    """The log Jacobian of a site's value in its unconstrained coordinates `free`, for each event.

    An `obs_mask` site has unused latent values at its observed positions. These placeholders are flat in the
    unconstrained coordinates, so their log Jacobian is 0.
    """
    log_det = dist.biject_to(site["fn"].support).log_abs_det_jacobian(free, value)
    log_det = sum_rightmost(log_det, jnp.ndim(log_det) - jnp.ndim(value) + site["fn"].event_dim)
    missing = messages.missing_data(site)
    return log_det if missing is None else jnp.where(missing, log_det, 0.0)


def add_jacobian(site: Message, value: Array) -> None:
    """Add a site's log Jacobian as a factor, if a `scale` or a `mask` may act on the site.

    NumPyro's samplers scale or mask the Jacobian together with the site, which changes the posterior.
    """
    fn = site["fn"]
    # Inside `scan` or `cond`, the handlers that lie outside have not seen the site yet, and may still scale
    # or mask it.
    exposed = site["scale"] is not None or supports.is_masked(fn) or site[FLOW]
    if exposed and not fn.support.is_discrete and not supports.is_real(fn.support):
        value = without_placeholders(site, value)
        free = dist.biject_to(fn.support).inv(value)
        numpyro.factor(mark("jacobian", site["name"]), log_jacobian(site, free, value))
