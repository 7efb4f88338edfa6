"""Do the error bars of `combine` cover?

    python -m benchmarks.combine [SEEDS]

Each case is a mixture of normal posteriors. Over fresh draws, the table gives how often 1.96 errors covered
the truth among the reliable results, and the root mean square of the errors in units of the reported ones.
"""

import sys
import warnings

import numpy as np
import pandas as pd

import bise_ppl as bise
from problems.combinations import CASES, scores


def main(seeds=200):
    warnings.simplefilter("ignore", bise.UnreliableWarning)
    rows = {}
    for case in CASES:
        errors = pd.DataFrame(filter(None, (scores(case, seed) for seed in range(seeds)))).astype(float)
        cover, size = (errors.abs() < 1.96).mean(), np.sqrt((errors**2).mean())
        rows[case] = {
            "reliable": len(errors),
            **{name: f"{cover[name]:.0%} {size[name]:.2f}" for name in errors},
        }
    print(pd.DataFrame(rows).T.fillna("").to_string())


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
