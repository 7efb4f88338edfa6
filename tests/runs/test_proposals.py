"""Runs from guides and priors, against a closed form."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers
from numpyro.contrib.control_flow import scan
from numpyro.infer import SVI, Trace_ELBO, autoguide, init_to_feasible

import bise_ppl as bise
from problems import assert_matches, diagnostic, stat
from tests.runs import conjugate
from tests.runs.conjugate import JOINT, NORMAL, SETTINGS, Y, assert_right, model, svi_of


def guide_list():
    guide = autoguide.AutoGuideList(model)
    guide.append(autoguide.AutoNormal(handlers.block(handlers.seed(model, 0), expose=["x"])))
    guide.append(autoguide.AutoDiagonalNormal(handlers.block(handlers.seed(model, 1), expose=["s"])))
    return guide


GUIDES = {
    "normal": (lambda: autoguide.AutoNormal(model), NORMAL),
    "joint": (lambda: autoguide.AutoMultivariateNormal(model), JOINT),
    "laplace": (lambda: autoguide.AutoLaplaceApproximation(model), {"auto_loc": np.float32([0.5, 0.1])}),
    "list": (guide_list, NORMAL | {"auto_loc": np.float32([0.2]), "auto_scale": np.float32([1.0])}),
    "hand-written": (lambda: conjugate.dependent_guide, {"loc": 0.3}),
    "mapped": (lambda: conjugate.mapped_guide, {"loc": 0.3}),
}


@pytest.mark.parametrize("name", GUIDES)
def test_reweighting_corrects_a_guide_and_gives_the_evidence(name):
    make, params = GUIDES[name]
    assert_right(bise.Run.from_svi(svi_of(make()), params, SETTINGS))


def test_one_pool_mixes_a_prior_a_guide_and_posterior_draws():
    guide = bise.Run.from_svi(svi_of(conjugate.dependent_guide), {"loc": 0.3}, SETTINGS)
    result = assert_right([bise.Run.from_prior(model, SETTINGS), guide, conjugate.exact_run(2.0)], probe=True)
    assert diagnostic(result, "probed")
    assert diagnostic(result, "share").min() > 0.1


def test_a_fit_to_subsamples_keeps_its_static_arguments_and_the_params_that_the_model_learned():
    def local(y, noise, batch=None):
        centre = numpyro.param("centre", 0.0)
        with numpyro.plate("row", 3, subsample_size=batch):
            x = numpyro.sample("x", dist.Normal(centre, 1.0))
            numpyro.sample("y", dist.Normal(x, noise), obs=numpyro.subsample(jnp.asarray(y), 0))

    svi = svi_of(autoguide.AutoNormal(local, init_scale=1.0), local, noise=2.0)
    fit = svi.run(jax.random.key(0), 10, Y, batch=2, progress_bar=False)
    fit = fit._replace(params=fit.params | {"x_auto_scale": jnp.full(3, 1.2)})
    centre = float(fit.params["centre"])
    assert centre > 0.1
    result = bise.reweight(bise.Run.from_svi(svi, fit, SETTINGS), probe=False)
    assert_matches(result, "x", (centre + Y / 4) / 1.25, within=0.05)
    with pytest.raises(bise.BiseError, match="subsample_size=None"):
        bise.Run.from_svi(svi, fit, {"y": Y, "batch": 2})


def test_a_guide_with_a_narrower_support_is_flagged():
    def guide(y):
        numpyro.sample("x", dist.Uniform(0.0, 3.0))
        numpyro.sample("s", dist.LogNormal())

    with pytest.warns(bise.UnreliableWarning, match="support is wider"):
        bise.reweight(bise.Run.from_svi(svi_of(guide), {}, SETTINGS), probe=False, transport=False)


def test_draws_of_a_guide_that_the_model_rules_out_get_no_weight():
    def guide(y):
        numpyro.sample("x", dist.Normal(0.3, 0.8))
        numpyro.sample("s", dist.StudentT(2.0, 1.0, 1.0))

    assert_right(bise.Run.from_svi(svi_of(guide), {}, SETTINGS))


def point(y):
    numpyro.sample("x", dist.Delta(0.5))
    numpyro.sample("s", dist.LogNormal())


def hierarchical(y):
    numpyro.sample("x", dist.Normal(numpyro.sample("centre", dist.Normal()), 1.0))
    numpyro.sample("s", dist.LogNormal())


def half(y):
    free = numpyro.sample("free", dist.Normal())
    numpyro.sample("x", dist.Delta(jnp.exp(free), log_density=-free))
    numpyro.sample("s", dist.LogNormal())


@pytest.mark.parametrize(
    ("guide", "params", "message"),
    [
        (point, {}, "point mass at 'x'"),
        (hierarchical, {}, "'centre', which the model lacks"),
        (half, {}, "does not cover"),
        (lambda y: conjugate.mapped_guide(y, stated=0.0), {"loc": 3.0}, "not its Jacobian"),
        (lambda y: numpyro.sample("x", dist.Normal()), {}, "does not draw the latent site 's'"),
        (lambda y: numpyro.sample("x", dist.Poisson(1.0)), {}, "cannot be compared"),
        (conjugate.dependent_guide, {}, "param 'loc'"),
        (conjugate.dependent_guide, {"loc": np.nan}, "'loc' is NaN"),
        (autoguide.AutoDelta(model), {}, "AutoDelta is a point mass"),
    ],
)
def test_a_guide_with_no_usable_density_is_refused(guide, params, message):
    with pytest.raises(bise.BiseError, match=message):
        bise.Run.from_svi(svi_of(guide), params, SETTINGS)


@pytest.mark.parametrize(
    "flat", [dist.ImproperUniform(dist.constraints.real, (), ()), dist.Normal().mask(False)]
)
def test_an_improper_prior_is_refused(flat):
    with pytest.raises(bise.BiseError, match="prior of 'x' is improper"):
        bise.Run.from_prior(lambda: numpyro.sample("x", flat))


def test_one_seed_gives_unrelated_draws_at_other_settings():
    first, again, other = (
        bise.Run.from_prior(model, {"y": Y, "scale": scale}).flat["x"] for scale in (1.0, 1.0, 2.0)
    )
    np.testing.assert_array_equal(first, again)
    assert abs(np.corrcoef(first, other)[0, 1]) < 4 / np.sqrt(4000)


@pytest.mark.parametrize("reverse", [False, True])
def test_a_prior_with_a_scan_needs_no_weights_where_there_are_no_data(reverse):
    def walk():
        def step(last, _):
            return numpyro.sample("x", dist.Normal(last + 1, 1.0)), None

        scan(step, 0.0, None, length=3, reverse=reverse)

    result = bise.reweight(bise.Run.from_prior(walk), probe=False)
    assert diagnostic(result, "ess") == pytest.approx(4000, rel=1e-3)
    np.testing.assert_allclose(np.sort(stat(result, "x")), [1, 2, 3], atol=4 * np.sqrt(3 / 4000))


def test_the_placeholders_of_missing_data_do_not_enter_the_weights():
    def gappy():
        x = numpyro.sample("x", dist.Normal())
        with numpyro.plate("row", 3):
            numpyro.sample("y", dist.Normal(x, 1.0), obs=Y, obs_mask=np.array([True, False, True]))

    assert_matches(
        bise.reweight(bise.Run.from_prior(gappy), probe=False), "x", (Y[0] + Y[2]) / 3, within=0.02
    )


def test_a_prior_leaves_out_the_sites_that_nuts_would_enumerate():
    def mixture():
        x = numpyro.sample("x", dist.Normal())
        c = numpyro.sample("c", dist.Bernoulli(0.5), infer={"enumerate": "parallel"})
        numpyro.sample("y", dist.Normal(x + 2.0 * c, 1.0), obs=1.0)

    run = bise.Run.from_prior(mixture)
    assert list(run.draws) == ["x"]
    assert_matches(bise.reweight(run, probe=False), "x", 0.0, within=0.03)


def test_reweighting_corrects_an_annealed_guide():
    def one_row(y):
        numpyro.sample("y", dist.Normal(numpyro.sample("x", dist.Normal())), obs=y)

    guide = autoguide.AutoDAIS(one_row, K=2, init_scale=1.0, init_loc_fn=init_to_feasible)
    svi = SVI(one_row, guide, numpyro.optim.Adam(0.01), Trace_ELBO())
    run = bise.Run.from_svi(svi, svi.init(jax.random.key(0), 1.0), {"y": 1.0})
    result = bise.reweight(run, transport=False)
    assert abs(stat(result, "x", "mean") - 0.5) < 4 * stat(result, "x", "mcse_mean") < 0.1
    assert abs(stat(result, "x", "sd") - 0.5**0.5) < 4 * stat(result, "x", "mcse_sd") < 0.1
    assert not diagnostic(result, "probed")
