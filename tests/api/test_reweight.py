"""The main job: finished runs, a changed model, and an answer that ArviZ reads."""

import arviz as az
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import bise_ppl as bise
from problems import Schools, assert_matches, diagnostic, normal_run, stat

METHODS = ("normalized_balanced", "mixture", "balanced", "normalized", "standard")


@pytest.fixture(scope="module")
def pool(narrow, mcmc):
    return bise.Pool([narrow, mcmc])


def test_the_quadrature_gives_the_published_reference_values():
    exact = Schools(2.0)
    found = [exact.mean["mu"], exact.sd["mu"], exact.mean["tau"], exact.mean["theta"][0], exact.log_evidence]
    assert found == pytest.approx([4.5121, 3.2370, 2.2504, 5.4124, -31.0478], abs=1e-3)


@pytest.mark.parametrize("method", METHODS)
def test_two_nuts_runs_give_a_third_prior(pool, method):
    result, exact = bise.reweight(pool, {"tau_scale": 2.0}, method=method), Schools(2.0)
    for name in ("mu", "tau", "theta"):
        assert_matches(result, name, exact.mean[name], within=0.2)
    assert_matches(result, "mu", exact.sd["mu"], statistic="sd", within=0.12)
    error = diagnostic(result, "mcse_log_evidence_ratio")
    truth = exact.log_evidence - Schools(0.5).log_evidence
    assert abs(diagnostic(result, "log_evidence_ratio") - truth) < 4 * error < 0.1


def test_a_result_is_a_plain_tree_with_four_groups(pool):
    result = bise.reweight(pool, {"tau_scale": 2.0})
    assert type(result) is xr.DataTree
    assert set(result.children) == {"summary", "diagnostics", "posterior", "weights"}
    assert result["summary"]["theta"].dims == ("statistic", "school")
    assert diagnostic(result, "probed")
    weights = np.exp(result["weights"]["log_weight"])
    draws = np.concatenate([run.draws["tau"].ravel() for run in pool])
    assert weights.values @ draws == pytest.approx(stat(result, "tau"))
    assert weights.groupby("run").sum().values == pytest.approx(diagnostic(result, "share"))


@pytest.mark.parametrize("method", METHODS)
def test_each_method_is_its_formula(method):
    """By hand, from the pool's constants and κ."""
    locs, baseline = np.array([0.0, 1.5]), 3.0
    pool = bise.Pool(
        [normal_run(loc, seed=seed, shape=(2, 400 + 200 * seed)) for seed, loc in enumerate(locs)]
    )
    result = bise.reweight(pool, {"loc": 0.5}, method=method, baseline=baseline, probe=False)
    x = np.concatenate([run.draws["x"].ravel() for run in pool])
    owner = np.repeat([0, 1], [800, 1200])
    sources = stats.norm.pdf(x, locs[:, None]) / np.exp(pool.log_evidence_ratio)[:, None]
    target = stats.norm.pdf(x, 0.5) / np.exp(diagnostic(result, "log_evidence_ratio"))
    r, q = target / sources[owner, np.arange(2000)], np.exp(-diagnostic(result, "log_kappa"))[owner]
    expected = {
        "standard": baseline + np.mean((x - baseline) * r),
        "normalized": np.average(x, weights=r),
        "balanced": baseline + np.average((x - baseline) * r, weights=q),
        "normalized_balanced": np.average(x, weights=r * q),
        "mixture": np.average(x, weights=target / ([800, 1200] @ sources)),
    }
    assert stat(result, "x") == pytest.approx(expected[method], abs=1e-9)
    assert diagnostic(result, "log_kappa") == pytest.approx((0.5 - locs) ** 2, abs=0.1)


@pytest.mark.study
def test_distant_runs_do_no_harm():
    """The paper's point. The unbalanced estimator, on the same pools, is ruined."""
    errors = {"alone": [], "normalized_balanced": [], "normalized": []}
    for seed in range(12):
        locs = enumerate([0.0, 3.5, -3.5, 6.0, -6.0, 9.0])
        runs = [normal_run(loc, seed=10 * seed + at, shape=(2, 500)) for at, loc in locs]
        grid, pool = {"loc": np.linspace(-0.5, 0.5, 3)}, bise.Pool(runs)
        for name, found in errors.items():
            options = {"runs": runs[0]} if name == "alone" else {"runs": pool, "method": name}
            with pytest.warns(bise.UnreliableWarning) if name == "normalized" else np.errstate():
                found.append(
                    stat(bise.sweep(grid=grid, probe=False, transport=False, **options), "x") - grid["loc"]
                )
    alone, balanced, unbalanced = (np.sqrt(np.mean(np.square(found))) for found in errors.values())
    assert balanced < 1.1 * alone < 0.06
    assert unbalanced > 3 * alone


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_arviz_reads_the_result(pool):
    result = bise.reweight(pool, {"tau_scale": 2.0})
    data = bise.to_arviz(result)
    assert float(az.summary(data).loc["tau", "mean"]) == pytest.approx(stat(result, "tau"), abs=0.15)
    az.plot_forest(data, var_names=["theta"])
    az.plot_trace(data, var_names=["mu"])


