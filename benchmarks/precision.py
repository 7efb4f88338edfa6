"""Whether stopping on an estimated error spoils its coverage.

    python -m benchmarks.precision [times as many targets]

The worst case is an `mcse` near the error of the first sample. Then chance decides which targets stop there,
and those whose errors are too small by chance stop more often.
"""

import sys

import jax.numpy as jnp
import numpy as np
import pandas as pd

import bise_ppl as bise
from benchmarks.tables import publish
from problems import borrowing, diagnostic, stat

# A function of a draw, and its mean under a normal posterior.
QUANTITIES = {
    "a probability of 0.975": (borrowing.is_positive, lambda posterior: posterior.sf(0.0)),
    "a skewed mean": (
        lambda draw: jnp.exp(draw["effect"] / 2),
        lambda posterior: np.exp(posterior.mean() / 2 + posterior.var() / 8),
    ),
}
# At this estimate, the posterior probability of a positive effect is 0.975.
ESTIMATE = 2.066
SCALE = int(sys.argv[1]) if __name__ == "__main__" and sys.argv[1:] else 1
OPTIONS = {"probe": False, "progress_bar": False}


def by_weights(fn, mcse):
    """Each target has a run of its own, half an sd away."""
    runs = (borrowing.one_estimate_run(ESTIMATE + 0.5, seed) for seed in range(60 * SCALE))
    change = {"estimate": ESTIMATE}
    return ESTIMATE, [
        bise.expect(run, fn, change, mcse=mcse, seed=seed, **OPTIONS) for seed, run in enumerate(runs)
    ]


def in_blocks(count, transport):
    def answer(fn, mcse):
        estimates, run = ESTIMATE + np.linspace(-0.01, 0.01, count), borrowing.one_estimate_run(-5.0)
        options = {"mcse": mcse, "transport": transport, **OPTIONS}
        return estimates, [bise.expect(run, fn, datasets={"estimate": estimates}, **options)]

    return answer


FIRST_SAMPLES = {
    "moment matching": in_blocks(1000 * SCALE, True),
    "transport": in_blocks(200 * SCALE, "always"),
    "weights": by_weights,
}


def measure(answer, fn, truth, mcse):
    estimates, results = answer(fn, mcse)
    means, errors = (
        np.ravel([stat(each, "value", name) for each in results]) for name in ("mean", "mcse_mean")
    )
    assert all(np.all(diagnostic(each, "reliable")) for each in results)
    scores = (means - truth(borrowing.effect_posterior(estimates))) / errors
    return np.median(errors), f"{np.mean(np.abs(scores) < 1.96):.1%}", len(scores)


if __name__ == "__main__":
    rows = []
    for route, answer in FIRST_SAMPLES.items():
        for quantity, (fn, truth) in QUANTITIES.items():
            usual, cover, count = measure(answer, fn, truth, None)
            row = {"first sample": route, "quantity": quantity, "targets": f"{count:,}", "no `mcse`": cover}
            for name, factor in {"the median error": 1.0, "half of that": 0.5}.items():
                row[name] = measure(answer, fn, truth, factor * usual)[1]
            rows.append(row)
            # Each row is written as it comes, since the last ones take long.
            publish("precision", pd.DataFrame(rows))
