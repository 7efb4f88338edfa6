"""A cluster of processes on the loopback address gives the local results."""

import os
import signal

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import xarray as xr

import bise_ppl as bise
from bise_ppl._engine.findings import Findings
from problems import assert_matches, borrowing
from problems.clusters import loopback_client

distributed = pytest.importorskip("dask.distributed")


@pytest.fixture(scope="module")
def client():
    with loopback_client(2, processes=True) as client:
        yield client


def notebook_run():
    # No worker can import this model, just as none can import one from a notebook.
    def model(loc):
        numpyro.sample("x", dist.Normal(loc))

    return bise.Run.from_draws(
        model, {"x": np.float32(np.random.default_rng(0).normal(size=(4, 1000)))}, {"loc": 0.0}
    )


def test_a_cluster_with_no_worker_is_refused_unless_it_adapts(monkeypatch):
    monkeypatch.setattr("bise_ppl._dask.PATIENCE", 1)
    run, grid = notebook_run(), {"loc": [0.0, 0.5]}
    with loopback_client(0, processes=False) as client:
        with pytest.raises(bise.BiseError, match=r"No worker.*cluster\.adapt"):
            bise.sweep(run, grid, probe=False, client=client)
        monkeypatch.undo()
        client.cluster.adapt(minimum=0, maximum=1, interval="100ms")
        result = bise.sweep(run, grid, probe=False, client=client)
    assert_matches(result, "x", grid["loc"], within=0.03)


def test_a_client_that_is_none_is_refused():
    with pytest.raises(ValueError, match=r"dask\.distributed\.Client"):
        bise.sweep(notebook_run(), {"loc": [0.0]}, client="localhost")


def test_transport_on_a_worker_gives_the_local_answer(client):
    options = {"alternatives": {"near": {"loc": 0.2}, "far": {"loc": 9.0}}, "transport": "always", "base": {}}
    local, remote = (bise.sweep(notebook_run(), client=each, **options) for each in (None, client))
    assert remote["diagnostics"]["reliable"].all()
    assert (remote["diagnostics"]["route"] == "transport").all()
    for group in ("summary", "shift"):
        xr.testing.assert_allclose(local[group].dataset, remote[group].dataset, atol=1e-4)


def test_blocks_of_data_sets_and_their_further_draws_give_the_local_answer(client):
    options = {"datasets": {"estimate": np.linspace(-3, 3, 200)}, "threshold": 0.975, "progress_bar": False}
    run, fn = borrowing.one_estimate_run(-9.0), lambda draw: draw["effect"] > 0
    local, remote = (bise.expect(run, fn, client=each, **options) for each in (None, client))
    assert (remote["diagnostics"]["ess"] > 5000).any()
    truth = borrowing.effect_posterior(options["datasets"]["estimate"]).sf(0.0)
    assert_matches(remote, "value", truth, within=0.03)
    xr.testing.assert_allclose(local["summary"].dataset, remote["summary"].dataset, atol=1e-4)


# This comes last, since it costs the shared cluster a worker.
def test_workers_give_the_local_results_also_when_one_is_killed(client, monkeypatch):
    run, grid = notebook_run(), {"loc": [0.0, 1.0, 6.0]}
    options = {"moment_match": False, "seed": 3, "progress_bar": False}
    (pool, local), (remote_pool, remote) = (
        bise.explore(run, grid, client=c, **options) for c in (None, client)
    )
    assert len(pool) == len(remote_pool) == 2
    xr.testing.assert_allclose(local["summary"].dataset, remote["summary"].dataset)

    victims, update = [next(iter(client.run(os.getpid).values()))], Findings.take_over

    def kill_after_the_first_block(*args):
        while victims:
            os.kill(victims.pop(), signal.SIGKILL)
        update(*args)

    grid = {"loc": np.r_[np.linspace(-1, 1, 500), 20.0]}
    local = bise.sweep(pool, grid, moment_match=True, base={"loc": 0.0}, transport=False)
    monkeypatch.setattr(Findings, "take_over", kill_after_the_first_block)
    remote = bise.sweep(pool, grid, moment_match=True, base={"loc": 0.0}, client=client, transport=False)
    assert not victims
    for group in ("summary", "shift", "diagnostics"):
        xr.testing.assert_allclose(local[group].dataset, remote[group].dataset)
