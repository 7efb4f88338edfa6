"""Whether a run can be trusted: its chains have converged, and its draws are its model's."""

import math
from dataclasses import dataclass, field

import numpy as np

from bise_ppl._jaxpr.compiled import DEFAULT_MEMORY, evaluate
from bise_ppl._model import coverage, density
from bise_ppl._model.density import Draws
from bise_ppl._model.potential import Potential
from bise_ppl._model.space import Space
from bise_ppl._runs.adapters.recording import LastState, Recording
from bise_ppl._runs.health import identity, warm_up
from bise_ppl.core.batches import Layout
from bise_ppl.core.chains import Mixing
from bise_ppl.core.repeats import Repeats

MILD_RHAT = 1.01
UNRECORDED = "does not record divergences, so none were counted"
# About a hundred times the rounding error of a float32 sum that is near one.
LEAST_ROOM = 1e-5
# The score test's budget in operations, about a second's work, and the bounds on the draws that it takes.
SCORE_WORK, FEWEST_SCORED, MOST_SCORED = 1e9, 200, 8000


@dataclass
class Health:
    """What is wrong with a run, and milder things worth knowing. Each completes the sentence "Run 0 ..."."""

    unconverged: list[str] = field(default_factory=list)
    mismatched: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def _last_points(state: LastState, space: Space) -> np.ndarray:
    """Where the chains ended, with the placeholders of `obs_mask`, which drift without bound, set to 0."""
    position = dict(state.position)
    for name, used in coverage.used_values(space.program).items():
        position[name] = position[name] * used[tuple(map(slice, space.shapes[name]))]
    return space.flatten(position)


def _ends_elsewhere(points: np.ndarray, space: Space, draws: Draws, length: int) -> bool:
    """Whether the last draws are not where the sampler was. NumPyro can constrain with stale bounds.

    A gap counts against the spread of the draws, since their size may be an offset such as a date.
    """
    last = {name: value[length - 1 :: length] for name, value in draws.items()}
    # What rounding can do is measured, by moving each point a few units in its last place.
    step = 4 * max(np.finfo(last[name].dtype).eps for name in space.free) * np.maximum(np.abs(points), 1)
    ends, nudged = (space.constrain(each, last, DEFAULT_MEMORY)[0] for each in (points, points + step))
    used = coverage.used_values(space.program)
    for name in space.free:
        rounding = 4 * np.abs(nudged[name] - ends[name]) + 8 * np.spacing(np.abs(last[name]))
        allowed = rounding + 0.01 * draws[name][:1024].std(axis=0, dtype=float)
        if (np.abs(ends[name] - last[name]) * used.get(name, 1) > allowed).any():
            return True
    return False


def _check_last_state(
    state: LastState, space: Space, draws: Draws, length: int, log_density: identity.LogDensity
) -> list[str]:
    if {name: value.shape[1:] for name, value in state.position.items()} != space.shapes:
        return ["ended at a state whose shapes its model and settings no longer give"]
    points = _last_points(state, space)
    early = space.unconstrain({name: value[:1024] for name, value in draws.items()}, DEFAULT_MEMORY)
    gradient = None if state.gradient is None else space.flatten(state.gradient)
    if identity.energy_differs(state, points, gradient, np.nan_to_num(early.std(axis=0)), log_density):
        return ["ended at an energy that its model and settings no longer give"]
    if _ends_elsewhere(points, space, draws, length):
        return [
            "has draws that are not where its sampler was: where a bound depends on another site, NumPyro "
            "may need a deterministic site in the model to compute it afresh"
        ]
    return []


def _is_unresolved(space: Space, name: str, draws: Draws) -> bool:
    """Whether many of a site's draws lie so near an upper bound that rounding spoils their coordinates."""
    if space.program.sites[name].support == "simplex":
        # Stick breaking finds the last part by subtracting the others from one.
        return bool(np.mean(draws[name][..., -1] < LEAST_ROOM) > 0.002)
    bounds = evaluate(space.program.graph, [("lower", name), ("upper", name)], draws)
    lower, upper, value = (
        np.moveaxis(each, 0, -1) for each in (bounds["lower", name], bounds["upper", name], draws[name])
    )
    return bool(np.mean(np.isfinite(lower) & (upper - value < LEAST_ROOM * (upper - lower))) > 0.002)


