"""Cross-validation against exact scores, by every route."""

import arviz as az
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.control_flow import scan
from scipy import stats

import bise_ppl as bise
from bise_ppl.core.scores import sampling_error
from problems import assert_less
from problems.exact_scores import SHAPE, Counts, Regression, assert_exact, by_folds, by_origins

EASY = Regression.random(60, 2)
ROWS = np.arange(60)


@pytest.fixture(scope="module")
def run():
    return EASY.run()


@pytest.fixture(scope="module")
def outlier():
    """The first row is far out, in x and in y."""
    x, y = EASY.settings["x"].copy(), EASY.y.copy()
    x[0, 1], y[0] = 8.0, 25.0
    return Regression(x, y)


def like_easy(model):
    """A run of another way to write the same posterior."""
    return bise.Run.from_draws(model, EASY.draws(0), check=False)


def mean_and_sd():
    sigma = jnp.sqrt(numpyro.sample("variance", dist.InverseGamma(2.0, 1.0)))
    return EASY.settings["x"] @ numpyro.sample("b", dist.Normal(0.0, 3 * sigma).expand([2])), sigma


@pytest.mark.filterwarnings("ignore:The inplace keyword")
def test_leave_one_out_agrees_with_the_truth_and_with_arviz(run):
    result = bise.cross_validate(run)
    assert_exact(result, *by_folds(EASY, ROWS), within=0.03)
    assert set(result["route"].values) == {"weights"}
    assert list(result["observation"].values[:2]) == ["y[0]", "y[1]"]

    data = bise.to_arviz(bise.reweight(run, groups="log_likelihood"))
    theirs = az.loo(data, pointwise=True)
    table = az.compare({"ours": bise.to_arviz(result), "theirs": theirs}, method="pseudo-BMA")
    for column in ("elpd", "p", "se"):
        values = table[column if column in table else f"{column}_loo"]
        assert_less(abs(values["ours"] - values["theirs"]), 0.11)
    assert f"{float(result['elpd']):.2f}" in str(bise.to_arviz(result))


def test_random_folds_are_even_and_depend_on_the_seed_alone(run):
    result = bise.cross_validate(run, folds=12)
    labels = result["fold_of"].values
    assert list(np.bincount(labels)) == [5] * 12
    assert_exact(result, *by_folds(EASY, labels), within=0.05)
    assert np.array_equal(bise.cross_validate(EASY.run(1), folds=12)["fold_of"], labels)


def test_groups_are_compared_by_their_joint_scores_and_named_in_the_figure(run):
    labels = np.array(list("abcdef"))[ROWS % 6]
    result, exact = bise.cross_validate(run, folds=labels), by_folds(EASY, labels)[1]
    data = bise.to_arviz(result, joint=True)
    assert len(az.compare({"one": data, "same": data}, method="pseudo-BMA")) == 2
    scores = data.elpd_i if hasattr(data, "elpd_i") else data.loo_i
    assert_less(abs(scores.values - exact), 4 * result["mcse_elpd_fold"].values)
    assert data.se == pytest.approx(np.sqrt(6) * exact.std(), abs=0.1)
    assert [each.get_text() for each in bise.plot_folds(result).get_xticklabels()] == list("abcdef")


def test_a_result_in_the_place_of_runs_is_refused(run):
    with pytest.raises(bise.BiseError, match="the same change"):
        bise.cross_validate(bise.reweight(run, probe=False))


def test_labels_are_sorted_and_a_small_budget_changes_nothing(run):
    labels = np.array([f"fold {59 - row:02}" if row > 11 else "big" for row in ROWS])
    result = bise.cross_validate(run, folds=labels)
    assert list(result["fold"].values) == sorted(set(labels))
    assert_exact(result, *by_folds(EASY, labels), within=0.05)
    windowed = bise.cross_validate(bise.Pool(run, memory=1e6), folds=labels)
    for name in ("elpd_i", "mcse_elpd_i", "elpd_fold", "p", "mcse_elpd"):
        assert_less(np.abs(windowed[name] - result[name]).values, 1e-4)


def test_a_label_for_each_row_keeps_the_rows_in_their_order(run):
    assert_exact(bise.cross_validate(run, folds=-ROWS), *by_folds(EASY, -ROWS), within=0.03)


def test_an_outlier_climbs_the_ladder(outlier):
    result = bise.cross_validate(outlier.run())
    assert_exact(result, *by_folds(outlier, ROWS), within=0.1)
    assert result["route"].values[0] in ("moment_match", "transport")


