from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import xarray as xr
from scipy import stats

import bise_ppl as bise
from problems import Schools
from tests.studies import conjugate
from tests.studies.conjugate import Y, assert_near, posterior, slope

derivatives = partial(bise.derivatives, probe=False)
NOISE = np.random.default_rng(0).normal(size=(4, 1000))


def run_of(model, x=NOISE, **settings):
    return bise.Run.from_draws(model, {"x": x}, settings, check=False)


def truth(name, at, quantity="mu"):
    def mean(value):
        settings = at | {name: value}
        mu = posterior(**settings)[0]
        return mu if quantity == "mu" else (mu - settings["loc"]) / settings["scale"]

    return slope(mean, at[name])


def test_every_setting_matches_the_closed_form_and_is_ranked(tmp_path):
    at = {"loc": 0.0, "scale": 2, "noise": 2.0}
    found = derivatives(conjugate.run(**at))
    assert found["mu"].dims == ("setting", "statistic")
    assert found.attrs["left_out"] == "y"
    assert found["reliable"].all()
    assert not found["probed"]
    assert set(found["how"].values) == {"autodiff"}
    for name in at:
        one = found.sel(setting=name)
        assert float(one["step"]) == pytest.approx(2, rel=1e-3)
        assert_near(one["mu"], truth(name, at), 0.03)
        assert_near(one["z"], truth(name, at, "z"), 0.03)
        assert_near(one["mu"], 2 * truth(name, at) / posterior(**at)[1], 0.07, "standardized")
    largest = abs(found.sel(statistic="standardized").to_dataarray()).max("variable").values
    assert found["setting"].values[0] == "loc"
    assert (np.diff(largest) < 0).all()
    found.to_netcdf(tmp_path / "found.nc")
    xr.testing.assert_equal(xr.load_dataset(tmp_path / "found.nc"), found)


@pytest.mark.parametrize("method", ["normalized_balanced", "mixture"])
def test_a_pool_gives_derivatives_between_its_runs(method):
    pool = bise.Pool([conjugate.run(0, loc=-1.0), conjugate.run(1, loc=2.0)])
    at = {"loc": 0.3, "scale": 1.0, "noise": 2.0}
    found = derivatives(pool, {"loc": 0.3}, wrt=["loc", "scale"], var_names="mu", method=method)
    for name in ("loc", "scale"):
        assert_near(found["mu"].sel(setting=name), truth(name, at), 0.05)
    # The mean of a normal prior moves by one prior sd, wherever the origin lies.
    np.testing.assert_allclose(found["step"], 1, rtol=1e-3)
    with pytest.raises(bise.BiseError, match="differ in 'loc'"):
        derivatives(pool)


def test_data_come_in_when_named_and_fn_takes_the_sites_place():
    mean, sd = posterior()
    found = derivatives(conjugate.run(), wrt="y", fn=lambda draw: draw["mu"] > 0)
    assert sorted(found["setting"].values) == [f"y[{row}]" for row in range(5)]
    assert_near(found["value"], stats.norm.pdf(mean / sd) * sd / 4, 0.002)


def test_eight_schools_matches_quadrature():
    found = derivatives(Schools().run(), var_names=["tau", "theta"])
    assert found.attrs["left_out"] == "y, sigma"
    assert found["theta"].dims == ("setting", "statistic", "school")
    exact = slope(lambda scale: Schools(scale).mean["theta"], 5.0)
    assert_near(found["theta"].sel(setting="tau_scale"), exact, 0.02)


def test_nested_dicts_arrays_and_tuples_go_by_element_and_sizes_are_left_out():
    def model(hyper, pair, size, kind, flag):
        numpyro.sample("x", dist.Normal(hyper["loc"] + pair[0] * pair[1], hyper["scale"]).expand([size]))

    loc = np.array([1.0, -2.0])
    x = loc + 1.5 + np.random.default_rng(1).normal(size=(4, 1000, 2))
    run = run_of(model, x, hyper={"loc": loc, "scale": 1}, pair=(0.5, 3.0), size=2, kind="a", flag=True)
    found = derivatives(run)
    exact = {"hyper.loc[0]": [1, 0], "hyper.loc[1]": [0, 1], "hyper.scale": 0, "pair[0]": 3, "pair[1]": 0.5}
    assert set(found["setting"].values) == set(exact)
    assert found.attrs["left_out"] == "size, kind, flag"
    for name, value in exact.items():
        assert_near(found["x"].sel(setting=name), value, 0.1)
    assert derivatives(run, wrt="hyper").sizes["setting"] == 3


