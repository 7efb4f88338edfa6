"""One mean for twelve rows of known noise, in four groups. Its posterior is normal under any normal prior."""

from dataclasses import dataclass

import numpy as np
import numpyro
import numpyro.distributions as dist

import bise_ppl as bise

# The labels are awkward on purpose.
GROUPS = np.repeat(["<b>north</b>", "50% & more", "_$x^2$ [a](b)", "τ ≥ 3 -- {#1}"], 3)
_SCATTER = np.tile([-0.1, 0.0, 0.1], 4)


def model(y, sigma):
    effect = numpyro.sample("effect", dist.Normal(0.0, 1.0))
    with numpyro.plate("row", len(y)):
        numpyro.sample("y", dist.Normal(effect, sigma), obs=y)


@dataclass(frozen=True)
class PooledMean:
    y: np.ndarray
    sigma: float

    @classmethod
    def sound(cls):
        """No prior nearby, and no row or group, brings the mean near zero."""
        return cls(1 + _SCATTER, 0.3)

    @classmethod
    def weak(cls):
        """The data are so noisy that the sign of the mean is the prior's."""
        return cls(0.5 + _SCATTER, 4.0)

    @classmethod
    def lopsided(cls):
        """The mean is positive only because of the first group."""
        return cls(np.where(GROUPS[0] == GROUPS, 1.5, -0.15) + _SCATTER, 0.3)

    def mean(self, loc=0.0, scale=1.0, without=()):
        y = np.delete(self.y, without if len(without) else [])
        return (loc / scale**2 + y.sum() / self.sigma**2) / (1 / scale**2 + len(y) / self.sigma**2)

    def run(self):
        """Exact draws."""
        sd = (1 + len(self.y) / self.sigma**2) ** -0.5
        effect = np.random.default_rng(0).normal(self.mean(), sd, (4, 1000))
        draws = {"effect": np.float32(effect), "diverging": np.zeros(effect.shape, bool)}
        return bise.Run.from_draws(model, draws, {"y": self.y, "sigma": self.sigma})
