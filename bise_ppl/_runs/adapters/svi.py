"""Draws from the guide of a finished SVI fit as a recording."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TypeAlias

import jax
import numpy as np
from numpyro.infer import SVI
from numpyro.infer.svi import SVIRunResult, SVIState

from bise_ppl._errors import BiseError
from bise_ppl._model import settings
from bise_ppl._model.program import Program
from bise_ppl._runs.adapters import guides, intake, proposals, pushforward
from bise_ppl._runs.adapters.recording import Recording

# What `svi.run` returned, or its state, or its params.
Fit: TypeAlias = SVIRunResult | SVIState | Mapping[str, object]


def _fitted(svi: SVI, result: Fit) -> tuple[dict[str, object], dict[str, object]]:
    """The params and the mutable state, copied."""
    if isinstance(result, SVIRunResult):
        params, mutable = result.params, result.state.mutable_state
    elif isinstance(result, SVIState):
        params, mutable = svi.get_params(result), result.mutable_state
    elif isinstance(result, Mapping):
        params, mutable = result, None
    else:
        raise BiseError(
            f"Expected the result of svi.run(...), its state or its params, not a {type(result).__name__}."
        )
    for name, value in params.items():
        if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(value)):
            raise BiseError(
                f"The param {name!r} is NaN or infinite, so the fit failed. Refit with a smaller step size."
            )
    return settings.snapshot(dict(params)), settings.snapshot(dict(mutable or {}))


def _check_complete(traced: Program, draws: Mapping[str, np.ndarray]) -> None:
    for name in traced.named("latent"):
        if name not in draws and not traced.sites[name].enumerable:
            raise BiseError(
                f"The guide does not draw the latent site {name!r}. Add it to the guide, and refit."
            )


def record(svi: SVI, result: Fit, given: Mapping[str, object] | None, count: int, seed: int) -> Recording:
    """`count` independent draws from the guide, with the model held at any params that it learned."""
    if not isinstance(svi, SVI):
        raise BiseError(f"Expected a numpyro.infer.SVI, not a {type(svi).__name__}.")
    params, mutable = _fitted(svi, result)
    if isinstance(given, Mapping | None):
        given = {**svi.static_kwargs, **(given or {})}
    spec = intake.spec_of(svi.model, given, params | mutable)
    traced = intake.trace_sites(
        spec, {str(at): np.asarray(leaf) for at, leaf in enumerate(jax.tree.leaves(params))}
    )
    learned = {name: params[name] for name in traced.named("param") if name in params}
    missing = [name for name in traced.named("param") if name not in params]
    if missing:
        raise BiseError(
            f"The model has the param {missing[0]!r}, and the params do not. Give the result of its own fit."
        )
    guide, proposal = guides.prepare(svi.guide, traced, params | mutable)
    if proposal is None:
        draws, density = pushforward.draw(guide, traced, params | mutable, count, seed)
    else:
        draws = proposals.draw_many(proposal.sample, count, seed, traced.graph.x64)
    _check_complete(traced, draws)
    return Recording(
        replace(traced.spec, params=learned | mutable),
        {name: draws[name] for name in traced.named("latent") if name in draws},
        f"SVI, {getattr(guide, '__name__', type(guide).__name__)}",
        proposal=proposal or np.asarray(density, float),
    )
