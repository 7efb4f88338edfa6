"""Error bars of tails where a target has mass beyond the draws, over repeats with a known answer."""

import numpy as np
import pytest
from scipy.stats import norm

from bise_ppl._verdict.rules import fails_tail
from bise_ppl.core.batches import Batches, Layout
from bise_ppl.core.columns import Columns
from bise_ppl.core.summaries import statistic_names, summarize
from bise_ppl.core.weights import ErrorModel, Weights, normalize

# The draws are standard normal, and the target is moved and a little wider.
LOC, SCALE, REPEATS = 0.7, 1.3, 120


def repeated(quantity, statistic, truth):
    """How many errors `statistic` is from the truth. `quantity` reads two values that are N(0, 1) there."""
    batches, names, scores = Batches([Layout(4, 1000, 1.0, False)]), statistic_names(0.95), []
    for seed in range(REPEATS):
        moved, other = np.random.default_rng(seed).normal(size=(2, 4000))
        ratios = normalize((norm.logpdf(moved, LOC, SCALE) - norm.logpdf(moved))[None])[0]
        weights = Weights.of(ratios, ErrorModel(batches, batches.of_draw, 1.0))
        columns = Columns(quantity((moved - LOC) / SCALE, other)[:, None] * 1.0)
        found = summarize(weights, columns, np.zeros(1), np.ones(1, bool), ci_prob=0.95).statistics[0, :, 0]
        scores.append((found[names.index(statistic)] - truth) / found[names.index(f"mcse_{statistic}")])
    return np.array(scores)


@pytest.mark.parametrize(
    ("quantity", "statistic", "truth"),
    [
        pytest.param(lambda a, b: 0.6 * a + 0.8 * b > norm.isf(0.04), "mean", 0.04, id="event of two values"),
        pytest.param(lambda a, b: a, "q97.5", norm.ppf(0.975), id="quantile on the heavy side"),
    ],
)
def test_a_tail_that_the_heaviest_draws_may_lack_is_covered(quantity, statistic, truth):
    scores = repeated(quantity, statistic, truth)
    assert np.mean(np.abs(scores) < 1.96) >= 0.92
    assert np.abs(scores).max() < 4
    assert np.sqrt(np.mean(scores**2)) > 0.5


def test_an_event_that_few_draws_saw_is_covered_from_below():
    """Each draw is held for four steps, so an event of chance 0.005 is seen 7.5 times on average."""
    batches, names = Batches([Layout(30, 200, 4.0, False)]), statistic_names(None)
    weights = Weights.of(np.full((1, 6000), 1 / 6000), ErrorModel(batches, np.sort(batches.of_draw), 0.25))
    events = np.repeat(np.random.default_rng(0).random((1500, 2000)) < 0.005, 4, axis=0)
    found = summarize(weights, Columns(events * 1.0), np.zeros(2000), np.ones(2000, bool)).statistics[0]
    scores = (found[names.index("mean")] - 0.005) / found[names.index("mcse_mean")]
    assert np.mean(scores < -1.96) < 0.03
    assert np.abs(scores).max() < 4
    assert np.sqrt(np.mean(scores**2)) > 0.7


@pytest.mark.parametrize(("spread", "seeds"), [(0.6, 20), (1.0, 80)])
def test_the_evidence_without_one_group_is_covered_where_its_weights_pass(spread, seeds):
    """Each of 40 groups has five rows, and its effect the prior N(0, spread). The true k is 0.64 or 0.83."""
    batches, variance, scores = Batches([Layout(4, 1000, 1.0, False)]), 1 / (5 + spread**-2), []
    for seed in range(seeds):
        rng = np.random.default_rng(seed)
        means = rng.normal(0, np.hypot(spread, 5**-0.5), (40, 1))
        effects = rng.normal(5 * variance * means, variance**0.5, (40, 4000))
        ratios, log_total = normalize(2.5 * np.square(means - effects) - norm.logpdf(0, 0, 5**-0.5))
        weights = Weights.of(ratios, ErrorModel(batches, batches.of_draw, 1.0))
        gap = log_total - np.log(4000) + norm.logpdf(means[:, 0], 0, np.hypot(spread, 5**-0.5))
        passes = ~fails_tail(weights.pareto_k, weights.ess) & (weights.ess > 100)
        scores += list((gap / weights.error(weights.evidence_terms))[passes])
    assert len(scores) > 200
    assert np.mean(np.abs(scores) < 1.96) >= 0.92
    assert np.sqrt(np.mean(np.square(scores))) > 0.6
