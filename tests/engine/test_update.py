"""Which faulty runs `update` may start from."""

from dataclasses import replace

import numpy as np
import pytest

import bise_ppl as bise
from problems import assert_matches, normal, normal_run


def test_chains_that_disagree_are_a_start_only_if_divergences_explain_it():
    draws = normal_run().draws["x"].copy()
    draws[0] = 2.0 + 0.1 * draws[0]
    run = bise.Run.from_draws(normal, {"x": draws})
    with pytest.raises(bise.BiseError, match="R-hat"):
        bise.update(run, {"loc": 3.0})
    diverging = np.zeros(run.shape, bool)
    diverging[0, ::5] = True
    cured = bise.update(bise.Run(replace(run.recording, diverging=diverging)), {"loc": 3.0})
    assert_matches(bise.reweight(cured), "x", 3.0, within=0.05)
