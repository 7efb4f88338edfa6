"""Draws from ArviZ, data frames and plain arrays, in any order."""

import io
import re

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr

import bise_ppl as bise
from bise_ppl._runs.health.symptoms import Symptom
from problems import SIGMA, Schools, Y, assert_matches, eight_schools, normal

LOC = np.arange(4.0).reshape(2, 2)
RNG = np.random.default_rng(0)
DRAWS = {"a": np.float32(RNG.normal(size=(2, 300))), "m": np.float32(RNG.normal(LOC, size=(2, 300, 2, 2)))}


def plated():
    numpyro.sample("a", dist.Normal())
    with numpyro.plate("row", 2, dim=-2), numpyro.plate("column", 2, dim=-1):
        numpyro.sample("m", dist.Normal(LOC))


def bare():
    numpyro.sample("a", dist.Normal())
    numpyro.sample("m", dist.Normal(LOC))


def tree(dims=("row", "column"), **groups):
    """The draws with every axis reversed."""
    posterior = xr.Dataset(
        {"a": (("chain", "draw"), DRAWS["a"]), "m": (("chain", "draw", *dims), DRAWS["m"])},
        {dims[0]: ["top", "bottom"]},
    )
    return xr.DataTree.from_dict({"posterior": posterior.transpose(*dims[::-1], "draw", "chain"), **groups})


def assert_same_draws(run):
    assert run.draws.keys() == DRAWS.keys()
    for name, value in DRAWS.items():
        np.testing.assert_array_equal(run.draws[name], value)


def test_dims_are_matched_by_name():
    assert_same_draws(bise.Run.from_arviz(plated, tree()))
    assert_same_draws(bise.Run.from_arviz(bare, tree(("m_dim_0", "m_dim_1"))))
    assert_same_draws(bise.Run.from_arviz(bare, tree(("i", "m_dim_1"))))
    assert_same_draws(bise.Run.from_arviz(bare, tree(), dims={"m": ["row", "column"]}))
    assert_same_draws(bise.Run.from_draws(plated, tree()["posterior"].to_dataset()))
    assert_same_draws(bise.Run.from_draws(plated, dict(tree()["posterior"].data_vars)))
    with pytest.raises(bise.BiseError, match=r"ambiguous.*dims="):
        bise.Run.from_arviz(bare, tree())


def test_names_map_sites_to_variables():
    data = xr.DataTree.from_dict({"posterior": tree()["posterior"].to_dataset().rename(a="alpha")})
    assert_same_draws(bise.Run.from_arviz(plated, data, names={"a": "alpha"}))
    for names, message in [
        (None, "latent site 'a'.*names="),
        ({"alpha": "a"}, "write"),
        ({"a": "alfa"}, "'alpha'"),
    ]:
        with pytest.raises(bise.BiseError, match=message):
            bise.Run.from_arviz(plated, data, names=names)


def test_a_file_gives_its_labels_and_divergences(tmp_path):
    stats = xr.Dataset({"diverging": (("chain", "draw"), np.arange(600).reshape(2, 300) < 30)})
    tree(sample_stats=stats).to_netcdf(tmp_path / "fit.nc", engine="h5netcdf")
    run = bise.Run.from_arviz(plated, tmp_path / "fit.nc")
    assert_same_draws(run)
    with pytest.warns(bise.UnreliableWarning, match="30 divergent"):
        result = bise.reweight(run, probe=False, transport=False)
    assert float(result["summary"]["m"].sel(statistic="mean", row="bottom", column=1)) == pytest.approx(
        3, abs=0.17
    )
    (tmp_path / "fit.nc").write_bytes((tmp_path / "fit.nc").read_bytes()[:2000])
    with pytest.raises(bise.BiseError, match="truncated"):
        bise.Run.from_arviz(plated, tmp_path / "fit.nc")


# ArviZ 0.23 makes its frame with a call that pandas deprecates.
@pytest.mark.filterwarnings("ignore:The inplace keyword")
def test_what_the_installed_arviz_makes_is_read():
    import arviz

    old = arviz.__version__.startswith("0.")
    data = arviz.from_dict(posterior=DRAWS) if old else arviz.from_dict({"posterior": DRAWS})
    assert_same_draws(bise.Run.from_arviz(bare, data))
    assert_same_draws(
        bise.Run.from_draws(
            bare,
            data.to_dataframe()
            if old
            else arviz.dataset_to_dataframe(data.posterior.to_dataset()).rename(
                columns=lambda name: name.replace(", ", ",")
            ),
        )
    )


