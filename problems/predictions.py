"""Three predictions with closed forms. Every variance is known, so each model is linear and Gaussian.

Each has one inline prior, `Normal(0, 1)` on the site `effect`, which the targets change.
"""

from collections.abc import Callable
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.contrib.control_flow import scan
from scipy import stats

import bise_ppl as bise


@dataclass(frozen=True)
class Prediction:
    """A model in which everything is linear in z, where z[0] is the effect and the rest are standard normal.

    `data` and `predicted` are the matrices that give the observed and the predicted values from z. Their
    noise is a part of z. `latent` has such a matrix for each latent site.
    """

    model: Callable
    settings: dict
    predict: dict
    site: str
    latent: dict
    data: np.ndarray
    predicted: np.ndarray

    def _posterior(self, loc, scale):
        size = self.data.shape[1]
        mean, prior = np.r_[loc, np.zeros(size - 1)], np.diag(np.r_[scale**2, np.ones(size - 1)])
        gain = np.linalg.solve(self.data @ prior @ self.data.T, self.data @ prior).T
        return mean + gain @ (self.settings["y"] - self.data @ mean), prior - gain @ self.data @ prior

    def truth(self, loc=0.0, scale=1.0):
        """The predicted values' distribution, under the prior `Normal(loc, scale)` on the effect."""
        mean, covariance = self._posterior(loc, scale)
        variance = np.diag(self.predicted @ covariance @ self.predicted.T)
        return stats.norm(self.predicted @ mean, np.sqrt(variance))

    def run(self, seed=0, shape=(4, 1000)):
        """Exact draws."""
        z = np.random.default_rng(seed).multivariate_normal(*self._posterior(0.0, 1.0), shape, method="eigh")
        draws = {name: np.float32(z @ matrix.T) for name, matrix in self.latent.items()}
        return bise.Run.from_draws(self.model, draws, self.settings)


def line(x, y=None):
    effect = numpyro.sample("effect", dist.Normal(0.0, 1.0))
    level = numpyro.sample("level", dist.Normal(0.0, 1.0))
    with numpyro.plate("row", len(x)):
        numpyro.sample("y", dist.Normal(level + effect * x, 1.0), obs=y)


def regression():
    x, new_x = np.linspace(-1, 1, 6), np.array([-2.0, 0.0, 3.0])
    z = np.eye(2 + 6 + 3)
    data, predicted = (z[1] + np.outer(at, z[0]) + noise for at, noise in ((x, z[2:8]), (new_x, z[8:])))
    settings = {"x": x, "y": np.array([-0.4, 0.3, -0.2, 1.1, 0.9, 1.6])}
    latent = {"effect": z[0], "level": z[1]}
    return Prediction(line, settings, {"x": new_x, "y": None}, "y", latent, data, predicted)


def grouped(group, num_groups, y=None):
    effect = numpyro.sample("effect", dist.Normal(0.0, 1.0))
    with numpyro.plate("group", num_groups):
        theta = numpyro.sample("theta", dist.Normal(effect, 2.0))
    with numpyro.plate("row", len(group)):
        numpyro.sample("y", dist.Normal(theta[group], 1.0), obs=y)


def new_group():
    """One more row of the old group 2, and one of a fourth group."""
    group, new = np.repeat([0, 1, 2], 2), np.array([2, 3])
    z = np.eye(1 + 4 + 6 + 2)
    theta = z[0] + 2 * z[1:5]
    settings = {"group": group, "num_groups": 3, "y": np.array([-1.2, -0.3, 0.8, 1.5, 4.1, 3.2])}
    predict = {"group": new, "num_groups": 4, "y": None}
    latent = {"effect": z[0], "theta": theta[:3]}
    return Prediction(grouped, settings, predict, "y", latent, theta[group] + z[5:11], theta[new] + z[11:])


def walk(y, future=0):
    """A level that drifts, seen through noise. It forecasts as NumPyro's tutorial does, by running on."""
    effect = numpyro.sample("effect", dist.Normal(0.0, 1.0))

    def step(last, _):
        level = numpyro.sample("level", dist.Normal(last + effect, 1.0))
        return level, numpyro.sample("y", dist.Normal(level, 1.0))

    with numpyro.handlers.condition(data={"y": jnp.asarray(y)}):
        _, path = scan(step, 0.0, None, length=len(y) + future)
    if future:
        numpyro.deterministic("forecast", path[-future:])


def random_walk():
    z = np.eye(1 + 8 + 8)
    level = np.cumsum(z[0] + z[1:9], axis=0)
    seen = level + z[9:]
    settings = {"y": np.array([0.9, 0.4, 2.2, 2.0, 3.1])}
    latent = {"effect": z[0], "level": level[:5]}
    return Prediction(walk, settings, {"future": 3}, "forecast", latent, seen[:5], seen[5:])


PREDICTIONS = {"regression": regression, "new group": new_group, "random walk": random_walk}
