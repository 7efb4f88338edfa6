"""Which jobs NumPy runs, and that the choice does not show in what they give."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from jax import lax
from jax.scipy.special import gammaln
from numpyro.contrib.control_flow import scan

import bise_ppl as bise
from bise_ppl._jaxpr import compiled, haste
from bise_ppl._jaxpr.graph import Graph
from bise_ppl._jaxpr.interpreter import elementwise
from bise_ppl._model.potential import Potential
from tests.problems import assert_matches, diagnostic, fit

OUT, X = ("out", ""), np.linspace(1, 2, 7, dtype="float32")


@pytest.fixture
def compilations(caplog):
    """Counts what has been compiled since it was last called."""

    def count():
        found = caplog.text.count("Finished XLA compilation")
        caplog.clear()
        return found

    compiled._executables.clear()
    with jax.log_compiles():
        yield count


def evaluate(function, draws=10):
    graph = Graph(lambda inputs: {OUT: function(inputs["x"])}, {"x": X}, False)
    return compiled.evaluate(graph, [OUT], {"x": np.broadcast_to(X, (draws, 7))})[OUT]


def test_a_job_is_compiled_once_it_is_long_or_will_be_repeated(compilations):
    np.testing.assert_allclose(evaluate(jnp.log)[-1], np.log(X), 1e-6)
    assert compilations() == 0
    evaluate(lambda x: jnp.log(x[:, None] + x).sum(), draws=2_000_000)
    assert compilations() == 1
    with haste.repeating(10_000):
        evaluate(jnp.log)
    assert compilations() == 1
    with haste.by_xla():
        evaluate(jnp.sin)
    assert compilations() == 1
    evaluate(jnp.cos)
    assert compilations() == 0


@pytest.mark.parametrize(
    ("function", "count"),
    [
        (lambda x: x * jnp.floor(jnp.log(X)), 1),
        (lambda x: lax.scan(lambda c, each: (c + (jnp.exp(each) > 3), None), x, X)[0], 1),
        (lambda x: x * jnp.floor(jnp.sqrt(X)) * jnp.log(X), 0),
        (lambda x: jnp.floor(jnp.log(x)), 0),
        (gammaln, 1),
    ],
)
def test_xla_keeps_what_its_last_digits_decide(function, count, compilations):
    evaluate(function)
    assert compilations() == count


def test_a_run_is_not_blamed_for_the_error_of_a_special_function():
    """In JAX 0.7 each of these constants is 1e-4 off."""

    def model(y, df):
        numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal()), 1.0), obs=y)
        numpyro.factor("constant", gammaln(df + 0.5) - gammaln(df) - jnp.log(df) / 2)

    mcmc = fit(model, np.zeros(3), np.full(500, 300.0), draws=100, warmup=100)
    assert not bise.Run.from_mcmc(mcmc).health.mismatched


def test_a_wrong_rule_would_not_pass_in_silence(mcmc, compilations, monkeypatch):
    monkeypatch.setitem(elementwise.RULES, "log1p", lambda _: np.expm1)
    try:
        assert bise.Run.from_mcmc(mcmc).health.mismatched
    finally:
        compiled._executables.clear()


@pytest.mark.parametrize("seeded", [False, True])
def test_transport_copes_with_the_unused_key_of_a_scan(seeded):
    def series(y):
        mu = numpyro.sample("mu", dist.Normal())
        scan(lambda _, each: (None, numpyro.sample("y", dist.Normal(mu), obs=each)), None, y)

    key, draws = jax.random.key(1), np.random.default_rng(0).normal(0, 0.5, (4, 1000))
    model = (lambda y: numpyro.handlers.seed(series, key)(y)) if seeded else series
    run = bise.Run.from_draws(model, {"mu": draws}, {"y": np.zeros(3)})
    assert_matches(bise.reweight(run, {"y": np.full(3, 20.0)}, transport="always"), "mu", 15.0, within=0.03)


def test_a_small_transport_compiles_nothing_and_repeats_exactly(compilations, monkeypatch):
    def model(y):
        numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal(0.0, 1.0)), 1.0), obs=y)

    def ask():
        return bise.reweight(run, {"y": np.full(3, 20.0)}, transport="always")

    run = bise.Run.from_draws(
        model, {"mu": np.random.default_rng(0).normal(0, 0.5, (4, 1000))}, {"y": np.zeros(3)}
    )
    compilations()
    first = ask()
    assert (diagnostic(first, "route"), compilations()) == ("transport", 0)
    assert_matches(first, "mu", 15.0, within=0.03)

    # The same job in which NumPy is given up half way, which leaves the compiled kernel behind.
    with monkeypatch.context() as patch:
        patch.setattr(Potential, "_is_numpy_sooner", lambda _, gradients: not 2000 < gradients < 15_000)
        assert_matches(ask(), "mu", 15.0, within=0.03)
    assert compilations() == 1
    assert ask()["summary"].identical(first["summary"])
