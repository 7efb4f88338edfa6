"""Estimates without each row or group: their cost, and `tipping_rows` against exact greedy deletion.

    python -m benchmarks.deletion [word ...]

Words pick studies, and times and fits are as in `benchmarks.validation`. The radon data are simulated in the
shape of the Minnesota survey.
"""

import sys
from functools import partial

import numpy as np
from scipy import stats

import bise_ppl as bise
from benchmarks.tables import publish
from benchmarks.validation import fit, routes, run_studies, table, timed
from problems import deletions
from problems.deletions import Line


def counties(call):
    settings = deletions.radon_like()
    mcmc, fit_time = timed(fit, deletions.radon, settings)
    result, own_time = timed(call, mcmc, folds=settings["county"], progress_bar=False)
    if call is bise.sweep:
        verdicts = {name: result["diagnostics"][name] for name in ("route", "reliable")}
    else:
        verdicts = {name: result[f"shift_{name}"] for name in ("route", "reliable")}
    return {
        "routes": routes(verdicts),
        "unreliable": str(int((~verdicts["reliable"]).sum())),
        "fit, s": f"{fit_time:.1f}",
        "cost in fits": f"{own_time / fit_time:.1f}",
    }


def many_rows(rows):
    problem = Line.random(rows, 0.1)
    found, seconds = timed(bise.influence, problem.run(), progress_bar=False)
    strongest = [int(name[2:-1]) for name in found["observation"].values[:20]]
    exact = np.array([problem.slope([row]) for row in strongest]) - problem.slope()
    shift, error = (found["b"].sel(statistic=name).values[:20, 1] for name in ("shift", "mcse_shift"))
    return {
        "s": seconds,
        "unreliable shifts": int((~found["shift_reliable"]).sum()),
        "worst of the 20 strongest, in errors": np.max(np.abs(shift - exact) / error),
    }


def tipping(rows, slope, outliers=0, statistic="mean", repeats=5):
    """Over fresh data and draws: the exact greedy counts, ours, and whether ours flip the exact answer."""
    score = 0.0 if statistic == "mean" else stats.norm.ppf(float(statistic[1:]) / 100)
    greedy, ours, flips, seconds = [], [], 0, []
    for seed in range(repeats):
        problem = Line.random(rows, slope, seed, outliers)
        options = {"statistic": statistic, "seed": seed, "progress_bar": False}
        found, own_time = timed(bise.tipping_rows, problem.run(seed), "b[1]", 0.0, **options)
        gone = [int(name[2:-1]) for name in found["removed"].values]
        greedy.append(len(problem.greedy(0.0, score)))
        ours.append(float(found["count"]))
        flips += problem.slope(gone, score) * problem.slope(score=score) < 0
        seconds.append(own_time)
    return {
        "exact greedy": ", ".join(map(str, greedy)),
        "`count`": ", ".join(f"{count:.0f}" for count in ours),
        "exact answer flips": f"{flips} of {repeats}",
        "median s": f"{np.median(seconds):.1f}",
    }


STUDIES = {
    "radon: `sweep`, all 174 quantities": partial(counties, bise.sweep),
    "radon: `influence`, all 174 quantities": partial(counties, bise.influence),
    "many rows: 100,000": partial(many_rows, 100_000),
    "tipping: 100 rows, the mean": partial(tipping, 100, 0.15),
    "tipping: 400 rows, the 2.5% quantile": partial(tipping, 400, 0.22, statistic="q2.5"),
    "tipping: 3,000 rows, the mean": partial(tipping, 3000, 0.06),
    "tipping: 200 rows, 4 outliers that mask each other": partial(tipping, 200, -0.1, outliers=4),
}


def main(words):
    found = run_studies(STUDIES, words)
    for name, prefix, heading in [
        ("deletion_cost", "radon: ", "call"),
        ("tipping_rows", "tipping: ", "regression"),
    ]:
        frame = table(STUDIES, found, prefix, heading)
        if frame is not None:
            publish(name, frame)


if __name__ == "__main__":
    # A spawned process imports its task by name, and the name `__main__` would not find it.
    from benchmarks import deletion

    deletion.main(sys.argv[1:])
