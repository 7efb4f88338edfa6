import csv
import io

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import bise_ppl as bise
from tests.report import results


def test_every_row_holds_its_own_targets_numbers():
    result, frame = results.plane(), bise.table(results.plane())
    assert len(frame) == 1000
    assert list(frame.columns[:4]) == ["loc", "scale", "quantity", "mean"]
    at = {name: xr.DataArray(frame[name].to_numpy()) for name in ("loc", "scale")}
    for name in ("mean", "q95", "mcse_sd"):
        np.testing.assert_array_equal(frame[name], result["summary"]["x"].sel(**at, statistic=name))
    for name in ("reliable", "reason", "ess", "log_evidence_ratio"):
        np.testing.assert_array_equal(frame[name], result["diagnostics"][name].sel(**at))
    assert frame["reliable"].dtype == frame["heavy_tailed"].dtype == bool
    assert "shift" not in frame


def test_shifts_come_with_the_bases_verdict():
    frame = bise.table(results.named()).set_index("alternative")
    assert frame["reliable"].tolist() == [True, True, False, False]
    assert frame["base_reliable"].all()
    row = frame.iloc[1]
    assert abs(row["shift"] - 0.5) < 4 * row["mcse_shift"] < 0.15
    assert np.isnan(frame.loc["broken", "mean"])
    assert "invalid" in frame.loc["broken", "reason"]


@pytest.mark.parametrize(
    ("name", "school"),
    [
        ("theta[Choate]", 0),
        ("theta[0]", 0),
        ("theta[7]", 7),
        ("theta[St. Paul's, NH]", 2),
        ("theta[$5 to $6]", 4),
    ],
)
def test_an_element_answers_to_its_label_or_its_position(name, school):
    (row,) = bise.table(results.one(), var_names=name).itertuples()
    assert row.quantity == f"theta[{results.SCHOOLS[school]}]"
    assert row.mean == results.one()["summary"]["theta"].sel(statistic="mean")[school]


def test_labels_that_are_numbers_are_never_taken_for_positions():
    result = results.one().map_over_datasets(
        lambda group: group.assign_coords(school=np.arange(1, 9)) if "school" in group.dims else group
    )
    first = result["summary"]["theta"].sel(statistic="mean")[0]
    (row,) = bise.table(result, var_names="theta[school=1]").itertuples()
    assert row.mean == first
    assert bise.table(result, var_names=row.quantity)["mean"].item() == first
    with pytest.raises(bise.BiseError, match="position or a label"):
        bise.table(result, var_names="theta[0]")


@pytest.mark.parametrize("formatted", [False, True])
def test_a_spreadsheet_gets_no_formula(formatted):
    labels = ["=1+1", "@SUM(A1)", "-x", "-0.5"]
    result = results.named().map_over_datasets(
        lambda group: group.assign_coords(alternative=labels) if "alternative" in group.dims else group
    )
    frame = bise.table(result, formatted=formatted).query("quantity == 'x'")
    rows = list(csv.DictReader(io.StringIO(frame.to_csv(index=False))))
    assert [row["alternative"] for row in rows] == ["'=1+1", "'@SUM(A1)", "'-x", "-0.5"]
    assert [float(row["mean"]) for row in rows[:2]] == frame["mean"][:2].astype(float).tolist()
    assert frame.set_index("alternative").to_csv(columns=["mean"]).splitlines()[1].startswith("'=1+1,")
    assert frame["alternative"].tolist() == labels


def test_a_matrix_is_named_by_both_indices():
    result = results.one().copy()
    values = np.arange(11 * 6.0).reshape(11, 2, 3)
    summary = result["summary"].to_dataset().assign({"w": (("statistic", "a", "b"), values)})
    result["summary"] = summary.assign_coords(b=["u", "v", "w"])
    del result["shift"]
    frame = bise.table(result, var_names=["w[1,u]", "w[0, 2]"])
    assert frame[["quantity", "mean"]].to_numpy().tolist() == [["w[1, u]", 3], ["w[0, w]", 2]]


def test_names_that_clash_and_sites_that_change_length():
    frame = bise.table(results.clashing(), var_names="statistic[2]")
    assert frame["mean_"].tolist() == [0, 0, 0.2, 0.2, 0.4, 0.4]
    assert frame["mean"].isna().tolist() == [True, False] * 3
    there = frame.dropna(subset="mean")
    assert (abs(there["mean"] - 3 * there["mean_"]) < 4 * there["mcse_mean"]).all()
    assert (there["mcse_mean"] < 0.1).all()


@pytest.mark.parametrize(
    "make", [results.one, results.named, results.clashing, results.derivatives, results.sensitivity]
)
def test_a_loaded_result_reads_the_same(make, tmp_path, capsys):
    bise.save(make(), tmp_path / "result.nc")
    loaded = bise.load(tmp_path / "result.nc")
    pd.testing.assert_frame_equal(bise.table(loaded), bise.table(make()))
    bise.report(make())
    before = capsys.readouterr().out
    bise.report(loaded)
    assert capsys.readouterr().out == before


def test_derivatives_have_a_row_for_each_setting_and_quantity():
    found = results.derivatives()
    frame = bise.table(found).set_index(["setting", "quantity"])
    assert len(frame) == 18 * found.sizes["setting"]
    row = frame.loc["tau_scale", "theta[3]"]
    for name in ("derivative", "mcse_standardized"):
        assert row[name] == found["theta"].sel(setting="tau_scale", statistic=name)[3]
    assert (row["at"], row["reliable"]) == (5, True)


@pytest.mark.parametrize("call", [bise.table, bise.report])
def test_refusals_name_the_way_out(call):
    result = results.one()
    for given, var_names, message in [
        (result, "thetta", "Did you mean 'theta'"),
        (result, "theta[8]", r"Unknown element 'theta\[8\]'"),
        (result, "theta[0, 1]", "Unknown element"),
        (result, "mu[0]", r"mu\[0\]"),
        (result, [], "No quantity"),
        (result, 3, "named by a string"),
        (result["summary"], None, "whole result"),
        (result["summary"].to_dataset(), None, "pass the whole"),
        (result.isel(statistic=0), None, "all its statistics"),
        (bise.empirical_bayes(results.geometric()), "x", "Leave out var_names"),
        ((None, result), None, "second of the pair"),
        (results.derivatives().isel(statistic=0), None, "all its dims"),
    ]:
        with pytest.raises(bise.BiseError, match=message):
            call(given, var_names=var_names)


def test_a_quantity_with_no_mean_is_heavy_tailed_at_every_target():
    frame = bise.table(results.clashing())
    assert frame["heavy_tailed"].tolist() == (frame["quantity"] == "run").tolist()


def test_a_sensitivity_has_a_row_for_each_quantity():
    found = results.sensitivity()
    frame = bise.table(found, var_names=["theta", "mu"])
    assert list(frame.columns[:4]) == ["quantity", "prior", "likelihood", "diagnosis"]
    assert set(frame.columns[4:]) == {"reliable", "reason", "probed"}
    np.testing.assert_array_equal(frame[["prior", "likelihood"]].T, np.c_[found["theta"], found["mu"]])
    assert frame["diagnosis"].tolist() == [*found["theta_diagnosis"].values, found["mu_diagnosis"].item()]
