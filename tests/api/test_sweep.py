import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import bise_ppl as bise
from bise_ppl._jaxpr import compiled
from bise_ppl._targets.grid import Grid
from bise_ppl._verdict import probe
from problems import Schools, assert_less, assert_matches, diagnostic, normal_run, stat


@pytest.fixture(scope="module")
def pool():
    return bise.Pool([Schools(scale).run(seed) for seed, scale in enumerate([0.5, 5.0, 25.0])])


@pytest.mark.parametrize("method", ["normalized_balanced", "mixture"])
def test_three_runs_give_the_whole_curve(pool, method):
    scales = np.geomspace(0.5, 25, 40)
    study, exact = (
        bise.sweep(pool, {"tau_scale": scales}, method=method),
        [Schools(s, points=2001) for s in scales],
    )
    assert set(study.children) == {"summary", "diagnostics"}
    assert study["summary"]["theta"].dims == ("tau_scale", "statistic", "school")
    for name in ("mu", "tau", "theta"):
        assert_matches(study, name, np.array([each.mean[name] for each in exact]), within=0.15)
    truth = np.array([each.log_evidence for each in exact]) - exact[0].log_evidence
    np.testing.assert_allclose(diagnostic(study, "log_evidence_ratio"), truth, atol=0.08)
    assert diagnostic(study, "probed").all()


def test_a_point_of_a_sweep_is_the_same_as_one_reweighting(pool):
    grid = {"tau_scale": np.linspace(1, 9, 5), "mu_scale": [3.0, 4.0, 6.0]}
    study = bise.sweep(pool, grid, groups=["posterior", "weights"], probe=False)
    one = bise.reweight(pool, {"tau_scale": 3.0, "mu_scale": 6.0}, probe=False)
    assert study["posterior"]["mu"].dims == ("tau_scale", "mu_scale", "chain", "draw")
    for group, name in (("summary", "theta"), ("weights", "log_weight"), ("diagnostics", "share")):
        np.testing.assert_allclose(study[group][name][1, 2], one[group][name], rtol=1e-4, atol=1e-4)


def test_alternatives_take_any_change(pool):
    alternatives = {
        "tight": {"tau_scale": 1.0},
        "half-normal": {"tau_scale": 5.0, "priors": {"tau": dist.HalfNormal(3.0)}},
        "explicit": {"settings": {"tau_scale": 5.0, "mu_scale": 2.0}},
    }
    study = bise.sweep(pool, alternatives=alternatives, base="tight")
    exact = [Schools(1.0), Schools(log_prior=stats.halfnorm(0, 3).logpdf), Schools(5.0, 2.0)]
    assert list(study["summary"]["alternative"].values) == list(alternatives)
    assert_matches(study, "tau", [each.mean["tau"] for each in exact], within=0.1)
    truth = np.array([each.log_evidence for each in exact]) - exact[0].log_evidence
    gap = np.abs(diagnostic(study, "log_bayes_factor") - truth)
    assert_less(gap, 4 * diagnostic(study, "mcse_log_bayes_factor") + 1e-9)


def test_powers_are_a_dim():
    powers = np.array([0.8, 1.0, 2.0])
    study = bise.sweep(normal_run(), powers={"prior": powers})
    assert study["summary"]["x"].dims == ("prior_power", "statistic")
    assert_matches(study, "x", powers**-0.5, statistic="sd", within=0.03)


def test_a_shift_has_a_far_smaller_error_than_either_mean():
    study = bise.sweep(normal_run(), {"loc": [0.02, 0.05]}, base={})
    shift, error = (stat(study, "x", name, "shift") for name in ("shift", "mcse_shift"))
    assert_less(np.abs(shift - [0.02, 0.05]), 4 * error)
    assert_less(error, stat(study, "x", "mcse_mean") / 10)


@pytest.mark.parametrize("count", [3, 30])
def test_an_invalid_target_is_marked_and_the_others_come_back(count):
    scales = np.r_[-1.0, np.linspace(0.8, 1.1, count)]
    with pytest.warns(bise.UnreliableWarning, match=rf"1 of {count + 1} targets .*scale = -1.0.*invalid"):
        study = bise.sweep(normal_run(), {"scale": scales}, transport=False)
    assert diagnostic(study, "reliable").tolist() == [False] + [True] * count
    assert np.isnan(stat(study, "x")[0])
    np.testing.assert_allclose(stat(study, "x", "sd")[1:], scales[1:], atol=0.05)


