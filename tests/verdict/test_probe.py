"""Mass that draws cannot show: beyond the floats, in a mode that a change opens, or in a quantity's tail."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from scipy import special, stats

import bise_ppl as bise
from bise_ppl._model import floats
from bise_ppl._verdict import scan
from bise_ppl._verdict.particles import Particles
from problems import assert_matches, diagnostic, normal_run, stat, traps

SHAPE = (4, 1000)
LEAST = np.finfo(np.float32).tiny


def share_beyond_the_floats(prior, draws):
    run = bise.Run.from_draws(lambda: numpyro.sample("x", prior), {"x": np.float32(draws)}, check=False)
    return floats.mass_beyond(run.program, run.flat, np.full((1, 4000), 1 / 4000), 1e9).get("x", [0.0])[0]


@pytest.mark.parametrize("shape", [0.02, 0.04, 0.3])
def test_the_mass_behind_the_last_float_is_estimated_from_draws_that_stop_there(shape):
    beyond = stats.gamma(shape).cdf(float(LEAST))
    draws = stats.gamma(shape).ppf(np.random.default_rng(0).uniform(beyond, 1, SHAPE))
    found = (
        share_beyond_the_floats(dist.Gamma(shape), draws),
        share_beyond_the_floats(dist.InverseGamma(shape), 1 / draws),
    )
    np.testing.assert_allclose(found, beyond, rtol=0.4, atol=1e-3)


def test_draws_that_round_onto_a_bound_are_found_and_tiny_values_are_not():
    rng = np.random.default_rng(0)
    rounded = stats.beta(5, 0.1).sf(1 - 1.2e-7)
    assert share_beyond_the_floats(dist.Uniform(2, 3), 2 + rng.beta(5, 0.1, SHAPE)) == pytest.approx(
        rounded, rel=0.3
    )
    assert share_beyond_the_floats(dist.Beta(0.5, 0.5), rng.beta(0.5, 0.5, SHAPE)) < 0.005
    assert share_beyond_the_floats(dist.LogNormal(-55.0), rng.lognormal(-55, 1, SHAPE)) < 0.005


def test_a_simplex_has_a_wall_only_where_breaking_its_stick_has_rounded():
    shapes = np.array([7.0, 0.3, 2.0, 0.1])
    prior, exact = dist.Dirichlet(shapes), np.random.default_rng(0).dirichlet(shapes, SHAPE)
    assert share_beyond_the_floats(prior, exact) < 0.005
    # The sampler's draws stop where the last element is one rounding error of the last two.
    rounded = exact[..., 3] < 1.2e-7 * exact[..., 2:].sum(axis=-1)
    stopped = np.resize(exact[~rounded], exact.shape)
    assert share_beyond_the_floats(prior, stopped) == pytest.approx(stats.beta(0.1, 2).cdf(1.2e-7), rel=0.4)


@pytest.mark.parametrize("kind", [traps.close_fit_behind_a_conflict, traps.large_noise_behind_a_conflict])
def test_a_mode_that_differs_in_every_value_gets_its_share(kind):
    reliable, errors = kind(np.random.default_rng(0), True)
    assert reliable
    assert abs(errors) < 4


@pytest.mark.parametrize(
    "kind", [traps.chance_that_rounds_to_one, traps.mode_that_a_fold_opens, traps.ratio_with_no_mean]
)
def test_a_trap_is_answered_or_flagged_and_its_sound_twin_is_answered(kind):
    found = traps.counts(traps.study(kind, 1, seed=2))
    assert (found["wrong in silence"], found["false alarms"]) == (0, 0)


@pytest.mark.study
def test_a_costly_model_is_probed():
    found = traps.counts(traps.study(traps.spike_in_a_costly_model, 1, seed=2, rows=1_000_000))
    assert (found["flagged"], found["false alarms"]) == (1, 0)


@pytest.mark.study
def test_rows_appended_to_a_costly_model_are_probed_without_the_shared_rows(monkeypatch):
    rng, rows = np.random.default_rng(0), 1_000_000
    y = rng.standard_normal(rows + 100, np.float32)
    draws = {"mu": rng.normal(y[:rows].mean(), rows**-0.5, (4, 250))}
    run = bise.Run.from_draws(traps.many_rows, draws, {"y": y[:rows]}, check=False)
    monkeypatch.delattr(Particles, "log_density")
    monkeypatch.delattr("bise_ppl._verdict.walk.walk")
    result = bise.reweight(run, {"y": y})
    assert diagnostic(result, "probed")
    assert_matches(result, "mu", y.mean(), within=1e-4)


def test_only_the_elements_and_targets_with_a_pole_in_reach_are_heavy_tailed():
    """The slope's marginal reaches 0, though given the intercept it is 46 sds away."""
    covariance = np.array([[1, -0.995], [-0.995, 1]])

    def dose_response(slope=4.6):
        b = numpyro.sample("b", dist.MultivariateNormal(jnp.array([20.0, slope]), covariance))
        numpyro.deterministic("ratios", jnp.stack([-b[0] / b[1], b[1] / b[0]]))

    draws = {"b": np.random.default_rng(0).multivariate_normal([20, 4.6], covariance, SHAPE)}
    study = bise.sweep(bise.Run.from_draws(dose_response, draws), {"slope": [4.6, 4.62, 9.0]})
    assert diagnostic(study, "reliable").all()
    assert stat(study, "ratios", "heavy_tailed").tolist() == [[1, 0], [1, 0], [0, 0]]
    assert ["heavy_tail:ratios" in codes for codes in diagnostic(study, "note_codes")] == [True, True, False]


