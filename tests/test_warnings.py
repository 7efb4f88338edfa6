"""The warning filters in pyproject.toml: which warnings fail a test."""

import warnings

import pytest


def warn_in(module, category):
    warnings.warn_explicit("this will change", category, f"{module}.py", 1, module=module)


@pytest.mark.parametrize("category", [DeprecationWarning, PendingDeprecationWarning, FutureWarning])
def test_a_deprecation_fails_only_where_our_code_made_the_call(category):
    with warnings.catch_warnings(record=True) as shown:
        warn_in("arviz.stats.stats", category)
    assert len(shown) == 1
    for ours in ("bise_ppl._result.elpd", "problems", __name__):
        with pytest.raises(category):
            warn_in(ours, category)


def test_a_numerical_warning_fails_wherever_it_is_raised():
    with pytest.raises(RuntimeWarning):
        warn_in("numpy.lib", RuntimeWarning)
