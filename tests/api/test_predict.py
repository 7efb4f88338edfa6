import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro.contrib.control_flow import scan
from numpyro.infer.reparam import LocScaleReparam
from scipy import optimize

import bise_ppl as bise
from bise_ppl._engine import quantities
from bise_ppl._targets.forward import old_values
from problems import SIGMA, Schools, assert_less, assert_matches, diagnostic, normal_run, stat
from problems.predictions import PREDICTIONS, new_group, regression


@pytest.fixture(scope="module")
def line():
    return regression(), regression().run()


@pytest.fixture(scope="module")
def schools():
    return Schools(), Schools().run()


def normal_draws(model, settings=None, **shapes):
    """A run of a model whose posterior is a standard normal in every site of `shapes`."""
    rng = np.random.default_rng(0)
    draws = {name: np.float32(rng.normal(size=(4, 1000, *shape))) for name, shape in shapes.items()}
    return bise.Run.from_draws(model, draws, settings or {})


@pytest.mark.parametrize("name", PREDICTIONS)
@pytest.mark.parametrize(("loc", "scale", "is_near"), [(0.2, 0.7, True), (-6.0, 0.2, False)])
def test_predictions_agree_with_closed_forms(name, loc, scale, is_near):
    case = PREDICTIONS[name]()
    truth, change = case.truth(loc, scale), {"effect.loc": loc, "effect.scale": scale}
    result = bise.reweight(case.run(), change, predict=case.predict, var_names=case.site)
    assert (diagnostic(result, "route") == "weights") == is_near
    exact = {"mean": truth.mean(), "sd": truth.std(), "q5": truth.ppf(0.05), "q95": truth.ppf(0.95)}
    for statistic, value in exact.items():
        assert_matches(result, case.site, value, statistic=statistic, within=0.1 * truth.std())


def test_a_predictive_probability_and_where_it_tips(line):
    case, run = line
    scales = np.geomspace(0.2, 1.5, 40)
    grid = {"effect.scale": scales}
    study = bise.expect(run, lambda draw: draw["y"][2] > 2, grid=grid, predict=case.predict)
    assert_matches(study, "value", [case.truth(scale=scale).sf(2)[2] for scale in scales], within=0.02)
    exact = optimize.brentq(lambda scale: case.truth(scale=scale).sf(2)[2] - 0.4, 0.2, 1.5)
    assert bise.tipping_point(study, "value", 0.4)["value"].item() == pytest.approx(exact, rel=0.15)


def test_targets_share_their_noise_and_one_forward_run(line, monkeypatch):
    case, run = line
    calls, at = [], quantities.Quantities.at
    monkeypatch.setattr(quantities.Quantities, "at", lambda *given: calls.append(given[1]) or at(*given))
    grid = {"effect.scale": np.linspace(0.9, 1.1, 201)}
    study = bise.sweep(run, grid, predict=case.predict, var_names="y", base={}, seed=3)
    assert len(calls) == 1
    # Noise of their own would put the means of neighbours about one standard error apart.
    assert_less(np.abs(np.diff(stat(study, "y"), 2, axis=0)), 1e-3 * stat(study, "y", "mcse_mean")[2:])
    shift = np.array([case.truth(scale=scale).mean() for scale in (0.9, 1.1)]) - case.truth().mean()
    found, error = (stat(study, "y", name, "shift")[[0, -1]] for name in ("shift", "mcse_shift"))
    assert_less(np.abs(found - shift), 4 * error)
    assert_less(error, 0.3 * stat(study, "y", "mcse_mean")[0])


def test_the_posterior_is_untouched_and_old_groups_keep_their_effects():
    case = new_group()
    run, change = case.run(), {"effect.scale": 0.7}
    plain, result = bise.reweight(run, change), bise.reweight(run, change, predict=case.predict)
    assert result["posterior"].dataset.equals(plain["posterior"].dataset)
    assert set(result["predictions"]) == {"theta", "y"}
    np.testing.assert_array_equal(result["predictions"]["theta"][..., :3], plain["posterior"]["theta"])
    assert bise.to_arviz(result)["predictions"]["y"].shape == (4, 1000, 2)
    assert "'theta' is predicted with 3 old and 1 new values" in diagnostic(result, "note")


