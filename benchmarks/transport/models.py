"""Models in the forms of NumPyro's examples and of posteriordb, each with a maker of simulated data."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import lax
from jax.experimental.ode import odeint
from numpyro import sample
from numpyro.contrib.control_flow import scan
from scipy import integrate, special


def noise(location, scale, df=None):
    return dist.Normal(location, scale) if df is None else dist.StudentT(df, location, scale)


def regression(x, y, robust=False, spread_by=None):
    """posteriordb's kidiq, with predictors that are neither centred nor scaled."""
    intercept = sample("intercept", dist.Normal(0, 100))
    beta = sample("beta", dist.Normal(0, 10).expand([x.shape[1]]))
    sigma = sample("sigma", dist.HalfCauchy(2.5))
    if spread_by is not None:
        sigma = sigma * jnp.exp(sample("gamma", dist.Normal(0, 1)) * spread_by)
    df = sample("df", dist.Gamma(2, 0.1)) if robust else None
    sample("y", noise(intercept + x @ beta, sigma, df), obs=y)


def regression_data(rng):
    school, iq, age = rng.uniform(size=868) < 0.8, rng.normal(100, 15, 868), rng.normal(23, 3, 868)
    y = 26 + 6 * school + 0.56 * iq + 14 * np.exp(-0.25 * school) * rng.standard_t(5, 868)
    return np.c_[school, iq, age, school * iq], y


def logistic(x, y, scale=2.5, probit=False, pooled=False):
    """posteriordb's wells, with more predictors."""
    scale = sample("scale", dist.HalfNormal(1)) if pooled else scale
    eta = sample("intercept", dist.Normal(0, 2.5)) + x @ sample(
        "beta", dist.Normal(0, scale).expand([x.shape[1]])
    )
    sample("y", dist.Bernoulli(dist.Normal().cdf(eta)) if probit else dist.Bernoulli(logits=eta), obs=y)


def logistic_data(rng):
    x = rng.normal(size=(3000, 24)) + 0.5 * rng.normal(size=(3000, 1))
    return x, (rng.uniform(size=3000) < special.expit(0.3 + x @ rng.normal(0, 0.25, 24))).astype(int)


def counts(x, y, family="poisson"):
    """The roaches of Gelman and Hill."""
    eta = sample("intercept", dist.Normal(0, 5)) + x @ sample(
        "beta", dist.Normal(0, 2.5).expand([x.shape[1]])
    )
    if family == "negative binomial":
        sample("y", dist.NegativeBinomial2(jnp.exp(eta), sample("phi", dist.Exponential(1))), obs=y)
    elif family == "zero-inflated":
        sample("y", dist.ZeroInflatedPoisson(sample("gate", dist.Beta(1, 1)), jnp.exp(eta)), obs=y)
    elif family == "lognormal":
        tau = sample("tau", dist.HalfNormal(2))
        sample("y", dist.Poisson(jnp.exp(sample("log_rate", dist.Normal(eta, tau)))), obs=y)
    else:
        sample("y", dist.Poisson(jnp.exp(eta)), obs=y)


def counts_data(rng):
    x = np.c_[rng.gamma(0.6, 0.7, 262), rng.uniform(size=(262, 2)) < [0.6, 0.3]]
    return x, rng.poisson(np.exp(2.8 + x @ [0.7, -0.5, -0.4]) * rng.gamma(0.8, 1.25, 262))


def radon(county, floor, y, uranium, use_uranium=False, slopes=False, df=None):
    """posteriordb's radon, with centred intercepts."""
    mean = sample("mu", dist.Normal(0, 10))
    if use_uranium:
        mean = mean + sample("gamma", dist.Normal(0, 10)) * uranium
    tau, sigma = sample("tau", dist.HalfNormal(1)), sample("sigma", dist.HalfNormal(1))
    beta = sample("beta", dist.Normal(0, 10))
    spread = sample("tau_beta", dist.HalfNormal(1)) if slopes else None
    with numpyro.plate("county", len(uranium)):
        alpha = sample("alpha", dist.Normal(mean, tau))
        if slopes:
            beta = (beta + spread * sample("z", dist.Normal()))[county]
    sample("y", noise(alpha[county] + beta * floor, sigma, df), obs=y)


