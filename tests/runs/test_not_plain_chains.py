"""Weighted, resampled and interleaved draws, and warm-up: each is used rightly, or refused by name."""

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import xarray as xr
from scipy import stats

import bise_ppl as bise
from bise_ppl.core import chains, repeats
from problems import ar1, assert_less, diagnostic, normal, stat

SHAPE = (4, 1000)
X = np.random.default_rng(0).normal(size=SHAPE)
POSITIVE = np.random.default_rng(1).exponential(size=SHAPE)


def metropolis(step, shape=SHAPE):
    rng, x = np.random.default_rng(0), np.empty(shape)
    now = rng.normal(size=shape[0])
    for at in range(shape[1]):
        new = now + step * rng.normal(size=shape[0])
        now = x[:, at] = np.where(np.log(rng.random(shape[0])) < (now**2 - new**2) / 2, new, now)
    return x


def as_frame(name, values, x=X):
    return pd.DataFrame({"x": x.ravel(), name: np.ravel(values), "chain": np.repeat(range(4), 1000)})


def as_dict(name, values, x=X):
    return {"x": x, name: values}


def as_tree(name, values, x=X, group="sample_stats"):
    groups = {"posterior": xr.Dataset({"x": (("chain", "draw"), x)})}
    groups[group] = groups.get(group, xr.Dataset()).assign({name: (("draw", "chain"), np.transpose(values))})
    return xr.DataTree.from_dict(groups)


FORMS = [as_frame, as_dict, as_tree]


@pytest.mark.parametrize("form", [*FORMS, lambda *column: as_tree(*column, group="posterior")])
@pytest.mark.parametrize(
    "name", ["weights", "Weight", "log_weight", "logwt", "lw", "w", "importance_weights"]
)
def test_weights_are_refused_by_name(form, name):
    with pytest.raises(bise.BiseError, match=f"weighted .'{name}'.*Resample"):
        bise.Run.from_draws(normal, form(name, POSITIVE), check=False)


def test_weights_in_an_index_or_a_group_of_their_own_are_refused():
    for draws in (
        as_frame("weights", POSITIVE).set_index("weights", append=True),
        as_tree("value", POSITIVE, group="log_weights"),
        as_dict("weights", POSITIVE.ravel().tolist()),
    ):
        with pytest.raises(bise.BiseError, match="weighted"):
            bise.Run.from_draws(normal, draws)


@pytest.mark.parametrize("form", FORMS)
def test_equal_weights_and_sites_called_weights_are_used(form):
    def model():
        numpyro.deterministic("weights", 2 * numpyro.sample("x", dist.Normal()))

    for of, draws in [
        (normal, form("weights", np.ones(SHAPE))),
        (normal, form("birth_weight", POSITIVE)),
        (model, form("weights", 2 * X)),
    ]:
        np.testing.assert_array_equal(bise.Run.from_draws(of, draws).draws["x"], X)


def test_resampled_draws_are_worth_their_distinct_values():
    """4,000 copies of 300 values have a mean whose variance is 1/300 + 1/4000."""
    errors, sizes = [], []
    for seed in range(6):
        rng = np.random.default_rng(seed)
        run = bise.Run.from_draws(normal, {"x": rng.choice(rng.normal(size=300), SHAPE)})
        result = bise.reweight(run, probe=False)
        errors.append(stat(result, "x", "mcse_mean"))
        sizes.append(diagnostic(result, "ess"))
        assert "300 distinct draws in 4,000" in diagnostic(result, "note")
    assert np.mean(errors) / np.sqrt(1 / 300 + 1 / 4000) == pytest.approx(1.15, abs=0.15)
    assert_less(sizes, 300)
    assert_less(200, sizes)


def test_importance_resampling_gives_the_error_of_its_weights():
    z = []
    for seed in range(12):
        rng = np.random.default_rng(seed)
        x = rng.normal(1.5, 1.5, 1000)
        weights = stats.norm.pdf(x) / stats.norm.pdf(x, 1.5, 1.5)
        draws = {"x": rng.choice(x, (1, 8000), p=weights / weights.sum())}
        result = bise.reweight(bise.Run.from_draws(normal, draws), probe=False)
        z.append(stat(result, "x") / stat(result, "x", "mcse_mean"))
    # Taken for independent, the draws give errors four times too small.
    assert 0.4 < np.sqrt(np.mean(np.square(z))) < 1.5


