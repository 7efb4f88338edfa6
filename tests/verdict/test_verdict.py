"""Awkward pools and targets give the right answer, or say why they cannot."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro.contrib.control_flow import scan
from numpyro.infer.reparam import CircularReparam
from scipy import special, stats

import bise_ppl as bise
from bise_ppl._runs.adapters.recording import Recording
from problems import (
    assert_less,
    assert_matches,
    calibration,
    conflict_run,
    diagnostic,
    fit,
    hidden_mass,
    normal,
    normal_run,
    stat,
    unseen_mass,
)
from problems.families import FAMILIES


def unreliable(message, *args, call=bise.reweight, transport=False, **kwargs):
    with pytest.warns(bise.UnreliableWarning, match=message):
        result = call(*args, transport=transport, **kwargs)
    assert not diagnostic(result, "reliable").any()
    return result


def standard_run(model, **settings):
    return bise.Run.from_draws(model, normal_run().draws, settings)


@pytest.mark.study
def test_mass_that_no_draw_reached_is_flagged_and_sound_targets_are_not():
    counts = unseen_mass.flagged([bise.Pool(conflict_run(seed)) for seed in range(6)])
    assert counts.tolist() == [0, 0, 6, 6]


@pytest.mark.parametrize("case", hidden_mass.UNSOUND | hidden_mass.SOUND)
def test_spikes_and_plateaus_are_flagged_where_they_hold_mass(case):
    found = hidden_mass.counts((hidden_mass.UNSOUND | hidden_mass.SOUND)[case], seeds=3)
    assert found.to_dict() == {"flagged": 3 * (case in hidden_mass.UNSOUND), "passed and wrong": 0}


def test_a_sweep_does_not_turn_reliable_again_where_a_spike_slips_between_the_draws():
    run, sds = hidden_mass.spike([1.1], 0)[0], np.geomspace(1e-6, 2, 20)
    with pytest.warns(bise.UnreliableWarning, match="no draw reached"):
        reliable = diagnostic(bise.sweep(run, {"spike_sd": sds}, transport=False), "reliable")
    assert not reliable[sds < 1e-3].any()
    assert reliable[sds > 0.5].all()


@pytest.mark.parametrize("reverse", [False, True])
def test_a_spike_in_a_plate_inside_scan_is_found(reverse):
    def series(y, at, spike_sd=2.0):
        def step(carry, row):
            parts = dist.Normal(row["at"][:, None], jnp.stack([spike_sd, 2.0])[None])
            with numpyro.plate("unit", 2):
                x = numpyro.sample("x", dist.MixtureSameFamily(dist.Categorical(np.full((2, 2), 0.5)), parts))
                return carry, numpyro.sample("y", dist.Normal(x, 0.5), obs=row["y"])

        numpyro.deterministic("last", scan(step, 0.0, {"y": y, "at": at}, reverse=reverse)[1][-1])

    slab = hidden_mass.spike([4.0] * 5 + [1.1], 0, at=np.linspace(-7.0, 3.7, 6))[0]
    settings = {name: slab.settings[name].reshape(3, 2) for name in ("y", "at")}
    run = bise.Run.from_draws(series, {"x": slab.draws["x"].reshape(4, -1, 3, 2)}, settings)
    unreliable("no draw reached", run, {"spike_sd": 1e-5})


def test_a_spike_written_as_a_factor_is_found():
    def by_hand(y, at):
        x = numpyro.sample("x", dist.ImproperUniform(dist.constraints.real, (1,), ()))
        numpyro.factor(
            "prior", jnp.logaddexp(dist.Normal(0, 2).log_prob(x), dist.Laplace(0, 1e-7).log_prob(x))
        )
        numpyro.sample("y", dist.Normal(x, 0.5), obs=y)

    unreliable("no draw reached", hidden_mass.spike([1.1], 0)[0], model=by_hand)


def test_without_the_probe_the_result_says_so():
    run = conflict_run(0)
    for probe in (False, 10):
        result = bise.reweight(run, powers={"prior": 0.5}, probe=probe, transport=False)
        assert not diagnostic(result, "probed")
        assert_matches(result, "mu", 9.709, within=0.01)


def test_a_sweep_fails_the_stretch_beyond_a_failed_probe():
    powers = np.linspace(0.6, 1.3, 71)
    with pytest.warns(bise.UnreliableWarning, match="no draw reached"):
        study = bise.sweep(conflict_run(0), powers={"prior": powers}, transport=False)
    reliable = diagnostic(study, "reliable")
    assert reliable[powers <= 1.0].all()
    assert not reliable[powers >= 1.24].any()


@pytest.mark.study
def test_a_slice_of_the_calibration_study():
    rows = calibration.study(
        16, seed=2, kinds=("independent", "autocorrelated"), families=FAMILIES[:2], probe=False
    )
    found = calibration.judge(rows)
    assert 50 < found["passed"] < 95
    assert found["passed, true size over 400"] >= 95
    assert found["over 4 errors"] < 1
    assert 0.7 < np.sqrt(np.mean(rows["mean"][rows["reliable"]] ** 2)) < 1.25


def test_runs_that_share_no_mass_each_serve_their_own_targets():
    pool = bise.Pool([normal_run(), normal_run(50.0, seed=1)])
    study = bise.sweep(pool, {"loc": [0.5, 49.5]})
    assert_matches(study, "x", [0.5, 49.5], within=0.03)
    np.testing.assert_allclose(diagnostic(study, "share"), np.eye(2))
    error = diagnostic(study, "mcse_log_evidence_ratio")
    assert_less(np.abs(diagnostic(study, "log_evidence_ratio")), 4 * error)
    assert_less(error, 0.05)
    assert "unused" in diagnostic(study, "note")[0]
    assert "No overlap" in repr(pool)


def test_a_target_with_a_mode_in_each_of_two_groups_is_flagged():
    both = dist.MixtureSameFamily(dist.Categorical(np.full(2, 0.5)), dist.Normal(np.array([0.0, 50.0])))
    unreliable("share no mass", [normal_run(), normal_run(50.0, seed=1)], {"loc": 0.0}, priors={"x": both})


@pytest.mark.parametrize("part", [np.s_[:], np.s_[:2, ::2]])
def test_the_same_draws_twice_do_not_shrink_the_error(part):
    run = normal_run()
    again = bise.Run.from_draws(normal, {"x": run.draws["x"][part]})
    once, twice = (bise.reweight(runs, {"loc": 0.5}) for runs in (run, [run, again]))
    np.testing.assert_allclose(twice["summary"]["x"], once["summary"]["x"])
    assert diagnostic(twice, "ess") == pytest.approx(diagnostic(once, "ess"))


def test_runs_with_one_seed_do_not_shrink_the_error():
    pooled = bise.reweight([normal_run(0.01 * at) for at in range(4)], {"loc": 0.0})
    assert stat(pooled, "x", "mcse_mean") == pytest.approx(4000**-0.5, rel=0.2)


def test_copies_of_one_chain_count_once():
    result = bise.reweight(bise.Run.from_draws(normal, {"x": np.tile(normal_run().draws["x"][:1], (4, 1))}))
    assert stat(result, "x", "mcse_mean") == pytest.approx(1000**-0.5, rel=0.25)
    assert diagnostic(result, "ess") < 1100


@pytest.mark.parametrize("method", ["normalized_balanced", "mixture"])
def test_runs_of_very_different_lengths(method):
    runs = [normal_run(shape=(1, 50)), normal_run(1.0, seed=1, shape=(2, 10000))]
    assert_matches(bise.reweight(runs, {"loc": 0.2}, method=method), "x", 0.2, within=0.02)


def test_a_short_run_alone_is_too_few():
    unreliable("too few effective draws", normal_run(shape=(1, 50)))


def test_a_stuck_chain():
    x = normal_run().draws["x"].copy()
    x[0] = 0.3
    unreliable("run 0 has an R-hat", bise.Run.from_draws(normal, {"x": x}))
    unreliable("stuck", bise.Run.from_draws(normal, {"x": np.zeros((4, 1000))}))


def test_divergences_fail_a_run_only_where_it_carries_weight():
    def diverging(run, fraction):
        marks = np.arange(4000).reshape(4, -1) < 4000 * fraction
        return bise.Run(Recording(run.program.spec, run.draws, "NUTS", diverging=marks))

    unreliable("80 divergent transitions", diverging(normal_run(), 0.02))
    mild = bise.reweight(
        [diverging(normal_run(), 0.002), diverging(normal_run(4.0, seed=1), 0.5)],
        {"loc": 0.0},
        transport=False,
    )
    assert diagnostic(mild, "reliable")
    assert "8 divergent transitions" in diagnostic(mild, "note")


@pytest.mark.parametrize("stated", [{"loc": 0.15}, {"scale": 1.15}])
def test_draws_of_other_settings_are_flagged(stated):
    unreliable("not their model's", standard_run(normal, **stated))


def cut(edge=-np.inf, beyond=-np.inf):
    x = numpyro.sample("x", dist.Normal())
    numpyro.factor("cut", jnp.where(x > edge, 0.0, beyond))


def test_impossible_draws_get_no_weight():
    assert_matches(bise.reweight(standard_run(cut), {"edge": 0.0}), "x", np.sqrt(2 / np.pi), within=0.02)


def test_a_target_that_is_impossible_at_every_draw():
    result = unreliable("impossible at every draw", standard_run(cut), {"edge": 10.0})
    assert np.isnan(stat(result, "x"))


def test_a_nan_in_new_data_names_its_site():
    run = hidden_mass.spike([1.1, 0.4], 0)[0]
    # NumPyro gives a NaN observation the density 0 where it validates, as new releases do, and else NaN.
    with pytest.raises(
        (bise.UnreliableWarning, bise.BiseError), match=r"'y'.*(data for NaN|NaN, or its data)"
    ):
        bise.reweight(run, {"y": np.array([1.1, np.nan])}, transport=False)


def test_an_angle_that_drifts_by_whole_turns_has_converged():
    def heading(loc=3.0):
        with numpyro.handlers.reparam(config={"angle": CircularReparam()}):
            numpyro.deterministic("east", jnp.cos(numpyro.sample("angle", dist.VonMises(loc, 1.0))))

    mcmc = fit(heading)
    assert np.ptp(mcmc.get_samples()["angle_unwrapped"]) > 100
    for run in (mcmc, bise.Run.from_draws(heading, mcmc.get_samples(group_by_chain=True))):
        result = bise.reweight(run, {"loc": 2.6})
        assert_matches(result, "east", np.cos(2.6) * special.i1(1) / special.i0(1), within=0.03)
        assert "'angle_unwrapped', which drifts by whole turns" in diagnostic(result, "note")


@pytest.mark.parametrize("beyond", [np.nan, np.inf])
def test_undefined_densities_are_named(beyond):
    unreliable("NaN or \\+inf at some draws.*'cut'", standard_run(cut), {"edge": -2.0, "beyond": beyond})


def test_a_hidden_bound_raises_no_false_alarm_and_its_removal_is_flagged():
    run = bise.Run.from_draws(cut, {"x": np.abs(normal_run().draws["x"])}, {"edge": 0.0})
    assert_matches(
        bise.reweight(run, {"edge": 0.5}, transport=False),
        "x",
        stats.truncnorm.mean(0.5, np.inf),
        within=0.02,
    )
    unreliable("support is wider", run, {"edge": -1.0})


def test_fifty_runs():
    pool = bise.Pool([normal_run(0.5 * at, seed=at, shape=(2, 200)) for at in range(50)])
    study = bise.sweep(pool, {"loc": [3.3, 20.1]}, method="mixture")
    assert_matches(study, "x", [3.3, 20.1], within=0.04)
    error = diagnostic(study, "mcse_log_evidence_ratio")
    assert_less(np.abs(diagnostic(study, "log_evidence_ratio")), 4 * error)
    assert_less(error, 0.25)


@pytest.mark.study
def test_a_thousand_dimensions():
    run = normal_run(size=(1000,))
    result = bise.reweight(run, {"loc": 0.02}, transport=False)
    assert diagnostic(result, "reliable")
    assert np.std((stat(result, "x") - 0.02) / stat(result, "x", "mcse_mean")) == pytest.approx(0.95, abs=0.1)
    unreliable("too few", run, {"loc": 0.2})


def test_a_heavy_tailed_quantity_is_flagged_where_the_weights_are_sound():
    def model():
        numpyro.deterministic("ratio", 1 / numpyro.sample("x", dist.Normal()))

    result = bise.reweight(standard_run(model), transport=False)
    assert diagnostic(result, "reliable")
    assert [stat(result, name, "heavy_tailed") for name in ("x", "ratio")] == [0, 1]
    own = unreliable("quantity has a heavy tail", normal_run(), lambda draw: 1 / draw["x"], call=bise.expect)
    assert diagnostic(own, "pareto_k") > 0.7


def test_an_event_that_no_draw_saw_has_an_error():
    result = bise.expect(normal_run(), lambda draw: draw["x"] > 4.2)
    assert stat(result, "value") == 0
    assert stats.norm.sf(4.2) < stat(result, "value", "mcse_mean") < 1e-3
