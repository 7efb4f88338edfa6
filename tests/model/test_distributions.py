"""Every NumPyro distribution against its own support, and parameters that are invalid."""

import inspect

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro import sample

from bise_ppl import BiseError
from bise_ppl._model import parameters, supports
from tests.model.densities import log_density, output, traced
from tests.model.truths import rng

# Three rows, each with its own parameters, and events of three, so that a wrong axis would not raise.
ROWS, EYE = np.array([1.0, 2, 3]), np.eye(3)
VECTORS, CHANCES = np.outer(ROWS, ROWS), np.array([0.2, 0.3, 0.5])
BY_NAME = {
    **dict.fromkeys(["probs", "gate", "quantile", "correlation"], CHANCES),
    **dict.fromkeys(["covariance_matrix", "scale_tril", "scale_matrix", "correlation_matrix"], EYE),
    **dict.fromkeys(["scale_tril_row", "scale_tril_column", "transition_matrix", "cov_factor"], EYE),
    **{"total_count": np.array([1, 20, 9]), "high": ROWS + 4, "dimension": 3, "num_steps": 3},
    **{"cutpoints": ROWS, "event_shape": (3,), "batch_shape": (3,), "adj_matrix": 1 - EYE},
}
OPTIONAL = {"low", "high", "total_count", "covariance_matrix", "scale_matrix", "correlation_matrix"}


def own_arguments(name):
    if "Censored" in name or name == "EulerMaruyama":
        return None
    by_family = {
        ("Categorical", "Multinomial"): {"probs": np.tile(CHANCES, (3, 1)), "logits": VECTORS},
        ("Dirichlet", "Projected"): {"concentration": VECTORS},
        ("Wishart", "InverseWishart"): {"concentration": ROWS + 3},
        ("BetaProportion",): {"mean": CHANCES},
        ("MatrixNormal",): {"loc": VECTORS},
        ("MultivariateStudentT",): {"scale_tril": EYE},
        ("CirculantNormal",): {"covariance_row": EYE[0]},
        ("SineBivariate",): {"correlation": CHANCES},
        ("ZeroSumNormal",): {"scale": 1.0},
        ("DiscreteUniform",): {"low": np.array([1, 2, 3]), "high": np.array([3, 6, 9])},
        ("ImproperUniform",): {"support": dist.constraints.greater_than(ROWS)},
        ("Hurdle", "ZeroInflated"): {"base_dist": dist.Poisson(ROWS)},
        ("LeftTruncatedGamma", "RightTruncatedGamma", "TwoSidedTruncatedGamma"): {
            "base_dist": dist.Gamma(ROWS)
        },
        ("SineSkewed",): {"base_dist": dist.VonMises(CHANCES, 1.0).to_event(1), "skewness": CHANCES / 2},
        ("LowerTruncatedPowerLaw",): {"alpha": -1 - ROWS},
        ("Transformed",): {
            "base_distribution": dist.Normal(ROWS),
            "transforms": dist.transforms.ExpTransform(),
        },
        ("Mixture",): {
            "mixing_distribution": dist.Categorical(CHANCES),
            "component_distribution": dist.Exponential(VECTORS),
            "component_distributions": [dist.Exponential(ROWS)] * 3,
        },
        ("",): {"base_dist": dist.Normal(ROWS), "marginal_dist": dist.Exponential(ROWS)},
        ("Expanded",): {"batch_shape": (3,)},
        ("Independent", "Masked"): {"reinterpreted_batch_ndims": 1, "mask": ROWS > 1},
    }
    matching = [given for prefixes, given in by_family.items() if name.startswith(prefixes)]
    return {key: value for given in matching[::-1] for key, value in given.items()}


def example(name):
    kind, own = getattr(dist, name), own_arguments(name)
    wanted = [
        key
        for key, parameter in list(inspect.signature(kind.__init__).parameters.items())[1:]
        if parameter.default is parameter.empty or key in OPTIONAL or key in own
    ]
    return kind(**{key: own.get(key, BY_NAME.get(key, ROWS)) for key in wanted})


# A censored value may lie outside the declared support, and the gallery has that case.
NAMES = [
    name
    for name, kind in vars(dist).items()
    if inspect.isclass(kind) and issubclass(kind, dist.Distribution) and own_arguments(name) is not None
    if name not in ("Distribution", "Unit")
]


