"""A narrower support gets its answer, and a wider one is flagged even without the probe."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import factor, sample
from numpyro.contrib.control_flow import scan
from numpyro.distributions import constraints
from numpyro.distributions.transforms import AffineTransform
from scipy import stats

import bise_ppl as bise
from problems import assert_matches, diagnostic
from tests.model.gallery import CASES, Y
from tests.model.truths import SHAPE, Grid, reweight, rng, run_of

UNIT = np.float32(rng().uniform(size=SHAPE))


def only(prior):
    sample("x", prior)


def in_scan(prior):
    scan(lambda *_: (None, sample("x", prior)), None, None, length=2)


def flagged(run, *args, **options):
    with pytest.warns(bise.UnreliableWarning, match="support is wider"):
        return reweight(run, *args, **options)


def shifted(low, width):
    return dist.TransformedDistribution(dist.Uniform(), AffineTransform(low, width))


def boxes(top):
    support = constraints.cat([constraints.interval(0.0, top), constraints.unit_interval], dim=-1)
    return dist.ImproperUniform(support, (), (2,))


PAIRS = np.float32(rng().uniform(size=(*SHAPE, 2)))
COINS = np.int32(PAIRS < 0.5)
WIDER = {
    "bound": (dist.Uniform(), UNIT, dist.Uniform(0, 1.1)),
    "no bound": (dist.Uniform(), UNIT, dist.Normal(0.5, 0.3)),
    "one element": (dist.Uniform().expand([2]), PAIRS, dist.Uniform(0, np.array([0.9, 1.1]))),
    "transformed": (shifted(0.0, 1.0), UNIT, shifted(0.0, 1.1)),
    "unordered": (
        dist.ImproperUniform(constraints.ordered_vector, (), (2,)),
        np.sort(PAIRS),
        dist.Normal().expand([2]),
    ),
    "category": (dist.Categorical(np.ones(2) / 2), COINS[..., 0], dist.Categorical(np.ones(3) / 3)),
    "zero chance": (
        dist.Categorical(np.array([0.5, 0.5, 0])),
        COINS[..., 0],
        dist.Categorical(np.ones(3) / 3),
    ),
    "slight chance": (
        dist.Categorical(logits=np.array([0, 0, -20.0])),
        COINS[..., 0],
        dist.Categorical(np.ones(3) / 3),
    ),
    "certainty": (
        dist.Bernoulli(np.array([0.5, 1.0])),
        COINS | np.int32([0, 1]),
        dist.Bernoulli(0.5).expand([2]),
    ),
    "count": (dist.Bernoulli(0.5), COINS[..., 0], dist.Poisson(0.5)),
}
if hasattr(constraints, "cat"):  # NumPyro 0.19 lacks it.
    WIDER["joined"] = boxes(1.0), PAIRS, boxes(1.1)


@pytest.mark.parametrize("name", WIDER)
def test_a_wider_support_is_flagged(name):
    old, draws, new = WIDER[name]
    assert not diagnostic(flagged(run_of(only, {"x": draws}, prior=old), {"prior": new}), "reliable")


@pytest.mark.parametrize("validate", [True, False])
@pytest.mark.parametrize(
    ("name", "prior", "mean"),
    [
        ("bound", lambda: dist.Uniform(0.2, 0.6), 0.4),
        ("bound", lambda: shifted(0.2, 0.4), 0.4),
        ("category", lambda: dist.Categorical(np.array([0.1, 0.9])), 0.9),
        ("certainty", lambda: dist.Bernoulli(np.array([0.8, 1.0])), np.array([0.8, 1 - 1e-7])),
    ],
)
def test_a_narrower_support_gets_its_answer(name, prior, mean, validate):
    old, draws, _ = WIDER[name]
    with numpyro.validation_enabled(validate):
        result = reweight(run_of(only, {"x": draws}, prior=old), priors={"x": prior()})
    found = result["summary"]["x"]
    assert diagnostic(result, "reliable")
    error = found.sel(statistic="mcse_mean").values
    assert (np.abs(found.sel(statistic="mean").values - mean) < 4 * error + 1e-6).all()
    assert (error < 0.01).all()


def test_supports_inside_scan():
    run = run_of(in_scan, {"x": PAIRS}, prior=dist.Uniform())
    assert_matches(reweight(run, {"prior": dist.Uniform(0.0, 0.8)}), "x", 0.4, within=0.01)
    flagged(run, {"prior": dist.Uniform(0.0, 1.1)})
    run = run_of(in_scan, {"x": COINS}, prior=dist.Categorical(jnp.array([0.5, 0.5, 0])))
    assert_matches(
        reweight(run, priors={"x": dist.Categorical(jnp.array([0.3, 0.7, 0]))}), "x", 0.7, within=0.01
    )
    flagged(run, priors={"x": dist.Categorical(jnp.array([0.3, 0.6, 0.1]))})


def test_a_bound_that_depends_on_a_site_across_a_long_sweep():
    case, parts = CASES["support_from_another_site"](), np.linspace(0.6, 1.1, 11)
    with pytest.warns(bise.UnreliableWarning, match="support is wider"):
        study = bise.sweep(run_of(case.model, case.draws), {"part": parts}, probe=False, transport=False)
    assert diagnostic(study, "reliable").tolist() == (parts < 1.001).tolist()


def test_bounds_are_compared_value_by_value_when_rows_come():
    run = run_of(
        lambda top: only(dist.Uniform(0, top)), {"x": PAIRS * np.float32([1, 3])}, top=np.array([1.0, 3])
    )
    assert_matches(reweight(run, {"top": np.array([1.0, 3, 5])}), "x", [0.5, 1.5, 2.5], within=0.03)
    flagged(run, {"top": np.array([2.0, 3, 3])})


def ceiling(y, keep=True, least=0.0):
    top = sample("top", dist.Uniform(least, 8))
    sample("y", dist.Uniform(0, top).mask(keep), obs=y)


def ceilings(y, least=0.0):
    return Grid(lambda top: -len(y) * np.log(top), (max(y.max(), least), 8))


@pytest.mark.parametrize("validate", [True, False])
def test_a_bound_in_the_likelihood(validate):
    with numpyro.validation_enabled(validate):
        run = run_of(ceiling, {"top": ceilings(Y).draws()}, y=Y, keep=np.ones(4, bool))
        y = np.r_[Y[:3], 2.5]
        assert_matches(reweight(run, {"y": y}), "top", ceilings(y).mean, within=0.03)
        assert_matches(reweight(run, {"keep": Y > 1}), "top", ceilings(Y[Y > 1]).mean, within=0.04)
        flagged(run, {"keep": Y < 2})
        flagged(run, {"y": Y - 0.1})


def test_a_bound_in_the_likelihood_that_holds_nothing_back():
    run = run_of(ceiling, {"top": ceilings(Y, 5).draws()}, y=Y, least=5.0)
    assert_matches(reweight(run, {"y": Y[:2]}), "top", ceilings(Y[:2], 5).mean, within=0.03)


def test_the_probe_finds_a_bound_in_a_factor():
    def model(low=0.0):
        factor("wall", jnp.where(sample("x", dist.Normal()) > low, 0.0, -jnp.inf))

    run = run_of(model, {"x": np.abs(np.float32(rng().normal(size=SHAPE)))}, check=True)
    assert_matches(
        bise.reweight(run, {"low": 0.5}, transport=False), "x", stats.truncnorm.mean(0.5, np.inf), within=0.02
    )
    with pytest.warns(bise.UnreliableWarning, match="probe"):
        bise.reweight(run, {"low": -0.5}, transport=False)
