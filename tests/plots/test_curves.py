import re

import numpy as np
import pytest
from scipy import stats

import bise_ppl as bise
from problems import stat
from tests.plots.reading import band, bars, drawn, hatched, legend, points, words
from tests.report import results
from tests.report.results import changed


def sorted_line():
    result = results.line().isel(loc=np.argsort(results.LOCS))
    return result, np.sort(results.LOCS), result["diagnostics"]["reliable"].values


@pytest.mark.parametrize(
    ("statistic", "group"), [("mean", "summary"), ("q95", "summary"), ("shift", "shift")]
)
def test_only_reliable_targets_get_a_solid_line_and_a_band(statistic, group):
    ax = bise.plot_sweep(results.line(), statistic=statistic)
    result, loc, good = sorted_line()
    value, error = (stat(result, "x", name, group) for name in (statistic, f"mcse_{statistic}"))
    (solid,), (dotted,) = drawn(ax, "estimate"), drawn(ax, "unreliable")
    np.testing.assert_array_equal(points(solid), np.c_[loc, value][good])
    np.testing.assert_allclose(
        band(ax, "mcse"), np.array([loc, value - 2 * error, value + 2 * error])[:, good]
    )
    assert set(loc[~good]) <= set(points(dotted)[:, 0])
    assert (solid.get_linestyle(), dotted.get_linestyle()) == ("-", ":")
    covered = [any(low < place < high for low, high in hatched(ax)) for place in loc]
    np.testing.assert_array_equal(covered, ~good)
    assert bool(drawn(ax, "posterior")) == (statistic == "mean")


def test_the_posterior_band_the_runs_and_the_threshold():
    ax = bise.plot_sweep(results.line(), "x", threshold=0.25)
    result, loc, good = sorted_line()
    expected = np.array([loc, stat(result, "x", "q5"), stat(result, "x", "q95")])[:, good]
    np.testing.assert_array_equal(band(ax, "posterior"), expected)
    assert drawn(ax, "runs")[0].get_xdata().tolist() == [0, 1]
    assert [line.get_ydata() for line in ax.lines if line.get_label() == "threshold 0.25"] == [[0.25, 0.25]]
    assert legend(ax).count("unreliable") == 1
    assert (ax.get_xlabel(), ax.get_ylabel(), ax.get_xscale()) == ("loc", "x", "linear")
    assert ax.get_xlim()[0] <= -6 < 7 <= ax.get_xlim()[1]


def test_a_crossing_is_marked_where_the_trusted_curve_crosses():
    ax = bise.plot_sweep(results.line(), threshold=0.6)
    ((place, height),) = drawn(ax, "crossing")[0].get_xydata()
    assert (place, height) == (pytest.approx(0.6, abs=0.07), 0.6)
    (label,) = (each for each in legend(ax) if each.startswith("crossed at"))
    assert re.fullmatch(r"crossed at 0\.\d\d\d?", label)
    unreliable = changed(results.line(), "diagnostics", "reliable", results.LOCS > 0.3, False)
    assert not drawn(bise.plot_sweep(unreliable, threshold=0.6), "crossing")


def test_a_geometric_grid_gets_a_log_axis_and_a_site_a_curve_for_each_element():
    ax = bise.plot_sweep(results.geometric(), "theta")
    assert ax.get_xscale() == "log"
    curves = np.array([line.get_ydata() for line in drawn(ax, "estimate")])
    np.testing.assert_array_equal(curves.T, stat(results.geometric(), "theta"))
    assert legend(ax)[:8] == [f"theta[{school}]" for school in range(8)]
    assert "unreliable" not in legend(ax)


def test_a_probability_has_no_posterior_band():
    ax = bise.plot_sweep(results.event())
    assert not drawn(ax, "posterior")
    loc, low, high = band(ax, "mcse")
    assert (abs((low + high) / 2 - stats.norm.cdf(loc)) < high - low).all()
    assert (high - low < 0.05).all()


def test_a_band_for_a_probability_stays_within_0_and_1():
    grid = {"loc": np.linspace(0, 1, 5)}

    def events(draw):
        return {"nearly always": draw["x"] > -3.3, "nearly never": draw["x"] < -3.3}

    result = bise.expect(results.normals(), events, grid=grid, probe=False)
    result = changed(result, "diagnostics", "reliable", ..., True)
    assert (stat(result, "nearly never") < 2 * stat(result, "nearly never", "mcse_mean")).any()
    assert band(bise.plot_sweep(result, "nearly never"), "mcse")[1].min() == 0
    assert band(bise.plot_sweep(result, "nearly always"), "mcse")[2].max() == 1
    assert bars(bise.plot_forest(result, "nearly always"), "mcse")[:, 2].max() == 1


