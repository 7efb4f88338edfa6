"""Heavy jobs, each warm and beside its limit in one process."""

import numpy as np
import numpyro
import numpyro.distributions as dist

import bise_ppl as bise
from benchmarks.speed import timed
from problems import fit, normal_run


def robust(x, y, scale=1.0, df=8.0, noise=1.0):
    beta = numpyro.sample("beta", dist.Normal(0.0, scale).expand([x.shape[1]]))
    numpyro.sample("y", dist.StudentT(df, x @ beta, noise), obs=y)


def linear(x, y):
    beta = numpyro.sample("beta", dist.Normal().expand([x.shape[1]]))
    numpyro.sample("y", dist.Normal(x @ beta), obs=y)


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


def appended_rows():
    """100 rows appended to a million, beside 100 appended to a thousand."""
    rng, found = np.random.default_rng(0), {}
    for name, rows in (("a thousand rows", 1000), ("a million rows", 1_000_000)):
        x = rng.standard_normal((rows + 200, 5), np.float32)
        y = x.sum(axis=1) + rng.standard_normal(rows + 200, np.float32)
        covariance = np.linalg.inv(np.eye(5) + np.float64(x[:rows].T) @ x[:rows])
        beta = rng.multivariate_normal(covariance @ (np.float64(y[:rows]) @ x[:rows]), covariance, (4, 1000))
        pool = bise.Pool(
            bise.Run.from_draws(linear, {"beta": np.float32(beta)}, {"x": x[:rows], "y": y[:rows]})
        )
        for new in (np.arange(rows + 100), np.r_[:rows, rows + 100 : rows + 200]):
            found[name] = timed(bise.reweight, pool, {"x": x[new], "y": y[new]})[0]
    return found
