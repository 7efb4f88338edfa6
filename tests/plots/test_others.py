import numpy as np
import pytest
from scipy import stats

import bise_ppl as bise
from problems import Schools, Y, stat
from tests.plots.reading import band, bars, drawn, hatched, legend, points, words
from tests.report import results
from tests.report.results import changed


def test_a_map_colours_reliable_cells_only():
    ax = bise.plot_map(results.plane(), threshold=0.5)
    result = results.plane().isel(loc=slice(None, None, -1))
    mesh, good = ax.collections[0], result["diagnostics"]["reliable"].values
    np.testing.assert_array_equal(
        mesh.get_array().filled(np.nan).T, np.where(good, stat(result, "x"), np.nan)
    )
    corners = mesh.get_coordinates()
    np.testing.assert_allclose((corners[0, 1:, 0] + corners[0, :-1, 0]) / 2, result["summary"]["loc"])
    np.testing.assert_allclose(np.sqrt(corners[1:, 0, 1] * corners[:-1, 0, 1]), result["summary"]["scale"])
    assert (ax.get_xscale(), ax.get_yscale()) == ("linear", "log")
    assert drawn(ax, "runs")[0].get_xydata().tolist() == [[0, 1], [1, 1]]
    assert hatched(ax)
    # The mean is loc, so the contour is a vertical line.
    np.testing.assert_allclose(drawn(ax, "threshold")[0].get_paths()[0].vertices[:, 0], 0.5, atol=0.15)


def test_a_map_says_when_the_threshold_is_not_crossed():
    assert "threshold 50 is not crossed" in legend(bise.plot_map(results.plane(), threshold=50))


def test_the_evidence_over_two_long_dims_is_a_map():
    found = results.plane()["diagnostics"].to_dataset()
    expected = found["log_evidence_ratio"].where(found["reliable"])[::-1]
    mesh = bise.plot_evidence(results.plane()).collections[0]
    np.testing.assert_array_equal(mesh.get_array().filled(np.nan).T, expected)


def test_a_forest_gives_bars_to_reliable_rows_only():
    result = results.named()
    ax = bise.plot_forest(result)
    mean, error, low, high = (stat(result, "x", name)[:2] for name in ("mean", "mcse_mean", "q5", "q95"))
    np.testing.assert_array_equal(points(drawn(ax, "estimate")[0]), np.c_[mean, [0, 1]])
    np.testing.assert_array_equal(bars(ax, "posterior"), np.c_[[0, 1], low, high])
    np.testing.assert_allclose(bars(ax, "mcse"), np.c_[[0, 1], mean - 2 * error, mean + 2 * error])
    assert points(drawn(ax, "unreliable")[0]).tolist() == [[stat(result, "x")[2], 2]]
    assert words(ax.get_yticklabels()) == [
        *list(results.ALTERNATIVES)[:2],
        "far (unreliable)",
        "broken (unreliable)",
    ]
    assert ax.yaxis_inverted()


def test_a_forest_of_one_target_has_a_row_for_each_element():
    ax = bise.plot_forest(results.one(), "theta", statistic="shift")
    assert words(ax.get_yticklabels()) == [f"theta[{school}]" for school in results.SCHOOLS]
    np.testing.assert_array_equal(
        drawn(ax, "estimate")[0].get_xdata(), stat(results.one(), "theta", "shift", "shift")
    )


def test_densities_are_those_of_the_targets():
    ax = bise.plot_densities(results.named())
    for line, loc in zip(ax.lines, [0, 0.5], strict=False):
        np.testing.assert_allclose(line.get_ydata(), stats.norm.pdf(line.get_xdata(), loc), atol=0.05)
    assert [line.get_linestyle() for line in ax.lines] == ["-", "-", ":", ":"]
    assert legend(ax) == [*list(results.ALTERNATIVES)[:2], "far (unreliable)", "broken (unreliable)"]
    assert ax.get_ylim()[1] < 0.7


def test_a_density_keeps_its_height_at_a_bound():
    (line,) = bise.plot_densities(results.one(), "tau").lines
    truth = Schools(2.0)
    assert line.get_xdata().min() > 0
    assert line.get_ydata()[0] == pytest.approx(truth.p[truth.tau < 0.1].sum() / 0.1, rel=0.2)


