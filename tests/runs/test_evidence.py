"""A run's evidence by bridge sampling, against closed forms and quadrature."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import special, stats

import bise_ppl as bise
from bise_ppl._faults import Fault
from bise_ppl._runs.evidence import Evidence, log_evidence
from problems import SIGMA, Schools, Y, assert_less, eight_schools

SHAPE = (4, 1000)
COUNTS = np.array([3, 0, 7])
DATA = np.array([0.3, -0.4, 1.9, 2.4])


def simplex(rng):
    def model():
        p = numpyro.sample("p", dist.Dirichlet(jnp.ones(3)))
        numpyro.sample("y", dist.Multinomial(10, p), obs=COUNTS)

    draws = {"p": rng.dirichlet(1 + COUNTS, SHAPE)}
    return model, draws, stats.dirichlet_multinomial(np.ones(3), 10).logpmf(COUNTS)


def truncated(rng):
    def model():
        x = numpyro.sample("x", dist.TruncatedNormal(0.0, 1.0, low=1.0))
        numpyro.sample("y", dist.Normal(x, 1.0), obs=0.0)

    posterior = stats.truncnorm(np.sqrt(2), np.inf, 0, np.sqrt(0.5))
    truth = stats.norm(0, np.sqrt(2)).logpdf(0) + stats.norm.logsf(np.sqrt(2)) - stats.norm.logsf(1)
    return model, {"x": posterior.rvs(SHAPE, rng)}, truth


def bound_in_the_likelihood(rng):
    def model():
        top = numpyro.sample("top", dist.Pareto(1.0, 2.0))
        numpyro.sample("y", dist.Uniform(0.0, top), obs=np.array([0.5, 3.0, 2.0]))

    return model, {"top": stats.pareto(5, scale=3).rvs(SHAPE, rng)}, np.log(2 / 5 / 3**5)


def mixture(rng, sampled=True):
    def model():
        mu = numpyro.sample("mu", dist.Normal(0.0, 2.0))
        with numpyro.plate("row", 4):
            on = numpyro.sample("on", dist.Bernoulli(0.5), infer={"enumerate": "parallel"})
            numpyro.sample("y", dist.Normal(on * mu, 1.0), obs=DATA)

    patterns = np.array(list(np.ndindex(2, 2, 2, 2)))
    log_joint = [
        stats.multivariate_normal(cov=np.eye(4) + 4 * np.outer(on, on)).logpdf(DATA) for on in patterns
    ]
    on = patterns[rng.choice(16, SHAPE, p=special.softmax(log_joint))]
    precision = 0.25 + on.sum(-1)
    draws = {"mu": rng.normal(on @ DATA / precision, precision**-0.5)} | ({"on": on} if sampled else {})
    return model, draws, special.logsumexp(log_joint) - np.log(16)


def enumerated(rng):
    return mixture(rng, sampled=False)


def discrete_alone(rng):
    def model():
        k = numpyro.sample("k", dist.Poisson(4.0))
        numpyro.sample("y", dist.Normal(k, 1.0), obs=6.5)

    log_joint = stats.poisson(4).logpmf(np.arange(40)) + stats.norm(np.arange(40)).logpdf(6.5)
    return model, {"k": rng.choice(40, SHAPE, p=special.softmax(log_joint))}, special.logsumexp(log_joint)


def missing_data(rng):
    seen = np.array([True, False, True, True])

    def model():
        mu = numpyro.sample("mu", dist.Normal())
        with numpyro.plate("row", 4):
            numpyro.sample("y", dist.LogNormal(mu, 1.0), obs=np.exp(DATA), obs_mask=seen)

    mu = rng.normal(DATA[seen].sum() / 4, 0.5, SHAPE)
    draws = {"mu": mu, "y_unobserved": np.exp(rng.normal(mu[..., None], 1, (*SHAPE, 4)))}
    return model, draws, stats.multivariate_normal(cov=np.eye(3) + 1).logpdf(DATA[seen]) - DATA[seen].sum()


def many_skewed(rng):
    counts = rng.poisson(rng.exponential(size=200))

    def model():
        rate = numpyro.sample("rate", dist.Exponential().expand([200]))
        numpyro.sample("y", dist.Poisson(rate), obs=counts)

    return model, {"rate": rng.gamma(1 + counts, 0.5, (*SHAPE, 200))}, -np.sum(1 + counts) * np.log(2)


@pytest.mark.parametrize(
    "problem",
    [
        simplex,
        truncated,
        bound_in_the_likelihood,
        mixture,
        enumerated,
        discrete_alone,
        missing_data,
        many_skewed,
    ],
)
def test_closed_forms(problem):
    model, draws, truth = problem(np.random.default_rng(0))
    found = log_evidence(bise.Run.from_draws(model, draws, check=False), seed=0, memory=2e9)
    assert not found.faults
    assert_less(found.mcse, 0.03)
    assert_less(abs(found.value - truth), 4 * found.mcse)


@pytest.mark.parametrize("shape", [(4, 1000), (40, 100)])
def test_eight_schools(shape):
    schools = Schools()
    found = log_evidence(schools.run(shape=shape), seed=0, memory=2e9)
    assert not found.faults
    assert_less(found.mcse, 0.02)
    assert_less(abs(found.value - schools.log_evidence), 4 * found.mcse)


def test_resampled_draws_give_a_wider_error():
    rng = np.random.default_rng(0)
    model, draws, truth = simplex(rng)
    copies = rng.choice(draws["p"][0], SHAPE)
    plain, resampled = (
        log_evidence(bise.Run.from_draws(model, {"p": p}, check=False), seed=0, memory=2e9)
        for p in (draws["p"], copies)
    )
    assert_less([plain.mcse, resampled.mcse], [resampled.mcse, 0.03])
    assert_less(abs(resampled.value - truth), 4 * resampled.mcse)


def test_a_prior_has_the_constant_one():
    prior = bise.Run.from_prior(eight_schools, {"y": Y, "sigma": SIGMA}, num_draws=100)
    assert log_evidence(prior, seed=0, memory=2e9) == Evidence(0.0, 0.0)


def test_a_proposal_that_misses_the_posterior_fails():
    def ridges():
        x = numpyro.sample("x", dist.Normal().expand([6]))
        numpyro.sample("square", dist.Normal(x**2, 0.02))

    rng = np.random.default_rng(0)
    x = rng.normal(size=(*SHAPE, 6))
    run = bise.Run.from_draws(ridges, {"x": x, "square": rng.normal(x**2, 0.02)}, check=False)
    assert set(log_evidence(run, seed=0, memory=2e9).faults) == {Fault.POOR_BRIDGE}
