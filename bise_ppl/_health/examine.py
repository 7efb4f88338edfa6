"""Whether a run can be trusted: its chains have converged, and its draws are its model's."""

from dataclasses import dataclass, field

import numpy as np

from bise_ppl._adapters.recording import LastState, Recording
from bise_ppl._health import identity
from bise_ppl._model import coverage, density
from bise_ppl._model.compiled import DEFAULT_MEMORY
from bise_ppl._model.density import Draws
from bise_ppl._model.potential import Potential
from bise_ppl._model.space import Space
from bise_ppl.core.batches import Layout
from bise_ppl.core.chains import Mixing

MOST_DIVERGENT = 0.01
MILD_RHAT = 1.01
# The score test takes as many draws as this much work pays for, but no fewer than it needs to say anything.
SCORE_WORK, FEWEST_SCORED, MOST_SCORED = 1e9, 200, 8000


@dataclass
class Health:
    """What is wrong with a run, and milder things worth knowing. Each completes the sentence "Run 0 ..."."""

    unconverged: list[str] = field(default_factory=list)
    mismatched: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def _energy_differs(state: LastState, space: Space, draws: Draws, log_density: identity.LogDensity) -> bool:
    if {name: value.shape[1:] for name, value in state.position.items()} != space.shapes:
        return True
    position = dict(state.position)
    for name, used in coverage.used_values(space.program).items():
        position[name] = position[name] * used[tuple(map(slice, space.shapes[name]))]
    scale = np.nan_to_num(space.unconstrain(draws, DEFAULT_MEMORY).std(axis=0))
    gradient = None if state.gradient is None else space.flatten(state.gradient)
    return identity.energy_differs(state, space.flatten(position), gradient, scale, log_density)


def _check_identity(health: Health, recording: Recording, space: Space, draws: Draws, layout: Layout) -> None:
    potential = Potential.of(space, density.of(space.program.graph), DEFAULT_MEMORY)
    if potential is None:
        health.notes.append("could not be checked against its model, which has no gradient")
        return

    def log_density(points: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return potential.at({name: draws[name][rows] for name in space.held}, points)

    if recording.last_state is not None:
        early = {name: value[:1024] for name, value in draws.items()}
        if _energy_differs(recording.last_state, space, early, log_density):
            health.mismatched.append("ended at an energy that its model and settings no longer give")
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
    """Rule 4 of the verdict for one run, whose `draws` are laid end to end."""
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
    if not recording.check:
        health.notes.append("was not checked against its model")
    elif recording.last_state is not None or not health.unconverged:
        _check_identity(health, recording, space, draws, layout)
    return health