def _check_score(
    health: Health, space: Space, draws: Draws, layout: Layout, work: float, log_density: identity.LogDensity
) -> None:
    size = layout.chains * layout.length
    thin = int(np.clip(size / np.clip(SCORE_WORK / work, FEWEST_SCORED, MOST_SCORED), 1, layout.length // 4))
    order = np.arange(size) if layout.position is None else np.argsort(layout.position)
    rows = order.reshape(layout[:2])[:, ::thin].ravel()
    thinned = Layout(layout.chains, len(rows) // layout.chains, max(1.0, layout.time / thin), layout.coupled)
    points = space.unconstrain({name: value[rows] for name, value in draws.items()}, DEFAULT_MEMORY)
    if (lost := np.isnan(points).any(axis=1)).any():
        # A draw on a bound is possible, but the inverse transform can round it past the bound.
        some = {name: value[rows[lost]] for name, value in draws.items()}
        impossible = density.log_density(space.program.density(), {}, some, DEFAULT_MEMORY) == -np.inf
        if impossible.any() or lost.mean() > 0.01:
            health.mismatched.append("has draws outside its model's support")
            return
        points[lost] = points[~lost][: lost.sum()]
    if not identity.score_differs(points, rows, thinned, log_density):
        return
    held = [name for name in space.free if _is_unresolved(space, name, draws)]
    free = np.concatenate(
        [np.full(math.prod(shape), name not in held) for name, shape in space.shapes.items()]
    )

    def conditional(part: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        whole = points.copy()
        whole[:, free] = part
        log_p, gradient = log_density(whole, rows)
        return log_p, gradient[:, free]

    if not held or (free.any() and identity.score_differs(points[:, free], rows, thinned, conditional)):
        health.mismatched.append("has draws that do not follow its model at the stated settings")
    else:
        health.notes.append(f"could not be checked against its model at {held[0]!r}, which crowds its bound")


def _check_identity(health: Health, recording: Recording, space: Space, draws: Draws, layout: Layout) -> None:
    potential = Potential.of(space, space.program.density(), DEFAULT_MEMORY)
    if potential is None:
        lacks = "gradient" if space.free else "continuous site"
        health.notes.append(f"could not be checked against its model, which has no {lacks}")
        return

    def log_density(points: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return potential.at_few({name: draws[name][rows] for name in space.held}, points)

    if (state := recording.last_state) is None:
        _check_score(health, space, draws, layout, potential.work, log_density)
        return
    health.mismatched += _check_last_state(state, space, draws, layout.length, log_density)


def _check_mixing(health: Health, mixing: Mixing, repeats: Repeats | None) -> None:
    if not np.isfinite(mixing.rhat):
        health.unconverged.append("has a stuck chain")
    elif mixing.rhat > MILD_RHAT:
        serious = mixing.rhat >= mixing.rhat_limit
        (health.unconverged if serious else health.notes).append(f"has an R-hat of {mixing.rhat:.3f}")
    if mixing.period > 1:
        health.unconverged.append(f"seems to interleave {mixing.period} chains, which must be given apart")
    if repeats is not None:
        health.notes.append(
            f"holds only {repeats.distinct:,} distinct draws in {len(repeats.order):,}, as after resampling, "
            "and its errors allow for that"
        )


def _check_divergences(health: Health, recording: Recording, space: Space) -> None:
    diverging, most = recording.diverging, recording.max_divergences
    if diverging is None:
        # Only a sampler that follows gradients can diverge.
        if space.free:
            health.notes.append(UNRECORDED)
    elif diverging.any():
        text = f"has {diverging.sum()} divergent transitions in {diverging.size}"
        if diverging.mean() > most:
            health.unconverged.append(f"{text}, more than max_divergences={most:g} accepts")
        else:
            health.notes.append(text)


def examine(
    recording: Recording, space: Space, draws: Draws, mixing: Mixing, layout: Layout, repeats: Repeats | None
) -> Health:
    """The health of one run, whose `draws` are laid end to end."""
    health = Health()
    if recording.proposal is not None or recording.islands:
        return health
    _check_mixing(health, mixing, repeats)
    _check_divergences(health, recording, space)
    if warm_up.is_left_in(space, draws, layout):
        health.unconverged.append("starts far from its later draws, so it holds warm-up that must be dropped")
    angles = space.program.angles
    health.notes += [f"has {name!r}, which drifts by whole turns and so has no posterior" for name in angles]
    # The score test holds for a density that falls off, and an angle's does not.
    if not recording.check or (angles and recording.last_state is None):
        health.notes.append("was not checked against its model")
    elif recording.last_state is not None or not health.unconverged:
        _check_identity(health, recording, space, draws, layout)
    return health
