"""Elements named by their labels, and weights that carry labels."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import xarray as xr

import bise_ppl as bise
from bise_ppl._result.elements import Dim, position_of
from problems import assert_matches, stat
from tests.model.truths import SHAPE, location, reweight, rng, run_of

DOSES = {"dose": [1, 2, 3]}
STATES = Dim("state", np.array(["Ohio", "Washington, DC", "=1+1", "a[0]"]))
YEARS = Dim("year", np.array([2020, 2021]))
DAYS = Dim("day", pd.date_range("2020-01-01", periods=3).to_numpy())
Y = pd.Series([0.3, 1.9, 0.8, 1.4], index=list("dacb"))


@pytest.fixture(scope="module")
def run():
    def model():
        with numpyro.plate("dose", 3):
            numpyro.sample("b", dist.Normal(np.zeros(3), 1))

    return run_of(model, {"b": np.float32(rng().normal(size=(*SHAPE, 3)))})


@pytest.mark.parametrize(
    ("inner", "dims", "position"),
    [
        ("Washington, DC, year=2021", [STATES, YEARS], (1, 1)),
        ("year=2020, state=a[0]", [STATES, YEARS], (3, 0)),
        ("=1+1", [STATES], (2,)),
        ("2", [STATES], (2,)),
        ("2020-01-02", [DAYS], (1,)),
        ("dose=1", [Dim("dose", np.array([0.5, 1.0]))], (1,)),
    ],
)
def test_names_are_read_by_label(inner, dims, position):
    assert position_of(f"b[{inner}]", "b", dims) == position


def test_a_label_means_one_element_in_priors_settings_powers_and_tables(run):
    result = reweight(
        run,
        {"b.loc[dose=2]": 0.3},
        priors={"b[dose=1]": dist.Normal(-0.3, 1)},
        powers={"b[dose=3]": 2},
        coords=DOSES,
    )
    assert_matches(result, "b", [-0.3, 0.3, 0], within=0.03)
    assert_matches(result, "b", [1, 1, 0.5**0.5], within=0.03, statistic="sd")
    assert bise.table(result)["quantity"].tolist() == ["b[dose=1]", "b[dose=2]", "b[dose=3]"]
    assert bise.table(result, "b[dose=2]")["mean"].item() == stat(result, "b")[1]
    for call in (
        lambda: bise.table(result, "b[1]"),
        lambda: reweight(run, priors={"b[1]": dist.Normal()}, coords=DOSES),
        lambda: reweight(run, base={"powers": {"b[1]": 2}}, coords=DOSES),
        lambda: reweight(run, var_names="b[1]", coords=DOSES),
    ):
        with pytest.raises(bise.BiseError, match=r"position or a label.*dose=1 or dose=2"):
            call()


def test_a_grid_and_its_derivatives_keep_the_labels(run):
    options = {"coords": {"dose": ["low", "mid", "high"]}, "probe": False}
    study = bise.sweep(run, {"b.loc[mid]": [-0.3, 0.3]}, base={"b.loc[low]": 0.1}, **options)
    assert study["summary"]["b"].dims[0] == "b.loc[mid]"
    assert_matches(study, "b", [[0, -0.3, 0], [0, 0.3, 0]], within=0.03)
    slopes = bise.derivatives(run, wrt="b.loc", **options)["b"].sel(
        setting="b.loc[mid]", statistic="derivative"
    )
    np.testing.assert_allclose(slopes, [0, 1, 0], atol=0.08)
    with pytest.raises(bise.BiseError, match=r"Did you mean 'b\[high\]'"):
        bise.reweight(run, priors={"b[hihg]": dist.Normal()}, **options)


def test_labelled_weights_follow_their_labels():
    def model(y):
        numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal()), 1), obs=y.to_numpy())

    run = run_of(model, {"mu": location(Y).draws()[..., 0]}, y=Y)
    table = pd.DataFrame([[0, 1, 1, 1], [1, 1, 1, 0]], columns=list("abcd"))
    truth = np.r_[location(Y.drop("a")).mean, location(Y.drop("d")).mean]
    assert_matches(reweight(run, row_weights={"y": table.iloc[0]}), "mu", truth[0], within=0.02)
    for weights in (table, xr.DataArray(table)):
        assert_matches(bise.sweep(run, row_weights={"y": weights}, probe=False), "mu", truth, within=0.02)
    with pytest.raises(bise.BiseError, match="cannot be aligned"):
        reweight(run, row_weights={"y": pd.Series(1.0, index=list("wxyz"))})
