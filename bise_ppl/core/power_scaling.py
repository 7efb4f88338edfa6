"""Power-scaling sensitivity (Kallioinen, Paananen, Bürkner and Vehtari, 2024), for weighted draws."""

import numpy as np
from scipy.special import rel_entr, softmax

from bise_ppl.core.autocorrelation import autocorrelation_time
from bise_ppl.core.psis import psis

# These two powers give a central difference around a power of 1. They are the defaults of priorsense and of
# `arviz.psense`.
POWERS = (0.99, 1.01)


def _tail_efficiency(values: np.ndarray) -> float:
    """The relative effective size of the outer 5% of `values`, which sets how long a tail is smoothed."""
    halves = values[: len(values) // 2 * 2].reshape(2, -1, 1)
    with np.errstate(all="ignore"):
        times = autocorrelation_time(halves <= np.quantile(values, [0.05, 0.95]))
    length = 3 * np.sqrt(len(values) * (times.max() if (times > 0).all() else 1.0))
    # `psis` rounds the tail's length up and ArviZ rounds it down, which changes a sensitivity's third digit.
    # To agree with ArviZ, this returns the `r_eff` at which `psis` uses ArviZ's length.
    return float(9 * len(values) / (np.floor(length) - 0.5) ** 2)


def scaled_weights(weights: np.ndarray, log_component: np.ndarray) -> np.ndarray:
    """The draws' weights `(power, draw)` after one component of the density is raised to each of `POWERS`.

    `weights` are the positive weights before that, and `log_component` is the component's log at each draw.
    """
    changes = np.subtract(POWERS, 1)
    log_ratios = np.multiply.outer(changes, log_component)
    # Pareto smoothing is used only if the draws start with equal weights, because it treats all draws alike.
    # With unequal weights it would fit the tail to draws that carry almost no weight.
    if np.allclose(weights, weights[0], rtol=1e-6, atol=0):
        return np.exp(psis(log_ratios, _tail_efficiency(log_component))[0])
    return softmax(np.log(weights) + log_ratios, axis=1)


def _distance(first: np.ndarray, second: np.ndarray, gaps: np.ndarray) -> np.ndarray:
    """The cumulative Jensen-Shannon distance of two step functions that rise from 0 to 1, in [0, 1]."""
    middle = (first + second) / 2
    divergence = np.sum(gaps * (rel_entr(first, middle) + rel_entr(second, middle)), axis=0) / np.log(2)
    bound = np.sum(gaps * (first + second), axis=0)
    return np.sqrt(np.maximum(divergence, 0) / np.where(bound == 0, 1, bound))


def sensitivities(weights: np.ndarray, scaled: np.ndarray, values: np.ndarray, size: int) -> np.ndarray:
    """How far each quantity's distribution moves for a unit of `log2 power`, `(component, quantity)`.

    `values` is `(draw, quantity)`, and `scaled` `(component, power, draw)` holds the power-scaled `weights`.
    The distance is divided by a bound that grows with the range of the draws, so the range is cut to what
    `size` unweighted draws would span. Without that, a wide run would hide any sensitivity.
    """
    order = np.argsort(values, axis=0)
    gaps = np.diff(np.take_along_axis(values, order, axis=0).astype(float), axis=0)

    def tails(of: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rising = of[order]
        falling = rising[::-1]
        return np.cumsum(rising, axis=0)[:-1], np.cumsum(falling, axis=0)[-2::-1]

    own = tails(weights)
    gaps = np.where(np.minimum(*own) > 0.5 / size, gaps, 0)
    found = np.empty((*scaled.shape[:2], values.shape[1]))
    for at in np.ndindex(scaled.shape[:2]):
        found[at] = np.maximum(*(_distance(*pair, gaps) for pair in zip(own, tails(scaled[at]), strict=True)))
    found = np.mean(found / np.abs(np.log2(POWERS))[:, None], axis=1)
    return np.where(np.isfinite(values).all(axis=0), found, np.nan)
