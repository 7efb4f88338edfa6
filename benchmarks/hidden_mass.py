"""Does the probe find mass to which no gradient leads: a spike in the prior, or a plateau in the likelihood?

    python -m benchmarks.hidden_mass

The table counts the seeds, of 20, for which each target is flagged, and those for which it passes with a mean
or a log evidence ratio over 4 errors from the truth. Draws are exact, and truths come from SciPy.
"""

import pandas as pd

from problems.hidden_mass import SOUND, UNSOUND, counts

if __name__ == "__main__":
    ways = {"no probe": {"probe": False}, "default": {}, "moment matching": {"moment_match": True}}
    rows = {
        name: pd.concat({way: counts(case, **options) for way, options in ways.items()})
        for name, case in (UNSOUND | SOUND).items()
    }
    print(pd.DataFrame(rows).T.to_string())
