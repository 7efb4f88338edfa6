"""Student's sleep data, with the default t test of Rouder et al. (2009)."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from scipy import special, stats

import bise_ppl as bise

DIFFERENCES = np.array([1.2, 2.4, 1.3, 1.3, 0, 1.0, 1.8, 0.8, 4.6, 1.4])
# By quadrature, and in R's BayesFactor.
BAYES_FACTOR = 17.2589


def no_effect(y, delta=0.0):
    sigma = jnp.exp(numpyro.sample("log_sigma", dist.ImproperUniform(dist.constraints.real, (), ())))
    numpyro.sample("y", dist.Normal(delta * sigma, sigma), obs=y)


def effect(y):
    no_effect(y, numpyro.sample("delta", dist.Cauchy(0.0, 2**-0.5)))


def run(model):
    """Draws from a fine grid."""
    deltas = np.linspace(-2, 5, 701) if model is effect else np.zeros(1)
    delta, log_sigma = (each.ravel() for each in np.meshgrid(deltas, np.linspace(-1.5, 3, 901)))
    log_density = stats.norm.logpdf(DIFFERENCES[:, None] * np.exp(-log_sigma) - delta).sum(0) - 10 * log_sigma
    log_density += stats.cauchy(0, 2**-0.5).logpdf(delta)
    at = np.random.default_rng(0).choice(len(delta), (4, 1000), p=special.softmax(log_density))
    return bise.Run.from_draws(model, {"delta": delta[at], "log_sigma": log_sigma[at]}, {"y": DIFFERENCES})
