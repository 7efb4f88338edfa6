"""Tracing a target with its own latent sites, and mapping old draws into its space as starting points."""

import jax
import numpy as np

from bise_ppl._errors import BiseError
from bise_ppl._model import coverage, program
from bise_ppl._model.density import Draws
from bise_ppl._model.execute import Spec
from bise_ppl._model.program import Program
from bise_ppl._model.resize import Resize
from bise_ppl._model.space import Space
from bise_ppl._runs.adapters import intake
from bise_ppl._runs.run import Run

# A latent value for which the old draws give no start is drawn from a normal with mean 0 and this sd, in
# unconstrained space. The warm-up needs only a finite density at its start, and drawing from the prior would
# mean compiling a sampler for the prior.
_NEW_SPREAD = 0.5


def trace_target(spec: Spec, start: Run) -> Program:
    """Trace `spec` with its own latents. As in NUTS, discrete sites that `start` lacks are summed out."""
    draft = intake.trace_sites(spec, start.draws)
    random = program.random_params(draft.spec, draft.graph.x64) if draft.named("param") else []
    unknown = [name for name in random if name not in spec.params]
    if unknown:
        raise BiseError(f"the param site {unknown[0]!r} starts at a random value")
    sites = {name: draft.sites[name] for name in draft.named("latent")}
    latents = {
        name: jax.ShapeDtypeStruct(site.shape, site.dtype)
        for name, site in sites.items()
        if not site.enumerable or name in start.space.held
    }
    return program.trace(draft.spec, latents, draft.graph.x64)


def _nearest_old(source: np.ndarray) -> np.ndarray:
    """Fill each -1 in `source`, the old index of each place along an axis, from the nearest old place."""
    kept = np.flatnonzero(source >= 0)
    if not len(kept):
        return np.zeros_like(source)
    return source[kept[np.rint(np.interp(np.arange(len(source)), kept, np.arange(len(kept)))).astype(int)]]


def _old_values(
    name: str, target: Program, start: Run, draws: Draws, rng: np.random.Generator
) -> np.ndarray | None:
    """A site's old draws in its new shape, or None if they give no starting values.

    Elements that the old model did not use are NaN. A new element borrows its nearest neighbour's draws,
    which suits both a new day in a series and a new group.
    """
    site, before = target.sites[name], start.program.sites.get(name)
    if name not in draws or before is None or before.discrete or not np.prod(before.shape):
        return None
    used = coverage.used_values(start.program).get(name, True)
    values = np.where(used, draws[name], np.nan)
    if site.shape == before.shape:
        return values
    if len(site.shape) != len(before.shape) or site.support != "interval":
        return None
    plan = Resize.between(name, before.shape, site.shape, start.settings, target.spec.settings)
    borrowed = values[(slice(None), *np.ix_(*map(_nearest_old, plan.sources)))]
    # A new element that copied its neighbour draw for draw would look perfectly correlated with it, so the
    # borrowed values are shuffled across the draws.
    for place in np.argwhere(plan.fresh):
        borrowed[:, *place] = rng.permutation(borrowed[:, *place])
    return borrowed


def old_points(space: Space, start: Run, draws: Draws, memory: float, rng: np.random.Generator) -> np.ndarray:
    """`draws` of `start` as points of `space`. Values that are new, or outside the support, are made up."""
    count = len(next(iter(draws.values())))
    made_up = rng.normal(0.0, _NEW_SPREAD, (count, space.size)) * space.moving
    values = space.constrain(made_up, {}, memory)[0]
    for name in space.free:
        old = _old_values(name, space.program, start, draws, rng)
        if old is not None:
            values[name] = np.where(np.isnan(old), values[name], old)
    with np.errstate(all="ignore"):
        points = space.unconstrain(values, memory)
    return np.where(np.isfinite(points) & space.moving, points, made_up)
