"""Calling the sampler by itself, holding its draws against a truth, and some awkward targets."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

import bise_ppl as bise
from bise_ppl._routes.transport import sampler
from problems import assert_less


def transport(run, settings=None, *, seed=0, memory=2e9, max_divergences=0.01, ess=0, **changes):
    """A new `model` takes `settings` whole. Otherwise they change the run's."""
    settings = (settings or {}) if "model" in changes else {**run.settings, **(settings or {})}
    spec = replace(run.program.spec, settings=settings, **changes)
    return sampler.sample(
        spec, run, run.flat, None, seed=seed, memory=memory, max_divergences=max_divergences, ess=ess
    )


def assert_mean(values, truth, *, within):
    """`values` `(chain, draw, ...)` are within four errors of `truth`, and the errors are under `within`."""
    means = np.mean(values, axis=1, dtype=float)
    error = means.std(axis=0, ddof=1) / np.sqrt(len(means))
    assert_less(error, within)
    assert_less(np.abs(means.mean(axis=0) - truth), 4 * error)


def passed(transported):
    """The draws of a result that has no fault."""
    assert not transported.faults
    return transported.run.draws


def two_modes(share, gap, width):
    numpyro.sample("rest", dist.Normal().expand([10]))
    components = dist.Normal(jnp.array([0.0, gap]), jnp.array([1.0, width]))
    numpyro.sample("x", dist.MixtureSameFamily(dist.Categorical(jnp.array([1 - share, share])), components))


def two_modes_run(share, gap, width):
    rng = np.random.default_rng(0)
    second = rng.uniform(size=(4, 1000)) < share
    draws = {
        "x": rng.normal(second * gap, np.where(second, width, 1)),
        "rest": rng.normal(size=(4, 1000, 10)),
    }
    settings = {"share": share, "gap": gap, "width": width}
    return bise.Run.from_draws(
        two_modes, {name: np.float32(value) for name, value in draws.items()}, settings
    )


def centred(y, sigma, tau_scale=5.0, mu_scale=5.0):
    mu, tau = (
        numpyro.sample("mu", dist.Normal(0, mu_scale)),
        numpyro.sample("tau", dist.HalfCauchy(tau_scale)),
    )
    numpyro.sample("y", dist.Normal(numpyro.sample("theta", dist.Normal(mu, tau).expand([8])), sigma), obs=y)
