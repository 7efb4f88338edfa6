"""Posteriors in closed form or by quadrature, which give both exact draws and true means."""

import numpy as np

import bise_ppl as bise
from problems import diagnostic

SHAPE = (4, 1000)


def rng(seed=0):
    return np.random.default_rng(seed)


class Linear:
    """The posterior of `x ~ N(mean, cov)` given `y ~ N(design @ x, sd)`."""

    def __init__(self, cov, design, y, sd=1.0, mean=0.0):
        prior = np.linalg.inv(np.diag(cov) if np.ndim(cov) == 1 else cov)
        scaled = np.asarray(design, float).T / np.square(sd)
        self.cov = np.linalg.inv(prior + scaled @ design)
        self.mean = self.cov @ (scaled @ y + prior @ np.broadcast_to(mean, len(prior)))

    def draws(self, dtype=np.float32):
        return rng().multivariate_normal(self.mean, self.cov, SHAPE).astype(dtype)


class Grid:
    """A posterior of a few scalars by the midpoint rule, each over its own `(low, high)`."""

    def __init__(self, log_density, *ranges):
        count = round(250_000 ** (1 / len(ranges)) if len(ranges) > 1 else 20_000)
        self.steps = [(high - low) / count for low, high in ranges]
        axes = [low + (high - low) * (np.arange(count) + 0.5) / count for low, high in ranges]
        self.points = [axis.ravel() for axis in np.meshgrid(*axes, indexing="ij")]
        with np.errstate(divide="ignore"):
            log_p = log_density(*self.points)
        self.p = np.exp(log_p - log_p.max())
        self.log_evidence = np.log(self.p.sum() * np.prod(self.steps)) + log_p.max()
        self.p /= self.p.sum()
        self.means = [self.p @ axis for axis in self.points]
        self.mean = self.means[0]

    def draws(self, dtype=np.float32):
        at = rng().choice(len(self.p), SHAPE, p=self.p)
        found = [axis[at].astype(dtype) for axis in self.points]
        return found if len(found) > 1 else found[0]


def total(log_density, data):
    """A log density summed over `data`, at each of some parameters."""
    return sum(log_density(value) for value in data)


def location(y, scale=1.0, sd=1.0, loc=0.0):
    """The posterior of a normal mean with the prior `N(loc, scale)`."""
    return Linear([scale**2], np.ones((len(y), 1)), y, sd, loc)


def run_of(model, draws, check=False, **settings):
    return bise.Run.from_draws(model, draws, settings, check=check)


def reason(result):
    return str(diagnostic(result, "reason"))


def reweight(run, *args, transport=False, **options):
    """By weights and without the probe, so that what is flagged is flagged by the model's own description."""
    return bise.reweight(run, *args, probe=False, transport=transport, **options)
