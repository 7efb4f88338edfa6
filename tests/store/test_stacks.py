"""Files that were written under other releases of NumPyro, JAX and xarray.

`format_2/lowest` was written at the lowest declared version of every dependency, and `format_2/newest` with
NumPyro 0.22, JAX 0.12 and xarray 2026.12. `format_1_distributions.nc` was written by the first release. Never
write them again: they stand for the files that users hold. A new format adds a folder, with
`python -m tests.store.test_stacks FOLDER` on each stack.
"""

import sys
from pathlib import Path

import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro.infer import autoguide

import bise_ppl as bise
from problems import assert_matches, stat
from tests.runs import conjugate
from tests.store import zoo

HERE = Path(__file__).parent
STACKS = [HERE / "format_2" / stack for stack in ("lowest", "newest")]


def frame():
    return pd.DataFrame({"x": [0.5, 1.0], "g": pd.Categorical(["b", "a"]), "s": ["u", "v"]})


def holder(held):
    numpyro.sample("x", dist.Normal())


def write_distributions(path):
    densities = {name: (fn, at, np.asarray(fn.log_prob(at))) for name, (fn, at) in zoo.densities().items()}
    draws = {"x": np.float32(np.random.default_rng(0).normal(size=(2, 50)))}
    bise.save(bise.Run.from_draws(holder, draws, {"held": [densities, frame()]}), path)


def write(folder):
    folder.mkdir(parents=True)
    write_distributions(folder / "distributions.nc")
    guides = {autoguide.AutoNormal: conjugate.NORMAL, autoguide.AutoMultivariateNormal: conjugate.JOINT}
    runs = [
        bise.Run.from_svi(conjugate.svi_of(guide(conjugate.model)), params, conjugate.SETTINGS)
        for guide, params in guides.items()
    ]
    bise.save(runs, folder / "pool.nc")
    bise.save(bise.sweep(runs, {"scale": [0.7, 1.0]}, probe=False), folder / "result.nc")


@pytest.mark.parametrize(
    "path",
    [HERE / "format_1_distributions.nc", *(stack / "distributions.nc" for stack in STACKS)],
    ids=["format 1", "lowest", "newest"],
)
def test_distributions_give_the_densities_that_they_gave(path):
    densities, table = bise.load(path, holder).settings["held"]
    assert len(densities) == 37
    for name, (fn, at, log_prob) in densities.items():
        np.testing.assert_allclose(fn.log_prob(at), log_prob, 1e-4, 1e-5, equal_nan=False, err_msg=name)
    assert table.to_dict() == frame().to_dict()


@pytest.mark.parametrize("stack", STACKS, ids=["lowest", "newest"])
def test_a_pool_gives_the_result_that_it_gave(stack):
    stored = bise.load(stack / "result.nc")
    result = bise.sweep(bise.load(stack / "pool.nc", conjugate.model), {"scale": [0.7, 1.0]}, probe=False)
    assert stored["summary"].data_vars
    for name in stored["summary"].data_vars:
        assert_matches(result, name, stat(stored, name), within=0.05)
        np.testing.assert_allclose(stat(result, name), stat(stored, name), atol=1e-3)


if __name__ == "__main__":
    write(Path(sys.argv[1]))
