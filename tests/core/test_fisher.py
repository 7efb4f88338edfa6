import numpy as np
import pytest

from bise_ppl.core import fisher, hmc
from problems import assert_less


def test_each_normal_target_is_recovered_from_the_points_of_another():
    rng = np.random.default_rng(0)
    roots = rng.normal(size=(2, 6, 6)) * np.geomspace(1e-2, 1e2, 6)[:, None]
    points = (5 + rng.standard_t(3, size=(2, 4000, 6))) @ (roots * rng.uniform(0.5, 2, 6)).mT
    normal = fisher.fit(points, -points @ np.linalg.inv(roots @ roots.mT), np.ones((2, 6)))
    white = np.linalg.solve(hmc.root_of(normal), roots)
    assert_less(np.abs(np.linalg.svd(white, compute_uv=False) - 1), 0.03)
    assert normal.log_volume == pytest.approx(np.linalg.slogdet(roots)[1], abs=0.05)
    assert_less(np.abs(normal.colour(normal.whiten(points)) - points), 1e-6)


def test_a_large_target_keeps_its_widest_and_narrowest_directions():
    rng = np.random.default_rng(0)
    basis, widths = np.linalg.qr(rng.normal(size=(1, 400, 4))).Q, np.array([[8.0, 5.0, 0.2, 0.1]])
    truth = fisher.Normal(np.zeros((1, 400)), np.ones((1, 400)), basis, widths)
    white = rng.normal(size=(1, 2000, 400))
    normal = fisher.fit(truth.colour(white), -truth.whiten(white), np.ones((1, 400)))
    left = np.linalg.svd(normal.whiten(normal.mean + truth.colour(np.eye(400)[None]))[0], compute_uv=False)
    assert_less(left[0] / left[-1], 2.5)


@pytest.mark.parametrize("size", [3, fisher.FULL_METRIC + 1])
def test_the_normal_of_some_points_whitens_them_and_holds_a_constant(size):
    points = np.random.default_rng(0).normal(size=(1, 500, size)).cumsum(axis=-1)
    points[..., 0] = 0.1
    normal = fisher.of_points(points)
    white = normal.whiten(points)
    np.testing.assert_allclose(white[0].std(axis=0), np.arange(size) > 0, atol=1e-6)
    assert_less(np.abs(normal.colour(white) - points), 1e-9)
