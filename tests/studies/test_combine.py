"""Mixtures along a dim of a sweep, against mixtures of normals."""

import tracemalloc

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import xarray as xr
from scipy import special

import bise_ppl as bise
from problems import assert_less, assert_matches, diagnostic, mixtures, stat
from problems.combinations import scores
from problems.mixtures import Y

OPTIONS = {"groups": "posterior", "probe": False, "transport": False}
LOCS, SCALES = [0.0, 0.4, 0.8], [0.5, 1.0]


@pytest.fixture(scope="module")
def pool():
    return bise.Pool(mixtures.run())


@pytest.fixture(scope="module")
def priors(pool):
    return bise.sweep(pool, {"loc": LOCS, "scale": SCALES}, **OPTIONS)


def sweep_of(runs, parts, **options):
    return bise.sweep(
        runs, alternatives={str(at): part for at, part in enumerate(parts)}, **OPTIONS | options
    )


def assert_is_mixture(result, parts, by_evidence=False, within=0.03):
    truths = mixtures.truth(parts, by_evidence)[0]
    for statistic in {"mean", "sd", "q5", "q50", "q95"} | (
        truths.keys() & set(result["summary"]["statistic"].values)
    ):
        assert_matches(result, "mu", truths[statistic], statistic=statistic, within=within)


def test_imputations_mix_equally(pool):
    parts = [{"y": y} for y in mixtures.imputations(6)]
    result = bise.combine(sweep_of(pool, parts, ci_prob=0.95), "alternative")
    assert result.attrs["ci_prob"] == 0.95
    assert "q97.5" in result["summary"]["statistic"]
    assert_is_mixture(result, parts)
    draws = result["posterior"]["mu"]
    assert draws.dims == ("chain", "draw")
    np.testing.assert_allclose([draws.mean(), draws.std()], stat(result, "mu", ["mean", "sd"]), atol=0.015)


def test_priors_mix_by_their_evidence_and_other_dims_stay(priors):
    result = bise.combine(priors, "loc", weights="evidence")
    assert result["diagnostics"]["reliable"].dims == ("scale",)
    for scale in SCALES:
        one, parts = result.sel(scale=scale), [{"loc": loc, "scale": scale} for loc in LOCS]
        assert_is_mixture(one, parts, by_evidence=True)
        truths, weights = mixtures.truth(parts, by_evidence=True)
        assert_matches(one, "excess", truths["mean"] - weights @ LOCS, within=0.01)
        assert_less(one["parts"]["mcse_weight"].values, 0.01)
        assert_less(np.abs(one["parts"]["weight"].values - weights), 4 * one["parts"]["mcse_weight"].values)
        log_evidence = np.array([mixtures.posterior(**part)[2] for part in parts]) - mixtures.posterior()[2]
        error = diagnostic(one, "log_evidence_ratio") - special.logsumexp(log_evidence, b=1 / 3)
        assert_less(
            [abs(error) / 4, diagnostic(one, "mcse_log_evidence_ratio")],
            [diagnostic(one, "mcse_log_evidence_ratio"), 0.02],
        )


def test_copies_of_one_target_are_no_more_precise_than_it(priors):
    result = bise.combine(priors.isel(loc=[1] * 20), "loc")
    for statistic in ("mean", "mcse_mean", "sd", "mcse_sd", "mcse_q50"):
        ratio = stat(result, "mu", statistic) / stat(priors.isel(loc=1), "mu", statistic)
        assert_less(np.abs(np.log(ratio)), 0.3)


@pytest.mark.study
def test_errors_are_those_of_fresh_draws():
    for case in ("priors by evidence", "imputations, slow chains"):
        errors = [list(scores(case, seed).values()) for seed in range(12)]
        assert 0.55 < np.sqrt(np.mean(np.square(errors))) < 1.3


def test_parts_whose_draws_were_moved_mix_too(pool):
    parts = [{"y": Y + shift} for shift in (-1.0, 0.0, 1.1)]
    result = bise.combine(sweep_of(pool, parts, moment_match=True), "alternative")
    assert "moment_match" in diagnostic(result, "route")
    assert_is_mixture(result, parts)


def test_a_model_with_a_new_site_is_weighed_by_a_bridge(pool):
    def with_offset(y, loc=0.0, scale=1.0):
        mu = numpyro.sample("mu", dist.Normal(loc, scale))
        numpyro.sample("y", dist.Normal(mu + numpyro.sample("offset", dist.Normal(0.0, 2.0))), obs=y)

    parts, options = [{"model": with_offset}, {}], {"transport": "always", "var_names": ["mu", "offset"]}
    result = bise.combine(sweep_of(pool, parts, **options), "alternative", weights="evidence")
    assert "offset" not in result["summary"]
    assert "'offset'" in diagnostic(result, "note")
    # With the offset, the sum has a prior variance of 5, and a fifth of it is expected to be `mu`.
    means, _, log_evidence = np.transpose([mixtures.posterior(), mixtures.posterior(scale=5**0.5)])
    assert_matches(result, "mu", special.softmax(log_evidence) @ (means / [1, 5]), within=0.02)


