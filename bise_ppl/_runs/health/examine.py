"""Whether a run can be trusted: its chains have converged, and its draws are its model's."""

from dataclasses import dataclass, field

import numpy as np

from bise_ppl._jaxpr.compiled import DEFAULT_MEMORY
from bise_ppl._model import coverage
from bise_ppl._model.density import Draws
from bise_ppl._model.potential import Potential
from bise_ppl._model.space import Space
from bise_ppl._runs.adapters.recording import LastState, Recording
from bise_ppl._runs.health import identity
from bise_ppl.core.batches import Layout
from bise_ppl.core.chains import Mixing

MOST_DIVERGENT = 0.01
MILD_RHAT = 1.01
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


def _ends_elsewhere(points: np.ndarray, space: Space, last: Draws) -> bool:
    """Whether the last draws are not where the sampler was. NumPyro can constrain with stale bounds."""
    ends, used = space.constrain(points, last, DEFAULT_MEMORY)[0], coverage.used_values(space.program)
    gaps = ((np.abs(ends[name] - last[name]) * used.get(name, 1), np.abs(last[name])) for name in space.free)
    return any((gap > 1e-3 * size + 1e-4 * size.max() + 1e-6).any() for gap, size in gaps if gap.size)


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
    if _ends_elsewhere(points, space, {name: value[length - 1 :: length] for name, value in draws.items()}):
        return [
            "has draws that are not where its sampler was; where a bound depends on another site, NumPyro "
            "may need a deterministic site in the model to compute it afresh"
        ]
    return []


def _check_identity(health: Health, recording: Recording, space: Space, draws: Draws, layout: Layout) -> None:
    potential = Potential.of(space, space.program.density(), DEFAULT_MEMORY)
    if potential is None:
        health.notes.append("could not be checked against its model, which has no gradient")
        return

    def log_density(points: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return potential.at({name: draws[name][rows] for name in space.held}, points)

    if recording.last_state is not None:
        health.mismatched += _check_last_state(recording.last_state, space, draws, layout.length, log_density)
        return
    wanted = np.clip(SCORE_WORK / potential.work, FEWEST_SCORED, MOST_SCORED)
    thin = int(np.clip(layout.chains * layout.length / wanted, 1, layout.length // 4))
    rows = np.arange(layout.chains * layout.length).reshape(layout[:2])[:, ::thin]
    thinned = Layout(len(rows), rows.shape[1], max(1.0, layout.time / thin), layout.coupled)
    points = space.unconstrain({name: value[rows.ravel()] for name, value in draws.items()}, DEFAULT_MEMORY)
    if np.isnan(points).any():
        health.mismatched.append("has draws outside its model's support")
    elif identity.score_differs(points, rows.ravel(), thinned, log_density):
        health.mismatched.append("has draws that do not follow its model at the stated settings")


def examine(recording: Recording, space: Space, draws: Draws, mixing: Mixing, layout: Layout) -> Health:
    """The health of one run, whose `draws` are laid end to end."""
    health = Health()
    if recording.proposal is not None:
        return health
    if not np.isfinite(mixing.rhat):
        health.unconverged.append("has a stuck chain")
    elif mixing.rhat > MILD_RHAT:
        serious = mixing.rhat >= mixing.rhat_limit
        (health.unconverged if serious else health.notes).append(f"has an R-hat of {mixing.rhat:.3f}")
    if recording.diverging is not None and recording.diverging.any():
        serious = recording.diverging.mean() >= MOST_DIVERGENT
        text = f"has {recording.diverging.sum()} divergent transitions in {recording.diverging.size}"
        (health.unconverged if serious else health.notes).append(text)
    angles = space.program.angles
    health.notes += [f"has {name!r}, which drifts by whole turns and so has no posterior" for name in angles]
    # The score test holds for a density that falls off, and an angle's does not.
    if not recording.check or (angles and recording.last_state is None):
        health.notes.append("was not checked against its model")
    elif recording.last_state is not None or not health.unconverged:
        _check_identity(health, recording, space, draws, layout)
    return health
