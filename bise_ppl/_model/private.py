"""This folder's uses of NumPyro's private names. One test file checks them all against NumPyro."""

import inspect
from typing import Any

import jax
import jax.numpy as jnp
from numpyro import distributions as dist
from numpyro import handlers
from numpyro.contrib.control_flow.scan import scan_wrapper
from numpyro.distributions import constraints
from numpyro.infer import MCMC
from numpyro.primitives import _PYRO_STACK, Messenger

from bise_ppl._model import supports
from bise_ppl._types import Array

# A message is the dict that NumPyro's handlers pass to each other for a site, a plate or a `scan`.
Message = dict[str, Any]


def scan_step(site: Message) -> Array | None:
    """The index of the current step, for a site inside `scan`, else None."""
    return site.get("infer", {}).get("_scan_current_index")


def left_control_flow(site: Message) -> bool:
    """Whether a traced site was inside `scan` or `cond`."""
    return bool(site.get("_control_flow_done"))


def flow_kind(message: Message) -> str:
    """What a "control_flow" message runs: "scan", "reverse scan" or "cond"."""
    if message["fn"] is not scan_wrapper:
        return "cond"
    *_, reverse = message["args"]
    return "reverse scan" if reverse else "scan"


def scan_length(message: Message) -> int:
    """How many steps a "control_flow" message takes. A `cond` has none."""
    if message["fn"] is not scan_wrapper:
        return 0
    _, _, rows, length, _ = message["args"]
    return len(jax.tree.leaves(rows)[0]) if length is None else length


def conditioned(message: Message) -> dict[str, Array]:
    """The data, by site, that `handlers.condition` hands to the sites inside a "control_flow" message."""
    data: dict[str, Array] = {}
    for handler, given in message["kwargs"]["substitute_stack"]:
        if handler == "condition" and isinstance(given, dict):
            data |= given
    return data


def being_reparameterised() -> Message | None:
    """The message of the site that `handlers.reparam` is replacing at this moment, if any.

    No handler outside it can see that site's distribution, so it is read from the call stack.
    """
    message, frame = None, inspect.currentframe()
    while frame is not None:
        if frame.f_code is handlers.reparam.process_message.__code__:
            message = frame.f_locals["msg"]
        frame = frame.f_back
    return message


def handlers_outside(handler: Messenger) -> list[Messenger]:
    """The handlers that a message meets after this one, in that order."""
    return _PYRO_STACK[: _PYRO_STACK.index(handler)][::-1]


def replays(trace: dict[str, Message]) -> bool:
    """Whether the samplers run this model again to turn their positions into draws."""
    for site in trace.values():
        if site["type"] == "deterministic":
            return True
        if site["type"] == "sample" and not site["is_observed"]:
            support = site["fn"].support
            if isinstance(support, constraints.greater_than | constraints.interval):
                bounds = support.lower_bound, getattr(support, "upper_bound", 0)
                if not all(isinstance(bound, int | float) for bound in bounds):
                    return True
    return False


def is_markov_copy(name: str) -> bool:
    """Whether a site is the copy that an enumerated `scan` makes of its first steps."""
    return name.startswith("_PREV_")


def mask_of(fn: dist.Distribution) -> Array:
    """The mask of a `MaskedDistribution`, or True for any other. Masks further inside are ignored."""
    return jnp.asarray(fn._mask if isinstance(fn, dist.MaskedDistribution) else True)


def is_masked_out(fn: dist.Distribution) -> bool:
    """Whether a distribution is under `mask(False)`, which is how users write a flat prior."""
    masked = (layer for layer in supports.layers(fn) if isinstance(layer, dist.MaskedDistribution))
    return any(layer._mask is False for layer in masked)


def array_mask(fn: dist.Distribution) -> Array | None:
    """The array masks on a distribution, joined and in its batch shape, or None if it has none."""
    masks = [
        jnp.broadcast_to(layer._mask, fn.batch_shape)
        for layer in supports.layers(fn)
        if isinstance(layer, dist.MaskedDistribution)
        and not isinstance(layer._mask, bool)
        and layer.event_dim == fn.event_dim
    ]
    return jnp.stack(masks).all(axis=0) if masks else None


def elements_on(fn: dist.Distribution, event_dim: int = 0) -> Any:
    """Where a distribution's value is not masked: a bool, or an array that broadcasts against the value.

    The array leaves out the value's last `event_dim` axes.
    """
    on: Any = True
    for layer in supports.layers(fn):
        if isinstance(layer, dist.MaskedDistribution):
            mask = layer._mask
            if mask is False:
                return False
            on = on if mask is True else on & mask[(..., *[None] * (layer.event_dim - event_dim))]
    return on


def has_run(mcmc: MCMC) -> bool:
    """Whether an `MCMC` holds any states."""
    return mcmc._states is not None


def arguments(mcmc: MCMC) -> tuple[tuple[object, ...], dict[str, object]]:
    """What an `MCMC` last passed to its model. These are the user's own objects, not copies."""
    return mcmc._args, mcmc._kwargs
