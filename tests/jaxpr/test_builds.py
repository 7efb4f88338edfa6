"""What is compiled already never shows in a result."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax import random
from jax.scipy.special import gammaln
from numpyro.contrib.control_flow import scan

import bise_ppl as bise
from problems import assert_matches, fit


def series(y):
    mu = numpyro.sample("mu", dist.Normal())
    scan(lambda _, each: (None, numpyro.sample("y", dist.Normal(mu), obs=each)), None, y)


def test_a_run_is_not_blamed_for_the_error_of_a_special_function():
    """In JAX 0.7 each of these constants is 1e-4 off."""

    def model(y, df):
        numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal()), 1.0), obs=y)
        numpyro.factor("constant", gammaln(df + 0.5) - gammaln(df) - jnp.log(df) / 2)

    mcmc = fit(model, np.zeros(3), np.full(500, 300.0), draws=100, warmup=100)
    assert not bise.Run.from_mcmc(mcmc).health.mismatched


@pytest.mark.parametrize("seeded", [False, True])
def test_transport_through_a_scan_repeats_exactly(seeded):
    key, draws = random.key(1), np.random.default_rng(0).normal(0, 0.5, (4, 1000))
    model = (lambda y: numpyro.handlers.seed(series, key)(y)) if seeded else series
    run = bise.Run.from_draws(model, {"mu": draws}, {"y": np.zeros(3)})
    first, second = (bise.reweight(run, {"y": np.full(3, 20.0)}, transport="always") for _ in range(2))
    assert_matches(first, "mu", 15.0, within=0.03)
    assert first["summary"].identical(second["summary"])
