"""Cross-validation and evidence against exact values: their cost in fits, and the coverage of their errors.

    python -m benchmarks.validation [word ...]

Words pick the studies whose names hold one of them. Each runs in a fresh process, so compiling counts. Times
are CPU seconds, and a fit is NUTS with 4 vectorised chains of 1,000 draws after 1,000 of warm-up.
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
from numpyro.infer import NUTS, log_likelihood
from scipy.special import logsumexp

import bise_ppl as bise
import problems
from problems import exact_scores as exact
from problems import roaches, sleep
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


def against(model, settings, truth, **options):
    mcmc, fit_time = timed(fit, model, settings)
    result, own_time = timed(cross_validate, mcmc, **options)
    errors = (result["elpd_i"].values - truth) / result["mcse_elpd_i"].values
    return {
        "fit, s": fit_time,
        "cost in fits": own_time / fit_time,
        "routes": dict(Counter(result["route"].values.tolist())),
        "unreliable folds": int((~result["reliable"]).sum()),
        "elpd, mcse, exact": np.array([result["elpd"], result["mcse_elpd"], truth.sum()]),
        "rows within 1.96 errors": np.mean(np.abs(errors) < 1.96),
        "largest gap, in errors": np.abs(errors).max(),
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
        "routes": dict(Counter(result["route"].values.tolist())),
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


def bayes_factor():
    one, other = (
        bise.evidence(fit(model, {"y": sleep.DIFFERENCES})) for model in (sleep.effect, sleep.no_effect)
    )
    factor = np.exp(one["log_evidence"] - other["log_evidence"]).item()
    error = factor * np.hypot(one["mcse_log_evidence"], other["mcse_log_evidence"]).item()
    return {"Bayes factor, mcse, exact": np.array([factor, error, sleep.BAYES_FACTOR])}


def covered(results, name, truth):
    """The share within 1.96 errors of the truth, the number of results, and the typical error."""
    values, errors = (np.array([each[key].values for each in results]) for key in (name, f"mcse_{name}"))
    return np.array([np.mean(np.abs(values - truth) < 1.96 * errors), len(results), np.median(errors)])


def evidence_coverage(make, repeats=200):
    problem = make()
    results = [bise.evidence(problem.run(seed), seed=seed) for seed in range(repeats)]
    reliable = [each for each in results if each["reliable"]]
    return {"coverage, reliable repeats, mcse": covered(reliable, "log_evidence", problem.log_evidence())}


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


CLOSED_FORMS = {
    "1 skewed": partial(Counts, 1, 8),
    "5 normal": partial(Regression.random, 30, 4),
    "20 skewed": partial(Counts, 20, 15),
    "50 normal": partial(Regression.random, 500, 49),
    "200 normal": partial(Regression.random, 4000, 199),
    "200 skewed": partial(Counts, 200, 30),
    "33 multilevel": partial(Regression.random, 200, 1, groups=30),
}
STUDIES = {
    "cost: roaches, Poisson": partial(on_roaches, roaches.poisson),
    "cost: roaches, row intercepts": partial(on_roaches, roaches.row_intercepts),
    "cost: multilevel, by group": partial(multilevel, "groups"),
    "cost: multilevel, 10-fold": partial(multilevel, 10),
    **{f"cost: autoregression, {ahead} ahead": partial(autoregression, ahead) for ahead in (1, 4)},
    "horseshoe": horseshoe,
    **{f"easy: {rows} rows": partial(easy, rows) for rows in (1000, 10_000)},
    "memory: 100,000 rows": many_rows,
    "sleep": bayes_factor,
    **{f"evidence coverage: {name}": partial(evidence_coverage, make) for name, make in CLOSED_FORMS.items()},
    **{f"elpd coverage: {name}": partial(elpd_coverage, make) for name, make in CLOSED_FORMS.items()},
    "elpd coverage: 33 multilevel, by group": partial(elpd_coverage, CLOSED_FORMS["33 multilevel"], "groups"),
    "elpd coverage: 20 skewed, 10-fold": partial(elpd_coverage, CLOSED_FORMS["20 skewed"], 10),
}


def run(name):
    warnings.simplefilter("ignore")
    return STUDIES[name]()


if __name__ == "__main__":
    # A spawned process imports its task by name, and the name `__main__` would not find it.
    from benchmarks.validation import run as task

    for name in STUDIES:
        if any(word in name for word in sys.argv[1:] or [""]):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                figures = process.submit(task, name).result()
            print(name)
            for key, value in figures.items():
                print(
                    f"  {key:<44}{value if isinstance(value, dict) else np.round(value, 4).tolist()}",
                    flush=True,
                )