def test_several_results_are_overlaid():
    ax = bise.plot_densities(
        {"_one": results.one(), "sweep": results.geometric().isel(tau_scale=[0, -1])}, "mu"
    )
    assert legend(ax) == ["_one", "sweep, tau_scale = 1", "sweep, tau_scale = 10"]
    assert ax.get_legend().get_title().get_text() == "2 of 3 not probed"


def test_every_density_of_a_long_sweep_has_its_colour_on_a_bar():
    ax = bise.plot_densities(results.geometric(), "tau")
    bar = ax.figure.axes[-1]
    assert (bar.get_ylabel(), bar.get_yscale(), bar.get_ylim()) == (
        "tau_scale",
        "log",
        pytest.approx((1, 10)),
    )
    assert len({line.get_color() for line in ax.lines}) == 30
    assert ax.lines[0].get_ydata().max() > 2 * ax.lines[-1].get_ydata().max()
    assert ax.get_xlim()[1] > 10


def test_a_forest_draws_the_base():
    ax, base = bise.plot_forest(results.wide(), "mu"), results.wide().sel(mu_scale=5.0)
    np.testing.assert_allclose(drawn(ax, "base")[0].get_xdata(), stat(base, "mu"), rtol=1e-4)
    ends = [stat(base, "mu", name) for name in ("q2.5", "q97.5")]
    np.testing.assert_allclose(band(ax, "base interval")[0], ends, rtol=1e-3)
    old = results.wide().drop_nodes("base")
    np.testing.assert_allclose(
        drawn(bise.plot_forest(old, "mu"), "base")[0].get_xdata(), stat(base, "mu"), rtol=1e-4
    )
    assert drawn(bise.plot_forest(old, "mu", statistic="shift"), "base")[0].get_xdata().tolist() == [0, 0]


def test_a_fan_follows_x_and_gives_no_band_to_an_unreliable_target():
    result, order = changed(results.wide(), "diagnostics", "reliable", 2, False), np.argsort(Y)
    ax = bise.plot_predictions(result, "theta", x=Y)
    for line, median in zip(
        [*drawn(ax, "estimate"), *drawn(ax, "unreliable")], stat(result, "theta", "q50"), strict=True
    ):
        np.testing.assert_array_equal(points(line), np.c_[Y, median][order])
    assert len(drawn(ax, "posterior")) == 2
    np.testing.assert_array_equal(
        band(ax, "posterior")[2], stat(result, "theta", "q97.5")[:2].max(axis=0)[order]
    )
    assert "mu_scale = 5 (unreliable)" in legend(ax)


def test_a_fan_runs_along_names_or_dates_and_draws_few_targets_of_many():
    ax = bise.plot_predictions(results.wide().isel(mu_scale=0), "theta")
    assert words(ax.get_xticklabels()) == results.SCHOOLS
    assert legend(ax) == ["median", "95% interval", "90% interval"]
    ax = bise.plot_predictions(
        results.geometric(), "theta", x=np.arange("2020-01", "2020-09", dtype="datetime64[M]")
    )
    assert legend(ax)[:3] == ["tau_scale = 1", "tau_scale = 3.29", "tau_scale = 10"]
    ax.figure.draw_without_rendering()


def test_models_are_compared_row_by_row():
    first, second = (
        each.assign(reliable=("fold", [True, True])) for each in (results.scores(), results.other_scores())
    )
    ax = bise.plot_folds({"$wide$": first, "_narrow": second})
    order = np.argsort(first["fold_of"].values, kind="stable")
    np.testing.assert_array_equal(
        drawn(ax, "estimate")[0].get_ydata(), (second["elpd_i"] - first["elpd_i"])[order]
    )
    assert legend(ax)[0].startswith("_narrow: ")
    assert r"minus that of \$wide\$" in ax.get_ylabel()
    with pytest.raises(bise.BiseError, match="same rows in the same folds"):
        bise.plot_folds([first, second.assign(fold_of=("observation", np.arange(8) % 2))])


