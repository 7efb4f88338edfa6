"""Batch means and weighted quantiles, against known variances and NumPy."""

import numpy as np
import pytest
from scipy import stats

from bise_ppl.core import chains
from bise_ppl.core.batches import Batches, Layout
from bise_ppl.core.columns import Columns
from bise_ppl.core.low_rank import Factored
from bise_ppl.core.mixture import Mixture
from bise_ppl.core.quantiles import Ranked, quantiles
from bise_ppl.core.summaries import STATISTICS, summarize
from bise_ppl.core.weights import ErrorModel
from problems import ar1

BATCHES = Batches([Layout(4, 250, 1.0, False)] * 2)
ONE_RUN = ErrorModel(BATCHES, BATCHES.of_draw, 1.0)


@pytest.mark.parametrize("rho", [-0.3, 0.0, 0.5, 0.9])
def test_the_error_of_a_mean_allows_for_autocorrelation(rho):
    draws, time = ar1(rho, (4, 1000, 300)), (1 + rho) / (1 - rho)
    batches = Batches([Layout(4, 1000, max(time, 1), False)])
    errors = batches.error(batches.sum(draws.reshape(4000, -1).T / 4000, batches.of_draw))
    assert np.sqrt(np.mean(errors**2)) == pytest.approx(np.sqrt(time / 4000), rel=0.06)


def test_autocorrelation_times_and_rhat():
    mixed = chains.mixing([ar1(0.6, (4, 1000, 30))])
    assert mixed.typical_time == pytest.approx(4, rel=0.1)
    assert mixed.rhat < 1.02
    apart = ar1(0.0, (4, 1000, 500))
    apart[0, :, 321] += 1
    assert chains.mixing([apart]).rhat > 1.05


def test_quantiles_are_numpys_weighted_ones():
    rng = np.random.default_rng(0)
    values = np.c_[rng.normal(size=1001), rng.poisson(3, 1001)]
    weights = rng.gamma(0.3, size=(1001, 5)) * (rng.uniform(size=(1001, 5)) < 0.7)
    weights /= weights.sum(axis=0)
    found, _ = quantiles(
        Ranked(values),
        weights,
        (Factored(weights), Factored(weights**2)),
        (0.05, 0.5, 0.95),
        np.ones((5, 2)),
        ONE_RUN,
    )
    for row in range(5):
        exact = np.quantile(values, (0.05, 0.5, 0.95), axis=0, weights=weights[:, row], method="inverted_cdf")
        np.testing.assert_array_equal(found[:, row], exact)


def test_the_weights_of_a_fine_grid_factor_without_changing_a_quantile():
    values = np.random.default_rng(0).normal(size=(2000, 3))
    weights = np.exp(np.outer(values[:, 0], np.linspace(0, 0.5, 64)))
    weights /= weights.sum(axis=0)
    factored = Factored.of(weights, np.float64), Factored.of(weights**2, np.float32)
    assert factored[0].basis.shape[1] <= 10
    points, _ = quantiles(Ranked(values), weights, factored, (0.05, 0.95), np.ones((64, 3)), ONE_RUN)
    for row in range(1, 64, 7):
        exact = np.quantile(values, (0.05, 0.95), axis=0, weights=weights[:, row], method="inverted_cdf")
        np.testing.assert_array_equal(points[:, row], exact)


def test_a_tail_quantile_of_the_mixture_inherits_the_error_of_the_constants():
    """A narrow run covers the lowest few percent of a wide one. Ignoring its constant gives an RMS of 2."""
    runs, scores = [stats.expon(), stats.expon(scale=0.02)], []
    for seed in range(150):
        x = np.random.default_rng(seed).exponential([[1], [0.02]], (2, 1000)).ravel()
        log_density, owner = np.stack([run.logpdf(x) for run in runs]), np.repeat([0, 1], 1000)
        mixture = Mixture(np.arange(2), np.arange(2000), log_density, owner, np.ones(2), BATCHES, np.zeros(2))
        weights = mixture.weigh(mixture.reach(log_density[:1], np.ones((1, 2), bool)), "mixture")
        summary = summarize(weights, Columns(x[mixture.index, None]), np.zeros(1), np.zeros(1, bool))
        found = dict(zip(STATISTICS, summary.statistics.ravel(), strict=True))
        scores.append((found["q5"] - runs[0].ppf(0.05)) / found["mcse_q5"])
    assert 0.75 < np.sqrt(np.mean(np.square(scores))) < 1.25
