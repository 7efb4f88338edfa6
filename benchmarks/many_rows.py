"""A change of prior for a float32 model of many rows: the answer against float64, the time, and the memory.

Usage: python -m benchmarks.many_rows [--json]
"""

import json
import sys
import time

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd

import bise_ppl as bise
from benchmarks.memory import peak_bytes
from benchmarks.tables import publish

NOISE = 1000.0


def model(x, y, scale=2.0):
    slope = numpyro.sample("slope", dist.Normal(0.0, scale))
    with numpyro.plate("row", len(y)):
        numpyro.sample("y", dist.Normal(slope * x, NOISE), obs=y)


def posterior(x, y, scale):
    """The slope's mean and sd, in closed form and in float64."""
    x, y = np.float64(x), np.float64(y)
    precision = scale**-2 + x @ x / NOISE**2
    return x @ y / NOISE**2 / precision, precision**-0.5


def measure(rows=2_000_000):
    rng = np.random.default_rng(0)
    x = rng.normal(size=rows).astype(np.float32)
    y = (2 * x + NOISE * rng.normal(size=rows)).astype(np.float32)
    slope = rng.normal(*posterior(x, y, 2.0), (4, 1000)).astype(np.float32)

    start = time.perf_counter()
    result = bise.reweight(bise.Run.from_draws(model, {"slope": slope}, {"x": x, "y": y}), {"scale": 1.0})
    seconds = time.perf_counter() - start

    weights = np.exp(-(np.float64(slope) ** 2) * (1 - 1 / 4) / 2)
    summary = result["summary"]["slope"]
    return {
        "mean": float(summary.sel(statistic="mean")),
        "mcse": float(summary.sel(statistic="mcse_mean")),
        "float64 mean": float(np.average(slope, weights=weights)),
        "true mean": float(posterior(x, y, 1.0)[0]),
        "reliable": bool(result["diagnostics"]["reliable"]),
        "probed": bool(result["diagnostics"]["probed"]),
        "seconds": seconds,
        "cpu seconds": time.process_time(),
        "peak bytes": peak_bytes(),
    }


def main():
    found = measure()
    if "--json" in sys.argv:
        print(json.dumps(found))
        return
    row = {
        "seconds, with the check of the draws": f"{found['seconds']:.1f}",
        "peak memory": f"{found['peak bytes'] / 1e9:.2f} GB",
        "distance from the float64 mean": f"{abs(found['mean'] - found['float64 mean']):.0e}",
        "probed": "yes" if found["probed"] else "no",
    }
    publish("many_rows", pd.DataFrame([row]))


if __name__ == "__main__":
    main()
