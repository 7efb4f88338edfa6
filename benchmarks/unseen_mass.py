"""How small can the probe be, and still catch the known cases?

    python -m benchmarks.unseen_mass

The model has a prior in conflict with its data. Two of its power-scaled targets have much of their mass where
no draw lands, and two are sound. The table counts the seeds, of 20, for which each is flagged.
"""

import pandas as pd

import bise_ppl as bise
from bise_ppl._verdict import probe
from bise_ppl.core.hmc import LEAPFROG_STEPS
from problems import conflict_run
from problems.unseen_mass import flagged

if __name__ == "__main__":
    pools = [bise.Pool(conflict_run(seed)) for seed in range(20)]
    sizes = [(32, 8), (32, 30), (256, 4), (256, 10), (256, 20), (256, probe.MOST_STEPS)]
    rows = {"no probe": flagged(pools, probe=False)}
    rows |= {
        f"{count} particles, {steps} steps": flagged(pools, probe=count * steps * LEAPFROG_STEPS)
        for count, steps in sizes
    }
    rows["the default, after moment matching"] = flagged(pools, moment_match=True)
    print(pd.DataFrame(rows).T.to_string())
