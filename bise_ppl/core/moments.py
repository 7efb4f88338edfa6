"""Means and variances of many quantities under many targets, with their errors."""

from typing import NamedTuple

import numpy as np

from bise_ppl.core.weights import Estimate, Weights

# The low-rank form of the weights is used only if it gives every moment to within this fraction of the
# moment's standard error, which adds a millionth to the mean squared error.
_TOLERANCE = 1e-3


class Moments(NamedTuple):
    """Means and variances `(target, quantity)`, with three measures of their error.

    Each measure has a leading axis of two, for the mean and the variance. `errors` are the standard errors by
    batch means, and `independent` those that independent draws would have. `unseen` is how far the target's
    mass beyond the draws may move the estimate.
    """

    means: Estimate
    variance: np.ndarray
    errors: np.ndarray
    independent: np.ndarray
    unseen: np.ndarray


def _moments(
    means: Estimate, squares: np.ndarray, errors: np.ndarray, unseen: np.ndarray, sums: list[np.ndarray]
) -> Moments:
    """Assemble `Moments`. `sums` holds the sums of the values' powers 0 to 4, under the squared weights."""
    (s0, s1, s2, s3, s4), mean = sums, means.value
    variance = np.maximum(squares - np.square(mean), 0)
    second = s2 - mean * (2 * s1 - mean * s0)
    fourth = s4 - mean * (4 * s3 - mean * (6 * s2 - mean * (4 * s1 - mean * s0)))
    independent = np.sqrt([second, fourth - variance * (2 * second - variance * s0)])
    return Moments(means, variance, errors, independent, unseen)


def moments(weights: Weights, powers: np.ndarray) -> Moments:
    """The weighted moments, from the first four `powers` of the values, `(draw, power * quantity)`."""
    size = powers.shape[1] // 4
    both = weights.means(powers[:, : 2 * size])
    error_terms = both.error_terms
    means = Estimate(both.value[:, :size], error_terms[..., :size])
    error_terms[..., size:] -= 2 * means.value * means.error_terms
    errors, unseen = (
        np.stack(np.split(each, 2, axis=1)) for each in (weights.batch_error(error_terms), error_terms[-1])
    )
    sums = [weights.sum_of_squares[:, None], *np.split(weights.squares @ powers, 4, axis=1)]
    return _moments(means, both.value[:, size:], errors, unseen, sums)


def own_moments(weights: Weights, values: np.ndarray) -> Moments:
    """Like `moments`, where each target has draws of its own. `values` is `(target, quantity, draw)`."""
    squared, size = np.square(values), values.shape[1]

    def means_of(powers: np.ndarray) -> Estimate:
        terms = (powers * weights.values[:, None]).reshape(-1, powers.shape[2])
        error_terms = weights.error_model.sum(terms).reshape(-1, len(powers), size)
        mean = error_terms.sum(axis=0)
        error_terms -= weights.mass[..., None] * mean
        beyond = np.take_along_axis(powers, weights.heaviest[:, None], axis=2).mean(axis=2)
        error_terms[-1] = weights.unseen[:, None] * (beyond - mean)
        return Estimate(mean, error_terms)

    means, squares = means_of(values), means_of(squared)
    variance_terms = squares.error_terms - 2 * means.value * means.error_terms
    errors = np.stack([weights.batch_error(means.error_terms), weights.batch_error(variance_terms)])
    unseen = np.stack([means.error_terms[-1], variance_terms[-1]])
    powers = values, squared, values * squared, np.square(squared)
    sums = [(power @ weights.squares[..., None])[..., 0] for power in powers]
    return _moments(means, squares.value, errors, unseen, [weights.sum_of_squares[:, None], *sums])


def factored_moments(weights: Weights, powers: np.ndarray) -> Moments | None:
    """Like `moments`, but from a low-rank form of the weights, which is far quicker for many targets.

    Each target's error terms are never formed, so the means have only the last one, for unseen mass. The
    result is None if the weights have no accurate low-rank form, or inherit errors from the runs' constants.
    """
    factored, model, size = weights.factored[0], weights.error_model, powers.shape[1] // 4
    if factored.mixing is None or model.constants is not None:
        return None
    values, basis = powers[:, : 2 * size], factored.basis.T
    both = weights.values @ values
    mean, squares = np.split(both, 2, axis=1)

    # `parts` holds each batch's sums of the values' powers 0 to 2 under each basis weight, with the shape
    # `(batch, quantity, sum)`.
    summed = model.dot(basis, values)[:-1]
    mass = np.broadcast_to(model.sum(basis)[:-1, :, None], (*summed.shape[:2], size))
    parts = np.concatenate([mass, *np.split(summed, 2, axis=2)], axis=1).swapaxes(1, 2)

    def error(*by_power: np.ndarray) -> np.ndarray:
        """The standard error of the mean of a polynomial with coefficients `(target, quantity)`."""
        mixing = np.concatenate([each.T[:, None] * factored.mixing for each in by_power], axis=1)
        return model.batches.error_of_combinations(parts[..., : mixing.shape[1]], mixing).T

    one = np.ones_like(mean)
    errors = np.stack([error(-mean, one), error(2 * mean**2 - squares, -2 * mean, one)])
    # One extreme value can magnify a tiny error in its low-rank weight. So the low-rank moments are checked
    # against the exact moments, and are not used if they differ.
    if not (np.abs(factored.mixing.T @ summed.sum(axis=0) - both) <= _TOLERANCE * np.hstack([*errors])).all():
        return None
    unseen = np.stack(
        np.split(weights.unseen[:, None] * (values[weights.heaviest].mean(axis=1) - both), 2, 1)
    )
    unseen[1] -= 2 * mean * unseen[0]
    under_squares = weights.factored[1].through(lambda basis: powers.T @ basis).T
    sums = [weights.sum_of_squares[:, None], *np.split(under_squares, 4, axis=1)]
    return _moments(Estimate(mean, unseen[:1]), squares, errors * weights.widening[:, None], unseen, sums)
