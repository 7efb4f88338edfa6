"""Are the verdict and the error bars calibrated?

    python -m benchmarks.calibration [--path PATH ...] [--pools N] [--seed S] [--csv FILE]

Each pool is a random family, dimension, set of runs and kind of draws. Its targets range from near to
hopeless. Thresholds were set on seeds 0 and 1. The whole study on seed 2 writes the manual's tables. It exits
with an error if a stratum breaks the limits.
"""

import argparse
import sys

import pandas as pd

from benchmarks.tables import publish
from problems import traps
from problems.calibration import PATHS, STATISTICS, broken_limits, judge, strata, study

PATH_NAMES = {
    "weights": "weights, each target probed",
    "grid": "weights, on a grid",
    "groups": "weights, without some of 12 groups of one row",
    "large groups": "weights, without one of 40 groups of 5 rows",
    "moment_match": "`moment_match=True`",
    "transport": '`transport="always"`',
    "explore": "`explore`",
    "blocks": "`datasets=`, in blocks",
    "all": "**all**",
}
TRAP_REPEATS = 10


def line(rows):
    """How one stratum fares, as a row of a table."""
    found = judge(rows)
    cover = pd.Series({name: judge(rows, [name])["cover"] for name in STATISTICS})
    return {
        "targets": f"{len(rows):,}",
        "reliable": f"{found['passed']:.1f}%",
        "reliable, of true size over 400": f"{found['passed, true size over 400']:.1f}%".replace("nan%", ""),
        "95% intervals cover": f"{found['cover']:.1f}%",
        "over 4 errors off": f"{found['over 4 errors']:.2f}%",
        "least covered": f"{cover.idxmin()}, {cover.min():.1f}%" if found["reliable"] else "",
    }


def tables(rows):
    """The study by path, and by its other strata."""
    parts = {name: part for name, part in strata(rows).items() if len(part)}
    paths = [{"path": label, **line(parts[name])} for name, label in PATH_NAMES.items() if name in parts]
    others = [{"stratum": name, **line(part)} for name, part in parts.items() if name not in PATH_NAMES]
    return {"calibration": pd.DataFrame(paths), "calibration_strata": pd.DataFrame(others)}


def traps_table(seed, repeats=TRAP_REPEATS):
    """The kinds of target whose draws look sound while they miss something."""
    found = {name: traps.counts(traps.study(kind, repeats, seed)) for name, kind in traps.KINDS.items()}
    return pd.DataFrame([{"kind": name, "targets": repeats, **counts} for name, counts in found.items()])


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--path", choices=[*PATHS, "traps"], nargs="+", default=[*PATHS, "traps"])
    parser.add_argument("--pools", type=int, help="for each path, in the place of its own number")
    parser.add_argument("--seed", type=int, default=2)
    parser.add_argument("--csv", help="a file for every target's row")
    arguments = parser.parse_args()
    paths, found, broken = [path for path in arguments.path if path in PATHS], {}, []
    if paths:
        frames = [study(arguments.pools or PATHS[path], arguments.seed, path) for path in paths]
        rows = pd.concat(frames, ignore_index=True)
        if arguments.csv:
            rows.to_csv(arguments.csv, index=False)
        found, broken = tables(rows), broken_limits(rows)
    if "traps" in arguments.path:
        table = found["calibration_traps"] = traps_table(arguments.seed, arguments.pools or TRAP_REPEATS)
        broken += [f"{kind}: wrong in silence" for kind in table["kind"][table["wrong in silence"] > 0]]
    is_the_manuals = arguments.seed == 2 and not arguments.pools
    for name, table in found.items():
        if is_the_manuals and (name == "calibration_traps" or len(paths) == len(PATHS)):
            publish(name, table)
        else:
            print(table.to_string(index=False))
    sys.exit("\n".join(broken) or None)


if __name__ == "__main__":
    main()
