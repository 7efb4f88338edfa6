"""Transport on the ladder, `update`, and the runs that they make."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import bise_ppl as bise
from bise_ppl._routes.transport import route
from problems import assert_less, assert_matches, diagnostic, normal_run, stat

X = np.linspace(-1, 1, 30)
Y = 0.5 + 1.5 * X + np.random.default_rng(0).normal(size=30)


def level(y):
    numpyro.sample("y", dist.Normal(numpyro.sample("a", dist.Normal(0.0, 2.0))), obs=y)


def line(y):
    a, b = numpyro.sample("a", dist.Normal(0.0, 2.0)), numpyro.sample("b", dist.Normal(0.0, 2.0))
    numpyro.sample("y", dist.Normal(a + b * X), obs=y)


def level_run(y=Y):
    precision = len(y) + 0.25
    draws = np.random.default_rng(1).normal(y.sum() / precision, precision**-0.5, (4, 1000))
    return bise.Run.from_draws(level, {"a": np.float32(draws)}, {"y": y})


def test_a_new_site_gets_its_posterior_a_shift_and_a_bayes_factor():
    with pytest.raises(bise.BiseError, match="transport=False"):
        bise.reweight(level_run(), model=line, transport=False)
    result = bise.reweight(level_run(), model=line, base={}, ci_prob=0.95)
    precision = X @ X + 0.25
    slope = stats.norm(X @ Y / precision, precision**-0.5)
    assert diagnostic(result, "route") == "transport"
    assert_matches(result, "b", slope.mean(), within=0.02)
    assert_matches(result, "b", slope.ppf(0.975), statistic="q97.5", within=0.06)
    assert_less(abs(stat(result, "a", "shift", "shift")), 4 * stat(result, "a", "mcse_shift", "shift"))
    # The Savage-Dickey ratio.
    truth, error = stats.norm.logpdf(0, 0, 2) - slope.logpdf(0), diagnostic(result, "mcse_log_bayes_factor")
    assert_less(abs(diagnostic(result, "log_bayes_factor") - truth), 4 * error)
    assert_less(error, 0.05)
    assert np.all(result["weights"]["log_weight"] == -np.inf)


def test_a_transported_run_serves_its_neighbours():
    locs = np.linspace(0, 12, 200)
    study = bise.sweep(normal_run(), {"loc": locs}, groups="weights")
    assert_matches(study, "x", locs, within=0.3)
    assert 2 <= (diagnostic(study, "route") == "transport").sum() <= 8
    assert diagnostic(study, "share").shape == (200, 1)
    assert diagnostic(study, "probed").all()


def test_always_is_a_second_opinion_that_keeps_the_evidence():
    result = bise.reweight(normal_run(), {"loc": 0.3}, transport="always")
    assert diagnostic(result, "route") == "transport"
    assert_matches(result, "x", 0.3, within=0.04)
    error = diagnostic(result, "mcse_log_evidence_ratio")
    assert_less(abs(diagnostic(result, "log_evidence_ratio")), 4 * error)
    assert_less(error, 0.02)


def test_an_interrupt_keeps_what_is_finished(monkeypatch):
    calls, draw_at = [], route.draw_at

    def once(*args, **options):
        if calls:
            raise KeyboardInterrupt
        calls.append(args)
        return draw_at(*args, **options)

    monkeypatch.setattr(route, "draw_at", once)
    with pytest.warns(bise.UnreliableWarning, match="interrupted"):
        study = bise.sweep(normal_run(), {"loc": [10.0, 20.0]}, transport="always")
    assert diagnostic(study, "reliable").tolist() == [True, False]


def test_transport_does_not_start_from_a_faulty_run():
    run = bise.Run.from_draws(level, level_run().draws, {"y": Y + 1})
    with pytest.warns(bise.UnreliableWarning, match="not their model's"):
        bise.reweight(run, model=line)
    with pytest.raises(bise.BiseError, match="not their model's"):
        bise.update(run, {"y": Y})


def test_explore_uses_transport_in_the_place_of_refits():
    grid = {"loc": np.linspace(0, 8, 9)}
    pool, study = bise.explore(normal_run(), grid, transport=True, moment_match=False, progress_bar=False)
    assert {run.source for run in pool.runs[1:]} == {"transport"}
    assert_matches(study, "x", grid["loc"], within=0.2)


def test_explore_answers_targets_whose_runs_cannot_join_its_pool():
    pool, study = bise.explore(level_run(), powers={"b": [1.0, 1.1]}, model=line, transport=True)
    assert len(pool) == 1
    assert_matches(study, "b", X @ Y / (X @ X + np.array([0.25, 0.275])), within=0.02)


def test_a_model_follows_its_data_through_files(tmp_path):
    run = level_run(Y[:10])
    for rows in (20, 30):
        bise.save(bise.update(run, {"y": Y[:rows]}), tmp_path / "run.nc")
        run = bise.load(tmp_path / "run.nc", level)
    assert_matches(bise.reweight(run), "a", Y.sum() / 30.25, within=0.007)
    narrow = bise.update(run, priors={"a": dist.Normal(0.0, 0.1)})
    assert_matches(bise.reweight(narrow), "a", Y.sum() / 130, within=0.004)


@pytest.mark.parametrize("options", [{"transport": "sometimes"}, {"transport": 2}, {"ci_prob": 95}])
def test_bad_options_are_named(options):
    with pytest.raises(bise.BiseError, match=next(iter(options))):
        bise.reweight(normal_run(), **options)
