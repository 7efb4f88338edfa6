import re
import sys
from contextlib import redirect_stdout
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest

import bise_ppl as bise
from problems import Schools
from tests.report import results
from tests.report.results import changed


@pytest.fixture
def printed(capsys):
    def run(result, **options):
        assert bise.report(result, **options) is None
        return capsys.readouterr().out

    return run


def prose(page):
    return " ".join(page.split())


def advice(page):
    return prose(page.split("\n\n")[-1])


def numbers(page, start):
    (line,) = (line for line in page.splitlines() if line.lstrip().startswith(start + " "))
    return [float(each) for each in re.findall(r"(?<= )-?[\d.]+(?= |$)", line.lstrip())]


def test_one_target_shows_its_numbers_and_needs_no_refit(printed):
    result = results.one()
    page = printed(result)
    tau, shift = result["summary"]["tau"], result["shift"]["tau"]
    expected = [*tau.sel(statistic=["mean", "mcse_mean", "sd", "q5", "q50", "q95"]).values, *shift.values[:3]]
    np.testing.assert_allclose(numbers(page, "tau"), expected, atol=0.05)
    assert page.startswith(f"Reliable: {float(result['diagnostics']['ess']):,.0f} effective draws")
    assert advice(page) == "The target passed every check, so no refit is needed."
    assert "probe" not in page
    assert "(prior: mu, tau; hierarchy: z; data: y)" in prose(page)


def test_an_unreliable_target_says_why_and_what_to_do(printed):
    page = printed(results.named().sel(alternative="far"))
    assert page.startswith("UNRELIABLE")
    assert "too few effective draws" in prose(page)
    assert re.match("Do not use these numbers: leave out transport=False", advice(page))


def test_a_sweep_gives_each_unreliable_stretch(printed):
    result = results.line()
    page, reliable = printed(result), result["diagnostics"]["reliable"].values
    low, high = results.LOCS[reliable].min(), results.LOCS[reliable].max()
    assert f"loc = -6 to {low - 0.25:g} and {high + 0.25:g} to 7" in prose(page)
    assert advice(page).startswith(f"Do not use the {(~reliable).sum()} unreliable targets")
    rows = [line.split() for line in page.splitlines() if line.endswith(("  not probed", "  UNRELIABLE"))]
    shown = [float(row[0]) for row in rows]
    assert shown == sorted(shown)
    assert [row[-1] == "probed" for row in rows] == [low <= loc <= high for loc in shown]
    for row in rows:
        mean, error = result["summary"]["x"].sel(loc=float(row[0]), statistic=["mean", "mcse_mean"]).values
        assert abs(float(row[1]) - mean) < error


def first_cells(page):
    return [line.split()[0] for line in page.splitlines() if line.endswith(("not probed", "UNRELIABLE"))]


def test_a_long_sweep_shows_its_ends_its_base_its_peak_and_the_edges_of_its_reach(printed):
    result, reliable = results.line(), results.line()["diagnostics"]["reliable"].values
    peak = int(np.flatnonzero(results.LOCS == 0.75)[0])
    result = changed(result, "shift", "x", (peak, 2), 9.0)
    low, high = results.LOCS[reliable].min(), results.LOCS[reliable].max()
    shown = set(map(float, first_cells(printed(result))))
    assert {-6, 7, 0, 0.75, low, low - 0.25, high + 0.25} <= shown
    assert len(shown) <= 12


def test_many_names_are_shown_by_their_shifts(printed):
    result = results.line().isel(loc=np.flatnonzero(results.line()["diagnostics"]["reliable"].values))
    locs = result["summary"]["loc"].values
    result = result.map_over_datasets(
        lambda group: group.assign_coords(loc=[f"at{loc}" for loc in locs]) if "loc" in group.dims else group
    )
    farthest = locs[np.argsort(-abs(locs))[:5]]
    assert len(locs) > 12
    assert {f"at{loc}" for loc in [0.0, *farthest]} <= set(first_cells(printed(result)))


def test_a_base_off_the_grid_has_its_own_row(printed):
    page = printed(results.wide().isel(mu_scale=[0, 1]), var_names="mu")
    assert numbers(page, "base")[0] == pytest.approx(Schools().mean["mu"], abs=0.3)
    assert not re.search("^ *base ", printed(results.wide(), var_names="mu"), re.MULTILINE)


def test_a_run_is_reported_as_its_own_posterior(printed):
    page = printed(results.schools()[0], var_names="mu")
    mean, error = numbers(page, "mu")[:2]
    assert abs(mean - Schools().mean["mu"]) < 4 * error < 0.4
    assert page.startswith("Reliable")


