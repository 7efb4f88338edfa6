"""Shifts, Bayes factors, tipping points and empirical Bayes against closed forms."""

from functools import partial

import numpy as np
import pytest
import xarray as xr
from scipy import optimize, stats

import bise_ppl as bise
from problems import assert_less
from tests.studies import conjugate
from tests.studies.conjugate import Y, assert_near, log_evidence, posterior

sweep = partial(bise.sweep, var_names="mu", probe=False)


@pytest.fixture(scope="module")
def pool():
    return bise.Pool([conjugate.run(0, scale=3.0), conjugate.run(1, scale=0.5)])


@pytest.mark.parametrize("method", ["normalized_balanced", "mixture"])
def test_shifts_and_bayes_factors_match_closed_forms(pool, method):
    scales = [0.6, 1.05, 2.0]
    result = sweep(pool, {"scale": scales}, base={"scale": 1.0}, method=method)
    mean, sd = posterior()
    exact = np.array([posterior(scale=scale)[0] - mean for scale in scales])
    assert_near(result["shift"]["mu"], exact, 0.02, "shift")
    assert_near(result["shift"]["mu"], exact / sd, 0.03, "standardized_shift")
    near = result.sel(scale=1.05)
    assert (
        near["shift"]["mu"].sel(statistic="mcse_shift") < near["summary"]["mu"].sel(statistic="mcse_mean") / 5
    )
    for field, base in (("log_bayes_factor", 1.0), ("log_evidence_ratio", 3.0)):
        exact = [log_evidence(scale=scale) - log_evidence(scale=base) for scale in scales]
        error = result["diagnostics"][f"mcse_{field}"].values
        assert_less(error, 0.02)
        assert_less(np.abs(result["diagnostics"][field].values - exact), 4 * error)


@pytest.mark.study
def test_errors_of_shifts_and_tipping_points_match_the_spread_over_repeats():
    root = optimize.brentq(lambda scale: posterior(scale=scale)[0] - 0.55, 0.5, 2)
    rows = []
    for seed in range(30):
        result = sweep(
            conjugate.run(seed, (2, 500), scale=1.3), {"scale": [0.6, 0.75, 0.9, 1.1, 1.3]}, base={}
        )
        shift, tip = result["shift"]["mu"].sel(scale=1.1), bise.tipping_point(result, "mu", 0.55)
        rows.append(
            [*shift.values[:2], tip["value"], tip["lower"] < root < tip["upper"], tip["upper"] - tip["lower"]]
        )
    shift, error, value, covered, width = np.array(rows, float).T
    assert 0.6 < shift.std() / error.mean() < 1.4
    assert covered.sum() >= 26
    assert width.mean() < 7 * value.std()


def test_a_probability_tips_where_the_closed_form_does(pool):
    grid = {"scale": np.random.default_rng(0).permutation(np.geomspace(0.4, 3, 15))}
    result = bise.expect(pool, lambda draw: draw["mu"] > 0, grid=grid, probe=False)
    found = bise.tipping_point(result, "value", 0.8, prob=0.9999)
    root = optimize.brentq(lambda scale: stats.norm.cdf(np.divide(*posterior(scale=scale))) - 0.8, 0.4, 3)
    assert found["lower"] < root < found["upper"] < found["lower"] + 0.4
    assert found["lower"] < found["value"] < found["upper"]
    assert "rises above 0.8 at scale = " in found["message"].item()
    never = bise.tipping_point(result, "value", 0.99)
    assert np.isnan(never["value"])
    assert "does not cross 0.99 within the reliable range, scale = 0.4 to 3.0" in never["message"].item()