@pytest.mark.parametrize(
    ("sigma", "old"),
    [(np.r_[SIGMA, 12], [*range(8), None]), (np.r_[12, SIGMA], [None, *range(8)]), ([10.0], [None])],
)
def test_a_school_is_known_by_its_data(schools, sigma, old):
    exact, run = schools
    predict = {"sigma": np.array(sigma), "y": np.zeros(len(sigma))}
    result = bise.reweight(run, predict=predict, var_names="theta")
    means = [exact.mean["mu"] if at is None else exact.mean["theta"][at] for at in old]
    assert_matches(result, "theta", means, within=0.15)
    new_sd = np.sqrt(exact.sd["mu"] ** 2 + exact.p @ exact.tau**2)
    assert stat(result, "theta", "sd")[old.index(None)] == pytest.approx(new_sd, rel=0.1)


@pytest.mark.parametrize(
    ("old", "new", "sources"),
    [
        ([0.1, 0.5, 0.9], [0.9, 0.2], [2, -1]),
        ([0, 1, 1, 0], [0, 1], [-1, -1]),
        ([0, 1, 1, 0], [0, 1, 1, 0, 1], [0, 1, 2, 3, -1]),
        ([15, 10, 16, 10], [10, 16], [1, 2]),
    ],
)
def test_which_rows_are_old(old, new, sources):
    plan = old_values.match("e", (len(old),), (len(new),), {"x": np.array(old)}, {"x": np.array(new)})
    assert plan.sources[0].tolist() == sources


def test_rows_that_may_be_old_or_new_are_refused(schools):
    predict = {"sigma": np.array([15.0]), "y": np.zeros(1)}
    with pytest.raises(bise.BiseError, match="If all are new, add 'z': None"):
        bise.reweight(schools[1], predict=predict)
    result = bise.reweight(schools[1], predict=predict | {"z": None})
    assert_matches(result, "theta", schools[0].mean["mu"], within=0.15)


def test_sites_can_be_fixed_or_drawn_afresh():
    @numpyro.handlers.reparam(config={"middle": LocScaleReparam(0)})
    def model():
        middle = numpyro.sample("middle", dist.Normal(numpyro.sample("cause", dist.Normal()), 2.0))
        numpyro.sample("y", dist.Normal(0 * middle, 1.0), obs=np.zeros(2))
        numpyro.deterministic("twice", 2 * middle)

    run = normal_draws(model, cause=(), middle_decentered=())
    result = bise.reweight(run, predict={"cause": 3.0, "middle": None, "y": None})
    assert_matches(result, "twice", 6.0, within=0.1)
    assert_matches(result, "twice", 4.0, statistic="sd", within=0.1)
    assert_matches(result, "y", [1.0, 1.0], statistic="sd", within=0.02)


def test_a_prediction_written_as_a_latent_site_follows_its_new_settings():
    def model(new_x=0.0):
        b = numpyro.sample("b", dist.Normal())
        numpyro.sample("y", dist.Normal(0 * b, 1.0), obs=0.0)
        numpyro.sample("new_y", dist.Normal(new_x * (1 + b), 1.0))

    result = bise.reweight(normal_draws(model, b=(), new_y=()), predict={"new_x": 2.0})
    assert_matches(result, "new_y", 2.0, within=0.05)
    assert_matches(result, "new_y", 5**0.5, statistic="sd", within=0.05)


