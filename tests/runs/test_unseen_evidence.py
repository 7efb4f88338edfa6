"""Evidence that the draws do not show: other labellings, whole turns, and mass that rounds onto a bound."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import bise_ppl as bise
from problems import assert_less, diagnostic
from problems import unseen_evidence as unseen
from problems.unseen_evidence import SHAPE, means, of_clusters, two_means


def assert_evidence(result, truth, within=0.03):
    assert result["reliable"], result["reason"].item()
    assert_less(result["mcse_log_evidence"].item(), within)
    assert_less(abs(result["log_evidence"].item() - truth), 4 * result["mcse_log_evidence"].item())


def evidence(model, draws, change=None):
    return bise.evidence(bise.Run.from_draws(model, draws, check=False), change, probe=False)


@pytest.mark.parametrize(
    "problem",
    [
        unseen.three_with_weights,
        unseen.a_site_for_each_and_one_weight,
        unseen.sampled_labels,
        unseen.priors_that_differ,
        unseen.ordered,
        unseen.two_empty_components_that_do_switch,
        unseen.sign_of_a_loading,
        unseen.signs_of_two_factors,
        unseen.signs_and_order_of_two_factors,
        unseen.means_that_mirror_each_other,
        unseen.angles,
    ],
)
def test_every_mode_counts_once(problem):
    model, draws, truth = problem(np.random.default_rng(0))
    assert_evidence(evidence(model, draws), truth)


def test_labellings_are_those_of_the_target_and_of_the_base():
    run = bise.Run.from_draws(two_means, {"mu": means(np.random.default_rng(0), [0, 0])}, check=False)
    assert_evidence(bise.evidence(run, {"offset": 2.0}, probe=False), of_clusters([-2, 2]) - 6 * np.log(2))
    result = bise.sweep(run, {"offset": [0.0, 1.0, 2.0]}, base={"offset": 1.0}, probe=False)
    truths = np.array([of_clusters([-offset, offset]) for offset in (0, 1, 2)])
    for name, origin in (("log_evidence_ratio", 0), ("log_bayes_factor", 1)):
        mcse = diagnostic(result, f"mcse_{name}")
        assert_less(mcse, 0.01)
        assert_less(np.abs(diagnostic(result, name) - truths + truths[origin]), 4 * mcse + 1e-6)


def test_a_sweep_counts_signs_that_its_priors_make_unequal():
    rng = np.random.default_rng(0)
    _, draws, centred = unseen.signs_of_two_factors(rng)
    run = bise.Run.from_draws(unseen.triangular_loadings, draws, check=False)
    result = bise.sweep(run, {"loc": [0.0, 2.0]}, probe=False)
    found, mcse = (diagnostic(result, name)[1] for name in ("log_evidence_ratio", "mcse_log_evidence_ratio"))
    assert_less(mcse, 0.01)
    assert_less(abs(found - unseen.signs_of_two_factors(rng, 2.0)[2] + centred), 4 * mcse)


@pytest.mark.parametrize("turns", [0.02, 30])
def test_factors_that_can_be_rotated_are_flagged(turns):
    def model():
        loadings = numpyro.sample("loadings", dist.Normal(0.0, 5.0).expand([2, 2]))
        numpyro.sample("y", dist.Normal(loadings @ loadings.T, 1.0), obs=unseen.PRODUCTS)

    # The chains keep to a short arc, or go all the way round. Neither reaches the mirror image.
    rng = np.random.default_rng(0)
    a, b, c = np.moveaxis(unseen.signs_of_two_factors(rng)[1]["loadings"], -1, 0)
    rows = np.stack([a, b + 1j * c], -1) * np.exp(2j * np.pi * turns * rng.random((*SHAPE, 1)))
    with pytest.warns(bise.UnreliableWarning, match="rotations"):
        result = evidence(model, {"loadings": np.stack([rows.real, rows.imag], -1)})
    assert "unknown_labellings" in result["faults"].item()


def test_the_note_names_a_factor_whose_constant_may_be_missing():
    model, draws, _ = unseen.two_empty_components_that_do_switch(np.random.default_rng(0))
    assert "the likelihood 'y' is taken as it is written" in evidence(model, draws)["note"].item()


def test_runs_that_took_different_labellings_count_each_once():
    mu = [means(np.random.default_rng(seed), [0, 0]) for seed in (0, 1)]
    runs = [bise.Run.from_draws(two_means, {"mu": each}, check=False) for each in (mu[0], mu[1][..., ::-1])]
    assert_evidence(bise.evidence(runs, probe=False), of_clusters([0, 0]) - 6 * np.log(2))


def test_chains_that_took_different_signs_and_orders_are_relabelled():
    model, draws, truth = unseen.signs_and_order_of_two_factors(np.random.default_rng(0))
    first, second, third, fourth = draws["loadings"]
    loadings = np.stack([first, second[..., ::-1], third * [1, -1], fourth[..., ::-1] * [-1, 1]])
    result = evidence(model, {"loadings": loadings})
    assert_evidence(result, truth)
    assert "relabelled to match" in result["note"].item()


def test_labels_that_switch_now_and_then_cannot_be_counted():
    rng = np.random.default_rng(0)
    mu = means(rng, [0, 0])
    mu = np.where(rng.random((*SHAPE, 1)) < 0.1, mu[..., ::-1], mu)
    with pytest.warns(bise.UnreliableWarning, match="labellings"):
        assert "unknown_labellings" in evidence(two_means, {"mu": mu})["faults"].item()


@pytest.mark.parametrize("problem", [unseen.no_events, unseen.empty_categories, unseen.only_successes])
def test_mass_that_rounds_onto_a_bound_counts(problem):
    model, draws, truth = problem(np.random.default_rng(0))
    assert_evidence(evidence(model, draws), truth, within=0.04)
