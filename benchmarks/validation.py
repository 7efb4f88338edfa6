"""Cross-validation against exact values: their cost in fits, and the coverage of their errors.

    python -m benchmarks.validation [word ...]

Words pick the studies whose names hold one of them. "cost" and "coverage" each pick the studies of one table
of the manual, and write it. "long" picks more studies of coverage. Each study runs in a fresh process, so
compiling counts. Times are CPU seconds, and a fit is NUTS with 4 vectorised chains of 1,000 draws after 1,000
of warm-up.
"""

import multiprocessing
import resource
import sys
import time
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
from numpyro.infer import NUTS, log_likelihood
from scipy.special import logsumexp

import bise_ppl as bise
import problems
from benchmarks.tables import publish
from problems import deletions, roaches
from problems import exact_scores as exact
from problems.exact_scores import Counts, Regression

cross_validate = partial(bise.cross_validate, progress_bar=False)


def timed(function, *args, **kwargs):
    start = time.process_time()
    result = jax.block_until_ready(function(*args, **kwargs))
    return result, time.process_time() - start


def fit(model, settings, target_accept_prob=0.8, **options):
    kernel = NUTS(model, target_accept_prob=target_accept_prob)
    mcmc = problems.fit(model, kernel=kernel, warmup=1000, **options, **settings)
    jax.block_until_ready(mcmc.get_samples())
    return mcmc


def routes(result):
    counts = Counter(np.ravel(result["route"]).tolist())
    return ", ".join(f"{count} {route}" for route, count in counts.most_common())


def against(model, settings, truth, target_accept_prob=0.8, **options):
    """A row of the table of costs. `truth` holds the exact `elpd_i`, where that is known."""
    mcmc, fit_time = timed(fit, model, settings, target_accept_prob)
    result, own_time = timed(cross_validate, mcmc, **options)
    gaps = None if truth is None else np.abs(result["elpd_i"].values - truth) / result["mcse_elpd_i"].values
    return {
        "routes": routes(result),
        "unreliable": str(int((~result["reliable"]).sum())),
        "`elpd`": f"{float(result['elpd']):.2f} ± {float(result['mcse_elpd']):.2f}",
        "exact": "" if gaps is None else f"{truth.sum():.2f}",
        "worst row, in errors": "" if gaps is None else f"{gaps.max():.1f}",
        "fit, s": f"{fit_time:.0f}",
        "cost in fits": f"{own_time / fit_time:.1f}",
    }


def on_roaches(model):
    return against(model, *roaches.load(model)[:2]) if roaches.PATH.exists() else {}


def multilevel(folds):
    problem = Regression.random(1000, 2, groups=85, spread=0.5)
    labels = (
        problem.settings["group"] if folds == "groups" else np.random.default_rng(0).permutation(1000) % folds
    )
    return against(problem.model, problem.settings, exact.by_folds(problem, labels)[0], folds=labels)


def autoregression(horizon):
    problem = Regression.autoregression(200, 3)
    truth = exact.by_origins(problem, 20, horizon)[0]
    return against(problem.model, problem.settings, truth, future=20, horizon=horizon)


def sparse_logistic():
    return against(deletions.sparse_logistic, deletions.sparse_logistic_data(), None, 0.95)


def horseshoe_model(x, y, keep=True):
    """The regularised horseshoe of Piironen and Vehtari (2017), with a slab of scale 2."""
    sigma = numpyro.sample("sigma", dist.HalfNormal(2.0))
    tau = sigma * 5 / (x.shape[1] - 5) / np.sqrt(len(y)) * numpyro.sample("tau", dist.HalfCauchy())
    with numpyro.plate("column", x.shape[1]):
        scale, z = tau * numpyro.sample("local", dist.HalfCauchy()), numpyro.sample("z", dist.Normal())
    mean = x @ (z * scale / jnp.sqrt(1 + scale**2 / 4))
    numpyro.sample("y", dist.Normal(mean, sigma).mask(keep), obs=y)


