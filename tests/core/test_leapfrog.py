import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

from bise_ppl.core import leapfrog
from problems import assert_less

SHAPES = np.array([0.7, 3.0])
BASIS, SCALE, WIDTH = np.array([[0.6], [0.8]]), np.array([1.5, 0.5]), 1.7
ROOTS = {
    "dense": leapfrog.root_of(SCALE, BASIS, np.array([WIDTH])),
    "low rank": leapfrog.LowRank(SCALE, BASIS[None], np.array([[WIDTH - 1]]), 1),
}


def log_gamma(at_an_end, points, others):
    return SHAPES - jnp.exp(points), jnp.where(at_an_end, SHAPES * points - jnp.exp(points), jnp.nan)


@pytest.mark.parametrize("root", ROOTS)
def test_transitions_leave_the_target_as_it_is_where_many_are_rejected(root):
    rng, shape = np.random.default_rng(0), (12, 20_000)
    start = np.log(rng.gamma(SHAPES, size=(*shape, 2)))
    momentum, tolerance = rng.normal(size=start.shape), rng.exponential(size=shape)
    plan = leapfrog.Plan(
        np.arange(12) == 0, np.arange(12) % 3 + 1, start, {}, momentum, np.ones(shape), tolerance
    )
    run = jax.jit(leapfrog.transitions, static_argnums=(0, 1))
    made = run(log_gamma, 2, ROOTS[root], plan, np.full(shape[1], 0.7), 0.0)[1]
    points = np.asarray(made.state.point[-1], float)
    assert 0.1 < np.mean(np.diff(made.state.point[..., 0], axis=0) == 0) < 0.6
    assert_less(np.abs(np.corrcoef(start[0].T, points.T)[[0, 1], [2, 3]]), 0.1)
    error = np.sqrt(special.polygamma(1, SHAPES) / len(points))
    assert_less(np.abs(points.mean(axis=0) - special.digamma(SHAPES)), 4 * error)
    assert_less(0.001, stats.kstest(stats.loggamma(SHAPES).cdf(points), "uniform").pvalue)
