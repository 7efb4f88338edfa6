"""Rows that two densities share cancel, and only where they are equal at every draw."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import special, stats

import bise_ppl as bise
from bise_ppl._model import density, shared_rows
from problems import diagnostic

ROWS, GROUPS = 400, 6
RNG = np.random.default_rng(0)
X, GROUP = np.float32(RNG.normal(size=(ROWS + 9, 2))), RNG.integers(GROUPS, size=ROWS + 9)
Y = RNG.poisson(2.0, ROWS + 9)
DRAWS = {
    "beta": np.float32(RNG.normal(0, 0.05, (2, 50, 2))),
    "alpha": np.float32(RNG.normal(0.7, 0.1, (2, 50, GROUPS))),
}


def counts(x, group, y, offset=0.0, centre=False, carry=False):
    beta = numpyro.sample("beta", dist.Normal().expand([2]))
    alpha = numpyro.sample("alpha", dist.Normal().expand([GROUPS]))
    slope = (x - x.mean(axis=0) if centre else x) @ beta
    eta = offset + alpha[group] + (jnp.cumsum(slope) / 100 if carry else slope)
    with numpyro.plate("row", len(y)):
        numpyro.sample("y", dist.Poisson(jnp.exp(eta)), obs=y)


def log_likelihood(x, group, y, offset=0.0, centre=False, carry=False):
    beta, alpha = (np.float64(DRAWS[name]).reshape(100, -1) for name in ("beta", "alpha"))
    slope = beta @ (x - x.mean(axis=0) if centre else x).T
    eta = offset + alpha[:, group] + (np.cumsum(slope, axis=1) / 100 if carry else slope)
    return stats.poisson.logpmf(y, np.exp(eta)).sum(axis=1)


def data(rows):
    return {"x": X[rows], "group": GROUP[rows], "y": Y[rows]}


OLD = data(np.arange(ROWS))
APPENDED = data(np.arange(ROWS + 9))
# Each change, what both sides have besides, and how many rows are left of the new side and of the old.
CHANGES = {
    "appended": (APPENDED, {}, [9, 0]),
    "corrected": (OLD | {"y": Y[:ROWS] + (np.arange(ROWS) == 7)}, {}, [1, 1]),
    "moved to another group": (OLD | {"group": (GROUP[:ROWS] + (np.arange(ROWS) == 7)) % GROUPS}, {}, [1, 1]),
    "dropped here and there": (data(np.delete(np.arange(ROWS), [0, 77, 300])), {}, [0, 3]),
    "shuffled, with one row three times": (data(np.r_[5, RNG.permutation(ROWS), 5]), {}, [1, 0]),
    "with another formula": (APPENDED | {"offset": 0.01}, {}, [ROWS + 9, ROWS]),
    "centred by all the rows": (APPENDED, {"centre": True}, [ROWS + 9, ROWS]),
    "each resting on those before": (APPENDED, {"carry": True}, [ROWS + 9, ROWS]),
}


@pytest.mark.parametrize("name", CHANGES)
def test_only_equal_rows_cancel(name, monkeypatch):
    monkeypatch.setattr(shared_rows, "LEAST_WORK", 0)
    new, both, sizes = CHANGES[name]
    ours, theirs = (bise.Run.from_draws(counts, DRAWS, side | both) for side in (new, OLD))
    left = shared_rows.cancel(ours.density, theirs.density, 1e9)
    rows = [
        [term.graph.shapes[term.key].size for term in side.values() if term.key[1] == "y"] for side in left
    ]
    assert list(map(sum, rows)) == sizes
    truth = log_likelihood(**new, **both) - log_likelihood(**OLD, **both)
    np.testing.assert_allclose(density.log_density(*left, theirs.flat, 1e9), truth, atol=2e-3)


def test_rows_appended_to_many_lose_nothing_to_rounding():
    def location(y):
        mu = numpyro.sample("mu", dist.Normal(0.0, 10.0))
        numpyro.sample("y", dist.Normal(mu).expand(y.shape).to_event(), obs=y)

    y = np.float32(RNG.normal(3, 1, 300_000))
    mu = np.float32(RNG.normal(y.mean(dtype=float), len(y) ** -0.5, (4, 250)))
    run, more = bise.Run.from_draws(location, {"mu": mu}, {"y": y}), np.float32([9.0, 12.5, 3.0])
    result = bise.reweight(run, {"y": np.r_[y, more]}, probe=False)
    log_ratio = stats.norm.logpdf(np.float64(more), np.float64(mu).reshape(-1, 1)).sum(axis=1)
    assert diagnostic(result, "reliable")
    assert diagnostic(result, "log_evidence_ratio") == pytest.approx(
        special.logsumexp(log_ratio, b=1e-3), abs=1e-4
    )
    np.testing.assert_allclose(result["weights"]["log_weight"], special.log_softmax(log_ratio), atol=1e-4)
