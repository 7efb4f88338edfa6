"""A finished NumPyro `MCMC` as a recording."""

import copy
from functools import partial

import jax
import numpy as np
from numpyro import handlers, infer

from bise_ppl._errors import BiseError
from bise_ppl._model import private, settings
from bise_ppl._model.execute import Message, Spec
from bise_ppl._runs.adapters.recording import LastState, Recording

_WAY_OUT = "write the density as a NumPyro model and pass the draws to Run.from_draws(model, draws, settings)"


def _last_state(mcmc: infer.MCMC) -> LastState | None:
    """The sampler's last state, or None where it cannot be used to check the model.

    The check needs the energy of the whole model, which a kernel stores only if it updates all the sites.
    """
    state = mcmc.last_state
    # A user's own `postprocess_fn` may have made draws that have nothing to do with the sampler's state, so
    # that state cannot be used to check them.
    if not isinstance(mcmc.sampler, infer.HMC | infer.SA | infer.BarkerMH) or mcmc.postprocess_fn is not None:
        return None
    parts = (state.z, state.potential_energy, getattr(state, "z_grad", None))
    chain = () if np.ndim(state.potential_energy) else (0,)
    return LastState(*jax.tree.map(lambda value: np.expand_dims(np.array(value), chain), parts))


def _only_warmed_up(mcmc: infer.MCMC) -> bool:
    if mcmc.post_warmup_state is not mcmc.last_state:
        return False
    # The last state is also the post-warm-up state in a finished run that is set up to continue. The kernel's
    # step count tells that case from a run that has only warmed up.
    states = jax.tree.leaves(mcmc.last_state, is_leaf=lambda state: hasattr(state, "i"))
    steps = [np.max(state.i) for state in states if hasattr(state, "i")]
    if steps:
        return bool(max(steps) <= mcmc.num_warmup)
    return not any(np.any(value) for value in jax.tree.leaves(mcmc.get_samples(group_by_chain=True)))


def _diverging(mcmc: infer.MCMC) -> np.ndarray | None:
    """Which draws diverged, or None if the kernel can diverge but was not asked to record that."""
    states = jax.tree.leaves(mcmc.last_state, is_leaf=lambda state: hasattr(state, "diverging"))
    # The SA kernel calls a poor proposal "diverging". It rejects such proposals, so they do no harm and are
    # not counted.
    if isinstance(mcmc.sampler, infer.SA) or not any(hasattr(state, "diverging") for state in states):
        samples = jax.tree.leaves(mcmc.get_samples(group_by_chain=True))
        return np.zeros(samples[0].shape[:2], bool) if samples else None
    extra = mcmc.get_extra_fields(group_by_chain=True)
    flags = [value for name, value in extra.items() if name.endswith("diverging")]
    return np.any(flags, axis=0) if flags else None


def _sampler_params(mcmc: infer.MCMC) -> dict[str, object]:
    """The `param` values that a step of the kernel passes to the model. Those that vary are left out."""
    seen: dict[str, list[object]] = {}

    def watch(site: Message) -> None:
        if site["type"] == "param":
            seen.setdefault(site["name"], []).append(site["value"])

    state = mcmc.last_state
    if mcmc.num_chains > 1 and mcmc.chain_method != "vectorized":
        # Parallel chains each draw their own initial `param` values, and so do the chains of BarkerMH. No
        # single value then holds for the whole run.
        if mcmc.chain_method != "sequential" or isinstance(mcmc.sampler, infer.BarkerMH):
            return {}
        state = jax.tree.map(lambda value: value[0], state)
    args, kwargs = private.arguments(mcmc)
    try:
        with handlers.block(), handlers.substitute(substitute_fn=watch):
            jax.eval_shape(lambda state: mcmc.sampler.sample(state, args, kwargs), state)
        copies = {name: jax.tree.map(np.array, values) for name, values in seen.items()}
    except (TypeError, AssertionError, jax.errors.UnexpectedTracerError):
        # A kernel that was unpickled cannot take a step, so its `param` values stay unknown.
        return {}
    return {
        name: first
        for name, (first, *rest) in copies.items()
        if all(settings.same(first, other) for other in rest)
    }


def _check_usable(mcmc: infer.MCMC) -> None:
    if not isinstance(mcmc, infer.MCMC):
        raise BiseError(f"Expected a numpyro.infer.MCMC, not a {type(mcmc).__name__}.")
    if isinstance(mcmc.sampler, infer.HMCECS):
        raise BiseError(
            "HMCECS samples a subsampled estimate of the density, not the posterior. Refit with NUTS."
        )
    if getattr(mcmc.sampler, "model", None) is None:
        raise BiseError(
            f"This MCMC's kernel has a bare potential_fn and no model to change. To use it, {_WAY_OUT}."
        )
    if not private.has_run(mcmc):
        raise BiseError("This MCMC has not run. Call mcmc.run(...) first.")
    if _only_warmed_up(mcmc):
        raise BiseError("This MCMC has only warmed up, so it has not run. Call mcmc.run(...) first.")


def record(mcmc: infer.MCMC) -> Recording:
    """The draws, settings and last state of `mcmc`, copied."""
    _check_usable(mcmc)
    kernel = mcmc.sampler
    return Recording(
        spec=Spec(kernel.model, settings.bind(kernel.model, *private.arguments(mcmc))),
        draws=mcmc.get_samples(group_by_chain=True),
        source=type(kernel).__name__,
        diverging=_diverging(mcmc),
        last_state=_last_state(mcmc),
        coupled=bool(getattr(kernel, "is_ensemble_kernel", False)),
        sampler_params=partial(_sampler_params, mcmc),
        mcmc=copy.copy(mcmc),
    )