def test_other_grid_dims_statistics_and_shifts(pool):
    locs = np.array([0.0, 0.5])
    result = sweep(pool, {"loc": locs, "scale": np.geomspace(0.5, 2, 9)}, base={"scale": 1.0})
    with pytest.raises(bise.BiseError, match="dim="):
        bise.tipping_point(result, "mu", 0.7)
    cases = {"sd": (0.6, lambda m, s: s), "shift": (0.15, lambda m, s: m - posterior()[0])}
    for statistic, (level, exact) in cases.items():
        found = bise.tipping_point(result, "mu", level, statistic=statistic, dim="scale", prob=0.9999)
        for loc in locs:
            root = optimize.brentq(
                lambda s, loc=loc, f=exact, c=level: f(*posterior(loc=loc, scale=s)) - c, 0.5, 2
            )
            one = found.sel(loc=loc)
            assert one["lower"] < root < one["upper"] < one["lower"] + 0.4


def tree(x, mean=0.0, *, error=0.01, reliable=True, evidence=0.0, run=np.nan, site="f", dim="x"):
    """A sweep's result with chosen numbers."""
    mean = np.asarray(mean) if np.ndim(mean) else np.full(len(x), mean)
    own = dim + "_" * (site == dim)
    table = np.stack([mean, np.full(mean.shape, error), np.zeros(mean.shape)], axis=1)
    summary = xr.Dataset(
        {site: ((own, "statistic", "part")[: table.ndim], table)},
        {own: x, "statistic": ["mean", "mcse_mean", "heavy_tailed"]},
    )
    fields = {
        "reliable": reliable,
        "log_evidence_ratio": evidence,
        "mcse_log_evidence_ratio": error,
        "evidence_key": "",
        "probed": True,
    }
    diagnostics = xr.Dataset(
        {name: (dim, np.broadcast_to(value, len(x))) for name, value in fields.items()},
        {dim: x, f"run_{dim}": ("run", [run])},
    )
    return xr.DataTree.from_dict({"summary": summary, "diagnostics": diagnostics})


X = np.linspace(0, 10, 41)


def test_of_several_crossings_the_nearest_to_the_run_is_given_and_all_are_listed():
    found = bise.tipping_point(tree(X[1:], np.sin(X[1:]), run=7.0), "f", 0)
    assert found["crossings"] == 3
    assert float(found["value"]) == pytest.approx(2 * np.pi, abs=1e-3)
    assert float(found["upper"] - found["lower"]) == pytest.approx(2 * 1.96 * 0.01, rel=0.05)
    assert "falls below 0.0 at x = 3.14" in found["message"].item()


def test_wiggles_within_the_error_are_one_crossing():
    found = bise.tipping_point(tree(X, (X - 5) / 50 + 0.02 * (-1) ** np.arange(41), error=0.03), "f", 0)
    assert found["crossings"] == 1
    assert found["lower"] < 4 < found["value"] < 6 < found["upper"]


def test_a_crossing_among_unreliable_targets_has_bounds_and_no_value():
    found = bise.tipping_point(tree(X, X, reliable=np.abs(X - 5) > 1), "f", 5.2)
    assert np.isnan(found["value"])
    assert (found["lower"], found["upper"]) == (3.75, 6.25)
    assert "among unreliable targets" in found["message"].item()


def test_unreliable_targets_are_not_read():
    found = bise.tipping_point(tree(X, X, reliable=X <= 4), "f", 5)
    assert (found["crossings"], found["reliable_from"], found["reliable_to"]) == (0, 0, 4)
    assert "no reliable value" in bise.tipping_point(tree(X, X, reliable=False), "f", 5)["message"].item()


def test_near_an_end_the_interval_is_open_or_the_message_doubts():
    assert bise.tipping_point(tree(X, X), "f", 9.99)["upper"] == np.inf
    assert "within its error" in bise.tipping_point(tree(X, X), "f", 10.01)["message"].item()


@pytest.mark.parametrize("x", [[0.0, 3.0], [0.0, 1.5, 3.0]])
def test_a_coarse_grid_widens_the_interval(x):
    found = bise.tipping_point(tree(x, np.square(x), error=1e-6), "f", 1)
    assert found["lower"] < 1 < found["upper"]


