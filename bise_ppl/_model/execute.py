"""Running a model the way NumPyro's samplers do, with the caller choosing each latent value."""

import threading
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpyro
from numpyro import distributions as dist
from numpyro import handlers
from numpyro.primitives import Messenger

from bise_ppl._errors import BiseError, unknown_name
from bise_ppl._model import private, settings, supports

Message = dict[str, Any]
Trace = dict[str, Message]
Chooser = Callable[[Message], Any]

# Sites that this package adds have this in their names. A `scope` may put its prefix in front.
MARK = "\0"
# The key under which a sample site inside `scan` or `cond` holds its `private.flow_kind`.
_FLOW = "\0flow"
# NumPyro keeps its handlers on one stack for the whole process.
_stack_lock = threading.RLock()


@dataclass(frozen=True)
class Spec:
    """All that fixes a joint density: a model, its settings and `param` values, and what is done to it.

    `priors` replace those of latent sites. `powers` are by site, or for the "prior" or the "likelihood".
    """

    model: settings.Model
    settings: settings.Settings
    params: Mapping[str, Any] = field(default_factory=dict)
    priors: Mapping[str, Any] = field(default_factory=dict)
    powers: Mapping[str, float] = field(default_factory=dict)
    row_weights: Mapping[str, Any] = field(default_factory=dict)


class _Context(Messenger):
    """Answers `numpyro.prng_key()`, with key 0 as the samplers do, and notes the control flow that runs."""

    def __init__(self, fn: Any, key: Any) -> None:
        self.key, self.flow = key, ""
        super().__init__(fn)

    def process_message(self, msg: Message) -> None:
        if msg["type"] == "prng_key" and msg["value"] is None:
            msg["value"] = jax.random.key(0) if self.key is None else self.key
        elif msg["type"] == "control_flow":
            self.flow = private.flow_kind(msg)

    def postprocess_message(self, msg: Message) -> None:
        if msg["type"] == "control_flow":
            self.flow = ""


class _Earlier(dict[str, Any]):
    """The values on which the prior of `site` may depend."""

    def __init__(self, site: str, values: Mapping[str, Any]) -> None:
        self.site = site
        super().__init__({name: value for name, value in values.items() if MARK not in name})

    def __missing__(self, name: str) -> Any:
        raise unknown_name(f"earlier site, in the prior for {self.site!r}:", name, self)


def shape_of(site: Message) -> tuple[int, ...]:
    """The shape that a sample site's value must have."""
    return tuple(site["fn"].shape(site["kwargs"].get("sample_shape", ())))


def is_stacked(site: Message) -> bool:
    """Whether a traced site came out of `scan`, with a first axis for the steps."""
    return site.get(_FLOW, "").endswith("scan")


def is_backward(site: Message) -> bool:
    """Whether a site is in a `scan` with `reverse=True`."""
    return site.get(_FLOW) == "reverse scan"


def this_step(site: Message, stacked: Any) -> Any:
    """Inside `scan`, this step's part of a value that is stacked as `scan` stacks. Elsewhere, the value."""
    step = private.scan_step(site)
    if step is None:
        return stacked
    return jnp.asarray(stacked)[len(stacked) - 1 - step if is_backward(site) else step]


def any_value(site: Message) -> Any:
    """A value in the site's support, for when only shapes matter."""
    support, shape = site["fn"].support, shape_of(site)
    dtype = int if support.is_discrete else float
    # The value takes after the bounds, which are often written as integers.
    return jnp.asarray(support.feasible_like(jnp.zeros(shape, dtype)), dtype)


def missing_data(site: Message) -> Any:
    """For the latent half of an `obs_mask` site, which events are missing data. None for any other site."""
    return private.array_mask(site["fn"]) if site["name"].endswith("_unobserved") else None


def without_placeholders(site: Message, value: Any) -> Any:
    """`value`, with the placeholders of an `obs_mask` site inside the support, wherever that now lies."""
    if missing_data(site) is None:
        return value
    return jnp.where(private.elements_on(site["fn"]), value, any_value(site))


def marked(trace: Trace, role: str) -> Trace:
    """The sites that were added under `role`, by the name of the site that each is about."""
    parts = ((name.split(MARK), site) for name, site in trace.items())
    return {name[2]: site for name, site in parts if len(name) == 3 and name[1] == role}


def mark(role: str, name: str) -> str:
    """The name for an added site, which passes through the model's handlers and out of `scan`."""
    return MARK.join(["", role, name])


