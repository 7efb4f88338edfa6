import tracemalloc
from functools import partial

import numpy as np
import pytest

import bise_ppl as bise
from problems import normal_run
from tests.studies import conjugate
from tests.studies.conjugate import Y, assert_near, posterior, slope

influence = partial(bise.influence, var_names="mu", probe=False)


def test_rows_match_the_closed_form_and_are_ranked():
    found = influence(conjugate.run(), coords={"row": list("abcde")})
    exact = np.array([slope(lambda w, row=row: posterior(weights=1 + w * row)[0], 0) for row in np.eye(5)])
    labels = np.array([f"y[{label}]" for label in "abcde"])
    assert found["observation"].values.tolist() == labels[np.argsort(-np.abs(exact))].tolist()
    assert_near(found["mu"].sel(observation=labels), exact, 0.01)
    assert_near(found["mu"].sel(observation=labels), exact / posterior()[1], 0.01, "standardized")
    assert found["reliable"].item()


@pytest.mark.study
def test_errors_match_the_spread_over_repeats():
    repeats = [influence(conjugate.run(seed, (2, 250)))["mu"].sel(observation="y[2]") for seed in range(40)]
    spread, typical = np.std(repeats, axis=0), np.mean(repeats, axis=0)
    np.testing.assert_allclose(spread[[0, 2]], typical[[1, 3]], rtol=0.35)


def test_many_rows_stay_within_the_memory_budget():
    y = np.random.default_rng(0).normal(1, 2, 5001)
    y[3777] = 15
    pool = bise.Pool(conjugate.run(shape=(2, 1000), y=y), memory=2e7)
    tracemalloc.start()
    found = influence(pool)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    # All rows at all draws would take 4e7 bytes in float32.
    assert peak < 2e7
    assert found["observation"].values[0] == "y[3777]"
    mean, sd = posterior(y)
    rows = found["mu"].sel(observation=[f"y[{row}]" for row in range(len(y))])
    assert_near(rows, (y - mean) * sd**2 / 4, 2e-4)


def test_a_result_too_large_for_the_budget_is_refused():
    pool = bise.Pool(conjugate.run(shape=(2, 200), y=np.tile(Y, 4000)), memory=1e6)
    with pytest.raises(bise.BiseError, match="20,000 observations"):
        influence(pool)


def test_an_unreliable_target_warns_once():
    with pytest.warns(bise.UnreliableWarning) as caught:
        found = influence(conjugate.run(), {"loc": 6.0})
    assert len(caught) == 1
    assert "effective draws" in found["reason"].item()


def test_a_model_without_data_is_refused():
    with pytest.raises(bise.BiseError, match="no observations"):
        bise.influence(normal_run(), probe=False)
