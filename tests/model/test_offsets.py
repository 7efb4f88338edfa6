"""Dates and timestamps are told apart as small numbers are, and a model cannot edit a run's settings."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro import sample

from bise_ppl._model import coverage, settings
from bise_ppl._model.resize import Resize
from tests.model.densities import MEMORY, traced
from tests.model.truths import rng

JULIAN, UNIX = 2459000.0, 1.7e9


@pytest.mark.parametrize(("offset", "unit"), [(0, 1), (0, 1e-9), (JULIAN, 1), (-UNIX, 1e-2)])
@pytest.mark.parametrize(("low", "high", "wider"), [(0, 1.02, True), (-0.02, 1, True), (0.1, 1, False)])
def test_a_wider_bound_is_seen_at_any_offset(offset, unit, low, high, wider):
    def model(low=0, high=1):
        sample("t", dist.Uniform(offset + unit * low, offset + unit * high))

    draws = {"t": offset + unit * rng().uniform(size=64)}
    run, target = traced(model, draws), traced(model, draws, {"low": low, "high": high})
    assert bool(coverage.widened(target, run, run.graph, draws, MEMORY, {})) == wider


def test_data_are_the_same_in_float32_only_if_it_can_hold_them():
    times = np.array([0.1, 0.7, 30.3])
    assert settings.same(times, jnp.asarray(times))
    assert settings.same(0.1, jnp.asarray(0.1))
    assert not settings.same(UNIX + times, jnp.asarray(UNIX + times))
    assert not settings.same(JULIAN + 0.1, jnp.asarray(JULIAN))
    assert settings.show(JULIAN + 0.1) != settings.show(JULIAN + 0.2)


def test_rows_are_paired_by_their_timestamps():
    times = UNIX + np.arange(4.0)
    assert Resize.between("x", (4,), (3,), {"t": times}, {"t": times[1:]}).sources[0].tolist() == [1, 2, 3]


def test_a_model_edits_only_copies():
    def model(y, frame, options):
        y[0], frame.loc[0, "y"] = 9, 9
        options["rows"][0][0] = 9
        options.pop("rows")

    given = {"y": np.ones(2), "frame": pd.DataFrame({"y": np.ones(2)}), "options": {"rows": [np.ones(2)]}}
    settings.call(model, given, model)
    assert given["y"][0] == given["frame"]["y"][0] == given["options"]["rows"][0][0] == 1
