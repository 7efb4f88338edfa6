"""A prior or a power for one element of a site, and sites that become fixed or observed."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import handlers, plate, sample
from numpyro.contrib.control_flow import scan
from numpyro.distributions import constraints
from scipy import stats
from scipy.stats import norm

import bise_ppl as bise
from bise_ppl._errors import NeedsFreshDraws
from bise_ppl._model import pointwise
from bise_ppl._model.space import Space
from problems import assert_less, assert_matches, diagnostic, stat
from tests.model.densities import MEMORY, assert_close, log_density, output, traced
from tests.model.truths import SHAPE, Linear, reweight, rng, run_of

DESIGN, Y = np.array([[1.0, 0.3, 0], [0.5, 0.2, 1], [0, 0.1, 1]]), np.array([1.2, 0.4, 2.1])
B = rng().uniform(0.1, 0.9, (5, 3))


def in_plate():
    with plate("coefficient", 3):
        return sample("b", dist.Normal())


PRIORS = {
    "plate": in_plate,
    "expand": lambda: sample("b", dist.Normal().expand([3])),
    "event": lambda: sample("b", dist.Normal(jnp.zeros(3)).to_event(1)),
    "sample_shape": lambda: sample("b", dist.Normal(), sample_shape=(3,)),
    "scan": lambda: scan(lambda *_: (None, sample("b", dist.Normal())), None, None, length=3)[1],
}


def regression(prior=in_plate):
    sample("y", dist.Normal(DESIGN @ prior()), obs=Y)


def likelihood(b):
    return norm.logpdf(Y, b @ DESIGN.T).sum(1)


@pytest.mark.parametrize("name", PRIORS)
def test_the_density_of_one_element(name):
    at = {"b": B}, {"prior": PRIORS[name]}
    change = {
        "priors": {"b[1]": dist.Gamma(2.0), "b[2]": dist.Uniform(-1, 2)},
        "powers": {"b[0]": 0.25, "b": 2},
    }
    priors = norm.logpdf(B[:, 0]) / 4 + stats.gamma.logpdf(B[:, 1], 2) - np.log(3)
    assert_close(log_density(regression, *at, **change), 2 * priors + likelihood(B))
    parts = pointwise.log_densities(traced(regression, *at), ["b[1]", "y"], {"b": B}, MEMORY)
    assert_close(parts["b[1]"], norm.logpdf(B[:, 1]))
    assert_close(parts["y"], likelihood(B))


@pytest.mark.parametrize(
    "flat",
    [dist.ImproperUniform(constraints.real, (), (3,)), dist.Normal().expand([3]).to_event(1).mask(False)],
)
def test_the_rest_of_a_flat_prior_stays_flat(flat):
    ours = log_density(
        regression, {"b": B}, {"prior": lambda: sample("b", flat)}, priors={"b[1]": dist.Normal()}
    )
    assert_close(ours, norm.logpdf(B[:, 1]) + likelihood(B))


def test_an_element_of_a_site_with_several_values_in_each_step():
    def model():
        scan(lambda *_: (None, sample("b", dist.Normal().expand([2]).to_event(1))), None, None, length=3)

    b = rng().normal(size=(5, 3, 2))
    truth = norm.logpdf(b, [[0, 0], [0, 0], [0, 1]]).sum((1, 2))
    assert_close(log_density(model, {"b": b}, priors={"b[2, 1]": dist.Normal(1.0)}), truth)


def test_elements_with_other_bounds_have_unconstrained_coordinates():
    below = dist.TruncatedNormal(high=1.0)
    priors = {"b[0]": below, "b[1]": dist.HalfNormal(), "b[2]": dist.Uniform(-1, 2)}
    space = Space(traced(regression, {"b": B}, priors=priors))
    points = space.unconstrain({"b": B}, MEMORY)
    assert_close(points, np.c_[np.log(1 - B[:, 0]), np.log(B[:, 1]), np.log((B[:, 2] + 1) / (2 - B[:, 2]))])
    draws, log_jacobian = space.constrain(points, {}, MEMORY)
    assert_close(draws["b"], B)
    assert_close(log_jacobian, np.log((1 - B[:, 0]) * B[:, 1] * (B[:, 2] + 1) * (2 - B[:, 2]) / 3))


@pytest.fixture(scope="module")
def run():
    return run_of(regression, {"b": Linear(np.ones(3), DESIGN, Y).draws()})


def test_a_prior_for_one_coefficient(run):
    result = bise.reweight(run, priors={"b[1]": dist.Normal(0.5, 0.6)})
    assert_matches(result, "b", Linear([1, 0.36, 1], DESIGN, Y, mean=[0, 0.5, 0]).mean, within=0.03)


def test_a_wider_support_for_one_element_is_flagged():
    run = run_of(lambda: sample("b", dist.Uniform().expand([2])), {"b": rng().uniform(size=(*SHAPE, 2))})
    assert_matches(
        reweight(run, priors={"b[1]": dist.Uniform(0.4, 1)}, transport=False), "b", [0.5, 0.7], within=0.01
    )
    with pytest.warns(bise.UnreliableWarning, match="support is wider"):
        reweight(run, priors={"b[1]": dist.HalfNormal(0.3)}, transport=False)


def assert_evidence(result, truth):
    error = diagnostic(result, "mcse_log_evidence_ratio")
    assert abs(diagnostic(result, "log_evidence_ratio") - truth) < 4 * error < 0.1


def test_a_delta_fixes_one_coefficient(run):
    result, rest = bise.reweight(run, priors={"b[1]": dist.Delta(0.5)}), DESIGN[:, ::2]
    truth = np.insert(Linear(np.ones(2), rest, Y - 0.5 * DESIGN[:, 1]).mean, 1, 0.5)
    assert diagnostic(result, "reliable")
    assert_less(stat(result, "b", "mcse_mean"), 0.03)
    assert_less(np.abs(stat(result, "b") - truth), 4 * stat(result, "b", "mcse_mean") + 1e-6)
    after = stats.multivariate_normal.logpdf(Y, 0.5 * DESIGN[:, 1], np.eye(3) + rest @ rest.T)
    assert_evidence(result, after - stats.multivariate_normal.logpdf(Y, cov=np.eye(3) + DESIGN @ DESIGN.T))


def test_no_power_touches_the_placeholder_of_a_fixed_element():
    change = {"priors": {"b[1]": dist.Delta(0.0)}, "powers": {"prior": 3.0}}
    truth = norm.logpdf(B) @ [3, 1, 3] + likelihood(B * [1, 0, 1])
    assert_close(log_density(regression, {"b": B}, **change), truth)
    assert_close(output(traced(regression, {"b": B}, **change), ("value", "b"), {"b": B}), B * [1, 0, 1])


def biased(seen=None):
    x, bias = sample("x", dist.Normal()), sample("bias", dist.Normal(0, 0.3), obs=seen)
    sample("y", dist.Normal(x + bias, 2), obs=Y)


@pytest.mark.parametrize(
    ("change", "log_prior"),
    [
        ({"priors": {"bias": dist.Delta(0.2)}}, 0.0),
        ({"settings": {"seen": 0.2}}, norm.logpdf(0.2, 0, 0.3)),
    ],
)
def test_a_site_that_becomes_fixed_or_observed(change, log_prior):
    x, bias = np.moveaxis(Linear([1, 0.09], np.ones((3, 2)), Y, 2).draws(), -1, 0)
    result = bise.reweight(run_of(biased, {"x": x, "bias": bias}), **change)
    assert_matches(result, "x", Linear([1], np.ones((3, 1)), Y - 0.2, 2).mean[0], within=0.02)
    before, after = (
        stats.multivariate_normal.logpdf(Y - m, cov=4 * np.eye(3) + v) for m, v in [(0, 1.09), (0.2, 1)]
    )
    assert_evidence(result, after + log_prior - before)


def test_a_conditioned_site_is_likelihood_and_a_fixed_one_is_not_latent():
    draws = {"x": B[:, 0], "bias": B[:, 1]}
    target = traced(handlers.condition(biased, {"bias": 0.2}), draws, source=traced(biased, draws))
    assert (target.component("prior"), target.component("likelihood")) == (["x"], ["bias", "y"])
    assert traced(biased, {}, priors={"bias": dist.Delta(0.2)}).named("latent") == ["x"]


def test_fixing_a_site_that_bounds_another_is_flagged():
    def model():
        sample("x", dist.Uniform(0, sample("top", dist.Uniform(1, 2))))

    top = rng().uniform(1, 2, SHAPE)
    run = run_of(model, {"top": top, "x": rng(1).uniform(0, top)})
    with pytest.warns(bise.UnreliableWarning, match="support is wider"):
        reweight(run, priors={"top": dist.Delta(1.001)}, transport=False)


def test_a_new_site_is_part_of_the_prior_and_its_child_is_not():
    def model(layered=False):
        sample("x", dist.Normal(sample("centre", dist.Normal()) if layered else 0.0))

    draws = {"x": B[:, 0]}
    assert traced(model, draws, {"layered": True}, source=traced(model, draws)).component("prior") == [
        "centre"
    ]


def joint():
    return sample("b", dist.MultivariateNormal(jnp.zeros(3), jnp.eye(3)))


@pytest.mark.parametrize(
    ("prior", "change", "message"),
    [
        (joint, {"priors": {"b[1]": dist.Normal()}}, "jointly"),
        (joint, {"priors": {"b[1]": dist.Delta(0.0)}}, "jointly"),
        (joint, {"powers": {"b[1]": 2}}, "jointly"),
        (in_plate, {"priors": {"b[3]": dist.Normal()}}, r"no element 'b\[3\]'"),
        (PRIORS["scan"], {"priors": {"b[3]": dist.Normal()}}, r"no element 'b\[3\]'"),
        (PRIORS["scan"], {"priors": {"b[1]": dist.Delta(0.0)}}, "inside scan"),
        (in_plate, {"powers": {"b[0, 0]": 2}}, "no element"),
        (in_plate, {"powers": {"B[0]": 2}}, "Did you mean 'b'"),
        (in_plate, {"priors": {"B[0]": dist.Normal()}}, "Did you mean 'b'"),
        (in_plate, {"priors": {"b[0]": dist.Normal(np.zeros(3))}}, "for one number"),
        (in_plate, {"priors": {"b[0]": dist.Poisson(1.0)}}, "both discrete or both continuous"),
        (in_plate, {"priors": {"b": dist.Delta(np.nan)}}, "must be fixed at a number"),
    ],
)
def test_what_is_refused(prior, change, message):
    with pytest.raises(bise.BiseError, match=message):
        traced(regression, {"b": B}, {"prior": prior}, **change)


def test_a_discrete_prior_for_a_continuous_site_needs_fresh_draws():
    draws, priors = {"b": B}, {"b": dist.Categorical(np.ones(2) / 2)}
    with pytest.raises(NeedsFreshDraws, match="transport=False"):
        traced(regression, draws, priors=priors, source=traced(regression, draws))
    assert traced(regression, {}, priors=priors).sites["b"].discrete
