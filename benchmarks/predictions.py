"""What a sweep of predictions costs, and how often the errors of predictions cover the truth.

python -m benchmarks.predictions speed
python -m benchmarks.predictions coverage
"""

import sys
from collections import defaultdict

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd

import bise_ppl as bise
from benchmarks.speed import fit_by_default, timed
from benchmarks.tables import publish
from problems import diagnostic, stat
from problems.predictions import PREDICTIONS

SEEDS = 50
# The prior on the effect, and the option that chooses the route.
ROUTES = {
    "weights": ({"loc": 0.3, "scale": 0.7}, False),
    "a far prior, by default": ({"loc": -6.0, "scale": 0.2}, True),
    "transport": ({"loc": -6.0, "scale": 0.2}, "always"),
}


def regression(x, y=None):
    level = numpyro.sample("level", dist.Normal(0.0, 5.0))
    slopes = numpyro.sample("slopes", dist.Normal(0.0, 1.0).expand([x.shape[1]]))
    noise = numpyro.sample("noise", dist.HalfNormal(2.0))
    with numpyro.plate("row", len(x)):
        numpyro.sample("y", dist.Normal(level + x @ slopes, noise), obs=y)


def speed():
    """The first call after a fit, beside a second fit."""
    rng = np.random.default_rng(0)
    x, new_x = rng.normal(size=(200, 5)), rng.normal(size=(100, 5))
    data = {"x": x, "y": 1 + x @ rng.normal(0, 0.5, 5) + rng.normal(size=200)}
    mcmc = fit_by_default(regression, data)
    grid, predict = {"slopes.scale": np.geomspace(0.25, 10, 200)}, {"x": new_x, "y": None}
    cold, study = timed(bise.sweep, mcmc, grid, predict=predict, base={}, progress_bar=False)
    refit, _ = timed(fit_by_default, regression, data)
    row = {
        "the sweep, cold": f"{cold:.1f} s",
        "one refit": f"{refit:.1f} s",
        "cost in fits": f"{cold / refit:.2f}",
        "reliable targets": f"{diagnostic(study, 'reliable').sum()} of 200",
    }
    publish("predictions_speed", pd.DataFrame([row]))


def _errors(case, prior, transport, seed):
    """Each statistic's distance from the truth in its standard errors, if the answer is reliable."""
    truth, run = case.truth(**prior), case.run(seed)
    change = {f"effect.{name}": value for name, value in prior.items()}
    cut = truth.ppf(0.8)

    def quantities(draw):
        return {"value": draw[case.site], "over": draw[case.site] > cut}

    options = {"predict": case.predict, "transport": transport, "seed": seed, "progress_bar": False}
    result = bise.expect(run, quantities, change, **options)
    exact = {
        "mean": ("value", "mean", truth.mean()),
        "sd": ("value", "sd", truth.std()),
        "5% quantile": ("value", "q5", truth.ppf(0.05)),
        "95% quantile": ("value", "q95", truth.ppf(0.95)),
        "probability": ("over", "mean", 0.2),
    }
    return {
        label: (stat(result, name, statistic) - value) / stat(result, name, f"mcse_{statistic}")
        for label, (name, statistic, value) in exact.items()
        if diagnostic(result, "reliable")
    }


def coverage():
    """For each problem and route, the share of 95% error bars that hold the closed form."""
    rows = []
    for name, make in PREDICTIONS.items():
        for route, (prior, transport) in ROUTES.items():
            errors = defaultdict(list)
            for seed in range(SEEDS):
                for label, values in _errors(make(), prior, transport, seed).items():
                    errors[label].append(values)
            shares = {label: f"{np.mean(np.abs(values) < 1.96):.1%}" for label, values in errors.items()}
            rows.append({"prediction": name, "route": route, "reliable": len(errors["mean"]), **shares})
            print(rows[-1], flush=True)
    publish("predictions_coverage", pd.DataFrame(rows))


if __name__ == "__main__":
    {"speed": speed, "coverage": coverage}[sys.argv[1]]()
