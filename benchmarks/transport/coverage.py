"""Whether transport's error bars cover, over seeds, on targets with known means.

python -m benchmarks.transport.coverage [seeds]
"""

import sys
import warnings

import numpy as np

import bise_ppl as bise
import problems
from problems import SIGMA, Schools, Y
from problems.far_targets import centred, two_modes_run


def _centred(sigma):
    change = {"settings": {"y": Y, "sigma": sigma, "tau_scale": 5.0}, "model": centred}
    return Schools().run(), change, "tau", Schools(sigma=sigma).mean["tau"]


def cases():
    """A run, a change, a site and its true mean."""
    conflict = problems.conflict_run(0)
    return {
        "a normal 1,000 sds away": (problems.normal_run(), {"settings": {"loc": 1e3}}, "x", 1e3),
        "eight schools, a wider prior": (Schools().run(), {"settings": {"tau_scale": 25.0}}, "tau", 5.8039),
        "two modes, 50% to 10%": (two_modes_run(0.5, 12.0, 1.0), {"settings": {"share": 0.1}}, "x", 1.2),
        "two modes, 0.5% to 70%": (two_modes_run(0.005, 30.0, 0.3), {"settings": {"share": 0.7}}, "x", 21.0),
        "two modes, none to 30%": (two_modes_run(1e-9, 12.0, 0.5), {"settings": {"share": 0.3}}, "x", 3.6),
        "a mode that a power opens": (conflict, {"powers": {"prior": 1.25}}, "mu", 8.921),
        "a mild funnel": _centred(SIGMA / 2),
        "centred eight schools": _centred(SIGMA),
    }


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    seeds = int(sys.argv[1]) if sys.argv[1:] else 30
    for name, (run, change, site, truth) in cases().items():
        results = (
            bise.reweight(run, **change, transport="always", probe=False, seed=seed) for seed in range(seeds)
        )
        passed = [result for result in results if problems.diagnostic(result, "reliable")]
        z = np.array(
            [(problems.stat(each, site) - truth) / problems.stat(each, site, "mcse_mean") for each in passed]
        )
        spread = (
            f"mean z {z.mean():.2f}, rms {np.sqrt(np.mean(z**2)):.2f}, worst {np.abs(z).max():.1f}"
            if passed
            else ""
        )
        print(f"{name:<32}{len(passed)} of {seeds} reliable  {spread}", flush=True)
