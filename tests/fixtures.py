"""Fits that many tests share, and the names that docstring examples take as given."""

import time

import matplotlib
import numpy as np
import pytest

matplotlib.use("Agg")


@pytest.fixture(scope="session")
def mcmc():
    """NUTS on eight schools at tau_scale=5."""
    from tests.problems import SIGMA, Y, eight_schools, fit

    return fit(eight_schools, Y, SIGMA)


@pytest.fixture(scope="session")
def narrow():
    """NUTS on eight schools at tau_scale=0.5."""
    from tests.problems import SIGMA, Y, eight_schools, fit

    return fit(eight_schools, Y, SIGMA, tau_scale=0.5, seed=2)


@pytest.fixture
def slow_work(monkeypatch):
    """Three seconds pass whenever a progress bar reads the clock."""
    clock = iter(np.arange(0, 1e6, 3.0) + time.time())
    monkeypatch.setattr("tqdm.std.time", lambda: next(clock))


@pytest.fixture(autouse=True)
def _example_names(request, doctest_namespace):
    if not isinstance(request.node, pytest.DoctestItem):
        return
    import bise_ppl
    from tests.problems import SIGMA, Y, eight_schools

    request.getfixturevalue("monkeypatch").chdir(request.getfixturevalue("tmp_path"))
    doctest_namespace.update(bise=bise_ppl, np=np, eight_schools=eight_schools, y=Y, sigma=SIGMA)
    source = "".join(example.source for example in request.node.dtest.examples)
    doctest_namespace.update(
        {name: request.getfixturevalue(name) for name in ("mcmc", "narrow") if name in source}
    )
