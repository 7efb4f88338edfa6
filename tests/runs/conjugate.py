"""A model whose posterior and evidence are known in closed form."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import SVI, Trace_ELBO
from scipy import stats

import bise_ppl as bise
from problems import assert_matches, diagnostic

Y = np.array([0.4, 1.3, 0.7])
SETTINGS = {"y": Y}


def model(y, scale=1.0):
    x = numpyro.sample("x", dist.Normal(0.0, scale))
    s = numpyro.sample("s", dist.LogNormal(0.0, 1.0))
    numpyro.sample("y", dist.Normal(x, 1.0), obs=y)
    numpyro.sample("w", dist.LogNormal(jnp.log(s), 1.0), obs=1.0)


def mean(scale=1.0):
    return Y.sum() / (len(Y) + scale**-2)


def log_evidence(scale=1.0):
    return stats.multivariate_normal(cov=np.eye(3) + scale**2).logpdf(Y) + stats.norm(0, 2**0.5).logpdf(0)


def exact_run(scale=1.0, seed=0):
    rng, shape = np.random.default_rng(seed), (4, 1000)
    draws = {
        "x": rng.normal(mean(scale), (3 + scale**-2) ** -0.5, shape),
        "s": rng.lognormal(0, 0.5**0.5, shape),
    }
    return bise.Run.from_draws(
        model, {name: np.float32(value) for name, value in draws.items()}, {"y": Y, "scale": scale}
    )


def svi_of(guide, of=model, **static):
    """An SVI that is never run. The tests set its params by hand, wide and off centre."""
    return SVI(of, guide, numpyro.optim.Adam(0.1), Trace_ELBO(), **static)


def assert_right(runs, *, probe=False, evidence=True):
    """The posterior at scale 0.7, and its evidence against a first run that is normalised."""
    result = bise.reweight(runs, {"scale": 0.7}, probe=probe)
    assert_matches(result, "x", mean(0.7), within=0.025)
    assert_matches(result, "s", np.exp(0.25), within=0.05)
    if evidence:
        error = diagnostic(result, "mcse_log_evidence_ratio")
        assert abs(diagnostic(result, "log_evidence_ratio") - log_evidence(0.7)) < 4 * error < 0.2
    return result


def dependent_guide(data, scale=1.0):
    x = numpyro.sample("x", dist.Normal(numpyro.param("loc", 0.0), 0.8))
    numpyro.sample("s", dist.LogNormal(0.2 * x, 1.0))


def mean_field_guide(*args, **kwargs):
    numpyro.sample("x", dist.Normal(numpyro.param("loc", 0.0), 0.8))
    numpyro.sample("s", dist.LogNormal(0.1, 1.0))


def mapped_guide(y, scale=1.0, stated=1.0):
    free = numpyro.sample("free", dist.Normal(numpyro.param("loc", 0.0), 1.0).expand([2]).to_event())
    numpyro.sample("x", dist.Delta(free[0]))
    numpyro.sample("s", dist.Delta(jnp.exp(free[1]), log_density=-stated * free[1]))


NORMAL = {"x_auto_loc": 0.3, "x_auto_scale": 0.8, "s_auto_loc": 0.2, "s_auto_scale": 1.0}
JOINT = {"auto_loc": np.float32([0.3, 0.2]), "auto_scale_tril": np.float32([[0.9, 0], [0.2, 1.0]])}
