from functools import partial

import arviz as az
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import xarray as xr
from numpyro.infer import SVI, Trace_ELBO
from scipy import stats

import bise_ppl as bise
from problems import SIGMA, Schools, Y, normal_run
from tests.studies import conjugate

sensitivity = partial(bise.sensitivity, probe=False)


needs_psense = pytest.mark.skipif(not hasattr(az, "psense_summary"), reason="ArviZ 0.23 has no psense")
pytestmark = pytest.mark.filterwarnings("ignore:DataTree.ds is deprecated:FutureWarning")


@needs_psense
@pytest.mark.parametrize(("tau_scale", "shape"), [(5.0, (4, 1000)), (25.0, (2, 250))])
def test_agrees_with_arviz_on_the_same_draws(tau_scale, shape):
    problem = Schools(tau_scale)
    draws = problem.draws(0, shape)
    draws["theta"] = draws["mu"][..., None] + draws["tau"][..., None] * draws["z"]
    log_prior = {
        "mu": stats.norm.logpdf(draws["mu"], 0, 5),
        "tau": stats.halfcauchy.logpdf(draws["tau"], 0, tau_scale),
        "z": stats.norm.logpdf(draws["z"]),
    }
    log_likelihood = {"y": stats.norm.logpdf(Y, draws["theta"], SIGMA)}
    tree = az.from_dict({"posterior": draws, "log_prior": log_prior, "log_likelihood": log_likelihood})
    for sites in (None, ["tau", "z"]):
        found = sensitivity(problem.run(0, shape), prior_sites=sites)
        assert list(found.data_vars) == ["mu", "tau", "z", "theta"]
        for group, names in (("prior", sites or ["mu", "tau"]), ("likelihood", None)):
            for name, expected in az.psense(tree, group=group, group_var_names=names).items():
                np.testing.assert_allclose(found[name].sel(component=group), expected, atol=0.005, rtol=0)


@needs_psense
def test_agrees_with_arviz_on_slow_chains_whose_weights_have_a_heavy_tail():
    def model():
        numpyro.factor("pull", -10 * numpyro.sample("x", dist.Normal()) ** 4)

    for seed in range(10):
        x = normal_run(scale=0.5, seed=seed, shape=(4, 500), rho=0.6).draws["x"]
        found = sensitivity(bise.Run.from_draws(model, {"x": x}, check=False))
        tree = az.from_dict({"posterior": {"x": x}, "log_likelihood": {"pull": -10 * x**4}})
        assert abs(found["x"].sel(component="likelihood") - az.psense(tree, group="likelihood")["x"]) < 0.005


def exact(size=4000, **settings):
    """The definition, by quadrature over the range that `size` draws span."""
    mean, sd = conjugate.posterior(**settings)
    x = mean + sd * np.linspace(-1, 1, 4001) * stats.norm.isf(0.5 / size)
    scale = settings.get("scale", 1.0)

    def distance(power, moved):
        pairs = [(tail(x, mean, sd), tail(x, *moved)) for tail in (stats.norm.cdf, stats.norm.sf)]
        squares = [
            np.sum(p * np.log2(2 * p / (p + q)) + q * np.log2(2 * q / (p + q))) / np.sum(p + q)
            for p, q in pairs
        ]
        return np.sqrt(max(squares)) / abs(np.log2(power))

    return [
        np.mean(
            [distance(a, conjugate.posterior(**settings | {"scale": scale / a**0.5})) for a in (0.99, 1.01)]
        ),
        np.mean([distance(a, conjugate.posterior(**settings, weights=a)) for a in (0.99, 1.01)]),
    ]


@pytest.mark.parametrize(
    ("settings", "diagnosis"),
    [({"scale": 20.0}, "ok"), ({"loc": -3.0}, "prior-data conflict"), ({"noise": 50.0}, "weak likelihood")],
)
def test_diagnoses_are_plain_and_survive_netcdf(settings, diagnosis, tmp_path):
    found = sensitivity(conjugate.run(**settings), var_names="mu")
    np.testing.assert_allclose(found["mu"], exact(**settings), rtol=0.15, atol=0.002)
    assert found["mu_diagnosis"].item() == diagnosis
    found.to_netcdf(tmp_path / "found.nc")
    xr.testing.assert_equal(xr.load_dataset(tmp_path / "found.nc"), found)