def frame(pattern="m[{},{}]", first=1, chain="chain__", draw="iter__"):
    columns = {
        pattern.format(i + first, j + first): DRAWS["m"][..., i, j].ravel() for i, j in np.ndindex(2, 2)
    }
    columns |= {
        "a": DRAWS["a"].ravel(),
        "lp__": 0.0,
        chain: np.repeat([1, 2], 300),
        draw: np.tile(range(300), 2),
    }
    shuffled = pd.DataFrame(columns).sample(frac=1, random_state=0).sample(frac=1, axis=1, random_state=0)
    return shuffled.reset_index(drop=True)


@pytest.mark.parametrize(
    "style",
    [
        (),
        ("m.{}.{}", 1, ".chain", ".iteration"),
        ("m.{}.{}.", 1, ".chain", ".draw"),
        ("m[{}, {}]", 0, "chain", "draw"),
    ],
)
def test_a_frame_is_read_in_any_order(style):
    assert_same_draws(bise.Run.from_draws(bare, frame(*style)))


def test_a_frame_may_have_its_chains_in_the_index_and_a_mapping_may_have_stan_names():
    assert_same_draws(bise.Run.from_draws(bare, frame().set_index(["chain__", "iter__"])))
    columns = {f"m[{i + 1},{j + 1}]": DRAWS["m"][..., i, j] for i, j in np.ndindex(2, 2)}
    assert_same_draws(bise.Run.from_draws(bare, columns | {"a": DRAWS["a"]}))


def test_a_frame_gives_its_divergences():
    health = bise.Run.from_draws(bare, frame().assign(divergent__=1.0)).health
    assert "600 divergent" in health.symptoms[Symptom.MANY_DIVERGENCES]


@pytest.mark.parametrize(
    ("draws", "message"),
    [
        (frame().drop(columns="m[2,1]"), r"m\[2, 1\] is missing"),
        (frame().assign(**{"m[3,1]": 0.0}), r"m\[3, 1\] does not belong"),
        (frame().drop(columns="a"), "latent site 'a'"),
        (frame().iloc[1:], r"\[299, 300\] draws"),
        (frame().drop(columns="chain__"), "its own chain and draw"),
        (frame().assign(**{".log_weight": 0.0}), "weighted"),
        ({"a": DRAWS["a"]}, "latent site 'm'"),
        (DRAWS | {"m": DRAWS["m"][..., 0]}, r"'m' have shape \(2, 300, 2\)"),
        ({name: value[0] for name, value in DRAWS.items()}, "grouped by chain"),
        (DRAWS | {"a": np.where(DRAWS["a"] > 2, np.nan, 0)}, "'a' hold .* NaN"),
        ([1, 2], "must map each site"),
        ("draws.csv", "not a path.*read_csv"),
        (frame().iloc[:0], "empty"),
        (pl.DataFrame(frame().to_dict("list")).lazy(), "collect"),
        (DRAWS | {"a": [[0.0] * 300, [0.0] * 299]}, "'a' are ragged"),
        (DRAWS | {"a": np.ma.masked_greater(DRAWS["a"], 2)}, "'a' hold .* NaN"),
        (
            {"a": DRAWS["a"]} | {f"m[{i},{j}]": DRAWS["a"][:, j:] for i, j in np.ndindex(2, 2)},
            "different shapes",
        ),
        (
            {
                name: np.broadcast_to(each[:1, :1], (4, 10**11, *each.shape[2:]))
                for name, each in DRAWS.items()
            },
            "GB",
        ),
    ],
)
def test_bad_draws_are_refused_by_name(draws, message):
    with pytest.raises(bise.BiseError, match=message):
        bise.Run.from_draws(bare, draws)


def test_swapped_chain_and_draw_axes_are_refused_but_many_short_chains_are_not():
    noise = np.random.default_rng(0).normal(size=(2000, 8))
    assert bise.Run.from_draws(normal, {"x": noise}).shape == (2000, 8)
    with pytest.raises(bise.BiseError, match="Swap"):
        bise.Run.from_draws(normal, {"x": (noise + np.roll(noise, 1, axis=0)) / np.sqrt(2)})


