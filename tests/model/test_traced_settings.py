"""What the graph says of a traced setting: whether it is exact, and whether the density is smooth in it."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import deterministic, plate, sample
from numpyro.contrib.control_flow import cond, scan

from tests.model.densities import traced

X, COUNTS = np.array([0.1, 0.3, 0.7]), np.array([1, 0, 2])


def normal(mean, scale=1.0):
    sample("y", dist.Normal(mean, scale), obs=X)


def stepwise(carried):
    def step(last, y):
        sample("y", dist.Normal(last[0]), obs=y)
        return (carried(last[1]), last[2], last[2]), None

    return lambda x, s: scan(step, (x, 0.0, s), X)


def mixture(mean, df=3.0):
    with plate("row", 3):
        sample("y", dist.StudentT(df, mean * sample("z", dist.Bernoulli(0.5))), obs=X)


class Cut(dist.Normal):
    def log_prob(self, value):
        return super().log_prob(value) * (self.scale < X)


# Each takes a latent value and the setting.
SMOOTH = {
    "scale": lambda x, s: normal(x, 2 * s),
    "softplus": lambda x, s: normal(x**2, jax.nn.softplus(s) + jnp.exp(x * s)),
    "degrees of freedom": lambda x, s: sample("y", dist.StudentT(s, x), obs=X),
    "beta": lambda x, s: sample("y", dist.Beta(s, jnp.exp(x)), obs=X),
    "dispersion": lambda x, s: sample("y", dist.NegativeBinomial2(jnp.exp(x), s), obs=COUNTS),
    "logits": lambda x, s: sample("y", dist.Bernoulli(logits=x * s), obs=COUNTS % 2),
    "chances": lambda x, s: sample("y", dist.Categorical(jnp.array([s, 1, 1]) / (2 + s)), obs=COUNTS),
    "truncated": lambda x, s: sample("y", dist.TruncatedNormal(x, s, low=0.0), obs=X),
    "laplace scale": lambda x, s: sample("y", dist.Laplace(x, s), obs=X),
    "kernel": lambda x, s: sample("y", dist.MultivariateNormal(x, jnp.exp(-abs(X - X[:, None]) / s)), obs=X),
    "scan": stepwise(lambda value: value / 2),
    "summed out": lambda x, s: mixture(x, s),
    "unused": lambda x, s: (s > 0, normal(x, s)),
}
ROUGH = {
    "against a draw": lambda x, s: normal(1.0 * (x > s)),
    "hinge": lambda x, s: normal(x * jnp.maximum(X - s, 0)),
    "laplace location": lambda x, s: sample("y", dist.Laplace(x + s), obs=X),
    "bound": lambda x, s: sample("y", dist.Uniform(0, s), obs=X),
}
INEXACT = {
    "against data": lambda x, s: normal(x * (s <= X)),
    "floor": lambda x, s: normal(x * (s // 0.1)),
    "remainder": lambda x, s: normal(x * (X % s)),
    "to integer": lambda x, s: normal(x * jnp.asarray(10 * s).astype(int)),
    "index": lambda x, s: normal(x * jnp.searchsorted(X, s)),
    "to fewer bits": lambda x, s: normal(x * jnp.float16(s)),
    "cond": lambda x, s: cond(s > 0.3, normal, lambda x: normal(-x), x),
    "late in a scan": stepwise(jnp.round),
    "summed out": lambda x, s: mixture(x * (s <= X)),
    "own distribution": lambda x, s: sample("y", Cut(x, s), obs=X),
    "deterministic": lambda x, s: deterministic("count", (s <= X).sum()),
    "trials": lambda x, s: sample("y", dist.Binomial(s, logits=x), obs=COUNTS),
}


def verdicts(likelihood, value=0.5):
    def model(s):
        likelihood(sample("x", dist.Normal()), s)

    target = traced(model, {"x": X}, {"s": value}, inputs={"s": value})
    return target.is_exact_in(["s"]), target.is_smooth_in(["s"])


@pytest.mark.parametrize("name", SMOOTH)
def test_smooth(name):
    assert verdicts(SMOOTH[name]) == (True, True)


@pytest.mark.parametrize("name", ROUGH)
def test_exact_but_not_smooth(name):
    assert verdicts(ROUGH[name]) == (True, False)


@pytest.mark.parametrize("name", INEXACT)
def test_inexact(name):
    assert verdicts(INEXACT[name]) == (False, False)


def test_a_whole_number_is_exact_until_it_meets_integer_arithmetic():
    assert verdicts(lambda x, s: normal(x * s, s), 2) == (True, True)
    assert verdicts(lambda x, s: normal(x + 2 ** (s - 3)), 2) == (False, False)
    assert verdicts(lambda x, s: normal(x * jnp.asarray(X)[s]), 2) == (False, False)
