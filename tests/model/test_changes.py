"""New priors, models and powers, and rows that come and go."""

import functools

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import handlers, plate, sample
from numpyro.contrib.control_flow import scan
from scipy import stats

from problems import SIGMA, Schools, assert_matches, diagnostic, stat
from problems import Y as EFFECTS
from tests.model.gallery import CASES, COUNTS, Y, mixed, walk, walked
from tests.model.truths import SHAPE, Grid, Linear, location, reweight, rng, run_of, total


@functools.cache
def gallery_run(name):
    case = CASES[name]()
    return run_of(case.model, case.draws, **case.settings)


@functools.cache
def schools():
    return Schools().run()


def plain(y=Y, scale=1.0):
    sample("y", dist.Normal(sample("x", dist.Normal(0, scale)), 2.0), obs=y)


def plain_run():
    return run_of(plain, {"x": location(Y, 1, 2).draws()[..., 0]})


def test_a_scalar_prior_for_a_plated_site_in_a_scope():
    result = reweight(gallery_run("scopes"), priors={"left/z": dist.Normal(0, 0.5)})
    assert_matches(result, "left.z", 0.2 * Y[:2], within=0.02)
    assert result["summary"]["left.z"].dims == ("statistic", "left.row")


def test_a_joint_prior_for_a_plated_site():
    cov = np.array([[0.6, 0.3], [0.3, 0.6]])
    result = reweight(gallery_run("scopes"), priors={"left/z": dist.MultivariateNormal(jnp.zeros(2), cov)})
    assert_matches(result, "left.z", Linear(cov, np.eye(2), Y[:2]).mean, within=0.02)
    assert result["summary"]["left.z"].dims == ("statistic", "left.row")


def test_a_prior_that_depends_on_earlier_sites():
    priors = {"right/z": lambda earlier: dist.Normal(0.5 * earlier["left/z"], 0.8)}
    cov = np.kron([[1, 0.5], [0.5, 0.25 + 0.64]], np.eye(2))
    result = reweight(gallery_run("scopes"), priors=priors)
    assert_matches(result, "right.z", Linear(cov, np.eye(4), Y).mean[2:], within=0.02)


def test_a_prior_inside_scan():
    def model():
        top = sample("top", dist.Normal())

        def move(_, value):
            sample("y", dist.Normal(sample("x", dist.Normal()), 1.0), obs=value)
            return None, None

        scan(move, None, Y)
        return top

    draws = {"top": np.float32(rng(1).normal(size=SHAPE)), "x": Linear([1] * 4, np.eye(4), Y).draws()}
    result = reweight(
        run_of(model, draws), priors={"x": lambda earlier: dist.Normal(0.2 * earlier["top"], 0.8)}
    )
    assert_matches(result, "x", Linear(0.04 + 0.64 * np.eye(4), np.eye(4), Y).mean, within=0.02)


def test_improper_priors_made_proper():
    priors = {"rate": dist.Gamma(3, 1), "x": dist.Normal()}
    result = reweight(gallery_run("improper_priors_with_integer_bounds"), priors=priors)
    assert_matches(result, "rate", 13 / 5, within=0.02)
    assert_matches(result, "x", 0.5, within=0.02)


def test_a_prior_for_an_enumerated_site():
    result = reweight(gallery_run("enumerated_mixture"), priors={"z": dist.Bernoulli(0.8)})
    assert_matches(result, "loc", mixed(Y, 0.8).mean, within=0.02)
    expected = mixed(Y, 0.8).log_evidence - mixed(Y).log_evidence
    error = diagnostic(result, "mcse_log_evidence_ratio")
    assert abs(diagnostic(result, "log_evidence_ratio") - expected) < 4 * error < 0.05


@pytest.mark.parametrize(
    ("priors", "message"),
    [
        ({"tua": dist.HalfNormal()}, "Did you mean 'tau'"),
        ({"theta": dist.Normal()}, "'theta' is deterministic"),
        ({"y": dist.Normal()}, "'y' is observed"),
        ({"tau": 2.0}, "must be a NumPyro distribution"),
        ({"tau": dist.HalfNormal}, "not the class HalfNormal: call it"),
        ({"tau": stats.halfnorm()}, "must be a NumPyro distribution"),
        ({"tau": dist.Poisson(2.0)}, "'tau' is continuous"),
        ({"z": dist.Normal(jnp.zeros(3))}, r"has shape \(3,\), but the site has shape \(8,\)"),
        ({"mu": lambda earlier: dist.Normal(0, earlier["tau"])}, "earlier site.*'mu'.*'tau'"),
    ],
)
def test_a_bad_prior_is_refused(priors, message):
    with pytest.raises(ValueError, match=message):
        reweight(schools(), priors=priors)


