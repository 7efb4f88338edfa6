"""Many simulated data sets from one fit, beside NumPyro's NUTS in one compiled loop.

    python -m benchmarks.blocks [--peer-sets N] [--scaling]

Both sides are cold and run in this process, and times are CPU seconds. The peer runs 4 chains of 500 draws
after 500 of warm-up for each data set. With `--peer-sets` it fits only so many, and its time for the rest is
extrapolated. `--scaling` times the first job at ten times its size instead.
"""

import argparse
import resource
import time
import warnings

import jax
import numpy as np
import pandas as pd
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import NUTS

import bise_ppl as bise
from benchmarks.tables import publish
from bise_ppl._jaxpr import compiled
from problems import fit, trials

CHAINS, WARMUP, DRAWS = 4, 500, 500
# A model, what simulates its data, the number of data sets, and the sites that are compared with the peer's.
JOBS = {
    "two arms with Student-t noise": (trials.two_arms, trials.two_arms_data, 1000, ["effect", "sigma"]),
    "binomial hierarchy of 20 centres": (trials.centres, trials.centres_data, 500, ["effect", "tau"]),
}


def cold(function, *arguments, **options):
    """What a call returns, and its CPU seconds when nothing is compiled."""
    jax.clear_caches()
    compiled._executables.clear()
    start = time.process_time()
    return function(*arguments, **options), time.process_time() - start


def nuts_loop(model, stack, names, fitted):
    """The draws of `names` for the first `fitted` data sets, and the seconds that all would take."""

    def chain(key, y):
        kernel = NUTS(model)
        state = kernel.init(key, WARMUP, model_args=(y,), model_kwargs={})

        def step(state, _):
            state = kernel.sample(state, (y,), {})
            return state, state.z

        points = jax.lax.scan(step, state, length=WARMUP + DRAWS)[1]
        draws = jax.vmap(kernel.postprocess_fn((y,), {}))(jax.tree.map(lambda z: z[WARMUP:], points))
        return {name: draws[name] for name in names}

    def one_set(pair):
        return jax.lax.map(lambda key: chain(key, pair[1]), jax.random.split(pair[0], CHAINS))

    sets = jax.random.split(jax.random.key(0), fitted), stack[:fitted]
    loop, compiling = cold(lambda: jax.jit(lambda sets: jax.lax.map(one_set, sets)).lower(sets).compile())
    start = time.process_time()
    draws = jax.block_until_ready(loop(sets))
    return draws, compiling + (time.process_time() - start) * len(stack) / fitted


def sweep(mcmc, stack):
    with warnings.catch_warnings(action="ignore", category=bise.UnreliableWarning):
        return bise.sweep(mcmc, datasets={"y": stack}, progress_bar=False)


def against_the_peer(model, mcmc, stack, names, fitted):
    result, seconds = cold(sweep, mcmc, stack)
    draws, peer_seconds = nuts_loop(model, stack, names, fitted)
    diagnostics, scores, sizes, peer_sizes = result["diagnostics"], [], [], []
    for name in names:
        theirs = np.moveaxis(np.asarray(draws[name], float), 0, -1)
        mean, sd, error = (
            result["summary"][name].sel(statistic=each).values for each in ("mean", "sd", "mcse_mean")
        )
        peer_ess = effective_sample_size(theirs)
        joint = np.sqrt(error[:fitted] ** 2 + theirs.var(axis=(0, 1)) / peer_ess)
        scores.append(((mean[:fitted] - theirs.mean(axis=(0, 1))) / joint)[diagnostics["reliable"][:fitted]])
        sizes.append(f"{np.nanmedian((sd / error) ** 2):,.0f}")
        peer_sizes.append(f"{np.median(peer_ess):,.0f}")
    scores, routes = np.concatenate(scores), diagnostics["route"].to_series().value_counts()
    return {
        "data sets": f"{len(stack):,}",
        "seconds": f"{seconds:.1f}",
        "NUTS loop, seconds": f"{peer_seconds:.1f}",
        "speed over the loop": f"{peer_seconds / seconds:.1f}",
        "reliable": f"{diagnostics['reliable'].mean().item():.1%}",
        "routes": ", ".join(f"{route} {count}" for route, count in routes.items()),
        "median effective size of the effect and the scale": ", ".join(sizes),
        "the loop's": ", ".join(peer_sizes),
        "means' distance from the loop's, in joint errors: rms, worst": (
            f"{np.sqrt(np.mean(scores**2)):.2f}, {np.abs(scores).max():.1f}"
        ),
    }


def scaling(model, simulate, count, _):
    """A table for `count` data sets and ten times as many."""
    mcmc, rows = fit(model, simulate(1, np.random.default_rng(0))[0]), []
    for size in (count, 10 * count):
        result, seconds = cold(sweep, mcmc, simulate(size, np.random.default_rng(2)))
        rows.append(
            {
                "data sets": f"{size:,}",
                "seconds": f"{seconds:.1f}",
                "reliable": f"{result['diagnostics']['reliable'].mean().item():.2%}",
                "peak memory, GB": f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.2f}",
            }
        )
    return pd.DataFrame(rows)


def speeds(peer_sets):
    rows = {}
    for job, (model, simulate, count, names) in JOBS.items():
        mcmc = fit(model, simulate(1, np.random.default_rng(0))[0])
        stack = simulate(count, np.random.default_rng(1))
        rows[job] = against_the_peer(model, mcmc, stack, names, min(peer_sets or count, count))
    return pd.DataFrame(rows).rename_axis("job").reset_index()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-sets", type=int)
    parser.add_argument("--scaling", action="store_true")
    given = parser.parse_args()
    if given.scaling:
        publish("blocks_scaling", scaling(*next(iter(JOBS.values()))))
    else:
        publish("blocks", speeds(given.peer_sets))
