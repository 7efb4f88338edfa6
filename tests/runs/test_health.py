"""A run's divergences, and its checks against its model, at any offset and in either precision."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import stats

import bise_ppl as bise
from bise_ppl._jaxpr.versions import enable_x64
from bise_ppl._runs.adapters.recording import LastState, Recording
from bise_ppl._runs.health.symptoms import Symptom
from problems import assert_matches, diagnostic, normal, normal_run, stat
from tests.runs.test_not_plain_chains import FORMS, SHAPE, X, as_tree

FEW = np.arange(4000).reshape(SHAPE) % 50 == 7
JULIAN = 2459000.0


@pytest.mark.parametrize("form", FORMS)
def test_max_divergences_is_the_share_that_passes(form):
    draws = form("diverging", FEW)
    with pytest.warns(bise.UnreliableWarning, match="80 divergent.*max_divergences=0.01"):
        bise.reweight(bise.Run.from_draws(normal, draws), probe=False, transport=False)
    run = bise.Run.from_draws(normal, draws, max_divergences=0.02)
    np.testing.assert_array_equal(run.recording.diverging, FEW)
    result = bise.reweight(run, probe=False, transport=False)
    assert_matches(result, "x", 0.0, within=0.02)
    assert "80 divergent" in diagnostic(result, "note")


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("yes", "no"), [("TRUE", "FALSE"), ("True", " false"), ("1", "0"), (1.0, 0.0)])
def test_divergences_are_read_however_they_are_spelled(form, yes, no):
    run = bise.Run.from_draws(normal, form("divergent__", np.where(FEW, yes, no)))
    np.testing.assert_array_equal(run.recording.diverging, FEW)


@pytest.mark.parametrize("form", FORMS)
def test_missing_divergences_are_noted_and_unclear_ones_refused(form):
    for draws in (form("lp__", X), form("diverging", np.full(SHAPE, np.nan))):
        health = bise.Run.from_draws(normal, draws).health
        assert not health.unconverged
        assert Symptom.DIVERGENCES_UNRECORDED in health.symptoms
    with pytest.raises(bise.BiseError, match=r"'diverging' must be true or false.* 80 of its values"):
        bise.Run.from_draws(normal, form("diverging", np.where(FEW, np.nan, 0)))


def test_pymcs_running_count_is_no_flag_and_its_steps_may_each_diverge():
    data = {
        name: group.to_dataset()
        for name, group in as_tree("divergences", FEW.cumsum(axis=1)).children.items()
    }
    data["sample_stats"]["diverging"] = (
        ("chain", "draw", "step"),
        np.stack([FEW & (X > 0), FEW & (X < 0)], -1),
    )
    np.testing.assert_array_equal(bise.Run.from_arviz(normal, data).recording.diverging, FEW)


def test_a_prior_has_no_divergences_to_record():
    assert not bise.Run.from_prior(normal).health.symptoms


def test_divergences_follow_a_posterior_that_was_thinned_or_shuffled():
    data = {
        name: group.to_dataset().assign_coords(draw=range(1000))
        for name, group in as_tree("diverging", FEW).children.items()
    }
    thinned = data | {"posterior": data["posterior"].isel(draw=slice(None, None, -2))}
    run = bise.Run.from_arviz(normal, thinned, max_divergences=0.05)
    np.testing.assert_array_equal(run.recording.diverging, FEW[:, 1::2])
    with pytest.raises(bise.BiseError, match="does not have the posterior's chains and draws"):
        bise.Run.from_arviz(normal, data | {"sample_stats": data["sample_stats"].isel(draw=slice(500))})


def test_islands_are_not_judged_again_and_each_is_one_batch():
    apart = np.random.default_rng(0).normal(size=(64, 1)) + X[0, :50] / 100
    source = normal_run()
    run = bise.Run(Recording(source.program.spec, {"x": apart}, "transport", islands=True), source.program)
    assert run.program is source.program
    assert not run.health.unconverged
    assert run.mixing.typical_time > 40
    assert run.layout.time == 50


def shifted(offset=0.0, unit=1.0):
    numpyro.sample("x", dist.Normal(offset, unit))


@pytest.mark.parametrize(("offset", "unit"), [(0.0, 1.0), (JULIAN, 0.01), (1.7e9, 60.0), (0.0, 1e-9)])
def test_the_checks_see_the_same_at_any_offset_and_scale(offset, unit):
    def mismatched(error=0.0, gap=None):
        draws = {"x": offset + unit * (X + error)}
        run = bise.Run.from_draws(shifted, draws, {"offset": offset, "unit": unit})
        if gap is not None:
            ends = draws["x"][:, -1] + unit * gap
            state = LastState({"x": ends}, -stats.norm.logpdf(ends, offset, unit), None)
            run = bise.Run(replace(run.recording, last_state=state))
        return bool(run.health.mismatched)

    assert [mismatched(), mismatched(0.2), mismatched(gap=0.0), mismatched(gap=0.2)] == [False, True] * 2


@pytest.mark.parametrize(
    "prior",
    [
        lambda: dist.Uniform(1000.1, 1000.2),
        lambda: dist.Pareto(0.7, 30000.0),
        lambda: dist.Beta(0.2, 0.2),
        lambda: dist.Dirichlet(jnp.full(5, 0.1)),
    ],
)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_float32_draws_on_a_bound_are_their_models(prior, dtype):
    def model():
        numpyro.sample("x", prior())

    run = bise.Run.from_draws(model, {"x": np.asarray(prior().sample(jax.random.key(0), SHAPE), dtype)})
    assert not run.health.mismatched
    assert bise.Pool(run).pooled.usable.mean() > 0.999


def test_draws_past_a_bound_at_a_date_are_not_taken_for_rounding():
    def model():
        numpyro.sample("x", dist.Uniform(JULIAN, JULIAN + 1))

    x = JULIAN + np.random.default_rng(0).uniform(0, 1.1, SHAPE)
    assert Symptom.OUTSIDE_SUPPORT in bise.Run.from_draws(model, {"x": x}).health.symptoms


@jax.custom_jvp
def with_a_float32_tangent(x):
    return x * 1.0


@jax.custom_vjp
def with_a_float32_cotangent(x):
    return x * 1.0


with_a_float32_tangent.defjvp(lambda x, dx: (x[0] * 1.0, jnp.float32(dx[0])))
with_a_float32_cotangent.defvjp(lambda x: (x * 1.0, None), lambda _, dy: (jnp.float32(dy),))


@pytest.mark.parametrize("function", [with_a_float32_tangent, with_a_float32_cotangent])
def test_float64_draws_of_a_float32_model_are_still_checked(function):
    def model():
        numpyro.sample("y", dist.Normal(function(numpyro.sample("x", dist.Normal())), 1.0), obs=1.0)

    right, wrong = (bise.Run.from_draws(model, {"x": mean + X * 0.5**0.5}).health for mean in (0.5, 0.7))
    assert not right.mismatched
    assert wrong.mismatched


OUTSIDE = {"y": 1.0, "array": np.ones(3), "inside a callback": np.float32(0.0)}


def reads_outside(scale=1.0, callback=False):
    x = numpyro.sample("x", dist.Normal(0.0, scale))
    if callback:
        shape = jax.ShapeDtypeStruct((), np.float32)
        x += jax.pure_callback(lambda: OUTSIDE["inside a callback"], shape, vmap_method="sequential")
    numpyro.sample("y", dist.Normal(x, 1.0), obs=OUTSIDE["y"])
    numpyro.sample("z", dist.Normal(x, 1.0), obs=OUTSIDE["array"])


def outside_run(seed=0, **settings):
    x = np.random.default_rng(seed).normal(0.8, 0.2**0.5, SHAPE)
    return bise.Run.from_draws(reads_outside, {"x": np.float32(x)}, settings)


@pytest.mark.parametrize(
    ("name", "value", "site"),
    [
        ("y", 1.01, "'y'"),
        ("array", np.array([1, 1, 1.1]), "'z'"),
        ("inside a callback", np.float32(0.1), "'y'"),
    ],
)
def test_a_change_outside_the_model_is_refused_here_and_after_pickling(name, value, site, monkeypatch):
    run = outside_run(callback=name == "inside a callback")
    pool, parcel = bise.Pool(run), pickle.dumps(run)
    assert_matches(bise.reweight(pool, probe=False), "x", 0.8, within=0.01)
    with monkeypatch.context() as patch:
        patch.setitem(OUTSIDE, name, value)
        for call in (
            lambda: bise.reweight(pool),
            lambda: bise.sweep([run], {"scale": [1, 2]}),
            lambda: bise.sensitivity(run),
            lambda: pickle.loads(parcel),
        ):
            with pytest.raises(bise.BiseError, match=f"no longer gives the density.* at {site}"):
                call()
    assert_matches(bise.reweight(pickle.loads(parcel), probe=False), "x", 0.8, within=0.01)


def test_a_run_is_the_same_where_it_is_unpickled_in_another_precision():
    run = outside_run()
    parcel = pickle.dumps(run)
    with enable_x64(True):
        assert pickle.loads(parcel).program.graph.x64 != run.program.graph.x64


def test_the_draws_show_a_fixed_element_and_not_its_stand_in():
    source = normal_run(size=(2,))
    spec = replace(source.program.spec, priors={"x[1]": dist.Delta(3.0)})
    run = bise.Run(Recording(spec, source.draws, "transport"))
    np.testing.assert_array_equal(run.draws["x"], np.where([True, False], source.draws["x"], 3.0))
    np.testing.assert_array_equal(run.recording.draws["x"], source.draws["x"])


def test_a_pool_is_checked_once_by_its_oldest_run(monkeypatch):
    old, checked = outside_run(), []
    monkeypatch.setitem(OUTSIDE, "y", 1.01)
    pool = bise.Pool([outside_run(1), old, outside_run(2)])
    with pytest.raises(bise.BiseError, match="no longer gives"):
        bise.reweight(pool)
    monkeypatch.setattr(bise.Run, "check_unchanged", lambda run: checked.append(run))
    bise.reweight(pool, probe=False)
    assert checked == [old]


def test_threads_that_share_a_new_run_agree():
    run = normal_run(shape=(4, 999))
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda _: bise.reweight(run, {"loc": 0.2}, probe=False), range(4)))
    assert_matches(results[0], "x", 0.2, within=0.02)
    assert len({float(stat(result, "x")) for result in results}) == 1
