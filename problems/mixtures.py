"""Mixtures of normal posteriors, whose every statistic is known."""

import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy import optimize, special, stats

import bise_ppl as bise

Y = np.float32(np.random.default_rng(0).normal(0.5, 1.0, 20))


def model(y, loc=0.0, scale=1.0):
    mu = numpyro.sample("mu", dist.Normal(loc, scale))
    numpyro.deterministic("excess", mu - loc)
    numpyro.sample("y", dist.Normal(mu), obs=y)


def posterior(y=Y, loc=0.0, scale=1.0):
    """The mean and sd of `mu`, and the log evidence."""
    precision = len(y) + scale**-2
    log_evidence = stats.multivariate_normal(np.full(len(y), loc), np.eye(len(y)) + scale**2).logpdf(y)
    return (y.sum() + loc / scale**2) / precision, precision**-0.5, log_evidence


def run(seed=0, rho=0.0, shape=(4, 1000), **settings):
    """Exact draws, as AR(1) chains with lag-one correlation `rho`."""
    noise = np.random.default_rng(seed).normal(size=shape)
    for step in range(1, shape[1] if rho else 0):
        noise[:, step] = rho * noise[:, step - 1] + np.sqrt(1 - rho**2) * noise[:, step]
    mean, sd, _ = posterior(**settings)
    return bise.Run.from_draws(
        model, {"mu": np.float32(mean + sd * noise)}, {"y": Y, **settings}, check=False
    )


def imputations(count, spread=1.0):
    """Data sets that differ in their last two rows."""
    filled = np.random.default_rng(1).normal(Y[-2:], spread, (count, 2))
    return [np.float32(np.r_[Y[:-2], each]) for each in filled]


def truth(parts, by_evidence=False):
    """The statistics of `mu`, and the weights, for a mixture of the posteriors at the settings `parts`."""
    means, sds, log_evidence = np.array([posterior(**settings) for settings in parts]).T
    weights = special.softmax(log_evidence * by_evidence)
    mean = weights @ means
    statistics = {"mean": mean, "sd": np.sqrt(weights @ (sds**2 + (means - mean) ** 2))}
    for level in (2.5, 5, 50, 95, 97.5):
        statistics[f"q{level}"] = optimize.brentq(
            lambda x, level=level: weights @ stats.norm.cdf(x, means, sds) - level / 100, -50, 50
        )
    return statistics, weights
