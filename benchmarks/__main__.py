"""Every timing, each in a fresh process so that "cold" includes compiling. Use a quiet machine.

    python -m benchmarks [word ...]

Words pick the timings whose names hold one of them, such as `logistic` or `scale`. A table of the manual is
written once all of its timings have run.
"""

import importlib
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor

import pandas as pd

from benchmarks import timing_tables
from benchmarks.compiling import CALLS
from benchmarks.models import CASES
from benchmarks.scale import USUAL
from benchmarks.tables import publish

TIMINGS = {
    **{f"sweep: {case}": ("speed", "sweep", case) for case in CASES},
    "other: one target": ("speed", "one_target", "logistic"),
    "other: pool": ("speed", "pool"),
    "limit: likelihood setting": ("limits", "likelihood_setting"),
    "limit: many latent values": ("limits", "many_latent_values"),
    "limit: appended rows": ("limits", "appended_rows"),
    **{f"compiling: {call}": ("compiling", "measure", call) for call in CALLS},
    "other: estimate": ("estimate_speed", "measure"),
    "scale: usual": ("scale", "measure"),
    **{f"scale: {name} × 10": ("scale", "measure", name) for name in USUAL},
    "scale: usual, sweeping the likelihood": ("scale", "measure", None, "noise"),
}


def run(module, function, *arguments):
    return getattr(importlib.import_module(f"benchmarks.{module}"), function)(*arguments)


if __name__ == "__main__":
    # A spawned process imports its task by name, and the name `__main__` would not find it.
    from benchmarks.__main__ import run as task

    found = {}
    for name, timing in TIMINGS.items():
        if any(word in name for word in sys.argv[1:] or [""]):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                found[name] = process.submit(task, *timing).result()
            lines = [f"  {key:<32}{value:>12,.2f}" for key, value in found[name].items()]
            print(name, *lines, sep="\n", flush=True)
    for prefix, rows in timing_tables.ROWS.items():
        if all(name in found for name in TIMINGS if name.startswith(prefix)):
            own = {name.partition(": ")[2]: each for name, each in found.items() if name.startswith(prefix)}
            publish(f"speed_{prefix}", pd.DataFrame(rows(own)))