def horseshoe(rows=40, columns=60):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, columns))
    settings = {"x": x, "y": x[:, :5] @ [2.0, -1.5, 1.0, 0.7, -0.5] + rng.normal(size=rows)}
    mcmc, fit_time = timed(fit, horseshoe_model, settings, 0.95)
    result, own_time = timed(cross_validate, mcmc)
    pointwise = np.asarray(log_likelihood(horseshoe_model, mcmc.get_samples(), **settings)["y"], float).T
    smoothed, shapes = bise.psis(-pointwise)

    @jax.jit
    def refit(row):
        keep = jnp.arange(rows) != row
        draws = fit(
            horseshoe_model, settings | {"keep": keep}, 0.95, chains=1, draws=16_000, seed=row
        ).get_samples()
        return jax.nn.logsumexp(log_likelihood(horseshoe_model, draws, **settings)["y"][:, row]) - np.log(
            16_000
        )

    truth = np.array([refit(row) for row in range(rows)])
    ours, plain = (
        np.sqrt(np.mean((each - truth) ** 2))
        for each in (result["elpd_i"].values, logsumexp(smoothed + pointwise, 1))
    )
    return {
        "fit, s": fit_time,
        "cost in fits": own_time / fit_time,
        "routes": routes(result),
        "unreliable folds": int((~result["reliable"]).sum()),
        "folds with k over 0.7": int(np.sum(shapes > 0.7)),
        "RMS error: ours, PSIS, ratio": np.array([ours, plain, ours / plain]),
    }


def easy(rows):
    import arviz as az

    problem = Regression.random(rows, 5)
    mcmc = fit(problem.model, problem.settings)
    theirs, their_time = timed(lambda: az.loo(az.from_numpyro(mcmc, log_likelihood=True), pointwise=True))
    ours, own_time = timed(cross_validate, mcmc)
    scores = theirs.loo_i if hasattr(theirs, "loo_i") else theirs.elpd_i
    return {
        "ArviZ, ours, ours again, s": np.array([their_time, own_time, timed(cross_validate, mcmc)[1]]),
        "largest gap to ArviZ": np.abs(ours["elpd_i"].values - scores.values).max(),
    }


def many_rows():
    result, seconds = timed(cross_validate, Regression.random(100_000, 5).run())
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    return {
        "s": seconds,
        "peak of the whole process, GB": peak,
        "unreliable folds": int((~result["reliable"]).sum()),
    }


def covered(results, name, truth):
    """The share within 1.96 errors of the truth, the number of results, and the typical error."""
    values, errors = (np.array([each[key].values for each in results]) for key in (name, f"mcse_{name}"))
    return np.array([np.mean(np.abs(values - truth) < 1.96 * errors), len(results), np.median(errors)])


def elpd_coverage(make, folds=None, repeats=100):
    problem = make()
    count = len(problem.y)
    labels = problem.settings["group"] if folds == "groups" else np.arange(count) % (folds or count)
    rows, joint = exact.by_folds(problem, labels)
    results = [cross_validate(problem.run(seed), folds=labels, seed=seed) for seed in range(repeats)]
    reliable = [each for each in results if each["reliable"].all()]
    least = np.array([each["ess"].values < 400 for each in reliable])
    hits = np.array([np.abs(each["elpd_fold"] - joint) < 1.96 * each["mcse_elpd_fold"] for each in reliable])
    return {
        "elpd: coverage, repeats, mcse": covered(reliable, "elpd", rows.sum()),
        "elpd_i": covered(reliable, "elpd_i", rows),
        "elpd_fold": covered(reliable, "elpd_fold", joint),
        "elpd_fold under ess 400: coverage, count": np.array(
            [hits[least].sum() / max(least.sum(), 1), least.sum()]
        ),
        "routes": dict(Counter(route for each in results for route in each["route"].values.tolist())),
    }