@pytest.mark.parametrize(
    ("labels", "names"),
    [
        (np.array([True, False]), ["True", "False"]),
        (pd.period_range("2020-01", periods=2, freq="M").to_numpy(), ["2020-01", "2020-02"]),
        (pd.date_range("2020-01-01", periods=2).to_numpy(), ["2020-01-01", "2020-01-02"]),
        (np.array([1991.0, 2004.0]), ["1991", "2004"]),
    ],
)
def test_folds_may_have_labels_of_any_type(printed, labels, names):
    found = results.scores()
    places = found["fold_of"].values
    found = found.assign_coords(fold=labels).assign(fold_of=("observation", labels[places]))
    np.testing.assert_array_equal(bise.table(found)["ess"], found["ess"].values[places])
    assert bise.table(found, formatted=True)["fold"].tolist() == [names[at] for at in places]
    assert set(names) <= set(printed(found).split())
    assert [text.get_text() for text in bise.plot_folds(found).get_xticklabels()] == names


def test_one_failure_among_many_is_shown(printed):
    result = changed(results.geometric(), "diagnostics", "reliable", 1, False)
    result = changed(result, "diagnostics", "reason", 1, "It broke (at x. y). Mend it.")
    result = changed(result, "diagnostics", "faults", 1, "invalid")
    result = changed(result, "diagnostics", "remedy", 1, "Mend it")
    page = printed(result)
    assert re.search(r"^ +1\.08 .*UNRELIABLE$", page, re.MULTILINE)
    assert "Unreliable at tau_scale = 1.08: it broke (at x. y).\n" in page
    assert advice(page) == "Do not use the 1 unreliable target: mend it."


def test_each_kind_of_fault_has_its_remedy(printed):
    page = prose(printed(results.named()))
    assert "Unreliable at far: " in page
    assert "Unreliable at broken: the target is invalid" in page
    assert "leave out transport=False" in page
    assert "Correct its settings" in page


def test_it_says_when_the_probe_did_not_look(printed):
    page = printed(results.event())
    assert "Not probed at all 5 targets: the probe did not look" in prose(page)
    assert "probe=" in advice(page)
    assert "reliable" not in page.lower()
    assert printed(changed(results.one(), "diagnostics", "probed", ..., False)).startswith("Not probed: ")
    assert "reliable" not in printed(results.derivatives()).lower()


def test_a_heavy_tail_is_marked_and_changes_the_advice(printed):
    result = changed(results.clashing(), "diagnostics", "probed", ..., True)
    page = printed(result)
    assert "* Heavy tail, so the mean and sd have no valid error bar: run." in page
    assert advice(page).startswith("Quote quantiles rather than means for run")
    assert "quote its quantiles" not in page
    assert "run*" in printed(result, var_names="run")
    assert "eavy" not in printed(result, var_names="mean")


@pytest.mark.parametrize(
    ("name", "value", "remark"),
    [
        ("note", "run 0 has 3 divergent transitions", "Note: run 0 has 3 divergent transitions."),
        ("route", "moment_match", "Importance sampling from a fitted Student-t served."),
        ("base_reliable", False, "Do not use the shifts"),
    ],
)
def test_other_diagnostics_are_passed_on(printed, name, value, remark):
    assert remark not in printed(results.one())
    assert remark in printed(changed(results.one(), "diagnostics", name, ..., value))


@pytest.mark.parametrize(
    ("group", "name", "index", "value"),
    [
        ("diagnostics", "note", ..., "run 0 has an R-hat of 1.030"),
        ("diagnostics", "note", ..., "run 0 does not record divergences, so none were counted"),
        ("diagnostics", "probed", ..., False),
        ("diagnostics", "base_reliable", ..., False),
        ("summary", "tau", -1, 1),
    ],
)
def test_no_warning_sign_stands_beside_passed_every_check(printed, group, name, index, value):
    page = printed(changed(results.one(), group, name, index, value))
    assert "passed every check" not in page
    assert "no refit is needed" not in page


def test_runs_that_do_not_record_divergences_share_a_line(printed):
    assert "Note: runs 0 and 1 do not record divergences" in printed(results.event())


def test_it_says_which_targets_came_by_which_route(printed):
    result = changed(results.geometric(), "diagnostics", "route", np.s_[25:], "transport")
    page = printed(changed(result, "diagnostics", "route", 0, "a new way"), var_names="mu")
    assert "Weights on the runs' draws served at tau_scale = 1.08 to 6.72." in page
    assert "Transport made fresh draws at tau_scale = 7.28 to 10." in page
    assert "The route 'a new way' served at tau_scale = 1." in page
    assert re.search(r"^ +10 .* transport +not probed$", page, re.MULTILINE)