def radon_data(rng):
    county = np.r_[np.arange(85), np.zeros(120, int), rng.integers(0, 85, 714)]
    uranium, floor = rng.normal(0, 0.4, 85), rng.uniform(size=919) < 0.25
    alpha, beta = 1.5 + 0.7 * uranium + rng.normal(0, 0.3, 85), rng.normal(-0.7, 0.35, 85)
    y = alpha[county] + beta[county] * floor + 0.6 * rng.standard_t(6, 919)
    return {"county": county, "floor": floor * 1.0, "y": y, "uranium": uranium}


def sleep(y, correlated=False, curved=False, df=None):
    """The sleep study: a line for each person, not centred."""
    days = jnp.arange(y.shape[1]) - 4.5
    mean = sample("mean", dist.Normal(jnp.array([300.0, 0.0]), 100))
    scales, sigma = sample("scales", dist.HalfNormal(50).expand([2])), sample("sigma", dist.HalfNormal(50))
    z = sample("z", dist.Normal().expand([len(y), 2]))
    if correlated:
        z = z @ sample("root", dist.LKJCholesky(2, 2.0)).T
    own = mean + z * scales
    line = own[:, :1] + own[:, 1:] * days + (sample("curve", dist.Normal(0, 5)) * days**2 if curved else 0)
    sample("y", noise(line, sigma, df), obs=y)


def sleep_data(rng):
    own = rng.multivariate_normal([298, 10], [[1400, 150], [150, 36]], 28)
    return own[:, :1] + own[:, 1:] * (np.arange(10) - 4.5) + 20 * rng.standard_t(5, (28, 10))


def items(y, discriminate=False, ability_mean=0.0):
    """posteriordb's item response models."""
    spread = sample("spread", dist.HalfNormal(2))
    ability = sample("ability", dist.Normal(ability_mean, 1).expand([len(y)]))
    difficulty = sample("difficulty", dist.Normal(0, 2).expand([y.shape[1]]))
    if discriminate:
        spread = spread * sample("discrimination", dist.LogNormal(0, 0.3).expand([y.shape[1]]))
    sample("y", dist.Bernoulli(logits=spread * ability[:, None] - difficulty), obs=y)


def items_data(rng):
    eta = rng.lognormal(0.2, 0.3, 14) * rng.normal(size=(330, 1)) - rng.normal(size=14)
    return (rng.uniform(size=eta.shape) < special.expit(eta)).astype(int)


def groups(y, error, df=None, x=None):
    """A centred meta-analysis of many studies."""
    mean, tau = sample("mu", dist.Normal(0, 5)), sample("tau", dist.HalfCauchy(5))
    if x is not None:
        mean = mean + sample("beta", dist.Normal(0, 5)) * x
    with numpyro.plate("study", len(y)):
        sample("y", dist.Normal(sample("theta", noise(mean, tau, df)), error), obs=y)


def groups_data(rng):
    x, error = rng.normal(size=997), rng.uniform(0.3, 0.9, 997)
    return x, 1 + 0.5 * x + rng.standard_t(6, 997) + error * rng.normal(size=997), error


def horseshoe(x, y, tau_scale=0.1, df=None):
    """NumPyro's horseshoe regression, regularised as by Piironen and Vehtari."""
    tau, sigma = sample("tau", dist.HalfCauchy(tau_scale)), sample("sigma", dist.HalfNormal(2))
    with numpyro.plate("predictor", x.shape[1]):
        scale, z = tau * sample("local", dist.HalfCauchy(1)), sample("z", dist.Normal())
    sample("y", noise(x @ (z * scale / jnp.sqrt(1 + scale**2)), sigma, df), obs=y)


def horseshoe_data(rng):
    x = rng.normal(size=(120, 25))
    return x, x[:, :3] @ [1.0, -0.6, 0.4] + rng.standard_t(6, 120)


def process(x, y, matern=False, trend=False):
    """NumPyro's Gaussian process regression."""
    variance, length, nugget = (
        sample(name, dist.LogNormal(0, 2)) for name in ("variance", "length", "nugget")
    )
    distance = jnp.abs(x[:, None] - x) / length
    kernel = (
        (1 + 3**0.5 * distance) * jnp.exp(-(3**0.5) * distance) if matern else jnp.exp(-(distance**2) / 2)
    )
    mean = sample("slope", dist.Normal(0, 2)) * x if trend else jnp.zeros(len(x))
    sample("y", dist.MultivariateNormal(mean, variance * kernel + (nugget + 1e-3) * jnp.eye(len(x))), obs=y)


