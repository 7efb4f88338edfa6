"""Kinds of target that once passed with wrong numbers, or failed with right ones."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import bise_ppl as bise
from bise_ppl._runs.adapters.recording import Recording
from bise_ppl.core.psis import pareto_k
from problems import assert_less, assert_matches, diagnostic, normal, normal_run, stat


def test_an_event_beyond_the_draws_is_within_its_error_or_flagged():
    scales = np.geomspace(1, 4, 15)
    passed = 0
    for seed in range(6):
        with pytest.warns(bise.UnreliableWarning):
            result = bise.expect(
                normal_run(seed=seed), lambda draw: draw["x"] > -4, grid={"scale": scales}, transport=False
            )
        reliable = diagnostic(result, "reliable")
        gap = np.abs(stat(result, "value") - stats.norm.cdf(4 / scales))
        assert_less(gap[reliable], 3 * stat(result, "value", "mcse_mean")[reliable])
        assert_less(stat(result, "value", "mcse_mean")[:3], 0.01)
        passed += reliable.sum()
    assert passed >= 6 * 4


def test_divergences_count_by_the_targets_weight_on_them():
    source = normal_run()
    marks = source.draws["x"] < stats.norm.ppf(0.005)
    run = bise.Run(Recording(source.program.spec, source.draws, "NUTS", diverging=marks))
    with pytest.warns(bise.UnreliableWarning, match="leans towards"):
        study = bise.sweep(run, {"loc": [-0.5, 0.0, 0.5]}, probe=False, transport=False)
    assert diagnostic(study, "faults").tolist() == ["missed_region", "", ""]


def test_runs_that_reach_a_target_only_together():
    def window(centre=0.0, spring=0.0):
        x = numpyro.sample("x", dist.Normal())
        numpyro.factor("spring", -spring * (x - centre) ** 2 / 2)

    rng = np.random.default_rng(0)
    pool = bise.Pool(
        bise.Run.from_draws(
            window, {"x": rng.normal(centre * 24 / 25, 0.2, (4, 250))}, {"centre": centre, "spring": 24.0}
        )
        for centre in np.linspace(-4.5, 4.5, 19)
    )
    target = {"centre": 0.0, "spring": 0.0}
    with pytest.warns(bise.UnreliableWarning, match='method="mixture"'):
        bise.reweight(pool, target, transport=False)
    for options, route in (({"method": "mixture"}, "weights"), ({"transport": True}, "mixture")):
        result = bise.expect(pool, lambda draw: draw["x"] > 1, target, **{"transport": False} | options)
        assert diagnostic(result, "route") == route
        assert_matches(result, "value", stats.norm.sf(1), within=0.02)


@pytest.mark.parametrize("counts", [(3860, 80, 60), (3918, 80, 2), (3000, 0, 1000)])
def test_weights_with_a_few_values_are_not_heavy_tailed(counts):
    assert pareto_k(np.repeat([0.98, 1.03, 2.0], counts)[None])[0] < 0


def test_bounded_weights_in_two_groups_are_not_heavy_tailed():
    weights = np.random.default_rng(0).uniform(1, 1.01, 4000) * np.repeat([1, 1.5], [3900, 100])
    assert pareto_k(weights[None])[0] < 0.5


@pytest.mark.parametrize("rest", [0.0, 1e-300, 1e-3])
def test_one_dominant_weight_is(rest):
    assert pareto_k(np.r_[1.0, np.full(3999, rest)][None])[0] > 0.7


def test_a_function_with_a_few_values_is_not_heavy_tailed():
    def payoff(draw):
        return jnp.select([draw["x"] > 2.5, draw["x"] > 1.0], [100.0, 1.0], 0.0)

    truth = 99 * stats.norm.sf(2.2) + stats.norm.sf(0.7)
    assert_matches(bise.expect(normal_run(), payoff, {"loc": 0.3}), "value", truth, within=0.4)


def test_advice_does_not_name_a_remedy_that_was_just_tried():
    target = {"priors": {"x": dist.Cauchy(0.0, 3.0)}}
    with pytest.warns(bise.UnreliableWarning):
        plain, moved = (
            bise.reweight(normal_run(), moment_match=on, transport=False, **target) for on in (False, True)
        )
    assert "moment_match" in diagnostic(plain, "remedy")
    assert "moment_match" not in diagnostic(moved, "remedy")
    assert "transport=False" in diagnostic(moved, "remedy")


@pytest.mark.parametrize(("offset", "digits"), [(2459000.0, 12), (100.0, 3)])
def test_runs_are_not_taken_for_copies_where_their_draws_are_coarse(offset, digits):
    def run(seed, length):
        draws = np.round(offset + normal_run(seed=seed, shape=(4, length)).draws["x"], digits)
        return bise.Run.from_draws(normal, {"x": draws}, {"loc": offset})

    one, other = run(0, 1000), run(1, 2000)
    assert diagnostic(bise.reweight([one, other], probe=False), "ess") > 11000
    assert diagnostic(bise.reweight([one, one], probe=False), "ess") < 4100


def test_a_payoff_that_begins_beyond_the_draws_is_flagged():
    run = normal_run(shape=(4, 500))
    edge = float(run.draws["x"].max())

    def payoff(draw):
        return 1000.0 * (draw["x"] > edge)

    assert diagnostic(bise.reweight(run, {"loc": 1.3}, transport=False), "reliable")
    with pytest.warns(bise.UnreliableWarning, match="no draw reached"):
        bise.expect(run, payoff, {"loc": 1.3}, transport=False)


def test_an_event_of_the_model_that_no_draw_saw_has_an_error():
    def model(loc=0.0):
        numpyro.deterministic("rare", numpyro.sample("x", dist.Normal(loc)) > 4.0)

    result = bise.reweight(bise.Run.from_draws(model, normal_run().draws), {"loc": 1.0})
    assert stat(result, "rare") == 0
    assert_matches(result, "rare", stats.norm.sf(3.0), within=0.02)


@pytest.mark.parametrize(
    "option",
    [
        {"groups": 5},
        {"var_names": [1]},
        {"dims": 3},
        {"dims": {"x": 3}},
        {"coords": {"a": 3}},
        {"probe": 10**15},
    ],
)
def test_an_option_of_the_wrong_type_or_size_is_named(option):
    with pytest.raises(bise.BiseError, match=next(iter(option))):
        bise.reweight(normal_run(), **option)
