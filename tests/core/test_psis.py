import numpy as np
import pytest
from scipy import stats

import bise_ppl as bise
from bise_ppl.core.psis import pareto_k


def u(n):
    return (np.arange(1, n + 1) - 0.5) / n


def z(n):
    return stats.norm.ppf(u(n))


# From R loo 2.9.0: k, the largest and the mean log weight, and 1 / Σw².
@pytest.mark.parametrize(
    ("log_ratios", "r_eff", "expected"),
    [
        (0.5 * z(4000), 1, (0.08829976, -6.58831991, -8.41932400, 3111.403)),
        (1.5 * z(4000), 1, (0.44242650, -3.92179950, -9.41521979, 488.283)),
        (3 * z(4000), 1, (0.99195629, -1.63364197, -12.62124688, 17.7226)),
        (1.5 * z(4000), 0.25, (0.47428001, -3.92292995, -9.41639403, 478.940)),
        (1.5 * z(100), 1, (0.51488192, -1.80396499, -5.66729869, 19.0809)),
        (-0.5 * np.log(u(1000)), 1, (0.49708596, -3.79749613, -7.09096150, 444.213)),
        (-1.2 * np.log(u(1000)), 1, (1.10467393, -1.13769302, -8.67388039, 8.37216)),
        (np.linspace(-10, -1, 901), 1, (-0.59035748, -4.62583761, -9.12337505, 196.896)),
    ],
)
def test_matches_r_loo(log_ratios, r_eff, expected):
    log_weights, k = bise.psis(log_ratios, r_eff)
    np.testing.assert_allclose([k, log_weights.max(), log_weights.mean()], expected[:3], atol=1e-6, rtol=0)
    assert 1 / np.exp(2 * log_weights).sum() == pytest.approx(expected[3], rel=1e-5)
    assert pareto_k(np.exp(log_ratios)[None], r_eff)[0] == pytest.approx(expected[0], abs=1e-3)


def test_constant_weights_have_no_tail():
    log_weights, k = bise.psis(np.full(400, 3.0))
    assert k == -np.inf
    np.testing.assert_allclose(log_weights, -np.log(400))


@pytest.mark.parametrize("possible", [50, 1000])
def test_impossible_draws_stay_impossible(possible):
    log_ratios = np.r_[np.full(2000 - possible, -np.inf), z(possible)]
    log_weights, _ = bise.psis(log_ratios)
    np.testing.assert_array_equal(np.isfinite(log_weights), np.isfinite(log_ratios))
    assert np.exp(log_weights).sum() == pytest.approx(1)


def test_rows_are_smoothed_one_by_one_and_the_input_is_kept():
    rows = np.stack([0.5 * z(4000), 3 * z(4000)])
    assert bise.psis(rows)[1] == pytest.approx([0.08829976, 0.99195629])
    np.testing.assert_array_equal(rows[1], 3 * z(4000))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([0, np.nan],), "NaN"),
        (([-np.inf] * 9,), "-inf"),
        (([],), "shape"),
        (([[1, 2], [3]],), "same number of draws"),
        ((z(99), 0), "r_eff"),
    ],
)
def test_bad_input_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        bise.psis(*arguments)


def test_the_verdicts_k_sees_no_tail_in_weights_of_two_values():
    assert pareto_k(np.r_[np.ones(3950), np.full(50, 3.0)][None])[0] == -np.inf
