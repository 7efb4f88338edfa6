import subprocess
import sys

import numpy as np
import pytest

from bise_ppl.core import normalizers

MEANS, PRECISIONS = np.array([1.0, 2, 4]), np.array([0.5, 1, 2])


def problem(means=MEANS, counts=(1000, 500, 800)):
    owner = np.repeat(np.arange(3), counts)
    x = np.random.default_rng(0).normal(means[owner], PRECISIONS[owner] ** -0.5)
    return -PRECISIONS[:, None] * (x - means[:, None]) ** 2 / 2, owner


def solved(log_density, owner):
    ((_, guess),) = normalizers.connect(log_density, owner)
    return normalizers.solve(log_density, np.bincount(owner), guess)


def test_matches_the_true_constants():
    np.testing.assert_allclose(-solved(*problem()), [0, 0.346574, 0.693147], atol=0.12)


def test_matches_pymbar_on_the_same_draws(tmp_path):
    log_density, owner = problem()
    np.savez(tmp_path / "in.npz", u=-log_density, n=np.bincount(owner))
    # pymbar turns on float64 for its whole process.
    code = "import numpy, pymbar; d = numpy.load('in.npz'); numpy.save('f', pymbar.MBAR(d['u'], d['n']).f_k)"
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True, capture_output=True)
    np.testing.assert_allclose(-solved(log_density, owner), np.load(tmp_path / "f.npy"), atol=1e-7)


def test_huge_constants_by_run_and_by_draw_change_nothing():
    log_density, owner = problem()
    by_run, by_draw = np.array([0, 1e6, -1e6]), np.random.default_rng(1).normal(0, 1e4, len(owner))
    shifted = solved(log_density + by_run[:, None] + by_draw, owner)
    assert shifted - by_run == pytest.approx(solved(log_density, owner), abs=1e-6)


def test_runs_that_share_no_mass_form_their_own_groups():
    groups = normalizers.connect(*problem(np.array([1.0, 60, 2])))
    assert [members.tolist() for members, _ in groups] == [[0, 2], [1]]
