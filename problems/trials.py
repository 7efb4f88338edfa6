"""Two trials whose designs are studied by fitting one model to many simulated data sets."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

ROWS, CENTRES, PATIENTS = 100, 20, 30
TREATED = np.arange(ROWS) % 2.0


def two_arms(y):
    """Two arms with Student-t noise: three latent values."""
    control = numpyro.sample("control", dist.Normal(0.0, 5.0))
    effect = numpyro.sample("effect", dist.Normal(0.0, 2.0))
    sigma = numpyro.sample("sigma", dist.HalfNormal(2.0))
    numpyro.sample("y", dist.StudentT(4.0, control + effect * TREATED, sigma), obs=y)


def two_arms_data(count, rng):
    """Half of the data sets have no effect, and half have one of 0.5."""
    effect = 0.5 * (np.arange(count) % 2)
    return 1.0 + effect[:, None] * TREATED + rng.standard_t(4, (count, ROWS))


def centres(y):
    """Two arms in each of 20 centres, whose rates of success vary: 23 latent values."""
    mean = numpyro.sample("mean", dist.Normal(0.0, 2.0))
    effect = numpyro.sample("effect", dist.Normal(0.0, 1.0))
    tau = numpyro.sample("tau", dist.HalfNormal(1.0))
    with numpyro.plate("centre", CENTRES):
        z = numpyro.sample("z", dist.Normal())
        logits = mean + tau * z[None] + effect * jnp.array([[0.0], [1.0]])
        with numpyro.plate("arm", 2):
            numpyro.sample("y", dist.BinomialLogits(logits, PATIENTS), obs=y)


def centres_data(count, rng):
    """Half of the data sets have no effect, and half have one of 0.4 in log odds."""
    effect = 0.4 * (np.arange(count) % 2)
    logits = rng.normal(-0.5, 0.5, (count, 1, CENTRES)) + effect[:, None, None] * np.array([[0.0], [1.0]])
    return rng.binomial(PATIENTS, 1 / (1 + np.exp(-logits)))