def _with_prior(site: Message, prior: Any) -> Any:
    """`prior` in the place of the site's distribution, with its plates, its event and any array mask."""
    name, old, shape = site["name"], site["fn"], site["fn"].shape()
    if not isinstance(prior, dist.Distribution):
        given = f"the class {prior.__name__}: call it" if isinstance(prior, type) else settings.show(prior)
        raise BiseError(f"the prior for {name!r} must be a NumPyro distribution, not {given}")
    if prior.support.is_discrete != old.support.is_discrete:
        kind = "discrete" if old.support.is_discrete else "continuous"
        raise BiseError(f"the site {name!r} is {kind}, and the prior {settings.show(prior)} is not")
    try:
        new = prior.expand(shape[: len(shape) - prior.event_dim])
    except ValueError:
        new = prior
    if new.shape() != shape:
        where = " at each step of its scan" if is_stacked(site) else ""
        raise BiseError(
            f"the prior for {name!r} has shape {prior.shape()}, but the site has shape {shape}{where}"
        )
    new = new.to_event(max(old.event_dim - new.event_dim, 0))
    # `mask(False)` is how users write a flat prior, and that is the prior being replaced.
    mask = private.array_mask(old)
    if mask is not None and new.event_dim > old.event_dim:
        raise BiseError(f"the site {name!r} is masked value by value, so its prior cannot be a joint one")
    return new if mask is None else new.mask(mask)


def handled(spec: Spec, choose: Chooser, key: Any = None) -> settings.Model:
    """The model with its params and priors in place, and `choose` giving the value of each latent site."""
    # The trace has no site from inside a `scan` until that has ended.
    chosen: dict[str, Any] = {}
    earlier, context = handlers.trace(), _Context(spec.model, key)

    def prior_of(name: str) -> Any:
        prior = spec.priors[name]
        if not callable(prior) or isinstance(prior, dist.Distribution | type):
            return prior
        done = {known: site["value"] for known, site in earlier.trace.items()}
        return prior(_Earlier(name, chosen | done))

    def visit(site: Message) -> Any:
        name = site["name"]
        if site["type"] == "plate" and site["value"] is None:
            raise BiseError(
                f"the plate {name!r} subsamples, so the model has no single density; use subsample_size=None"
            )
        if site["type"] == "plate" and site["args"][0] != int(site["args"][0]):
            # NumPyro would round the size up, and scale every term in the plate.
            raise BiseError(f"the plate {name!r} has the size {site['args'][0]}, which is not a whole number")
        if site["type"] in ("param", "mutable"):
            return spec.params.get(name)
        if site["type"] != "sample" or private.is_markov_copy(name):
            return None
        site[_FLOW] = context.flow
        if site["is_observed"]:
            return None
        if name in spec.priors:
            site["fn"] = _with_prior(site, prior_of(name))
        chosen[name] = choose(site)
        return chosen[name]

    def model(*args: Any, **kwargs: Any) -> Any:
        chosen.clear()
        with earlier if spec.priors else Messenger():
            return handlers.substitute(context, substitute_fn=visit)(*args, **kwargs)

    return model


def run(model: settings.Model, spec: Spec) -> Any:
    """Call a handled model with the settings of `spec`."""
    with _stack_lock, handlers.block(), warnings.catch_warnings():
        # Such values get a density of zero here, and the verdict reports it.
        warnings.filterwarnings("ignore", "Out-of-support values")
        return settings.call(model, spec.settings, spec.model)


def execute(spec: Spec, choose: Chooser, key: Any = None) -> Trace:
    """The model's trace, with `choose` giving the value of each latent site."""
    return run(handlers.trace(handled(spec, choose, key)).get_trace, spec)


def log_jacobian(site: Message, free: Any, value: Any) -> Any:
    """The log Jacobian of a site's value in its unconstrained coordinates `free`, for each event.

    The placeholders of an `obs_mask` site are flat in those coordinates, and have none.
    """
    log_det = dist.biject_to(site["fn"].support).log_abs_det_jacobian(free, value)
    log_det = dist.util.sum_rightmost(log_det, jnp.ndim(log_det) - jnp.ndim(value) + site["fn"].event_dim)
    return log_det if (missing := missing_data(site)) is None else jnp.where(missing, log_det, 0.0)


def add_jacobian(site: Message, value: Any) -> None:
    """Add the Jacobian as a factor, as the samplers do, wherever a `scale` or a `mask` might reach it."""
    fn = site["fn"]
    # Handlers that lie outside `scan` or `cond` have not seen the site yet.
    exposed = site["scale"] is not None or supports.is_masked(fn) or site[_FLOW]
    if exposed and not fn.support.is_discrete and not supports.is_real(fn.support):
        value = without_placeholders(site, value)
        free = dist.biject_to(fn.support).inv(value)
        numpyro.factor(mark("jacobian", site["name"]), log_jacobian(site, free, value))