def test_a_chain_that_is_given_twice_counts_once():
    x = ar1(0.5, (1, 2000))
    once, twice = (bise.Run.from_draws(normal, {"x": np.tile(x, times)}) for times in (1, 2))
    assert twice.mixing.typical_time == pytest.approx(2 * once.mixing.typical_time, rel=0.05)


@pytest.mark.parametrize(
    "draws",
    [
        metropolis(2.4),
        metropolis(30.0).round(2),
        X.round(1),
        X.round(3),
        np.float32(2459000 + X),
        np.c_[X.ravel().round(1), POSITIVE.ravel().round(1)].reshape(*SHAPE, 2),
        np.float32(np.random.default_rng(0).beta(0.2, 0.2, SHAPE)),
    ],
)
def test_rejections_and_rounding_are_no_resampling(draws):
    assert repeats.find(draws.reshape(4000, -1), in_sequence=False) is None


def test_resampling_shows_through_rounding_and_offsets():
    rng = np.random.default_rng(0)
    for values in (rng.normal(size=(500, 4)).round(2), 2459000 + rng.normal(size=(500, 1)) / 100):
        rows = rng.choice(500, 4000)
        assert repeats.find(values[rows], in_sequence=False).distinct == len(set(rows))


def test_discrete_draws_are_no_resampling():
    def model():
        numpyro.sample("k", dist.Poisson(3.0))

    run = bise.Run.from_draws(model, {"k": np.random.default_rng(0).poisson(3, SHAPE)})
    assert run.mixing.typical_time < 1.2


@pytest.mark.parametrize(
    "apart",
    [
        ar1(0.5),
        ar1(0.9, (32, 200)),
        metropolis(2.4, (3, 1000)),
        X + np.array([[0], [0], [0], [6]]),
        X * np.array([[1], [1], [1], [9]]),
        X[:2] + np.array([[0], [3]]),
    ],
)
def test_interleaved_chains_are_refused_with_their_number(apart):
    flat = apart.T.ravel()
    for draws in (pd.DataFrame({"x": flat}), {"x": flat.reshape(2, -1)}):
        with pytest.raises(bise.BiseError, match=f"interleave {len(apart)} chains"):
            bise.Run.from_draws(normal, draws, check=False)
    mended = pd.DataFrame({"x": flat, "chain": np.arange(len(flat)) % len(apart)})
    np.testing.assert_array_equal(bise.Run.from_draws(normal, mended).draws["x"], apart)


@pytest.mark.parametrize("rho", [-0.95, -0.5, 0.0, 0.5, 0.99])
def test_sound_chains_are_not_taken_for_interleaved(rho):
    for seed, shape in enumerate([(1, 100, 60), (1, 2000, 60), (4, 500, 60)]):
        assert chains.mixing([ar1(rho, shape, seed)], find_period=True).period == 1


@pytest.mark.parametrize("form", FORMS)
def test_warm_up_that_is_marked_is_refused_with_its_length(form):
    early = np.broadcast_to(np.arange(1000) < 150, SHAPE)
    for name, values in [("tune", early), ("stepsize__", np.where(early, POSITIVE, 0.7))]:
        with pytest.raises(bise.BiseError, match=f"warm-up, as '{name}' shows. Drop the first 150 "):
            bise.Run.from_draws(normal, form(name, values))
    assert bise.Run.from_draws(normal, form("warmup", np.full(SHAPE, 500))).shape == SHAPE
    for jittered_or_fixed in (POSITIVE, np.broadcast_to(POSITIVE[:, :1], SHAPE)):
        assert bise.Run.from_draws(normal, form("stepsize__", jittered_or_fixed)).shape == SHAPE


@pytest.mark.parametrize("check", [True, False])
def test_warm_up_that_rhat_misses_fails_the_run(check):
    run = bise.Run.from_draws(normal, {"x": X + 12 * 0.8 ** np.arange(1000)}, check=check)
    assert run.mixing.rhat < 1.05
    with pytest.warns(bise.UnreliableWarning, match="holds warm-up"):
        bise.reweight(run, probe=False, transport=False)


def test_a_start_in_a_heavy_tail_is_no_warm_up():
    def model():
        numpyro.sample("x", dist.Cauchy())

    x = np.random.default_rng(0).standard_cauchy(SHAPE)
    x[0, 0] = 1.5 * np.abs(x).max()
    assert not bise.Run.from_draws(model, {"x": x}, check=False).health.unconverged
