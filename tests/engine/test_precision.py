"""`mcse` and `threshold` ask for more draws, and `update` for a number of them."""

import numpy as np
import pytest
from scipy import stats

import bise_ppl as bise
from problems import assert_less, assert_matches, borrowing, diagnostic, normal_run, stat


def test_a_probability_gets_the_precision_that_settles_it():
    result = bise.expect(normal_run(), lambda draw: draw["x"] > 0, {"loc": 1.94}, mcse=0.0003)
    assert_matches(result, "value", stats.norm.cdf(1.94), within=0.0003)
    assert stat(result, "value") + 3 * stat(result, "value", "mcse_mean") < 0.975


def test_only_the_targets_that_miss_it_get_more_draws():
    study = bise.sweep(normal_run(), {"loc": [0.0, 1.0]}, mcse={"x": 0.02}, base={}, groups="posterior")
    assert diagnostic(study, "route").tolist() == ["weights", "moment_match"]
    assert_matches(study, "x", [0.0, 1.0], within=0.02)
    shift, error = (stat(study, "x", name, "shift")[1] for name in ("shift", "mcse_shift"))
    assert_less(abs(shift - 1.0), 4 * error)
    assert study["posterior"]["x"].shape == (2, 4, 1000)


def test_chains_give_the_precision_too():
    result = bise.reweight(normal_run(), {"loc": 3.0}, mcse=0.005, transport="always")
    assert diagnostic(result, "route") == "transport"
    assert_matches(result, "x", 3.0, within=0.005)


@pytest.mark.parametrize(("options", "mcse"), [({"transport": False}, 0.004), ({}, 1e-5)])
def test_a_precision_out_of_reach_says_what_it_would_take(options, mcse):
    with pytest.warns(
        bise.UnreliableWarning, match=r"\(0\.01\d+ for 'x', where .* would take about"
    ) as caught:
        result = bise.reweight(normal_run(), mcse=mcse, **options)
    assert diagnostic(result, "faults") == "imprecise"
    needed = float(str(caught[0].message).split("about ")[1].split()[0].replace(",", ""))
    assert needed == pytest.approx(mcse**-2, rel=0.3)


def test_a_threshold_spends_draws_on_the_close_decisions_alone():
    estimates = np.array([-1.0, 0.5, 1.0, 2.02, 2.066, 2.11, 3.0, 4.0, 5.0, 6.0])
    run, truth = borrowing.one_estimate_run(), borrowing.effect_posterior(estimates).sf(0.0)
    trials = bise.expect(run, borrowing.is_positive, datasets={"estimate": estimates}, threshold=0.975)
    assert_matches(trials, "value", truth, within=0.03)
    assert ((diagnostic(trials, "ess") > 5000) == (np.abs(truth - 0.975) < 0.005)).all()
    assert ((stat(trials, "value") > 0.975) == (truth > 0.975))[[3, 5]].all()


def test_update_makes_the_draws_asked_for():
    for asked, made in ((100, 128), (10_000, 10_016)):
        run = bise.update(normal_run(), {"loc": 3.0}, num_draws=asked)
        assert run.size == made
    assert_matches(bise.reweight(run), "x", 3.0, within=0.02)
