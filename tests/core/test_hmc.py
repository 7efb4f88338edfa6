import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

from bise_ppl.core import fisher, hmc
from problems import assert_less

SHAPES = np.array([[0.7, 3.0]])
METRIC = fisher.Normal(
    np.zeros((1, 2)), np.array([[1.5, 0.5]]), np.array([[[0.6], [0.8]]]), np.array([[1.7]])
)
ROOTS = {
    "dense": hmc.root_of(METRIC),
    "low rank": hmc.LowRank(METRIC.scale, METRIC.basis[None], METRIC.widths[None] - 1, np.ones(1, int)),
}


@jax.jit
def log_gamma(points):
    """The logarithms of two gamma variables. They are skewed, so an error of either sign shows."""
    return SHAPES - jnp.exp(points), jnp.sum(SHAPES * points - jnp.exp(points), axis=-1)


class LogGamma:
    leapfrog = staticmethod(jax.jit(hmc.leapfrog, static_argnums=0))

    def at(self, points):
        gradients, log_density = log_gamma(points[0])
        return np.asarray(log_density)[None], np.asarray(gradients)[None]

    def integrate(self, root, num_steps, step_sizes, state, momentum):
        start = state.points, momentum, state.gradients, state.log_density
        one = jax.tree.map(lambda values: values[0], (root, num_steps, step_sizes, start))
        points, momentum, gradients, log_density = (
            np.asarray(x)[None] for x in self.leapfrog(log_gamma, *one)
        )
        return hmc.State(points, log_density, gradients), momentum


def exact_draws(rng):
    return np.log(rng.gamma(SHAPES, size=(1, 20_000, 2)))


def assert_mixed_and_exact(start, points):
    start, points = start[0], points[0].astype(float)
    assert_less(np.abs(np.corrcoef(start.T, points.T)[[0, 1], [2, 3]]), 0.1)
    error = np.sqrt(special.polygamma(1, SHAPES[0]) / len(points))
    assert_less(np.abs(points.mean(axis=0) - special.digamma(SHAPES[0])), 4 * error)
    assert_less(0.001, stats.kstest(stats.loggamma(SHAPES[0]).cdf(points), "uniform").pvalue)


@pytest.mark.parametrize("root", ROOTS)
def test_transitions_leave_the_target_as_it_is_where_many_are_rejected(root):
    rng, target = np.random.default_rng(0), LogGamma()
    start = exact_draws(rng)
    state, step_sizes, accepted = hmc.state_at(target, start), np.full((1, 20_000), 0.7), []
    for number in range(12):
        state, info = hmc.transition(target, ROOTS[root], state, np.array([number % 3 + 1]), step_sizes, rng)
        accepted.append(info.accepted)
    assert 0.4 < np.mean(accepted) < 0.9
    assert_mixed_and_exact(start, state.points)


def test_moves_leave_the_target_as_it_is():
    rng = np.random.default_rng(0)
    start = exact_draws(rng)
    points, moved = hmc.move(LogGamma(), fisher.of_points(start), start, 10, rng)
    assert moved > 0.99
    assert_mixed_and_exact(start, points)
