"""Every kind of change that weights cannot follow, each against a closed form."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from numpyro.infer.reparam import CircularReparam
from scipy import special, stats

import bise_ppl as bise
import problems
from bise_ppl._faults import Fault
from problems import assert_less
from problems.far_targets import assert_mean, passed, transport


def walk(y, step=0.3):
    level = numpyro.sample("level", dist.GaussianRandomWalk(step, len(y)))
    numpyro.sample("y", dist.Normal(level), obs=y)


def walk_posterior(y, step=0.3):
    days = np.arange(1, len(y) + 1)
    covariance = np.linalg.inv(np.linalg.inv(step**2 * np.minimum.outer(days, days)) + np.eye(len(y)))
    return covariance @ y, covariance


def test_a_long_walk_takes_one_more_day_in_few_gradients():
    rng = np.random.default_rng(0)
    y = np.cumsum(rng.normal(0, 0.05, 301)) + rng.normal(size=301)
    draws = rng.multivariate_normal(*walk_posterior(y[:-1], 0.05), (4, 500)).astype(np.float32)
    made = transport(bise.Run.from_draws(walk, {"level": draws}, {"y": y[:-1], "step": 0.05}), {"y": y})
    mean, covariance = walk_posterior(y, 0.05)
    days = [0, 150, 299, 300]
    assert_mean(passed(made)["level"][..., days], mean[days], within=0.01)
    assert_mean((passed(made)["level"] - mean)[..., days] ** 2, np.diag(covariance)[days], within=0.004)
    # The widths differ 40-fold, so a diagonal metric would need over 100 steps for each of 3,000 transitions.
    assert made.gradients < 150_000


def kitchen_sink(y, seen):
    """Against `before`: a wider support, a longer simplex, a new mask, a fixed site and three new sites."""
    numpyro.sample("x", dist.Normal(-1.0, 1.0))
    numpyro.sample("shares", dist.Dirichlet(jnp.array([1.0, 2.0, 3.0, 4.0])))
    numpyro.sample(
        "y", dist.Normal(numpyro.sample("fixed", dist.Normal()), 0.5).expand([3]), obs=y, obs_mask=seen
    )
    flat = numpyro.sample("flat", dist.ImproperUniform(dist.constraints.positive, (), ()))
    numpyro.sample("count", dist.Poisson(flat), obs=6)
    numpyro.sample("far", dist.Normal(3000.0, 20.0))
    numpyro.sample("angle", dist.VonMises(3.0, 1.0))


def before(y, seen):
    numpyro.sample("x", dist.HalfNormal())
    numpyro.sample("shares", dist.Dirichlet(jnp.ones(3)))
    numpyro.sample("dropped", dist.Normal())
    numpyro.sample(
        "y", dist.Normal(numpyro.sample("fixed", dist.Normal()), 0.5).expand([3]), obs=y, obs_mask=seen
    )


def test_sites_come_go_grow_and_are_fixed():
    rng, y = np.random.default_rng(0), np.array([0.3, 1.0, -0.4])
    draws = {"x": rng.exponential(size=(4, 200)), "shares": rng.dirichlet(np.ones(3), (4, 200))}
    draws |= {name: rng.normal(size=(4, 200)) for name in ("dropped", "fixed")}
    draws["y_unobserved"] = rng.normal(size=(4, 200, 3))
    draws = jax.tree.map(np.float32, draws)
    run = bise.Run.from_draws(before, draws, {"y": y, "seen": np.array([False, True, True])})
    model = handlers.reparam(handlers.condition(kitchen_sink, {"fixed": 2.0}), {"angle": CircularReparam()})
    made = passed(transport(run, {"y": y, "seen": np.array([True, True, False])}, ess=2000, model=model))
    assert set(made) == {"x", "shares", "y_unobserved", "flat", "far", "angle_unwrapped"}
    assert_mean(made["x"], -1, within=0.05)
    assert_mean(made["shares"], [0.1, 0.2, 0.3, 0.4], within=0.01)
    assert_mean(made["y_unobserved"][..., 2], 2, within=0.03)
    assert_mean(made["flat"], 7, within=0.15)
    assert_mean(made["far"], 3000, within=1)
    assert_mean(np.cos(made["angle_unwrapped"] - 3), special.i1(1) / special.i0(1), within=0.03)


def switched(y):
    mu = numpyro.sample("mu", dist.Normal(0.0, 2.0))
    with numpyro.plate("row", len(y)):
        numpyro.sample("y", dist.Normal(mu * numpyro.sample("on", dist.Bernoulli(0.6))), obs=y)


def test_a_discrete_site_is_summed_out_unless_the_run_holds_its_draws():
    y, rng = np.array([1.9, 0.1, 2.6, 1.4]), np.random.default_rng(0)
    draws = {"mu": np.float32(rng.normal(size=(4, 100)))}
    mu = np.linspace(-12, 12, 2001)
    mass = stats.norm.pdf(mu, 0, 2) * np.prod(
        0.6 * stats.norm.pdf(y, mu[:, None]) + 0.4 * stats.norm.pdf(y), 1
    )
    made = transport(bise.Run.from_draws(switched, draws, {"y": y[:2]}), {"y": y})
    assert_mean(passed(made)["mu"], mu @ mass / mass.sum(), within=0.04)
    sampled = bise.Run.from_draws(switched, draws | {"on": rng.integers(0, 2, (4, 100, 4))}, {"y": y})
    assert transport(sampled)[:2] == (None, {Fault.SAMPLED_DISCRETE: "'on'"})


def test_a_target_far_away_is_reached_and_the_seed_fixes_the_draws():
    run = problems.normal_run(size=(5,), shape=(4, 200))
    made, again, other = (transport(run, {"loc": 1000.0, "scale": 0.05}, seed=seed) for seed in (0, 0, 1))
    assert_mean(passed(made)["x"], 1000, within=0.003)
    assert_mean((passed(made)["x"] - 1000) ** 2, 0.05**2, within=3e-4)
    assert np.array_equal(made.run.draws["x"], again.run.draws["x"])
    assert not np.array_equal(made.run.draws["x"][:, :8], other.run.draws["x"][:, :8])
    assert made.run.source == "transport"
    assert not any(vars(made.run.health).values())


def test_error_bars_cover_over_seeds():
    run = problems.normal_run(size=(5,), shape=(4, 200))
    means = np.array(
        [passed(transport(run, {"loc": 4.0}, seed=seed))["x"].mean(axis=1) for seed in range(20)]
    )
    scores = (means.mean(axis=1) - 4) / (means.std(axis=1, ddof=1) / np.sqrt(means.shape[1]))
    assert_less(abs(scores.mean()), 4 / np.sqrt(scores.size))
    assert_less(abs(scores.std() - 1), 4 / np.sqrt(2 * scores.size))


def test_a_model_with_no_gradient_is_flagged():
    def model():
        x = numpyro.sample("x", dist.Normal())
        numpyro.factor("f", jax.pure_callback(np.cos, jax.ShapeDtypeStruct((), x.dtype), x))

    assert transport(problems.normal_run(shape=(4, 50)), model=model)[:2] == (None, {Fault.NO_GRADIENT: ""})


def test_a_target_that_cannot_be_is_flagged():
    run = problems.normal_run(size=(5,), shape=(4, 50))
    assert list(transport(run, {"scale": -1.0}).faults) == [Fault.INVALID]
    assert list(transport(run, {"loc": 1e300}).faults) == [Fault.IMPOSSIBLE]


def test_too_little_memory_is_refused_before_sampling():
    with pytest.raises(bise.BiseError, match="larger memory"):
        transport(problems.normal_run(size=(5,), shape=(4, 50)), memory=1e5)