def test_a_prior_inside_scan_is_for_one_step():
    def model():
        scan(lambda last, _: (sample("x", dist.Normal(last)), None), 0.0, None, length=4)

    run = run_of(model, {"x": np.random.default_rng(0).normal(size=(*SHAPE, 4)).cumsum(axis=-1)})
    with pytest.raises(ValueError, match=r"shape \(\) at each step of its scan"):
        reweight(run, priors={"x": dist.Normal(jnp.zeros(4))})


def test_a_new_prior_replaces_a_flat_one_and_keeps_an_array_mask():
    y = np.array([0.3, 1.9])

    def model(mask):
        with plate("row", 2):
            sample("y", dist.Normal(sample("x", dist.Normal().mask(mask))), obs=y)

    draws, prior = {"x": np.random.default_rng(0).normal(y, size=(*SHAPE, 2))}, {"x": dist.Normal(0.0, 2.0)}
    run = run_of(model, draws, mask=False)
    assert_matches(reweight(run, priors=prior), "x", 0.8 * y, within=0.03)
    assert_matches(
        reweight(run, {"mask": np.array([False, True])}, priors=prior), "x", y * [1, 0.8], within=0.03
    )


def test_another_likelihood():
    def robust(y, scale=1.0, df=4.0):
        sample("data", dist.StudentT(df, sample("x", dist.Normal(0, scale)), 2.0), obs=y)

    grid = Grid(lambda x: stats.norm.logpdf(x) + total(lambda y: stats.t.logpdf(y, 3, x, 2), Y), (-6, 6))
    assert_matches(reweight(plain_run(), {"df": 3.0}, model=robust), "x", grid.mean, within=0.02)


def test_another_model_must_have_the_same_sites_and_mean_the_same_settings():
    with pytest.raises(ValueError, match="same latent sites"):
        reweight(plain_run(), model=lambda: sample("w", dist.Normal()))
    with pytest.raises(ValueError, match="Say in the settings which you mean"):
        reweight(plain_run(), model=lambda y, scale=0.5: plain(y, scale))


@pytest.mark.parametrize(
    ("powers", "scale", "noise"), [({"prior": 4.0}, 0.5, 2), ({"likelihood": 4.0}, 1, 1), ({"y": 4.0}, 1, 1)]
)
def test_powers(powers, scale, noise):
    assert_matches(reweight(plain_run(), powers=powers), "x", location(Y, scale, noise).mean[0], within=0.02)


@pytest.mark.parametrize(
    "y", [np.r_[Y, 3.0], Y[1:], np.r_[Y[:3], -1.0]], ids=["added", "dropped", "corrected"]
)
def test_rows(y):
    assert_matches(reweight(plain_run(), {"y": y}), "x", location(y, 1, 2).mean[0], within=0.02)


@pytest.mark.parametrize("rows", [[*range(9)], [0, 1, 2, 4, 5, 6, 7], [0, 8, *range(1, 8)]], ids=str)
def test_schools_that_come_and_go(rows):
    y, sigma = np.r_[EFFECTS, 20.0][rows], np.r_[SIGMA, 9.0][rows]
    # Leaving a school out gives heavy weights, so the evidence needs many draws for a small error.
    run = Schools().run(shape=(4, 20_000))
    result, truth = reweight(run, {"y": y, "sigma": sigma}), Schools(y=y, sigma=sigma)
    assert_matches(result, "theta", truth.mean["theta"], within=0.25)
    error = diagnostic(result, "mcse_log_evidence_ratio")
    expected = truth.log_evidence - Schools().log_evidence
    assert abs(diagnostic(result, "log_evidence_ratio") - expected) < 4 * error < 0.1


@pytest.mark.parametrize("y", [np.r_[Y, 2.0], Y[:3]], ids=["longer", "shorter"])
def test_a_scan_of_another_length(y):
    # A step that is left out widens the posterior, so the data are faint.
    def model(y):
        walk(y, 0.4)

    result = reweight(run_of(model, {"x": walked(Y, 0.4).draws()}, y=Y), {"y": y})
    assert_matches(result, "x", walked(y, 0.4).mean, within=0.03)


