"""Eight schools under a new prior, by reweighting and by a refit. Run it with `python -m bise_ppl.demo`."""

import time

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import MCMC, NUTS

import bise_ppl as bise

# The effects of coaching in eight schools, and their standard errors (Rubin, 1981).
_Y = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
_SIGMA = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])


def _eight_schools(y: np.ndarray, sigma: np.ndarray, tau_scale: float) -> None:
    mu = numpyro.sample("mu", dist.Normal(0.0, 5.0))
    tau = numpyro.sample("tau", dist.HalfCauchy(tau_scale))
    with numpyro.plate("school", len(y)):
        z = numpyro.sample("z", dist.Normal())
        numpyro.sample("y", dist.Normal(mu + tau * z, sigma), obs=y)


def _fit(tau_scale: float, seed: int) -> MCMC:
    kernel = NUTS(_eight_schools, target_accept_prob=0.9)
    options = {"num_chains": 4, "chain_method": "vectorized", "progress_bar": False}
    mcmc = MCMC(kernel, num_warmup=1000, num_samples=1000, **options)
    mcmc.run(jax.random.key(seed), _Y, _SIGMA, tau_scale)
    jax.block_until_ready(mcmc.get_samples())
    return mcmc


def _main() -> None:
    print("Fitting eight schools with tau ~ HalfCauchy(5) ...", flush=True)
    mcmc = _fit(5.0, seed=0)

    print("\nReweighting to tau ~ HalfCauchy(2):\n", flush=True)
    start = time.perf_counter()
    result = bise.reweight(mcmc, {"tau_scale": 2.0})
    reweighted = time.perf_counter()
    bise.report(result, var_names=["mu", "tau"])

    print("\nRefitting, to compare ...\n", flush=True)
    refit = _fit(2.0, seed=1).get_samples(group_by_chain=True)
    refitted = time.perf_counter()
    print(f"{'mean':<6}{'reweighted':>14}{'refit':>14}")
    for name in ("mu", "tau"):
        mean, error = result["summary"].dataset[name].sel(statistic=["mean", "mcse_mean"]).values
        draws = np.asarray(refit[name])
        refit_error = draws.std() / np.sqrt(effective_sample_size(draws))
        print(f"{name:<6}{mean:7.2f} ± {error:.2f}{draws.mean():7.2f} ± {refit_error:.2f}")
    print(f"{'time':<6}{reweighted - start:12.1f} s{refitted - reweighted:12.1f} s")


if __name__ == "__main__":
    _main()
