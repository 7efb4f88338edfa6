"""However a model takes its settings, a change reaches them or is refused."""

import functools
from dataclasses import dataclass
from types import SimpleNamespace
from typing import NamedTuple

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from numpyro import handlers, sample

import bise_ppl as bise
from problems import assert_matches, diagnostic, normal, normal_run, stat
from tests.model.gallery import Y
from tests.model.truths import SHAPE, location, reason, reweight, rng, run_of

DRAWS = {"x": location(Y, 1, 2).draws()[..., 0]}


def plain(y, scale=1.0, noise=2.0):
    sample("y", dist.Normal(sample("x", dist.Normal(0, scale)), noise), obs=y)


def truth(scale=0.5, noise=2.0, y=Y):
    return location(y, scale, noise).mean[0]


@dataclass(frozen=True)
class Config:
    scale: float = 1.0
    noise: float = 2.0


class Pair(NamedTuple):
    scale: float
    noise: float


class Holder:
    def __call__(self, y, scale=1.0):
        plain(y, scale)

    @handlers.scale(scale=1.0)
    def unbound(y, scale=1.0):
        plain(y, scale)

    def method(self, y, scale=1.0):
        plain(y, scale)


def passing(model):
    return functools.wraps(model)(lambda *args, **kwargs: model(*args, **kwargs))


def with_data(model):
    return functools.wraps(model)(lambda scale=1.0: model(Y, scale))


def by_attribute(config):
    plain(Y, config.scale, config.noise)


def popping(options):
    plain(Y, options["prior"].pop("scale"), options["noise"])


def by_family(family="normal", prior=None):
    prior = prior or {"normal": dist.Normal(), "tight": dist.Normal(0, 0.5)}[family]
    sample("y", dist.Normal(sample("x", prior), 2.0), obs=Y)


