import numpy as np
import pytest

from bise_ppl.core import fisher, leapfrog
from problems import assert_less


def test_a_normal_target_is_recovered_from_the_points_of_another():
    rng = np.random.default_rng(0)
    root = rng.normal(size=(6, 6)) * np.geomspace(1e-2, 1e2, 6)[:, None]
    points = (5 + rng.standard_t(3, size=(4000, 6))) @ (root * rng.uniform(0.5, 2, 6)).T
    normal = fisher.fit(points, -points @ np.linalg.inv(root @ root.T), np.ones(6))
    white = np.linalg.solve(leapfrog.root_of(normal.scale, normal.basis, normal.widths), root)
    assert_less(np.abs(np.linalg.svd(white, compute_uv=False) - 1), 0.03)
    assert normal.log_volume == pytest.approx(np.linalg.slogdet(root)[1], abs=0.05)
    assert_less(np.abs(normal.colour(normal.whiten(points)) - points), 1e-6)


def test_a_large_target_keeps_its_widest_and_narrowest_directions():
    rng = np.random.default_rng(0)
    basis, widths = np.linalg.qr(rng.normal(size=(400, 4)))[0], np.array([8.0, 5.0, 0.2, 0.1])
    truth = fisher.Normal(np.zeros(400), np.ones(400), basis, widths)
    white = rng.normal(size=(2000, 400))
    normal = fisher.fit(truth.colour(white), -truth.whiten(white), np.ones(400))
    left = np.linalg.svd(normal.whiten(normal.mean + truth.colour(np.eye(400))), compute_uv=False)
    assert_less(left[0] / left[-1], 2.5)
