import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro.distributions import transforms
from scipy import integrate, special, stats

from bise_ppl import kappa
from bise_ppl._errors import BiseError

COV, COV_I = np.array([[1.0, 0.3], [0.3, 0.8]]), np.array([[1.5, -0.2], [-0.2, 1.0]])
ZERO, EYE = np.zeros(2), np.eye(2)


def integral(p, q, *points):
    def integrand(x):
        return np.exp(2 * p.logpdf(x) - q.logpdf(x))

    return sum(integrate.quad(integrand, *points[i : i + 2])[0] for i in range(len(points) - 1))


def total(p, q, values):
    return np.exp(2 * p.logpmf(values) - q.logpmf(values)).sum()


def plane_integral(p, q):
    axis = np.linspace(-25, 25, 251)
    points = np.stack(np.meshgrid(axis, axis), axis=-1)
    return np.exp(2 * p.logpdf(points) - q.logpdf(points)).sum() * 0.2**2


def affine(base, loc, scale):
    return dist.TransformedDistribution(base, transforms.AffineTransform(loc, scale))


def squashed(loc):
    chain = [transforms.SigmoidTransform(), transforms.AffineTransform(-1.0, 2.0)]
    return dist.TransformedDistribution(dist.Normal(loc, 1.0), chain)


EXACT = {
    "normal": lambda: (
        dist.Normal(1.0, 1.2),
        dist.Normal(0.0, 1.0),
        integral(stats.norm(1, 1.2), stats.norm(), -30, 30),
    ),
    "multivariate normal": lambda: (
        dist.MultivariateNormal(np.array([0.5, -1.0]), scale_tril=np.linalg.cholesky(COV)),
        dist.MultivariateNormal(ZERO, scale_tril=np.linalg.cholesky(COV_I)),
        plane_integral(stats.multivariate_normal([0.5, -1], COV), stats.multivariate_normal(ZERO, COV_I)),
    ),
    "diagonal against full": lambda: (
        dist.Normal(np.array([0.5, -1.0]), 0.9).to_event(1),
        dist.MultivariateNormal(ZERO, scale_tril=np.linalg.cholesky(COV_I)),
        plane_integral(stats.multivariate_normal([0.5, -1], 0.81), stats.multivariate_normal(ZERO, COV_I)),
    ),
    "log-normal": lambda: (
        dist.LogNormal(0.3, 0.5),
        dist.LogNormal(0.0, 0.6),
        integral(stats.lognorm(0.5, scale=np.exp(0.3)), stats.lognorm(0.6), 0, 5, 500),
    ),
    "gamma": lambda: (
        dist.Gamma(3.0, 2.0),
        dist.Gamma(2.0, 1.5),
        integral(stats.gamma(3, scale=1 / 2), stats.gamma(2, scale=1 / 1.5), 0, 50),
    ),
    "exponential": lambda: (dist.Exponential(2.0), dist.Exponential(3.0), 4 / 3),
    "gamma against exponential": lambda: (dist.Gamma(2.0, 1.0), dist.Exponential(1.0), 2.0),
    "beta": lambda: (
        dist.Beta(3.0, 2.0),
        dist.Beta(2.0, 2.5),
        integral(stats.beta(3, 2), stats.beta(2, 2.5), 0, 1),
    ),
    # Stick breaking makes a Dirichlet a product of betas.
    "Dirichlet": lambda: (
        dist.Dirichlet(np.array([3.0, 2.0, 4.0])),
        dist.Dirichlet(np.array([2.0, 2.0, 2.0])),
        integral(stats.beta(3, 6), stats.beta(2, 4), 0, 1)
        * integral(stats.beta(2, 4), stats.beta(2, 2), 0, 1),
    ),
    "Poisson": lambda: (
        dist.Poisson(3.0),
        dist.Poisson(2.0),
        total(stats.poisson(3), stats.poisson(2), np.arange(80)),
    ),
    "Bernoulli": lambda: (dist.Bernoulli(0.2), dist.Bernoulli(logits=special.logit(0.6)), 0.04 / 0.6 + 1.6),
    "binomial": lambda: (
        dist.Binomial(7, 0.3),
        dist.Binomial(7, logits=special.logit(0.45)),
        total(stats.binom(7, 0.3), stats.binom(7, 0.45), np.arange(8)),
    ),
    "categorical": lambda: (
        dist.Categorical(np.array([0.5, 0.5, 0.0])),
        dist.Categorical(logits=np.log([1.0, 2.0, 5.0])),
        3.0,
    ),
    "multinomial": lambda: (
        dist.Multinomial(7, np.array([0.3, 0.7])),
        dist.Multinomial(7, np.array([0.45, 0.55])),
        total(stats.binom(7, 0.3), stats.binom(7, 0.45), np.arange(8)),
    ),
    "uniform": lambda: (dist.Uniform(0.0, 1.0), dist.Uniform(-1.0, 3.0), 4.0),
    "expand and to_event": lambda: (
        dist.Normal(0.5, 1.0).expand((3, 2)).to_event(2),
        dist.Normal(np.array([0.0, 1.5]), 1.0).to_event(1).expand((3,)).to_event(1),
        np.exp(3 * 1.25),
    ),
    "mask": lambda: (
        dist.Normal(np.array([1.0, 9.0]), 1.0).mask(np.array([True, False])).to_event(1),
        dist.Normal(0.0, 1.0).mask(np.array([True, False])).to_event(1),
        np.e,
    ),
    "shared transforms": lambda: (squashed(2.0), squashed(0.0), np.exp(4)),
}


@pytest.mark.parametrize("name", EXACT)
def test_closed_form_matches_the_definition(name):
    target, source, truth = EXACT[name]()
    assert kappa(target, source) == pytest.approx(truth, rel=1e-7)