def test_few_large_folds_that_pass_narrowly_get_fresh_draws():
    problem, labels = Regression.random(200, 16), np.arange(200) % 10
    run = problem.run()
    with pytest.warns(bise.UnreliableWarning):
        weighed = bise.cross_validate(run, folds=labels, transport=False, probe=False)
    result = bise.cross_validate(run, folds=labels, probe=False)
    is_narrow = weighed["reliable"] & (weighed["ess"] < 1000)
    assert is_narrow.any()
    assert (result["route"][is_narrow] != "weights").all()
    assert_exact(result, *by_folds(problem, labels), within=0.1)
    assert_less(float(result["mcse_elpd"]), 0.15)


@pytest.mark.study
def test_the_error_of_the_sum_allows_for_folds_that_pass_by_missing_their_tails():
    problem, labels = Counts(20, 15), np.arange(300) % 10
    exact = by_folds(problem, labels)[0].sum()
    results = [bise.cross_validate(problem.run(seed), folds=labels, seed=seed) for seed in range(100, 112)]
    gaps = np.array([(each["elpd"] - exact) / each["mcse_elpd"] for each in results])
    assert 0.6 < np.sqrt(np.mean(gaps**2)) < 1.25


def test_a_row_too_surprising_for_its_folds_draws_is_a_ratio_of_constants(outlier):
    labels = ROWS // 2
    assert_exact(bise.cross_validate(outlier.run(), folds=labels), *by_folds(outlier, labels), within=0.1)


def test_without_transport_a_bad_fold_is_flagged(outlier, capsys):
    with pytest.warns(bise.UnreliableWarning, match="1 of 60 folds is unreliable.*transport=False"):
        result = bise.cross_validate(outlier.run(), transport=False)
    assert list(np.flatnonzero(~result["reliable"])) == [0]
    assert bise.to_arviz(result)["warning"]
    bise.report(result)
    printed = capsys.readouterr().out
    assert "Do not use the score" in printed
    assert "y[0]" in printed
    assert list(bise.table(result).query("not reliable")["observation"]) == ["y[0]"]
    lines = {line.get_label(): line.get_xydata() for line in bise.plot_folds(result).lines}
    assert lines["unreliable"].tolist() == [[0, result["elpd_i"].values[0]]]
    assert lines["weights"][:, 1].tolist() == result["elpd_i"].values[1:].tolist()


def test_a_row_that_bounds_the_posterior_is_not_weighed():
    y = np.r_[np.linspace(0.2, 3.0, 11), 4.0]

    def model():
        numpyro.sample("y", dist.Uniform(0.0, numpyro.sample("top", dist.Pareto(1.0, 2.0))), obs=y)

    draws = {"top": stats.pareto(14, scale=4).rvs(SHAPE, np.random.default_rng(0))}
    with pytest.warns(bise.UnreliableWarning, match="support"):
        result = bise.cross_validate(bise.Run.from_draws(model, draws, check=False), transport=False)
    assert list(np.flatnonzero(~result["reliable"])) == [11]
    assert_less(np.abs(result["elpd_i"] - np.log(13 / 14 / 4))[:11], 4 * result["mcse_elpd_i"][:11])


def test_leave_future_out():
    problem, horizon = Regression.autoregression(80, 2), 3
    result = bise.cross_validate(problem.run(), future=8, horizon=horizon)
    assert list(result["fold"].values) == list(range(8, 81 - horizon))
    assert_exact(result, *by_origins(problem, 8, horizon), within=0.2)
    assert len(set(result["route"].values)) > 1
    assert float(bise.to_arviz(result)["se"]) == float(result["se"])


def test_time_follows_the_named_axis_of_a_panel():
    def model():
        mean, sigma = mean_and_sd()
        with numpyro.plate("store", 3, dim=-2), numpyro.plate("week", 20, dim=-1):
            numpyro.sample("y", dist.Normal(mean.reshape(20, 3).T, sigma), obs=EASY.y.reshape(20, 3).T)

    result = bise.cross_validate(like_easy(model), future=17, time="week")
    exact = np.diff([EASY.log_evidence(3 * weeks > ROWS) for weeks in range(17, 21)])
    assert_exact(result, exact, exact, within=0.05)
    assert result["observation"].values[0] == "y[0, 17]"


def test_se_allows_for_horizons_that_overlap():
    """Each score is the sum of 8 independent steps, so the variance of their total is known."""
    overlaps = np.convolve(np.ones(40), np.ones(8))
    steps = np.random.default_rng(0).normal(size=(2000, len(overlaps)))
    errors = [sampling_error(np.convolve(each, np.ones(8), "valid"), 8) for each in steps]
    assert np.sqrt(np.mean(np.square(errors))) == pytest.approx(np.linalg.norm(overlaps), rel=0.05)


