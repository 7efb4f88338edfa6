"""How posterior means respond to a small change of the density: `d E[f] = Cov(f, d log p) + E[d f]`."""

import numpy as np

from bise_ppl.core.mixture import Means, Weights

STATISTICS = ("derivative", "mcse_derivative", "standardized", "mcse_standardized")
# Working arrays stay near the cache.
_CHUNK_BYTES = 2**26


def _weighed(weights: Weights, values: np.ndarray) -> np.ndarray:
    """`values` `(draw, column)` in float64. A draw without weight may hold anything, so it gets zero."""
    return np.where(weights.values.T > 0, values, np.zeros(1))


def _centred(weights: Weights, values: np.ndarray) -> np.ndarray:
    # Taking off one draw first leaves a constant column at exactly zero.
    centred = _weighed(weights, values)
    centred -= centred[weights.values.argmax()].copy()
    centred -= weights.values @ centred
    return centred


def covariance(weights: Weights, scores: np.ndarray, values: np.ndarray) -> Means:
    """`Weights.means` of every product of two centred columns, `(score, value)`, without forming them."""
    mixture, rows = weights.mixture, weights.values * scores.T
    error_terms = mixture.batches.dot(rows, values, mixture.batch)
    mean = error_terms.sum(axis=0)
    error_terms -= weights.mass[..., None] * mean
    if weights.method == "mixture" and len(mixture.runs) > 1:
        for log_z_error_terms, part in zip(mixture.log_z_error_terms.T, mixture.parts, strict=True):
            error_terms += np.multiply.outer(
                log_z_error_terms, (rows * part) @ values - (weights.values @ part) * mean
            )
    return Means(mean, error_terms)


def _respond(
    weights: Weights, scores: np.ndarray, values: np.ndarray, variance: Means, direct: np.ndarray | None
) -> np.ndarray:
    slope = covariance(weights, scores, values)
    if direct is not None:
        own = weights.means(_weighed(weights, direct.reshape(len(direct), -1)))
        slope.value += own.value.reshape(slope.value.shape)
        slope.error_terms += own.error_terms.reshape(slope.error_terms.shape)
    error = weights.error(slope.error_terms[:, None])[0]
    # The sd that standardises is an estimate too, from the same draws.
    slope.error_terms -= slope.value * (variance.error_terms / (2 * variance.value))
    sd = np.sqrt(np.where(variance.value > 0, variance.value, np.nan))
    return np.stack(
        [slope.value, error, slope.value / sd, weights.error(slope.error_terms[:, None])[0] / sd], 1
    )


def responses(
    weights: Weights, scores: np.ndarray, values: np.ndarray, direct: np.ndarray | None, memory: float
) -> np.ndarray:
    """`STATISTICS` as `(change, statistic, quantity)` under one target, for a unit of each change.

    `scores` `(draw, change)` are the slopes of the log density, and `direct` `(draw, change, quantity)` those
    of the quantities `values` `(draw, quantity)`, where they have any.
    """
    (draws, changes), size = scores.shape, values.shape[1]
    cells = min(_CHUNK_BYTES, memory / 8) / 32
    wide = int(np.clip(cells / draws, 1, size))
    tall = max(1, int(cells / (draws + wide * (weights.mixture.batches.count if direct is None else draws))))
    found = np.empty((changes, len(STATISTICS), size))
    with np.errstate(all="ignore"):
        for columns in (slice(start, start + wide) for start in range(0, size, wide)):
            centred = _centred(weights, values[:, columns])
            variance = weights.means(np.square(centred))
            for rows in (slice(start, start + tall) for start in range(0, changes, tall)):
                part = None if direct is None else direct[:, rows, columns]
                found[rows, :, columns] = _respond(
                    weights, _centred(weights, scores[:, rows]), centred, variance, part
                )
    return found