def test_arviz_does_not_overrate_the_resample():
    result = bise.reweight(normal_run(seed=1), {"loc": 1.4})
    assert float(az.ess(bise.to_arviz(result))["x"]) < 1.5 * diagnostic(result, "ess") < 1500


def test_errors_allow_for_autocorrelation():
    result = bise.reweight(normal_run(rho=0.8, shape=(4, 4000)))
    assert stat(result, "x", "mcse_mean") == pytest.approx(np.sqrt(9 / 16000), rel=0.25)
    assert diagnostic(result, "ess") == pytest.approx(16000 / 9, rel=0.2)


def test_an_unreliable_target_warns_once_at_the_users_line_with_a_remedy():
    with pytest.warns(bise.UnreliableWarning, match="too few effective draws.*transport=False") as caught:
        result = bise.reweight(normal_run(), {"loc": 5.0}, transport=False)
    assert [warning.filename for warning in caught] == [__file__]
    assert not diagnostic(result, "reliable")
    assert "transport=False" in diagnostic(result, "reason")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"settings": {"tau_scale": 1.0, "mu_scal": 1.0}}, "Did you mean 'mu_scale'"),
        ({}, r"The runs differ in 'tau_scale' \(0.5, 5.0\), so the target must set it"),
        ({"settings": {"tau_scale": -1.0}}, "invalid.*scale"),
        ({"settings": {"tau_scale": 1.0}, "method": "mixtur"}, "Did you mean 'mixture'"),
        ({"settings": {"tau_scale": 1.0}, "var_names": "taus"}, "Did you mean 'tau'"),
        ({"settings": {"tau_scale": 1.0}, "baseline": [1, 2]}, "baseline"),
        ({"settings": {"tau_scale": 1.0}, "seed": "a"}, "seed"),
        ({"tau_scale": 1.0}, r"goes in a dict, as \{'tau_scale'"),
        ({"settings": {"TAU_SCALE": 1.0}}, "Did you mean 'tau_scale'"),
        ({"settings": {"tau_scale": 1.0, "y": np.zeros(9)}}, "new rows of 'sigma' too"),
        ({"settings": 2.0}, "settings must be a dict"),
    ],
)
def test_bad_requests_name_the_culprit(pool, options, message):
    with pytest.raises(ValueError, match=message):
        bise.reweight(pool, **options)


def test_runs_of_different_models_are_refused(mcmc):
    def student(loc=0.0, scale=1.0, size=()):
        numpyro.sample("x", dist.StudentT(30, loc, scale))

    for other in (mcmc, bise.Run.from_draws(student, normal_run(seed=1).draws)):
        with pytest.raises(ValueError, match="different models"):
            bise.Pool([normal_run(), other])


def with_constant(loc, constant=0.0):
    numpyro.sample("x", dist.Normal(loc))
    numpyro.factor("constant", constant)


@settings(max_examples=8, deadline=None, derandomize=True, database=None)
@given(
    st.lists(st.floats(-1e6, 1e6), min_size=4, max_size=4),
    st.permutations([0, 1, 2]),
    st.sampled_from(METHODS),
)
def test_constants_and_the_order_of_runs_change_nothing(constants, order, method):
    def answer(constants, order):
        draws = np.random.default_rng(0).normal(size=(3, 2, 300))
        settings = [{"loc": 0.5 * at, "constant": constants[at]} for at in order]
        runs = [
            bise.Run.from_draws(with_constant, {"x": draws[at] + 0.5 * at}, s)
            for at, s in zip(order, settings, strict=True)
        ]
        result = bise.reweight(runs, {"loc": 0.4, "constant": constants[3]}, method=method, probe=False)
        return result["summary"]["x"].values

    assert answer(constants, order) == pytest.approx(answer([0.0] * 4, [0, 1, 2]), abs=1e-6)


def test_a_target_equal_to_its_source_gives_the_plain_summary():
    run = normal_run()
    result, x = bise.reweight(run), run.draws["x"]
    assert [stat(result, "x"), stat(result, "x", "sd")] == pytest.approx([x.mean(), x.std()])
    assert diagnostic(result, "pareto_k") == -np.inf
    np.testing.assert_array_equal(result["posterior"]["x"], x)


def test_a_plate_of_a_fractional_size_is_refused():
    def model(count):
        with numpyro.plate("group", count):
            numpyro.sample("x", dist.Normal())

    run = bise.Run.from_draws(model, normal_run(size=(8,)).draws, {"count": 8})
    with pytest.raises(ValueError, match="not a whole number"):
        bise.reweight(run, {"count": 7.5})
