"""Mixtures of normal posteriors for `combine`, scored against their exact summaries."""

import bise_ppl as bise
from problems import diagnostic, mixtures, stat

IMPUTED = [{"y": y} for y in mixtures.imputations(10)]
PRIORS = [{"loc": loc, "scale": 0.5} for loc in (-0.3, 0.0, 0.3, 0.6, 0.9)]
APART = [{"loc": loc, "scale": 0.3} for loc in (-0.5, 0.0, 0.5, 1.0, 1.5)]
MOVED = [{"y": mixtures.Y + shift} for shift in (-1.0, 0.0, 0.9, 1.1)]


def two_runs(seed):
    return [mixtures.run(seed, **APART[1]), mixtures.run(seed + 10**6, shape=(2, 1500), **APART[3])]


# By name: the runs for a seed, the parts, their weights, and the sweep's options.
CASES = {
    "imputations": (mixtures.run, IMPUTED, "equal", {}),
    "imputations, slow chains": (lambda seed: mixtures.run(seed, 0.7), IMPUTED, "equal", {}),
    "priors by evidence": (mixtures.run, PRIORS, "evidence", {}),
    "priors by evidence, two runs": (two_runs, APART, "evidence", {}),
    "moment matched": (mixtures.run, MOVED, "equal", {"moment_match": True}),
}


def scores(case, seed):
    """The errors of one mixture in units of the reported ones, or None if it is unreliable."""
    runs, parts, weights, options = CASES[case]
    alternatives = {str(at): part for at, part in enumerate(parts)}
    study = bise.sweep(
        runs(seed), alternatives=alternatives, var_names="mu", groups="posterior", probe=False, seed=seed,
        progress_bar=False, transport=False, **options,
    )  # fmt: skip
    result = bise.combine(study, "alternative", weights=weights)
    if not diagnostic(result, "reliable"):
        return None
    truths, true_weights = mixtures.truth(parts, weights == "evidence")
    names = [name for name in truths if name in result["summary"]["statistic"]]
    errors = {
        name: (stat(result, "mu", name) - truths[name]) / stat(result, "mu", f"mcse_{name}") for name in names
    }
    if weights == "evidence":
        errors["weight"] = (
            (result["parts"]["weight"] - true_weights) / result["parts"]["mcse_weight"]
        ).values[1]
    return errors