@pytest.mark.parametrize("joint", ["walk", "covariance"])
def test_new_values_of_a_joint_prior_follow_the_old(joint):
    """The data pin the third step of a random walk to 6, so two steps on it has mean 6 and variance 2."""

    def model(steps=3):
        covariance = np.minimum.outer(*[np.arange(1.0, steps + 1)] * 2)
        prior = dist.GaussianRandomWalk(1.0, steps)
        path = numpyro.sample("path", prior if joint == "walk" else dist.MultivariateNormal(0.0, covariance))
        numpyro.sample("y", dist.Normal(path[2], 1e-2), obs=6.0)

    rng = np.random.default_rng(0)
    free = rng.normal(size=(4, 1000, 3)).cumsum(axis=-1)
    path = free + np.array([1, 2, 3]) / 3 * (rng.normal(6, 1e-2, (4, 1000, 1)) - free[..., 2:])
    result = bise.reweight(bise.Run.from_draws(model, {"path": np.float32(path)}), predict={"steps": 5})
    assert_matches(result, "path", [2, 4, 6, 6, 6], within=0.04)
    assert_matches(result, "path", np.sqrt([2 / 3, 2 / 3, 1e-4, 1, 2]), statistic="sd", within=0.03)


def test_a_gaussian_process_needs_its_old_inputs_first():
    """Brownian motion, with no data. Its variance at a time is that time."""

    def model(t):
        z = numpyro.sample("z", dist.Normal().expand([len(t)]))
        numpyro.deterministic("f", jnp.linalg.cholesky(jnp.minimum(t[:, None], t[None, :])) @ z)

    run = normal_draws(model, {"t": np.array([1.0, 2.0, 3.0])}, z=(3,))
    for t in ([1.5, 2.5], [1.5, 2.5, 3.5], [3.0, 4.0, 1.0, 2.0]):
        with pytest.raises(bise.BiseError, match="Give all the old rows, followed by the new"):
            bise.reweight(run, predict={"t": np.array(t)})
    t = np.array([1.0, 2.0, 3.0, 1.5])
    assert_matches(bise.reweight(run, predict={"t": t}), "f", np.sqrt(t), statistic="sd", within=0.03)


def test_noise_of_the_model_is_fresh_unless_the_density_depends_on_it():
    def model():
        feature = jax.random.normal(numpyro.prng_key())
        b = numpyro.sample("b", dist.Normal())
        numpyro.sample("y", dist.Normal(feature, 1.0), obs=0.0)
        numpyro.deterministic("feature", feature)
        numpyro.deterministic("replica", dist.Normal(b, 2.0).sample(numpyro.prng_key()))

    result = bise.reweight(normal_draws(model, b=()))
    assert_matches(result, "replica", 5**0.5, statistic="sd", within=0.05)
    assert stat(result, "feature", "sd") == 0
    assert stat(result, "feature") == pytest.approx(float(jax.random.normal(jax.random.key(0))))


@pytest.mark.parametrize("precision", [np.float32, np.float64])
def test_a_scan_that_runs_past_its_data_leaves_the_posterior_alone(precision):
    """The variance has an inverse gamma posterior. The model also reads its data past their end."""
    y = np.cumsum(np.random.default_rng(0).normal(size=12))

    def model(y, future=0):
        variance = numpyro.sample("variance", dist.InverseGamma(3.0, 2.0))

        def step(last, t):
            now = numpyro.sample("y", dist.Normal(jnp.where(t <= len(y), y[t - 1], last), variance**0.5))
            return now, now

        with numpyro.handlers.condition(data={"y": y[1:]}):
            _, path = scan(step, y[0], jnp.arange(1, len(y) + future))
        numpyro.deterministic("last", path[-1])

    shape, rate = 3 + 11 / 2, 2 + np.sum(np.diff(y) ** 2) / 2
    draws = {"variance": precision(rate / np.random.default_rng(1).gamma(shape, size=(4, 1000)))}
    run, mean = bise.Run.from_draws(model, draws, {"y": jnp.asarray(y)}), rate / (shape - 1)
    for options in ({"predict": {"future": 4}}, {"settings": {"future": 1}}):
        result, (future,) = bise.reweight(run, **options), next(iter(options.values())).values()
        assert_matches(result, "variance", mean, within=0.02)
        assert_matches(result, "last", (future * mean) ** 0.5, statistic="sd", within=0.05)


@pytest.mark.parametrize("convert", [jnp.asarray, float])
def test_a_swept_setting_that_only_the_prediction_reads(convert):
    def model(dose=0.0, forecast=False):
        b = numpyro.sample("b", dist.Normal())
        if forecast:
            numpyro.deterministic("response", convert(dose) * (1 + b))

    doses = np.linspace(1, 2, 12)
    study = bise.sweep(normal_draws(model, b=()), {"dose": doses}, predict={"forecast": True})
    assert_matches(study, "response", doses, within=0.04)


