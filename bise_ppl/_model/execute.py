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

from bise_ppl._errors import BiseError
from bise_ppl._model import private, settings, supports

Message = dict[str, Any]
Trace = dict[str, Message]
Chooser = Callable[[Message], Any]

# Sites that this package adds have this in their names. A `scope` may put its prefix in front.
MARK = "\0"
# NumPyro keeps its handlers on one stack for the whole process.
_stack_lock = threading.RLock()


@dataclass(frozen=True)
class Spec:
    """All that fixes a joint density: a model, its settings, its `param` values, and priors put in by hand."""

    model: settings.Model
    settings: settings.Settings
    params: Mapping[str, Any] = field(default_factory=dict)
    priors: Mapping[str, Any] = field(default_factory=dict)


class _Keys(Messenger):
    """Answers `numpyro.prng_key()`. The samplers always answer with key 0."""

    def __init__(self, fn: Any, key: Any) -> None:
        self.key = key
        super().__init__(fn)

    def process_message(self, msg: Message) -> None:
        if msg["type"] == "prng_key" and msg["value"] is None:
            msg["value"] = jax.random.key(0) if self.key is None else self.key


def shape_of(site: Message) -> tuple[int, ...]:
    """The shape that a sample site's value must have."""
    return tuple(site["fn"].shape(site["kwargs"].get("sample_shape", ())))


def this_step(site: Message, stacked: Any) -> Any:
    """Inside `scan`, the current step's part of a value that has all the steps. Elsewhere, the value."""
    step = private.scan_step(site)
    return stacked if step is None else jnp.asarray(stacked)[step]


def any_value(site: Message) -> Any:
    """A value in the site's support, for when only shapes matter."""
    fn = site["fn"]
    return fn.support.feasible_like(jnp.zeros(shape_of(site), int if fn.support.is_discrete else float))


def marked(trace: Trace, role: str) -> Trace:
    """The sites that were added under `role`, by the name of the site that each is about."""
    parts = ((name.split(MARK), site) for name, site in trace.items())
    return {name[2]: site for name, site in parts if len(name) == 3 and name[1] == role}


def mark(role: str, name: str) -> str:
    """The name for an added site, which passes through the model's handlers and out of `scan`."""
    return MARK.join(["", role, name])


def _with_prior(site: Message, prior: Any) -> Any:
    """`prior` in the place of the site's distribution: with its plates, its event and any mask that is an array."""
    name, old, shape = site["name"], site["fn"], site["fn"].shape()
    if not isinstance(prior, dist.Distribution):
        raise BiseError(f"the prior for {name!r} must be a NumPyro distribution, not {settings.show(prior)}")
    try:
        new = prior.expand(shape[: len(shape) - prior.event_dim])
    except ValueError:
        new = prior
    if new.shape() != shape:
        raise BiseError(f"the prior for {name!r} has shape {prior.shape()}, but the site has shape {shape}")
    new = new.to_event(max(old.event_dim - new.event_dim, 0))
    # `mask(False)` is how users write a flat prior, and that is the prior being replaced.
    mask = private.array_mask(old)
    return new if mask is None else new.to_event(0).mask(mask.reshape(new.batch_shape))


def handled(spec: Spec, choose: Chooser, key: Any = None) -> settings.Model:
    """The model with its params and priors in place, and `choose` giving the value of each latent site."""
    inner: dict[str, Any] = {}
    outer = handlers.trace()

    def visit(site: Message) -> Any:
        name = site["name"]
        if site["type"] == "plate" and site["value"] is None:
            raise BiseError(
                f"the plate {name!r} subsamples, so the model has no single density; use subsample_size=None"
            )
        if site["type"] in ("param", "mutable"):
            return spec.params.get(name)
        if site["type"] != "sample" or site["is_observed"] or private.is_markov_copy(name):
            return None
        if name in spec.priors:
            prior = spec.priors[name]
            if callable(prior) and not isinstance(prior, dist.Distribution):
                prior = prior(inner | {known: other["value"] for known, other in outer.trace.items()})
            site["fn"] = _with_prior(site, prior)
        inner[name] = choose(site)
        return inner[name]

    def model(*args: Any, **kwargs: Any) -> Any:
        inner.clear()
        with outer if spec.priors else Messenger():
            return handlers.substitute(_Keys(spec.model, key), substitute_fn=visit)(*args, **kwargs)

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
    """The log Jacobian of a site's value in its unconstrained coordinates `free`, for each event."""
    log_det = dist.biject_to(site["fn"].support).log_abs_det_jacobian(free, value)
    return dist.util.sum_rightmost(log_det, jnp.ndim(log_det) - jnp.ndim(value) + site["fn"].event_dim)


def add_jacobian(site: Message, value: Any) -> None:
    """Add the Jacobian as a factor, as the samplers do, wherever a `scale` or `mask` handler might reach it."""
    fn = site["fn"]
    exposed = site["scale"] is not None or supports.is_masked(fn) or private.scan_step(site) is not None
    if exposed and not fn.support.is_discrete and not supports.is_real(fn.support):
        free = dist.biject_to(fn.support).inv(value)
        numpyro.factor(mark("jacobian", site["name"]), log_jacobian(site, free, value))
