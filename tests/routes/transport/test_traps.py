"""Targets on which a warm start would be wrong in silence."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import bise_ppl as bise
import problems
from bise_ppl._faults import Fault
from problems.far_targets import assert_mean, centred, passed, transport, two_modes_run


@pytest.mark.parametrize(
    ("old", "new", "width"),
    [(0.5, 0.1, 1.0), (0.005, 0.7, 0.3), (1e-9, 0.3, 0.5)],
    ids=["even", "rare", "unseen"],
)
def test_separate_modes_get_their_new_shares(old, new, width):
    made = passed(transport(two_modes_run(old, 20.0, width), {"share": new}))
    assert_mean(made["x"] > 10, new, within=0.02)


def test_a_spike_is_flagged():
    assert transport(two_modes_run(1e-9, 1.0, 1e-4), {"share": 0.3}).faults == {Fault.SPIKE: "in 'x'"}


@pytest.mark.parametrize(("powers", "truth"), [({"prior": 1.25}, 8.921), ({"likelihood": 0.8}, 8.179)])
def test_a_second_mode_that_opens_nearby_is_found(powers, truth):
    assert_mean(passed(transport(problems.conflict_run(0), powers=powers))["mu"], truth, within=0.1)


def test_more_modes_than_chains_can_find_are_flagged():
    def signs():
        numpyro.sample(
            "y", dist.Normal(numpyro.sample("x", dist.Normal(0, 3).expand([6])) ** 2, 0.3), obs=4.0
        )

    faults = transport(problems.normal_run(2.0, 0.1, (6,), shape=(4, 200)), model=signs).faults
    assert faults.keys() & {Fault.UNKNOWN_SHARES, Fault.NOT_MIXED}


def test_a_funnel_is_flagged_with_the_advice_to_reparameterise():
    settings = {"y": problems.Y, "sigma": problems.SIGMA, "tau_scale": 0.5}
    faults = transport(problems.Schools().run(), settings, model=centred).faults
    assert faults
    assert all("reparameterise" in fault.remedy.lower() for fault in faults)


def tailed(power, wall):
    x = numpyro.sample("x", dist.ImproperUniform(dist.constraints.real, (), ()))
    numpyro.factor("tail", jnp.where(x > wall, -power * jnp.log1p(x**2), -jnp.inf))


def test_heavy_tails_and_walls_are_sampled_and_an_improper_target_is_flagged():
    run = problems.normal_run(shape=(4, 200))
    cauchy = passed(transport(run, {"power": 1.0, "wall": -np.inf}, model=tailed))["x"]
    assert_mean(np.abs(cauchy) > np.tan(0.45 * np.pi), 0.1, within=0.02)
    walled = passed(transport(run, {"power": 3.0, "wall": 0.0}, model=tailed))["x"]
    assert_mean(walled, 4 / (3 * np.pi), within=0.02)
    for power, seed in [(0.2, 0), (0.4, 2)]:
        improper = transport(run, {"power": power, "wall": -np.inf}, model=tailed, seed=seed)
        assert Fault.NOT_MIXED in improper.faults


def test_runs_that_each_hold_one_mode_give_both_their_shares():
    def model(share):
        x = numpyro.sample("x", dist.ImproperUniform(dist.constraints.real, (), (12,)))
        modes = dist.Normal(jnp.array([[500.0], [900.0]])).log_prob(x).sum(axis=1)
        numpyro.factor("modes", jnp.logaddexp(*(modes + jnp.log(jnp.array([1 - share, share])))))

    noise = np.random.default_rng(0).normal(size=(2, 4, 500, 12)).astype(np.float32)
    runs = [
        bise.Run.from_draws(model, {"x": 500 + 400 * at + noise[at]}, {"share": float(at)}) for at in (0, 1)
    ]
    result = bise.reweight(runs, {"share": 0.25}, transport=True)
    assert problems.diagnostic(result, "route") == "transport"
    problems.assert_matches(result, "x", 600, within=10)
