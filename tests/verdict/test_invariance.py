"""Shifting or rescaling a parameter, renaming it, or reordering sites and runs changes no verdict."""

import warnings

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import bise_ppl as bise
from problems import diagnostic, stat

# Near, far and wider than the runs, in standard units.
TARGETS = {"near": (0.3, 3.0), "far": (-6.0, 3.0), "wider": (0.3, 3.5)}


def ask(offset, scale, names, order):
    """A truncated normal at `offset` in units of `scale`, beside a standard one, from two runs."""

    def model(loc, high):
        sites = {
            names[0]: dist.TruncatedNormal(loc, scale, high=high),
            names[1]: dist.Normal(),
        }
        for name in names[::order]:
            numpyro.sample(name, sites[name])

    def at(loc, high):
        return {"loc": offset + scale * loc, "high": offset + scale * high}

    def run(loc, seed):
        x = stats.truncnorm.rvs(-np.inf, 3 - loc, loc, size=(4, 400), random_state=seed)
        other = np.random.default_rng(seed).normal(size=x.shape)
        return bise.Run.from_draws(model, {names[0]: offset + scale * x, names[1]: other}, at(loc, 3.0))

    runs = [run(0.0, 0), run(1.0, 1)][::order]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", bise.UnreliableWarning)
        study = bise.sweep(
            runs, alternatives={name: at(*each) for name, each in TARGETS.items()}, transport=False
        )
    return (
        diagnostic(study, "faults"),
        diagnostic(study, "ess")[0],
        (stat(study, names[0])[0] - offset) / scale,
    )


@pytest.fixture(scope="module")
def standard():
    faults, ess, mean = ask(0.0, 1.0, ("a", "b"), 1)
    assert [each.partition(",")[0] for each in faults] == ["", "heavy_weights", "support"]
    assert mean == pytest.approx(stats.truncnorm.mean(-np.inf, 2.7, 0.3), abs=0.08)
    return faults, ess, mean


@settings(max_examples=6, deadline=None, derandomize=True, database=None)
@given(
    st.sampled_from([0.0, -2459000.0, 1.7e9]),
    st.sampled_from([1e-2, 1.0, 1e6]),
    st.sampled_from([("a", "b"), ("z", "chain_"), ("b", "a")]),
    st.sampled_from([1, -1]),
)
@pytest.mark.study
def test_the_verdict_does_not_depend_on_units_names_or_order(standard, offset, scale, names, order):
    faults, ess, mean = ask(offset, scale, names, order)
    assert faults.tolist() == standard[0].tolist()
    assert (ess, mean) == pytest.approx(standard[1:], rel=1e-3)