def test_a_result_of_format_1_reads_as_a_new_one_does(printed):
    stored = bise.load(Path(__file__).parents[1] / "store" / "format_1" / "result.nc")
    assert "90% credible interval" in printed(stored)


def test_a_sweep_shows_the_credible_interval_and_names_the_monte_carlo_error(printed):
    page, mu = printed(results.wide(), var_names="mu"), results.wide()["summary"]["mu"].sel(mu_scale=4.0)
    assert "Posterior means and 95% credible intervals" in page
    assert "mcse is the Monte Carlo error" in page
    shown = numbers(re.sub(r"[\[\],]", " ", page), "4")[:4]
    np.testing.assert_allclose(shown, mu.sel(statistic=["mean", "q2.5", "q97.5", "mcse_mean"]), atol=0.06)
    assert "q2.5 to q97.5 is the 95% credible interval" in printed(results.wide().isel(mu_scale=0))
    assert "90% credible" in printed(results.geometric())
    assert "interval" not in printed(results.event())


def test_a_notebook_gets_an_html_table_in_which_labels_stay_text(monkeypatch):
    cell = type("OutStream", (), {"__module__": "ipykernel.iostream"})()
    shown = []
    monkeypatch.setitem(
        sys.modules, "IPython.display", SimpleNamespace(display=lambda data, raw: shown.append(data))
    )
    result = results.named().map_over_datasets(
        lambda group: (
            group.assign_coords(alternative=["<b>", "a & b", "far", "$x$"])
            if "alternative" in group.dims
            else group
        )
    )
    with redirect_stdout(cell):
        assert bise.report(result) is None
    html = ElementTree.fromstring(shown[0]["text/html"])
    rows = [[cell.text for cell in row] for row in html.iter("tr")]
    assert rows[0][:4] == ["alternative", "x", "90% interval", "mcse"]
    assert [row[0] for row in rows[1:]] == ["<b>", "a & b", "far", "$x$"]
    assert "".join(html[-1].itertext()) == advice(shown[0]["text/plain"])


def test_a_thousand_targets_stay_short(printed):
    lines = printed(results.plane()).splitlines()
    # Nine targets, and a sentence for each of three faults and for the targets that were not probed.
    assert len(lines) < 28
    assert max(map(len, lines)) <= 110


def test_a_thousand_quantities_stay_short_and_hide_nothing(printed):
    result = results.one().isel(school=np.arange(500) % 8)
    result = result.map_over_datasets(
        lambda group: group.assign_coords(school=np.arange(500)) if "school" in group.dims else group
    )
    page = printed(changed(result, "summary", "theta", (-1, 499), 1))
    assert len(page.splitlines()) < 30
    assert "(20 of 1,002 quantities" in page
    assert "theta[0] " in page
    assert "theta[499]" in advice(page)


def test_derivatives_are_ranked_for_the_quantities_chosen(printed):
    found = results.derivatives()
    assert advice(printed(found, var_names="mu")).startswith(
        "Sweep mu_scale first: one step up would raise mu"
    )
    page = printed(found, var_names="tau")
    assert advice(page).startswith("Sweep tau_scale first: one step up would raise tau")
    expected = [5, 5, *found["tau"].sel(setting="tau_scale").values]
    np.testing.assert_allclose(numbers(page, "tau_scale"), expected, atol=0.01)


def test_leaving_out_a_high_observation_lowers_the_mean(printed):
    page = printed(results.influence(), var_names="theta[Choate]")
    assert advice(page).startswith("Check y[Choate] first: leaving it out lowers theta[Choate]")


def test_a_missing_derivative_is_not_passed_over(printed):
    found = results.derivatives().isel(setting=[0, 1]).copy(deep=True)
    found["mu"][0] = np.nan
    found = found.assign_coords(reliable=("setting", [False, True]), reason=("setting", ["It jumps.", ""]))
    page = printed(found, var_names="mu")
    assert f"Unreliable for {found['setting'].values[0]}. It jumps." in page
    assert advice(page).startswith("Do not use the 1 unreliable row")


def test_a_sensitivity_names_the_conflicts(printed):
    found = results.sensitivity()
    page = printed(found, var_names=["mu", "z[1]"])
    np.testing.assert_allclose(numbers(page, "mu"), found["mu"], atol=0.0005)
    assert "The prior is mu and tau. The likelihood is y." in page
    assert advice(page).startswith("Prior and data both pull on mu:")
    assert advice(printed(found, var_names="z[1]")).startswith("No quantity is sensitive")
    page = printed(found.assign_coords(reliable=False, reason="It broke.", probed=False))
    assert page.startswith("UNRELIABLE")
    assert "It broke.\n" in page
    assert "Not probed" in page
    assert advice(page).startswith("Do not use")


