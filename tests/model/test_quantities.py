"""`expect`, the groups that ArviZ reads, and the names of dims."""

import functools
import math

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import deterministic, plate, sample
from scipy import special
from scipy.stats import norm

import bise_ppl as bise
from problems import assert_matches, normal_run
from tests.model.gallery import CASES, Y, walked
from tests.model.truths import SHAPE, location, reweight, rng, run_of

GROUPS = ("posterior_predictive", "log_likelihood", "log_prior", "observed_data")
NOISE = rng(3)


def expect(fn, run=None, settings=None):
    return bise.expect(run or normal_run(), fn, settings or {"loc": 0.3}, probe=False)


@pytest.mark.parametrize(
    ("fn", "truth"),
    [
        (lambda draw: draw["x"] > 0, norm.cdf(0.3)),
        (lambda draw: 1 if draw["x"] > 0 else 0, norm.cdf(0.3)),
        (lambda draw: special.ndtr(draw["x"]), norm.cdf(0.3 / np.sqrt(2))),
        (lambda draw: [math.cos(draw["x"]), draw["x"]], [np.cos(0.3) * np.exp(-0.5), 0.3]),
        (lambda draw: draw["x"] + NOISE.normal() > 0, norm.cdf(0.3 / np.sqrt(2))),
    ],
    ids=["traceable", "if", "scipy", "list", "numpy noise"],
)
def test_expect(fn, truth):
    assert_matches(expect(fn), "value", truth, within=0.02)


def test_expect_sees_sites_recomputed_under_each_target():
    def model(gain=1.0):
        deterministic("out/y", gain * sample("x", dist.Normal(1.0)))

    run, gains = run_of(model, {"x": np.float32(rng().normal(1, 1, SHAPE))}), np.linspace(1, 2, 9)
    traced, draw_by_draw = lambda draw: {"y": draw["out/y"]}, lambda draw: {"y": float(draw["out.y"])}
    for fn, grid in ((traced, gains), (draw_by_draw, gains[[0, -1]])):
        assert_matches(bise.expect(run, fn, grid={"gain": grid}, probe=False), "y", grid, within=0.04)


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda draw: draw["xx"], "Did you mean 'x'"),
        (lambda draw: None, "nothing was returned"),
        (lambda draw: "1", "not real numbers"),
        (lambda draw: jnp.exp(1j * draw["x"]), "not real numbers"),
        (lambda draw: math.sqrt(draw["x"] + 2), "It raised ValueError"),
        (lambda draw: [0.0] * (1 + (draw["x"] > 2)), "differ from draw to draw"),
    ],
)
def test_a_bad_function_is_refused(fn, message):
    with pytest.raises(ValueError, match=message):
        expect(fn)


def rows(y, scale=1.0):
    x = sample("x", dist.Normal(0, scale))
    with plate("row", len(y)):
        sample("y", dist.Normal(x, 2.0), obs=y)


DATA = np.r_[Y, 3.0, -1.0, 0.2, 2.4]


@functools.cache
def full():
    run = run_of(rows, {"x": location(DATA[:7], 1, 2).draws()[..., 0]}, y=DATA[:7])
    return reweight(run, {"y": DATA, "scale": 0.8}, groups=GROUPS)


def test_the_groups_are_the_targets():
    result = full()
    x = result["posterior"]["x"].values
    np.testing.assert_allclose(result["observed_data"]["y"], DATA, 1e-6)
    np.testing.assert_allclose(result["log_prior"]["x"], norm.logpdf(x, 0, 0.8), 1e-5)
    np.testing.assert_allclose(result["log_likelihood"]["y"], norm.logpdf(DATA, x[..., None], 2), 1e-5)
    replicas = result["posterior_predictive"]["y"]
    assert replicas.dims == ("chain", "draw", "row")
    noise = (replicas.values - x[..., None]) / 2
    assert abs(noise.mean()) < 4 / np.sqrt(noise.size)
    assert abs(noise.var() - 1) < 4 * np.sqrt(2 / noise.size)


