"""Targets on which a warm start would be wrong in silence."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import bise_ppl as bise
from bise_ppl._faults import Fault
from tests import problems
from tests.routes.transport.targets import assert_mean, passed, transport


def two_modes(share, gap, width):
    numpyro.sample("rest", dist.Normal().expand([10]))
    components = dist.Normal(jnp.array([0.0, gap]), jnp.array([1.0, width]))
    numpyro.sample("x", dist.MixtureSameFamily(dist.Categorical(jnp.array([1 - share, share])), components))


def two_modes_run(share, gap, width):
    rng = np.random.default_rng(0)
    second = rng.uniform(size=(4, 1000)) < share
    draws = {
        "x": rng.normal(second * gap, np.where(second, width, 1)),
        "rest": rng.normal(size=(4, 1000, 10)),
    }
    settings = {"share": share, "gap": gap, "width": width}
    return bise.Run.from_draws(
        two_modes, {name: np.float32(value) for name, value in draws.items()}, settings
    )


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


def test_a_funnel_is_flagged():
    def centred(y, sigma):
        mu, tau = numpyro.sample("mu", dist.Normal(0, 5)), numpyro.sample("tau", dist.HalfCauchy(0.5))
        numpyro.sample(
            "y", dist.Normal(numpyro.sample("theta", dist.Normal(mu, tau).expand([8])), sigma), obs=y
        )

    made = transport(problems.Schools().run(), {"y": problems.Y, "sigma": problems.SIGMA}, model=centred)
    assert made.faults.keys() & {Fault.DIVERGENT, Fault.NOT_MIXED}


def tailed(power, wall):
    x = numpyro.sample("x", dist.ImproperUniform(dist.constraints.real, (), ()))
    numpyro.factor("tail", jnp.where(x > wall, -power * jnp.log1p(x**2), -jnp.inf))


def test_heavy_tails_and_walls_are_sampled_and_an_improper_target_is_flagged():
    run = problems.normal_run(shape=(4, 200))
    cauchy = passed(transport(run, {"power": 1.0, "wall": -np.inf}, model=tailed))["x"]
    assert_mean(np.abs(cauchy) > np.tan(0.45 * np.pi), 0.1, within=0.02)
    walled = passed(transport(run, {"power": 3.0, "wall": 0.0}, model=tailed))["x"]
    assert_mean(walled, 4 / (3 * np.pi), within=0.02)
    assert Fault.NOT_MIXED in transport(run, {"power": 0.2, "wall": -np.inf}, model=tailed).faults
