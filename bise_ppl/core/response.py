"""How posterior means respond to a small change of the density: `d E[f] = Cov(f, d log p) + E[d f]`."""

import numpy as np

from bise_ppl.core.weights import Estimate, Weights

STATISTICS = ("derivative", "mcse_derivative", "standardized", "mcse_standardized")
# The working arrays hold about this many bytes. The value is a judgement, which trades fewer calls against
# less memory.
_CHUNK_BYTES = 2**26


def _weighed(weights: Weights, values: np.ndarray) -> np.ndarray:
    """`values` `(draw, column)` in float64. A draw without weight may hold anything, so it gets zero."""
    return np.where(weights.values.T > 0, values, np.zeros(1))


def _centred(weights: Weights, values: np.ndarray) -> np.ndarray:
    # Subtracting one draw's value before the mean leaves a constant column at exactly zero, with no rounding.
    centred = _weighed(weights, values)
    centred -= centred[weights.values.argmax()].copy()
    centred -= weights.values @ centred
    return centred


def _respond(
    weights: Weights, scores: np.ndarray, values: np.ndarray, variance: Estimate, direct: np.ndarray | None
) -> np.ndarray:
    """The `STATISTICS`. `scores` and `values` are centred, so the mean of a product is a covariance."""
    covariance = weights.means(values, scores.T)
    slope, error_terms = covariance.value, covariance.error_terms
    if direct is not None:
        own = weights.means(_weighed(weights, direct.reshape(len(direct), -1)))
        slope += own.value.reshape(slope.shape)
        error_terms += own.error_terms.reshape(error_terms.shape)
    error = weights.error(error_terms[:, None])[0]
    # The sd that standardises the derivative is estimated from the same draws, so its error terms are
    # included by the delta method.
    error_terms -= slope * (variance.error_terms / (2 * variance.value))
    sd = np.sqrt(np.where(variance.value > 0, variance.value, np.nan))
    return np.stack([slope, error, slope / sd, weights.error(error_terms[:, None])[0] / sd], 1)


def responses(
    weights: Weights, scores: np.ndarray, values: np.ndarray, direct: np.ndarray | None, memory: float
) -> np.ndarray:
    """The derivatives of one target's means with respect to each change, as `(change, statistic, quantity)`.

    The statistics are `STATISTICS`. `scores` `(draw, change)` are the derivatives of the log density.
    `direct` `(draw, change, quantity)` are those of the quantities' `values` `(draw, quantity)`, or None if
    the changes do not affect the values themselves.
    """
    (draws, changes), size = scores.shape, values.shape[1]
    cells = min(_CHUNK_BYTES, memory / 8) / 32
    wide = int(np.clip(cells / draws, 1, size))
    tall = max(
        1, int(cells / (draws + wide * (weights.error_model.batches.count if direct is None else draws)))
    )
    statistics = np.empty((changes, len(STATISTICS), size))
    with np.errstate(all="ignore"):
        for columns in (slice(start, start + wide) for start in range(0, size, wide)):
            centred = _centred(weights, values[:, columns])
            variance = weights.means(np.square(centred))
            for rows in (slice(start, start + tall) for start in range(0, changes, tall)):
                part = None if direct is None else direct[:, rows, columns]
                statistics[rows, :, columns] = _respond(
                    weights, _centred(weights, scores[:, rows]), centred, variance, part
                )
    return statistics
