"""Reweighting beside what users would do otherwise. Each function expects a fresh process.

A refit costs the same at every target, and so does a turn of the loop, so a few are timed and scaled up.
"""

import contextlib
import io
import time

import arviz
import jax
import numpy as np
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import MCMC, NUTS
from numpyro.infer.util import log_density
from scipy.special import logsumexp

import bise_ppl as bise
from benchmarks.models import CASES
from bise_ppl.core import normalizers
from problems import normal_run

TARGETS = 1000


def timed(function, *args, **kwargs):
    start = time.perf_counter()
    result = function(*args, **kwargs)
    return time.perf_counter() - start, result


def _mcmc(model, **options):
    # The progress bar stays on, as it is by default. Without it NumPyro compiles again for every chain.
    sampling = {"num_warmup": 1000, "num_samples": 1000, "num_chains": 4, "chain_method": "sequential"}
    return MCMC(NUTS(model, target_accept_prob=0.9), **sampling, **options)


def _run(mcmc, settings):
    with contextlib.redirect_stderr(io.StringIO()):
        mcmc.run(jax.random.key(0), **settings)
    jax.block_until_ready(mcmc.get_samples())
    return mcmc


def _fit(mcmc, data, scale):
    return _run(mcmc, {**data, "scale": scale})


def fit_by_default(model, settings):
    """A fit as users write it."""
    return _run(_mcmc(model), settings)


def _jitted_refit(model, data, scale):
    """The time for four chains once the whole sampler is compiled, with the scale as its argument."""

    @jax.jit
    def chain(key, scale):
        mcmc = MCMC(
            NUTS(model, target_accept_prob=0.9), num_warmup=1000, num_samples=1000, progress_bar=False
        )
        mcmc.run(key, **data, scale=scale)
        return mcmc.get_samples()

    jax.block_until_ready(chain(jax.random.key(0), scale))
    return timed(lambda: jax.block_until_ready([chain(jax.random.key(seed), scale) for seed in range(4)]))[0]


def _psis(log_ratio):
    if arviz.__version__.startswith("0."):
        return arviz.psislw(log_ratio)[0]
    from arviz_stats.base import array_stats

    try:
        return array_stats.psislw(-log_ratio)[0]
    except ValueError:
        # It refuses a constant tail, which needs no smoothing.
        return log_ratio - logsumexp(log_ratio)


def _loop(model, data, mcmc, source, scales, seconds=10.0):
    """The time for a hand-written loop over `scales`, already compiled, with its quantities sorted once."""
    samples = mcmc.get_samples()
    latent = {name: samples[name] for name in mcmc.last_state.z}
    density = jax.jit(
        jax.vmap(lambda draw, scale: log_density(model, (), {**data, "scale": scale}, draw)[0], (0, None))
    )
    before = np.asarray(density(latent, source), float)
    values = np.concatenate(
        [np.reshape(value, (4000, -1)) for value in samples.values()], axis=1, dtype=float
    )
    order = np.argsort(values.T)
    ordered, squares, rows = np.take_along_axis(values.T, order, 1), values**2, np.arange(len(order))
    answers, start = [], time.perf_counter()
    for scale in scales:
        weights = np.exp(_psis(np.asarray(density(latent, float(scale)), float) - before))
        mean, mass = weights @ values, np.cumsum(weights[order], axis=1)
        quantiles = [ordered[rows, (mass >= level).argmax(axis=1)] for level in (0.05, 0.5, 0.95)]
        answers.append((mean, np.sqrt(weights @ squares - mean**2), quantiles))
        if time.perf_counter() - start > seconds:
            break
    return (time.perf_counter() - start) * len(scales) / len(answers)


def sweep(case):
    """1,000 prior scales."""
    model, make_data, source, ends = CASES[case]
    data, scales = make_data(), np.geomspace(*ends, TARGETS)
    mcmc = _fit(_mcmc(model), data, source)
    cold, _ = timed(bise.sweep, mcmc, {"scale": scales}, progress_bar=False)
    warm, study = timed(bise.sweep, mcmc, {"scale": 1.01 * scales}, progress_bar=False)
    refit, again = timed(_fit, _mcmc(model), data, 2 * source)
    reused = _fit(_mcmc(model, jit_model_args=True), data, source)
    draws = again.get_samples(group_by_chain=True).values()
    return {
        "cold": cold,
        "warm": warm,
        "refits": TARGETS * refit,
        "refits, jit_model_args": TARGETS * timed(_fit, reused, data, 2 * source)[0],
        "refits, all under jit": TARGETS * _jitted_refit(model, data, 2 * source),
        "loop": _loop(model, data, mcmc, source, scales),
        "reliable and probed": int((study["diagnostics"]["reliable"] & study["diagnostics"]["probed"]).sum()),
        "median ess": float(study["diagnostics"]["ess"].median()),
        "least ess": float(study["diagnostics"]["ess"].min()),
        "median ess of a refit": float(
            np.median(np.concatenate([np.ravel(effective_sample_size(d)) for d in draws]))
        ),
    }


def one_target(case):
    """One `reweight`."""
    model, make_data, source, _ = CASES[case]
    data = make_data()
    mcmc = _fit(_mcmc(model), data, source)
    cold, _ = timed(bise.reweight, mcmc, {"scale": 0.5 * source})
    warm, _ = timed(bise.reweight, mcmc, {"scale": 0.6 * source})
    return {
        "cold": cold,
        "warm": warm,
        "refit": timed(_fit, _mcmc(model), data, 0.5 * source)[0],
        "refits, all under jit": _jitted_refit(model, data, 0.5 * source),
    }


def _constants(log_density, counts):
    [(_, guess)] = normalizers.connect(log_density, np.repeat(np.arange(len(counts)), counts))
    return normalizers.solve(log_density, counts, guess)


def pool():
    """A pool of 20 runs, and 100 means from it. We evaluate the densities too; pymbar is handed them."""
    locs, targets = np.arange(20) * 0.7, np.linspace(0, 13, 100)
    runs = [normal_run(loc, seed=seed) for seed, loc in enumerate(locs)]
    found = {"cold": timed(bise.Pool, runs)[0]}
    found["warm"], pooled = timed(bise.Pool, runs)
    found["means, cold"] = timed(bise.sweep, pooled, {"loc": targets}, method="mixture", progress_bar=False)[
        0
    ]
    found["means, warm"] = timed(
        bise.sweep, pooled, {"loc": targets + 0.01}, method="mixture", progress_bar=False
    )[0]

    x = np.concatenate([run.draws["x"].ravel() for run in runs])
    energies, counts = (x - locs[:, None]) ** 2 / 2, np.full(20, 4000)
    found["constants alone"], log_z = timed(_constants, -energies, counts)

    # This import turns on float64 for the whole process, so it comes last.
    import pymbar

    found["pymbar, cold"] = timed(pymbar.MBAR, energies, counts)[0]
    found["pymbar, warm"], solved = timed(pymbar.MBAR, energies, counts)
    found["pymbar, means"] = timed(solved.compute_expectations, x, (x - targets[:, None]) ** 2 / 2)[0]
    np.testing.assert_allclose(log_z, -solved.f_k, atol=1e-5)
    return found