def test_the_data_sets_that_bring_a_pole_in_reach_are_found_among_the_others():
    def model(y=4.7):
        mu = numpyro.sample("x", dist.Normal(0.0, 1000.0))
        numpyro.deterministic("inverse", 1 / mu)
        numpyro.sample("y", dist.Normal(mu), obs=y)

    y = np.array([12, 4.6, 15, 9, 20, 30, 10, -4.5, 12.5, 13, 14, 16])
    study = bise.sweep(bise.Run.from_draws(model, normal_run(4.7).draws), datasets={"y": y})
    np.testing.assert_array_equal(stat(study, "inverse", "heavy_tailed"), np.abs(y) < 5)


@pytest.mark.parametrize(("plateau", "is_heavy"), [(-8.0, True), (-30.0, False)])
def test_a_plateau_leaves_a_latent_site_the_tail_of_its_prior(plateau, is_heavy):
    def model():
        x = numpyro.sample("x", dist.HalfCauchy())
        numpyro.factor("data", jnp.logaddexp(-2 * (x - 2) ** 2, plateau))

    grid = np.linspace(1e-3, 4.5, 20000)
    mass = special.softmax(-2 * (grid - 2) ** 2 - np.log1p(grid**2))
    run = bise.Run.from_draws(model, {"x": np.random.default_rng(0).choice(grid, SHAPE, p=mass)})
    assert stat(bise.reweight(run), "x", "heavy_tailed") == is_heavy


def test_a_mirror_image_is_not_taken_for_a_heavy_tail():
    def model():
        numpyro.sample("y", dist.Normal(numpyro.sample("x", dist.Cauchy(0.0, 5.0)) ** 2, 0.2), obs=9.0)

    run = bise.Run.from_draws(model, {"x": np.random.default_rng(0).normal(3, 0.2 / 6, SHAPE)})
    assert stat(bise.reweight(run), "x", "heavy_tailed") == 0


def product(y):
    """Only the first row tells `(a, b)` from `(-a, -b)`."""
    a, b = (numpyro.sample(name, dist.Normal(0.0, 5.0)) for name in "ab")
    numpyro.sample(
        "y", dist.Normal(jnp.concatenate([a[None], jnp.tile(jnp.stack([a * b / 6, a**2 / 12]), 15)])), obs=y
    )


def labelled(y):
    """Only the first row tells which component is which."""
    a, b = (numpyro.sample(name, dist.Normal(0.0, 5.0)) for name in "ab")
    ends = jnp.stack([jnp.maximum(a, b), jnp.minimum(a, b)])
    numpyro.sample("y", dist.Normal(jnp.concatenate([a[None], jnp.tile(ends, 15)])), obs=y)


@pytest.mark.parametrize(
    ("model", "means"),
    [
        (product, lambda a, b: (a * b / 6, a**2 / 12)),
        (labelled, lambda a, b: (np.maximum(a, b), np.minimum(a, b))),
    ],
)
def test_only_the_fold_that_opens_a_mode_in_two_coordinates_fails(model, means):
    rng, (a, b) = np.random.default_rng(0), np.meshgrid(np.linspace(6, 10, 300), np.linspace(0.5, 3.5, 300))
    y = np.r_[8.0, np.tile(means(8.0, 2.0), 15) + 0.5 * rng.normal(size=30)]
    rows = np.stack([a, *means(a, b) * 15], axis=-1)
    density = np.exp(-(np.square(y - rows).sum(axis=-1) + (a**2 + b**2) / 25) / 2).ravel()
    cells = rng.choice(len(density), SHAPE, p=density / density.sum())
    draws = {
        name: each.ravel()[cells] + rng.uniform(-0.005, 0.005, SHAPE) for name, each in (("a", a), ("b", b))
    }
    with pytest.warns(bise.UnreliableWarning, match="no draw reached"):
        found = bise.cross_validate(bise.Run.from_draws(model, draws, {"y": y}), transport=False)
    assert found["reliable"].values.tolist() == [False] + [True] * 30


