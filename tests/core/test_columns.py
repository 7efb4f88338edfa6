"""Summaries of targets that have their own draws, against closed forms and against shared draws."""

import numpy as np
import pytest
from scipy import stats

from bise_ppl.core.batches import Batches, Layout
from bise_ppl.core.columns import Columns, OwnColumns
from bise_ppl.core.summaries import statistic_names, summarize
from bise_ppl.core.weights import ErrorModel, Weights, normalize
from problems import assert_less

NAMES = statistic_names(0.95)
SHIFTS = np.linspace(0.1, 0.8, 8)


def block(shifts=SHIFTS):
    """Normal draws weighed towards each shift, with an event, a constant, a heavy tail and a NaN."""
    rng, batches = np.random.default_rng(0), Batches([Layout(4, 1000, 1.0, False)])
    x = rng.normal(size=(len(SHIFTS), 4000))
    weights = Weights.of(normalize(shifts[:, None] * x)[0], ErrorModel(batches, batches.of_draw, 1.0))
    spoilt = x.copy()
    spoilt[3, 7] = np.nan
    return weights, np.stack([x, x > 2, np.ones_like(x), rng.standard_cauchy(x.shape), spoilt], axis=1)


def summary(weights, columns):
    return summarize(weights, columns, np.zeros(5), np.ones(5, bool), ci_prob=0.95).statistics


@pytest.mark.parametrize("shifts", [SHIFTS, 0 * SHIFTS])
def test_a_block_matches_the_closed_forms(shifts):
    weights, values = block(shifts)
    found = dict(zip(NAMES, summary(weights, OwnColumns(values)).swapaxes(0, 1), strict=True))
    truths = {"mean": shifts, "sd": 1.0, "q50": shifts, "q2.5": shifts + stats.norm.ppf(0.025)}
    for name, truth in truths.items():
        assert_less(np.abs(found[name][:, 0] - truth), 4 * found[f"mcse_{name}"][:, 0])
        assert_less(found[f"mcse_{name}"][:, 0], 0.08)
    assert (found["heavy_tailed"][:, :4] == [0, 0, 0, 1]).all()
    assert np.flatnonzero(np.isnan(found["mean"][:, 4])).tolist() == [3]


def test_a_block_gives_what_its_targets_give_one_by_one():
    weights, values = block()
    together = summary(weights, OwnColumns(values))
    alone = np.concatenate(
        [summary(weights.take(slice(at, at + 1)), Columns(values[at].T)) for at in range(len(SHIFTS))]
    )
    np.testing.assert_allclose(together, alone, rtol=1e-4, atol=1e-9)
