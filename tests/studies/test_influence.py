import tracemalloc
from functools import partial

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import bise_ppl as bise
from problems import assert_less, assert_matches, normal_run, stat
from problems.deletions import BCG, Line, MetaAnalysis
from tests.studies import conjugate
from tests.studies.conjugate import Y, assert_near, posterior, slope

influence = partial(bise.influence, var_names="mu", probe=False)


def test_rows_match_the_closed_form_and_are_ranked():
    found = influence(conjugate.run(), coords={"row": list("abcde")})
    exact = np.array([slope(lambda w, row=row: posterior(weights=1 + w * row)[0], 0) for row in np.eye(5)])
    labels = np.array([f"y[{label}]" for label in "abcde"])
    shifts = np.array([posterior(weights=1 - row)[0] for row in np.eye(5)]) - posterior()[0]
    assert found["observation"].values.tolist() == labels[np.argsort(-np.abs(shifts))].tolist()
    assert_near(found["mu"].sel(observation=labels), shifts, 0.03, "shift")
    assert_near(found["mu"].sel(observation=labels), exact, 0.01)
    assert_near(found["mu"].sel(observation=labels), exact / posterior()[1], 0.01, "standardized")
    assert found["reliable"].item()


def test_one_precise_row_moves_the_mean_far_more_than_its_derivative_says():
    problem = Line.random(30, 0.0)
    x, y = problem.settings["x"], problem.settings["y"].copy()
    x[7], y[7] = 0.0, 0.4
    problem = Line(x, y, np.where(np.arange(30) == 7, 0.02, 1.0))
    found = bise.influence(problem.run())
    (mean, covariance), without = (
        problem.posterior(),
        np.array([problem.posterior([row])[0] for row in range(30)]),
    )
    exact = (without - mean) / np.sqrt(np.diag(covariance))
    assert found["shift_reliable"].all()
    assert found["observation"].values[0] == "y[7]"
    assert_near(
        found["b"].sel(observation=[f"y[{row}]" for row in range(30)]), exact, 0.4, "standardized_shift"
    )
    assert exact[7, 0] < -15
    assert abs(found["b"].sel(statistic="standardized")[0, 0]) < 0.4

    with pytest.warns(bise.UnreliableWarning, match="of 30 shifts.*transport=False"):
        flagged = bise.influence(problem.run(), transport=False).sel(observation="y[7]")
    assert not flagged["shift_reliable"]
    assert "heavy tail" in flagged["shift_reason"].item()


@pytest.fixture(scope="module")
def trials():
    problem = MetaAnalysis()
    return problem, problem.run(), [problem.moments([trial]) for trial in range(13)]


def test_the_shifts_of_a_meta_analysis_match_quadrature(trials):
    problem, run, without = trials
    found = bise.influence(run, var_names=["mu", "tau"], folds=list(BCG)).sel(fold=list(BCG))
    assert found["shift_reliable"].all()
    for name in ("mu", "tau"):
        exact = np.array([each[name][0] for each in without]) - problem.moments()[name][0]
        assert_near(found[name], exact, 0.012, "shift")


def test_integration_serves_the_folds_that_are_not_mild():
    problem = MetaAnalysis()
    problem.se[:4] = 30.0
    found = bise.influence(problem.run(), var_names="mu").sel(observation=[f"y[{row}]" for row in range(13)])
    assert set(found["shift_route"].values[:4]) == {"weights"}
    assert set(found["shift_route"].values[4:]) == {"integrate"}
    exact = np.array([problem.moments([row])["mu"][0] for row in range(13)]) - problem.moments()["mu"][0]
    assert_near(found["mu"], exact, 0.015, "shift")


def test_a_sweep_without_each_trial_gives_that_trial_the_effect_of_a_new_one(trials):
    problem, run, without = trials
    result = bise.sweep(run, folds="rows", coords={"trial": list(BCG)}, base={})
    assert result["summary"]["fold"].values[3] == "y[Hart 1977]"
    for at, statistic in enumerate(["mean", "sd"]):
        assert_matches(result, "mu", [each["mu"][at] for each in without], within=0.01, statistic=statistic)
        own, error = (np.diag(stat(result, "theta", name)) for name in (statistic, f"mcse_{statistic}"))
        assert_less(np.abs(own - [each["new"][at] for each in without]), np.minimum(4 * error, 0.08))
    shifts = np.array([each["mu"][0] for each in without]) - problem.moments()["mu"][0]
    assert_near(result["shift"]["mu"], shifts, 0.012, "shift")


