import jax
import jax.numpy as jnp
import numpy as np
import pytest

from bise_ppl._errors import BiseError
from bise_ppl.core import estimators

R, Q = np.array([0.5, 2.0, 4.0]), np.array([1.0, 0.5, 0.25])


@pytest.mark.parametrize(
    ("method", "weights"),
    [
        ("standard", [1 / 6, 2 / 3, 4 / 3]),
        ("normalized", [1 / 13, 4 / 13, 8 / 13]),
        ("balanced", [2 / 7, 4 / 7, 4 / 7]),
        ("normalized_balanced", [0.2, 0.4, 0.4]),
        ("mixture", [1 / 13, 4 / 13, 8 / 13]),
    ],
)
def test_weights_follow_the_equations(method, weights):
    np.testing.assert_allclose(
        np.exp(estimators.log_weights(method, np.log(R), np.log(Q))), weights, rtol=1e-14
    )


def test_weights_survive_ratios_and_balances_that_underflow():
    log_weights = estimators.normalized_balanced(np.log(R) - 1800, np.log(Q) - 3600)
    np.testing.assert_allclose(np.exp(log_weights), [0.2, 0.4, 0.4], rtol=1e-11)


def test_effective_size_is_that_of_proposition_1():
    kappa, counts = np.array([1.0, 3.0, 8.0]), np.array([10, 20, 30])
    size = estimators.log_effective_size(np.log(kappa), np.log(Q), np.log(counts))
    assert np.exp(size) == pytest.approx(27.5**2 / 40, rel=1e-14)


def test_no_balance_beats_the_inverse_of_kappa():
    rng = np.random.default_rng(0)
    log_kappa = rng.exponential(size=5)
    best = estimators.log_effective_size(log_kappa, -log_kappa)
    assert np.exp(best) == pytest.approx(np.exp(-log_kappa).sum())
    assert (estimators.log_effective_size(log_kappa, np.log(rng.uniform(size=(1000, 5)))) < best).all()


def test_infinite_kappa_adds_nothing_to_the_size():
    log_kappa = np.array([[np.log(2), np.inf], [np.inf, np.inf]])
    np.testing.assert_allclose(np.exp(estimators.log_effective_size(log_kappa, -log_kappa)), [0.5, 0])


def test_gradients_pass_through():
    def first_weight(log_ratio):
        return jnp.exp(estimators.normalized_balanced(log_ratio, jnp.log(Q)))[0]

    np.testing.assert_allclose(jax.jit(jax.grad(first_weight))(jnp.log(R)), [0.16, -0.08, -0.08], rtol=1e-5)


def test_unknown_method_suggests_the_nearest():
    with pytest.raises(BiseError, match="Did you mean 'normalized'"):
        estimators.check_method("normalised")
