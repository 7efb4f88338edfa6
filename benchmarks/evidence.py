"""`evidence` against closed forms: how often 1.96 errors cover the truth, over fresh sets of exact draws.

python -m benchmarks.evidence [repeats]
"""

import sys
import warnings
from functools import partial

import numpy as np
import pandas as pd

import bise_ppl as bise
import problems
from benchmarks.tables import publish
from problems import sleep, unseen_evidence
from problems.exact_scores import Counts, Regression


def plain(problem, seed):
    return problem.run(seed), problem.log_evidence()


def unseen(problem, seed):
    model, draws, truth = problem(np.random.default_rng(seed))
    return bise.Run.from_draws(model, draws, check=False), truth


CASES = {
    "1 skewed value": partial(plain, Counts(1, 8)),
    "5 normal values": partial(plain, Regression.random(30, 4)),
    "20 skewed values": partial(plain, Counts(20, 15)),
    "33 values, multilevel": partial(plain, Regression.random(200, 1, groups=30)),
    "200 skewed values": partial(plain, Counts(200, 30)),
    "3 components in one labelling": partial(unseen, unseen_evidence.three_with_weights),
    "2 components with different priors": partial(unseen, unseen_evidence.priors_that_differ),
    "2 drifting angles": partial(unseen, unseen_evidence.angles),
    "a rate that underflows": partial(unseen, unseen_evidence.no_events),
    "a probability that rounds to 1": partial(unseen, unseen_evidence.only_successes),
}


def coverage(name, repeats):
    gaps, errors = [], []
    for seed in range(repeats):
        run, truth = CASES[name](seed)
        result = bise.evidence(run, seed=seed, probe=False, progress_bar=False)
        if result["reliable"]:
            gaps.append(result["log_evidence"].item() - truth)
            errors.append(result["mcse_log_evidence"].item())
    return {
        "posterior": name,
        "reliable": f"{len(gaps)} of {repeats}",
        "covered": f"{np.mean(np.abs(gaps) < 1.96 * np.array(errors)):.0%}",
        "median error": f"{np.median(errors):.2g}",
        "RMS of the true error": f"{np.sqrt(np.mean(np.square(gaps))):.2g}",
    }


def bayes_factor():
    """For an effect in Student's sleep data, from two fits by NUTS."""
    one, other = (
        bise.evidence(problems.fit(model, y=sleep.DIFFERENCES)) for model in (sleep.effect, sleep.no_effect)
    )
    factor = np.exp(one["log_evidence"] - other["log_evidence"]).item()
    error = factor * np.hypot(one["mcse_log_evidence"], other["mcse_log_evidence"]).item()
    return {"Bayes factor": f"{factor:.2f} ± {error:.2f}", "exact": f"{sleep.BAYES_FACTOR:.2f}"}


if __name__ == "__main__":
    warnings.simplefilter("ignore", bise.UnreliableWarning)
    count = int(sys.argv[1]) if len(sys.argv) > 1 else 200
    publish("evidence_coverage", pd.DataFrame([coverage(name, count) for name in CASES]))
    publish("evidence_sleep", pd.DataFrame([bayes_factor()]))