def test_the_data_of_a_mixture_with_its_labels_summed_out_are_left_out():
    pytest.importorskip("funsor")

    def model(y, share=0.4):
        x = numpyro.sample("x", dist.Normal())
        with numpyro.plate("row", len(y)):
            label = numpyro.sample("label", dist.Bernoulli(share), infer={"enumerate": "parallel"})
            numpyro.sample("y", dist.Normal(x * label), obs=y)

    grid = np.linspace(-6, 6, 12001)

    def mass(share):
        rows = share * stats.norm.pdf(Y[:, None], grid) + (1 - share) * stats.norm.pdf(Y[:, None])
        joint = stats.norm.pdf(grid) * rows.prod(axis=0)
        return joint / joint.sum()

    found = derivatives(run_of(model, np.random.default_rng(0).choice(grid, (4, 1000), p=mass(0.4)), y=Y))
    assert set(found["setting"].values) == {"share", "x.loc", "x.scale"}
    assert_near(found["x"].sel(setting="share"), slope(lambda share: mass(share) @ grid, 0.4), 0.05)


def untraceable(a, b):
    numpyro.sample("x", dist.Normal(np.sqrt(a) + b - 3, 1))


def branching(a, b):
    numpyro.sample("x", dist.Normal((jnp.sqrt(a) if isinstance(a, float) else a / 2) * b - 2, 1))


def looping(a, b):
    root = jax.lax.while_loop(lambda r: jnp.abs(r * r - a) > 1e-5, lambda r: (r + a / r) / 2, 1.0)
    numpyro.sample("x", dist.Normal(root + b - 3, 1))


@pytest.mark.parametrize(("model", "by_b"), [(untraceable, 1), (branching, 2), (looping, 1)])
def test_finite_differences_stand_in_where_autodiff_fails_or_misleads(model, by_b):
    found = derivatives(run_of(model, a=4.0, b=1.0), wrt=["a", "b"])
    assert found["how"].sel(setting=["a", "b"]).values.tolist() == ["finite difference", "autodiff"]
    assert_near(found["x"].sel(setting=["a", "b"]), [0.25, by_b], 0.06)


def test_a_kink_has_a_derivative():
    def model(loc):
        numpyro.sample("x", dist.Laplace(loc, 1))

    found = derivatives(run_of(model, np.random.default_rng(0).laplace(size=(4, 1000)), loc=0.0), wrt="loc")
    assert_near(found["x"], 1, 0.03)


def test_a_kink_that_no_draw_reaches_has_a_derivative_of_zero():
    def model(loc):
        numpyro.sample("y", dist.Normal(numpyro.sample("x", dist.Laplace(loc, 1)), 0.05), obs=0.4)

    assert_near(derivatives(run_of(model, 0.3975 + 0.05 * NOISE, loc=0.0), wrt="loc")["x"], 0, 1e-6)


def bounded(a):
    numpyro.sample("x", dist.Uniform(0, a))


def bounded_by_data(a):
    x = numpyro.sample("x", dist.Normal())
    numpyro.sample("y", dist.Uniform(x - 10 * a, x + 10), obs=jnp.array(-9.5))


def stepped(a):
    x = numpyro.sample("x", dist.Normal())
    numpyro.factor("tilt", jnp.where(x > a, 0.1, 0.0) + 0.01 * a * x)


def special(a):
    numpyro.sample("x", dist.Normal(0.0 if a == 1 else a, 1))


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (bounded, "bound of the support"),
        (bounded_by_data, "bound of the support"),
        (stepped, "smooth"),
        (special, "smooth"),
    ],
)
def test_a_moving_bound_or_a_jump_gives_nan_and_a_reason(model, reason):
    x = {
        bounded: stats.norm.cdf(NOISE),
        bounded_by_data: stats.norm.ppf(stats.norm.cdf(NOISE) * stats.norm.cdf(0.5)),
    }
    with pytest.warns(bise.UnreliableWarning, match=reason):
        found = derivatives(run_of(model, x.get(model, NOISE), a=1.0), wrt="a")
    assert found["x"].isnull().all()
    assert not found["reliable"].item()
    assert reason in found["reason"].item()


def test_an_indicator_of_a_site_that_reads_the_setting_is_not_given_a_zero():
    def model(loc):
        numpyro.deterministic("effect", loc + numpyro.sample("x", dist.Normal()))

    def fn(draw):
        effect = draw["effect"]
        return {"rare": effect > 4, "cut": effect * (effect > 2), "smooth": effect}

    with pytest.warns(bise.UnreliableWarning, match="'cut', 'rare' is not smooth"):
        found = derivatives(run_of(model, loc=1.0), wrt="loc", fn=fn)
    assert found[["rare", "cut"]].to_dataarray().isnull().all()
    assert_near(found["smooth"], 1, 1e-6)


