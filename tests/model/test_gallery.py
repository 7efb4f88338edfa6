"""Every idiom gives the true answer, and its draws pass the checks against its model."""

import numpy as np
import pytest

import bise_ppl as bise
from problems import assert_less, diagnostic, stat
from tests.model.gallery import CASES

# The probe compiles once more. Outside the studies it runs where unconstrained space is most unlike the
# sites' own.
PROBED = ("missing_positive_data", "reverse_scan", "support_from_another_site", "sampled_discrete_sites")
VARIANTS = [
    *((name, name in PROBED) for name in CASES),
    *(pytest.param(name, True, marks=pytest.mark.study) for name in CASES if name not in PROBED),
]


@pytest.mark.parametrize(("name", "probe"), VARIANTS)
def test_agrees_with_the_truth(name, probe):
    case = CASES[name]()
    run = bise.Run.from_draws(case.model, case.draws, case.settings)
    result = bise.reweight(run, case.change, probe=probe, mcse=case.mcse)
    assert diagnostic(result, "reliable")
    assert "not be checked" not in diagnostic(result, "note")
    for site, truth in case.means.items():
        error = stat(result, site, "mcse_mean")
        assert_less(error, case.within)
        # Some elements are constants, which have no error but rounding.
        assert_less(np.abs(stat(result, site) - truth), 4 * error + 1e-6)
