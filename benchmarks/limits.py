"""Heavy jobs, each warm and beside its limit in one process."""

import numpy as np
import numpyro
import numpyro.distributions as dist

import bise_ppl as bise
from benchmarks.speed import timed
from tests.problems import fit, normal_run


def robust(x, y, scale=1.0, df=8.0, noise=1.0):
    beta = numpyro.sample("beta", dist.Normal(0.0, scale).expand([x.shape[1]]))
    numpyro.sample("y", dist.StudentT(df, x @ beta, noise), obs=y)


def _warm(pool, grid):
    bise.sweep(pool, grid, progress_bar=False)
    return timed(
        bise.sweep, pool, {name: 1.0001 * values for name, values in grid.items()}, progress_bar=False
    )[0]


def likelihood_setting():
    """1,000 degrees of freedom, or 40 by 25 scales of the noise, beside 1,000 prior scales."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((5000, 20), np.float32)
    y = np.float32(x @ rng.normal(0, 0.5, 20) + rng.standard_t(8, 5000))
    pool = bise.Pool(fit(robust, x, y, warmup=300))
    return {
        "prior": _warm(pool, {"scale": np.geomspace(0.3, 10, 1000)}),
        "likelihood": _warm(pool, {"df": np.geomspace(3, 400, 1000)}),
        "two settings": _warm(pool, {"df": np.geomspace(3, 400, 40), "noise": np.linspace(0.9, 1.1, 25)}),
    }


def many_latent_values():
    """1,000 targets, 1,000 latent values and 4,000 draws, beside one float64 product of those sizes."""
    left, right = np.random.default_rng(0).random((2, 1000, 4000))
    product = min(timed(np.matmul, left, right.T)[0] for _ in range(5))
    pool = bise.Pool(normal_run(size=(1000,)))
    return {"sweep": _warm(pool, {"loc": np.linspace(-0.02, 0.02, 1000)}), "matrix product": product}
