"""NUTS fits: as users write them, and wholly under `jax.jit`."""

import contextlib
import io
import time

import jax
import numpy as np
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import MCMC, NUTS

CHAINS, WARMUP, DRAWS = 4, 1000, 1000


def least_ess(draws):
    with np.errstate(all="ignore"):
        return min(
            float(np.nanmin(effective_sample_size(np.asarray(value, float)))) for value in draws.values()
        )


def as_written(study, settings):
    """A finished `MCMC` and its seconds. Without its progress bar, every chain would compile again."""
    jax.clear_caches()
    start = time.process_time()
    sampling = {
        "num_warmup": WARMUP,
        "num_samples": DRAWS,
        "num_chains": CHAINS,
        "chain_method": "sequential",
    }
    mcmc = MCMC(NUTS(study.model, **study.options), **sampling)
    with contextlib.redirect_stderr(io.StringIO()):
        mcmc.run(jax.random.key(0), **settings)
    jax.block_until_ready(mcmc.get_samples())
    return mcmc, time.process_time() - start


def under_jit(study, settings, chains):
    """The cost of the first four chains of a fit that is compiled once, and the draws of all `chains`."""

    @jax.jit
    def chain(key):
        kernel = NUTS(study.model, **study.options)
        state = kernel.init(key, WARMUP, model_args=(), model_kwargs=settings)

        def step(state, _):
            state = kernel.sample(state, (), settings)
            return state, (state.z, state.num_steps, state.diverging)

        points, steps, diverging = jax.lax.scan(step, state, length=WARMUP + DRAWS)[1]
        values = jax.vmap(kernel.postprocess_fn((), settings))(jax.tree.map(lambda z: z[WARMUP:], points))
        return {name: values[name] for name in points}, steps.sum(), diverging[WARMUP:].mean()

    jax.clear_caches()
    start, made = time.process_time(), []
    for number in range(chains):
        made.append(jax.block_until_ready(chain(jax.random.key(100 + number))))
        if number == CHAINS - 1:
            seconds = time.process_time() - start
    draws, steps, diverging = jax.tree.map(lambda *each: np.stack(each), *made)
    usual = {name: value[:CHAINS] for name, value in draws.items()}
    cost = {
        "seconds": seconds,
        "gradients": int(steps[:CHAINS].sum()),
        "ess": least_ess(usual),
        "divergent": float(diverging.mean()),
    }
    return cost, draws


def seconds_as_written(study, settings):
    return as_written(study, settings)[1]