def overlap(steps=120, horizon=8, repeats=60):
    """`se` against the spread of `elpd` over data sets, where the horizons of the origins overlap."""
    found = []
    for seed in range(repeats):
        problem = Regression.random(steps, 1, seed=seed)
        result = cross_validate(problem.run(), future=steps - 50, horizon=horizon, probe=False)
        found.append((result["elpd"], result["se"]))
    scores, errors = np.array(found).T
    return {"sd of elpd, RMS of se": np.array([scores.std(ddof=1), np.sqrt(np.mean(errors**2))])}


MULTILEVEL, SKEWED = partial(Regression.random, 200, 1, groups=30), partial(Counts, 20, 15)
STUDIES = {
    "cost: roaches, Poisson": partial(on_roaches, roaches.poisson),
    "cost: roaches, an intercept for each row": partial(on_roaches, roaches.row_intercepts),
    "cost: 1,000 rows in 85 groups, by group": partial(multilevel, "groups"),
    "cost: 1,000 rows in 85 groups, 10-fold": partial(multilevel, 10),
    "cost: autoregression, 1 step ahead": partial(autoregression, 1),
    "cost: autoregression, 4 steps ahead": partial(autoregression, 4),
    "cost: horseshoe logistic, 130 rows by 300 columns": sparse_logistic,
    "horseshoe against refits": horseshoe,
    "overlap": overlap,
    **{f"easy: {rows} rows": partial(easy, rows) for rows in (1000, 10_000)},
    "memory: 100,000 rows": many_rows,
    "elpd coverage: 1, skewed": partial(elpd_coverage, partial(Counts, 1, 8)),
    "elpd coverage: 5, normal": partial(elpd_coverage, partial(Regression.random, 30, 4)),
    "elpd coverage: 33, multilevel, by group": partial(elpd_coverage, MULTILEVEL, "groups"),
    "elpd coverage: 20, skewed, 10-fold": partial(elpd_coverage, SKEWED, 10),
    "long: 20 skewed": partial(elpd_coverage, SKEWED),
    "long: 33 multilevel": partial(elpd_coverage, MULTILEVEL),
    "long: 50 normal": partial(elpd_coverage, partial(Regression.random, 500, 49)),
    "long: 200 normal": partial(elpd_coverage, partial(Regression.random, 4000, 199)),
    "long: 200 skewed": partial(elpd_coverage, partial(Counts, 200, 30)),
}


def quietly(study):
    warnings.simplefilter("ignore")
    return study()


def run_studies(studies, words):
    """Print and return the figures of those `studies` whose names hold one of `words`, or of all."""
    found = {}
    for name, study in studies.items():
        if any(word in name for word in words or [""]):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                found[name] = process.submit(quietly, study).result()
            print(name)
            for key, value in found[name].items():
                shown = value if isinstance(value, dict | str) else np.round(value, 4).tolist()
                print(f"  {key:<44}{shown}", flush=True)
    return found


def table(studies, found, prefix, heading, row_of=dict):
    """A row for each of the studies whose names start with `prefix`, or None unless all of them have run."""
    names = [name for name in studies if name.startswith(prefix)]
    if not found.keys() >= set(names):
        return None
    return pd.DataFrame(
        [{heading: name.removeprefix(prefix), **row_of(found[name])} for name in names if found[name]]
    )


def _as_coverage(figures):
    covering = {key.partition(":")[0]: value for key, value in figures.items()}
    row = {f"`{name}`": f"{covering[name][0]:.0%}" for name in ("elpd", "elpd_i", "elpd_fold")}
    return row | {"reliable repeats": f"{covering['elpd'][1]:.0f}"}


def main(words):
    found = run_studies(STUDIES, words)
    tables = {
        "validation_cost": table(STUDIES, found, "cost: ", "job"),
        "validation_coverage": table(STUDIES, found, "elpd coverage: ", "latent values", _as_coverage),
    }
    for name, frame in tables.items():
        if frame is not None:
            publish(name, frame)


if __name__ == "__main__":
    # A spawned process imports its task by name, and the name `__main__` would not find it.
    from benchmarks import validation

    validation.main(sys.argv[1:])
