"""What ArviZ makes of our results, on whichever of its versions is installed."""

import copy
import inspect
import pickle

import arviz as az
import numpy as np
import numpyro.distributions as dist
import pytest
import xarray as xr
from numpyro import sample
from scipy.stats import norm

import bise_ppl as bise
from bise_ppl._result import elpd

IS_OLD = az.__version__.startswith("0.")
Y = np.random.default_rng(0).normal(1, 1, 12)


def compare(models, **options):
    return az.compare(models, **options, **({} if IS_OLD else {"round_to": "none"}))


def scored(values, *, kind="loo", reliable=True, **attrs):
    """A cross-validation in which each row is a fold."""
    count = len(values)
    along_folds = {
        "elpd_fold": values,
        "reliable": np.arange(count) >= 1 - reliable,
        "pareto_k": np.zeros(count),
    }
    return xr.Dataset(
        {"elpd": values.sum(), "se": 1.0, "p": 1.0}
        | {"elpd_i": ("observation", values), "fold_of": ("observation", np.arange(count))}
        | {name: ("fold", array) for name, array in along_folds.items()},
        {"observation": np.arange(count), "fold": np.arange(count)},
        {"kind": kind, "draws": 4000, **attrs},
    )


def model(y, scale=5.0):
    sample("y", dist.Normal(sample("mu", dist.Normal(0.0, scale))), obs=y)


def run_of(y):
    precision = y.size + 1 / 25
    draws = np.random.default_rng(1).normal(y.sum() / precision, precision**-0.5, (4, 500))
    return bise.Run.from_draws(model, {"mu": draws}, {"y": y})


@pytest.mark.parametrize("shape", [(12, 1), (3, 4)])
def test_differences_from_the_scores_of_arviz_are_by_row_in_any_shape(shape):
    data = bise.to_arviz(bise.reweight(run_of(Y.reshape(shape)), groups="log_likelihood"))
    theirs = az.loo(data, pointwise=True)
    differences = np.linspace(0.1, 0.9, 12)
    ours = bise.to_arviz(scored(np.ravel(theirs["loo_i" if IS_OLD else "elpd_i"]) - differences))
    for other in (theirs, data):
        row = compare({"ours": ours, "theirs": other}).loc["ours"]
        assert abs(row["elpd_diff"]) == pytest.approx(differences.sum())
        assert row["dse"] == pytest.approx(np.sqrt(12) * differences.std())


def test_stacking_weights_do_not_depend_on_how_large_the_folds_are():
    # Each model predicts some folds far better than the other, so the weights are those shares.
    first = np.array([0.0, 0, 0, -50])
    sizes = np.array([900, 2000, 1500, 30])
    models = {
        "first": scored(first - sizes, kind="folds"),
        "second": scored(-50 - first - sizes, kind="folds"),
    }
    table = compare({name: bise.to_arviz(scores, joint=True) for name, scores in models.items()})
    assert list(table["weight"]) == pytest.approx([0.75, 0.25], abs=0.01)
    assert abs(table["elpd_diff"]["second"]) == pytest.approx(100)
    assert table["elpd_loo" if IS_OLD else "elpd"]["first"] == -4480


def test_the_error_of_a_difference_allows_for_origins_that_overlap():
    steps = np.random.default_rng(2).normal(0.1, 0.2, 2004)
    differences = np.convolve(steps, np.ones(5), "valid")
    series = {"kind": "future", "horizon": 5, "future": 10}
    models = {"better": scored(differences - 3, **series), "worse": scored(np.full(2000, -3.0), **series)}
    row = compare({name: bise.to_arviz(each) for name, each in models.items()}, method="pseudo-BMA").loc[
        "worse"
    ]
    assert abs(row["elpd_diff"]) == pytest.approx(differences.sum())
    # Nearly every step counts five times in the sum.
    assert row["dse"] == pytest.approx(5 * 0.2 * np.sqrt(2000), rel=0.15)


def test_a_comparison_warns_of_an_unreliable_score():
    values = norm.logpdf(Y)
    models = {
        "sound": bise.to_arviz(scored(values)),
        "shaky": bise.to_arviz(scored(values - 1, reliable=False)),
    }
    with pytest.warns(bise.UnreliableWarning, match="'shaky' is unreliable, in 1 of its folds"):
        table = compare(models)
    assert list(table["warning" if IS_OLD else "diag_elpd"].astype(bool)) == [False, True]


def test_an_arviz_that_does_not_copy_the_scores_is_warned_of(monkeypatch):
    monkeypatch.setattr(inspect.getmodule(az.compare), "deepcopy", dict)
    monkeypatch.setattr(elpd, "_compare_adapts", elpd._compare_adapts.__wrapped__)
    with pytest.warns(bise.UnreliableWarning, match="version of ArviZ"):
        bise.to_arviz(scored(Y))


def test_scores_are_copied_and_pickled_as_they_are():
    data = bise.to_arviz(scored(Y - 1000))
    for again in (copy.deepcopy(data), pickle.loads(pickle.dumps(data))):
        np.testing.assert_array_equal(again["loo_i" if IS_OLD else "elpd_i"], Y - 1000)


def test_a_resample_with_repeats_is_not_offered_to_loo():
    result = bise.reweight(run_of(Y), {"scale": 0.7}, groups="log_likelihood", probe=False)
    expected = norm.logpdf(Y, result["posterior"]["mu"].values[..., None])
    np.testing.assert_allclose(result["log_likelihood"]["y"], expected, rtol=1e-5)
    as_released = result.copy()
    as_released["log_likelihood"] = result["log_likelihood"].to_dataset().rename(resampled_draw="draw")
    # Only ArviZ 1.x reads a raw result.
    for data in [bise.to_arviz(result), bise.to_arviz(as_released)] + ([] if IS_OLD else [result]):
        with pytest.raises((KeyError, ValueError, AttributeError), match="draw"):
            az.loo(data)


def test_the_repeats_of_a_sampler_that_rejects_often_are_offered_to_loo():
    sticky = np.repeat(run_of(Y).draws["mu"][:, :250], 2, axis=1)
    run = bise.Run.from_draws(model, {"mu": sticky}, {"y": Y})
    assert "draw" in bise.reweight(run, groups="log_likelihood", probe=False)["log_likelihood"].dims


def test_a_run_stands_for_its_own_posterior():
    run = run_of(Y)
    np.testing.assert_array_equal(bise.to_arviz(run).posterior["mu"], run.draws["mu"])
