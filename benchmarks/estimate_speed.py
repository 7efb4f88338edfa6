"""Time `estimate` on 1,000 θ by 100,000 samples, beside the same formula in plain NumPy.

Run it as `python -m benchmarks.estimate_speed`. The work is done in a fresh process, so that the first call
pays for compilation and the peak memory is this job's alone.
"""

import json
import subprocess
import sys
import time

import numpy as np

from benchmarks.memory import peak_bytes


def plain_numpy(grid, thetas, actions, payments):
    """Eq. 13 for N(θ, 1), with its error and size. One θ at a time keeps the arrays in the cache."""
    own = (actions - thetas) ** 2 / 2
    rows = []
    for theta in grid:
        log_kappa = (theta - thetas) ** 2
        log_weights = own - (actions - theta) ** 2 / 2 - log_kappa
        weights = np.exp(log_weights - log_weights.max())
        weights /= weights.sum()
        value = weights @ payments
        rows.append((value, np.sqrt(weights**2 @ (payments - value) ** 2), np.exp(-log_kappa).sum()))
    return np.array(rows).T


def timed(function):
    wall, cpu = time.perf_counter(), time.process_time()
    result = function()
    return result, time.perf_counter() - wall, time.process_time() - cpu


def measure_here(targets, samples):
    import numpyro.distributions as dist

    import bise_ppl as bise

    rng = np.random.default_rng(0)
    thetas = rng.uniform(-10 * np.pi, 10 * np.pi, samples)
    actions = rng.normal(thetas)
    data = (np.linspace(-10 * np.pi, 10 * np.pi, targets), thetas, actions, np.sign(np.sin(actions)))

    def ours():
        result = bise.estimate(lambda theta: dist.Normal(theta, 1.0), *data)
        return result[["estimate", "mcse", "ess"]].to_dataarray().values

    figures, answers = {"targets": targets, "samples": samples}, {}
    for name, function in {"cold": ours, "warm": ours, "numpy": lambda: plain_numpy(*data)}.items():
        answers[name], figures[f"{name}_s"], figures[f"{name}_cpu_s"] = timed(function)
    np.testing.assert_allclose(answers["warm"], answers["numpy"], rtol=1e-8, atol=1e-10)
    return figures | {
        "cold_speedup": figures["numpy_s"] / figures["cold_s"],
        "warm_speedup": figures["numpy_s"] / figures["warm_s"],
        "peak_gb": peak_bytes() / 1e9,
    }


def measure(targets=1_000, samples=100_000) -> dict:
    """Wall and CPU seconds of a cold call, a warm call and NumPy, their ratios, and the peak memory in GB."""
    command = [sys.executable, "-m", "benchmarks.estimate_speed", str(targets), str(samples)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


if __name__ == "__main__":
    print(json.dumps(measure_here(*map(int, sys.argv[1:] or (1_000, 100_000))), indent=2))
