"""Does the probe find mass to which no gradient leads: a spike in the prior, or a plateau in the likelihood?

    python -m benchmarks.hidden_mass

The table counts the seeds, of 20, for which each target is flagged, and those for which it passes with a mean
or a log evidence ratio over 4 errors from the truth. Draws are exact, and truths come from SciPy.
"""

import pandas as pd

from benchmarks.tables import publish
from problems.hidden_mass import SOUND, UNSOUND, counts

if __name__ == "__main__":
    rows = []
    for name, case in (UNSOUND | SOUND).items():
        without, probed = counts(case, probe=False), counts(case)
        rows.append(
            {
                "target": f"sound: {name}" if name in SOUND else name,
                "wrong without the probe": without["passed and wrong"],
                "wrong with it": probed["passed and wrong"],
                "flagged with it": probed["flagged"],
            }
        )
    publish("hidden_mass", pd.DataFrame(rows))
