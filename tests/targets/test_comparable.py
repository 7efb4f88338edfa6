"""One rule says where evidence compares, for Bayes factors, empirical Bayes, averaging and the figure."""

from functools import partial

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from scipy import special, stats

import bise_ppl as bise
from bise_ppl._targets.comparable import obstacle
from problems import assert_less, assert_matches, diagnostic

Y = np.array([0.9, 1.9, 0.8, 1.4, 0.6, 1.1])
OLD = np.array([1.2, 0.7, 1.0, 1.5, 0.9, 1.3])
OPTIONS = {"groups": "posterior", "probe": False, "transport": False}


def mean(scale=2.0):
    return numpyro.sample("mu", dist.Normal(0.0, scale))


def plain(y=Y, scale=2.0, loc=0.0):
    numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal(loc, scale)), 1.0), obs=y)


def log_evidence(scale=2.0, loc=0.0):
    return stats.multivariate_normal(np.full(6, loc), np.eye(6) + scale**2).logpdf(Y)


@pytest.fixture(scope="module")
def pool():
    draws = np.random.default_rng(0).normal(Y.sum() / 6.25, 0.4, (4, 500))
    return bise.Pool(bise.Run.from_draws(plain, {"mu": draws}))


def by_scale(a):
    mu = mean()
    with handlers.scale(scale=a):
        numpyro.sample("old", dist.Normal(mu, 3.0), obs=OLD)
    numpyro.sample("y", dist.Normal(mu), obs=Y)


def by_factor(a):
    mu = mean()
    numpyro.factor("old", a * dist.Normal(mu, 3.0).log_prob(OLD))
    numpyro.sample("y", dist.Normal(mu), obs=Y)


def tempered_prior(a):
    with handlers.scale(scale=a):
        mu = mean()
    numpyro.sample("y", dist.Normal(mu), obs=Y)


def cut_prior(a):
    mu = numpyro.sample("mu", dist.Normal(a, 2.0))
    numpyro.factor("positive", jnp.where(mu > 0, 0.0, -jnp.inf))
    numpyro.sample("y", dist.Normal(mu), obs=Y)


def masked(a):
    numpyro.sample("y", dist.Normal(mean()).mask(a < Y), obs=Y)


def shifted(a):
    numpyro.sample("y", dist.Normal(mean()), obs=Y + a / 10)


def flat_mean(a):
    mu = numpyro.sample("mu", dist.ImproperUniform(dist.constraints.real, (), ()))
    numpyro.sample("y", dist.Normal(mu, 1 + a / 10), obs=Y)


def prior_as_observed(a):
    mu = numpyro.sample("mu", dist.ImproperUniform(dist.constraints.real, (), ()))
    numpyro.sample("prior", dist.Normal(0.0, 1 + a), obs=mu)
    numpyro.sample("y", dist.Normal(mu), obs=Y)


def box_cox(a, y=Y):
    power = 1 + a / 10
    numpyro.sample("z", dist.Normal(mean()), obs=(y**power - 1) / power + 1)
    numpyro.factor("jacobian", (power - 1) * np.log(y))


def censored(a):
    mu, seen = mean(), Y < 1.5
    with numpyro.plate("row", 6):
        numpyro.sample("y", dist.Normal(mu, 1 + a / 10).mask(seen), obs=Y)
        numpyro.factor("beyond", jnp.where(seen, 0.0, jnp.log1p(-dist.Normal(mu, 1 + a / 10).cdf(1.5))))


@pytest.mark.parametrize(
    ("model", "why"),
    [
        (by_scale, "different powers, scales or weights"),
        (by_factor, "such as a factor"),
        (tempered_prior, "improper or not normalised"),
        (cut_prior, "improper or not normalised"),
        (masked, "different data"),
        (shifted, "different data"),
        (flat_mean, ""),
        (prior_as_observed, ""),
        (box_cox, ""),
        (censored, ""),
    ],
)
def test_every_call_follows_the_rule(pool, model, why):
    # Ten values are traced as one program, and the base by itself.
    values = np.linspace(0.5, 0.95, 10)
    result = bise.sweep(pool, {"a": values}, model=model, base={"a": 0.5}, **OPTIONS)
    assert np.isfinite(diagnostic(result, "log_evidence_ratio")).all()
    assert np.isnan(diagnostic(result, "log_bayes_factor")[-1]) == bool(why)
    assert why in diagnostic(result, "note")[-1]
    for call in (bise.empirical_bayes, partial(bise.combine, dim="a", weights="evidence")):
        if why:
            with pytest.raises(bise.BiseError, match=why):
                call(result)
        else:
            call(result)
    if why:
        with pytest.raises(bise.BiseError, match=why):
            bise.plot_evidence(result)


