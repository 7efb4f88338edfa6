"""The public `evidence`, at a run's own model and at others."""

import numpy as np
import pytest

import bise_ppl as bise
from problems import SIGMA, Schools, Y, assert_less, eight_schools, sleep


def assert_evidence(result, truth, within):
    assert result["reliable"], result["reason"].item()
    assert_less(result["mcse_log_evidence"].item(), within)
    assert_less(abs(result["log_evidence"].item() - truth), 4 * result["mcse_log_evidence"].item())


def test_the_sleep_datas_bayes_factor(capsys):
    one, other = (bise.evidence(sleep.run(model)) for model in (sleep.effect, sleep.no_effect))
    error = np.hypot(one["mcse_log_evidence"], other["mcse_log_evidence"])
    assert_less(error, 0.01)
    assert_less(abs(one["log_evidence"] - other["log_evidence"] - np.log(sleep.BAYES_FACTOR)), 4 * error)
    assert "'log_sigma' is improper" in one["note"].item()
    bise.report(one)
    assert "improper" in capsys.readouterr().out


@pytest.mark.parametrize(("tau_scale", "shift"), [(5.0, 0), (1.0, 0), (5.0, 40)])
def test_a_target_near_or_far(tau_scale, shift):
    result = bise.evidence(Schools().run(), {"tau_scale": tau_scale, "y": Y + shift})
    assert_evidence(result, Schools(tau_scale, y=Y + shift).log_evidence, 0.1)
    assert (result["route"] == "weights") == (not shift)
    assert "improper" not in result["note"].item()


def test_draws_from_the_prior():
    prior = bise.Run.from_prior(eight_schools, {"y": Y, "sigma": SIGMA})
    assert_evidence(bise.evidence(prior), Schools().log_evidence, 0.05)


def test_a_target_out_of_reach_is_flagged():
    with pytest.warns(bise.UnreliableWarning, match="effective draws"):
        result = bise.evidence(Schools().run(), {"y": Y + 40}, transport=False)
    assert not result["reliable"]


def test_a_power_on_a_prior_is_noted():
    assert (
        "'mu' is improper or not normalised"
        in bise.evidence(Schools().run(), powers={"mu": 0.9})["note"].item()
    )