def test_labelled_data_work_and_later_changes_do_not_reach_the_run():
    draws, y = Schools().draws(0), pd.Series(Y.copy(), index=list("abcdefgh"))
    run = bise.Run.from_draws(eight_schools, draws, {"y": y, "sigma": xr.DataArray(SIGMA)})
    y[:], draws["mu"][:] = 0.0, 0.0
    assert_matches(
        bise.reweight(run, {"tau_scale": 2.0}, probe=False), "mu", Schools(2.0).mean["mu"], within=0.1
    )


def test_wrongly_stated_settings_are_flagged():
    run = bise.Run.from_draws(eight_schools, Schools().draws(0), {"y": Y, "sigma": SIGMA, "mu_scale": 3.0})
    with pytest.warns(bise.UnreliableWarning, match="not their model's"):
        bise.reweight(run, probe=False, transport=False)


def test_data_left_at_none_are_named():
    def model(y=None):
        numpyro.sample("obs", dist.Normal(numpyro.sample("a", dist.Normal())), obs=y)

    for make, draws in ((bise.Run.from_draws, DRAWS), (bise.Run.from_arviz, tree())):
        with pytest.raises(bise.BiseError, match="give its data in settings, where these are None: y"):
            make(model, draws)


def test_a_run_is_made_only_by_its_methods():
    with pytest.raises(bise.BiseError, match="from_mcmc"):
        bise.Run(DRAWS)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"check": "no"}, "check must be True or False"),
        ({"max_divergences": 12}, "max_divergences is a share"),
        ({"max_divergences": "1%"}, "max_divergences is a share"),
        ({"max_divergences": np.nan}, "max_divergences is a share"),
        ({"names": ["a"]}, "names must map"),
        ({"dims": "row"}, "dims must map"),
        ({"dims": {"m": 2}}, "dims gives"),
        ({"params": [1.0]}, "params must map"),
    ],
)
def test_options_of_the_wrong_type_are_named(options, message):
    with pytest.raises(bise.BiseError, match=message):
        bise.Run.from_arviz(plated, tree(), **options)


@pytest.mark.parametrize(
    "options", [{"num_draws": 10**12}, {"num_draws": 10**30}, {"settings": {"size": (10**8,)}}]
)
def test_an_absurd_run_is_refused_at_once(options):
    with pytest.raises(bise.BiseError, match=r"GB|num_draws"):
        bise.Run.from_prior(normal, **options)


def test_an_absurd_pool_is_refused_at_once():
    run = bise.Run.from_draws(bare, DRAWS)
    for runs, memory, message in [
        ([run] * 10**5, None, "100,000 runs needs"),
        (run, [2e9], "number of bytes"),
    ]:
        with pytest.raises(bise.BiseError, match=message):
            bise.Pool(runs, memory=memory)


def test_both_ways_of_numbering_unnamed_dims_are_read():
    def with_an_event():
        numpyro.sample("a", dist.Normal())
        with numpyro.plate("row", 2):
            numpyro.sample("m", dist.Normal(LOC).to_event(1))

    for dims in [("row", "m_dim_0"), ("row", "m_dim_1"), ("m_dim_0", "column")]:
        stored = tree(dims)["posterior"].to_dataset().transpose("chain", "draw", *dims)
        assert_same_draws(bise.Run.from_arviz(bare, stored))
        assert_same_draws(bise.Run.from_arviz(with_an_event, stored))
    # Once it is transposed, only a plate or ArviZ's version says where a counted dim belongs.
    assert_same_draws(bise.Run.from_arviz(with_an_event, tree(("row", "m_dim_0"))))
    transposed = tree(("m_dim_0", "column"))["posterior"].to_dataset()
    assert_same_draws(bise.Run.from_arviz(bare, transposed.assign_attrs(arviz_version="0.23.4")))
    with pytest.raises(bise.BiseError, match="ambiguous"):
        bise.Run.from_arviz(bare, transposed)


