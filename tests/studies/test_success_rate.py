"""A design's error rates, against exact ones."""

import numpy as np
import pytest
import xarray as xr
from scipy import stats

import bise_ppl as bise
from problems import assert_less, borrowing, diagnostic, stat

EFFECTS = np.array([0.0, 2.5])
# The estimate at which the posterior probability of a positive effect is 0.975.
CRITICAL = stats.norm.ppf(0.975) * np.sqrt(1 + borrowing.PRIOR_SD**2) / borrowing.PRIOR_SD


@pytest.fixture(scope="module")
def trials():
    """Estimates are rounded, so many of them are equal. Those from 2.1 up succeed."""
    estimates = np.round(EFFECTS[:, None] + np.random.default_rng(0).normal(size=(2, 4000)), 1)
    estimates += 0.0  # Rounding leaves some of them at -0.0.
    stack = xr.DataArray(estimates, {"true_effect": EFFECTS}, ("true_effect", "replicate"))

    def fn(draw):
        return {"positive": draw["effect"] > 0, "effect": draw["effect"]}

    options = {"datasets": {"estimate": stack}, "threshold": {"positive": 0.975}, "ci_prob": 0.95}
    return estimates, bise.expect(borrowing.one_estimate_run(), fn, **options)


def test_the_type_one_error_and_the_power(trials):
    estimates, result = trials
    found = bise.success_rate(result, "positive", 0.975)
    assert found["rate"].dims == ("true_effect",)
    assert found["reliable"].all()
    np.testing.assert_array_equal(found["rate"], (estimates > CRITICAL).mean(axis=1))
    assert_less(np.abs(found["rate"] - stats.norm.sf(2.05 - EFFECTS)), 4 * found["mcse_rate"])
    assert_less(found["mcse_rate"].values, [0.003, 0.012])
    # The same rule, as the lower end of an interval.
    by_interval = bise.success_rate(result, "effect", 0.0, statistic="q2.5")
    assert_less(np.abs(by_interval["rate"] - found["rate"]), 4 * by_interval["mcse_rate"])
    assert bise.success_rate(result, "positive", 0.975, dim=["true_effect", "replicate"])["count"] == 8000


def test_equal_data_sets_are_solved_once(trials):
    estimates, result = trials
    assert len(np.unique(stat(result, "effect"))) == len(np.unique(estimates))
    assert diagnostic(result, "reliable").all()


def test_unreliable_targets_bound_the_rate_or_spoil_it(trials):
    result = trials[1].copy(deep=True)
    sound = bise.success_rate(result, "positive", 0.975)
    diagnostic(result, "reliable")[0, :4] = False
    diagnostic(result, "probed")[0, 9] = False
    diagnostic(result, "reliable")[1, :400] = False
    with pytest.warns(bise.UnreliableWarning, match="1 of 2 rates are unreliable: 400 of 4,000 targets"):
        found = bise.success_rate(result, "positive", 0.975)
    assert found["reliable"].values.tolist() == [True, False]
    assert found["probed"].values.tolist() == [False, True]
    np.testing.assert_allclose(found["upper"] - found["lower"], [0.001, 0.1])
    assert ((found["lower"] <= sound["rate"]) & (sound["rate"] <= found["upper"])).all()
    assert_less(sound["mcse_rate"], found["mcse_rate"])


def test_it_is_reported_and_stored(trials, tmp_path, capsys):
    found = bise.success_rate(trials[1], "positive", 0.975)
    bise.save(found, tmp_path / "rates.nc")
    bise.report(bise.load(tmp_path / "rates.nc"))
    assert "0.975" in capsys.readouterr().out


def test_a_page_leaves_out_a_figure_of_too_many_curves(trials, tmp_path):
    found = bise.success_rate(trials[1], "positive", 0.975).expand_dims(design=list("abcdefghijkl"))
    bise.report(found, path=tmp_path / "rates.html")
    assert "<figure" not in (tmp_path / "rates.html").read_text()
    bise.report(found.isel(design=[0, 1]), path=tmp_path / "rates.html")
    assert "<figure" in (tmp_path / "rates.html").read_text()


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (("positive", "high"), {}, "threshold must be"),
        (("postive", 0.5), {}, "Did you mean 'positive'"),
        (("positive", 0.5), {"dim": "replicates"}, "Did you mean 'replicate'"),
        (("positive", 0.5), {"statistic": "median"}, "It is called 'q50'"),
        (("positive", 0.5), {"statistic": "shift"}, "Unknown statistic"),
    ],
)
def test_bad_input_is_named(trials, arguments, options, message):
    with pytest.raises(bise.BiseError, match=message):
        bise.success_rate(trials[1], *arguments, **options)
