"""Four posteriors of posteriordb as NumPyro models, each with a changed prior, and Stan's draws of them."""

import json
import zipfile

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from numpyro.infer.reparam import LocScaleReparam

import bise_ppl as bise
from problems import SHARED_DATA

FOLDER = SHARED_DATA / "posteriordb"


def flat(support):
    return dist.ImproperUniform(support, (), ())


def eight_schools(y, sigma, tau_scale=5.0):
    mu = numpyro.sample("mu", dist.Normal(0.0, 5.0))
    tau = numpyro.sample("tau", dist.HalfCauchy(tau_scale))
    with numpyro.plate("school", len(y)):
        numpyro.sample("y", dist.Normal(numpyro.sample("theta", dist.Normal(mu, tau)), sigma), obs=y)


def kilpisjarvi(x, y, pmualpha, psalpha, pmubeta, psbeta):
    alpha = numpyro.sample("alpha", dist.Normal(pmualpha, psalpha))
    beta = numpyro.sample("beta", dist.Normal(pmubeta, psbeta))
    sigma = numpyro.sample("sigma", flat(dist.constraints.positive))
    numpyro.sample("y", dist.Normal(alpha + beta * x, sigma), obs=y)


def garch(y, sigma1, alpha0_prior=None):
    mu = numpyro.sample("mu", flat(dist.constraints.real))
    alpha0 = numpyro.sample("alpha0", alpha0_prior or flat(dist.constraints.positive))
    alpha1 = numpyro.sample("alpha1", flat(dist.constraints.unit_interval))
    beta1 = numpyro.sample("beta1", flat(dist.constraints.interval(0.0, 1 - alpha1)))
    # Without a deterministic site, NumPyro converts every draw of beta1 with the first bound that it saw.
    numpyro.deterministic("persistence", alpha1 + beta1)

    def step(variance, last):
        return alpha0 + alpha1 * (last - mu) ** 2 + beta1 * variance, variance

    variances = jax.lax.scan(step, jnp.full_like(mu, sigma1**2), jnp.asarray(y))[1]
    numpyro.sample("y", dist.Normal(mu, jnp.sqrt(variances)), obs=y)


def gp(x, y, rho_rate=4.0, alpha_scale=2.0):
    rho = numpyro.sample("rho", dist.Gamma(25.0, rho_rate))
    alpha = numpyro.sample("alpha", dist.HalfNormal(alpha_scale))
    sigma = numpyro.sample("sigma", dist.HalfNormal(1.0))
    covariance = alpha**2 * jnp.exp(-((x[:, None] - x) ** 2) / (2 * rho**2)) + sigma * jnp.eye(len(x))
    numpyro.sample("y", dist.MultivariateNormal(jnp.zeros(len(x)), covariance), obs=y)


# For each: the model, the data that it takes, and the change.
CASES = {
    "eight_schools": (eight_schools, ["y", "sigma"], {"tau_scale": 2.0}),
    "kilpisjarvi": (kilpisjarvi, ["x", "y", "pmualpha", "psalpha", "pmubeta", "psbeta"], {"psbeta": 0.012}),
    "garch": (garch, ["y", "sigma1"], {"alpha0_prior": dist.Exponential(1.5)}),
    "gp": (gp, ["x", "y"], {"rho_rate": 4.5, "alpha_scale": 1.5}),
}


def data_of(name):
    data = json.loads((FOLDER / f"{name}.data.json").read_text())
    return {
        key: np.array(data[key], float) if isinstance(data[key], list) else data[key]
        for key in CASES[name][1]
    }


def stan_run(name):
    with zipfile.ZipFile(FOLDER / f"{name}.draws.json.zip") as archive:
        chains = json.loads(archive.read(archive.namelist()[0]))
    frame = pd.concat([pd.DataFrame(draws).assign(chain=number) for number, draws in enumerate(chains)])
    return bise.Run.from_draws(CASES[name][0], frame, data_of(name))


def for_nuts(name):
    """The model in a form that NUTS samples well."""
    model = CASES[name][0]
    return (
        numpyro.handlers.reparam(model, {"theta": LocScaleReparam(0)}) if name == "eight_schools" else model
    )