def test_a_point_mass_is_a_vertical_line():
    ax = bise.plot_densities(changed(results.named(), "posterior", "x", 1, 0.25))
    assert ax.lines[1].get_xydata().tolist() == [[0.25, 0], [0.25, 1]]
    assert ax.get_ylim()[1] < 0.7


def test_a_later_density_leaves_room_for_an_earlier_one():
    ax = bise.plot_densities(results.one(), "tau")
    bise.plot_densities(results.one(), "mu", ax=ax)
    assert ax.get_ylim()[1] > ax.lines[0].get_ydata().max() > 2 * ax.lines[1].get_ydata().max()


def test_a_discrete_quantity_is_drawn_as_probabilities():
    ax = bise.plot_densities(results.event())
    assert ax.get_ylabel() == "probability"
    assert ax.lines[0].get_xdata().tolist() == [0, 1]
    np.testing.assert_allclose(
        [line.get_ydata()[1] for line in ax.lines], stat(results.event(), "value"), atol=0.03
    )


def test_a_ranking_is_for_the_quantity_named():
    found = results.influence()
    ax = bise.plot_ranking(found, "theta[_Exeter]", top=3)
    value, error = (
        found["theta"]
        .sel(school="_Exeter", statistic=["standardized_shift", "mcse_standardized_shift"])
        .values.T
    )
    top = np.argsort(-abs(value))[:3]
    assert words(ax.get_yticklabels()) == found["observation"].values[top].tolist()
    np.testing.assert_allclose(
        bars(ax, "mcse"), np.c_[range(3), (value - 2 * error)[top], (value + 2 * error)[top]]
    )


def test_a_ranking_of_many_quantities_names_the_one_moved_most():
    ax = bise.plot_ranking(results.derivatives())
    assert sorted(words(ax.get_yticklabels())) == ["mu.loc on mu", "mu_scale on mu", "tau_scale on tau"]


def test_a_ranking_owns_up_to_unreliable_rows():
    found = results.derivatives().sel(setting=["mu_scale", "tau_scale"])
    found = found.assign_coords(reliable=("setting", [True, False]))
    assert words(bise.plot_ranking(found, "mu").get_yticklabels()) == ["mu_scale", "tau_scale (unreliable)"]
    assert "1 unreliable row not shown" in bise.plot_ranking(found, "mu", top=1).get_xlabel()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: bise.plot_densities(results.line()), 'groups="posterior"'),
        (lambda: bise.plot_densities(results.one(), "theta"), r"Name one, such as 'theta\[Choate\]'"),
        (lambda: bise.plot_predictions(results.one(), "mu"), "several elements"),
        (lambda: bise.plot_predictions(results.one(), "theta", x=[1, 2]), "each of the 8 elements"),
        (lambda: bise.plot_sweep(results.one(), "mu"), "several targets"),
        (lambda: bise.plot_sweep(results.geometric()), "Name one of: mu, tau"),
        (lambda: bise.plot_sweep(results.plane()), "plot_map"),
        (lambda: bise.plot_sweep(results.event(), statistic="shift"), "base="),
        (lambda: bise.plot_sweep(results.event(), statistic="means"), "Did you mean 'mean'"),
        (lambda: bise.plot_sweep(results.event(), threshold=[0, 1]), "one finite number"),
        (lambda: bise.plot_sweep(results.event(), ax=np.empty(2, object)), "one Matplotlib Axes"),
        (lambda: bise.plot_sweep(results.derivatives()), "whole result"),
        (lambda: bise.plot_map(results.line()), "2 dims, not 1"),
        (lambda: bise.plot_forest(results.plane()), "1000 rows"),
        (lambda: bise.plot_shares(results.plane()), r"result.isel\(scale=0\)"),
        (lambda: bise.plot_ranking(results.sensitivity()), "report"),
        (lambda: bise.plot_ranking(results.line()), "derivatives"),
        (lambda: bise.plot_ranking(results.derivatives(), top=0), "top must"),
        (
            lambda: bise.plot_evidence(
                changed(results.event(), "diagnostics", "log_evidence_ratio", ..., np.nan)
            ),
            "no overlap",
        ),
    ],
)
def test_refusals_name_the_way_out(call, message):
    with pytest.raises(bise.BiseError, match=message):
        call()
