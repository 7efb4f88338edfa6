"""Autocorrelation times, and the effective sizes that rest on them."""

import numpy as np
import pytest
from numpyro.diagnostics import effective_sample_size
from scipy.stats import norm, rankdata

from bise_ppl.core import chains
from bise_ppl.core.autocorrelation import autocorrelation_time
from bise_ppl.core.ranks import normal_scores
from problems import ar1


@pytest.mark.parametrize("correlation", [-0.3, 0.0, 0.8])
def test_an_autoregression_has_its_exact_time(correlation):
    times = autocorrelation_time(ar1(correlation, (4, 50_000, 2)))
    np.testing.assert_allclose(times, (1 + correlation) / (1 - correlation), rtol=0.06)


@pytest.mark.parametrize("shape", [(1, 101), (3, 2, 2), (4, 5, 3), (64, 24, 2, 2)])
def test_the_time_is_numpyros_where_every_chain_moves(shape):
    draws = ar1(0.6, shape)
    np.testing.assert_allclose(
        autocorrelation_time(draws), shape[0] * shape[1] / effective_sample_size(draws)
    )


def test_normal_scores_are_those_of_scipys_ranks_with_ties_too():
    draws = ar1(0.5, (3, 50, 3))
    draws[..., 1], draws[..., 2] = draws[..., 1].round(), 7.0
    ranks = rankdata(draws.reshape(150, 3), axis=0).reshape(draws.shape)
    np.testing.assert_allclose(normal_scores(draws), norm.ppf((ranks - 3 / 8) / (150 + 1 / 4)))


def test_a_chain_that_stands_still_does_not_hide_how_slow_the_others_are():
    draws = ar1(0.9, (32, 400, 1))
    # At the median its normal score is exactly 0, so rounding does not make it seem to move.
    draws[0] = np.median(draws[1:])
    # The exact time of the others is 19.
    assert chains.mixing([draws]).longest_time > 15
    assert chains.least_ess(draws.swapaxes(0, 1)[None]) < draws.size / 15


def test_chains_that_never_leave_their_modes_are_worth_one_draw_each_at_most():
    labels = np.broadcast_to(np.arange(32)[:, None] % 2, (100, 32, 1))
    assert chains.least_ess(labels[None]) < 1.1 * 32