def test_a_target_that_weights_cannot_reach(run):
    changed = Regression(EASY.settings["x"], EASY.y + 3)
    result = bise.cross_validate(run, {"y": changed.y})
    assert_exact(result, *by_folds(changed, ROWS), within=0.05)
    assert set(result["route"].values) == {"weights"}


def test_a_changed_target():
    run, changed = EASY.run(shape=(4, 2000)), Regression(EASY.settings["x"], EASY.y, scale=0.3)
    assert_exact(bise.cross_validate(run, {"scale": 0.3}), *by_folds(changed, ROWS), within=0.05)


def test_two_runs_serve_together(run):
    other = Regression(EASY.settings["x"], EASY.y, scale=0.5).run(1)
    assert_exact(bise.cross_validate([other, run], {"scale": 3.0}), *by_folds(EASY, ROWS), within=0.03)


def test_weights_and_powers_shape_the_posterior_but_not_the_score(run):
    weights, labels = np.where(ROWS < 3, 0.0, 1.25), ROWS // 2
    result = bise.cross_validate(run, folds=labels, row_weights={"y": weights}, powers={"y": 0.7})
    assert_exact(result, *by_folds(EASY, labels, 0.7 * weights), within=0.05)


def test_several_sites_with_a_mask_a_scan_and_a_factor():
    def model():
        mean, sigma = mean_and_sd()
        padded = dist.Normal(jnp.append(mean[:12], 0.0), sigma).mask(np.arange(13) < 12)
        numpyro.sample("masked", padded, obs=np.append(EASY.y[:12], 99.0))
        numpyro.factor("terms", dist.Normal(mean[12:20], sigma).log_prob(EASY.y[12:20]))

        def step(_, row):
            return None, numpyro.sample("scanned", dist.Normal(row[0], sigma), obs=row[1])

        scan(step, None, (mean[20:40], EASY.y[20:40]))
        numpyro.sample("plain", dist.Normal(mean[40:], sigma), obs=EASY.y[40:])
        numpyro.factor("constant", 1.0)

    run, truth = like_easy(model), by_folds(EASY, ROWS)[0]
    with pytest.raises(bise.BiseError, match="'constant' is a constant that belongs to no row"):
        bise.cross_validate(run)
    assert_exact(
        bise.cross_validate(run, site=["masked", "terms", "scanned", "plain"]), truth, truth, within=0.03
    )
    assert_exact(bise.cross_validate(run, site="scanned"), truth[20:40], truth[20:40], within=0.03)

    # One label serves the same row of each site.
    rows, folds = by_folds(EASY, np.r_[np.arange(20) + 20, np.arange(20), np.arange(20)])
    paired = bise.cross_validate(run, site=["scanned", "plain"], folds=np.arange(20))
    assert_exact(paired, rows[20:], folds[:20], within=0.03)


def test_one_event_of_independent_rows():
    def model():
        numpyro.sample("y", dist.Normal(*mean_and_sd()).to_event(1), obs=EASY.y)

    assert_exact(bise.cross_validate(like_easy(model)), *by_folds(EASY, ROWS), within=0.03)


def test_a_faulty_run_spoils_every_fold():
    draws = EASY.draws(0)
    draws["b"][0] += 1.0
    with pytest.warns(bise.UnreliableWarning, match="60 of 60 folds.*not converged"):
        bise.cross_validate(bise.Run.from_draws(EASY.model, draws, EASY.settings))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"folds": ROWS[:59]}, r"label for each row.*\(59,\).*\(60,\)"),
        ({"folds": np.zeros(60)}, "holds every row"),
        ({"folds": 1}, "every row"),
        ({"folds": 61}, "from 2 to 60"),
        ({"folds": 2.5}, "a whole number"),
        ({"folds": np.where(ROWS, ROWS, np.nan)}, "no label for 1 rows"),
        ({"folds": {"z": ROWS}}, "just the sites that are scored"),
        ({"folds": 5, "future": 10}, "not both"),
        ({"future": 60}, "from 1 to 59"),
        ({"future": 10, "horizon": 0}, "horizon must be"),
        ({"horizon": 2}, "Give future"),
        ({"time": 0}, "Give future"),
        ({"future": "2"}, "whole number"),
        ({"future": 10, "time": "week"}, "time must be"),
        ({"site": "b"}, "Unknown observed site 'b'"),
        ({"scale": 2.0}, "goes in a dict"),
    ],
)
def test_bad_input(run, options, message):
    with pytest.raises(bise.BiseError, match=message):
        bise.cross_validate(run, **options)


def test_a_summed_factor_has_no_rows():
    def model():
        numpyro.factor("total", dist.Normal(*mean_and_sd()).log_prob(EASY.y).sum())

    with pytest.raises(bise.BiseError, match=r"'total' is one number.*unsummed"):
        bise.cross_validate(like_easy(model))
