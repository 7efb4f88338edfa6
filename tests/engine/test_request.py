"""Every call meets bad input in the same way, before any heavy work, and shows its progress."""

import time

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest

import bise_ppl as bise
from bise_ppl._engine.ladder import Ladder
from bise_ppl._progress import progress
from problems import normal_run

CALLS = {
    "reweight": bise.reweight,
    "sweep": bise.sweep,
    "expect": lambda run, **options: bise.expect(run, lambda draw: draw["mu"], **options),
    "explore": bise.explore,
    "next_run": bise.next_run,
    "update": bise.update,
    "evidence": bise.evidence,
    "cross_validate": bise.cross_validate,
    "sensitivity": bise.sensitivity,
    "derivatives": bise.derivatives,
    "influence": bise.influence,
    "tipping_rows": lambda run, **options: bise.tipping_rows(run, "mu", 0.5, **options),
}


def groups(count, y):
    mu = numpyro.sample("mu", dist.Normal())
    with numpyro.plate("group", count):
        numpyro.sample("z", dist.Normal(mu))
    numpyro.sample("y", dist.Normal(mu), obs=y)


@pytest.fixture(scope="module")
def run():
    rng = np.random.default_rng(0)
    mu = rng.normal(0, 0.5, (4, 1000))
    draws = {"mu": mu, "z": mu[..., None] + rng.normal(size=(4, 1000, 3))}
    return bise.Run.from_draws(groups, draws, {"count": 3, "y": np.zeros(3)})


@pytest.fixture
def no_heavy_work(monkeypatch):
    def fail(*_, **__):
        raise AssertionError("the work began")

    monkeypatch.setattr(Ladder, "climb", fail)
    monkeypatch.setattr("bise_ppl._api.update.draw_at", fail)


@pytest.mark.usefixtures("no_heavy_work")
@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"count": 4}, r"Unknown option 'count'.*goes in a dict"),
        ({"seed": "a"}, "seed must be a whole number"),
        ({"seed": -1}, "seed must be a whole number"),
        ({"seed": jax.random.key(0)}, "seed must be a whole number"),
        ({"progress_bar": "no"}, "progress_bar must be True or False"),
        ({"settings": {"count": 10**7}}, "10,000,001 latent values needs .* GB"),
        ({"settings": {"count": 10**11}}, "'z' has 100,000,000,000 values"),
    ],
)
def test_every_call_refuses_alike(run, call, options, message):
    with pytest.raises(bise.BiseError, match=message):
        CALLS[call](run, **options)


@pytest.mark.usefixtures("no_heavy_work")
@pytest.mark.parametrize(
    ("call", "options", "message"),
    [
        ("reweight", {"mcse": 0}, "mcse must be a positive number"),
        ("reweight", {"mcse": "0.01"}, "mcse must be a positive number"),
        ("reweight", {"mcse": {"mu": np.nan}}, "mcse must be a positive number"),
        ("reweight", {"mcse": {"muu": 0.1}}, "Did you mean 'mu'"),
        ("expect", {"mcse": {"mu": 0.1}}, "choices are: value"),
        ("expect", {"threshold": [0.9]}, "threshold must be a finite number"),
        ("reweight", {"predict": [1]}, "predict must be a dict"),
        ("reweight", {"ci_prob": 95}, "ci_prob must lie between"),
        ("sweep", {"client": "tcp://scheduler"}, "client must be"),
        ("sweep", {"base": {"cuont": 3}}, "Did you mean 'count'"),
        ("sweep", {"grid": {"count": range(9_000_000)}}, "9,000,000 targets needs"),
        ("sweep", {"grid": {"count": [3, 10**10, 4]}}, "'z' has 10,000,000,000 values"),
        ("sweep", {"alternatives": {"a": {}, "b": {"count": 10**8}, "c": {}}}, "100,000,001 latent values"),
        ("reweight", {"base": {"count": 10**8}}, "100,000,001 latent values"),
        ("reweight", {"predict": {"count": 10**9, "y": None}}, "'z' has 1,000,000,000 values"),
        ("reweight", {"moment_match": 3}, "moment_match must be True or False"),
        ("explore", {"max_runs": 2.5}, "max_runs must be a whole number"),
        ("explore", {"path": 3}, "path must be"),
        ("explore", {"grid": {"mu.scale": [1.0, 9.0]}, "fit": print}, "'mu.scale' is none of them"),
        ("update", {"num_draws": 1e3}, "num_draws must be a whole number"),
        ("update", {"num_draws": 10**9}, "needs .* GB.*num_draws"),
        ("update", {"settings": {"count": 10**5}}, "100,001 latent values needs"),
    ],
)
def test_a_bad_option_is_named(run, call, options, message):
    with pytest.raises(bise.BiseError, match=message):
        CALLS[call](run, **options)


@pytest.mark.usefixtures("no_heavy_work")
def test_a_function_whose_values_exceed_the_budget_is_refused(run):
    with pytest.raises(bise.BiseError, match=r"fn returns 100,000 values.*3\.2 GB"):
        bise.expect(run, lambda draw: draw["mu"] * np.ones(100_000))


def test_a_float32_ci_prob_gives_clean_names():
    result = bise.reweight(normal_run(), ci_prob=np.float32(0.89), probe=False)
    assert {"q5.5", "q94.5"} <= set(result["summary"]["statistic"].values)
    assert result.attrs["ci_prob"] == 0.89


@pytest.mark.parametrize(("call", "label"), [(bise.update, "Updating"), (bise.reweight, "Reweighting")])
def test_one_long_target_shows_its_progress(monkeypatch, capsys, call, label):
    monkeypatch.setattr("bise_ppl._progress.DELAY", 0)
    call(normal_run(), {"loc": 3.0})
    assert label in capsys.readouterr().err
    call(normal_run(), {"loc": 3.0}, progress_bar=False)
    assert not capsys.readouterr().err


def test_a_bar_appears_while_no_unit_of_work_ends(monkeypatch, capsys):
    monkeypatch.setattr("bise_ppl._progress.DELAY", 0.01)
    monkeypatch.setattr("bise_ppl._progress.TICK", 0.01)
    printed, deadline = "", time.monotonic() + 10
    with progress("Compiling", 1, "target", True):
        while not printed and time.monotonic() < deadline:
            time.sleep(0.02)
            printed = capsys.readouterr().err
    assert "Compiling" in printed