def test_a_jump_in_a_tail_that_no_draw_lies_beside_is_found():
    def model(limit):
        x = numpyro.sample("x", dist.Normal())
        numpyro.deterministic("cost", 3 * limit * (x + 5) + 100 * (x > limit))

    x = np.where(np.abs(NOISE - 2.9) < 0.05, 0.0, NOISE)
    with pytest.warns(bise.UnreliableWarning, match="'cost' is not smooth"):
        assert derivatives(run_of(model, x, limit=2.9), wrt="limit")["cost"].isnull().all()


def test_a_branch_at_another_value_of_the_setting_leaves_the_derivative_alone():
    def model(scale):
        numpyro.sample("x", dist.Normal(0, scale if scale < 1.1 else 1.5 * scale))

    found = derivatives(run_of(model, scale=1.0), wrt="scale", fn=lambda draw: draw["x"] ** 2)
    assert_near(found["value"], 2, 0.15)


def test_a_heavy_tailed_score_is_flagged():
    def model(loc):
        scale = numpyro.sample("scale", dist.HalfNormal())
        numpyro.sample("x", dist.Normal(loc, scale))

    scale = np.abs(np.random.default_rng(1).normal(size=NOISE.shape))
    run = bise.Run.from_draws(model, {"scale": scale, "x": scale * NOISE}, {"loc": 0.0}, check=False)
    with pytest.warns(bise.UnreliableWarning, match="heavy tail"):
        assert not derivatives(run, wrt="loc")["reliable"].item()


def test_an_unreliable_target_warns_once():
    with pytest.warns(bise.UnreliableWarning, match="effective draws") as caught:
        found = derivatives(conjugate.run(), {"loc": 6.0}, var_names="mu", transport=False)
    assert len(caught) == 1
    assert not found["reliable"].any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"wrt": "scal"}, "Did you mean 'scale'"),
        ({"wrt": []}, "wrt must be"),
        ({"fn": 3}, "fn must be"),
        ({"fn": len, "var_names": "mu"}, "not both"),
        ({"settings": {"scale": -1.0}}, "invalid"),
    ],
)
def test_bad_input_is_refused(options, message):
    with pytest.raises(bise.BiseError, match=message):
        derivatives(conjugate.run(), **options)


@pytest.mark.parametrize(
    ("study", "options"), [(bise.derivatives, {"wrt": "scal"}), (bise.sensitivity, {"prior_sites": "nu"})]
)
def test_an_unknown_name_is_refused_before_the_target_is_weighed(study, options, monkeypatch):
    monkeypatch.delattr("bise_ppl._engine.request.Request.climb")
    with pytest.raises(bise.BiseError, match="Unknown"):
        study(conjugate.run(), **options)


def test_a_model_without_continuous_settings_is_refused():
    def model(y, kind="a"):
        numpyro.sample("y", dist.Normal(numpyro.sample("x", dist.Uniform(-9, 9))), obs=y)

    with pytest.raises(bise.BiseError, match="no continuous setting"):
        derivatives(run_of(model, y=Y[0]))
    with pytest.raises(bise.BiseError, match="'kind' is not made of finite numbers"):
        derivatives(run_of(model, y=Y[0]), wrt="kind")


@pytest.mark.parametrize(("groups", "rows"), [(3, 4), (1, 1)])
def test_the_size_of_a_plate_has_no_derivative(groups, rows):
    def model(y, groups, rows, scale):
        with numpyro.plate("group", groups):
            x = numpyro.sample("x", dist.Normal(0, float(scale)))
        with numpyro.plate("row", rows):
            numpyro.sample("y", dist.Normal(x[0], 10), obs=y)

    x = np.random.default_rng(1).normal(size=(2, 200, groups))
    run = run_of(model, x, y=np.zeros(rows), groups=groups, rows=rows, scale=1)
    found = derivatives(run)
    assert set(found["setting"].values) == {"scale", "x.loc"}
    assert found.attrs["left_out"] == "y, groups, rows"
    with pytest.warns(bise.UnreliableWarning, match="it is a size"):
        assert derivatives(run, wrt="groups")["x"].isnull().all()


@pytest.mark.parametrize("shown", [True, False])
def test_long_work_shows_its_progress_unless_told_not_to(capsys, slow_work, shown):
    def model(loc=0.0):
        numpyro.sample("x", dist.Normal(loc))

    derivatives(run_of(model), wrt="loc", progress_bar=shown)
    assert ("Differentiating" in capsys.readouterr().err) == shown


def test_the_report_names_the_settings_that_were_not_varied(capsys):
    bise.report(derivatives(Schools().run(), var_names="mu"))
    assert "not varied: y and sigma" in capsys.readouterr().out
