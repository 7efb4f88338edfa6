"""Targets keep their sites at their own sizes, and shifts have errors that count the base's own."""

import numpy as np
import pytest

import bise_ppl as bise
from bise_ppl._engine.by_site import BySite
from problems import normal_run


def test_sites_are_padded_only_for_labelling():
    table, other = BySite(4), BySite(2)
    table.fill(np.array([0, 1]), {"b": np.array([[1, 2, 3], [4, 5, 6]]), "old": np.array([7.0, 8.0])})
    other.fill(np.array([0]), {"b": np.array([[0.5, 1.5]])})
    other.fill(np.array([1]), {"b": np.array([2.5])})
    table.put(np.array([1, 2]), other, np.array([0, 1]))

    own = [{name: values.tolist() for name, values in table.of_row(row).items()} for row in range(4)]
    assert own == [{"b": [1, 2, 3], "old": 7.0}, {"b": [0.5, 1.5]}, {"b": 2.5}, {}]
    nan, padded = np.nan, table.padded()
    np.testing.assert_array_equal(padded["b"], [[1, 2, 3], [0.5, 1.5, nan], [2.5, nan, nan], [nan, nan, nan]])
    np.testing.assert_array_equal(padded["old"], [7, nan, nan, nan])


def test_a_large_standardized_shift_has_the_error_of_the_bases_sd():
    """The sd of 4,000 normal draws has a relative error of 1 / √8000, and the shift is divided by that sd."""
    shift = bise.reweight(normal_run(), {"loc": 20.0}, base={})["shift"]["x"]
    value, error = (float(shift.sel(statistic=f"{each}standardized_shift")) for each in ("", "mcse_"))
    assert error == pytest.approx(20 / np.sqrt(8000), rel=0.25)
    assert abs(value - 20) < 4 * error