def test_bootstrap_replicates_make_a_bagged_posterior(pool):
    counts = np.random.default_rng(0).multinomial(len(Y), np.full(len(Y), 1 / len(Y)), 30)
    study = bise.sweep(pool, row_weights={"y": counts}, moment_match=True, **OPTIONS)
    assert_is_mixture(bise.combine(study, "replicate"), [{"y": np.repeat(Y, each)} for each in counts])


def test_an_unreliable_part_fails_the_mixture(pool):
    parts = [{}, {"loc": 0.5}, {"loc": 9.0, "scale": 0.2}]
    with pytest.warns(bise.UnreliableWarning):
        study = sweep_of(pool, parts)
    with pytest.warns(bise.UnreliableWarning, match=r"1 of 3 parts is unreliable \(alternative=2\)"):
        result = bise.combine(study, "alternative")
    assert not diagnostic(result, "reliable")
    assert diagnostic(result, "faults") == diagnostic(study, "faults")[2]
    # Weights that fail can miss the evidence by any factor, so the part may be the best of all.
    with pytest.warns(bise.UnreliableWarning, match="1 of 3 parts"):
        bise.combine(study, "alternative", weights="evidence")


def test_thousands_of_parts_need_little_memory_and_a_rare_failure_is_left_out(pool):
    with pytest.warns(bise.UnreliableWarning):
        study = bise.sweep(pool, {"scale": [1.0, -1.0]}, var_names="mu", **OPTIONS)
    many = study.isel(scale=[1] + [0] * 2999)
    tracemalloc.start()
    result = bise.combine(many, "scale")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    # One float64 copy of all the parts' draws takes 96 MB.
    assert peak < 150e6
    assert_is_mixture(result, [{}])
    assert "scale=-1.0" in diagnostic(result, "note")


@pytest.mark.parametrize("weights", ["equal", "evidence"])
def test_an_invalid_part_leaves_no_numbers(pool, weights):
    with pytest.warns(bise.UnreliableWarning):
        study = bise.sweep(pool, {"scale": [1.0, -1.0], "loc": [0.0, 0.1]}, **OPTIONS)
    with pytest.warns(bise.UnreliableWarning, match="2 of 2 mixtures.*invalid"):
        assert np.isnan(stat(bise.combine(study, "scale", weights=weights), "mu")).all()
    with pytest.warns(bise.UnreliableWarning, match="1 of 2 mixtures"):
        result = bise.combine(study, "loc", weights=weights)
    assert diagnostic(result, "reliable").tolist() == [True, False]


def test_a_mixture_is_a_result_like_any_other(priors, tmp_path, capsys):
    line = bise.combine(priors, "loc")
    point = bise.combine(priors.sel(scale=1.0), "loc")
    for result in (line, point):
        bise.report(result)
        assert "mu" in capsys.readouterr().out
        assert len(bise.table(result, "mu")) == result["diagnostics"]["reliable"].size
        bise.save(result, tmp_path / "mixture.nc")
        xr.testing.assert_identical(bise.load(tmp_path / "mixture.nc"), result)
    bise.plot_sweep(line, "mu")
    bise.plot_forest(point, "mu")
    bise.plot_densities(point, "mu")
    assert bise.to_arviz(point).posterior["mu"].shape == (4, 1000)


def test_a_stored_sweep_mixes_as_it_did(priors, tmp_path):
    bise.save(priors, tmp_path / "sweep.nc")
    xr.testing.assert_identical(
        *(bise.combine(each, "loc") for each in (priors, bise.load(tmp_path / "sweep.nc")))
    )


def test_what_cannot_be_mixed_is_refused(priors, pool):
    for result, dim, options, message in [
        (priors, "lox", {}, "'lox'.*loc"),
        (priors, "loc", {"weights": [0.5, 0.5]}, '"equal" or "evidence"'),
        (priors.drop_nodes("posterior"), "loc", {}, 'groups="posterior"'),
        (priors.isel(loc=0, scale=0), "loc", {}, "needs a grid"),
        (pool, "loc", {}, "whole result"),
        (
            bise.sweep(pool, powers={"y": [0.9, 1.0]}, **OPTIONS),
            "y_power",
            {"weights": "evidence"},
            "normalised",
        ),
    ]:
        with pytest.raises(bise.BiseError, match=message):
            bise.combine(result, dim, **options)
