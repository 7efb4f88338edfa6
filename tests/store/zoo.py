"""One of each kind of NumPyro object that a file can hold, of those that every supported release has."""

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import constraints, transforms

COV = np.float32([[2.0, 0.6], [0.6, 1.0]])
TRIL, CORR = np.linalg.cholesky(COV), np.float32([[1.0, 0.3], [0.3, 1.0]])
PAIR, SHARES = np.float32([0.4, 1.3]), np.float32([0.3, 0.7])


def bent(*steps, base=None):
    return dist.TransformedDistribution(base or dist.Normal(PAIR, 2.0), list(steps))


def densities():
    """By name, a distribution and a value in its support."""
    normal = dist.Normal(0.5, 2.0)
    ordered = bent(transforms.OrderedTransform())
    return {
        "normal": (dist.Normal(PAIR, 2.0, validate_args=False), PAIR),
        "wrapped": (normal.expand([2]).mask(np.array([True, False])).to_event(1), PAIR),
        "unmasked": (normal.mask(False), PAIR),
        "beta": (dist.Beta(2.0, 3.0), SHARES),
        "beta proportion": (dist.BetaProportion(0.3, 5.0), SHARES),
        "student": (dist.StudentT(4.0, 1.0, 2.0), PAIR),
        "half Cauchy": (dist.HalfCauchy(5.0), PAIR),
        "log normal": (dist.LogNormal(0.2, 0.7), PAIR),
        "log uniform": (dist.LogUniform(0.1, 7.0), PAIR),
        "inverse gamma": (dist.InverseGamma(2.0, 3.0), PAIR),
        "Pareto": (dist.Pareto(0.2, 3.0), PAIR),
        "uniform": (dist.Uniform(-1.0, 3.0), PAIR),
        "truncated": (dist.TruncatedNormal(0.0, 2.0, low=-1.0), PAIR),
        "truncated twice": (dist.TruncatedCauchy(0.0, 2.0, low=-1.0, high=3.0), PAIR),
        "folded": (dist.FoldedDistribution(normal), PAIR),
        "delta": (dist.Delta(PAIR, event_dim=1), PAIR),
        "Dirichlet": (dist.Dirichlet(PAIR), SHARES),
        "by covariance": (dist.MultivariateNormal(PAIR, COV), SHARES),
        "by precision": (dist.MultivariateNormal(PAIR, precision_matrix=COV), SHARES),
        "by factor": (dist.MultivariateNormal(PAIR, scale_tril=TRIL), SHARES),
        "low rank": (dist.LowRankMultivariateNormal(PAIR, COV[:, :1], SHARES), SHARES),
        "copula": (dist.GaussianCopula(normal, CORR), PAIR),
        "LKJ": (dist.LKJ(2, 2.0, "cvine"), CORR),
        "Wishart": (dist.Wishart(4.0, rate_matrix=COV), CORR),
        "zero sum": (dist.ZeroSumNormal(2.0, (2,)), np.float32([0.5, -0.5])),
        "state space": (dist.GaussianStateSpace(2, jnp.asarray(CORR), COV), COV),
        "mixture": (dist.Mixture(dist.Categorical(SHARES), dist.Normal(PAIR)), PAIR),
        "of two families": (dist.Mixture(dist.Categorical(SHARES), [normal, dist.Cauchy()]), PAIR),
        "counts": (dist.NegativeBinomial2(3.0, 2.0), np.array([0, 4])),
        "inflated": (dist.ZeroInflatedDistribution(dist.Poisson(2.0), gate_logits=0.3), np.array([0, 4])),
        "multinomial": (dist.Multinomial(4, SHARES), np.array([1, 3])),
        "ordered": (ordered, PAIR),
        "inverted": (bent(transforms.ExpTransform().inv, base=dist.Gamma(2.0)), PAIR),
        "reshaped": (bent(transforms.ReshapeTransform((1, 2), (2,))), PAIR[None]),
        "bounded": (bent(dist.biject_to(constraints.interval(0.0, 3.0))), PAIR),
        "simplex": (bent(dist.biject_to(constraints.simplex)), np.float32([0.2, 0.3, 0.5])),
        "flat": (dist.ImproperUniform(constraints.greater_than(0.1), (), (2,)), PAIR),
    }
