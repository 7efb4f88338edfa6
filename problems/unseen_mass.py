"""Power-scaled targets of a prior in conflict with its data. Two have mass where no draw lands."""

import warnings

import bise_ppl as bise

TARGETS = {
    "prior^0.5 (sound)": {"powers": {"prior": 0.5}},
    "likelihood^1.25 (sound)": {"powers": {"likelihood": 1.25}},
    "prior^1.25 (unsound)": {"powers": {"prior": 1.25}},
    "likelihood^0.8 (unsound)": {"powers": {"likelihood": 0.8}},
}


def flagged(pools, **options):
    """For each target, the number of pools for which it is unreliable."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", bise.UnreliableWarning)
        studies = [
            bise.sweep(pool, alternatives=TARGETS, progress_bar=False, seed=at, transport=False, **options)
            for at, pool in enumerate(pools)
        ]
    return sum((~study["diagnostics"]["reliable"]).to_series() for study in studies)
