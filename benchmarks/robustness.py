"""What `robustness` and its page cost, in fits, on small models.

    python -m benchmarks.robustness [word ...]

Each model gets a fresh process, so the fits and the checks include their compiling. A fit is four chains of
1,000 draws after 1,000 of warm-up: one after another with a progress bar, as NumPyro runs them by default, or
vectorised with no bar, which is quicker. Times are CPU seconds. Words pick some models, and then the manual's
table is left as it is.
"""

import contextlib
import io
import multiprocessing
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from numpyro.infer import MCMC, NUTS

import bise_ppl as bise
from benchmarks.tables import publish
from problems import SIGMA, Y, eight_schools
from problems.deletions import MetaAnalysis, meta_analysis


def regression(x, y):
    a = numpyro.sample("a", dist.Normal(0.0, 2.0))
    b = numpyro.sample("b", dist.Normal(0.0, 1.0).expand([x.shape[1]]))
    sigma = numpyro.sample("sigma", dist.Exponential(1.0))
    with numpyro.plate("row", len(y)):
        numpyro.sample("y", dist.Normal(a + x @ b, sigma), obs=y)


def _regression_data():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(100, 3))
    return {"x": x, "y": 1 + x @ [0.5, -0.3, 0.0] + rng.normal(size=100)}


# A model, its data, and the quantity to check against zero.
CASES = {
    "BCG meta-analysis, 13 trials": (meta_analysis, lambda: MetaAnalysis().settings, "mu"),
    "eight schools": (eight_schools, lambda: {"y": Y, "sigma": SIGMA}, "mu"),
    "regression, 100 rows": (regression, _regression_data, "b[0]"),
}


def _fit(model, data, **options):
    kernel = NUTS(model, target_accept_prob=0.9)
    mcmc = MCMC(kernel, num_warmup=1000, num_samples=1000, num_chains=4, **options)
    with contextlib.redirect_stderr(io.StringIO()):
        mcmc.run(jax.random.key(0), **data)
    jax.block_until_ready(mcmc.get_samples())
    return mcmc


def measure(case):
    model, data, name = CASES[case]
    clock = [time.process_time()]
    mcmc = _fit(model, data(), chain_method="sequential")
    clock.append(time.process_time())
    checks = bise.robustness(mcmc, name, threshold=0, progress_bar=False)
    clock.append(time.process_time())
    with tempfile.TemporaryDirectory() as folder:
        bise.report(checks, path=Path(folder) / "appendix.html")
    clock.append(time.process_time())
    jax.clear_caches()
    _fit(model, data(), chain_method="vectorized", progress_bar=False)
    fit, checking, writing, quick_fit = np.diff([*clock, time.process_time()])
    reliable = bise.table(checks)["reliable"]
    return {
        "model": case,
        "reliable posteriors": f"{reliable.sum()} of {len(reliable)}",
        "robustness, s": f"{checking:.1f}",
        "the page, s": f"{writing:.1f}",
        "both, in default fits": f"{(checking + writing) / fit:.1f}",
        "in vectorised fits": f"{(checking + writing) / quick_fit:.1f}",
    }


if __name__ == "__main__":
    # A spawned process imports its task by name, and the name `__main__` would not find it.
    from benchmarks.robustness import measure as task

    rows = []
    for case in CASES:
        if any(word in case for word in sys.argv[1:] or [""]):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                rows.append(process.submit(task, case).result())
    if sys.argv[1:]:
        print(pd.DataFrame(rows).to_string(index=False))
    else:
        publish("robustness", pd.DataFrame(rows))
