"""Row weights, and requests that are probably not what was meant."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import bise_ppl as bise
from problems import assert_matches, diagnostic, normal_run, stat

Y = np.random.default_rng(0).normal(1, 1, 40)


def model(y=Y, prior_sd=2.0):
    numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal(0.0, prior_sd))), obs=y)


@pytest.fixture(scope="module")
def run():
    draws = np.random.default_rng(1).normal(Y.sum() / 40.25, 40.25**-0.5, (4, 1000))
    return bise.Run.from_draws(model, {"mu": np.float32(draws)})


def test_a_bootstrap_is_one_call(run):
    counts = np.random.default_rng(2).multinomial(40, np.full(40, 1 / 40), 200)
    study = bise.sweep(run, row_weights={"y": counts}, transport=True)
    assert study["summary"]["mu"].dims == ("replicate", "statistic")
    assert_matches(study, "mu", counts @ Y / 40.25, within=0.03)
    one = bise.reweight(run, row_weights={"y": counts[3]}, transport=True)
    assert stat(one, "mu") == pytest.approx(stat(study, "mu")[3], abs=1e-5)


def test_replicates_go_with_a_grid_and_a_power(run):
    weights, sds = np.random.default_rng(3).uniform(0.8, 1.2, (3, 40)), np.array([1.0, 3.0])
    study = bise.sweep(run, {"prior_sd": sds}, row_weights={"y": weights}, powers={"y": 0.9})
    assert_matches(study, "mu", 0.9 * weights @ Y / (0.9 * weights.sum(1) + sds[:, None] ** -2), within=0.01)


@pytest.mark.parametrize("weights", [-np.ones(40), np.full(40, np.nan), np.ones(39), [[1, 2], [3]]])
def test_bad_weights_are_refused(run, weights):
    with pytest.raises(bise.BiseError, match="weights"):
        bise.reweight(run, row_weights={"y": weights})


def test_a_power_for_each_row_is_refused(run):
    with pytest.raises(bise.BiseError, match="row_weights"):
        bise.sweep(run, powers={"y": np.linspace(0.8, 1, 40)}, probe=False, transport=False)
    with pytest.raises(bise.BiseError, match="row_weights"):
        bise.reweight(run, powers={"y": np.ones(40)}, transport=False)


def test_a_traced_setting_does_not_break_a_tie():
    x = np.arange(11) / 10

    def step(cut=0.5):
        numpyro.sample("x", dist.Normal(0.05 * (x >= cut).sum() - 0.3))

    cuts = np.linspace(0, 1, 11)
    run = bise.Run.from_draws(step, {"x": np.float32(normal_run().draws["x"])})
    study = bise.sweep(run, {"cut": cuts}, base={}, probe=False)
    truth = 0.05 * (x >= cuts[:, None]).sum(1) - 0.3
    np.testing.assert_allclose(stat(study, "x", "shift", "shift"), truth, atol=0.02)
    assert "traced anew" in diagnostic(study, "note")[0]


def test_one_element_has_its_own_powers_and_sensitivity():
    run, powers = normal_run(size=(2,)), np.array([1.0, 2.0, 4.0])
    study = bise.sweep(run, powers={"x[1]": powers})
    assert_matches(study, "x", np.c_[np.ones(3), powers**-0.5], statistic="sd", within=0.03)
    other, own = bise.sensitivity(run, prior_sites="x[1]")["x"].sel(component="prior").values
    assert other < 0.02 < 0.05 < own


def test_data_that_a_factor_holds_cannot_be_set_to_none():
    def optional(y=None):
        mu = numpyro.sample("mu", dist.Normal())
        if y is not None:
            numpyro.factor("fit", dist.Normal(mu).log_prob(y).sum())

    draws = {"mu": np.random.default_rng(0).normal(1.5, 0.5, (4, 250))}
    run = bise.Run.from_draws(optional, draws, {"y": np.arange(1.0, 4)})
    with pytest.raises(bise.BiseError, match="'fit' is no longer observed"):
        bise.reweight(run, {"y": None})


def test_data_cannot_be_set_to_none_in_a_target_that_needs_fresh_draws():
    def model(y, size=2):
        share = numpyro.sample("share", dist.Dirichlet(np.ones(size)))
        numpyro.sample("y", dist.Normal(share[0]), obs=y)

    draws = {"share": np.random.default_rng(0).dirichlet([1, 1], (4, 250))}
    run = bise.Run.from_draws(model, draws, {"y": 0.5}, check=False)
    with pytest.raises(bise.BiseError, match="'y' is no longer observed"):
        bise.reweight(run, {"y": None, "size": 3})
