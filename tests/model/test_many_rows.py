"""In float32 the log joint of two million rows moves in steps of a whole nat, far more than a prior does."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


@pytest.mark.skipif(sys.platform == "win32", reason="peak memory is read with the resource module")
def test_a_change_of_prior_gives_the_float64_answer_in_under_two_gigabytes():
    command = [sys.executable, "-m", "benchmarks.many_rows", "--json"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True, timeout=600)
    found = json.loads(done.stdout.splitlines()[-1])
    assert found["reliable"]
    assert found["mean"] == pytest.approx(found["float64 mean"], abs=1e-5)
    assert abs(found["mean"] - found["true mean"]) < 4 * found["mcse"] < 0.1
    assert found["peak bytes"] < 2e9