def process_data(rng):
    x = rng.uniform(-2, 2, 50)
    return x, 0.5 * x + np.sin(3 * x) + 0.25 * rng.normal(size=50)


def predation(y, df=None, capacity=False):
    """NumPyro's predator and prey, solved by `odeint`."""
    first = sample("first", dist.LogNormal(np.log(10), 1).expand([2]))
    rates = sample("rates", dist.LogNormal(np.log([1.0, 0.05, 1.0, 0.05]), 0.5))
    crowding = sample("crowding", dist.HalfNormal(0.003)) if capacity else 0.0

    def slope(z, t, rates, crowding):
        return z * jnp.stack([rates[0] - rates[1] * z[1] - crowding * z[0], rates[3] * z[0] - rates[2]])

    z = odeint(
        slope, first, jnp.arange(len(y), dtype=float), rates, crowding, rtol=1e-5, atol=1e-4, mxstep=200
    )
    sample("y", noise(jnp.log(z), sample("sigma", dist.LogNormal(-1, 1).expand([2])), df), obs=np.log(y))


def predation_data(rng):
    def slope(z, t):
        return z * [0.55 - 0.028 * z[1], 0.024 * z[0] - 0.8]

    return integrate.odeint(slope, [33, 6], np.arange(14)) * rng.lognormal(0, 0.2, (14, 2))


def mixture(y, components=2, df=None, shared=False):
    """posteriordb's low-dimensional mixture, with ordered means."""
    ordered = dist.transforms.OrderedTransform()
    means = sample("means", dist.TransformedDistribution(dist.Normal(0, 3).expand([components]), ordered))
    scales = (
        sample("scale", dist.HalfNormal(2))
        if shared
        else sample("scales", dist.LogNormal(0, 0.5).expand([components]))
    )
    weights = sample("weights", dist.Dirichlet(jnp.full(components, 5.0)))
    sample("y", dist.MixtureSameFamily(dist.Categorical(weights), noise(means, scales, df)), obs=y)


def mixture_data(rng):
    return rng.normal(rng.choice([-4.0, 2.0, 5.5], 600, p=[0.45, 0.35, 0.2]), 1.0)


def volatility(y, df=None, premium=False):
    """NumPyro's stochastic volatility."""
    walk = sample("s", dist.GaussianRandomWalk(sample("sigma", dist.Exponential(10)), len(y)))
    mean = sample("premium", dist.Normal(0, 1)) * jnp.exp(walk) if premium else 0.0
    sample("y", noise(mean, jnp.exp(walk), df), obs=y)


def volatility_data(rng):
    return np.exp(np.cumsum(rng.normal(0, 0.2, 180))) * rng.standard_t(10, 180)


def garch(y, df=None, asymmetric=False):
    """posteriordb's GARCH(1, 1), whose last bound depends on another site."""
    mu, floor = sample("mu", dist.Normal(0, 10)), sample("alpha0", dist.HalfNormal(5))
    alpha = sample("alpha1", dist.Uniform(0, 1))
    beta = sample("beta1", dist.Uniform(0, 1 - alpha))
    tilt = sample("tilt", dist.Normal(0, 1)) if asymmetric else 0.0

    def step(variance, value):
        return floor + alpha * (value - mu - tilt) ** 2 + beta * variance, variance

    variances = lax.scan(step, jnp.ones(()), y)[1]
    numpyro.deterministic("persistence", alpha + beta)
    sample("y", noise(mu, jnp.sqrt(variances), df), obs=y)


def garch_data(rng):
    y, variance = [], 1.0
    for shock in rng.standard_t(8, 400):
        y.append(5 + np.sqrt(variance) * shock)
        variance = 0.6 + 0.35 * (y[-1] - 5) ** 2 + 0.3 * variance
    return np.array(y)


def smoothing(y, drifting=False, df=None):
    """Exponential smoothing in NumPyro's `scan`, as in its forecasting tutorial."""
    rate, sigma = sample("rate", dist.Beta(2, 2)), sample("sigma", dist.HalfNormal(2))
    drift = sample("drift", dist.Normal(0, 1)) if drifting else 0.0

    def step(level, observed):
        value = sample("y", noise(level, sigma, df), obs=observed)
        return level + drift + rate * (value - level), None

    scan(step, sample("level", dist.Normal(0, 5)), y)


def smoothing_data(rng):
    return np.cumsum(rng.normal(0.15, 0.4, 300)) + rng.standard_t(5, 300)
