"""Models with known answers, and cheap ways to get runs of them. No truth here comes from the package."""

from pathlib import Path

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS
from scipy import stats
from scipy.signal import lfilter

import bise_ppl as bise

SHARED_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"

# Rubin (1981).
Y = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
SIGMA = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])


def eight_schools(y, sigma, tau_scale=5.0, mu_scale=5.0):
    mu = numpyro.sample("mu", dist.Normal(0.0, mu_scale))
    tau = numpyro.sample("tau", dist.HalfCauchy(tau_scale))
    with numpyro.plate("school", len(y)):
        z = numpyro.sample("z", dist.Normal())
        theta = numpyro.deterministic("theta", mu + tau * z)
        numpyro.sample("y", dist.Normal(theta, sigma), obs=y)


class Schools:
    """The eight-schools posterior by quadrature over tau, with mu and theta integrated out."""

    def __init__(self, tau_scale=5.0, mu_scale=5.0, y=Y, sigma=SIGMA, log_prior=None, points=20001):
        self.y, self.sigma = y, sigma
        self.settings = {"y": y, "sigma": sigma, "tau_scale": tau_scale, "mu_scale": mu_scale}
        self.tau, step = np.geomspace(1e-7, 1e4, points), np.log(1e11) / (points - 1)
        variance = sigma**2 + self.tau[:, None] ** 2
        self.precision = 1 / mu_scale**2 + (1 / variance).sum(1)
        self.mu = (y / variance).sum(1) / self.precision
        log_joint = stats.norm.logpdf(y, 0, np.sqrt(variance)).sum(1) + self.mu**2 * self.precision / 2
        log_joint -= np.log(mu_scale**2 * self.precision) / 2
        log_joint += (log_prior or stats.halfcauchy(0, tau_scale).logpdf)(self.tau)
        mass = np.exp(log_joint - log_joint.max()) * self.tau * step
        self.log_evidence, self.p = np.log(mass.sum()) + log_joint.max(), mass / mass.sum()
        pull = self.tau[:, None] ** 2 / variance
        theta = pull * y + (1 - pull) * self.mu[:, None]
        self.mean = {"mu": self.p @ self.mu, "tau": self.p @ self.tau, "theta": self.p @ theta}
        squares = {"mu": self.mu**2 + 1 / self.precision, "tau": self.tau**2}
        self.sd = {name: np.sqrt(self.p @ square - self.mean[name] ** 2) for name, square in squares.items()}

    def draws(self, seed, shape=(4, 1000)):
        """Exact, independent draws."""
        rng = np.random.default_rng(seed)
        at = rng.choice(len(self.p), shape, p=self.p)
        tau, mu = self.tau[at], rng.normal(self.mu[at], self.precision[at] ** -0.5)
        precision = 1 + (tau[..., None] / self.sigma) ** 2
        z = rng.normal(tau[..., None] * (self.y - mu[..., None]) / self.sigma**2 / precision, precision**-0.5)
        return {"mu": np.float32(mu), "tau": np.float32(tau), "z": np.float32(z)}

    def run(self, seed=0, shape=(4, 1000)):
        return bise.Run.from_draws(eight_schools, self.draws(seed, shape), self.settings)


def ar1(rho, shape=(4, 1000), seed=0):
    """Stationary standard normal chains `(chain, draw, ...)` with lag-one correlation `rho`."""
    noise = np.random.default_rng(seed).normal(size=(shape[0], shape[1] + 200, *shape[2:]))
    return lfilter([np.sqrt(1 - rho**2)], [1, -rho], noise, axis=1)[:, 200:]


def normal(loc=0.0, scale=1.0, size=()):
    """A posterior that is its own prior, so that every answer is known."""
    numpyro.sample("x", dist.Normal(loc, scale).expand(size))


def normal_run(loc=0.0, scale=1.0, size=(), *, seed=0, shape=(4, 1000), rho=0.0):
    """Exact draws of `normal`, as AR(1) chains with lag-one correlation `rho`."""
    noise = np.random.default_rng(seed).normal(size=(*shape, *size))
    for step in range(1, shape[1] if rho else 0):
        noise[:, step] = rho * noise[:, step - 1] + np.sqrt(1 - rho**2) * noise[:, step]
    return bise.Run.from_draws(normal, {"x": loc + scale * noise}, {"loc": loc, "scale": scale, "size": size})


def fit(model, *args, seed=0, chains=4, draws=1000, warmup=500, kernel=None, **kwargs):
    """A NUTS run whose chains are vectorised, so that it compiles once."""
    kernel = kernel or NUTS(model, target_accept_prob=0.9)
    options = {"chain_method": "vectorized", "progress_bar": False}
    mcmc = MCMC(kernel, num_warmup=warmup, num_samples=draws, num_chains=chains, **options)
    mcmc.run(jax.random.key(seed), *args, **kwargs)
    return mcmc


def stat(result, name, statistic="mean", group="summary"):
    return result[group][name].sel(statistic=statistic).values


def diagnostic(result, name):
    return result["diagnostics"][name].values[()]


def assert_less(small, large):
    """Unlike NumPy's `assert_array_less`, this fails where both sides are NaN, or are empty."""
    holds = np.less(small, large)
    assert np.size(holds), "nothing was compared"
    assert np.all(holds), f"{small} is not less than {large}"


def assert_matches(result, name, truth, *, within, statistic="mean", truth_error=0.0):
    """Reliable, within four standard errors of the truth, and with those errors under `within`."""
    assert np.all(diagnostic(result, "reliable")), diagnostic(result, "reason")
    error = stat(result, name, f"mcse_{statistic}")
    assert_less(error, within)
    assert_less(np.abs(stat(result, name, statistic) - truth), 4 * np.hypot(error, truth_error))


# The example of the priorsense package (Kallioinen, Paananen, Bürkner and Vehtari).
CONFLICT = np.array(
    [9.5, 10.2, 9.1, 9.1, 10.3, 10.9, 11.7, 10.3, 9.6, 8.6, 9.1, 11.1, 9.3, 10.5, 9.7, 10.3, 10.0]
)
CONFLICT = np.r_[CONFLICT, 9.8, 9.6, 8.3, 10.2, 9.8, 10.0, 10.0, 9.1]


def conflict(y):
    mu = numpyro.sample("mu", dist.Normal(0.0, 1.0))
    sigma = numpyro.sample("sigma", dist.HalfNormal(2.5))
    numpyro.sample("y", dist.Normal(mu, sigma), obs=y)


def conflict_run(seed):
    """Exact draws of `conflict`: sigma by quadrature, with mu integrated out, then mu given sigma."""
    rng, sigma, n = np.random.default_rng(seed), np.geomspace(0.2, 30, 20001), len(CONFLICT)
    precision = 1 + n / sigma**2
    mu = CONFLICT.sum() / sigma**2 / precision
    log_p = -(n - 1) * np.log(sigma) - (CONFLICT**2).sum() / (2 * sigma**2) - sigma**2 / 12.5
    log_p += mu**2 * precision / 2 - np.log(precision) / 2
    at = rng.choice(len(sigma), (4, 1000), p=np.exp(log_p) / np.exp(log_p).sum())
    draws = {"mu": np.float32(rng.normal(mu[at], precision[at] ** -0.5)), "sigma": np.float32(sigma[at])}
    return bise.Run.from_draws(conflict, draws, {"y": CONFLICT})
