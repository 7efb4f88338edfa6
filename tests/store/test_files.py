"""Saving and loading."""

import datetime
import decimal
import errno
import json
import os
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
import xarray as xr
from numpyro.infer import autoguide

import bise_ppl as bise
from bise_ppl._model.execute import Spec
from bise_ppl._runs.adapters.recording import Recording
from bise_ppl._store import container
from problems import assert_matches, diagnostic, eight_schools, normal, normal_run, stat
from tests.runs import conjugate
from tests.runs.conjugate import SETTINGS, svi_of

FORMAT_1 = Path(__file__).parent / "format_1"
DRAWS = {"a/x": np.float32(np.random.default_rng(0).normal(size=(2, 100)))}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "kept.nc"


def scoped(value=None, link=abs, options=None):
    numpyro.sample("a/x", dist.Normal(link(0.0), 1.0))


def assert_same_result(saved, loaded, change):
    xr.testing.assert_identical(*(bise.reweight(runs, change, probe=False) for runs in (saved, loaded)))


def test_a_run_of_nuts_keeps_what_its_verdict_needs(mcmc, path):
    run = bise.Run.from_mcmc(mcmc)
    bise.save(mcmc, path)
    loaded = bise.load(path, eight_schools)
    assert_same_result(run, loaded, {"tau_scale": 2.0})
    np.testing.assert_equal(vars(loaded.recording.last_state), vars(run.recording.last_state))
    np.testing.assert_array_equal(loaded.recording.diverging, mcmc.get_extra_fields(True)["diverging"])


def test_a_pool_of_every_source_comes_back(path):
    guides = [
        (autoguide.AutoNormal(conjugate.model), conjugate.NORMAL),
        (autoguide.AutoMultivariateNormal(conjugate.model), conjugate.JOINT),
        (conjugate.mean_field_guide, {"loc": 0.3}),
    ]
    runs = [bise.Run.from_svi(svi_of(guide), params, SETTINGS, num_draws=500) for guide, params in guides]
    pool = bise.Pool(
        [bise.Run.from_prior(conjugate.model, SETTINGS), *runs, conjugate.exact_run()], memory=1e8
    )
    bise.save(pool, path)
    loaded = bise.load(path, conjugate.model)
    assert loaded.memory == 1e8
    assert_same_result(pool, loaded, {"scale": 0.7})


def test_a_guide_that_no_file_holds_is_asked_for_where_it_matters(path):
    guide = conjugate.dependent_guide
    run = bise.Run.from_svi(svi_of(guide), {"loc": 0.3}, SETTINGS)
    bise.save(run, path)
    conjugate.assert_right(bise.load(path, conjugate.model))
    assert_same_result(run, bise.load(path, conjugate.model, guide=guide), {"scale": 0.7})
    with pytest.raises(bise.BiseError, match="guide does not match"):
        bise.load(path, conjugate.model, guide=conjugate.mean_field_guide)
    bise.save([run, conjugate.exact_run()], path)
    with pytest.raises(bise.BiseError, match="guide="):
        bise.load(path, conjugate.model)


def test_settings_of_every_kind_come_back_as_they_were(path):
    plain = [None, "µ/", True, 2**70, -np.inf, (2, (3,)), {1: {"a.b": []}}, range(3), np.float32(0.1)]
    arrays = [np.arange(200).reshape(2, 100), np.arange(99) > 4, np.array(["a", "bc"]), np.zeros((0, 3))]
    arrays += [
        np.array([None, "a"]),
        np.array(["2020-01-01"], "M8[D]"),
        jnp.ones(70, jnp.bfloat16),
        np.array(np.nan),
    ]
    frame = pd.DataFrame(
        {"x": [0.5, 1.0], "g": pd.Categorical(["b", "a"]), "s": ["u", None], "n": pd.array([1, None])},
        pd.MultiIndex.from_tuples([("a", 1), ("b", 2)], names=["k", None]),
    ).assign(t=pd.to_datetime(["2020-01-01", "2020-06-01"]).tz_localize("UTC"))
    labelled = xr.DataArray([1.0, 2.0], {"school": ["a", "b"]}, name="y")
    priors = [
        dist.TransformedDistribution(dist.Normal(), dist.transforms.ExpTransform().inv.inv)
        .expand([2])
        .to_event(),
        dist.TruncatedNormal(0.0, 2.0, low=-1.0),
        dist.ImproperUniform(dist.constraints.positive, (), ()),
    ]
    value = [plain, arrays, frame, frame["g"], labelled.to_dataset(), labelled, jax.random.key(3), priors]
    bise.save(bise.Run.from_draws(scoped, DRAWS, {"value": value}), path)
    found = bise.load(path, scoped).settings["value"]
    assert repr(found[0]) == repr(plain)
    for new, old in zip(found[1], arrays, strict=True):
        assert type(new) is type(old)
        np.testing.assert_array_equal(np.asarray(new), np.asarray(old), strict=True)
    pd.testing.assert_frame_equal(found[2], frame)
    pd.testing.assert_series_equal(found[3], frame["g"])
    xr.testing.assert_identical(found[4], value[4])
    xr.testing.assert_identical(found[5], labelled)
    assert found[6] == value[6]
    for new, old in zip(found[7], priors, strict=True):
        np.testing.assert_array_equal(new.log_prob(np.array([0.5, 2.0])), old.log_prob(np.array([0.5, 2.0])))


