"""Which method is the most accurate?

    python -m benchmarks.methods

The RMS error of the mean of a unit normal at 0, from runs of 1,000 independent draws at other means.
"""

import warnings

import numpy as np
import pandas as pd

import bise_ppl as bise
from benchmarks.tables import publish
from bise_ppl.core.estimators import METHODS
from problems import normal, stat

POOLS = {
    "0.5": [0.5],
    "0.5, and five beyond ±3": [0.5, 3, -3.5, 5, -6, 7],
    "±1.5": [-1.5, 1.5],
    "0, ±1 and ±2": [-2, -1, 0, 1, 2],
}
REPEATS = 100


def errors(means, rng):
    draws = [{"x": rng.normal(mean, 1, (2, 500))} for mean in means]
    runs = [
        bise.Run.from_draws(normal, own, {"loc": float(mean)}, check=False)
        for own, mean in zip(draws, means, strict=True)
    ]
    pool = bise.Pool(runs)
    return {
        method: stat(bise.reweight(pool, {"loc": 0.0}, method=method, probe=False, transport=False), "x")
        for method in METHODS
    }


if __name__ == "__main__":
    warnings.simplefilter("ignore", bise.UnreliableWarning)
    rng = np.random.default_rng(1)
    found = {
        name: pd.DataFrame([errors(means, rng) for _ in range(REPEATS)], dtype=float)
        for name, means in POOLS.items()
    }
    table = pd.DataFrame({name: np.sqrt((rows**2).mean()) for name, rows in found.items()}).T
    table = table.map("{:.3f}".format).rename(columns='`"{}"`'.format)
    publish("methods", table.rename_axis("the runs' means").reset_index())