def padded(y=Y):
    numpyro.sample("rows", dist.Normal(mean()).mask(np.arange(8) < 6), obs=np.r_[y, np.nan, 0.0])


def split(y=Y):
    mu = mean()
    numpyro.sample("late", dist.Normal(mu), obs=y[2:].reshape(2, 2).T)
    numpyro.sample("early", dist.Normal(mu), obs=y[:2])


def doubled():
    numpyro.sample("y", dist.Normal(2 * mean(), 2.0), obs=2 * Y)
    numpyro.factor("jacobian", 6 * np.log(2))


def test_one_model_written_in_other_ways_has_a_bayes_factor_of_one(pool):
    forms = {model.__name__: {"model": model} for model in (padded, split, doubled)}
    result = bise.sweep(pool, alternatives=forms, base={}, **OPTIONS)
    np.testing.assert_allclose(diagnostic(result, "log_bayes_factor"), 0, atol=1e-4)


def test_other_data_do_not_compare_however_they_are_given(pool):
    weights = np.array([[2, 0, 1, 1, 1, 1], [0, 2, 1, 1, 1, 1]])
    for options in [
        {"grid": {"y": {"given": Y, "shuffled": Y[::-1]}}},
        {"grid": {"y": {"given": Y, "more": Y + 0.1}}, "model": box_cox, "settings": {"a": 1.0}},
        {"datasets": {"y": Y + np.linspace(0, 0.1, 10)[:, None]}},
        {"folds": "rows"},
        {"row_weights": {"y": weights}},
        {"powers": {"y": [0.9, 1.0]}},
        {"powers": {"prior": [0.9, 1.0]}},
    ]:
        assert obstacle(diagnostic(bise.sweep(pool, **options, **OPTIONS), "evidence_key")), options


def test_a_probability_compares_with_a_probability_and_not_with_a_density():
    def model(family="poisson"):
        rate = numpyro.sample("rate", dist.Gamma(4.0, 1.0))
        families = {
            "poisson": dist.Poisson(rate),
            "inflated": dist.ZeroInflatedPoisson(0.1, rate),
            "normal": dist.Normal(rate, 2.0),
        }
        numpyro.sample("y", families[family], obs=np.array([3, 5, 4]))

    run = bise.Run.from_draws(model, {"rate": np.random.default_rng(0).gamma(16, 1 / 4, (4, 500))})
    result = bise.sweep(run, {"family": ["inflated", "normal"]}, base={}, **OPTIONS)
    inflated, normal = diagnostic(result, "log_bayes_factor")
    np.testing.assert_allclose(inflated, 3 * np.log(0.9), atol=1e-4)
    assert np.isnan(normal)
    assert "density" in diagnostic(result, "note")[1]


def test_the_rule_is_applied_along_the_dim_in_question_and_survives_a_file(pool, tmp_path):
    bise.save(bise.sweep(pool, {"scale": [1.0, 2.0]}, powers={"y": [0.9, 1.0]}, **OPTIONS), tmp_path / "a.nc")
    result = bise.load(tmp_path / "a.nc")
    weights = bise.combine(result, "scale", weights="evidence")["parts"]["weight"].sel(y_power=1.0)
    np.testing.assert_allclose(weights, special.softmax([log_evidence(1.0), log_evidence(2.0)]), atol=0.02)
    assert bise.empirical_bayes(result.sel(y_power=1.0))["scale"] == 1.0
    with pytest.raises(bise.BiseError, match=r"'y_power'.*powers"):
        bise.combine(result, "y_power", weights="evidence")


def test_a_far_target_gets_its_evidence_without_a_base():
    start = {"scale": 0.05, "loc": -1.0}
    draws = np.random.default_rng(0).normal((Y.sum() - 400) / 406, 406**-0.5, (4, 500))
    run = bise.Run.from_draws(plain, {"mu": draws}, start)
    result = bise.sweep(run, {"loc": [-1.0, 1.0, 1.5]}, groups="posterior", probe=False)
    truth = np.array([log_evidence(0.05, loc) for loc in (-1.0, 1.0, 1.5)])
    errors = diagnostic(result, "mcse_log_evidence_ratio")
    assert_less(errors, 0.03)
    assert_less(np.abs(diagnostic(result, "log_evidence_ratio") - truth + truth[0]), 4 * errors + 1e-6)
    means = (Y.sum() + 400 * np.array([-1.0, 1.0, 1.5])) / 406
    assert_matches(
        bise.combine(result, "loc", weights="evidence"), "mu", special.softmax(truth) @ means, within=0.01
    )
