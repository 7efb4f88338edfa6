"""Are the verdict and the error bars calibrated?

    python -m benchmarks.calibration [--path PATH ...] [--pools N] [--seed S] [--csv FILE]

Each pool is a random family, dimension, set of runs and kind of draws. Its targets range from near to
hopeless. Thresholds were set on seeds 0 and 1; the manual reports seed 2.
"""

import argparse

import pandas as pd

from problems.calibration import PATHS, STATISTICS, judge, strata, study


def show(rows):
    parts = strata(rows)
    print(pd.DataFrame({name: judge(part) for name, part in parts.items()}).T.round(2).to_string())
    for measure in ("cover", "over 4 errors"):
        table = {
            name: {each: judge(part, [each])[measure] for each in STATISTICS} for name, part in parts.items()
        }
        print(f"\n{measure}", pd.DataFrame(table).T.round(1).to_string(), sep="\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--path", choices=PATHS, nargs="+", default=list(PATHS))
    parser.add_argument("--pools", type=int, help="for each path, in the place of its own number")
    parser.add_argument("--seed", type=int, default=2)
    parser.add_argument("--csv", help="a file for every target's row")
    arguments = parser.parse_args()
    frames = [study(arguments.pools or PATHS[path], arguments.seed, path) for path in arguments.path]
    every = pd.concat(frames, ignore_index=True)
    if arguments.csv:
        every.to_csv(arguments.csv, index=False)
    show(every)
