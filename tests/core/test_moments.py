"""Moments under many targets: the quick way against the plain one, and both against closed forms."""

import numpy as np
import pytest

from bise_ppl.core.batches import Batches, Layout
from bise_ppl.core.columns import Columns
from bise_ppl.core.moments import factored_moments, moments
from bise_ppl.core.weights import ErrorModel, Weights, largest, normalize

SHIFTS = np.linspace(0, 0.5, 64)
DRAWS = np.random.default_rng(0).normal(size=(4000, 3))


def tilted(time=1.0):
    """Weights that move the first column of `DRAWS` by each of `SHIFTS`."""
    batches = Batches([Layout(4, 1000, time, False)])
    ratios, _ = normalize(np.outer(SHIFTS, DRAWS[:, 0]))
    return Weights.of(ratios, ErrorModel(batches, batches.of_draw, 1 / time))


@pytest.mark.parametrize("time", [1.0, 8.0])
def test_factored_weights_give_the_same_moments_and_errors(time):
    weights, columns = tilted(time), Columns(DRAWS)
    quick, plain = factored_moments(weights, columns.powers()), moments(weights, columns.powers())
    assert (np.abs(quick.means.value[:, 0] + columns.centre[0] - SHIFTS) < 4 * quick.errors[0, :, 0]).all()
    np.testing.assert_allclose(quick.errors[0, 0], 4000**-0.5, rtol=0.3)
    np.testing.assert_allclose(quick.means.value, plain.means.value, atol=1e-12)
    for field in ("variance", "errors", "independent", "unseen"):
        np.testing.assert_allclose(getattr(quick, field), getattr(plain, field), rtol=1e-4)


def test_a_wild_value_that_only_some_targets_weigh_is_left_to_the_plain_way():
    log_ratio, values = np.outer(SHIFTS, DRAWS[:, 0]), DRAWS.copy()
    log_ratio[:, 0], values[0] = np.linspace(-200, -18, 64), 1e12
    weights = Weights.of(normalize(log_ratio)[0], tilted().error_model)
    assert weights.factored[0].mixing is not None
    assert factored_moments(weights, Columns(values).powers()) is None


@pytest.mark.parametrize("length", [10, 11, 39, 41, 1003])
def test_the_largest_of_each_row_are_found_through_ties(length):
    values = np.random.default_rng(length).poisson(20, (50, length)).astype(float)
    places = largest(values, 10)
    assert all(len(set(row)) == 10 for row in places)
    np.testing.assert_array_equal(np.sort(np.take_along_axis(values, places, 1)), np.sort(values)[:, -10:])
