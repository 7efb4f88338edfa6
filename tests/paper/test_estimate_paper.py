"""The paper's claims, by simulation."""

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy.special import ndtr

from bise_ppl import estimate_array


def repeats(theta, thetas, count, payment, **options):
    """The results of `count` independent experiments at the same θ_i."""
    actions = np.random.default_rng(0).normal(thetas, size=(count, len(thetas)))

    def one(actions):
        return estimate_array(dist.Normal, theta, thetas, actions, payment(actions), **options)

    return jax.tree.map(lambda x: np.asarray(x, float), jax.jit(jax.vmap(one))(actions))


def assert_mean(values, truth, tolerance):
    assert abs(values.mean() - truth) < 4 * values.std() / np.sqrt(len(values)) < tolerance


def positive(actions):
    return actions > 0


@pytest.mark.parametrize(
    "options",
    [
        {"method": "standard", "baseline": 0.3},
        {"method": "balanced", "baseline": -0.5},
        {"method": "balanced", "balance": lambda a, b: 1 / (1 + abs(a - b))},
    ],
)
def test_the_unnormalized_estimators_are_unbiased_and_within_the_bound(options):
    result = repeats(0.5, np.array([-0.5, 0.0, 1.5]), 200_000, positive, payment_bound=1, **options)
    assert_mean(result.estimate, ndtr(0.5), 0.01)
    assert np.mean((result.estimate - ndtr(0.5)) ** 2) < result.mse_bound[0]


def test_normalizing_brings_a_bias():
    result = repeats(0.5, np.array([-0.5, -0.5, 0.0]), 200_000, positive)
    assert result.estimate.mean() < ndtr(0.5) - 0.05


def test_section_5_has_the_exact_error_and_nears_the_bound():
    theta, thetas = 0.6, np.array([-0.5, -0.3, -0.1])
    kappa = np.exp((theta - thetas) ** 2)
    exact = (kappa * ndtr(2 * theta - thetas) - ndtr(theta) ** 2) @ kappa**-2 / (1 / kappa).sum() ** 2
    result = repeats(theta, thetas, 400_000, positive, method="balanced", payment_bound=1)
    assert_mean((result.estimate - ndtr(theta)) ** 2, exact, 0.05 * exact)
    assert (kappa - 2) @ kappa**-2 / (1 / kappa).sum() ** 2 < exact < result.mse_bound[0]


def test_section_5_is_tight_as_kappa_grows_and_eq_14_can_fail():
    """One sample's error, by quadrature: a simulation cannot reach the tail that carries it."""
    actions = np.arange(-12, 16, 0.002) + 0.001

    @jax.jit
    @jax.vmap
    def one(theta, theta_i, action):
        return estimate_array(
            dist.Normal,
            theta,
            theta_i[None],
            action[None],
            action[None] > 0,
            method="balanced",
            payment_bound=1,
        )

    def error_and_bound(theta, theta_i):
        result = one(*np.broadcast_arrays(theta, theta_i, actions))
        mass = 0.002 * np.exp(-((actions - theta_i) ** 2) / 2) / np.sqrt(2 * np.pi)
        return mass @ (np.asarray(result.estimate, float) - ndtr(theta)) ** 2, float(result.mse_bound[0])

    error, bound = error_and_bound(1.5, -1.5)
    assert 0.999 < error / bound < 1
    error, kappa = error_and_bound(0.1, -3.0)
    assert error < kappa - 2


@pytest.mark.parametrize("method", ["balanced", "normalized_balanced"])
def test_the_standard_error_is_the_spread_over_repeats(method):
    result = repeats(0.5, np.linspace(-3, 3, 1000), 2000, positive, method=method, baseline=-1.0)
    assert_mean((result.estimate - ndtr(0.5)) ** 2, np.mean(result.mcse**2), 0.15 * np.mean(result.mcse**2))


def test_section_6_ranks_the_estimators():
    rng = np.random.default_rng(0)
    grid, odd = np.linspace(-10 * np.pi, 10 * np.pi, 200), np.array([[1], [3], [5], [7]])
    truth = (4 / (odd * np.pi) * np.sin(odd * grid) * np.exp(-(odd**2) / 2)).sum(0)
    thetas = rng.uniform(-10 * np.pi, 10 * np.pi, (10, 1000))
    actions = rng.normal(thetas)

    def error(method):
        run = jax.vmap(lambda *data: estimate_array(dist.Normal, grid, *data, method=method).estimate)
        values = np.asarray(jax.jit(run)(thetas, actions, np.sign(np.sin(actions))))
        return np.sqrt(((values - truth) ** 2).mean(1)).mean()

    errors = [error(m) for m in ("standard", "normalized", "balanced", "normalized_balanced", "mixture")]
    assert errors[0] > errors[1] > max(errors[2:4])
    # From an independent NumPy computation, with other random numbers.
    assert errors[1:] == pytest.approx([0.258, 0.167, 0.166, 0.095], rel=0.15)
