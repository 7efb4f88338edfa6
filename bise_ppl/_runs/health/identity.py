"""Tests that draws are their model's. If they are not, the weights look fine and every answer is wrong."""

from collections.abc import Callable

import numpy as np
from scipy.special import stdtrit

from bise_ppl import _thresholds as thresholds
from bise_ppl._runs.adapters.recording import LastState
from bise_ppl.core import fisher
from bise_ppl.core.batches import Batches, Layout

# A function from unconstrained points to their log densities and gradients. Its second argument gives, for
# each point, the index of the draw that supplies the sites which are held fixed, such as discrete ones.
LogDensity = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]

# The log density is evaluated at this many slightly moved copies of a point. Its range over them measures the
# rounding error at that point.
_JITTERS = 7


def energy_differs(
    state: LastState,
    position: np.ndarray,
    gradient: np.ndarray | None,
    scale: np.ndarray,
    log_density: LogDensity,
) -> bool:
    """Whether the model now gives another energy or gradient at the chains' ends than the sampler recorded.

    At least half of the chains must differ. The allowance for rounding is measured by moving each `position`
    a few units in its last floating-point place. Gradients are compared after multiplying by `scale`, the sd
    of each coordinate.
    """
    epsilon = float(np.finfo(state.energy.dtype).eps)
    jitter = np.random.default_rng(0).integers(-2, 3, (_JITTERS, *position.shape)) * epsilon
    points = np.concatenate([position[None], position * (1 + jitter)])
    log_p, scaled_gradient = log_density(
        points.reshape(-1, position.shape[1]), np.zeros(points[..., 0].size, int)
    )
    log_p, scaled_gradient = log_p.reshape(points.shape[:2]), scaled_gradient.reshape(points.shape) * scale
    with np.errstate(invalid="ignore"):
        allowed = 1e-3 + 200 * epsilon * np.abs(state.energy) + 4 * np.ptp(log_p, axis=0)
        differs = ~(np.abs(log_p[0] + state.energy) <= allowed) & np.isfinite(state.energy)
        if gradient is not None:
            allowed = 0.02 + 1e-3 * np.abs(scaled_gradient[0]) + 4 * np.ptp(scaled_gradient, axis=0)
            differs |= (np.abs(scaled_gradient[0] + gradient * scale) > allowed).any(axis=1)
    return bool(differs.mean() >= 0.5)


def _deviation(terms: np.ndarray, batches: Batches) -> np.ndarray:
    """How many standard errors each column's mean is from zero."""
    order = np.argsort(batches.of_draw, kind="stable")
    sums = batches.sum(terms[order].T, batches.of_draw[order])
    return sums.sum(axis=0) / np.maximum(batches.error(sums), 1e-3 * len(terms))


def score_differs(points: np.ndarray, rows: np.ndarray, layout: Layout, log_density: LogDensity) -> bool:
    """The score test: whether the log density's gradient shows that `points` are not from the posterior.

    `points` are the unconstrained draws at the indices `rows` of a run, and `layout` gives their chains.
    Under the posterior the gradient `g` at a point `u` has mean 0, and `(u - E u) g` has mean -1. Those
    identities do not hold for a density with a jump or a hidden bound. So a failure must be confirmed by a
    test that holds for any density: a Metropolis move and its inverse are accepted equally often.
    """
    log_p, gradient = log_density(points, rows)
    if np.mean(~(log_p > -np.inf)) > 0.01:
        return True
    metric, batches = fisher.of_points(points[None]), Batches([layout])
    free, white = metric.moving, metric.whiten(points[None])[0]
    score = np.nan_to_num(metric.force(gradient[None])[0], posinf=0, neginf=0) * free
    stretch = (white * score + 1) * free
    terms = np.concatenate(
        [score, score.sum(axis=1, keepdims=True), stretch, stretch.sum(axis=1, keepdims=True)], 1
    )
    deviation = np.abs(_deviation(terms, batches))
    worst = int(deviation.argmax())
    if deviation[worst] < -stdtrit(batches.count / 2, thresholds.SCORE_FALSE_ALARM / terms.shape[1]):
        return False

    # To confirm the failure, the points are shifted or stretched by 0.3 sds in both directions, along the
    # coordinate whose statistic was the worst.
    scaled, column = divmod(worst, len(free) + 1)
    along = (free if column == len(free) else np.arange(len(free)) == column) * 1.0
    along *= 0.3 / np.linalg.norm(along)
    accepted = []
    for step in (along, -along):
        shift = white * np.expm1(step / 2) if scaled else np.broadcast_to(step, white.shape)
        moved = points + metric.step(shift[None])[0]
        with np.errstate(invalid="ignore"):
            gain = log_density(moved, rows)[0] - log_p + scaled * step.sum() / 2
        accepted.append(np.nan_to_num(np.exp(np.minimum(gain, 0))))
    return bool(
        np.abs(_deviation((accepted[0] - accepted[1])[:, None], batches)) > thresholds.SCORE_CONFIRMED
    )
