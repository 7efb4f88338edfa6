"""A trace leaves the user's arrays as JAX would otherwise see them."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.control_flow import scan

import bise_ppl as bise
from tests.model.densities import log_density, traced

WAYS = {
    "plain": lambda data: lambda x: x * data,
    "jit": lambda data: jax.jit(lambda x: x * data),
    "scan": lambda data: lambda x: scan(lambda *_: (None, x * data), None, None, length=1)[1],
}


@pytest.mark.parametrize("name", WAYS)
@pytest.mark.parametrize("shape", [(), (3,)])
def test_float64_does_not_reach_the_users_next_computation(name, shape):
    data, draws = np.full(shape, 2.0), {"x": np.zeros(4)}
    times = WAYS[name](data)

    def model():
        numpyro.factor("tilt", times(numpyro.sample("x", dist.Normal())))

    held = traced(model, draws)
    assert np.isfinite(log_density(model, draws)).all()
    assert (jnp.ones(()) * data).dtype == np.float32
    assert np.all(times(jnp.ones(())) == 2)
    assert held.graph.x64


def test_nor_does_that_of_an_estimate():
    scale = np.ones(2)
    actions = np.random.default_rng(0).normal(size=(200, 2))
    bise.estimate(lambda theta: dist.Normal(theta * scale, scale), 0.0, np.zeros(200), actions, actions[:, 0])
    assert (jnp.ones(()) * scale).dtype == np.float32


def test_a_change_to_an_array_is_seen_while_a_graph_of_it_lives():
    data = np.ones(3)
    held = bise.Run.from_prior(lambda: numpyro.sample("x", dist.Normal(jnp.zeros(()) + data)), num_draws=10)
    data[:] = 2
    assert jax.jit(lambda x: x * data)(1.0).tolist() == [2, 2, 2]
    assert held.size == 10


def test_tracing_one_of_our_own_float64_graphs_clears_no_cache(monkeypatch):
    def model(loc):
        numpyro.deterministic("effect", loc + numpyro.sample("x", dist.Normal()))

    cleared = []
    monkeypatch.setattr("jax._src.util.clear_all_caches", lambda: cleared.append(True))
    run = bise.Run.from_draws(model, {"x": np.random.default_rng(0).normal(size=(4, 500))}, {"loc": 1.0})
    assert bise.expect(run, lambda draw: draw["effect"] ** 2, probe=False)["diagnostics"]["reliable"]
    assert not cleared
