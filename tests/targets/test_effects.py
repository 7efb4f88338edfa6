"""Changes that would answer another question than the user's are refused."""

import functools

import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers

import bise_ppl as bise
from problems import assert_matches
from tests.model.truths import location, reweight, run_of

Y = np.array([0.3, 1.9, 0.8, 1.4])


def model(y, scale=2.0, family="normal", df=4.0, cutoff=10.0, label="a", discount=1.0):
    prior = dist.StudentT(df, 0, scale) if family == "t" else dist.Normal(0, scale)
    mu = numpyro.sample("mu", prior)
    with handlers.scale(scale=discount), handlers.mask(mask=np.abs(Y) < cutoff):
        numpyro.sample("obs", dist.Normal(mu, 1).expand([4]), obs=y)


@pytest.fixture(scope="module")
def run():
    return run_of(model, {"mu": location(Y, 2.0).draws()[..., 0]}, y=Y)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"grid": {"df": [3, 5]}}, "'df' has no effect"),
        ({"grid": {"scale": [1, 3]}, "settings": {"label": "b"}}, "'label' has no effect"),
        ({"grid": {"family": ["normal", "T"]}}, "'family' has no effect"),
        (
            {"grid": {"scale": [1, 3], "mu.scale": [1, 2]}},
            r"'scale' has no effect, since 'mu\.scale' replaces",
        ),
        ({"grid": {"family": ["t"]}, "priors": {"mu": dist.Normal()}}, r"since priors\['mu'\] replaces"),
        ({"alternatives": {"a": {"df": 3, "family": "t"}, "b": {"df": 3}}}, "'df' has no effect"),
        ({"grid": {"scale": [1, 3]}, "base": {"df": 3}}, "'df' has no effect"),
        ({"grid": {"scale": [1, 3]}, "powers": {"mu": 0}}, "'scale' has no effect"),
        ({"grid": {"mu.scale": [1, 3]}, "powers": {"prior": 0}}, r"'mu\.scale' has no effect"),
        ({"grid": {"obs": [0, 0.5, 1]}}, "powers={'obs'"),
        ({"grid": {"y": {"all": Y, "none": None}}}, "predict={'y': None}"),
        ({"powers": {"likelihood": [0.2, 0.4, 0.6, 0.8]}}, "one for each row of 'obs'"),
    ],
)
def test_it_is_refused(run, arguments, message):
    with pytest.raises(bise.BiseError, match=message):
        bise.sweep(run, **arguments)


def test_a_setting_that_matters_somewhere_is_let_through(run):
    options = {"probe": False, "transport": False}
    study = bise.sweep(run, {"family": ["normal", "t"]}, settings={"df": 1e3}, base={}, **options)
    assert_matches(study, "mu", location(Y, 2.0).mean, within=0.01)
    assert_matches(bise.sweep(run, {"cutoff": [5, 20]}, **options), "mu", location(Y, 2.0).mean, within=0.01)


def test_a_remembered_prior_can_be_undone(run):
    updated = bise.update(run, priors={"mu": dist.Normal(0, 3)})
    with pytest.raises(bise.BiseError, match=r"give priors=\{'mu': None\}"):
        reweight(updated, {"scale": 1.0})
    assert_matches(
        reweight(updated, {"scale": 1.0}, priors={"mu": None}), "mu", location(Y).mean, within=0.02
    )


@pytest.mark.parametrize("count", [2, 11])
def test_a_discount_may_be_zero(count):
    settings = {"y": Y, "scale": 0.5, "discount": 0.1}
    run = run_of(model, {"mu": location(Y, 0.5, 0.1**-0.5).draws()[..., 0]}, **settings)
    discounts = np.linspace(0, 0.2, count)
    study = bise.sweep(run, {"discount": discounts}, probe=False, transport=False)
    assert_matches(study, "mu", discounts * Y.sum() / (4 + 4 * discounts), within=0.02)
    with pytest.raises(ValueError, match="positive"):
        handlers.scale(scale=0.0)


def _passes_on(function):
    return lambda *args, **kwargs: function(*args, **kwargs)


@pytest.mark.parametrize(
    "decorate",
    [
        lambda function: handlers.scale(scale=1.0)(handlers.mask(mask=True)(function)),
        lambda function: functools.partial(handlers.scale(scale=1.0)(function), sd=1.0),
        _passes_on,
    ],
)
def test_a_decorated_model_inherits_only_what_it_takes(run, decorate):
    def other(y, width=2.0, sd=1.0):
        numpyro.sample("obs", dist.Normal(numpyro.sample("mu", dist.Normal(0, width)), sd), obs=y)

    assert_matches(reweight(run, {"width": 1.0}, model=decorate(other)), "mu", location(Y).mean, within=0.02)


def test_a_keyword_with_a_dot_reaches_the_model():
    def by_column(**columns):
        numpyro.sample(
            "obs", dist.Normal(numpyro.sample("mu", dist.Normal()), 1), obs=columns["Sepal.Length"]
        )

    run = run_of(by_column, {"mu": location(Y).draws()[..., 0]}, **{"Sepal.Length": Y})
    result = reweight(run, {"Sepal.Length": Y + 0.1, "mu.scale": 0.9})
    assert_matches(result, "mu", location(Y + 0.1, 0.9).mean, within=0.02)