def test_a_long_sensitivity_shows_the_one_that_is_not_ok(printed):
    found = results.sensitivity()[["z"]].isel(school=np.zeros(1000, int))
    diagnoses = np.where(np.arange(1000) == 700, "weak likelihood", "ok")
    page = printed(found.assign_coords(school=np.arange(1000), z_diagnosis=("school", diagnoses)))
    assert len(page.splitlines()) < 32
    assert re.search(r"^z\[700\] .* weak likelihood$", page, re.MULTILINE)


@pytest.fixture(scope="module")
def schools():
    grid, names = {"mu_scale": [3.0, 4.0, 5.0]}, list("ABCDEFGH")
    return bise.sweep(Schools().run(), grid, base={}, coords={"school": names}, probe=False)


def test_a_few_named_quantities_are_all_shown_within_the_page(schools, capsys):
    names = ["mu", "tau", "theta[A]", "theta[B]", "theta[C]"]
    bise.report(schools, names)
    page = capsys.readouterr().out
    assert [word for word in page.split() if word in names] == names
    assert max(map(len, page.splitlines())) <= 100
    assert not re.search(r"\de-\d", page)


def test_a_negative_pareto_k_is_in_words(schools, printed):
    one = schools.isel(mu_scale=[0])
    assert one["diagnostics"]["pareto_k"] < 0
    assert printed(one).splitlines()[0].endswith("Pareto k below zero.")


def test_readings_are_reported_and_tabled(schools, printed):
    whole, one = bise.tipping_point(schools, "theta", 4.5), bise.tipping_point(schools, "theta[1]", 4.5)
    assert 3 < one["value"] == whole["value"].sel(school="B") < 5
    for reading in (one, bise.empirical_bayes(schools)):
        assert prose(printed(reading)) == reading["message"].item()
        assert bise.table(reading)["message"].tolist() == [reading["message"].item()]
    assert f"At school = B: {whole['message'].values[1]}" in prose(printed(whole))
    assert bise.table(whole).set_index("school").loc["B", "value"] == one["value"]


def test_tipping_rows_gives_the_share_and_calls_the_count_an_upper_bound(printed):
    found = results.sound()["tipping/rows"].to_dataset()
    page = prose(printed(found))
    assert "was found within max_share = 0.2. Without the 2 of 12 rows (17%) that the search chose" in page
    crossed = found.assign(count=2.0)
    page = prose(printed(crossed))
    assert page.startswith("Leaving out 2 of 12 rows (17%) takes the mean of effect across 0")
    assert "upper bound" in page
    assert "was found within" not in printed(found.assign_attrs(stopped="It broke."))
    assert bise.table(found, formatted=True)["removed"].tolist() == found["removed"].values.tolist()
    (line, *_) = bise.plot_sweep(found).lines
    assert line.get_ydata().tolist() == [found.attrs["start"], *found["value"].values]


def test_success_rates_are_reported_tabled_and_drawn(printed):
    result = results.plane().isel(loc=slice(12, 28), scale=slice(6, 12))
    found = bise.success_rate(result, "x", 0.0, dim="loc")
    found = found.assign(reliable=("scale", np.arange(6) > 0), reason=("scale", ["It broke.", *[""] * 5]))
    page = printed(found)
    assert page.startswith("The share of targets in which the mean of x is over 0:")
    assert "It broke." in page
    assert advice(page) == "Do not use the 1 unreliable rate."
    np.testing.assert_array_equal(bise.table(found)["rate"], found["rate"])
    assert bise.table(found, formatted=True)["verdict"][0] == "unreliable"
    ax = bise.plot_sweep(found, threshold=0.8)
    np.testing.assert_array_equal(ax.lines[0].get_ydata(), found["rate"].where(found["reliable"]))
    assert ax.get_xlabel() == "scale"
    assert "rate ± mcse" in printed(found.isel(scale=1))


def test_stored_folds_that_were_never_probed_do_not_read_as_passed(printed):
    page = printed(bise.load(Path(__file__).parents[1] / "store" / "format_2" / "release" / "loo.nc"))
    assert advice(page).startswith("Not probed in")


@pytest.mark.parametrize("folder", ["format_1", "format_2/lowest", "format_2/newest"])
def test_a_stored_result_of_any_format_is_written_with_its_figures(folder, tmp_path):
    bise.report(
        bise.load(Path(__file__).parents[1] / "store" / folder / "result.nc"), path=tmp_path / "old.md"
    )
    assert (tmp_path / "old_files" / "figure-1.png").exists()
