"""`robustness` on a pooled mean, whose posterior under any prior and any rows is known."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import bise_ppl as bise
from problems import assert_matches, stat
from problems.pooled_mean import GROUPS, PooledMean
from tests.model.gallery import CASES
from tests.report import results


@pytest.fixture
def printed(capsys):
    def run(result):
        bise.report(result)
        return " ".join(capsys.readouterr().out.split())

    return run


def test_it_invents_nothing_on_a_sound_model(printed):
    checks = results.sound()
    assert list(checks.children) == ["fit", "powers", "priors", "folds", "tipping"]
    assert checks["holds"].item() is checks["probed"].item() is True
    assert "log_bayes_factor" not in checks["priors/effect_scale/diagnostics"]
    assert np.isnan(checks["tipping/rows/count"])
    page = printed(checks)
    assert "It stayed above 0 under every prior that was tried, and without any one row." in page
    assert "What did not hold" not in page
    assert "robust" not in page


def test_every_number_is_that_of_the_changed_posterior():
    truth, checks = PooledMean.sound(), results.sound()
    scales, locs = np.geomspace(0.25, 4, 9), np.linspace(-2, 2, 9)
    np.testing.assert_allclose(checks["priors/effect_scale/summary"]["effect.scale"], scales)
    assert_matches(
        checks["priors/effect_scale"], "effect", [truth.mean(scale=s) for s in scales], within=0.02
    )
    assert_matches(checks["priors/effect_location"], "effect", [truth.mean(loc=m) for m in locs], within=0.02)
    assert_matches(checks["folds"], "effect", [truth.mean(without=[row]) for row in range(12)], within=0.02)


def test_it_finds_a_planted_dependence_on_the_prior(printed):
    truth, checks = PooledMean.weak(), results.on_the_prior()
    assert not checks["holds"]
    point = checks["tipping/priors/effect_location"]
    exact = -np.sum(truth.y / truth.sigma**2)
    assert abs(point["value"] - exact) < point["upper"] - point["lower"] < 0.2
    held, failed = printed(checks).split("What did not hold:")
    assert "Without any one of the 12 rows, the mean of effect stays above 0" in held
    assert (
        "the location of the prior on effect changes, the mean of effect crosses 0 at effect.loc = -0."
        in failed
    )


def test_it_finds_a_planted_dependence_on_one_group(printed):
    truth, checks = PooledMean.lopsided(), results.on_a_group()
    assert not checks["holds"]
    groups = checks["folds/summary"]["fold"].values
    assert_matches(
        checks["folds"], "effect", [truth.mean(without=each == GROUPS) for each in groups], within=0.02
    )
    assert (checks["tipping/rows/count"], checks["tipping/rows/removed"].values[0]) == (1, "<b>north</b>")
    held, failed = printed(checks).split("What did not hold:")
    assert "the prior on effect (scale and location), the mean of effect stays above 0" in held
    assert failed.startswith(" - Without <b>north</b>, the mean of effect crosses 0")


def test_it_follows_the_end_of_an_interval_and_a_probability():
    truth = PooledMean.sound()
    checks = bise.robustness(truth.run(), "effect", threshold=0.9, statistic="q2.5")
    assert stat(checks["fit"], "effect") > 0.9 > stat(checks["fit"], "effect", "q2.5")
    assert checks["tipping/rows"].attrs["statistic"] == "q2.5"
    checks = bise.robustness(truth.run(), fn=lambda draw: draw["effect"] > 0.5, threshold=0.95)
    assert checks["holds"]


def test_a_call_that_noise_leaves_open_is_settled_with_more_draws():
    truth = PooledMean.weak()
    # The narrowest prior brings the mean down to 0.022, which the fit's own draws give to about 0.004.
    checks = bise.robustness(truth.run(), threshold=0.007)
    narrowest = checks["priors/effect_scale"].isel({"effect.scale": 0})
    assert_matches(narrowest, "effect", truth.mean(scale=0.25), within=0.0035)
    assert stat(narrowest, "effect") - 2 * stat(narrowest, "effect", "mcse_mean") > 0.007


def test_an_unreliable_check_that_could_have_crossed_does_not_hold(printed):
    with pytest.warns(bise.UnreliableWarning, match="could not be made: folds") as caught:
        checks = bise.robustness(
            PooledMean.lopsided().run(), threshold=-5, folds=GROUPS, transport=False, probe=False
        )
    assert len(caught) == 1
    assert not checks["holds"]
    page = printed(checks)
    assert "could not settle whether it stays above -5" in page
    assert "Not probed in" in page.split("What ")[0]
    assert not checks["probed"]


def test_a_check_that_does_not_apply_gives_its_reason_and_stops_no_other(printed):
    def model():
        numpyro.sample("flat", dist.ImproperUniform(dist.constraints.unit_interval, (), ()))
        numpyro.sample("share", dist.Uniform(0, 1))
        numpyro.sample("x", dist.Normal(5.0, np.array([1.0, 0.5])).to_event(1))

    rng = np.random.default_rng(0)
    draws = {"flat": rng.uniform(size=(2, 1000)), "x": rng.normal(5, [1, 0.5], (2, 1000, 2))}
    draws["share"] = rng.uniform(size=(2, 1000))
    checks = bise.robustness(bise.Run.from_draws(model, draws, {}), "x", threshold=0)
    assert checks["holds"]
    shifts = checks["priors/x_location/summary"]["x_shift_in_sds"].values
    assert_matches(checks["priors/x_location"], "x", 5 + np.outer(shifts, [1, 0.5]), within=0.2)
    page = printed(checks)
    assert f"No row was left out. {checks['folds'].attrs['skipped']}" in page
    assert "The prior on flat was not varied" in page
    assert "The prior on share was not varied" in page


def test_the_result_saves_loads_and_reports_again(printed, tmp_path):
    checks = results.on_a_group()
    bise.save(checks, tmp_path / "checks.nc")
    loaded = bise.load(tmp_path / "checks.nc")
    assert printed(loaded) == printed(checks)
    assert bise.table(loaded).equals(bise.table(checks))
    assert bise.table(loaded, formatted=True)["check"].value_counts().to_dict() == {
        "priors": 18,
        "folds": 4,
        "fit": 1,
    }
    for name in ("fit", "powers", "priors/effect_scale", "folds", "tipping/rows"):
        assert "effect" in printed(loaded[name])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"var_names": "efect"}, "Did you mean 'effect'"),
        ({"threshold": "0"}, "threshold must be one finite number"),
        ({"threshold": np.nan}, "threshold must be one finite number"),
        ({"statistic": "median"}, "It is called 'q50'"),
        ({"statistic": "q2.5", "ci_prob": 0.8}, "needs ci_prob=0.95"),
        ({"folds": ["a", "b"]}, "12"),
        ({"max_share": 10}, "max_share must"),
        ({"fn": abs, "var_names": "effect"}, "not both"),
        ({"seed": -1}, "seed must"),
        ({"sigma": 2.0}, "Unknown option 'sigma'"),
    ],
)
def test_bad_input_is_refused(options, message):
    with pytest.raises(bise.BiseError, match=message):
        bise.robustness(results.pooled_mean(), **options)


@pytest.mark.study
@pytest.mark.filterwarnings("ignore::bise_ppl.UnreliableWarning")
@pytest.mark.parametrize("name", CASES)
def test_it_runs_on_every_model_of_the_gallery(name, tmp_path):
    case = CASES[name]()
    checks = bise.robustness(bise.Run.from_draws(case.model, case.draws, case.settings), threshold=0)
    refused = [node.name for node in checks.subtree if "failed" in node.attrs]
    # Nothing tells whether that model's factor is a prior or a likelihood.
    assert refused == (["powers"] if name == "ordered_cutpoints" else [])
    assert checks["fit/diagnostics/reliable"]
    bise.report(checks, path=tmp_path / "appendix.html")