def test_a_vector_site_named_like_the_grid():
    found = bise.tipping_point(tree(X, np.outer(X, [1, 2, 0.1]), site="x"), "x", 5, dim="x")
    np.testing.assert_allclose(found["value"], [5, 2.5, np.nan])
    assert found["value"].dims == ("part",)
    assert bise.tipping_point(tree(X, np.outer(X, [1, 2])), "f[1]", 5)["value"].item() == pytest.approx(2.5)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((tree(X), "g", 0), {}, "Unknown quantity"),
        ((tree(X, np.outer(X, [1, 2])), "f[2]", 0), {}, "Unknown element"),
        ((tree(X), "f", "a"), {}, "threshold must"),
        ((tree(X), "f", 0), {"statistic": "men"}, "Did you mean 'mean'"),
        ((tree(X), "f", 0), {"statistic": "median"}, "called 'q50'"),
        ((tree(X), "f", 0), {"prob": 95}, "prob must"),
        ((tree(X), "f", 0), {"dim": "y"}, "Unknown numeric grid dim"),
        ((tree(["a", "b"]), "f", 0), {}, "only labels"),
        ((tree(X).isel(x=0), "f", 0), {}, "one target"),
        ((tree(X)["summary"], "f", 0), {}, "whole result"),
    ],
)
def test_bad_input_is_refused(arguments, options, message):
    with pytest.raises(bise.BiseError, match=message):
        bise.tipping_point(*arguments, **options)


def test_empirical_bayes_matches_the_closed_form_between_grid_points():
    pool = [conjugate.run(seed, loc=-2.0, scale=scale) for seed, scale in enumerate([8.0, 1.5])]
    found = bise.empirical_bayes(sweep(pool, {"scale": np.geomspace(10, 1.2, 7)}))
    best = np.sqrt((Y.mean() + 2) ** 2 - 4 / len(Y))
    # The nearest points of the grid are 2.43 and 3.46.
    assert float(found["scale"]) == pytest.approx(best, abs=0.05)
    assert 1.5 < found["scale_lower"] < best < found["scale_upper"] < 5
    assert not found["at_edge"]
    exact = log_evidence(loc=-2.0, scale=best) - log_evidence(loc=-2.0, scale=8.0)
    assert abs(found["log_evidence_ratio"] - exact) < 4 * found["mcse_log_evidence_ratio"] < 0.06


def test_empirical_bayes_over_two_settings_and_alternatives(pool):
    grid = {"loc": np.linspace(0, 2, 5), "noise": np.geomspace(1, 2.2, 5)}
    result = sweep(pool, grid, alternatives={"wide": {"scale": 1.0}, "narrow": {"scale": 0.5}})
    found = bise.empirical_bayes(result)
    best = optimize.minimize(lambda at: -log_evidence(loc=at[0], noise=at[1], scale=0.5), [1, 1]).x
    np.testing.assert_allclose([found["loc"], found["noise"]], best, atol=0.03)
    assert found["alternative"] == "narrow"
    assert not found["at_edge"]


@pytest.mark.parametrize(
    ("options", "value", "message"),
    [
        ({"evidence": -((X - 3) ** 2) / 1000}, 3, "within its error, at the edge"),
        ({"evidence": X}, 10, "edge of the grid in x"),
        ({"evidence": X, "reliable": X <= 4}, 4, "edge of the runs' reach in x"),
        (
            {"evidence": np.where(X > 9, 1, -((X - 3.1) ** 2)), "reliable": X < 8},
            3.1,
            "higher at some unreliable",
        ),
    ],
)
def test_an_optimum_that_may_lie_elsewhere_is_flagged(options, value, message):
    found = bise.empirical_bayes(tree(X, **options))
    assert found["at_edge"]
    assert float(found["x"]) == pytest.approx(value, abs=1e-4)
    assert message in found["message"].item()


def test_empirical_bayes_refuses_powers_and_a_grid_out_of_reach(pool):
    with pytest.raises(bise.BiseError, match="not normalised"):
        bise.empirical_bayes(sweep(pool, settings={"scale": 1.0}, powers={"prior": [0.5, 1, 2]}))
    with pytest.raises(bise.BiseError, match="No target has a reliable evidence"):
        bise.empirical_bayes(tree(X, reliable=False))
