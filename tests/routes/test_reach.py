"""Targets that the weights cannot reach: moment matching, and `explore`."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import bise_ppl as bise
from bise_ppl._model import density
from problems import Schools, assert_less, assert_matches, diagnostic, fit, hidden_mass, normal, normal_run

OUTLIER = np.array([1.4395244, 1.7698225, 3.5587083, 2.0705084, 2.1292877, 2.4609162, 0.7349388, 1.3131471])
OUTLIER = np.r_[OUTLIER, 1.5543380, 23.7150650]


def flat(y):
    mu = numpyro.sample("mu", dist.ImproperUniform(dist.constraints.real, (), ()))
    log_sigma = numpyro.sample("log_sigma", dist.ImproperUniform(dist.constraints.real, (), ()))
    numpyro.sample("y", dist.Normal(mu, jnp.exp(log_sigma)), obs=y)


def exact_fit(settings):
    return normal_run(**settings, seed=int(abs(1000 * settings["loc"])))


def test_moment_matching_drops_an_outlier():
    rng = np.random.default_rng(0)
    sigma = np.sqrt(9 * OUTLIER.var(ddof=1) / rng.chisquare(9, (4, 1000)))
    draws = {"mu": rng.normal(OUTLIER.mean(), sigma / np.sqrt(10)), "log_sigma": np.log(sigma)}
    run = bise.Run.from_draws(flat, draws, {"y": OUTLIER})
    with pytest.warns(bise.UnreliableWarning):
        bise.reweight(run, {"y": OUTLIER[:-1]}, transport=False)
    result = bise.reweight(run, {"y": OUTLIER[:-1]}, moment_match=True, transport=False)
    assert diagnostic(result, "moment_matched")
    assert "draws of its own" in diagnostic(result, "note")
    assert np.isneginf(result["weights"]["log_weight"]).all()
    assert_matches(result, "mu", 1.892355, within=0.02)
    assert_matches(result, "log_sigma", -0.150564, within=0.02)


def test_a_fitted_proposal_does_not_pass_over_a_spike():
    run, change, *_ = hidden_mass.spike([1.1], 0)
    with pytest.warns(bise.UnreliableWarning, match="mass that no draw reached"):
        bise.reweight(run, change, moment_match=True, transport=False)


def test_moment_matching_moves_and_widens_eight_dimensions():
    run, target = normal_run(size=(8,)), {"loc": 5.0, "scale": 1.3}
    with pytest.warns(bise.UnreliableWarning):
        bise.reweight(run, target, transport=False)
    result = bise.reweight(run, target, moment_match=True, transport=False)
    assert_matches(result, "x", 5.0, within=0.05)
    assert_matches(result, "x", 1.3, statistic="sd", within=0.05)
    assert diagnostic(result, "probed")
    assert (
        abs(diagnostic(result, "log_evidence_ratio"))
        < 4 * diagnostic(result, "mcse_log_evidence_ratio")
        < 0.1
    )
    assert float(result["posterior"]["x"].mean()) == pytest.approx(5.0, abs=0.1)


def test_moment_matching_in_a_sweep_of_a_pool_with_a_constrained_site():
    def model(rate):
        numpyro.sample("x", dist.Gamma(20.0, rate))

    rng = np.random.default_rng(0)
    runs = [
        bise.Run.from_draws(model, {"x": rng.gamma(20, 1 / rate, (4, 1000))}, {"rate": rate})
        for rate in (1.0, 1.5)
    ]
    rates = np.array([0.05, 1.2, 30.0])
    study = bise.sweep(runs, {"rate": rates}, moment_match=True, transport=False)
    assert diagnostic(study, "moment_matched").tolist() == [True, False, True]
    assert_matches(study, "x", 20 / rates, within=0.2 / rates)
    gap = np.abs(diagnostic(study, "log_evidence_ratio"))
    assert_less(gap, 4 * diagnostic(study, "mcse_log_evidence_ratio"))


def test_explore_covers_twenty_standard_deviations_with_its_own_refits(caplog):
    mcmc, grid = fit(normal, 0.0, warmup=200), {"loc": np.linspace(0, 20, 200)}
    before = np.array(mcmc.get_samples()["x"])
    with jax.log_compiles():
        pool, study = bise.explore(mcmc, grid, moment_match=False, progress_bar=False)
    assert len(pool) <= 11
    assert_matches(study, "x", grid["loc"], within=0.2)
    assert {(run.source, run.shape) for run in pool} == {("NUTS", (4, 1000))}
    assert caplog.text.count("Compiling jit(sample)") == 1
    np.testing.assert_array_equal(mcmc.get_samples()["x"], before)


def test_explore_moves_draws_before_it_pays_for_a_run():
    grid = {"loc": np.linspace(0, 20, 12)}
    pool, study = bise.explore(normal_run(), grid, progress_bar=False)
    assert len(pool) == 1
    assert_matches(study, "x", grid["loc"], within=0.2)


@pytest.mark.study
def test_explore_on_two_settings_of_a_hierarchical_model():
    def exact(settings):
        return Schools(settings["tau_scale"], settings["mu_scale"]).draws(seed=1)

    grid = {"tau_scale": np.geomspace(0.02, 50, 10), "mu_scale": np.geomspace(0.05, 30, 10)}
    pool, study = bise.explore(Schools().run(), grid, fit=exact, moment_match=False, var_names=["mu", "tau"])
    assert 1 < len(pool) <= 10
    truths = [[Schools(tau, mu, points=2001) for mu in grid["mu_scale"]] for tau in grid["tau_scale"]]
    for name in ("mu", "tau"):
        mean, sd = np.array([[[each.mean[name], each.sd[name]] for each in row] for row in truths]).T
        assert_matches(study, name, mean.T, within=sd.T / 2)


def test_explore_reaches_a_standard_error():
    seeds = iter(range(1, 99))
    grid, own = {"loc": [0.0, 0.3]}, lambda settings: normal_run(**settings, seed=next(seeds))
    pool, study = bise.explore(normal_run(), grid, fit=own, mcse=0.011)
    assert 2 <= len(pool) <= 5
    assert_matches(study, "x", grid["loc"], within=0.011)


def test_a_spent_budget_returns_what_there_is():
    with pytest.warns(bise.UnreliableWarning, match="unreliable.*max_runs=2 is spent"):
        pool, study = bise.explore(
            normal_run(), {"loc": np.linspace(0, 20, 21)}, fit=exact_fit, max_runs=2, moment_match=False
        )
    assert len(pool) == 2
    assert 3 <= diagnostic(study, "reliable").sum() <= 8


@pytest.mark.parametrize(
    ("trouble", "message"),
    [(KeyboardInterrupt, "interrupted"), (RuntimeError, "RuntimeError"), (None, "R-hat")],
)
def test_trouble_loses_no_run_and_a_second_call_resumes(tmp_path, trouble, message):
    calls, grid = [], {"loc": [0.0, 10.0, 20.0, 30.0]}

    def flaky(settings):
        calls.append(settings["loc"])
        if len(calls) == 1:
            return exact_fit(settings)
        if trouble:
            raise trouble
        return {"x": exact_fit(settings).draws["x"] + np.arange(4)[:, None]}

    options = {"path": tmp_path / "runs.nc", "moment_match": False}
    with pytest.warns(bise.UnreliableWarning, match=message):
        pool, study = bise.explore(normal_run(), grid, fit=flaky, **options)
    assert len(pool) == diagnostic(study, "reliable").sum() == 2
    later = []
    pool, study = bise.explore(
        normal_run(), grid, fit=lambda s: later.append(s["loc"]) or exact_fit(s), **options
    )
    assert sorted([calls[0], *later]) == [10.0, 20.0, 30.0]
    assert_matches(study, "x", grid["loc"], within=0.03)
    with pytest.raises(ValueError, match="other than an exploration from these runs"):
        bise.explore(normal_run(seed=5), grid, **options)


def test_a_new_run_does_not_evaluate_the_old_ones_on_each_other(monkeypatch):
    pool, sizes, evaluate = bise.Pool([normal_run(), normal_run(1.0, seed=1)]), [], density.evaluate
    monkeypatch.setattr(density, "evaluate", lambda *args: sizes.append(len(args[2]["x"])) or evaluate(*args))
    grown = pool.add(normal_run(2.0, seed=2))
    assert sorted(sizes) == [4000, 4000, 12000]
    np.testing.assert_allclose(grown.log_evidence_ratio, bise.Pool(grown.runs).log_evidence_ratio)
