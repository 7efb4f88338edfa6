"""Many data sets in one sweep."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import xarray as xr
from numpyro.infer import Predictive

import bise_ppl as bise
from bise_ppl._model.program import setting_input
from bise_ppl._targets.grid import Grid
from bise_ppl._targets.problem import Problem
from problems import assert_matches
from tests.model.truths import Linear, rng, run_of

GROUP = np.array([0, 0, 0, 1, 1, 1])
Y = np.array([0.3, 1.9, 0.8, 1.4, -0.2, 0.5])


def model(group, y=None):
    means = numpyro.sample("means", dist.Normal(0, 0.4).expand([2]))
    numpyro.sample("obs", dist.Normal(means[group], 1), obs=y)


def posterior(y, group=GROUP):
    return Linear([0.16, 0.16], np.eye(2)[group], y)


@pytest.fixture(scope="module")
def run():
    return run_of(model, {"means": posterior(Y).draws()}, group=GROUP, y=Y)


def test_what_predictive_returns_is_solved_in_one_program(run):
    simulated = Predictive(model, num_samples=12)(jax.random.key(0), GROUP)
    study = bise.sweep(run, datasets=simulated, probe=False)
    assert study["summary"]["means"].dims[0] == "replicate"
    assert_matches(study, "means", [posterior(np.asarray(y)).mean for y in simulated["obs"]], within=0.05)


def test_settings_vary_together_and_dims_keep_their_names(run):
    y = xr.DataArray(Y + rng().normal(0, 0.3, (2, 5, 6)), dims=("effect", "replicate", "row"))
    y, groups = y.assign_coords(effect=[0.0, 0.5]), rng().integers(2, size=(5, 6))
    datasets = {"group": groups, "y": y.transpose("effect", "row", "replicate")}
    study = bise.sweep(run, datasets=datasets, probe=False)
    assert study["summary"]["means"].dims[:2] == ("effect", "replicate")
    assert study["summary"]["effect"].values.tolist() == [0.0, 0.5]
    truth = [[posterior(*pair).mean for pair in zip(some, groups, strict=True)] for some in y.values]
    assert_matches(study, "means", truth, within=0.06)

    pooled = bise.Pool(run).pooled
    (block,) = Problem(pooled, pooled, Grid.of(pooled, datasets=datasets), 0).blocks(np.arange(10))
    np.testing.assert_array_equal(block.inputs[setting_input("y")], y.values.reshape(10, 6))


def test_tables_and_series_reach_the_model_as_they_are():
    def labelled(table, y):
        numpyro.sample("history", dist.Normal(), obs=np.ones(2))
        model(table["group"].to_numpy(), y.to_numpy())

    tables = [pd.DataFrame({"group": group, "name": "a"}) for group in (GROUP, np.roll(GROUP, 1))]
    run = run_of(labelled, {"means": posterior(Y).draws()}, table=tables[0], y=pd.Series(Y))
    datasets = {"table": tables, "obs": [Y + 0.1, Y], "history": np.ones((2, 2))}
    truth = [posterior(Y + 0.1).mean, posterior(Y, np.roll(GROUP, 1)).mean]
    assert_matches(bise.sweep(run, datasets=datasets, probe=False), "means", truth, within=0.02)


def test_equal_data_sets_are_one_target(run):
    grid = Grid.of(
        bise.Pool(run).pooled, {"means.scale": [1, 2]}, {"a": {}, "b": {}}, datasets={"y": [Y, -Y, Y]}
    )
    assert grid.first_equal.tolist() == [0, 1, 2, 3, 0, 1, 6, 7, 8, 9, 6, 7]


def test_an_index_out_of_range_in_one_data_set_is_not_clamped(run):
    groups = np.tile(GROUP, (10, 1))
    groups[3, 0] = 2
    with pytest.warns(bise.UnreliableWarning, match="index passes the end"):
        study = bise.sweep(run, datasets={"group": groups}, transport=False, probe=False)
    assert np.flatnonzero(~study["diagnostics"]["reliable"].values).tolist() == [3]


@pytest.mark.parametrize(
    ("datasets", "message"),
    [
        ({"y": np.zeros((6, 20))}, r"has shape \(20,\), but the model's has \(6,\)"),
        ({"y": Y}, "exactly one more axis"),
        ({"y": np.zeros((2, 3, 6))}, "give a DataArray"),
        ({"y": [Y, Y[:3]]}, "all of one shape"),
        ({"y": np.zeros((4, 6)), "group": np.zeros((3, 6), int)}, "has 3 along 'replicate'"),
        ({"yy": np.zeros((4, 6))}, "Did you mean 'y'"),
        ({"means": np.zeros((4, 2))}, "no setting and no new data"),
    ],
)
def test_wrong_data_are_refused(run, datasets, message):
    with pytest.raises(bise.BiseError, match=message):
        bise.sweep(run, datasets=datasets)
