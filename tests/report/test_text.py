import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bise_ppl._report import text
from bise_ppl._report.tree import labels


@pytest.mark.parametrize(
    ("value", "error", "printed"),
    [
        (4.5121, 0.057, "4.51 ± 0.06"),
        (4.5121, 0.0142, "4.512 ± 0.014"),
        (4.5121, 0.0998, "4.51 ± 0.10"),
        (-0.0004, 0.03, "0.00 ± 0.03"),
        (123456.0, 2345.0, "123000 ± 2000"),
        (1.23456e-8, 4e-11, "1.235e-08 ± 4e-11"),
        (1.23456e12, 4e9, "1.235e+12 ± 4e+09"),
        (2.5, 0.0, "2.5 ± 0"),
        (2.5, np.nan, "2.5 ± -"),
        (np.nan, np.nan, "-"),
    ],
)
def test_a_number_is_rounded_by_its_error(value, error, printed):
    assert text.with_error(value, error) == printed


@settings(derandomize=True, deadline=None, database=None)
@given(st.floats(-1e30, 1e30), st.floats(1e-30, 1e30))
def test_rounding_moves_a_number_by_less_than_its_error(value, error):
    printed = text.rounded(value, error)
    assert abs(float(printed) - value) <= max(error / 3, abs(value) * 1e-7)
    assert len(printed) < 18


def test_labels_that_are_close_stay_distinct():
    assert labels(np.array([0.5, 1234.0, 2.34567])) == ["0.5", "1230", "2.35"]
    assert labels(np.array([1000.01, 1000.02])) == ["1000.01", "1000.02"]
