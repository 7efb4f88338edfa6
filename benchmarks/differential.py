"""Do all the ways of asking agree with each other, and with the truth?

    python -m benchmarks.differential [--cases N] [--seed S]

A case is a random linear-normal model, written in a random mix of NumPyro's idioms, with a random change. Its
exact posterior comes from linear algebra on the same numbers, which knows nothing of the idioms.
"""

import argparse

from problems.differential import study

if __name__ == "__main__":
    from problems.clusters import loopback_client

    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--cases", type=int, default=100)
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    with loopback_client(1, processes=True) as workers:
        table = study(arguments.cases, arguments.seed, workers)
    errors = table.loc[table["reliable"], ["mean", "evidence"]].abs()
    print(f"{table['reliable'].sum()} of {len(table)} are reliable.")
    print(f"Their intervals cover {100 * (errors < 1.96).mean(axis=None):.1f}%.")
    print(f"The worst is {errors.max(axis=None, skipna=False):.1f} errors off.")
    print(f"The ways of asking differ by at most {table['disagreement'].max(skipna=False):.1g}.")
