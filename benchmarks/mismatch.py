"""How often are draws flagged as not their model's, when they are and when they are not?

    python -m benchmarks.mismatch

The runs are those of the calibration study. Each is stated at its true settings, and at settings moved by
some part of a posterior standard deviation. A NUTS run is checked with its last energy, and as bare draws.
"""

from dataclasses import replace

import numpy as np
import pandas as pd

import bise_ppl as bise
from benchmarks.tables import publish
from problems.calibration import KINDS, make_run
from problems.families import FAMILIES

RUNS = 600
MOVES = (0.0, 0.05, 0.2, 0.5)


def one_run(number):
    rng = np.random.default_rng([1, number])
    family, kind = FAMILIES[number % len(FAMILIES)], str(rng.choice(list(KINDS)))
    size, (position, log_width) = int(rng.choice(family.sizes)), rng.normal(size=2) * [0.6, 0.15]
    run = make_run(family, size, kind, rng, family.settings(position, log_width, size))
    for move in MOVES:
        stated = family.settings(position + move, log_width, size)
        runs = {f"{kind}, draws alone": bise.Run.from_draws(family.model, run.draws, stated)}
        if kind == "NUTS":
            spec = replace(run.recording.spec, settings=runs["NUTS, draws alone"].settings)
            runs["NUTS, with its energy"] = bise.Run(replace(run.recording, spec=spec))
        for name, each in runs.items():
            yield {"draws": name, "move": move, "flagged": bool(each.health.mismatched)}


if __name__ == "__main__":
    rows = pd.DataFrame([row for number in range(RUNS) for row in one_run(number)])
    table = rows.pivot_table("flagged", "draws", "move", "sum")
    table.columns = ["true settings", *(f"moved {move}" for move in MOVES[1:])]
    table.insert(0, "runs", rows.groupby("draws").size() // len(MOVES))
    publish("mismatch", table.reset_index())
