"""A finished NumPyro `MCMC` as a recording."""

import copy
from typing import Any

import jax
import numpy as np
from numpyro import infer

from bise_ppl._adapters.recording import LastState, Recording
from bise_ppl._errors import BiseError
from bise_ppl._model import private, settings
from bise_ppl._model.execute import Spec

_WAY_OUT = "write the density as a NumPyro model and pass the draws to Run.from_draws(model, draws, settings)"


def _last_state(mcmc: Any) -> LastState | None:
    """Only a kernel that moves every site by itself stores the energy of the whole model."""
    state = mcmc.last_state
    if not isinstance(mcmc.sampler, infer.HMC | infer.SA | infer.BarkerMH):
        return None
    by_chain = np.array if np.ndim(state.potential_energy) else lambda value: np.array(value)[None]
    return LastState(
        *jax.tree.map(by_chain, (state.z, state.potential_energy, getattr(state, "z_grad", None)))
    )


def record(mcmc: Any, check: bool) -> Recording:
    """The draws, settings and last state of `mcmc`, copied."""
    if not isinstance(mcmc, infer.MCMC):
        raise BiseError(f"Expected a numpyro.infer.MCMC, not a {type(mcmc).__name__}.")
    kernel = mcmc.sampler
    if not private.has_run(mcmc):
        raise BiseError("This MCMC has not run. Call mcmc.run(...) first.")
    if isinstance(kernel, infer.HMCECS):
        raise BiseError(
            "HMCECS samples a subsampled estimate of the density, not the posterior. Refit with NUTS."
        )
    model = getattr(kernel, "model", None)
    if model is None:
        raise BiseError(
            f"This MCMC's kernel has a bare potential_fn and no model to change. To use it, {_WAY_OUT}."
        )
    steps = getattr(mcmc.last_state, "i", None)
    if steps is not None and np.max(steps) <= mcmc.num_warmup and mcmc.post_warmup_state is mcmc.last_state:
        raise BiseError("This MCMC has only warmed up, so it has not run. Call mcmc.run(...) first.")
    extra = mcmc.get_extra_fields(group_by_chain=True)
    return Recording(
        spec=Spec(model, settings.bind(model, *private.arguments(mcmc))),
        draws=mcmc.get_samples(group_by_chain=True),
        source=type(kernel).__name__,
        diverging=next(
            (np.array(value) for name, value in extra.items() if name.endswith("diverging")), None
        ),
        last_state=_last_state(mcmc),
        coupled=bool(getattr(kernel, "is_ensemble_kernel", False)),
        check=check,
        sampler_params=private.sampler_params(kernel),
        mcmc=copy.copy(mcmc),
    )