# ArviZ 0.23 draws with a call that Matplotlib has deprecated.
@pytest.mark.filterwarnings("ignore:Passing a dict or None as alias_mapping")
def test_arviz_checks_the_predictions_of_a_result():
    import arviz as az
    import matplotlib.pyplot as plt

    data, old = bise.to_arviz(full()), az.__version__.startswith("0.")
    az.plot_ppc(data, num_pp_samples=3) if old else az.plot_ppc_dist(data, num_samples=3, kind="ecdf")
    assert plt.gcf().axes[0].lines


@pytest.mark.parametrize("name", ["random_walk_in_scan", "reverse_scan"])
def test_the_groups_of_a_scan(name):
    case = CASES[name]()
    result = reweight(run_of(case.model, case.draws, **case.settings), case.change, groups=GROUPS)
    x = result["posterior"]["x"].values[..., :: -1 if "reverse" in name else 1]
    np.testing.assert_allclose(result["log_likelihood"]["y"], norm.logpdf(Y, x), 1e-5)
    noise = result["posterior_predictive"]["y"].values - x
    assert abs(noise.var() - 1) < 4 * np.sqrt(2 / noise.size)


def test_groups_that_a_model_cannot_give_are_refused():
    case = CASES["enumerated_mixture"]()
    with pytest.raises(ValueError, match="'z' is summed out"):
        reweight(run_of(case.model, case.draws, **case.settings), groups="log_likelihood")
    with pytest.raises(ValueError, match="Did you mean 'log_prior'"):
        reweight(normal_run(), groups="logprior")


def test_dims_of_a_site_with_an_event():
    def model():
        x = sample("x", dist.Normal().expand([4]).to_event(1))
        with plate("row", 3):
            sample("y", dist.Normal(x, 1.0).to_event(1), obs=np.ones((3, 4)))

    options = {"dims": {"x": ["side"], "y": ["case", "side"]}, "coords": {"side": list("nesw")}}
    run = run_of(model, {"x": walked(Y).draws()})
    result = reweight(run, groups=GROUPS, **options)
    assert result["summary"]["x"].coords["side"].values.tolist() == list("nesw")
    assert result["posterior_predictive"]["y"].dims == ("chain", "draw", "case", "side")
    assert result["log_likelihood"]["y"].dims == ("chain", "draw", "case")
    assert result["log_prior"]["x"].dims == ("chain", "draw")
    assert reweight(run, groups=GROUPS, dims={"y": ["side"]})["log_likelihood"]["y"].dims[-1] == "row"
    for bad, message in (
        ({"dims": {"xx": ["side"]}}, "Did you mean 'x'"),
        ({"dims": {"x": ["a", "b"]}}, "names 2 dims"),
        ({"coords": {"row": [1, 2]}}, "2 labels for 'row'"),
    ):
        with pytest.raises(ValueError, match=message):
            reweight(run, **bad)


def test_sites_keep_names_that_dims_would_have():
    names = ["run", "statistic", "chain", "draw", "sample", "loc", "summary"]

    def model(loc=0.0):
        for name in names:
            sample(name, dist.Normal(loc))
        with plate("unit", 2):
            deterministic("other", sample("wide", dist.Normal(loc)))

    draws = {name: np.float32(rng(at).normal(size=SHAPE)) for at, name in enumerate(names)}
    run = run_of(model, draws | {"wide": np.float32(rng(9).normal(size=(*SHAPE, 2)))})
    study = bise.sweep(run, {"loc": [0.0, 0.1]}, groups=("posterior", "weights"), probe=False)
    assert study["summary"]["statistic"].dims == ("loc_", "statistic_")
    assert study["posterior"]["chain"].dims == ("loc_", "chain_", "draw_")
    assert study["diagnostics"]["share"].dims == ("loc", "run")
    for name in names:
        mean, error = (study["summary"][name].sel(statistic_=row).values for row in ("mean", "mcse_mean"))
        assert (np.abs(mean - [0, 0.1]) < 4 * error).all()
        assert (error < 0.02).all()


def test_a_site_named_like_a_dim_of_another():
    result = reweight(
        run_of(lambda: sample("x", dist.Normal().expand([4])), {"x": walked(Y).draws()}), dims={"x": ["x"]}
    )
    assert result["summary"]["x"].dims == ("statistic", "x_")
