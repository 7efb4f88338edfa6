"""A normal mean with a normal prior, whose every answer has a closed form."""

import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy import stats

import bise_ppl as bise
from problems import assert_less

Y = np.array([1.2, 0.4, 2.9, 1.7, -0.6])


def model(y, loc=0.0, scale=1.0, noise=2.0):
    mu = numpyro.sample("mu", dist.Normal(loc, scale))
    numpyro.deterministic("z", (mu - loc) / scale)
    with numpyro.plate("row", len(y)):
        numpyro.sample("y", dist.Normal(mu, noise), obs=y)


def posterior(y=Y, loc=0.0, scale=1.0, noise=2.0, weights=1.0):
    """The mean and sd of mu."""
    weights = weights * np.ones(len(y))
    precision = 1 / scale**2 + weights.sum() / noise**2
    return (loc / scale**2 + weights @ y / noise**2) / precision, precision**-0.5


def log_evidence(y=Y, loc=0.0, scale=1.0, noise=2.0):
    return stats.multivariate_normal(np.full(len(y), loc), noise**2 * np.eye(len(y)) + scale**2).logpdf(y)


def draws(seed=0, shape=(4, 1000), **settings):
    return np.random.default_rng(seed).normal(*posterior(**settings), shape)


def run(seed=0, shape=(4, 1000), **settings):
    return bise.Run.from_draws(
        model, {"mu": draws(seed, shape, **settings)}, {"y": Y} | settings, check=False
    )


def slope(function, at):
    """The derivative of a closed form."""
    return (function(at + 1e-5) - function(at - 1e-5)) / 2e-5


def assert_near(found, truth, within, statistic="derivative"):
    """Within four standard errors of the truth, and with those errors under `within`."""
    value, error = (found.sel(statistic=name).values for name in (statistic, f"mcse_{statistic}"))
    assert_less(error, within)
    assert_less(np.abs(value - truth), 4 * error + 1e-6)
