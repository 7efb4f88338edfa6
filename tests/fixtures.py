"""What tests and docstring examples share: fits, given names, and the closing of figures."""

import gc
import inspect
import re
import time

import matplotlib.pyplot as plt
import numpy as np

# With ArviZ 1.3, `import arviz` and then `import numpyro.distributions` breaks `numpyro.factor`, unless
# NumPyro itself was imported before them.
import numpyro  # noqa: F401
import pytest

plt.switch_backend("Agg")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark the tests and examples that use ArviZ or pandas, which CI runs on one more set of versions."""
    for item in items:
        source = (
            item.dtest.docstring if isinstance(item, pytest.DoctestItem) else inspect.getsource(item.function)
        )
        if re.search(r"\b(az|pd)\.|arviz|bise\.table", source):
            item.add_marker("arviz_or_pandas")


def pytest_collection_finish():
    """Hide the imported modules from the garbage collector, which spent a tenth of the time on them."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(scope="session")
def mcmc():
    """NUTS on eight schools at tau_scale=5."""
    from problems import SIGMA, Y, eight_schools, fit

    return fit(eight_schools, Y, SIGMA)


@pytest.fixture(scope="session")
def narrow():
    """NUTS on eight schools at tau_scale=0.5."""
    from problems import SIGMA, Y, eight_schools, fit

    return fit(eight_schools, Y, SIGMA, tau_scale=0.5, seed=2)


@pytest.fixture
def slow_work(monkeypatch):
    """Three seconds pass whenever a progress bar reads the clock."""
    clock = iter(np.arange(0, 1e6, 3.0) + time.time())
    monkeypatch.setattr("tqdm.std.time", lambda: next(clock))


@pytest.fixture(autouse=True)
def _close_figures():
    """Workers take tests in any order, so none may leave a figure to the next."""
    yield
    plt.close("all")


@pytest.fixture(autouse=True)
def _example_names(request, doctest_namespace):
    if not isinstance(request.node, pytest.DoctestItem):
        return
    import bise_ppl
    from problems import SIGMA, Y, eight_schools

    request.getfixturevalue("monkeypatch").chdir(request.getfixturevalue("tmp_path"))
    doctest_namespace.update(bise=bise_ppl, np=np, eight_schools=eight_schools, y=Y, sigma=SIGMA)
    source = "".join(example.source for example in request.node.dtest.examples)
    doctest_namespace.update(
        {name: request.getfixturevalue(name) for name in ("mcmc", "narrow") if name in source}
    )
