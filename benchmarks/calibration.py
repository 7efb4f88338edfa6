"""Are the verdict and the error bars calibrated?

    python -m benchmarks.calibration [--path weights|moment_match|explore] [--pools N] [--seed S]

Each pool is a random family, dimension, set of runs and kind of draws. Its targets range from near to
hopeless. Thresholds were set on seed 0; the manual reports seed 1.
"""

import argparse
import functools
import warnings

import numpy as np
import pandas as pd
from numpyro.infer import NUTS

import bise_ppl as bise
from benchmarks.families import FAMILIES, LEVELS
from bise_ppl._model.execute import Spec
from bise_ppl._routes import refit

METHODS = ("normalized_balanced", "mixture")
STATISTICS = ("mean", "sd", *LEVELS, "shift", "evidence")
KINDS = {"independent": 0.0, "autocorrelated": 0.7, "NUTS": None}
TARGETS = 8
SHAPE = (4, 1000)


@functools.cache
def _nuts(family, size):
    options = {
        "num_warmup": 500,
        "num_samples": SHAPE[1],
        "num_chains": SHAPE[0],
        "chain_method": "sequential",
    }
    traced = ("a", "b") if family.site == "x" else ("tau_scale", "mu_scale")
    return refit.Refitter(refit.Sampler(NUTS(family.model, target_accept_prob=0.9), options), traced, False)


def make_run(family, size, kind, rng, settings):
    draws = family.draws(settings, rng, SHAPE, KINDS[kind] or 0.0)
    run = bise.Run.from_draws(
        family.model, {name: np.float32(value) for name, value in draws.items()}, settings
    )
    if kind != "NUTS":
        return run
    start = refit.start_from(run, SHAPE[0], 0)
    return _nuts(family, size).fit(Spec(family.model, run.settings), start, int(rng.integers(2**31)))


def true_size(family, pool, target):
    """The paper's effective size with the true κ. Only its draws show a run's autocorrelation."""
    sizes = [run.size / run.mixing.typical_time for run in pool]
    return sizes @ np.exp([-family.log_kappa(target, run.settings) for run in pool])


def score(family, pool, targets, result, /, **labels):
    """One row for each target: the verdict, and how many standard errors each estimate is from the truth."""
    diagnostics, first = result["diagnostics"], family.truth(pool[0].settings)

    def read(group, statistic):
        # Targets share their draws. Reading another element for each keeps their errors further apart.
        values = result[group][family.site].sel(statistic=statistic).values.reshape(len(targets), -1)
        return values[np.arange(len(targets)), np.arange(len(targets)) % values.shape[1]]

    truths = pd.DataFrame(map(family.truth, targets))
    rows = {
        name: (read("summary", name) - truths[name]) / read("summary", f"mcse_{name}")
        for name in STATISTICS[:5]
    }
    shift = (read("shift", "shift") - truths["mean"] + first["mean"]) / read("shift", "mcse_shift")
    rows["shift"] = shift.where(diagnostics["base_reliable"].values.ravel())
    evidence = diagnostics["log_evidence_ratio"].values.ravel() - truths["evidence"] + first["evidence"]
    rows["evidence"] = evidence / diagnostics["mcse_log_evidence_ratio"].values.ravel()
    names = ("reliable", "pareto_k", "ess", "probed", "moment_matched", "reason")
    rows |= {name: diagnostics[name].values.ravel() for name in names}
    rows["true_ess"] = [true_size(family, pool, target) for target in targets]
    return pd.DataFrame(rows).assign(family=family.name, runs=len(pool), **labels)


def one_pool(number, seed, path, kinds=tuple(KINDS), families=FAMILIES, probe=True):
    """The rows for one random pool, by both methods."""
    rng = np.random.default_rng([seed, number, len(path)])
    family, kind = families[number % len(families)], str(rng.choice(kinds))
    size = int(rng.choice(family.sizes))
    count = (
        1
        if path == "explore"
        else int(rng.choice([1, 1, 1, 2, 2, 3, 4, 6, 8] if path == "weights" else [1, 1, 2]))
    )
    places = rng.normal(size=(count, 2)) * [0.6 * np.sqrt(count), 0.15]
    new_run = functools.partial(make_run, family, size, kind, rng)
    pool = bise.Pool([new_run(family.settings(*place, size)) for place in places])
    reach = np.exp(rng.uniform(np.log(0.3 if path == "weights" else 1.5), np.log(4.0), (TARGETS, 1)))
    steps = reach * rng.normal(size=(TARGETS, 2)) * [1.0, 0.2]
    targets = [
        family.settings(*np.clip(place, [-5, -1], [5, 0.7]), size)
        for place in places[rng.choice(count, TARGETS)] + steps
    ]
    options = {"base": pool[0].settings, "var_names": family.site, "progress_bar": False, "probe": probe}
    frames = []
    for method in METHODS:
        if path == "explore":
            moving = "a" if family.site == "x" else "tau_scale"
            grid = {moving: np.sort([target[moving] for target in targets])}
            targets = [pool[0].settings | {moving: value} for value in grid[moving]]
            used, result = bise.explore(pool, grid, fit=new_run, moment_match=False, method=method, **options)
        else:
            alternatives = {str(at): target for at, target in enumerate(targets)}
            used, moved = pool, path == "moment_match"
            result = bise.sweep(pool, alternatives=alternatives, moment_match=moved, method=method, **options)
        frames.append(score(family, used, targets, result, method=method, kind=kind, size=size, pool=number))
    return pd.concat(frames)


def study(pools, seed, path="weights", **options):
    """The rows for `pools` pools."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", bise.UnreliableWarning)
        return pd.concat(
            [one_pool(number, seed, path, **options) for number in range(pools)], ignore_index=True
        )


def judge(rows, passed, statistic="mean"):
    """How the targets that a rule passes fare, in percent."""
    errors = rows[statistic][passed].dropna().abs()
    return {
        "targets": len(rows),
        "passed": 100 * passed.mean(),
        "cover": 100 * (errors < 1.96).mean(),
        "over 4 errors": 100 * (errors > 4).mean(),
        "passed, true size over 400": 100 * passed[rows["true_ess"] > 400].mean(),
    }


def show(rows):
    def table(lines):
        print(pd.DataFrame(lines).T.round(2).to_string(), end="\n\n")

    for method, own in rows.groupby("method"):
        print(method)
        lines = {"k < 0.7": judge(own, own["pareto_k"] < 0.7), "reliable": judge(own, own["reliable"])}
        if own["moment_matched"].any():
            lines["moved"] = judge(own[own["moment_matched"]], own["reliable"][own["moment_matched"]])
        table(lines)
        table({name: judge(own, own["reliable"], name) for name in STATISTICS})
        table(
            {
                name: judge(part, part["reliable"])
                for by in ("family", "kind")
                for name, part in own.groupby(by)
            }
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--path", choices=["weights", "moment_match", "explore"], default="weights")
    parser.add_argument("--pools", type=int, default=300)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--csv", help="a file for every target's row")
    arguments = parser.parse_args()
    found = study(arguments.pools, arguments.seed, arguments.path)
    if arguments.csv:
        found.to_csv(arguments.csv, index=False)
    show(found)
