import numpy as np
import pytest
from scipy import special, stats

from bise_ppl.core import hmc
from problems import assert_less

SHAPES = np.array([0.7, 3.0])


def log_density(points):
    """The logarithms of two gamma variables. They are skewed, so an error of either sign shows."""
    return (SHAPES * points - np.exp(points)).sum(axis=1)


def leapfrog(points, momentum, step):
    for _ in range(hmc.LEAPFROG_STEPS):
        momentum = momentum + step[:, None] / 2 * (SHAPES - np.exp(points))
        points = points + step[:, None] * momentum
        momentum = momentum + step[:, None] / 2 * (SHAPES - np.exp(points))
    return points, momentum, log_density(points)


def test_moves_leave_the_target_as_it_is():
    rng = np.random.default_rng(0)
    start = np.log(rng.gamma(SHAPES, size=(20_000, 2)))
    points, moved = hmc.move(leapfrog, start, log_density(start), 10, rng)
    assert moved > 0.99
    assert_less(np.abs(np.corrcoef(start.T, points.T)[[0, 1], [2, 3]]), 0.1)
    error = np.sqrt(special.polygamma(1, SHAPES) / len(points))
    assert_less(np.abs(points.mean(axis=0) - special.digamma(SHAPES)), 4 * error)
    assert_less(0.001, stats.kstest(stats.loggamma(SHAPES).cdf(points), "uniform").pvalue)


@pytest.mark.parametrize("size", [3, hmc.FULL_METRIC + 1])
def test_a_metric_whitens_its_points(size):
    points = np.random.default_rng(0).normal(size=(500, size)).cumsum(axis=1)
    metric = hmc.Metric(points)
    white = metric.whiten(points)
    np.testing.assert_allclose(white.std(axis=0), 1, rtol=1e-6)
    assert_less(np.abs(metric.colour(white) - points), 1e-9)
