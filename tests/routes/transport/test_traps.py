"""Targets on which a warm start would be wrong in silence."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import bise_ppl as bise
import problems
from bise_ppl._faults import Fault
from bise_ppl._routes.transport import sampler
from problems.far_targets import assert_mean, centred, passed, transport, two_modes_run


@pytest.mark.parametrize(
    ("old", "new", "width"),
    [(0.5, 0.1, 1.0), (0.005, 0.7, 0.3), (1e-9, 0.3, 0.5)],
    ids=["even", "rare", "unseen"],
)
def test_separate_modes_get_their_new_shares(old, new, width):
    made = passed(transport(two_modes_run(old, 20.0, width), {"share": new}))
    assert_mean(made["x"] > 10, new, within=0.02)


@pytest.mark.parametrize("place", [0.0, 1.0])
def test_a_spike_is_flagged(place):
    assert transport(two_modes_run(1e-9, place, 1e-4), {"share": 0.3}).faults == {Fault.SPIKE: "in 'x'"}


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


def test_a_centred_hierarchy_is_sampled_down_into_its_neck():
    """Half of the mass has a scale under 0.5, against errors of 9 to 18."""
    settings, truth = {"y": problems.Y, "sigma": problems.SIGMA, "tau_scale": 0.5}, problems.Schools(0.5)
    made = transport(problems.Schools().run(), settings, model=centred)
    draws = passed(made)
    assert_mean(draws["mu"], truth.mean["mu"], within=0.15)
    assert_mean(draws["tau"], truth.mean["tau"], within=0.08)
    assert made.gradients < 50_000


def test_a_neck_that_holds_little_mass_gets_its_share():
    """The neck has 1% of the mass, and lies 4 to 20 sds from the bulk."""
    y = np.array([0.4, -0.4, 1.9, 0.3, -1.6, 1.1, 3.8, 2.8])

    def model(sd):
        tau = jnp.exp(numpyro.sample("log_tau", dist.Normal(1.0, sd)))
        numpyro.sample("y", dist.Normal(numpyro.sample("theta", dist.Normal(0, tau).expand([8]))), obs=y)

    grid = np.linspace(-14, 5, 1901)
    mass = stats.norm.pdf(grid, 1, 3) * stats.norm.pdf(y[:, None], 0, np.hypot(1, np.exp(grid))).prod(axis=0)
    made = transport(problems.normal_run(shape=(4, 200)), {"sd": 3.0}, model=model, ess=8000)
    assert_mean(passed(made)["log_tau"] < -1, mass[grid < -1].sum() / mass.sum(), within=0.002)


def by_factor():
    log_tau = numpyro.sample("log_tau", dist.Normal(0.0, 3.0))
    x = numpyro.sample("x", dist.ImproperUniform(dist.constraints.real, (), (9,)))
    numpyro.factor("hierarchy", dist.Normal(0.0, jnp.exp(log_tau)).log_prob(x))


def test_neals_funnel_is_sampled_when_it_is_written_as_a_factor():
    made = transport(problems.normal_run(size=(9,), shape=(4, 200)), model=by_factor)
    assert_mean(passed(made)["log_tau"] < -6, stats.norm.cdf(-2), within=0.005)
    assert made.gradients < 100_000


def test_a_funnel_that_cannot_be_widened_is_flagged(monkeypatch):
    monkeypatch.setattr(sampler, "_MOST_WIDENED", 0)
    made = transport(problems.normal_run(size=(9,), shape=(4, 200)), model=by_factor)
    assert made.faults == {Fault.FUNNEL: "along 'log_tau'"}


def test_the_light_neck_of_a_random_walk_gets_its_share():
    y, grid = np.array([0.3, 1.9, 0.4, 2.6, 3.1, 0.2, -1.5, 0.6, -2.0, 0.1]), np.linspace(-14, 5, 1901)
    walk = np.minimum.outer(np.arange(1, 11), np.arange(1, 11))
    variances, axes = np.linalg.eigh(walk)
    sd = np.sqrt(1 + np.exp(2 * grid) * variances[:, None])
    mass = stats.norm.pdf(grid, 1, 3) * stats.norm.pdf((y @ axes)[:, None], 0, sd).prod(axis=0)

    def model():
        tau = jnp.exp(numpyro.sample("log_tau", dist.Normal(1.0, 3.0)))
        numpyro.sample("y", dist.Normal(numpyro.sample("level", dist.GaussianRandomWalk(tau, 10))), obs=y)

    share = mass[grid < -3].sum() / mass.sum()
    assert 0.005 < share < 0.05
    made = transport(problems.normal_run(shape=(4, 200)), model=model)
    assert_mean(passed(made)["log_tau"] < -3, share, within=share / 5)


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


def test_a_beta_hierarchy_is_not_drawn_to_the_noise_at_a_huge_concentration():
    counts = np.array([3.0, 5, 2, 6, 4, 3])

    def model():
        kappa = numpyro.sample("kappa", dist.LogNormal(2.0, 1.5))
        rates = numpyro.sample("rates", dist.Beta(0.2 * kappa, 0.8 * kappa).expand([6]))
        numpyro.sample("counts", dist.Binomial(20, rates), obs=counts)

    grid = np.linspace(-5, 10, 1501)
    likelihood = stats.betabinom.pmf(counts[:, None], 20, 0.2 * np.exp(grid), 0.8 * np.exp(grid)).prod(axis=0)
    mass, rng = stats.norm.pdf(grid, 2, 1.5) * likelihood, np.random.default_rng(0)
    kappa = np.exp(rng.choice(grid, (4, 200, 1), p=mass / mass.sum()))
    draws = {"kappa": kappa[..., 0], "rates": rng.beta(0.2 * kappa + counts, 0.8 * kappa + 20 - counts)}
    run = bise.Run.from_draws(model, {name: np.float32(value) for name, value in draws.items()}, check=False)
    for seed in range(3):
        assert_mean(np.log(passed(transport(run, seed=seed))["kappa"]), mass @ grid / mass.sum(), within=0.05)
