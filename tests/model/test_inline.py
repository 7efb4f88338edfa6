"""Parameters that a model writes as constants, such as "tau.scale", used as settings."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from numpyro.contrib.control_flow import scan
from numpyro.distributions.transforms import AffineTransform, ExpTransform
from numpyro.infer.reparam import LocScaleReparam, TransformReparam
from scipy import stats

import bise_ppl as bise
from bise_ppl._model import inline
from bise_ppl._studies.prior_changes import prior_changes
from problems import SIGMA, Schools, Y, assert_less, assert_matches, diagnostic, stat
from tests.model.truths import SHAPE, Grid, location, reweight, rng, run_of

DATA = np.array([0.3, 1.9, 0.8, 1.4])
COVARIANCE = np.array([[2.0, 0.5], [0.5, 1.0]])
HALVES = dist.Categorical(np.ones(2) / 2)


def schools(y, sigma):
    mu, tau = numpyro.sample("mu", dist.Normal(0, 5)), numpyro.sample("tau", dist.HalfCauchy(5))
    with numpyro.plate("school", len(y)):
        numpyro.sample("y", dist.Normal(mu + tau * numpyro.sample("z", dist.Normal()), sigma), obs=y)


def simple(y):
    numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal(0, 5)), 1), obs=y)


@pytest.fixture(scope="module")
def run():
    return run_of(schools, Schools().draws(0), y=Y, sigma=SIGMA)


@pytest.fixture(scope="module")
def simple_run():
    return run_of(simple, {"mu": location(DATA, 5.0).draws()[..., 0]}, y=DATA)


@pytest.mark.parametrize(
    ("name", "family"),
    [
        ("scale", dist.HalfCauchy),
        ("df", lambda x: dist.StudentT(x, 0, np.ones(2)).to_event(1)),
        ("scale", lambda x: dist.Normal(0, x).expand([3, 2]).to_event(1).mask(np.arange(3) > 0)),
        ("scale", lambda x: dist.TruncatedNormal(1, x, low=0)),
        ("high", lambda x: dist.TruncatedCauchy(0, 1, low=0, high=x)),
        ("loc", lambda x: dist.LogNormal(x, 1)),
        ("rate", lambda x: dist.InverseGamma(2, x)),
        ("concentration0", lambda x: dist.Beta(2, x)),
        ("high", lambda x: dist.Uniform(0, x)),
        ("scale", lambda x: dist.FoldedDistribution(dist.StudentT(3, 0, x))),
        ("scale", lambda x: dist.TransformedDistribution(dist.Normal(0, x), ExpTransform())),
        ("scale", lambda x: dist.TransformedDistribution(dist.Normal(), AffineTransform(1, x))),
        ("base_dist.scale", lambda x: dist.TransformedDistribution(dist.Normal(0, x), AffineTransform(1, 4))),
        ("loc", lambda x: dist.MultivariateNormal(x, COVARIANCE)),
        ("concentration", lambda x: dist.LKJCholesky(2, x)),
        ("scale", lambda x: dist.ZeroSumNormal(x, (2,))),
        (
            "component_distributions.1.scale",
            lambda x: dist.MixtureGeneral(HALVES, [dist.Normal(0, 0.1), dist.Normal(0, x)]),
        ),
    ],
)
def test_a_changed_parameter_gives_the_distribution_that_the_user_would_write(name, family):
    changed, wanted = inline.applied("x", family(2.0), {f"x.{name}": 3}), family(3.0)
    point = wanted.support.feasible_like(np.zeros(wanted.shape()))
    assert changed.shape() == wanted.shape()
    np.testing.assert_allclose(changed.log_prob(point), wanted.log_prob(point), rtol=1e-5)


def test_a_sweep_of_an_inline_scale_takes_the_fast_path(run):
    scales = np.geomspace(1, 8, 12)
    study = bise.sweep(run, {"tau.scale": scales}, base={"mu.scale": 4}, transport=False, probe=False)
    assert_matches(study, "tau", [Schools(scale, points=2001).mean["tau"] for scale in scales], within=0.2)
    assert "traced anew" not in "".join(diagnostic(study, "note"))
    assert diagnostic(study, "run_tau.scale") == [5]
    assert 1 < bise.tipping_point(study, "tau", 2.5)["value"] < 5


def test_derivatives_rank_the_priors_of_a_model_without_settings(run):
    found = bise.derivatives(run, var_names="tau", probe=False)["tau"]
    assert found["setting"].values.tolist()[0] == "tau.scale"
    assert set(found["setting"].values) == {"tau.scale", "mu.loc", "mu.scale"}
    truth = (Schools(5.01).mean["tau"] - Schools(4.99).mean["tau"]) / 0.02
    slope, error = found.sel(setting="tau.scale", statistic=["derivative", "mcse_derivative"]).values
    assert abs(slope - truth) < 4 * error < 0.1


def test_a_run_remembers_an_inline_setting_until_it_is_undone(simple_run, tmp_path):
    bise.save(bise.update(simple_run, {"mu.scale": 0.8}), tmp_path / "run.nc")
    run = bise.load(tmp_path / "run.nc", simple)
    assert run.settings["mu.scale"] == 0.8
    assert_matches(reweight(run, {"mu.loc": 0.2}), "mu", location(DATA, 0.8, loc=0.2).mean, within=0.02)
    assert_matches(
        reweight(run, priors={"mu": dist.Normal(0, 0.6)}), "mu", location(DATA, 0.6).mean, within=0.02
    )
    assert_matches(reweight([run, simple_run], {"mu.scale": None}), "mu", location(DATA, 5).mean, within=0.02)
    with pytest.raises(bise.BiseError, match=r"differ in 'mu.scale' \(0.8, 5"):
        reweight([run, simple_run])
    with pytest.raises(bise.BiseError, match="new model writes another prior"):
        reweight(
            run,
            model=lambda y: numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal(0, 2))), obs=y),
        )


def test_explore_refits_at_an_inline_setting(simple_run):
    scales, options = [0.2, 0.22], {"moment_match": False, "probe": False}
    pool, study = bise.explore(simple_run, {"mu.scale": scales}, settings={"mu.loc": -2}, **options)
    assert pool[-1].settings["mu.scale"] in scales
    assert_matches(study, "mu", [location(DATA, scale, loc=-2).mean[0] for scale in scales], within=0.01)


def test_inline_settings_reach_sites_under_reparam_scope_and_scan():
    def model():
        with (
            handlers.scope(prefix="a"),
            numpyro.plate("n", 2),
            handlers.reparam(config={"x": LocScaleReparam(0)}),
        ):
            numpyro.sample("x", dist.Normal(1, 2))
        with handlers.reparam(config={"w": TransformReparam()}):
            numpyro.sample("w", dist.TransformedDistribution(dist.Normal(0.0, 1.0), ExpTransform()))
        scan(lambda last, _: (numpyro.sample("walk", dist.Normal(last, 1.0)), None), 0.0, None, length=2)

    noise = np.float32(rng().normal(size=(*SHAPE, 5)))
    draws = {
        "a/x_decentered": noise[..., :2],
        "w_base": noise[..., 2],
        "walk": noise[..., 3:].cumsum(axis=-1),
    }
    run = run_of(model, draws)
    result = reweight(run, {"a/x.loc": [3, 4], "w.scale": 0.7, "walk.scale": 0.8})
    assert_matches(result, "a.x", [3, 4], within=0.05)
    assert_matches(result, "w", np.exp(0.7**2 / 2), within=0.03)
    assert_matches(result, "walk", 0.8 * np.sqrt([1, 2]), within=0.03, statistic="sd")
    with pytest.raises(bise.BiseError, match=r"'walk\.loc' depends on a latent value"):
        reweight(run, {"walk.loc": 0.0})


@pytest.mark.parametrize(
    ("prior", "truth"),
    [(dist.StudentT(3, 0.5, 4), stats.t(3, 0.5, 4)), (dist.Gamma(4.0, 4.0), stats.gamma(4, scale=0.25))],
)
def test_a_reparameterised_site_takes_a_new_prior(prior, truth):
    model = handlers.reparam(simple, {"mu": LocScaleReparam(0)})
    run = run_of(model, {"mu_decentered": location(DATA, 5.0).draws()[..., 0] / 5}, y=DATA)
    exact = Grid(lambda mu: truth.logpdf(mu) + stats.norm.logpdf(mu, DATA.mean(), 0.5), (-4, 6))
    assert_matches(bise.reweight(run, priors={"mu": prior}, probe=False), "mu", exact.mean, within=0.05)


def test_bad_inline_settings_are_refused_by_name(run):
    with pytest.raises(bise.BiseError, match=r"'y\.loc' depends on a latent value"):
        bise.sweep(run, {"y.loc": np.arange(20.0)})
    with pytest.raises(bise.BiseError, match=r"Did you mean 'tau\.scale'"):
        bise.reweight(run, {"tau.scael": 2})
    with pytest.raises(bise.BiseError, match=r"set 'tau\.scale'.*priors=.*powers="):
        bise.sweep(run, {"tau": [1, 2]})
    with pytest.raises(bise.BiseError, match=r"powers=\{'y'"):
        bise.sweep(run, {"y": [0, 0.5, 1]})
    with pytest.raises(bise.BiseError, match=r"'tau\.scale' = array\(3,\) does not suit"):
        bise.reweight(run, {"tau.scale": np.ones(3)})
    with pytest.raises(bise.BiseError, match="site 'tau'"):
        bise.reweight(run, {"tau.scale": -1})

    def model(mu):
        numpyro.sample("mu", dist.Normal(0, 2 * mu["scale"]))

    with pytest.raises(bise.BiseError, match=r"'mu\.scale' could be a part of the argument 'mu'"):
        bise.reweight(run_of(model, {"mu": rng().normal(size=SHAPE)}, mu={"scale": 0.5}), {"mu.scale": 1})


def test_priors_make_a_labelled_dim(simple_run):
    priors = {"sceptical": dist.Normal(0, 0.7), "keen": dist.Normal(2, 1)}
    study = bise.sweep(simple_run, priors={"mu": priors}, transport=False, probe=False)
    assert study["summary"]["mu_prior"].values.tolist() == ["sceptical", "keen"]
    assert_matches(study, "mu", np.r_[location(DATA, 0.7).mean, location(DATA, 1, loc=2).mean], within=0.02)
    crossed = bise.sweep(simple_run, {"mu.loc": [0, 2]}, priors={"mu": list(priors.values())}, probe=False)
    assert crossed["summary"]["mu_prior"].values.tolist() == ["Normal(0, 0.7)", "Normal(2, 1)"]
    np.testing.assert_allclose(np.diag(stat(crossed, "mu")), stat(study, "mu"), rtol=1e-4)


def test_each_top_level_prior_can_be_made_twice_as_wide():
    priors = {
        "normal": dist.Normal(1, np.array([2.0, 3.0])),
        "gamma": dist.Gamma(3.0, 2.0),
        "inverse": dist.InverseGamma(5.0, 2.0),
        "uniform": dist.Uniform(1, 3),
        "beta": dist.Beta(2000.0, 4000.0),
        "joint": dist.MultivariateNormal(jnp.zeros(2), COVARIANCE),
        "t": dist.StudentT(4.0, 0.0, 2.0),
    }

    def model():
        for name, prior in priors.items():
            numpyro.sample(name, prior)

    draws = {name: np.abs(rng().normal(size=(2, 50, *prior.shape()))) for name, prior in priors.items()}
    draws |= {"uniform": rng().uniform(1, 3, (2, 50)), "beta": rng().uniform(size=(2, 50))}
    changes, skipped = prior_changes(run_of(model, draws).program)
    assert not skipped
    assert len(changes) == len(priors) + 3
    for change in changes:
        old = priors[change.site]
        new = inline.applied(change.site, old, change.settings(2))
        if change.kind == "scale":
            np.testing.assert_allclose(new.variance, 4 * old.variance, rtol=1e-3)
        else:
            np.testing.assert_allclose(new.mean, old.mean + 2 * np.sqrt(old.variance), rtol=1e-5)


def test_a_predictive_probability_has_derivatives_and_a_tipping_point(simple_run):
    def truth(loc=0.0, scale=5.0):
        exact = location(DATA, scale, loc=loc)
        return stats.norm.sf(1, exact.mean[0], np.sqrt(1 + exact.cov[0, 0]))

    def exceeds(draw):
        return draw["y"] > 1

    options = {"predict": {"y": None}, "probe": False}
    found = bise.derivatives(simple_run, {"mu.scale": 1.0}, fn=exceeds, **options)["value"]
    slopes = np.array([truth(1e-3, 1) - truth(0, 1), truth(0, 1.001) - truth(0, 1)]) / 1e-3
    slope, error = found.sel(
        setting=["mu.loc", "mu.scale"], statistic=["derivative", "mcse_derivative"]
    ).values.T
    assert_less(np.abs(slope - slopes), 4 * error)
    assert_less(error, 0.015)

    study = bise.expect(
        simple_run, exceeds, {"mu.scale": 1.0}, grid={"mu.loc": np.linspace(-1, 3, 9)}, **options
    )
    tipping = bise.tipping_point(study, "value", truth(1.0, 1.0), prob=0.9999)
    assert 0.4 < tipping["lower"] < 1 < tipping["upper"] < 1.6


def test_a_setting_that_only_predictions_read_has_a_derivative():
    def model(y, bonus=2.0):
        mu = numpyro.sample("mu", dist.Normal(0, 5))
        numpyro.sample("y", dist.Normal(mu + (bonus if y is None else 0), 1), obs=y)

    run = run_of(model, {"mu": location(DATA, 5.0).draws()[..., 0]}, y=DATA)
    found = bise.derivatives(run, wrt="bonus", var_names="y", predict={"y": None}, probe=False)
    np.testing.assert_allclose(found["y"].sel(statistic="derivative"), 1, rtol=1e-3)