def test_every_data_set_that_opens_a_mode_is_found_wherever_its_weights_rank():
    def misread(reading=0.0, gap=0.0):
        level = numpyro.sample("x", dist.Normal(0.0, 1000.0))
        errors = dist.Normal(jnp.stack([level, level + gap]))
        numpyro.sample(
            "y", dist.MixtureSameFamily(dist.Categorical(np.array([0.9, 0.1])), errors), obs=reading
        )

    gaps = np.zeros(40)
    gaps[[3, 11, 20, 33]] = 14.0, -30.0, 90.0, 130.0
    datasets = {"gap": gaps, "reading": np.where(gaps == 0, np.linspace(-0.7, 0.7, 40), 0.0)}
    with pytest.warns(bise.UnreliableWarning, match="no draw reached"):
        study = bise.sweep(
            bise.Run.from_draws(misread, normal_run().draws), datasets=datasets, transport=False
        )
    np.testing.assert_array_equal(diagnostic(study, "reliable"), gaps == 0)


def test_a_grid_that_numbers_the_row_to_leave_out_has_no_order():
    y, rows = np.random.default_rng(0).normal(5, 1, 21), np.arange(21)

    def model(out=-1):
        mu = numpyro.sample("mu", dist.Normal(0.0, 5.0))
        numpyro.sample("y", dist.Normal(jnp.where(rows == 9, mu, jnp.abs(mu))).mask(rows != out), obs=y)

    run = bise.Run.from_draws(
        model, {"mu": np.random.default_rng(1).normal(y.sum() / 21.04, 21.04**-0.5, SHAPE)}
    )
    with pytest.warns(bise.UnreliableWarning, match="no draw reached"):
        study = bise.sweep(run, {"out": rows}, transport=False)
    np.testing.assert_array_equal(diagnostic(study, "reliable"), rows != 9)


def test_a_block_of_fresh_draws_is_scanned_target_by_target():
    rng, places = np.random.default_rng(0), np.array([np.nan, 9.0, np.nan, -80.0, 0.0])

    def log_density(points):
        second = stats.norm.logpdf(points[..., 1], places[:, None], np.where(places == 0, 1e-6, 1.0)[:, None])
        both = np.logaddexp(stats.norm.logpdf(points[..., 1]), np.nan_to_num(second, nan=-np.inf) - 1)
        return both + stats.norm.logpdf(points[..., [0, 2]]).sum(axis=-1)

    space, points = normal_run(size=(3,)).space, rng.normal(size=(5, 256, 3))
    found = scan.of_fresh_draws(space, log_density, points, np.full(5, 2000), rng, 1e9)
    assert found.unseen.tolist() == [False, True, False, True, False]
    assert found.spike.tolist() == [-1, -1, -1, -1, 1]
    np.testing.assert_allclose(found.point[[1, 3], 1], [9, -80], atol=2.5)


def test_a_function_that_outgrows_the_targets_tail_has_no_variance():
    def heavy(df=7.0):
        numpyro.sample("x", dist.StudentT(df, 0.0, 0.25))

    run = bise.Run.from_draws(heavy, {"x": 0.25 * np.random.default_rng(0).standard_t(7, SHAPE)})
    with pytest.warns(bise.UnreliableWarning, match="no variance"):
        result = bise.expect(run, lambda draw: jnp.exp(draw["x"]))
    assert diagnostic(result, "faults") == "infinite_variance"
    assert_matches(bise.expect(run, lambda draw: draw["x"] ** 2), "value", 0.25**2 * 7 / 5, within=0.008)


def test_a_target_that_was_not_probed_says_why():
    assert "the probe was off" in diagnostic(bise.reweight(normal_run(), probe=False), "note")
    assert diagnostic(bise.reweight(normal_run()), "note").count("probe") == 0


def test_a_ratio_fails_only_where_its_denominator_can_be_zero_whatever_the_route():
    with pytest.warns(bise.UnreliableWarning, match="no variance"):
        study = bise.expect(
            normal_run(4.9), lambda draw: 1 / draw["x"], grid={"loc": [-4.9, 4.8, 5.0, 8.0, 30.0]}
        )
    assert diagnostic(study, "reliable").tolist() == [False, False, False, True, True]


def test_python_that_refuses_far_values_does_not_stop_the_call():
    result = bise.expect(normal_run(20.0, shape=(2, 250)), lambda draw: math.log(draw["x"]), {"loc": 20.3})
    assert_matches(result, "value", np.log(20.3) - 0.5 / 20.3**2, within=0.005)

    def checked(x):
        if abs(x) > 50:
            raise ValueError("out of range")
        return x

    def model(scale=1.0):
        x = numpyro.sample("x", dist.Normal(0.0, scale))
        numpyro.sample("y", dist.Normal(jax.pure_callback(checked, x, x), 1e3), obs=0.0)

    result = bise.reweight(bise.Run.from_draws(model, normal_run(shape=(2, 250)).draws), {"scale": 1.1})
    assert diagnostic(result, "reliable")
    assert not diagnostic(result, "probed")
    assert "failed far from the draws" in diagnostic(result, "note")
