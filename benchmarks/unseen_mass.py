"""How small can the probe be, and still catch the known cases?

    python -m benchmarks.unseen_mass

The model has a prior in conflict with its data. Two of its power-scaled targets have much of their mass where
no draw lands, and two are sound. The table counts the seeds, of 20, for which each is flagged.
"""

import pandas as pd

import bise_ppl as bise
from benchmarks.tables import publish
from bise_ppl.core.hmc import LEAPFROG_STEPS
from problems import conflict_run
from problems.unseen_mass import flagged

if __name__ == "__main__":
    pools = [bise.Pool(conflict_run(seed)) for seed in range(20)]
    rows = {"no probe": flagged(pools, probe=False)}
    for particles, steps in [(32, 4), (32, 30), (256, 4), (256, 10)]:
        rows[f"{particles} and {steps}"] = flagged(pools, probe=particles * steps * LEAPFROG_STEPS)
    rows["256 and 40, the default"] = flagged(pools)
    rows["the default, after moment matching"] = flagged(pools, moment_match=True)
    publish("unseen_mass", pd.DataFrame(rows).T.rename_axis("the walk's particles and steps").reset_index())
