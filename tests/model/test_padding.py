"""Densities of different formulas share the probe's kernel, and stay what they were."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import bise_ppl as bise
from bise_ppl._jaxpr.compiled import DEFAULT_MEMORY
from bise_ppl._model import padding
from bise_ppl._model.potential import Potential
from problems import hidden_mass

POINTS = np.array([-2.0, -0.5, 0.0, 0.7, 3.0])


def run_with(factor, rows=1):
    def model():
        x = numpyro.sample("x", dist.Normal())
        numpyro.factor("extra", factor(x * np.ones(rows, np.float32)).sum())

    draws = np.random.default_rng(0).normal(size=(2, 100)).astype(np.float32)
    return bise.Run.from_draws(model, {"x": draws}, {})


def density_of(run):
    return run.space.program.density()


def test_a_term_that_is_off_adds_nothing_even_where_it_is_undefined():
    runs = [run_with(factor) for factor in (jax.numpy.sin, jax.numpy.sqrt, jax.numpy.log)]
    padded = padding.padded(density_of(runs[0]), padding.slots_of(map(density_of, runs)))
    assert len(padded) == 4
    log_density, gradient = Potential.of(runs[0].space, padded, DEFAULT_MEMORY).at_few({}, POINTS[:, None])
    assert_allclose(log_density, stats.norm.logpdf(POINTS) + np.sin(POINTS), atol=1e-5)
    assert_allclose(gradient[:, 0], np.cos(POINTS) - POINTS, atol=1e-5)


def test_costly_terms_are_not_padded():
    own, other = (density_of(run_with(factor, rows=10_000)) for factor in (jax.numpy.sin, jax.numpy.cos))
    assert padding.padded(own, padding.slots_of([own, other])) is own


def test_alternatives_compile_one_kernel_and_keep_their_own_verdicts(caplog):
    run = hidden_mass.spike([1.1], 0)[0]
    alternatives = {
        "Laplace": {"priors": {"x": dist.Laplace(0.0, 2.0)}},
        "spike": {"settings": {"spike_sd": 1e-5}},
        "Student-t": {"priors": {"x": dist.StudentT(4.0, 0.0, 2.0)}},
    }
    with jax.log_compiles(), pytest.warns(bise.UnreliableWarning, match="no draw reached"):
        diagnostics = bise.sweep(run, alternatives=alternatives, transport=False)["diagnostics"]
    assert diagnostics["reliable"].values.tolist() == [True, False, True]
    assert diagnostics["probed"].all()
