"""Every use of NumPyro's private names. One test file holds them all to NumPyro's behaviour."""

import inspect
from typing import Any

import jax.numpy as jnp
from numpyro import distributions as dist
from numpyro import handlers

from bise_ppl._model import supports


def scan_step(site: dict[str, Any]) -> Any:
    """The index of the current step, for a site inside `scan`, else None."""
    return site.get("infer", {}).get("_scan_current_index")


def left_control_flow(site: dict[str, Any]) -> bool:
    """Whether a traced site was inside `scan` or `cond`."""
    return bool(site.get("_control_flow_done"))


def is_markov_copy(name: str) -> bool:
    """Whether a site is the copy that an enumerated `scan` makes of its first steps."""
    return name.startswith("_PREV_")


def array_mask(fn: Any) -> Any:
    """The array masks on a distribution, joined and in its batch shape, or None if it has none."""
    masks = [
        jnp.broadcast_to(layer._mask, fn.batch_shape)
        for layer in supports.layers(fn)
        if isinstance(layer, dist.MaskedDistribution)
        and not isinstance(layer._mask, bool)
        and layer.event_dim == fn.event_dim
    ]
    return jnp.stack(masks).all(axis=0) if masks else None


def has_run(mcmc: Any) -> bool:
    """Whether an `MCMC` holds any states."""
    return mcmc._states is not None


def arguments(mcmc: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """What an `MCMC` last passed to its model. These are the user's own objects, not copies."""
    return mcmc._args, mcmc._kwargs


def sampler_params(kernel: Any) -> dict[str, Any]:
    """The values at which HMC or NUTS held the model's `param` sites, or none for another kernel."""
    step = getattr(kernel, "_sample_fn", None)
    potential = (
        inspect.getclosurevars(step).nonlocals.get("potential_fn_gen") if inspect.isfunction(step) else None
    )
    model = potential.args[0].args[0] if potential else None
    while model is not None and not isinstance(model, handlers.substitute):
        model = getattr(model, "fn", None)
    return {} if model is None else dict(model.data)
