"""Many far targets in one compiled program, each with its own errors and verdict."""

import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import special, stats

import bise_ppl as bise
from bise_ppl._routes.transport import sampler, together
from problems import assert_less, assert_matches, diagnostic, stat

ROWS = 6


def counts(y):
    """The rate's posterior is a gamma, whose logarithm is skewed."""
    numpyro.sample("y", dist.Poisson(numpyro.sample("rate", dist.Gamma(2.0, 0.5))).expand([ROWS]), obs=y)


@pytest.fixture(scope="module")
def run():
    draws = np.random.default_rng(0).gamma(2 + 3 * ROWS, 1 / (0.5 + ROWS), (4, 500))
    return bise.Run.from_draws(counts, {"rate": np.float32(draws)}, {"y": np.full(ROWS, 3.0)})


def simulated(count):
    rng = np.random.default_rng(1)
    return 1.0 * rng.poisson(np.geomspace(1, 300, count)[:, None], (count, ROWS))


def assert_calibrated(study, name, truth, statistic="mean"):
    """The errors over their standard errors are about standard normal, and independent."""
    scores = (stat(study, name, statistic) - truth) / stat(study, name, f"mcse_{statistic}")
    assert_less(abs(scores.mean()), 4 / np.sqrt(len(scores)))
    assert 0.6 < scores.std() < 1 + 4 / np.sqrt(2 * len(scores))


@pytest.mark.parametrize(("transport", "route"), [(True, "moment_match"), ("always", "transport")])
def test_each_data_set_gets_its_posterior_and_honest_errors(run, transport, route):
    y = simulated(140)
    study = bise.sweep(run, datasets={"y": y}, transport=transport)
    truth = stats.gamma(2 + y.sum(axis=1), scale=1 / (0.5 + ROWS))
    assert np.mean(diagnostic(study, "route") == route) > 0.9
    assert diagnostic(study, "probed").all()
    assert_calibrated(study, "rate", truth.mean())
    assert_calibrated(study, "rate", truth.std(), "sd")
    assert_calibrated(study, "rate", truth.ppf(0.95), "q95")
    assert_less(stat(study, "rate", "mcse_mean"), 0.08 * truth.std())


@pytest.mark.parametrize("transport", [True, "always"])
def test_a_block_reaches_the_precision_that_is_asked_for(run, transport):
    y = simulated(100)[:10]
    study = bise.sweep(run, datasets={"y": y}, transport=transport, mcse=0.005)
    assert_matches(study, "rate", (2 + y.sum(axis=1)) / (0.5 + ROWS), within=0.005)


def test_row_weights_that_are_far_from_one_are_arguments_too(run):
    weights = np.random.default_rng(2).exponential(size=(12, ROWS)) * np.geomspace(0.01, 0.1, 12)[:, None]
    weights[:, 0] = 0
    study = bise.sweep(run, row_weights={"y": weights})
    total = weights.sum(axis=1)
    assert "weights" not in diagnostic(study, "route")
    assert_matches(study, "rate", (2 + 3 * total) / (0.5 + total), within=0.15)


def test_a_bad_data_set_fails_alone(run):
    y = simulated(12)
    y[5, 0] = -1
    with pytest.warns(bise.UnreliableWarning, match="1 of 12"):
        study = bise.sweep(run, datasets={"y": y})
    assert diagnostic(study, "reliable").tolist() == [at != 5 for at in range(12)]


def test_blocks_keep_to_the_memory_budget(run):
    y, pool = simulated(100), bise.Pool(run, memory=2e7)
    bise.sweep(pool, datasets={"y": y[:10]}, transport="always")
    tracemalloc.start()
    try:
        bise.sweep(pool, datasets={"y": y}, transport="always")
        assert tracemalloc.get_traced_memory()[1] < 2e7
    finally:
        tracemalloc.stop()


def test_targets_with_a_second_mode_off_every_axis_get_their_shares_among_easy_ones():
    """Each data set gives the second mode's place and its log odds. It is 15 to 60 sds from the first."""

    def model(y):
        x = numpyro.sample("x", dist.ImproperUniform(dist.constraints.real, (), (2,)))
        first, second = dist.Normal().log_prob(x).sum(), dist.Normal(y[:2], 1.5).log_prob(x).sum()
        numpyro.factor("modes", jnp.logaddexp(first, y[2] + second))

    rng = np.random.default_rng(3)
    draws = np.float32(rng.normal(size=(4, 500, 2)))
    start = bise.Run.from_draws(model, {"x": draws}, {"y": np.array([0.0, 0.0, -50.0])})
    places = rng.uniform(12, 45, (16, 2)) * rng.choice([-1, 1], (16, 2))
    log_odds = np.resize([-50.0, 3.0, -50.0, -1.0], 16)
    study = bise.sweep(start, datasets={"y": np.c_[places, log_odds]})
    assert (diagnostic(study, "route") == "transport").tolist() == (log_odds > -50).tolist()
    assert_matches(study, "x", special.expit(log_odds)[:, None] * places, within=1.0)


