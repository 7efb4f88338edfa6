"""Stan's draws of four posteriordb posteriors, reweighted to a changed prior, against NUTS refits.

Run `python -m benchmarks.posteriordb` from the top of the repository. For each posterior it prints the
largest gap between the means, in joint standard errors, beside the gap before reweighting.
"""

import sys

import jax
import numpy as np
import pandas as pd
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import MCMC, NUTS, init_to_value

import bise_ppl as bise
from benchmarks.tables import publish
from problems import diagnostic, posteriordb, stat


def refit(name, run):
    start = init_to_value(values={site: np.median(draws, axis=0) for site, draws in run.flat.items()})
    kernel = NUTS(posteriordb.for_nuts(name), dense_mass=True, target_accept_prob=0.95, init_strategy=start)
    mcmc = MCMC(kernel, num_warmup=2000, num_samples=10000, progress_bar=False)
    with jax.enable_x64(True):
        mcmc.run(jax.random.key(0), **posteriordb.data_of(name) | posteriordb.CASES[name][2])
        return jax.tree.map(np.asarray, mcmc.get_samples(group_by_chain=True))


def compare(name):
    run = posteriordb.stan_run(name)
    result, draws = bise.reweight(run, posteriordb.CASES[name][2]), refit(name, run)
    after, before = [], []
    for site, old in run.flat.items():
        mean, sd = draws[site].mean(axis=(0, 1)), draws[site].std(axis=(0, 1))
        error = np.hypot(sd / np.sqrt(effective_sample_size(draws[site])), stat(result, site, "mcse_mean"))
        after.append(np.max(np.abs(stat(result, site) - mean) / error))
        before.append(np.max(np.abs(old.mean(axis=0) - mean) / error))
    return {
        "posterior": name,
        "reliable": bool(diagnostic(result, "reliable")),
        "gap before reweighting": round(float(max(before)), 1),
        "gap after": round(float(max(after)), 1),
        "`ess`": f"{diagnostic(result, 'ess'):,.0f}",
    }


if __name__ == "__main__":
    if not posteriordb.FOLDER.exists():
        sys.exit(f"The draws of posteriordb are not in {posteriordb.FOLDER}.")
    table = pd.DataFrame(map(compare, posteriordb.CASES))
    publish("posteriordb", table)
    sys.exit(not (table["reliable"] & (table["gap after"] < 4)).all())