def test_a_function_among_the_settings_is_given_back_at_load(path):
    given = {"link": lambda x: x, "options": {"size": 3, "check": callable}}
    bise.save(bise.Run.from_draws(scoped, DRAWS, given), path)
    assert bise.load(path, scoped, settings=given).settings["options"] == given["options"]
    for settings, message in [
        (None, r"'link'.*settings="),
        ({"link": abs}, "'options.check'"),
        (given | {"value": 1}, "not 'value'"),
        (given | {"link": np.exp}, "differs at 'a/x'"),
    ]:
        with pytest.raises(bise.BiseError, match=message):
            bise.load(path, scoped, settings=settings)


def test_results_come_back_identical(path):
    run = normal_run()
    tree = bise.sweep(run, {"loc": [0.0, 0.1]}, alternatives={"": {}, "a/b": {"scale": 0.9}}, probe=False)
    tree.attrs |= {"none": None, "flag": True, "kind": {"a": 1}}
    odd = xr.Dataset(
        {"a/b": ("c/d", [True, False], {"unit": None})}, {"c/d": np.array([None, 1.5]), "why": ""}
    )
    for result in (tree, bise.reweight(run, {"loc": 0.1}, probe=False), odd):
        bise.save(result, path)
        xr.testing.assert_identical(bise.load(path), result)


DAYS = pd.date_range("2020-01-01", periods=2)
# Each with the oldest format that can hold it.
LABELS = {
    "booleans": (np.array([True, False]), 2),
    "days": (DAYS, 2),
    "times in a zone": (DAYS.tz_localize("Europe/Warsaw"), 2),
    "durations": (DAYS - DAYS[0], 2),
    "categories": (pd.CategoricalIndex(["b", "a"], ["b", "c", "a"], ordered=True), 2),
    "whole numbers with a gap": (pd.Index([1, None], dtype="Int64"), 2),
    "months": (pd.period_range("2020-01", periods=2, freq="M"), 3),
    "fiscal quarters": (pd.period_range("2020-01", periods=2, freq="Q-MAR"), 3),
    "bins": (pd.CategoricalIndex(pd.cut([1.0, 5.0], 2)), 3),
    "intervals": (pd.interval_range(0, 2), 3),
    "dates": (DAYS.date, 3),
    "mixed": (np.array([decimal.Decimal("0.10"), datetime.time(9, 30), datetime.timedelta(1), b"a"]), 3),
}


@pytest.mark.parametrize(("labels", "version"), LABELS.values(), ids=LABELS)
def test_labels_come_back_as_they_were_in_the_oldest_format_that_holds_them(labels, version, path):
    result = xr.Dataset({"elpd": ("fold", np.arange(len(labels)))}, {"fold": labels})
    result = result.assign_coords(fold_of=("observation", np.asarray(labels)[[0, 0, 0]]))
    bise.save(result, path)
    loaded = bise.load(path)
    xr.testing.assert_identical(loaded, result)
    assert loaded.indexes["fold"].dtype == result.indexes["fold"].dtype
    assert xr.load_dataset(path).attrs["format_version"] == version


