"""Every call takes a whole change, and climbs the same ladder."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import bise_ppl as bise
from problems import assert_less, assert_matches, diagnostic, normal_run


def test_faults_and_routes_reach_programs_as_codes():
    targets = {"near": {"loc": 0.2}, "far": {"loc": 5.0}, "bad": {"scale": -1.0}}
    with pytest.warns(bise.UnreliableWarning):
        plain, moved = (
            bise.sweep(normal_run(), alternatives=targets, moment_match=on, transport=False)
            for on in (False, True)
        )
    assert diagnostic(plain, "faults").tolist() == ["", "heavy_weights,few_draws", "invalid"]
    assert diagnostic(moved, "faults").tolist() == ["", "", "invalid"]
    assert diagnostic(moved, "route").tolist() == ["weights", "moment_match", ""]
    assert diagnostic(moved, "reason")[2].endswith(f". {diagnostic(moved, 'remedy')[2]}.")


def test_explore_follows_a_power_and_its_runs_remember_it():
    powers = np.array([0.02, 0.1, 1.0])
    pool, study = bise.explore(normal_run(), powers={"prior": powers}, moment_match=False, progress_bar=False)
    assert 2 <= len(pool) <= 3
    assert_matches(study, "x", powers**-0.5, statistic="sd", within=0.1 * powers**-0.5)
    power = float(study["diagnostics"]["run_prior_power"][1])
    assert_matches(bise.reweight(pool[1], transport=False), "x", power**-0.5, statistic="sd", within=0.3)
    with pytest.raises(bise.BiseError, match=r"differ in powers\['prior'\]"):
        bise.reweight(pool, transport=False)
    assert bise.next_run(pool[0], powers={"prior": powers}) == {"prior_power": power}


def test_a_study_gains_moment_matching_and_powers():
    def model(loc=0.0):
        x = numpyro.sample("x", dist.Normal(loc, np.sqrt(2)))
        numpyro.sample("y", dist.Normal(x, np.sqrt(2)), obs=0.0)

    # With the likelihood to the power 3, the mean is loc / 4.
    run = bise.Run.from_draws(model, normal_run().draws)
    slope = bise.derivatives(run, {"loc": 24.0}, powers={"y": 3.0}, moment_match=True, transport=False)
    assert slope["reliable"].all()
    assert slope.attrs["route"] == "moment_match"
    value, error = slope["x"].sel(setting="loc", statistic=["derivative", "mcse_derivative"]).values
    assert_less(abs(value - 0.25), 4 * error)
    assert_less(error, 0.02)


def test_a_slow_path_is_noted():
    def model(loc=0.0):
        numpyro.sample("x", dist.Normal(float(loc)))

    run = bise.Run.from_draws(model, normal_run().draws)
    study = bise.sweep(run, {"loc": np.linspace(0, 0.5, 9)}, probe=False)
    assert "traced anew for each value of 'loc'" in diagnostic(study, "note")[0]
    result = bise.expect(run, lambda draw: float(draw["x"]), probe=False)
    assert "called draw by draw" in diagnostic(result, "note")


def test_threads_can_share_a_new_pool():
    pool, locs = bise.Pool(normal_run(seed=7)), [0.1, 0.2, 0.3, 0.4]
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda loc: bise.reweight(pool, {"loc": loc}, probe=False), locs))
    for loc, result in zip(locs, results, strict=True):
        assert_matches(result, "x", loc, within=0.03)
