"""Going uphill on a log density: to find its modes, and to tell whether a valley separates two points.

Arrays are `(target, point, coordinate)`, as in `hmc`.
"""

import numpy as np

from bise_ppl.core import fisher, hmc

# Both values are judgements. A gradient ascent takes `STEPS` steps, enough to reach a mode from 150 sds away.
# Two points lie in separate modes if the log density between them falls `VALLEY` nats below its value at the
# lower of the two points.
STEPS, VALLEY = 10, 0.5
# A rescaled climb takes this many steps, and each changes a width by at most this factor. That finds the wide
# mode of a regression whose prior conflicts with its data, from the narrow one, with 15 coefficients. With
# 40 it does so about half of the time.
RESCALED_STEPS, MOST_RESCALING = 8, 4.0


def _dot(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.einsum("tpd,tpd->tp", first, second)


def climb(
    target: hmc.Hamiltonian,
    metric: fisher.Normal,
    starts: np.ndarray,
    across: np.ndarray | None = None,
    steps: int = STEPS,
) -> hmc.State:
    """Gradient ascent from each start, in the metric's units, with the steps of Barzilai and Borwein (1988).

    `across` may give a unit vector for each start, in whitened coordinates. Each climb then moves only at
    right angles to its vector.
    """

    def force_at(state: hmc.State) -> np.ndarray:
        force = metric.force(state.gradients)
        return force if across is None else force - _dot(force, across)[..., None] * across

    state = hmc.state_at(target, starts)
    white, force, rate = metric.whiten(starts), force_at(state), np.ones(starts.shape[:2])
    for _ in range(steps):
        # A step is limited to about half of the distance to the metric's centre, so that it does not jump
        # over a mode.
        rate = np.fmin(rate, np.sqrt((1 + _dot(white, white) / 4) / _dot(force, force)))
        step = np.nan_to_num(rate[..., None] * force)
        trial = hmc.state_at(target, metric.colour(white + step))
        trial_force, higher = force_at(trial), trial.log_density > state.log_density
        bend = _dot(step, force - trial_force)
        by_curvature = np.where(bend > 0, _dot(step, step) / bend, np.inf)
        most = np.where(higher, 8, 0.25) * rate
        rate = np.fmin(by_curvature, most)
        white = np.where(higher[..., None], white + step, white)
        force = np.where(higher[..., None], trial_force, force)
        state = trial.where(higher, state)
    return state


def rescaled_climb(
    target: hmc.Hamiltonian, metric: fisher.Normal, state: hmc.State
) -> tuple[hmc.State, np.ndarray]:
    """Climb on from `state` by Newton steps, each with its own width in every coordinate.

    This reaches the top of a mode whose widths are far from the metric's, where `climb` stalls. It also gives
    roughly the log ratio of each mode's volume to the metric's, or `-inf` for a climb that is in no mode.
    """
    rng, widths = np.random.default_rng(0), np.ones(state.points.shape)
    for _ in range(RESCALED_STEPS):
        force = metric.force(state.gradients)
        # The curvature in each coordinate is the change in its gradient over a random step of one width.
        step = rng.choice([-1.0, 1.0], widths.shape) * widths
        moved = metric.force(hmc.state_at(target, state.points + metric.step(step)).gradients)
        curvature = np.nan_to_num(np.abs(moved - force) / widths, nan=np.inf)
        # That estimate is noisy, so a width moves only halfway to it, on the log scale.
        change = np.clip((curvature**-0.5 / widths) ** 0.5, 1 / MOST_RESCALING, MOST_RESCALING)
        widths = np.where(metric.moving, widths * change, 1.0)
        newton = widths * np.clip(np.nan_to_num(force * widths), -4, 4)
        # The coordinates ignore each other, and may overshoot together, so a shorter step is tried too.
        start = state.points
        for share in (1.0, 0.3):
            trial = hmc.state_at(target, start + metric.step(share * newton))
            state = trial.where(trial.log_density > state.log_density, state)
    # A point counts as inside a mode if its Newton step is under one of the mode's sds, as a root mean square
    # over the coordinates.
    is_inside = np.mean(np.square(metric.force(state.gradients) * widths), axis=-1) < 1
    return state, np.where(is_inside, np.log(widths).sum(axis=-1), -np.inf)


def is_smooth(target: hmc.Hamiltonian, points: np.ndarray, sd: np.ndarray) -> np.ndarray:
    """Whether the log density at each point is more than rounding noise, given each coordinate's `sd`.

    Far out, a density may be a difference of huge numbers, as a beta's is at a huge concentration. Its noise
    can then be far higher than any true mode. The test is that the log density is close to a parabola within
    2% of an sd of the point, as a true one is.
    """
    stencils = points[:, :, None] + np.array([-0.02, -0.01, 0.0, 0.01, 0.02])[:, None] * sd[:, None, None]
    heights = hmc.state_at(target, stencils.reshape(len(points), -1, points.shape[-1])).log_density
    return (np.abs(np.diff(heights.reshape(stencils.shape[:3]), 3)) < 1).all(axis=-1)


def has_valley(
    target: hmc.Hamiltonian, metric: fisher.Normal, first: np.ndarray, second: np.ndarray
) -> np.ndarray:
    """Whether the density dips between each pair of points, and no ridge nearby leads round the dip."""
    lines = np.linspace(first, second, 8, axis=2)
    targets, pairs, _, size = lines.shape
    heights = hmc.state_at(target, lines.reshape(targets, -1, size)).log_density.reshape(targets, pairs, -1)
    floor = heights[..., [0, -1]].min(axis=-1) - VALLEY
    dips = heights[..., 1:-1].min(axis=-1) <= floor
    if size == 1 or not dips.any():
        return dips
    # The density along a straight line also dips where the line leaves a curved ridge, as in a hierarchical
    # model. Climbing at right angles to the line finds such a ridge again. Every point of the line climbs,
    # because the ridge may be lowest at another place than the line is.
    direction = metric.whiten(second) - metric.whiten(first)
    across = np.repeat(direction / np.sqrt(_dot(direction, direction))[..., None], 6, axis=1)
    ridge = climb(target, metric, lines[:, :, 1:-1].reshape(targets, -1, size), across).log_density
    return ridge.reshape(targets, pairs, -1).min(axis=-1) <= floor