HALF, NESTED = {"scale": 0.5}, {"options": {"prior": {"scale": 1.0}, "noise": 2.0}}
FORMS = {
    "partial": (functools.partial(plain, Y, scale=1.0), {}, HALF),
    "method": (Holder().method, {"y": Y}, HALF),
    "callable object": (Holder(), {"y": Y}, HALF),
    "handler as a decorator": (Holder.unbound, {"y": Y}, HALF),
    "conditioned": (handlers.condition(plain, {"y": Y}), {"y": None}, HALF),
    "seeded method": (handlers.seed(Holder().method, 0), {"y": Y}, HALF),
    "decorator": (passing(plain), {"y": Y}, HALF),
    "decorator with its own arguments": (with_data(plain), {}, HALF),
    "handler around that": (handlers.seed(with_data(plain), 0), {}, HALF),
    "positional only": (lambda y, scale, /: plain(y, scale), {"y": Y, "scale": 1.0}, HALF),
    "args": (lambda y, *rest: plain(y, *rest), {"y": Y, "rest": (1.0,)}, {"rest": (0.5,)}),
    "kwargs": (lambda **options: plain(**options), {"y": Y}, HALF),
    "nested key": (popping, NESTED, {"options.prior.scale": 0.5}),
    "part of a dict": (popping, NESTED, {"options": {"prior": HALF}}),
    "dataclass": (by_attribute, {"config": Config()}, {"config": Config(0.5)}),
    "dataclass field": (by_attribute, {"config": Config()}, {"config.scale": 0.5}),
    "named tuple field": (by_attribute, {"config": Pair(1.0, 2.0)}, {"config.scale": 0.5}),
    "namespace field": (
        by_attribute,
        {"config": SimpleNamespace(scale=1.0, noise=2.0)},
        {"config.scale": 0.5},
    ),
    "string": (by_family, {}, {"family": "tight"}),
    "None to a distribution": (by_family, {}, {"prior": dist.Normal(0, 0.5)}),
    "series": (plain, {"y": pd.Series(Y)}, HALF | {"y": pd.Series(Y)}),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_model_and_setting(form):
    model, settings, change = FORMS[form]
    assert_matches(reweight(run_of(model, DRAWS, **settings), change), "x", truth(), within=0.01)


@pytest.mark.parametrize(
    ("form", "change", "message"),
    [
        ("method", {"scael": 0.5}, "Did you mean 'scale'"),
        ("nested key", {"options.prior.scael": 0.5}, "Did you mean 'options.prior.scale'"),
        ("nested key", {"options.proir.scale": 0.5}, "Did you mean 'options.prior.scale'"),
        ("dataclass", {"config.scael": 0.5}, "Did you mean 'config.scale'"),
        ("method", {"scale.x": 0.5}, "Unknown setting 'scale.x'"),
    ],
)
def test_a_misspelt_setting_is_refused(form, change, message):
    model, settings, _ = FORMS[form]
    with pytest.raises(ValueError, match=message):
        reweight(run_of(model, DRAWS, **settings), change)


def forgiving(**options):
    plain(Y, options.get("scale", 1.0), options.get("noise", 2.0))


def test_a_misspelt_keyword_cannot_hide_behind_a_real_one():
    with pytest.raises(ValueError, match="'nosie'"):
        reweight(run_of(forgiving, DRAWS), {"scale": 0.5, "nosie": 1.0})


def test_a_keyword_at_its_hidden_default_is_no_misspelling():
    assert_matches(reweight(run_of(forgiving, DRAWS), {"scale": 1.0}), "x", truth(1.0), within=0.02)


def test_a_dict_that_could_mean_two_models_is_refused():
    run = run_of(lambda options: forgiving(**options), DRAWS, options={"scale": 1.0, "noise": 3.0})
    with pytest.raises(ValueError, match=r"leaves out 'options\.noise'"):
        reweight(run, {"options": {"scale": 0.5}})


def test_runs_that_differ_in_a_field_or_a_key_need_it_set():
    def model(config, key):
        by_attribute(config)

    other = {"x": location(Y, 2, 2).draws()[::-1, :, 0]}
    runs = [
        run_of(model, draws, config=Config(scale), key=jax.random.key(0))
        for draws, scale in ((DRAWS, 1.0), (other, 2.0))
    ]
    with pytest.raises(ValueError, match=r"differ in 'config\.scale' \(1\.0, 2\.0\)"):
        reweight(runs, {"config.noise": 1.0})
    assert_matches(reweight(runs, {"config.scale": 0.5}), "x", truth(), within=0.01)


def test_runs_that_differ_in_a_param_are_refused():
    def model():
        plain(Y, numpyro.param("scale", 1.0))

    other = bise.Run.from_draws(model, {"x": location(Y, 2, 2).draws()[..., 0]}, params={"scale": 2.0})
    with pytest.raises(ValueError, match="param site 'scale' at different values"):
        reweight([run_of(model, DRAWS), other])


def test_data_changed_after_the_run_do_not_reach_it():
    y = Y.copy()
    run = run_of(plain, DRAWS, y=y)
    y += 1
    assert_matches(reweight(run, HALF), "x", truth(), within=0.01)


SCALES = np.linspace(0.5, 1.2, 10)


@pytest.mark.parametrize(
    "scale_of",
    [
        lambda scale: scale,
        lambda scale: scale if scale > 0 else 1.0,
        lambda scale: np.sqrt(scale**2),
        lambda scale: scale if isinstance(scale, float) else 1.0,
    ],
    ids=["traceable", "if", "numpy", "isinstance"],
)
def test_a_long_sweep_is_right_whether_or_not_the_setting_can_be_traced(scale_of):
    run = run_of(lambda scale=1.0: plain(Y, scale_of(scale)), DRAWS)
    study = bise.sweep(run, {"scale": SCALES}, probe=False)
    assert_matches(study, "x", [truth(scale) for scale in SCALES], within=0.02)


def test_a_long_sweep_over_a_count_of_rows():
    y = rng(2).normal(1, 2, 14)
    run = run_of(lambda rows=8: plain(y[:rows]), {"x": location(y[:8], 1, 2).draws()[..., 0]})
    study = bise.sweep(run, {"rows": range(6, 15)}, probe=False)
    assert_matches(study, "x", [truth(1.0, y=y[:rows]) for rows in range(6, 15)], within=0.04)


def test_a_shape_as_a_setting():
    result = reweight(normal_run(size=(2,)), {"size": (3,), "loc": 0.2}, transport=False)
    assert_matches(result, "x", np.full(3, 0.2), within=0.03)
    with pytest.raises(ValueError, match="transport=False"):
        reweight(normal_run(size=(2,)), {"size": (2, 2)}, transport=False)


@pytest.mark.parametrize("validate", [True, False])
@pytest.mark.parametrize("masked", [True, False])
def test_a_parameter_out_of_range_is_invalid_traced_or_not(validate, masked):
    def model(a=2.0):
        with handlers.mask(mask=np.array([True, True])) if masked else handlers.scale():
            sample("p", dist.Gamma(a, 1.0).expand([2]))

    with numpyro.validation_enabled(validate):
        run = run_of(model, {"p": np.float32(rng().gamma(2, 1, (*SHAPE, 2)))})
        with pytest.raises(ValueError, match="invalid"):
            reweight(run, {"a": -0.5}, transport=False)
        with pytest.warns(bise.UnreliableWarning):
            study = bise.sweep(run, {"a": np.r_[-0.5, np.linspace(2, 3, 9)]}, probe=False, transport=False)
    assert diagnostic(study, "reliable").tolist() == [False] + [True] * 9
    assert "invalid" in reason(study)
    assert np.isnan(stat(study, "p")[0]).all()


def test_a_model_that_raises_is_named_in_the_refusal():
    with pytest.raises(ValueError, match="the model raised KeyError: 'wide'"):
        reweight(run_of(by_family, DRAWS), {"family": "wide"})
    with pytest.raises(ValueError, match="needs the setting 'y'"):
        run_of(plain, DRAWS)
    with pytest.raises(ValueError, match="Unknown setting 'sclae'"):
        run_of(normal, DRAWS, sclae=1.0)
