"""Whether a target's support lies inside a run's. No draw can speak for anything outside it."""

from collections.abc import Mapping

import numpy as np

from bise_ppl._errors import BiseError
from bise_ppl._model import supports
from bise_ppl._model.compiled import evaluate
from bise_ppl._model.density import Draws
from bise_ppl._model.graph import Graph, Key
from bise_ppl._model.program import Program

# The sign that turns each role into something that grows as the support does.
_ROLES = {"lower": -1, "upper": 1, "possible": 1}


def _rows(
    graph: Graph, key: Key, draws: Draws, memory: float, settings: Mapping[str, np.ndarray]
) -> np.ndarray:
    """An output as `(target or 1, draw, ...)`, signed by its role."""
    value = evaluate(graph, [key], draws, memory, settings)[key].astype(float) * _ROLES[key[0]]
    return value[None] if graph.reads(key).isdisjoint(settings) else value


def widened(
    target: Program,
    run: Program,
    bounds: Graph,
    draws: Draws,
    memory: float,
    settings: Mapping[str, np.ndarray],
) -> dict[str, np.ndarray]:
    """For each site at which a target's support passes the run's `bounds` at one of `draws`, which targets do."""
    found = {}
    for name in run.latents.keys() & set(target.named("latent")):
        if not supports.contains(run.sites[name].support, target.sites[name].support):
            found[name] = np.array([True])
            continue
        for key in ((role, name) for role in _ROLES):
            source = bounds if key in bounds.ids else run.graph
            if key not in source.ids or source.ids[key] == target.graph.ids.get(key):
                continue
            had = _rows(source, key, draws, memory, {})
            has = (
                _rows(target.graph, key, draws, memory, settings)
                if key in target.graph.ids
                else np.ones_like(had)
            )
            if key[0] == "possible" and had.shape[2:] != has.shape[2:]:
                had = had.min(axis=tuple(range(2, had.ndim)))
            if run.sites[name].shape != target.sites[name].shape:
                had, has = (side.max(axis=tuple(range(2, side.ndim))) for side in (had, has))
            rank = max(had.ndim, has.ndim)
            had, has = (np.expand_dims(side, tuple(range(2, 2 + rank - side.ndim))) for side in (had, has))
            # A bound may be rounded to float32 on one side alone.
            wider = (has > had) & ~np.isclose(has, had, rtol=1e-6, atol=0)
            found[name] = found.get(name, np.array([False])) | wider.reshape(len(wider), -1).any(axis=1)
    return {name: wider for name, wider in found.items() if wider.any()}


def used_values(program: Program) -> dict[str, np.ndarray]:
    """For each `obs_mask` site, which values stand for missing data, in the site's shape."""
    used = {}
    for key in program.graph.keys("used"):
        if not program.graph.reads(key):
            mask, shape = (
                evaluate(program.graph, [key], {"": np.zeros(1)})[key][0],
                program.sites[key[1]].shape,
            )
            used[key[1]] = np.broadcast_to(mask.reshape(mask.shape + (1,) * (len(shape) - mask.ndim)), shape)
    return used


def check_masks(target: Program, run: Program) -> None:
    """Refuse a changed `obs_mask`. The run's placeholders for observed values have no proper distribution."""
    keys = {*target.graph.keys("used"), *run.graph.keys("used")}
    if any(target.graph.ids.get(key) != run.graph.ids.get(key) for key in keys):
        had, has = used_values(run), used_values(target)
        for name in had:
            if not np.array_equal(had[name], has.get(name, np.zeros(0))):
                site = name.removesuffix("_unobserved")
                raise BiseError(
                    f"the obs_mask of {site!r} differs from the runs', and a changed mask needs a refit"
                )
