"""Whether a run can be trusted: its chains have converged, and its draws are its model's."""

import math

import numpy as np

from bise_ppl import _thresholds as thresholds
from bise_ppl._jaxpr.compiled import DEFAULT_MEMORY, evaluate
from bise_ppl._model import coverage, density
from bise_ppl._model.density import Draws
from bise_ppl._model.potential import Potential
from bise_ppl._model.space import Space
from bise_ppl._runs.adapters.recording import LastState, Recording
from bise_ppl._runs.health import identity, warm_up
from bise_ppl._runs.health.symptoms import Health, Symptom, Symptoms
from bise_ppl.core.batches import Layout
from bise_ppl.core.chains import Mixing
from bise_ppl.core.repeats import Repeats

# Rounding spoils a draw's unconstrained coordinate if the draw is nearer its upper bound than this share of
# the support's width. It is about a hundred times the rounding error of a float32 sum near 1.
LEAST_ROOM = 1e-5
# If more than this share of a site's draws are within `LEAST_ROOM` of the bound, their spoilt coordinates can
# make the score test (`identity.score_differs`) fail. The share is a judgement.
MOST_CROWDED = 0.002
# The score test may use `SCORE_WORK` operations, which is about a second's work. The number of draws that
# this pays for is kept between `FEWEST_SCORED` and `MOST_SCORED`.
SCORE_WORK, FEWEST_SCORED, MOST_SCORED = 1e9, 200, 8000


def _last_points(state: LastState, space: Space) -> np.ndarray:
    """The unconstrained point at which each chain ended.

    The placeholders that `obs_mask` adds for observed rows drift without bound, so they are set to 0.
    """
    position = dict(state.position)
    for name, used in coverage.used_values(space.program).items():
        position[name] = position[name] * used[tuple(map(slice, space.shapes[name]))]
    return space.flatten(position)


def _ends_elsewhere(points: np.ndarray, space: Space, draws: Draws, length: int) -> bool:
    """Whether some chain's last draw disagrees with the sampler's last unconstrained state, `points`.

    That happens when NumPyro constrains the draws with stale bounds. A difference is compared with the draws'
    sd, and not with their size, which may be a large offset such as a date.
    """
    last = {name: value[length - 1 :: length] for name, value in draws.items()}
    # The effect of rounding is measured by moving each point a few units in its last floating-point place.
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
) -> Symptoms:
    if {name: value.shape[1:] for name, value in state.position.items()} != space.shapes:
        return {Symptom.OTHER_SHAPES: ""}
    points = _last_points(state, space)
    early = space.unconstrain({name: value[:1024] for name, value in draws.items()}, DEFAULT_MEMORY)
    gradient = None if state.gradient is None else space.flatten(state.gradient)
    if identity.energy_differs(state, points, gradient, np.nan_to_num(early.std(axis=0)), log_density):
        return {Symptom.OTHER_ENERGY: ""}
    if _ends_elsewhere(points, space, draws, length):
        return {Symptom.STALE_BOUNDS: ""}
    return {}


def _is_unresolved(space: Space, name: str, draws: Draws) -> bool:
    """Whether many of a site's draws lie so near an upper bound that rounding spoils their coordinates."""
    if space.program.sites[name].support == "simplex":
        # Stick breaking finds a simplex's last element by subtracting the others from 1, so a very small last
        # element is lost to rounding.
        return bool(np.mean(draws[name][..., -1] < LEAST_ROOM) > MOST_CROWDED)
    bounds = evaluate(space.program.graph, [("lower", name), ("upper", name)], draws)
    lower, upper, value = (
        np.moveaxis(each, 0, -1) for each in (bounds["lower", name], bounds["upper", name], draws[name])
    )
    return bool(np.mean(np.isfinite(lower) & (upper - value < LEAST_ROOM * (upper - lower))) > MOST_CROWDED)