def test_a_centred_hierarchy_is_right_for_each_data_set():
    def model(y):
        tau = numpyro.sample("tau", dist.HalfNormal(2.0))
        numpyro.sample("y", dist.Normal(numpyro.sample("theta", dist.Normal(0.0, tau).expand([5]))), obs=y)

    def scale_posterior(y):
        mass = stats.norm.pdf(grid, 0, 2) * stats.norm.pdf(y[..., None], 0, np.hypot(1, grid)).prod(axis=-2)
        return mass / mass.sum(axis=-1, keepdims=True)

    rng, grid = np.random.default_rng(4), (np.arange(2000) + 0.5) / 100
    y = rng.normal(size=(13, 5)) * np.geomspace(1, 5, 13)[:, None]
    tau = rng.choice(grid, (4, 500), p=scale_posterior(y[-1]))
    kept = (tau**2 / (1 + tau**2))[..., None]
    draws = {"tau": np.float32(tau), "theta": np.float32(rng.normal(kept * y[-1], np.sqrt(kept)))}
    study = bise.sweep(bise.Run.from_draws(model, draws, {"y": y[-1]}), datasets={"y": y[:-1]})
    assert_matches(study, "tau", scale_posterior(y[:-1]) @ grid, within=0.06)


def test_mass_beyond_the_floats_fails_only_its_own_targets():
    def model(shape):
        numpyro.sample("rate", dist.Gamma(shape, 10.0))

    draws = np.float32(np.random.default_rng(0).gamma(1, 0.1, (4, 500)))
    shapes = np.r_[0.002, 0.01, np.linspace(20, 40, 8)]
    start = bise.Run.from_draws(model, {"rate": draws}, {"shape": 1.0})
    with pytest.raises(bise.BiseError, match="at 'rate'"):
        bise.update(start, {"shape": 0.01})
    with pytest.warns(bise.UnreliableWarning, match="2 of 10"):
        study = bise.sweep(start, datasets={"shape": shapes})
    assert diagnostic(study, "reliable").tolist() == (shapes > 1).tolist()


def test_a_proposal_is_fitted_to_a_model_that_jax_cannot_differentiate():
    def model(y):
        x = numpyro.sample("x", dist.Normal(0.0, 10.0))
        twice = jax.pure_callback(np.add, jax.ShapeDtypeStruct((), x.dtype), x, x, vmap_method="expand_dims")
        numpyro.sample("y", dist.Normal(twice), obs=y)

    draws = np.float32(np.random.default_rng(0).normal(0, 4.01**-0.5, (4, 500)))
    result = bise.reweight(bise.Run.from_draws(model, {"x": draws}, {"y": 0.0}), {"y": 30.0})
    assert diagnostic(result, "route") == "moment_match"
    assert_matches(result, "x", 60 / 4.01, within=0.02)


def test_a_block_that_cannot_be_mixed_is_given_up_after_a_few_targets():
    def improper(y):
        x = numpyro.sample("x", dist.ImproperUniform(dist.constraints.real, (), ()))
        numpyro.factor("tail", -y * jnp.log1p(x**2))

    draws = np.float32(np.random.default_rng(0).standard_t(9, (4, 500)) / 3)
    start = bise.Run.from_draws(improper, {"x": draws}, {"y": 5.0})
    with pytest.warns(bise.UnreliableWarning, match="40 of 40"):
        study = bise.sweep(start, datasets={"y": np.linspace(0.1, 0.2, 40)})
    assert sum("not tried" in reason for reason in diagnostic(study, "reason")) == 32


def test_hard_folds_of_a_wide_regression_share_one_set_of_chains(monkeypatch):
    def wide(y):
        b = numpyro.sample("b", dist.Normal(0.0, 0.2).expand([120]))
        numpyro.sample("y", dist.Normal(jnp.matmul(x, b)), obs=y)

    rng = np.random.default_rng(5)
    x = rng.normal(size=(24, 120))
    marginal = 0.04 * x @ x.T + np.eye(24)
    y, covariance = rng.multivariate_normal(np.zeros(24), marginal), np.linalg.inv(x.T @ x + 25 * np.eye(120))
    draws = np.float32(rng.multivariate_normal(covariance @ x.T @ y, covariance, (4, 500)))
    precision = np.linalg.inv(marginal)
    truth = stats.norm.logpdf(precision @ y / np.diag(precision), 0, np.diag(precision) ** -0.5)

    sizes, sample_block = [], sampler.sample_block
    monkeypatch.setattr(
        sampler,
        "sample_block",
        lambda own, *rest: sizes.append(own.potential.count) or sample_block(own, *rest),
    )
    # More draws than usual keep even the least precise fold's error small enough to test its score.
    monkeypatch.setattr(together, "DRAWS_EACH", 400)
    found = bise.cross_validate(bise.Run.from_draws(wide, {"b": draws}, {"y": y}))
    fresh = (found["route"] == "transport").values
    assert found["reliable"].all()
    assert fresh.sum() >= 12
    assert sum(sizes) <= fresh.sum() / 3
    assert_less(found["mcse_elpd_i"][fresh], 0.15)
    assert_less(np.abs(found["elpd_i"] - truth)[fresh], 4 * found["mcse_elpd_i"][fresh])
