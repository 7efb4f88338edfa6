"""The models of the timings. Each takes `scale`, which sets a prior, and has a range to sweep it over."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.contrib.control_flow import scan

import problems


def schools(y, sigma, scale):
    problems.eight_schools(y, sigma, tau_scale=scale)


def logistic(x, y, scale):
    beta = numpyro.sample("beta", dist.Normal(0.0, scale).expand([x.shape[1]]))
    with numpyro.plate("row", len(y)):
        numpyro.sample("y", dist.Bernoulli(logits=x @ beta), obs=y)


def hierarchical(y, scale):
    mu = numpyro.sample("mu", dist.Normal(0.0, 5.0))
    tau = numpyro.sample("tau", dist.HalfNormal(scale))
    with numpyro.plate("group", len(y)):
        theta = numpyro.sample("theta", dist.Normal(mu, tau))
        numpyro.sample("y", dist.Normal(theta, 0.5), obs=y)


def series(y, scale):
    """Exponential smoothing."""
    rate = numpyro.sample("rate", dist.Beta(2.0, 2.0))
    noise = numpyro.sample("noise", dist.HalfNormal(scale))

    def step(level, observed):
        value = numpyro.sample("y", dist.Normal(level, noise), obs=observed)
        return level + rate * (value - level), None

    scan(step, jnp.zeros(()), y)


def logistic_data(rows=10_000, columns=20):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, columns)).astype(np.float32)
    chance = 1 / (1 + np.exp(-x @ rng.normal(0, 0.4, columns)))
    return {"x": x, "y": (rng.uniform(size=rows) < chance).astype(np.int32)}


def _series_data():
    steps, noise = np.random.default_rng(0).normal(size=(2, 500))
    return {"y": np.cumsum(0.3 * steps) + noise}


# A model, its data, the run's scale, and the ends of the sweep.
CASES = {
    "eight schools": (schools, lambda: {"y": problems.Y, "sigma": problems.SIGMA}, 5.0, (0.5, 25)),
    "logistic": (logistic, logistic_data, 1.0, (0.3, 10)),
    "hierarchical": (
        hierarchical,
        lambda: {"y": np.random.default_rng(0).normal(1, 1.2, 1000)},
        1.0,
        (0.3, 10),
    ),
    "scan": (series, _series_data, 1.0, (0.3, 10)),
}