@pytest.mark.parametrize("make", [pl.DataFrame, pa.table, pd.DataFrame])
def test_any_library_gives_the_same_draws(make):
    assert_same_draws(
        bise.Run.from_draws(bare, make({name: each.to_numpy() for name, each in frame().items()}))
    )
    nested = {"a": DRAWS["a"].ravel(), "x": DRAWS["m"][:, :, 0].reshape(600, 2).tolist()}
    run = bise.Run.from_draws(normal, make(nested), {"size": (2,)}, check=False)
    np.testing.assert_array_equal(run.draws["x"].ravel(), DRAWS["m"][:, :, 0].ravel())


@pytest.mark.parametrize("make", [pl.DataFrame, pa.table])
def test_runs_on_one_polars_or_arrow_table_pool(make):
    def model(data, tau_scale):
        eight_schools(data["y"].to_numpy(), data["sigma"].to_numpy(), tau_scale)

    runs = [
        bise.Run.from_draws(
            model, Schools(scale).draws(seed), {"data": make({"y": Y, "sigma": SIGMA}), "tau_scale": scale}
        )
        for seed, scale in enumerate([1.0, 5.0])
    ]
    assert_matches(
        bise.reweight(runs, {"tau_scale": 2.0}, probe=False), "mu", Schools(2.0).mean["mu"], within=0.1
    )
    columns = make({"y": Y, "sigma": SIGMA})
    run = bise.Run.from_draws(
        eight_schools, Schools().draws(0), {"y": columns["y"], "sigma": columns["sigma"]}
    )
    result = bise.reweight(run, {"y": make({"y": Y + 1})["y"]}, probe=False)
    assert_matches(result, "mu", Schools(y=Y + 1).mean["mu"], within=0.1)


@pytest.mark.parametrize(
    ("written", "read", "message"),
    [
        ({"sep": ";"}, {}, "wrong separator.*sep=';'"),
        ({"sep": "\t"}, {}, r"wrong separator.*sep='\\t'"),
        ({"sep": ";", "decimal": ","}, {"on_bad_lines": "skip"}, "wrong separator.*decimal=','"),
        ({}, {"sep": ";"}, "wrong separator.*sep=','"),
        ({"sep": ";", "decimal": ","}, {"sep": ";"}, "decimal mark is a comma.*decimal=','"),
        ({"sep": ";"}, {"sep": ";", "decimal": ","}, r"decimal='\.'"),
    ],
)
def test_a_frame_that_was_read_wrongly_says_how(written, read, message):
    text = frame("m.{}.{}").to_csv(index=False, **written)
    with pytest.raises(bise.BiseError, match=message):
        bise.Run.from_draws(bare, pd.read_csv(io.StringIO(text), **read))
    assert_same_draws(bise.Run.from_draws(bare, pd.read_csv(io.StringIO(text), **written).astype(np.float32)))


def test_one_column_that_was_split_at_its_decimal_commas_says_so():
    text = pd.DataFrame({"x": DRAWS["a"].ravel().round(3)}).to_csv(index=False, sep=";", decimal=",")
    with pytest.raises(bise.BiseError, match="decimal commas"):
        bise.Run.from_draws(normal, pd.read_csv(io.StringIO(text)))


def test_cmdstan_files_and_zarr_folders_say_what_to_call(tmp_path):
    paths = [tmp_path / f"output_{chain}.csv" for chain in (1, 2)]
    for path, (_, rows) in zip(paths, frame("m.{}.{}").sort_values("iter__").groupby("chain__"), strict=True):
        body = rows.drop(columns=["chain__", "iter__"]).to_csv(index=False, float_format="%.17g")
        path.write_text(f"# stan_version_major = 2\n{body}# Elapsed Time: 0.1 seconds\n")
    with pytest.raises(bise.BiseError, match=r"Zarr store, pass xarray\.open_datatree"):
        bise.Run.from_arviz(bare, tmp_path)
    with pytest.raises(bise.BiseError, match="comment='#'"):
        bise.Run.from_draws(bare, pd.read_csv(paths[0]))
    for data in (paths[0], paths):
        with pytest.raises(bise.BiseError, match="CmdStan") as refusal:
            bise.Run.from_arviz(bare, data)
        recipe = re.search(r"pandas\.concat\(.*\]\)", str(refusal.value))[0]
        run = bise.Run.from_draws(bare, eval(recipe, {"pandas": pd, "paths": paths}))
        np.testing.assert_array_equal(np.float32(run.draws["m"]), DRAWS["m"])
