"""One element of an array is a setting too, under the name that `derivatives` gives it."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro import sample

import bise_ppl as bise
from problems import assert_matches, stat
from tests.model.gallery import Y
from tests.model.truths import location


def flat(y, scales):
    sample("y", dist.Normal(sample("x", dist.Normal(0, scales[0])), scales[1]), obs=y)


def nested(y, hyper):
    flat(y, hyper["scales"])


def run_at(scale=1.0, noise=2.0, kind=np.array, seed=0):
    posterior = location(Y, scale, noise)
    x = posterior.mean[0] + np.std(posterior.draws()) * np.random.default_rng(seed).normal(size=(4, 1000))
    return bise.Run.from_draws(flat, {"x": x}, {"y": Y, "scales": kind([scale, noise])})


def means(scales, noise=2.0, y=Y):
    return np.array([location(y, scale, noise).mean[0] for scale in scales])


@pytest.mark.parametrize("kind", [np.array, jnp.array, list, tuple, pd.Series])
@pytest.mark.parametrize("count", [3, 12])
def test_a_sweep_of_one_element(kind, count):
    scales = np.linspace(0.5, 1.1, count)
    study = bise.sweep(run_at(1, 2, kind), {"scales[0]": scales}, probe=False, progress_bar=False)
    assert_matches(study, "x", means(scales), within=0.05)
    assert study["diagnostics"]["run_scales[0]"].item() == 1


def test_one_row_is_corrected_and_the_run_keeps_its_own():
    run = run_at()
    assert_matches(
        bise.reweight(run, {"y[1]": Y[1] + 2}), "x", means([1.0], y=Y + 2 * np.eye(len(Y))[1])[0], within=0.05
    )
    np.testing.assert_array_equal(run.settings["y"], Y)


@pytest.mark.parametrize("name", ["scales[2]", "scales[-1]", "scales[0, 0]", "scales[a]", "scales[]"])
def test_an_element_that_is_not_there(name):
    with pytest.raises(bise.BiseError, match=r"no element .* shape \(2,\)"):
        bise.sweep(run_at(), {name: np.linspace(0.5, 1, 12)})


def test_a_pool_needs_each_element_in_which_its_runs_differ():
    pool = bise.Pool([run_at(1.0), run_at(0.4, seed=1)])
    assert_matches(bise.reweight(pool, {"scales[0]": 0.6}), "x", means([0.6])[0], within=0.05)
    with pytest.raises(bise.BiseError, match="runs differ in 'scales'"):
        bise.reweight(pool, {"scales[1]": 2.1})


def test_a_whole_does_not_undo_the_part_on_the_grid():
    run = bise.Run.from_draws(nested, run_at().draws, {"y": Y, "hyper": {"scales": np.array([1.0, 2.0])}})
    noisy = {"noisy": {"hyper": {"scales": np.array([1.0, 2.2])}}}
    study = bise.sweep(run, {"hyper.scales[0]": [0.5, 0.9]}, alternatives=noisy, progress_bar=False)
    assert_matches(study, "x", means([0.5, 0.9], 2.2)[:, None], within=0.05)
    with pytest.raises(bise.BiseError, match=r"Did you mean 'hyper\.scales'"):
        bise.reweight(run, {"scales": 1.0})


def test_derivatives_at_a_changed_element():
    found = bise.derivatives(run_at(), {"scales[0]": 0.7}, wrt="scales[0]")["x"].sel(setting="scales[0]")
    slope = np.diff(means([0.699, 0.701]))[0] / 0.002
    assert abs(found.sel(statistic="derivative") - slope) < 4 * found.sel(statistic="mcse_derivative")


def test_explore_along_an_element(tmp_path):
    scales = np.geomspace(0.01, 1, 10)
    pool, study = bise.explore(run_at(), {"scales[0]": scales}, moment_match=False, progress_bar=False)
    assert len(pool) > 1
    assert_matches(study, "x", means(scales), within=0.05)
    bise.save(study, tmp_path / "study.nc")
    np.testing.assert_array_equal(stat(bise.load(tmp_path / "study.nc"), "x"), stat(study, "x"))


def test_a_site_given_as_a_setting_points_to_priors():
    with pytest.raises(bise.BiseError, match=r"priors=\{'x'"):
        bise.reweight(run_at(), {"x": dist.Normal()})


def test_var_names_takes_an_element():
    def vector():
        sample("v", dist.Normal(jnp.zeros(2)))
        sample("w", dist.Normal())

    result = bise.reweight(bise.Run.from_prior(vector), var_names=["v[1]"], probe=False)
    assert list(result["summary"].data_vars) == ["v"]
