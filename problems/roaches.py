"""The roaches of Gelman and Hill (2007, chapter 8.3), whose exact scores come with the data."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd

from problems import SHARED_DATA

PATH = SHARED_DATA / "validation" / "roaches.csv"


def _predictor(x, offset):
    return (
        numpyro.sample("a", dist.Normal(0, 5))
        + x @ numpyro.sample("b", dist.Normal(0, 2.5).expand([3]))
        + offset
    )


def poisson(x, offset, y):
    numpyro.sample("y", dist.Poisson(jnp.exp(_predictor(x, offset))), obs=y)


def row_intercepts(x, offset, y):
    u = numpyro.sample("u", dist.Normal(_predictor(x, offset), numpyro.sample("sigma", dist.HalfNormal(1))))
    numpyro.sample("y", dist.Poisson(jnp.exp(u)), obs=y)


def load(model):
    """The model's settings, its exact leave-one-out scores, and its log evidence."""
    data = pd.read_csv(PATH)
    x = np.c_[np.sqrt(data["roach1"]), data["treatment"], data["senior"]]
    settings = {"x": x, "offset": np.log(data["exposure2"].to_numpy()), "y": data["y"].to_numpy()}
    return (
        settings,
        data[f"elpd_{model.__name__}"].to_numpy(),
        {poisson: -5346.73, row_intercepts: -889.36}[model],
    )
