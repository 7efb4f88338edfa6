from problems import assert_less, differential
from problems.clusters import loopback_client


def test_random_models_and_changes_agree_with_the_truth_however_they_are_asked():
    with loopback_client(1, processes=False) as client:
        cases = differential.study(3, seed=0, client=client)
    assert cases["reliable"].sum() >= 2
    assert_less(cases.loc[cases["reliable"], ["mean", "evidence"]].abs().to_numpy(), 4)
    assert_less(cases["disagreement"].to_numpy(), 1e-4)