def test_a_longer_reverse_scan():
    y = np.r_[0.5, Y]
    result = reweight(gallery_run("reverse_scan"), {"y": y})
    assert_matches(result, "x", walked(y[::-1]).mean, within=0.03)


def test_a_setting_that_brings_or_takes_a_latent_site():
    def model(bias):
        x = sample("x", dist.Normal())
        sample("y", dist.Normal(x + (sample("b", dist.Normal(0, 0.3)) if bias else 0), 2), obs=Y)

    both, alone = Linear([1, 0.09], np.ones((4, 2)), Y, 2), location(Y, 1, 2)
    gained = reweight(run_of(model, {"x": alone.draws()[..., 0]}, bias=False), {"bias": True})
    assert_matches(gained, "b", both.mean[1], within=0.01)
    draws = dict(zip("xb", np.moveaxis(both.draws(), -1, 0), strict=True))
    assert_matches(
        reweight(run_of(model, draws, bias=True), {"bias": False}), "x", alone.mean[0], within=0.02
    )


@pytest.mark.parametrize(
    ("prior", "message"),
    [
        (lambda size: dist.Dirichlet(jnp.ones(size)), "draws its values jointly"),
        (lambda size: dist.ImproperUniform(dist.constraints.positive, (size,), ()), "improper"),
    ],
)
def test_a_site_that_cannot_gain_values_is_refused(prior, message):
    run = run_of(lambda size: sample("p", prior(size)), {"p": rng().dirichlet([1, 1], SHAPE)}, size=2)
    with pytest.raises(ValueError, match=message):
        reweight(run, {"size": 3})


def test_new_values_under_a_summed_out_site_are_refused():
    def model(size):
        with plate("row", size):
            sample("x", dist.Normal(sample("z", dist.Bernoulli(0.5), infer={"enumerate": "parallel"})))

    with pytest.raises(ValueError, match="summed out"):
        reweight(run_of(model, {"x": rng().normal(size=(*SHAPE, 2))}, size=2), {"size": 3})


def gappy(seen, stepwise=False):
    x = sample("x", dist.Normal())

    def move(_, row):
        sample("y", dist.Normal(x, 2.0), obs=row[0], obs_mask=row[1])
        return None, None

    scan(move, None, (Y, seen)) if stepwise else move(None, (Y, seen))


@pytest.mark.parametrize("stepwise", [False, True])
def test_a_changed_obs_mask_is_refused(stepwise):
    seen, x = np.array([True, False, True, True]), location(Y[[0, 2, 3]], 1, 2).draws()
    missing = np.float32(np.where(seen, 1e6, x + 2 * rng(1).normal(size=x.shape)))
    run = run_of(gappy, {"x": x[..., 0], "y_unobserved": missing}, seen=seen, stepwise=stepwise)
    result = reweight(run, priors={"x": dist.Normal(0, 0.5)})
    assert_matches(result, "x", location(Y[seen], 0.5, 2).mean[0], within=0.02)
    assert np.isnan(stat(result, "y_unobserved")).tolist() == seen.tolist()
    with pytest.raises(ValueError, match="obs_mask of 'y' differs"):
        reweight(run, {"seen": ~seen})


def test_an_obs_mask_where_there_was_none_is_refused():
    run = run_of(gappy, {"x": location(Y, 1, 2).draws()[..., 0]}, seen=None)
    with pytest.raises(ValueError, match="obs_mask of 'y' differs"):
        reweight(run, {"seen": COUNTS > 1})


def test_a_subsampling_plate_is_refused():
    def model():
        with plate("row", 4, subsample_size=2):
            sample("x", dist.Normal())

    with pytest.raises(ValueError, match="subsamples"):
        run_of(model, {"x": np.zeros((*SHAPE, 2))})


def test_a_scope_around_latent_sites_in_scan_is_refused():
    # The samplers cannot run this model either: the site has no prefix yet when it needs its value.
    with pytest.raises(ValueError, match="'outer/x' cannot be given its draws"):
        run_of(handlers.scope(walk, "outer"), {"outer/x": walked(Y).draws()}, y=Y)