def test_a_full_disk_leaves_the_old_file_whole(path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    bise.save(xr.Dataset({"a": 1}), path)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        bise.save(xr.Dataset({"a": 2}), path)
    assert bise.load(path)["a"] == 1
    assert list(path.parent.iterdir()) == [path]


def test_tables_of_polars_and_arrow_keep_their_types(path):
    pl = pytest.importorskip("polars")
    frame = pl.DataFrame(
        {
            "x": pl.Series([0.5, None], dtype=pl.Float32),
            "g": pl.Series(["b", "a"], dtype=pl.Enum(["b", "a", "c"])),
            "day": np.array(["2020-01-01", "2020-06-01"], "M8[D]"),
        }
    )
    table = pytest.importorskip("pyarrow").table({"n": [1, None], "s": ["u", "v"]})
    value = [frame, frame["x"], table, table["n"]]
    bise.save(bise.Run.from_draws(scoped, DRAWS, {"value": value}), path)
    for new, old in zip(bise.load(path, scoped).settings["value"], value, strict=True):
        assert type(new) is type(old)
        assert new.equals(old)
        assert repr(new).splitlines()[1:] == repr(old).splitlines()[1:]


def two_means(y):
    a = numpyro.sample("a", dist.Normal())
    b = numpyro.sample("b", dist.Normal())
    numpyro.sample("y", dist.Normal(a + b), obs=y)


def test_a_run_keeps_the_change_at_which_it_was_made(path):
    priors = {"a": dist.Normal(0.0, 2.0), "b": lambda earlier: dist.Normal(earlier["a"])}
    spec = Spec(two_means, {"y": np.float32([0.0, 1.0])}, {}, priors, {"y": 0.5}, {"y": np.array([2.0, 0.0])})
    draws = {"a": DRAWS["a/x"], "b": DRAWS["a/x"][::-1]}
    bise.save(bise.Run(Recording(spec, draws, "transport", max_divergences=0.05, islands=True)), path)
    loaded = bise.load(path, two_means, priors={"b": priors["b"]}).recording
    assert (loaded.max_divergences, loaded.islands) == (0.05, True)
    assert (loaded.spec.priors["a"].scale, loaded.spec.powers) == (2.0, {"y": 0.5})
    assert loaded.spec.row_weights["y"].tolist() == [2.0, 0.0]
    for given, message in [
        (None, r"prior for 'b'.*priors="),
        (priors, "not 'a'"),
        ({"b": dist.Cauchy()}, "differs at 'b'.*priors that you give back"),
        (priors["b"], "must map names"),
    ]:
        with pytest.raises(bise.BiseError, match=message):
            bise.load(path, two_means, priors=given)


def test_a_run_keeps_a_setting_that_is_written_inline(path):
    def model():
        numpyro.sample("a/x", dist.Normal(0.0, 3.0))

    bise.save(bise.Run(Recording(Spec(model, {"a/x.scale": 1.0}), DRAWS, "transport")), path)
    assert bise.load(path, model).settings == {"a/x.scale": 1.0}
    assert xr.load_dataset(path).attrs["format_version"] == 3


def test_an_exploration_with_a_function_for_a_prior_resumes(path):
    def far(earlier):
        return dist.Normal(8.0)

    spec = Spec(normal, normal_run().settings, priors={"x": far})
    bise.save([normal_run(), bise.Run(Recording(spec, normal_run(8.0).draws, "NUTS"))], path)
    pool, result = bise.explore(normal_run(), {"scale": [1.0]}, priors={"x": far}, path=path, probe=False)
    np.testing.assert_array_equal(pool[1].draws["x"], normal_run(8.0).draws["x"])
    assert_matches(result, "x", 8.0, within=0.03)


def test_a_newer_format_a_foreign_file_and_a_foreign_class_are_refused(path):
    contents = json.dumps({"constructor": ["Path", {"dict": []}, False]})
    container.write(path, "run", {"/": xr.Dataset(attrs={"contents": contents})}, 2)
    with pytest.raises(bise.BiseError, match="no distribution"):
        bise.load(path, scoped)
    container.write(path, "dataset", {"/": xr.Dataset()}, container.FORMAT_VERSION + 1)
    with pytest.raises(bise.BiseError, match=r"newer.*Upgrade"):
        bise.load(path)
    xr.Dataset({"a": 1}).to_netcdf(path, engine="h5netcdf")
    with pytest.raises(bise.BiseError, match="from_arviz"):
        bise.load(path)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (None, "needs its model.*normal"),
        (lambda loc, scale, size: normal(loc, 1.05 * scale), "does not match.*differs at 'x'"),
        (lambda loc, scale, size: (normal(), numpyro.factor("more", -1.0)), "differs at 'more'"),
        (lambda loc, scale, size: numpyro.sample("z", dist.Normal()), "does not match.*'z'"),
        (lambda loc: normal(loc), "does not match.*setting"),
    ],
)
def test_a_missing_or_changed_model_is_refused(model, message):
    with pytest.raises(bise.BiseError, match=message):
        bise.load(FORMAT_1 / "run.nc", model)


def test_a_result_of_the_first_format_gains_codes(path):
    with pytest.warns(bise.UnreliableWarning):
        new = bise.sweep(
            normal_run(), {"loc": [0.1, 30.0], "scale": [1.0, -1.0]}, probe=False, transport=False
        )
    old = new.copy()
    old["diagnostics"] = new["diagnostics"].to_dataset().drop_vars(["faults", "remedy", "route"])
    bise.save(old, path)
    for name in ("faults", "remedy"):
        xr.testing.assert_identical(bise.load(path)["diagnostics"][name], new["diagnostics"][name])


def test_files_of_the_first_format_open():
    """Never write these files again: they stand for those that users hold."""
    run, pool = (bise.load(FORMAT_1 / name, normal) for name in ("run.nc", "pool.nc"))
    assert (run.settings, run.shape) == ({"loc": 0.0, "scale": 1.0, "size": ()}, (2, 500))
    assert [each.source for each in pool] == ["draws", "prior", "SVI, AutoNormal", "SVI, AutoDiagonalNormal"]
    assert_matches(bise.reweight(run, {"loc": 0.3}, probe=False), "x", 0.3, within=0.06)
    assert_matches(bise.reweight(pool, {"loc": 0.3, "scale": 1.0}, probe=False), "x", 0.3, within=0.04)
    result = bise.load(FORMAT_1 / "result.nc")
    assert diagnostic(result, "reliable").tolist() == [True, True]
    np.testing.assert_allclose(stat(result, "x"), result["summary"]["loc"], atol=0.2)