def test_a_distant_run_in_a_pool_does_not_dilute_it():
    pool = [conjugate.run(seed, loc=loc) for seed, loc in enumerate([-3.5, -2.5, 0.0, 4.0, -7.0, -11.0])]
    found = sensitivity(pool, settings={"loc": -3.0})
    np.testing.assert_allclose(found["mu"], exact(loc=-3.0), rtol=0.1)


def test_prior_draws_are_weighed_to_the_posterior():
    run = bise.Run.from_prior(conjugate.model, {"y": conjugate.Y, "scale": 3.0})
    found = sensitivity(run, var_names="mu")
    np.testing.assert_allclose(found["mu"], exact(run.size, scale=3.0), rtol=0.15)


def test_a_guide_that_is_too_wide_is_corrected():
    def guide(y, loc=0.0, scale=1.0, noise=2.0):
        numpyro.sample("mu", dist.Normal(numpyro.param("centre", 0.0), 2.0))

    svi = SVI(conjugate.model, guide, numpyro.optim.Adam(0.01), Trace_ELBO())
    fitted = svi.run(jax.random.key(0), 2, conjugate.Y, progress_bar=False)
    found = sensitivity(bise.Run.from_svi(svi, fitted, {"y": conjugate.Y}))
    np.testing.assert_allclose(found["mu"], exact(), rtol=0.15)


def test_an_unsound_run_warns():
    apart = conjugate.draws() + np.arange(4)[:, None]
    run = bise.Run.from_draws(conjugate.model, {"mu": apart}, {"y": conjugate.Y})
    with pytest.warns(bise.UnreliableWarning, match="R-hat") as caught:
        assert not sensitivity(run)["reliable"].item()
    assert len(caught) == 1


def test_vector_sites_have_a_diagnosis_for_each_element_and_constants_do_not_move():
    found = sensitivity(Schools().run(), fn=lambda draw: {"theta": draw["theta"], "one": 1.0})
    assert found["theta_diagnosis"].shape == (8,)
    assert found["one"].values.tolist() == [0, 0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prior_sites": "muu"}, "Did you mean 'mu'"),
        ({"prior_sites": "mu", "likelihood_sites": ["mu", "y"]}, "in both"),
        ({"prior_sites": []}, "prior_sites must be"),
        ({"threshold": -1}, "threshold must be"),
    ],
)
def test_bad_input_is_refused(options, message):
    with pytest.raises(bise.BiseError, match=message):
        sensitivity(conjugate.run(), **options)


def test_settings_come_second():
    run = conjugate.run()
    found = sensitivity(run, {"scale": 0.8})
    xr.testing.assert_identical(found, sensitivity(run, settings={"scale": 0.8}))
    assert not found.equals(sensitivity(run))


def test_the_standard_normals_of_a_non_centred_model_are_no_prior():
    run = Schools().run(0, (2, 250))
    found = sensitivity(run)
    assert (found.attrs["prior_sites"], found.attrs["hierarchy_sites"]) == ("mu, tau", "z")
    assert sensitivity(run, prior_sites=["mu", "tau", "z"]).attrs["hierarchy_sites"] == ""


def test_an_ambiguous_factor_must_be_named():
    def model():
        x = numpyro.sample("x", dist.Normal())
        numpyro.factor("pull", -(x**2) / 2)
        numpyro.sample("y", dist.Normal(x), obs=0.0)

    run = bise.Run.from_draws(model, {"x": np.random.default_rng(0).normal(0, 3**-0.5, (2, 250))})
    with pytest.raises(ValueError, match=r"'pull' could be a prior or a likelihood.* prior_sites="):
        sensitivity(run)
    found = sensitivity(run, prior_sites=["x", "pull"])
    assert found.attrs["likelihood_sites"] == "y"
    # The prior now holds two of three equal terms, and the likelihood one.
    assert float(found["x"][0] / found["x"][1]) == pytest.approx(2, rel=0.02)


def test_a_site_with_a_space_in_its_name_keeps_its_diagnosis_in_a_file(tmp_path):
    found = sensitivity(conjugate.run(), fn=lambda draw: {"odds ratio": draw["mu"]})
    bise.save(found, tmp_path / "found.nc")
    xr.testing.assert_identical(bise.load(tmp_path / "found.nc"), found)