@pytest.mark.parametrize("name", NAMES)
def test_a_distribution_is_read_as_its_own_support_says(name):
    fn = supports.by_element(example(name))
    assert parameters.check("x", fn, fn.batch_shape, masked=False) is False
    feasible = np.asarray(fn.support.feasible_like(jnp.zeros(fn.shape())))
    shifts = (-100, -2, 0, 2, 5, 100) if fn.is_discrete else (-100.1, -1.1, 0, 0.3, 4.1, 100.1)
    values = np.stack(
        [np.flip(feasible, -1) if fn.event_dim else feasible, *(feasible + by for by in shifts)]
    )
    inside = np.reshape([fn.support(value) for value in values], (len(values), *fn.batch_shape, -1)).all(
        axis=-1
    )
    outside = np.broadcast_to(supports.is_outside(fn, values, stacked=False), inside.shape)
    assert inside.any()
    assert not (inside & outside).any()
    if supports.describe(fn.support).kind in ("interval", "integer"):
        assert (inside | outside).all()


@pytest.mark.parametrize(
    ("prior", "exact"),
    [
        (lambda: dist.Dirichlet(np.ones(3)), lambda x: x**2 / (x**2).sum(-1, keepdims=True)),
        (lambda: dist.ProjectedNormal(np.ones(3)), lambda x: x / np.linalg.norm(x, axis=-1, keepdims=True)),
        (lambda: dist.ZeroSumNormal(1e4, (3,)), lambda x: 1e4 * (x - x.mean(-1, keepdims=True))),
        (
            lambda: dist.LKJ(3),
            lambda x: np.stack(
                [np.corrcoef(EYE + row[:, None] * row, EYE)[:3, :3] / 2 + EYE / 2 for row in x]
            ),
        ),
    ],
    ids=["simplex", "sphere", "zero sum", "correlation"],
)
def test_float32_draws_held_as_float64_stay_in_their_support(prior, exact):
    def model():
        sample("x", prior())

    values = exact(rng().normal(size=(50, 3)))
    rounded = np.float64(np.float32(values * (1 + 2e-7 * rng(1).normal(size=values.shape))))
    ours, truth = (log_density(model, {"x": each}) for each in (rounded, values))
    assert np.isfinite(truth).all()
    np.testing.assert_allclose(ours, truth, atol=1e-3)


# Each is valid at 0.5, and not at 0.9.
INVALID = {
    "chances": lambda p: (dist.Categorical(jnp.array([p, 0.5])), 0),
    "chances of counts": lambda p: (dist.Multinomial(2, jnp.array([p, 0.5])), np.ones(2, int)),
    "mixing": lambda p: (
        dist.MixtureSameFamily(dist.Categorical(jnp.array([p, 0.5])), dist.Normal(ROWS[:2])),
        0.0,
    ),
    "cutpoints": lambda p: (dist.OrderedLogistic(0.0, jnp.array([p, 0.7, 1.0])), 3),
    "not symmetric": lambda p: (dist.MultivariateNormal(0, jnp.array([[1, p], [0.5, 1]])), np.ones(2)),
    "not definite": lambda p: (dist.MultivariateNormal(0, jnp.array([[0.7, p], [p, 0.7]])), np.ones(2)),
    "not triangular": lambda p: (
        dist.MultivariateNormal(0, scale_tril=jnp.array([[1, p - 0.5], [0, 1]])),
        np.ones(2),
    ),
    "not a correlation": lambda p: (dist.GaussianCopula(dist.Normal(), jnp.eye(2) * 2 * p), np.ones(2)),
    "one row of many": lambda p: (dist.Bernoulli(jnp.array([0.5, 2 * p])), np.ones(2)),
}


@pytest.mark.parametrize("name", INVALID)
def test_an_invalid_parameter_gives_nan_where_it_is_traced(name):
    def model():
        fn, observed = INVALID[name](sample("p", dist.Uniform()))
        sample("y", fn, obs=observed)

    draws = {"p": np.array([0.5, 0.9])}
    assert np.isnan(output(traced(model, draws), ("term", "y"), draws)).tolist() == [False, True]


def test_a_known_one_is_refused_without_numpyros_validation():
    def model():
        sample("k", dist.Categorical(np.array([0.9, 0.5]), validate_args=False), obs=0)

    with pytest.raises(BiseError, match="the probs of CategoricalProbs at the site 'k' is out of range"):
        traced(model, {})


def test_an_invalid_parameter_of_a_site_that_is_summed_out():
    def model():
        chances = jnp.array([[0.5, 0.5], [sample("p", dist.Uniform()), 0.5]])
        second = sample("second", dist.Categorical(chances[sample("first", dist.Bernoulli(0.5))]))
        sample("y", dist.Normal(second), obs=1.0)

    draws = {"p": np.array([0.5, 0.9])}
    assert np.isnan(output(traced(model, draws), ("term", "y"), draws)).tolist() == [False, True]
