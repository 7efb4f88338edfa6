"""A power means the same with a reparameteriser as without."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import factor, handlers, plate, sample
from numpyro.contrib.control_flow import scan
from numpyro.distributions import transforms
from numpyro.infer import autoguide, reparam
from scipy import stats
from scipy.stats import norm

from tests.model.densities import assert_close, log_density, output, traced
from tests.model.truths import rng


def draws_for(model):
    sites = traced(model, {}).sites
    return {
        name: rng().uniform(0.2, 1, (5, *site.shape)) for name, site in sites.items() if site.kind == "latent"
    }


def gain(model, draws, **powers):
    return log_density(model, draws, powers=powers) - log_density(model, draws)


class Doubled(reparam.Reparam):
    """A user's own, whose names follow no pattern."""

    def __call__(self, name, fn, obs):
        value = 2 * sample("half", dist.ImproperUniform(dist.constraints.real, (), ()))
        factor("pull", fn.log_prob(value))
        return None, value


def neutra(model):
    guide = autoguide.AutoDiagonalNormal(model)
    handlers.seed(guide, 0)()
    return reparam.NeuTraReparam(guide, {"auto_loc": np.ones(1), "auto_scale": np.full(1, 0.5)}).reparam(
        model
    )


LOG_NORMAL = stats.lognorm(1).logpdf
WAYS = {
    "location and scale": (reparam.LocScaleReparam(0), lambda: dist.Normal(1, 2), norm(1, 2).logpdf),
    "transform": (reparam.TransformReparam(), dist.LogNormal, LOG_NORMAL),
    "explicit": (reparam.ExplicitReparam(transforms.ExpTransform().inv), dist.LogNormal, LOG_NORMAL),
    "circular": (reparam.CircularReparam(), lambda: dist.VonMises(0.0, 2.0), stats.vonmises(2).logpdf),
    "own": (Doubled(), dist.Normal, norm.logpdf),
    "neutra": (None, dist.LogNormal, LOG_NORMAL),
}


@pytest.mark.parametrize("name", WAYS)
def test_the_prior_and_the_likelihood_are_those_that_were_written(name):
    way, prior, log_prior = WAYS[name]

    def written():
        sample("y", dist.Normal(sample("x", prior())), obs=1.0)

    model = handlers.scope(neutra(written) if way is None else handlers.reparam(written, {"x": way}), "a")
    draws = draws_for(model)
    x = output(traced(model, draws), ("value", "a/x"), draws)
    truth = log_prior(x) + 2 * norm.logpdf(1, x)
    np.testing.assert_allclose(gain(model, draws, prior=2, likelihood=3), truth, rtol=1e-5)


def test_a_decentred_level_is_not_part_of_the_prior():
    @handlers.reparam(config={"theta": reparam.LocScaleReparam(0)})
    def model():
        tau = sample("tau", dist.HalfNormal())
        with plate("group", 3), handlers.scale(scale=2.0):
            sample("theta", dist.Normal(0, tau))

    draws = draws_for(model)
    tau = draws["tau"][:, None]
    theta = 2 * norm.logpdf(tau * draws["theta_decentered"], 0, tau)
    assert_close(gain(model, draws, prior=2), stats.halfnorm.logpdf(draws["tau"]))
    assert_close(gain(model, draws, theta=2, **{"theta[1]": 0.25}), theta @ [1, -0.5, 1])


def test_inside_scan():
    def step(_, scale):
        with handlers.reparam(config={"x": reparam.TransformReparam()}):
            return None, sample("x", dist.LogNormal(0, scale).expand([2]).to_event(1))

    def model():
        scan(step, None, jnp.arange(1.0, 4))

    draws = draws_for(model)
    truth = stats.lognorm(np.arange(1, 4)[:, None]).logpdf(np.exp(draws["x_base"])).sum((1, 2))
    assert_close(gain(model, draws, prior=2), truth)
