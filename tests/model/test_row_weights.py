"""A weight on each row's log likelihood, against SciPy's densities."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro import factor, handlers, plate, sample
from numpyro.contrib.control_flow import scan
from scipy.stats import norm

from bise_ppl import BiseError
from bise_ppl._jaxpr.versions import enable_x64
from bise_ppl._model import coverage
from tests.model.densities import MEMORY, assert_close, log_density, traced

Y, W, X = np.array([1.2, 0.4, 2.1, 1.6]), np.array([2.0, 0.0, 0.5, 1.0]), np.linspace(-1, 2, 5)
KEEP = np.array([True, True, False, True])


def in_plate(x, y):
    with plate("row", 4):
        sample("y", dist.Normal(x), obs=y)


def in_scan(x, y, reverse=False):
    scan(lambda _, row: (None, sample("y", dist.Normal(x), obs=row)), None, y, reverse=reverse)


LIKELIHOODS = {
    "plate": (in_plate, 1),
    "broadcast": (lambda x, y: sample("y", dist.Normal(x), obs=y), 1),
    "event": (lambda x, y: sample("y", dist.Normal(x).expand([4]).to_event(1), obs=y), 1),
    "scan": (in_scan, 1),
    "reverse scan": (lambda x, y: in_scan(x, y, True), 1),
    "factor": (lambda x, y: factor("y", dist.Normal(x).log_prob(y)), 1),
    "mask": (handlers.mask(in_plate, KEEP), KEEP),
    "scale": (handlers.scale(in_plate, 3.0), 3),
}


def model(y=Y, likelihood=in_plate):
    likelihood(sample("x", dist.Normal()), y)


@pytest.mark.parametrize("name", LIKELIHOODS)
def test_weights_multiply_rows_and_zero_removes_even_a_nan(name):
    likelihood, own = LIKELIHOODS[name]
    settings = {"y": np.where(W > 0, Y, np.nan), "likelihood": likelihood}
    truth = norm.logpdf(X) + norm.logpdf(Y, X[:, None]) @ (W * own)
    assert_close(log_density(model, {"x": X}, settings, row_weights={"y": W}), truth)


def test_a_removed_row_leaves_the_gradient_finite():
    target = traced(model, {"x": X}, {"y": np.where(W > 0, Y, np.nan)}, row_weights={"y": pd.Series(W)})
    with enable_x64(True):
        slope = jax.grad(lambda x: target.graph.call({"x": x}, [("term", "y")])["term", "y"].sum())(0.5)
    assert_close(slope, W @ (Y - 0.5))


@pytest.mark.parametrize(("given", "full"), [([2.0, 0], [[2.0], [0]]), (W.reshape(2, 2),) * 2, (3, 3)])
def test_rows_of_several_elements(given, full):
    def pairs(x, y):
        sample("y", dist.Normal(x).expand([2, 2]).to_event(1), obs=y.reshape(2, 2))

    truth = norm.logpdf(X) + norm.logpdf(Y, X[:, None]) @ np.broadcast_to(full, (2, 2)).ravel()
    assert_close(log_density(model, {"x": X}, {"likelihood": pairs}, row_weights={"y": given}), truth)


def test_only_a_removed_row_may_have_an_invalid_parameter():
    def coins(x, y):
        sample("y", dist.Bernoulli(np.array([0.5, 1.5, 0.5, 0.5]), validate_args=False), obs=np.ones(4))

    at = {"x": X}, {"likelihood": coins}
    assert_close(log_density(model, *at, row_weights={"y": W}), norm.logpdf(X) + W.sum() * np.log(0.5))
    assert np.isneginf(log_density(model, *at, row_weights={"y": W + 1})).all()


def test_other_weights_share_the_compiled_code():
    first, second = (traced(model, {"x": X}, row_weights={"y": w}).graph for w in (W, np.ones(4)))
    assert first.ids["term", "y"] != second.ids["term", "y"]
    assert first.slice((("term", "y"),)).structure == second.slice((("term", "y"),)).structure


def ceiling():
    sample("y", dist.Uniform(0, sample("top", dist.Uniform(0, 8))), obs=Y)


@pytest.mark.parametrize(
    ("change", "powers", "wider"),
    [
        ({"row_weights": {"y": KEEP}}, {}, [True]),
        ({"row_weights": {"y": W}}, {}, []),
        ({"powers": {"y[2]": 0}}, {}, [True]),
        ({"powers": {"likelihood": 0}}, {}, [True]),
        ({}, {"y": np.array([0.5, 0])}, [False, True]),
    ],
)
def test_removing_the_row_that_sets_a_bound_widens_the_support(change, powers, wider):
    draws = {"top": 2.1 + np.random.default_rng(0).exponential(size=64)}
    run = traced(ceiling, draws)
    flags = coverage.widened(traced(ceiling, draws, **change), run, run.graph, draws, MEMORY, {}, powers)
    assert list(flags.get("y", [])) == wider


@pytest.mark.parametrize(
    ("change", "rows"), [({"row_weights": {"y": KEEP}}, 3), ({"powers": {"likelihood": 0}}, 0)]
)
def test_a_removed_row_sets_no_bound(change, rows):
    assert_close(log_density(ceiling, {"top": np.array([1.8])}, **change), -np.log(8) - rows * np.log(1.8))


def test_rows_can_be_weighed_where_discrete_sites_are_summed_out():
    def mixture(x, y):
        with plate("row", 4):
            sample("y", dist.Normal(x * sample("z", dist.Bernoulli(0.3))), obs=y)

    at = {"x": X}, {"likelihood": mixture}
    rows = np.log(0.7 * norm.pdf(Y) + 0.3 * norm.pdf(Y, X[:, None]))
    assert_close(log_density(model, *at, row_weights={"y": KEEP}), norm.logpdf(X) + rows @ KEEP)
    assert_close(log_density(model, *at, row_weights={"y": W}), norm.logpdf(X) + rows @ W)

    def one_switch(x, y):
        z = sample("z", dist.Bernoulli(0.3))
        with plate("row", 4):
            sample("y", dist.Normal(x * z), obs=y)

    with pytest.raises(BiseError, match="can only keep or drop"):
        traced(model, {"x": X}, {"likelihood": one_switch}, row_weights={"y": W})


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({"y": W[:3]}, r"have shape \(3,\), but its rows need \(4,\)"),
        ({"y": W[:, None]}, r"have shape \(4, 1\)"),
        ({"y": W - 1}, "2 are negative, NaN or infinite"),
        ({"y": [1, np.nan, 1, np.inf]}, "2 are negative, NaN or infinite"),
        ({"y": [[1], [1, 2]]}, "must be an array of numbers"),
        ({"y": None}, "NaN"),
        ({"x": 1.0}, "'x' is not observed"),
        ({"Y": W}, "Did you mean 'y'"),
    ],
)
def test_bad_weights_are_refused(weights, message):
    with pytest.raises(BiseError, match=message):
        traced(model, {"x": X}, row_weights=weights)


def test_values_that_are_drawn_jointly_are_one_row():
    def joint(x, y):
        sample("y", dist.MultivariateNormal(x * jnp.ones(4), jnp.eye(4)), obs=y)

    with pytest.raises(BiseError, match="jointly, and those make one row"):
        traced(model, {"x": X}, {"likelihood": joint}, row_weights={"y": W})