def _check_score(
    space: Space, draws: Draws, layout: Layout, work: float, log_density: identity.LogDensity
) -> Symptoms:
    size = layout.chains * layout.length
    scored = np.clip(SCORE_WORK / work, FEWEST_SCORED, MOST_SCORED)
    thin = int(np.clip(size / scored, 1, layout.length // 4))
    order = np.arange(size) if layout.position is None else np.argsort(layout.position)
    rows = order.reshape(layout[:2])[:, ::thin].ravel()
    thinned = Layout(layout.chains, len(rows) // layout.chains, max(1.0, layout.time / thin), layout.coupled)
    points = space.unconstrain({name: value[rows] for name, value in draws.items()}, DEFAULT_MEMORY)
    lost = np.isnan(points).any(axis=1)
    if lost.any():
        # A draw that lies on a bound is valid, but the inverse transform can round it past the bound and give
        # NaN. So the model's own density decides whether such draws are outside the support.
        some = {name: value[rows[lost]] for name, value in draws.items()}
        impossible = density.log_density(space.program.density(), {}, some, DEFAULT_MEMORY) == -np.inf
        if impossible.any() or lost.mean() > thresholds.MOST_IMPOSSIBLE:
            return {Symptom.OUTSIDE_SUPPORT: ""}
        points[lost] = points[~lost][: lost.sum()]
    if not identity.score_differs(points, rows, thinned, log_density):
        return {}
    # The score test may have failed only because rounding spoils the coordinates of some sites. So it is
    # repeated on the other sites, with the spoilt sites held fixed.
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
        return {Symptom.OTHER_SCORE: ""}
    return {Symptom.CROWDED_BOUND: repr(held[0])}


def _check_identity(recording: Recording, space: Space, draws: Draws, layout: Layout) -> Symptoms:
    potential = Potential.of(space, space.program.density(), DEFAULT_MEMORY)
    if potential is None:
        return {Symptom.UNCHECKABLE: "gradient" if space.free else "continuous site"}

    def log_density(points: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        held = {name: draws[name][rows][None] for name in space.held}
        values, gradients = potential.given(held).at_few(points[None])
        return values[0], gradients[0].astype(float)

    if recording.last_state is None:
        return _check_score(space, draws, layout, potential.work, log_density)
    return _check_last_state(recording.last_state, space, draws, layout.length, log_density)


def _check_mixing(mixing: Mixing, repeats: Repeats | None) -> Symptoms:
    found = {}
    if not np.isfinite(mixing.rhat):
        found[Symptom.STUCK_CHAIN] = ""
    elif mixing.rhat > thresholds.MILD_RHAT:
        symptom = Symptom.HIGH_RHAT if mixing.rhat >= mixing.rhat_limit else Symptom.MILD_RHAT
        found[symptom] = f"{mixing.rhat:.3f}"
    if mixing.period > 1:
        found[Symptom.INTERLEAVED] = str(mixing.period)
    if repeats is not None:
        found[Symptom.RESAMPLED] = f"{repeats.distinct:,} distinct draws in {len(repeats.order):,}"
    return found


def _check_divergences(recording: Recording, space: Space) -> Symptoms:
    diverging, most = recording.diverging, recording.max_divergences
    if diverging is None:
        # Only a sampler that follows gradients can diverge, so a model with no continuous site needs no note.
        return {Symptom.DIVERGENCES_UNRECORDED: ""} if space.free else {}
    if not diverging.any():
        return {}
    count = f"{diverging.sum()} divergent transitions in {diverging.size}"
    if diverging.mean() > most:
        return {Symptom.MANY_DIVERGENCES: f"{count}, more than max_divergences={most:g} accepts"}
    return {Symptom.FEW_DIVERGENCES: count}


def examine(
    recording: Recording, space: Space, draws: Draws, mixing: Mixing, layout: Layout, repeats: Repeats | None
) -> Health:
    """The health of one run, whose `draws` are laid end to end."""
    if recording.proposal is not None or recording.islands:
        return Health()
    found = {**_check_mixing(mixing, repeats), **_check_divergences(recording, space)}
    if warm_up.is_left_in(space, draws, layout):
        found[Symptom.WARM_UP] = ""
    angles = space.program.angles
    if angles:
        found[Symptom.DRIFTING_ANGLE] = ", ".join(map(repr, angles))
    # The score test assumes a density that falls to zero in its tails. An angle's density is periodic, so a
    # model with angles can be checked only against the sampler's last state.
    if not recording.check or (angles and recording.last_state is None):
        found[Symptom.UNCHECKED] = ""
    elif recording.last_state is not None or not Health(found).unconverged:
        found |= _check_identity(recording, space, draws, layout)
    return Health(found)