def test_figures_follow_ci_prob():
    result = results.wide()
    expected = [stat(result, "mu", name) for name in ("q2.5", "q97.5")]
    sweep, forest = bise.plot_sweep(result, "mu"), bise.plot_forest(result, "mu")
    np.testing.assert_array_equal(band(sweep, "posterior")[1:], expected)
    np.testing.assert_array_equal(bars(forest, "posterior").T[1:], expected)
    assert "95% posterior interval" in set(legend(sweep)) & set(legend(forest))
    ax = bise.plot_sweep(result, "mu", statistic="q2.5")
    assert ax.get_ylabel() == "mu, 2.5% quantile"
    np.testing.assert_array_equal(drawn(ax, "estimate")[0].get_ydata(), expected[0])


def test_a_second_dim_gives_curves_that_keep_their_own_verdicts():
    result = results.plane().isel(loc=[20, 0])
    ax = bise.plot_sweep(result)
    assert (ax.get_xlabel(), legend(ax)[:2]) == ("scale", ["loc = -0.0769", "loc = 3"])
    expected = np.where(result["diagnostics"]["reliable"], stat(result, "x"), np.nan)
    np.testing.assert_array_equal([line.get_ydata() for line in drawn(ax, "estimate")], expected)
    assert "unreliable" in legend(ax)


def test_a_reliable_target_between_unreliable_ones_is_still_seen():
    ax = bise.plot_sweep(changed(results.geometric(), "diagnostics", "reliable", [4, 6], False), "mu")
    assert np.flatnonzero(drawn(ax, "estimate")[0].get_markevery()).tolist() == [5]
    assert len(band(ax, "mcse")[0]) == 28


def test_names_are_not_joined_by_a_line():
    ax = bise.plot_sweep(results.named())
    assert words(ax.get_xticklabels()) == list(results.ALTERNATIVES)
    assert drawn(ax, "estimate")[0].get_linestyle() == "None"
    assert band(ax, "mcse")[0].tolist() == [0, 1]
    assert hatched(ax) == [(1.5, 3.5)]


def test_a_heavy_tail_spoils_the_mean_and_not_the_median():
    result = changed(results.clashing(), "summary", "run", (..., -1), 1).isel(count=0)
    assert not len(points(drawn(bise.plot_sweep(result, "run"), "estimate")[0]))
    ax = bise.plot_sweep(result, "run", statistic="q50")
    np.testing.assert_array_equal(points(drawn(ax, "estimate")[0])[:, 1], result["summary"]["run"][:, 3])
    assert ax.get_xlabel() == "mean"
    assert drawn(ax, "runs")[0].get_xdata().tolist() == [0]


def test_an_unreliable_base_spoils_what_rests_on_it():
    result = changed(results.line(), "diagnostics", "base_reliable", ..., False)
    for ax in bise.plot_sweep(result, statistic="standardized_shift"), bise.plot_evidence(result):
        assert not len(points(drawn(ax, "estimate")[0]))
        assert len(hatched(ax)) == 1
    assert len(points(drawn(bise.plot_sweep(result), "estimate")[0]))


def test_a_wild_unreliable_value_does_not_flatten_the_rest():
    result = changed(results.line(), "summary", "x", (results.LOCS.argmax(), 0), 1e9)
    assert bise.plot_sweep(result).get_ylim()[1] < 20


def test_each_runs_share_has_the_colour_of_its_mark():
    ax = bise.plot_shares(results.line())
    result, loc, good = sorted_line()
    for run, (line, mark) in enumerate(zip(drawn(ax, "estimate"), drawn(ax, "runs"), strict=True)):
        np.testing.assert_array_equal(points(line), np.c_[loc, result["diagnostics"]["share"][:, run]][good])
        assert (mark.get_xdata().tolist(), mark.get_color()) == ([run], line.get_color())
    assert legend(ax) == ["run 0, at 0", "run 1, at 1", "unreliable"]


def test_the_evidence_is_against_the_base_or_else_the_first_run():
    result, loc, good = sorted_line()
    value, error = (
        result["diagnostics"][name].values for name in ("log_bayes_factor", "mcse_log_bayes_factor")
    )
    np.testing.assert_allclose(
        band(bise.plot_evidence(results.line()), "mcse"),
        np.array([loc, value - 2 * error, value + 2 * error])[:, good],
    )
    (line,) = drawn(bise.plot_evidence(results.geometric()), "estimate")
    np.testing.assert_array_equal(line.get_ydata(), results.geometric()["diagnostics"]["log_evidence_ratio"])
