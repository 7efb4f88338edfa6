"""Models that call back into Python, as NUTS lets them."""

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import sample
from numpyro.contrib.control_flow import scan

import bise_ppl as bise
from problems import assert_matches, diagnostic
from tests.model.truths import location

Y = np.array([1.2, 0.4, 2.1])


def in_numpy(x):
    return jax.pure_callback(lambda x: np.asarray(2 * np.asarray(x)), jax.ShapeDtypeStruct((), x.dtype), x)


forward, backward = jax.custom_jvp(in_numpy), jax.custom_vjp(in_numpy)
forward.defjvp(lambda x, slope: (in_numpy(x[0]), in_numpy(x[0] * 0 + 1) * slope[0]))
backward.defvjp(lambda x: (in_numpy(x), None), lambda _, slope: (in_numpy(slope),))


def run_of(model, dtype=np.float32):
    return bise.Run.from_draws(model, {"x": location(Y).draws(dtype)[:2, :250, 0]})


@pytest.mark.parametrize(
    ("double", "dtype"), [(in_numpy, np.float32), (forward, np.float64), (backward, np.float32)]
)
def test_a_callback_with_no_vmap_method(double, dtype):
    def model(noise=1.0):
        sample("y", dist.Normal(double(sample("x", dist.Normal())) / 2, noise), obs=Y)

    run = run_of(model, dtype)
    result = bise.reweight(run, {"noise": 0.8}, probe=False)
    assert run.program.graph.opaque
    assert_matches(result, "x", location(Y, sd=0.8).mean[0], within=0.03)
    # The check of the draws takes the gradient at each of them.
    assert ("no gradient" in diagnostic(result, "note")) == (double is in_numpy)


def test_nothing_is_printed_for_each_draw(capsys):
    def model(noise=1.0):
        def step(x, y):
            jax.debug.print("at {}", x, ordered=True)
            jax.lax.cond(x > 0, lambda: jax.debug.callback(print, x), lambda: None)
            sample("y", dist.Normal(x, noise), obs=y)
            return x, None

        scan(step, sample("x", dist.Normal()), Y)

    run = run_of(model)
    assert_matches(
        bise.reweight(run, {"noise": 0.8}, probe=False), "x", location(Y, sd=0.8).mean[0], within=0.03
    )
    assert not run.program.graph.opaque
    assert not capsys.readouterr().out