def test_a_model_that_needs_its_data_to_predict_them(schools):
    result = bise.reweight(schools[1], predict={"y": None})
    assert_matches(result, "y", schools[0].mean["theta"], within=0.4)


def test_pandas_data(line):
    case, run = line
    result = bise.reweight(run, predict={"x": pd.Series(case.predict["x"]), "y": None})
    assert_matches(result, "y", case.truth().mean(), within=0.05)


@pytest.mark.parametrize(
    ("predict", "message"),
    [
        ({"z": 1.0}, "Unknown setting 'z'"),
        ({"group": np.array([0, 1])}, "To predict 'y', set its data to None"),
        ({"group": np.array([3]), "y": None}, "give the new number of groups"),
        ([1.0], "predict"),
    ],
)
def test_refusals(predict, message):
    with pytest.raises(bise.BiseError, match=message):
        bise.reweight(new_group().run(shape=(4, 200)), predict=predict)


def test_new_values_need_a_prior_that_can_be_drawn_from():
    def model(size=3):
        numpyro.sample("x", dist.Normal().expand([size]))
        numpyro.sample("contrast", dist.ZeroSumNormal(1.0, (size,)))

    contrast = np.random.default_rng(1).normal(size=(4, 1000, 3))
    draws = {"x": normal_run(size=(3,)).draws["x"], "contrast": contrast - contrast.mean(-1, keepdims=True)}
    with pytest.raises(bise.BiseError, match="ZeroSumNormal draws its values jointly"):
        bise.reweight(bise.Run.from_draws(model, draws), predict={"size": 4})


def test_the_group_of_predictions_needs_predict(line):
    with pytest.raises(bise.BiseError, match="predict="):
        bise.reweight(line[1], groups="predictions")


def test_a_site_that_broadcasts_against_its_data_is_predicted_in_their_shape():
    def model():
        theta = numpyro.sample("theta", dist.Normal().expand([2]))
        numpyro.sample("y", dist.Normal(theta[:, None], 1.0), obs=np.zeros((2, 3)))

    run = bise.Run.from_draws(model, {"theta": np.random.default_rng(0).normal(0, 0.5, (4, 1000, 2))})
    result = bise.reweight(run, predict={"y": None}, probe=False)
    assert result["predictions"]["y"].shape == (4, 1000, 2, 3)
    assert_matches(result, "y", np.sqrt(1.25), statistic="sd", within=0.03)


def test_the_data_of_an_enumerated_mixture_are_known_by_their_site():
    """The components lie so far apart that the share's posterior is Beta(4, 2)."""
    pytest.importorskip("funsor")

    def model(y, again=None):
        share = numpyro.sample("share", dist.Beta(1.0, 1.0))
        with numpyro.plate("row", 4):
            label = numpyro.sample("label", dist.Bernoulli(share), infer={"enumerate": "parallel"})
            numpyro.sample("obs", dist.Normal(20.0 * label), obs=y)
            if again is not None:
                numpyro.sample("repeat", dist.Normal(20.0 * label), obs=again)

    y, draws = np.array([20.0, 0.0, 20.0, 20.0]), {"share": np.random.default_rng(0).beta(4, 2, (4, 1000))}
    run = bise.Run.from_draws(model, draws, {"y": y})
    for name in ("y", "obs"):
        assert_matches(bise.reweight(run, predict={name: None}, probe=False), "obs", 40 / 3, within=0.2)
    study = bise.sweep(run, datasets={"obs": np.stack([y[::-1]])}, probe=False)
    assert_matches(study, "share", 2 / 3, within=0.01)
    # A row that keeps one of its two measurements says more of its label than the prior does.
    twice = bise.Run.from_draws(model, draws, {"y": y, "again": y}, check=False)
    with pytest.raises(bise.BiseError, match="'label' is summed out"):
        bise.reweight(twice, predict={"repeat": None})
