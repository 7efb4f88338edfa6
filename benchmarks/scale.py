"""Time and peak memory as one size at a time grows tenfold. Each call expects a fresh process.

The model is a linear regression, whose posterior can be drawn exactly. The sweep is of the prior's scale, or
of the noise, which makes every target evaluate the likelihood.
"""

import time

import numpy as np
import numpyro
import numpyro.distributions as dist

import bise_ppl as bise
from benchmarks.memory import peak_bytes

USUAL = {"draws": 4000, "rows": 10_000, "targets": 1000, "latent values": 100, "runs": 2}


def regression(x, y, scale, noise=1.0):
    beta = numpyro.sample("beta", dist.Normal(0.0, scale).expand([x.shape[1]]))
    numpyro.sample("y", dist.Normal(x @ beta, noise), obs=y)


def measure(grown=None, setting="scale"):
    draws, rows, targets, latent, runs = (size * (10 if name == grown else 1) for name, size in USUAL.items())
    rng = np.random.default_rng(0)
    x = rng.standard_normal((rows, latent), np.float32)
    y = x @ rng.normal(0, latent**-0.5, latent).astype(np.float32) + rng.standard_normal(rows, np.float32)
    sources = []
    for scale in np.linspace(1.0, 1.01, runs):
        covariance = np.linalg.inv(x.T @ x + np.eye(latent) / scale**2)
        beta = rng.multivariate_normal(covariance @ (x.T @ y), covariance, (4, draws // 4), method="cholesky")
        sources.append(({"beta": np.float32(beta)}, {"x": x, "y": y, "scale": scale}))
    start = time.perf_counter()
    pool = bise.Pool([bise.Run.from_draws(regression, *source) for source in sources])
    grid = {setting: np.linspace(0.998, 1.002, targets)}
    study = bise.sweep(
        pool, grid, settings={"scale": 1.0} if setting == "noise" else None, progress_bar=False
    )
    return {
        "seconds": time.perf_counter() - start,
        "peak GB": peak_bytes() / 1e9,
        "reliable": float(study["diagnostics"]["reliable"].mean()),
    }
