"""Error rates from one fit, against exact ones, and how the cost grows with the number of data sets.

python -m benchmarks.design
"""

import resource
import time

import numpy as np
import pandas as pd

import bise_ppl as bise
from benchmarks.tables import publish
from problems import borrowing, diagnostic, stat
from problems.borrowing import THRESHOLD

CONTROL_RATES, EFFECTS = [0.1, 0.2, 0.4, 0.6], [0.0, 0.3]


def schmidli():
    """The design of Schmidli et al. (2014), table 2, from 10,000 data sets for each cell."""
    datasets, start = borrowing.simulated(CONTROL_RATES, EFFECTS, 10_000), time.process_time()
    trials = bise.expect(borrowing.pilot(), borrowing.is_better, datasets=datasets, threshold=THRESHOLD)
    rates = bise.success_rate(trials, "value", THRESHOLD)
    print(f"{time.process_time() - start:.0f} s, {diagnostic(trials, 'reliable').mean():.2%} reliable")
    rows = []
    for effect in EFFECTS:
        for control in CONTROL_RATES:
            cell = rates.sel(effect=effect, true_rate=control)
            exact = borrowing.exact_rate(control, effect)
            rows.append(
                {
                    "effect": f"{effect:g}",
                    "control rate": f"{control:g}",
                    "exact": f"{exact:.4f}",
                    "`rate`": f"{float(cell['rate']):.4f}",
                    "`mcse_rate`": f"{float(cell['mcse_rate']):.4f}",
                    "errors apart": f"{float((cell['rate'] - exact) / cell['mcse_rate']):.1f}",
                }
            )
    publish("schmidli", pd.DataFrame(rows))


def close_decisions():
    """Data sets that all differ. The same ones are also decided exactly, which shows the noise alone."""
    run, rows = borrowing.one_estimate_run(), []
    estimates = np.random.default_rng(0).normal(0.0, 1.0, 10_000) + 1.0
    for threshold in (None, THRESHOLD):
        # This compiles, so that the times below differ by the work alone.
        bise.expect(run, borrowing.is_positive, datasets={"estimate": estimates[:200]}, threshold=threshold)
        for count in (1000, 10_000):
            datasets, start = {"estimate": estimates[:count]}, time.process_time()
            trials = bise.expect(run, borrowing.is_positive, datasets=datasets, threshold=threshold)
            rate = bise.success_rate(trials, "value", THRESHOLD)
            seconds, peak = time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            exact = borrowing.effect_posterior(estimates[:count]).sf(0.0) > THRESHOLD
            rows.append(
                {
                    "data sets": f"{count:,}",
                    "`threshold=`": "yes" if threshold else "no",
                    "wrong decisions": str(np.sum(exact != (stat(trials, "value") > THRESHOLD))),
                    "what they add to `rate`": f"{float(rate['rate']) - exact.mean():+.4f}",
                    "`mcse_rate`": f"{float(rate['mcse_rate']):.4f}",
                    "CPU seconds": f"{seconds:.1f}",
                    "the process's peak so far, GB": f"{peak / 1e6:.1f}",
                }
            )
    publish("close_decisions", pd.DataFrame(rows))


if __name__ == "__main__":
    close_decisions()
    schmidli()
