"""Every timing, each in a fresh process so that "cold" includes compiling. Use a quiet machine.

    python -m benchmarks [word ...]

Words pick the timings whose names hold one of them, such as `logistic` or `scale`.
"""

import importlib
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor

from benchmarks.compiling import CALLS
from benchmarks.models import CASES
from benchmarks.scale import USUAL

TIMINGS = {
    **{f"sweep: {case}": ("speed", "sweep", case) for case in CASES},
    "one target: logistic": ("speed", "one_target", "logistic"),
    "pool of 20 runs": ("speed", "pool"),
    "limit: likelihood setting": ("limits", "likelihood_setting"),
    "limit: many latent values": ("limits", "many_latent_values"),
    "limit: appended rows": ("limits", "appended_rows"),
    **{f"compiling: {call}": ("compiling", "measure", call) for call in CALLS},
    "estimate": ("estimate_speed", "measure"),
    "scale: usual": ("scale", "measure"),
    **{f"scale: {name} × 10": ("scale", "measure", name) for name in USUAL},
    "scale: usual, sweeping the likelihood": ("scale", "measure", None, "noise"),
}
# A peer's time, and ours, of which to print the ratio.
RATIOS = [
    ("refits", "cold"),
    ("refits, jit_model_args", "cold"),
    ("refits, all under jit", "cold"),
    ("loop", "warm"),
    ("refit", "cold"),
    ("pymbar, cold", "cold"),
    ("pymbar, warm", "warm"),
    ("pymbar, warm", "constants alone"),
    ("pymbar, means", "means, warm"),
    ("likelihood", "prior"),
    ("two settings", "prior"),
    ("sweep", "matrix product"),
    ("a million rows", "a thousand rows"),
]


def run(module, function, *arguments):
    return getattr(importlib.import_module(f"benchmarks.{module}"), function)(*arguments)


if __name__ == "__main__":
    # A spawned process imports its task by name, and the name `__main__` would not find it.
    from benchmarks.__main__ import run as task

    for name, timing in TIMINGS.items():
        if any(word in name for word in sys.argv[1:] or [""]):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                found = process.submit(task, *timing).result()
            found |= {f"{peer} / {ours}": found[peer] / found[ours] for peer, ours in RATIOS if peer in found}
            print(
                name, *(f"  {key:<32}{value:>12,.2f}" for key, value in found.items()), sep="\n", flush=True
            )
