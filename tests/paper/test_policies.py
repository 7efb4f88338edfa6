"""Pytrees, trajectories, feedback, and θ that adapts."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import special, stats

from bise_ppl import estimate, estimate_array
from bise_ppl._errors import BiseError, UnreliableWarning

STEPS = 3


def controller(gain, state):
    return dist.Normal(-gain * state, 1.0)


def roll_out(rng, gains):
    """`s' = s + a` from `s ~ U(-2, 2)`. The payment is the mean square of the states that are acted on."""
    state, states, actions = rng.uniform(-2, 2, gains.shape), [], []
    for _ in range(STEPS):
        states.append(state)
        actions.append(rng.normal(-gains * state))
        state = state + actions[-1]
    states = np.stack(states, axis=-1)
    return states, np.stack(actions, axis=-1), (states**2).mean(-1)


def true_value(gain):
    variances = [4 / 3]
    for _ in range(STEPS - 1):
        variances.append((1 - gain) ** 2 * variances[-1] + 1)
    return np.mean(variances)


@pytest.fixture(scope="module")
def history():
    rng = np.random.default_rng(0)
    gains = rng.uniform(0, 1.5, 30_000)
    states, actions, payments = roll_out(rng, gains)
    return {"thetas": gains, "actions": actions, "payments": payments, "states": states}


def test_a_pytree_theta_and_a_trajectory_of_independent_steps():
    rng = np.random.default_rng(1)
    thetas = {"loc": rng.uniform(-0.3, 0.3, 500), "spread": (rng.uniform(1, 1.2, 500),)}
    loc, scale = thetas["loc"][:, None], thetas["spread"][0][:, None]
    actions = rng.normal(loc, scale, (500, 4))
    r = (stats.norm.pdf(actions, 0.1) / stats.norm.pdf(actions, loc, scale)).prod(1)
    x = np.linspace(-15, 15, 301)
    kappa = (0.1 * (stats.norm.pdf(x, 0.1) ** 2 / stats.norm.pdf(x, loc, scale)).sum(1)) ** 4
    as_list = [jax.tree.map(lambda leaf, i=i: leaf[i], thetas) for i in range(500)]
    for given in (thetas, as_list):
        result = estimate(
            lambda theta: dist.Normal(theta["loc"], theta["spread"][0]),
            {"loc": [0.0, 0.1], "spread": ([1.0, 1.0],)},
            given,
            actions,
            actions.max(1),
        ).isel(theta=1)
        assert result["estimate"].item() == pytest.approx((r / kappa) @ actions.max(1) / (r / kappa).sum())
        assert result["ess"].item() == pytest.approx((1 / kappa).sum())


def test_feedback_is_unbiased_where_a_balance_from_its_own_states_is_not(history):
    result = estimate(controller, 0.8, **history, method="balanced")
    assert abs(result["estimate"] - true_value(0.8)) < 4 * result["mcse"] < 0.05

    gains, states, actions = history["thetas"][:, None], history["states"], history["actions"]
    r = (stats.norm.pdf(actions, -0.8 * states) / stats.norm.pdf(actions, -gains * states)).prod(1)
    own = np.exp(-(((0.8 - gains) * states) ** 2).sum(1))
    assert abs((r * own) @ history["payments"] / own.sum() - true_value(0.8)) > 8 * result["mcse"]


def test_a_trajectorys_balance_ignores_its_own_states():
    rng = np.random.default_rng(2)
    gains = np.array([0.5, 0.9, 0.6, 0.3, 1.0, 0.4])
    states, actions, _ = roll_out(rng, gains)

    @jax.jit
    def balances(states):
        weights = estimate_array(controller, 0.8, gains, actions, np.eye(6), states=states).estimate
        own, target = (controller(gain, states).log_prob(actions).sum(1) for gain in (gains[:, None], 0.8))
        return weights * jnp.exp(own - target)

    before, after = (
        np.array(balances(states)),
        np.array(balances(states * np.array([2, 1, 1, 1, 1, 1])[:, None])),
    )
    assert after[0] / after[2] == pytest.approx(before[0] / before[2], rel=1e-4)
    assert after[1] / after[3] != pytest.approx(before[1] / before[3], rel=1e-2)


def test_feedback_takes_the_users_balance(history):
    result = estimate(controller, 0.8, **history, balance=lambda a, b: jnp.exp(-8 * (a - b) ** 2))
    gains, states, actions = history["thetas"], history["states"], history["actions"]
    r = (stats.norm.pdf(actions, -0.8 * states) / stats.norm.pdf(actions, -gains[:, None] * states)).prod(1)
    weights = r * np.exp(-8 * (0.8 - gains) ** 2)
    assert result["estimate"].item() == pytest.approx(
        weights @ history["payments"] / weights.sum(), rel=1e-10
    )


def test_the_gradient_of_a_feedback_policy(history):
    blocks = jax.tree.map(lambda x: x.reshape(15, -1, *x.shape[1:]), history)
    slope = jax.grad(lambda gain, block: estimate_array(controller, gain, **block).estimate)
    slopes = np.asarray(jax.jit(jax.vmap(slope, (None, 0)))(0.6, blocks))
    truth = (true_value(0.6 + 1e-6) - true_value(0.6 - 1e-6)) / 2e-6
    assert abs(slopes.mean() - truth) < 4 * slopes.std(ddof=1) / np.sqrt(15) < 0.25 * abs(truth)


def test_feedback_error_bars_cover():
    rng = np.random.default_rng(6)
    gains = rng.uniform(-0.5, 2, (1000, 1000))

    def one(log):
        gains, states, actions, payments = log
        return estimate_array(controller, 1.6, gains, actions, payments, states=states)

    result = jax.lax.map(one, (gains, *roll_out(rng, gains)))
    assert 0.89 < np.mean(abs(result.estimate - true_value(1.6)) < 1.96 * result.mcse) < 0.98


def test_discrete_episodes_of_unequal_length():
    rng = np.random.default_rng(3)
    logits = rng.choice([-1.0, 0.0, 1.0], 20_000)
    tosses = rng.uniform(size=(20_000, 4)) < special.expit(logits)[:, None]
    alive = np.cumsum(tosses, axis=1) - tosses == 0
    result = estimate(
        lambda logit, state: dist.Bernoulli(logits=logit).mask(state["alive"]),
        0.5,
        logits,
        np.where(alive, tosses, -1),
        alive.sum(1),
        states={"alive": alive},
        method="mixture",
    )
    assert abs(result["estimate"] - (special.expit(-0.5) ** np.arange(4)).sum()) < 4 * result["mcse"] < 0.03


def test_a_rare_state_that_the_sources_do_not_cover_is_flagged():
    states = np.zeros((1000, 1))
    states[500] = 1
    actions = np.random.default_rng(4).uniform(size=(1000, 1))
    with pytest.warns(UnreliableWarning, match="unbounded"):
        estimate(
            lambda t, s: dist.Uniform(0, 1 + t * s), 1.0, np.zeros(1000), actions, actions, states=states
        )


def test_estimates_converge_when_theta_adapts():
    """Each θ_i follows the last action, so sources and payments are dependent."""
    rng = np.random.default_rng(5)
    thetas, actions = np.zeros((2, 4000, 200))
    for i in range(4000):
        thetas[i] = np.clip(actions[i - 1], -3, 3)
        actions[i] = rng.normal(thetas[i])

    def errors(count):
        run = jax.vmap(lambda t, a: estimate_array(dist.Normal, 0.5, t, a, a > 0).estimate, 1)
        return np.asarray(jax.jit(run)(thetas[:count], actions[:count])) - special.ndtr(0.5)

    early, late = errors(250), errors(4000)
    assert abs(late.mean()) < 4 * late.std() / np.sqrt(200) < 0.005
    assert np.sqrt((late**2).mean()) < np.sqrt((early**2).mean()) / 3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"states": np.zeros((30_000, STEPS + 1))}, "Leave out a final state"),
        ({"family": lambda gain: None}, r"`family\(theta, state\)`"),
        ({"family": lambda gain, state: controller(gain, float(state))}, "able to trace"),
        ({"thetas": {"a": np.zeros(30_000), "b": np.zeros(3)}}, r"`thetas\['b'\]` has shape"),
        ({"thetas": dict.fromkeys("ab", np.zeros(30_000)), "theta": {"a": 0, "b": [0, 1]}}, "different grid"),
    ],
)
def test_bad_input_is_refused(history, change, message):
    with pytest.raises(BiseError, match=message):
        estimate(**{"family": controller, "theta": 0.8} | history | change)
