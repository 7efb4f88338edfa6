"""The rows that flip a conclusion, against exact greedy deletion."""

import numpy as np
import pytest
from scipy import stats

import bise_ppl as bise
from problems import assert_less
from problems.deletions import Line
from problems.pooled_mean import PooledMean

PLAIN = Line.random(200, 0.2)


@pytest.fixture(scope="module")
def run():
    return PLAIN.run()


def assert_as_good_as_greedy(found, problem, score=0.0, groups=None):
    """Every step has its exact value, the last flips the exact answer, and greed is at most 2 sooner."""
    labels = found["removed"].values
    if groups is None:
        gone = [[int(name[2:-1]) for name in labels[:step]] for step in found["step"].values]
    else:
        gone = [np.flatnonzero(np.isin(groups, labels[:step])) for step in found["step"].values]
    exact = np.array([problem.slope(rows, score) for rows in gone])
    assert found["reliable"].all()
    assert_less(np.abs(found["value"] - exact), 4 * found["mcse_value"])
    assert exact[-1] < 0 < problem.slope(score=score)
    assert found["count"] == len(labels)
    assert len(labels) <= len(problem.greedy(0.0, score, groups)) + 2


def test_the_rows_that_flip_a_mean(run):
    assert_as_good_as_greedy(bise.tipping_rows(run, "b[1]", 0.0), PLAIN)


def test_the_groups_that_flip_an_interval(run):
    groups = np.array([f"site {row % 40:02}" for row in range(200)])
    found = bise.tipping_rows(run, "value", 0.0, fn=lambda draw: draw["b"][1], statistic="q2.5", folds=groups)
    assert_as_good_as_greedy(found, PLAIN, stats.norm.ppf(0.025), groups)
    assert found.attrs["unit"] == "group"


def test_outliers_that_mask_each_other():
    problem = Line.random(200, -0.1, outliers=3)
    found = bise.tipping_rows(problem.run(), "b[1]", 0.0)
    assert_as_good_as_greedy(found, problem)
    assert set(found["removed"].values) == {"y[0]", "y[1]", "y[2]"}


def test_none_is_found_within_the_share(run, capsys):
    found = bise.tipping_rows(run, "b[1]", 0.0, max_share=0.01)
    assert np.isnan(found["count"])
    assert found.sizes["step"] == 2
    bise.report(found)
    assert "200" in capsys.readouterr().out


def test_a_search_that_cannot_go_on_says_so(run):
    with pytest.warns(bise.UnreliableWarning, match="stopped after .* unreliable"):
        found = bise.tipping_rows(run, "b[1]", -0.2, max_share=0.5, transport=False)
    assert np.isnan(found["count"])
    assert not found["reliable"][-1]
    with pytest.warns(bise.UnreliableWarning, match="one value at every draw"):
        bise.tipping_rows(run, "value", 0.975, fn=lambda draw: draw["b"][1] > -1)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (("b", 0.0), {}, "2 elements"),
        (("c", 0.0), {}, "Unknown site 'c'"),
        (("b[1]", "0"), {}, "one finite number"),
        (("b[1]", 0.0), {"statistic": "median"}, "q50"),
        (("b[1]", 0.0), {"statistic": "q100"}, "Unknown statistic"),
        (("b[1]", 0.0), {"max_share": 10}, "max_share"),
        (("b[1]", 0.0), {"folds": [1, 2]}, "label for each row"),
    ],
)
def test_bad_input(run, arguments, options, message):
    with pytest.raises(bise.BiseError, match=message):
        bise.tipping_rows(run, *arguments, **options)


def test_a_normal_posterior_is_not_taken_for_heavy_tailed_where_weights_barely_reach_it():
    truth, halves = PooledMean.sound(), np.arange(12) % 2 == 0
    found = bise.tipping_rows(truth.run(), "effect", 0.0, folds=halves, transport=False, probe=False)
    assert found["reliable"].all()
    exact = truth.mean(without=halves == found["removed"].item())
    assert abs(found["value"].item() - exact) < 4 * found["mcse_value"].item() < 0.04
    assert bise.plot_sweep(found).get_legend().get_title().get_text() == "not probed"
