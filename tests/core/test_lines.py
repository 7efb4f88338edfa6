"""Quadrature along lines, against the known shares of mixtures."""

import numpy as np
import pytest
from scipy import stats

from bise_ppl.core import lines


def share_of_the_second(second, weight, landmark=0.0, count=50):
    """For `count` lines, the share of mass that lies where the second component is the denser."""

    def parts(position):
        return np.log(1 - weight) + stats.norm.logpdf(position), np.log(weight) + second.logpdf(position)

    first = lines.first_nodes(np.full(count, np.inf), np.full((count, 1), landmark), np.random.default_rng(0))
    nodes, values = lines.refine(first, lambda _, position: np.logaddexp(*parts(position)))
    shares = lines.shares(nodes, values + np.log(nodes.widths))
    assert len(nodes.line) < 150 * count
    return np.add.reduceat(shares * np.less(*parts(nodes.position)), nodes.starts)


@pytest.mark.parametrize("second", [stats.norm(9, 1), stats.norm(-150, 0.7), stats.t(3, 40, 2)])
def test_every_line_finds_a_far_mode(second):
    np.testing.assert_allclose(share_of_the_second(second, 0.2), 0.2, atol=0.06)


@pytest.mark.parametrize(("place", "sd"), [(1.3, 1e-9), (5000.0, 0.01)])
def test_a_spike_at_a_landmark_is_resolved(place, sd):
    np.testing.assert_allclose(share_of_the_second(stats.norm(place, sd), 0.3, place), 0.3, atol=0.06)


def test_a_plateau_is_measured():
    np.testing.assert_allclose(share_of_the_second(stats.norm(0, 50), 0.5), 0.47, atol=0.03)