def test_folds_cross_a_grid_whose_targets_may_be_far():
    y, groups = np.random.default_rng(0).normal(1, 2, 80), np.arange(80) // 2
    locs = np.array([0.0, 25.0])
    result = bise.expect(conjugate.run(y=y), lambda draw: draw["mu"], grid={"loc": locs}, folds=groups)
    assert result["summary"]["value"].dims == ("loc", "fold", "statistic")
    exact = [[posterior(y[groups != group], loc=loc)[0] for group in range(40)] for loc in locs]
    assert_matches(result, "value", exact, within=0.02)


def test_folds_need_the_same_rows_at_every_target():
    with pytest.raises(bise.BiseError, match="same rows"):
        bise.sweep(conjugate.run(), {"y": {"all": Y, "fewer": Y[:3]}}, folds="rows")


@pytest.mark.study
def test_errors_match_the_spread_over_repeats():
    repeats = [influence(conjugate.run(seed, (2, 250)))["mu"].sel(observation="y[2]") for seed in range(40)]
    spread, typical = np.std(repeats, axis=0), np.mean(repeats, axis=0)
    np.testing.assert_allclose(spread[[0, 2]], typical[[1, 3]], rtol=0.35)
    np.testing.assert_allclose(spread[[4, 6]], typical[[5, 7]], rtol=0.35)


def test_many_rows_stay_within_the_memory_budget():
    y = np.random.default_rng(0).normal(1, 2, 5001)
    y[3777] = 15
    pool = bise.Pool(conjugate.run(shape=(2, 1000), y=y), memory=2e7)
    tracemalloc.start()
    found = influence(pool)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    # All rows at all draws would take 4e7 bytes in float32.
    assert peak < 2e7
    assert found["observation"].values[0] == "y[3777]"
    mean, sd = posterior(y)
    rows = found["mu"].sel(observation=[f"y[{row}]" for row in range(len(y))])
    assert_near(rows, (y - mean) * sd**2 / 4, 2e-4)
    assert_near(rows, (mean - y) * sd**2 / (4 - sd**2), 2e-4, "shift")


def test_a_result_too_large_for_the_budget_is_refused():
    pool = bise.Pool(conjugate.run(shape=(2, 200), y=np.tile(Y, 4000)), memory=1e6)
    with pytest.raises(bise.BiseError, match="20,000 observations"):
        influence(pool)


def test_an_unreliable_target_warns_once():
    with pytest.warns(bise.UnreliableWarning) as caught:
        found = influence(conjugate.run(), {"loc": 6.0}, transport=False)
    assert len(caught) == 1
    assert "effective draws" in found["reason"].item()


def test_a_likelihood_that_is_one_number_is_a_single_row():
    def model(y):
        mu = numpyro.sample("mu", dist.Normal())
        numpyro.factor("summed", dist.Normal(mu, 2).log_prob(y).sum())

    # So few data leave the prior within the reach of weights.
    y = Y[2:3].repeat(2) / 4
    found = influence(bise.Run.from_draws(model, {"mu": conjugate.draws(y=y)}, {"y": y}), transport=False)
    assert found["observation"].values.tolist() == ["summed"]
    assert_near(found["mu"], slope(lambda weight: posterior(y, weights=weight)[0], 1), 0.01)
    assert_near(found["mu"], -posterior(y)[0], 0.04, "shift")


def test_the_shift_of_a_quantity_with_no_mean_does_not_read_as_reliable():
    def model(y):
        mu = numpyro.sample("mu", dist.Normal())
        numpyro.deterministic("ratio", 1 / mu)
        numpyro.sample("y", dist.Normal(mu, 2), obs=y)

    found = bise.influence(bise.Run.from_draws(model, {"mu": conjugate.draws()}, {"y": Y}), probe=False)
    verdicts = bise.table(found, formatted=True).groupby("quantity")["verdict"].agg(set)
    assert verdicts.to_dict() == {"mu": {"not probed"}, "ratio": {"heavy tail"}}
    assert all(
        "unreliable" in each.get_text() for each in bise.plot_ranking(found, "ratio").get_yticklabels()
    )


def test_a_model_without_data_is_refused():
    with pytest.raises(bise.BiseError, match="no observations"):
        bise.influence(normal_run(), probe=False)
