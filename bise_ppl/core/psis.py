"""Pareto smoothing and the tail shape k (Vehtari, Simpson, Gelman, Yao and Gabry, 2024)."""

import math

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import logsumexp, softmax

from bise_ppl._errors import BiseError
from bise_ppl._thresholds import FINITE_K, SHORTEST_UPPER_TAIL, STEP_IN_TAIL, USABLE_K

# As in the R package loo, a tail of fewer draws than this is not fitted.
SHORTEST_TAIL = 5
# Weights whose relative difference is under this count as tied, and say nothing about the tail. Rounding
# alone can cause such a difference, if the log density is about 10,000 and is computed in float32.
TIE = 1e-3
# Weights whose relative difference is under this count as one value that was computed twice. Each float32
# operation has a relative error of about 1e-7.
_SAME = 1e-5


def tail_length(count: int, r_eff: float) -> int:
    """How many of the largest weights make the tail, by the rule of Vehtari et al."""
    return math.ceil(min(0.2 * count, 3 * math.sqrt(count / r_eff)))


def fit_pareto(excess: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The generalised Pareto shape and scale of each sorted row of `excess`, by Zhang and Stephens (2009).

    The shape has a weak prior. Only the last `counts` values of each row are fitted, and those before them
    must be 0.
    """
    length, points = excess.shape[1], 30 + math.isqrt(excess.shape[1])
    quartile = excess[np.arange(len(excess)), length - counts + (counts + 2) // 4 - 1, None]
    counts = counts[:, None].astype(excess.dtype)

    def shape_at(theta: np.ndarray) -> np.ndarray:
        return np.log1p(-theta[:, None] * excess).sum(axis=1, keepdims=True) / counts

    with np.errstate(all="ignore"):
        # Zhang and Stephens estimate θ = -k / σ by its mean over a grid, weighted by the profile likelihood.
        steps = 1 - np.sqrt(points / np.arange(0.5, points, dtype=excess.dtype))
        theta = 1 / excess[:, -1:] + steps / (3 * quartile)
        shapes = np.hstack([shape_at(column) for column in theta.T])
        best = np.sum(theta * softmax(counts * (np.log(-theta / shapes) - shapes - 1), axis=1), axis=1)
        shape = shape_at(best)
        # The weak prior of Vehtari et al. shrinks k towards 0.5, with the weight of ten draws.
        shrunk = np.where(np.isnan(shape), np.inf, (counts * shape + 5) / (counts + 10))
        return shrunk[:, 0], -shape[:, 0] / best


def pareto_k(values: np.ndarray, r_eff: float = 1.0) -> np.ndarray:
    """The tail shape of each row of non-negative `values`.

    Where much of a tail is tied with its cutoff, as with discrete or nearly constant weights, only the values
    above the tie are fitted. A tail with few distinct values has `k = -inf`, unless a lone draw dominates it.
    A tail that is too short to fit has `k = inf`.
    """
    length = tail_length(values.shape[1], r_eff)
    if length < SHORTEST_TAIL:
        return np.full(len(values), np.inf)
    tail = np.sort(np.partition(values, -length - 1, axis=1)[:, -length - 1 :], axis=1)
    excess, largest = tail[:, 1:] - tail[:, :1], tail[:, -1]
    above = excess > TIE * tail[:, :1]
    few_values = np.count_nonzero(np.diff(tail, axis=1) > _SAME * tail[:, 1:], axis=1) < length / 10
    # The fit places its grid by the tail's first quartile, so it fails where a fifth or more of the tail is
    # tied with the cutoff. Such a tail is fitted only above the tie.
    is_tied = few_values | (above.mean(axis=1) < 0.8)
    counts = np.where(is_tied, above.sum(axis=1), length)
    excess[is_tied[:, None] & ~above] = 0.0

    least = excess[np.arange(len(excess)), length - np.maximum(counts, 1)]
    is_flat = is_tied & (few_values | (counts < SHORTEST_TAIL) | (excess[:, -1] - least <= TIE * largest))
    # A tail does not count as flat, however tied the rest of it is, if only a few draws reach the largest
    # value and that value's square is over a tenth of the sum of squares.
    rare = is_flat & (np.count_nonzero(tail >= (1 - TIE) * largest[:, None], axis=1) < SHORTEST_TAIL)
    is_flat[rare] = largest[rare] ** 2 <= 0.1 * np.einsum("rd,rd->r", values[rare], values[rare])

    shape, fitted = np.where(is_flat, -np.inf, np.inf), ~is_flat & (counts >= SHORTEST_TAIL)
    shape[fitted] = _shape_of(excess[fitted], counts[fitted])

    # Where values fall in two groups, as over two modes, the step between the groups passes for a heavy tail.
    # If the step lies in the lower part of the tail, the top quarter alone shows the true shape.
    quarter, doubtful = length // 4, np.flatnonzero(fitted & (shape > USABLE_K))
    if quarter >= SHORTEST_UPPER_TAIL and len(doubtful):
        top = tail[doubtful, -quarter - 1 :]
        upper = _shape_of(top[:, 1:] - top[:, :1], np.full(len(top), quarter))
        has_step = (upper < FINITE_K) & (upper + STEP_IN_TAIL < shape[doubtful])
        shape[doubtful[has_step]] = upper[has_step]
    return shape


def _shape_of(excess: np.ndarray, counts: np.ndarray) -> np.ndarray:
    # The verdict needs two digits of k, and the fit's many logarithms are much faster in float32.
    with np.errstate(all="ignore"):
        scaled = (excess / excess[:, -1:]).astype(np.float32)
    return fit_pareto(scaled, counts)[0]


def _smooth(log_weights: np.ndarray, r_eff: float) -> tuple[np.ndarray, float]:
    smoothed = log_weights - log_weights.max()
    length, shape = tail_length(len(smoothed), r_eff), np.inf
    order = np.argsort(smoothed, kind="stable")
    tail = order[len(order) - length :]
    if length >= SHORTEST_TAIL and smoothed[tail[0]] == 0:
        shape = -np.inf
    elif length >= SHORTEST_TAIL:
        cutoff = np.exp(smoothed[order[-length - 1]])
        (shape,), (scale,) = fit_pareto(np.exp(smoothed[None, tail]) - cutoff, np.array([length]))
        if np.isfinite(shape):
            levels = (np.arange(length) + 0.5) / length
            quantiles = cutoff + scale * np.expm1(-shape * np.log1p(-levels)) / shape
            log_quantiles = np.log(quantiles)
            capped, impossible = np.minimum(log_quantiles, 0), smoothed[tail] == -np.inf
            smoothed[tail] = np.where(impossible, -np.inf, capped)
    return smoothed - logsumexp(smoothed), shape


def psis(log_weights: ArrayLike, r_eff: float = 1.0) -> tuple[np.ndarray, np.ndarray]:
    """Pareto-smooth importance weights, as the R package loo does.

    Parameters
    ----------
    log_weights
        Log ratios, up to a constant, with draws on the last axis. `-inf` marks an impossible draw.
    r_eff
        The draws' effective sample size over their number.

    Returns
    -------
    log_weights
        Smoothed and normalised. Impossible draws stay at `-inf`.
    k
        The tail shape: `-inf` for a constant tail, `inf` where there are too few draws to fit one.

    Examples
    --------
    >>> log_weights, k = psis(-0.5 * np.log((np.arange(1000) + 0.5) / 1000))
    >>> print(f"{k:.2f} {np.exp(log_weights).sum():.2f}")
    0.50 1.00
    """
    try:
        values = np.asarray(log_weights)
    except ValueError as error:
        raise BiseError("log_weights must be an array, with the same number of draws in each row.") from error
    if values.dtype.kind not in "fiu":
        raise BiseError(f"log_weights must be an array of real numbers, not of type {values.dtype}.")
    values = values.astype(float)
    if values.ndim == 0 or values.size == 0:
        raise BiseError(f"log_weights needs draws on its last axis, but has shape {values.shape}.")
    if not (values < np.inf).all():
        raise BiseError("log_weights holds NaN or +inf. Mark an impossible draw with -inf.")
    if (values.max(axis=-1) == -np.inf).any():
        raise BiseError("Every one of log_weights is -inf, so no draw is left to weigh.")
    if np.ndim(r_eff) or np.asarray(r_eff).dtype.kind not in "fiu" or not 0 < r_eff < np.inf:
        raise BiseError(f"r_eff must be a positive number, not {r_eff!r}.")
    rows, shapes = zip(*(_smooth(row, r_eff) for row in values.reshape(-1, values.shape[-1])), strict=True)
    return np.reshape(rows, values.shape), np.reshape(shapes, values.shape[:-1])[()]