NUMERICAL = {
    "kinks": lambda: (
        dist.Laplace(0.0, 1.0),
        dist.Laplace(2.0, 1.5),
        integral(stats.laplace(0, 1), stats.laplace(2, 1.5), -80, 0, 2, 80),
    ),
    "power-law tails": lambda: (dist.Cauchy(0.0, 1.0), dist.Cauchy(60.0, 1.0), 1 + 60**2 / 2),
    "far apart": lambda: (affine(dist.Normal(), 20.0, 1.0), dist.Normal(), np.exp(400)),
    "far from the origin": lambda: (affine(dist.Normal(), 1e4, 0.125), dist.Normal(1e4 + 0.125, 0.125), np.e),
    "half line": lambda: (dist.HalfCauchy(1.0), dist.HalfCauchy(5.0), 1 + 4**2 / 10),
    "undeclared bounds": lambda: (affine(dist.Uniform(), 0.0, 1.0), affine(dist.Uniform(), -1.0, 4.0), 4.0),
    "not a bijection": lambda: (
        dist.FoldedDistribution(dist.Normal(1.0, 1.0)),
        dist.FoldedDistribution(dist.Normal(-1.0, 1.0)),
        1.0,
    ),
    "counts": lambda: (dist.Geometric(0.3), dist.Geometric(0.2), 0.3**2 / 0.2 / (1 - 0.7**2 / 0.8)),
}


@pytest.mark.parametrize("name", NUMERICAL)
@pytest.mark.study
def test_quadrature_matches_the_definition(name):
    target, source, truth = NUMERICAL[name]()
    assert kappa(target, source) == pytest.approx(truth, rel=1e-4)


DIVERGENT = {
    "wide normal": lambda: (dist.Normal(0.0, 1.5), dist.Normal(0.0, 1.0)),
    "wide in one direction": lambda: (
        dist.MultivariateNormal(ZERO, np.array([[1.2, 1.0], [1.0, 1.2]])),
        dist.MultivariateNormal(ZERO, EYE),
    ),
    "slow exponential": lambda: (dist.Exponential(1.0), dist.Exponential(2.0)),
    "beta at an edge": lambda: (dist.Beta(1.0, 2.0), dist.Beta(2.0, 2.0)),
    "missing category": lambda: (dist.Bernoulli(0.5), dist.Bernoulli(0.0)),
    "shifted uniform": lambda: (dist.Uniform(0.0, 1.0), dist.Uniform(0.1, 2.0)),
    "support not covered": lambda: (dist.Normal(0.0, 1.0), dist.Uniform(-100.0, 100.0)),
    "a sliver not covered": lambda: (affine(dist.Uniform(), 0.0, 1.0), affine(dist.Uniform(), 1e-5, 1.0)),
    "heavier tails": lambda: (dist.Cauchy(0.0, 1.0), dist.Normal(0.0, 1000.0)),
    "level integrand": lambda: (dist.Laplace(0.0, 2.0), dist.Laplace(0.0, 1.0)),
    "heavier counts": lambda: (dist.Geometric(0.1), dist.Geometric(0.2)),
    "counts against reals": lambda: (dist.Poisson(1.0), dist.Normal(0.0, 1.0)),
}
if dist.Poisson.arg_constraints["rate"](0.0):  # NumPyro 0.19 forbids that rate.
    DIVERGENT["Poisson of rate 0"] = lambda: (dist.Poisson(1.0), dist.Poisson(0.0))


@pytest.mark.parametrize("name", DIVERGENT)
def test_divergence_is_infinite(name):
    assert kappa(*DIVERGENT[name]()) == np.inf


def test_monte_carlo_gives_a_value_and_sees_a_divergence():
    target = affine(dist.Normal(ZERO, 1.0).to_event(1), 1.0, np.array([[1.0], [1.5]]))
    finite, divergent = kappa(target, dist.Normal(ZERO, 1.0).to_event(1))
    assert finite == pytest.approx(np.exp(2), rel=0.04)
    assert divergent == np.inf


def test_a_subclass_with_its_own_density_does_not_get_its_parents_formula():
    class Disguised(dist.Normal):
        def log_prob(self, value):
            return dist.Cauchy(self.loc, self.scale).log_prob(value)

    assert kappa(Disguised(2.0, 1.0), Disguised(0.0, 1.0)) == pytest.approx(3, rel=1e-4)


def test_batches_broadcast_in_float64():
    loc = np.array([[0.0], [20.0]], np.float32)
    value = kappa(dist.Normal(loc, 1.0), dist.Normal(0.0, 1.0).expand((3,)))
    np.testing.assert_allclose(value, np.exp([[0.0] * 3, [400.0] * 3]), rtol=1e-12)


def test_it_passes_through_jit_and_grad():
    slope = jax.jit(jax.grad(lambda loc: kappa(dist.Normal(loc, 1.0), dist.Normal(0.0, 1.0))))(1.0)
    assert slope == pytest.approx(2 * np.e, rel=1e-5)


@pytest.mark.parametrize(
    ("pair", "message"),
    [
        (lambda: (stats.norm(), dist.Normal()), "target must be a NumPyro distribution"),
        (
            lambda: (dist.Normal(), dist.Normal(0.0, -1.0, validate_args=False)),
            "source, a Normal, has a param",
        ),
        (lambda: (dist.Normal(), dist.Normal(ZERO).to_event(1)), "event shape"),
        (lambda: (dist.Normal(np.zeros(3)), dist.Normal(ZERO)), "do not broadcast"),
        (lambda: (dist.Delta(1.0), dist.Delta(1.0)), "does not integrate to 1"),
    ],
)
def test_bad_input_is_refused(pair, message):
    with pytest.raises(BiseError, match=message):
        kappa(*pair())