def test_the_warning_says_where_and_quotes_the_next_run():
    run, grid = normal_run(), {"loc": np.linspace(0, 4, 41)}
    best = bise.next_run(run, grid)["loc"]
    assert 2.3 < best < 3.7
    with pytest.warns(bise.UnreliableWarning, match=rf"unreliable \(loc >= .*help most at loc = {best:.1f}"):
        bise.sweep(run, grid, transport=False)


def test_the_probes_cost_does_not_grow_with_the_grid(monkeypatch):
    looks, look = [], probe.Probe.look
    monkeypatch.setattr(probe.Probe, "look", lambda *args: looks.append(1) or look(*args))
    bise.sweep([normal_run(), normal_run(2.0, seed=1)], {"loc": np.linspace(-1, 3, 500)})
    assert 4 <= len(looks) <= 8


def test_new_values_do_not_compile_again(pool, caplog):
    def requests(scale):
        bise.sweep(pool, {"tau_scale": np.linspace(1, scale, int(10 * scale))})
        bise.reweight(pool, {"tau_scale": scale})

    requests(3.0)
    with jax.log_compiles():
        requests(7.0)
    assert "Compiling" not in caplog.text
    with jax.log_compiles():
        jax.jit(lambda x: x + 1)(1.0)
    assert "Compiling" in caplog.text


def test_a_small_budget_gives_the_same_answer(pool):
    grid = {"tau_scale": np.linspace(1, 9, 20)}
    small = bise.sweep(bise.Pool(pool, memory=5e6), grid, probe=False, var_names=["mu", "tau"])
    np.testing.assert_allclose(
        small["summary"]["tau"], bise.sweep(pool, grid, probe=False)["summary"]["tau"], 1e-5
    )
    assert compiled.batch_size(1e5, 5e6, 1024) == 8


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ({"tau_scale": range(10**9)}, "1,000,000,000 targets.*coarser"),
        (
            {"tau_scale": np.linspace(1, 2, 3000), "mu_scale": np.linspace(1, 2, 3000)},
            "9,000,000 targets.*GB",
        ),
        ({"tau_scale": 2.0}, "list of values"),
        ({"tau_scale": []}, "no values"),
        ({"tau_scal": [1.0]}, "Did you mean 'tau_scale'"),
    ],
)
def test_bad_grids_are_refused(pool, grid, message):
    with pytest.raises(ValueError, match=message):
        bise.sweep(pool, grid)


@pytest.mark.parametrize("shown", [True, False])
def test_a_long_sweep_shows_its_progress_unless_told_not_to(capsys, slow_work, shown):
    bise.sweep(normal_run(), {"loc": np.linspace(0, 1, 200)}, progress_bar=shown)
    assert ("Reweighting" in capsys.readouterr().err) == shown


@pytest.mark.parametrize(
    ("chosen", "words"),
    [([0, 1, 8, 9], "x <= 1 or x >= 8"), ([2, 3, 6], "x between 2 and 3 or x = 6"), (range(10), "")],
)
def test_a_warning_names_each_bad_stretch_by_itself(chosen, words):
    assert Grid.of(bise.Pool(normal_run()).pooled, {"x": range(10)}).where(np.array(chosen)) == words


def test_a_deterministic_site_too_large_for_the_budget_is_left_out_or_refused():
    def model(loc=0.0):
        numpyro.deterministic("wide", numpyro.sample("x", dist.Normal(loc)) * np.arange(1e6))

    run = bise.Run.from_draws(model, normal_run().draws)
    result = bise.reweight(run, {"loc": 0.3})
    assert list(result["summary"]) == ["x"]
    assert "'wide' needs" in diagnostic(result, "note")
    with pytest.raises(ValueError, match=r"'wide' needs .* GB, and the budget is 2 GB"):
        bise.reweight(run, var_names="wide")
