"""Eq. 9 in closed form: `log κ = log ∫ p² / q`, for a target `p` and a source `q` of one family.

Where κ diverges, the formula is fed harmless values and its result replaced, so that gradients stay finite.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpyro.distributions as dist
from jax.scipy.linalg import solve_triangular
from jax.scipy.special import gammaln
from jax.typing import ArrayLike
from numpyro.distributions import Distribution

from bise_ppl.core.estimators import Array, log_sum

Parameters = tuple[Array, ...]


def normal(target: Parameters, source: Parameters) -> Array:
    """`log κ` for two normals. At equal scales it is `(Δ / σ)²`.

    It is finite only if the target's variance is under twice the source's.
    """
    (loc, scale), (loc_i, scale_i) = target, source
    width = scale / scale_i
    finite = width**2 < 2
    room = jnp.where(finite, 2 - width**2, 1.0)
    log_kappa = ((loc - loc_i) / scale_i) ** 2 / room - jnp.log(width) - jnp.log(room) / 2
    return jnp.where(finite, log_kappa, jnp.inf)


def multivariate_normal(target: Parameters, source: Parameters) -> Array:
    """Like `normal`, with Cholesky factors as the scales. At equal covariances it is `Δᵀ C⁻¹ Δ`."""
    (loc, tril), (loc_i, tril_i) = target, source
    identity = jnp.eye(tril.shape[-1])

    def inverse(factor: Array) -> Array:
        return solve_triangular(factor, jnp.broadcast_to(identity, factor.shape), lower=True)

    def log_determinant(factor: Array) -> Array:
        return jnp.log(jnp.diagonal(factor, axis1=-2, axis2=-1)).sum(-1)

    whiten = inverse(tril_i)
    width = whiten @ tril
    room = 2 * identity - width @ width.mT
    finite = jnp.isfinite(log_determinant(jnp.linalg.cholesky(jax.lax.stop_gradient(room))))
    root = jnp.linalg.cholesky(jnp.where(finite[..., None, None], room, identity))
    gap = (inverse(root) @ whiten @ (loc - loc_i)[..., None])[..., 0]
    log_kappa = (gap**2).sum(-1) - log_determinant(width) - log_determinant(root)
    return jnp.where(finite, log_kappa, jnp.inf)


def exponential_family(log_partition: Callable[[Array], Array], eta: Array, eta_i: Array) -> Array:
    """`log κ = A(2η - η_i) - 2 A(η) + A(η_i)`, where `A` is the `log_partition`.

    The parameters are on the last axis. κ is infinite unless every element of `2η - η_i` is positive.
    """
    beyond = 2 * eta - eta_i
    finite = jnp.all(beyond > 0, axis=-1)
    beyond = jnp.where(finite[..., None], beyond, 1.0)
    return jnp.where(finite, log_partition(beyond) - 2 * log_partition(eta) + log_partition(eta_i), jnp.inf)


def gamma(target: Parameters, source: Parameters) -> Array:
    """`log κ` for two gamma distributions, whose parameters are the concentration and the rate."""

    def log_partition(eta: Array) -> Array:
        return gammaln(eta[..., 0]) - eta[..., 0] * jnp.log(eta[..., 1])

    return exponential_family(log_partition, _stack(*target), _stack(*source))


def dirichlet(target: Parameters, source: Parameters) -> Array:
    """`log κ` for two Dirichlets, from their concentrations. A beta is a Dirichlet with two categories."""
    return exponential_family(lambda eta: gammaln(eta).sum(-1) - gammaln(eta.sum(-1)), *target, *source)


def poisson(target: Parameters, source: Parameters) -> Array:
    """`log κ` for two Poisson distributions, which is `(λ - λ_i)² / λ_i`."""
    (rate,), (rate_i,) = target, source
    log_kappa = (rate - rate_i) ** 2 / jnp.where(rate_i > 0, rate_i, 1.0)
    return jnp.where((rate_i > 0) | (rate == 0), log_kappa, jnp.inf)


def categorical(target: Parameters, source: Parameters) -> Array:
    """`log Σ p² / q`, from log probabilities. A Bernoulli has two categories."""
    size = max(target[0].shape[-1], source[0].shape[-1])
    log_p, log_q = (
        jnp.pad(table, [(0, 0)] * (table.ndim - 1) + [(0, size - table.shape[-1])], constant_values=-jnp.inf)
        for table in (*target, *source)
    )
    covered = log_q > -jnp.inf
    log_kappa = log_sum(2 * log_p - jnp.where(covered, log_q, 0.0))[..., 0]
    return jnp.where(jnp.all(covered | (log_p == -jnp.inf), axis=-1), log_kappa, jnp.inf)


def trials(target: Parameters, source: Parameters) -> Array:
    """`log κ` for binomials or multinomials of `n` trials each, which is `n` times that of one trial."""
    (table, count), (table_i, _) = target, source
    one = categorical((table,), (table_i,))
    return jnp.where((one == jnp.inf) & (count > 0), jnp.inf, count * jnp.where(one == jnp.inf, 0.0, one))


def uniform(target: Parameters, source: Parameters) -> Array:
    """`log κ` for two uniforms: the log ratio of their widths, if the source covers the target."""
    (low, high), (low_i, high_i) = target, source
    return jnp.where((low_i <= low) & (high <= high_i), jnp.log((high_i - low_i) / (high - low)), jnp.inf)


def _float(value: ArrayLike) -> Array:
    return jnp.asarray(value, float)


def _stack(*columns: ArrayLike) -> Array:
    return jnp.stack(jnp.broadcast_arrays(*map(_float, columns)), axis=-1)


def _log(probs: Array) -> Array:
    return jnp.where(probs > 0, jnp.log(jnp.where(probs > 0, _float(probs), 1.0)), -jnp.inf)


def _coin_from_probs(coin: Distribution) -> Array:
    return _log(_stack(1 - _float(coin.probs), coin.probs))


def _coin_from_logits(coin: Distribution) -> Array:
    return jax.nn.log_sigmoid(_stack(-coin.logits, coin.logits))


_FORMS: dict[
    type[Distribution], tuple[Callable[[Parameters, Parameters], Array], Callable[[Distribution], Parameters]]
] = {
    dist.Normal: (normal, lambda d: (d.loc, d.scale)),
    dist.MultivariateNormal: (multivariate_normal, lambda d: (d.loc, d.scale_tril)),
    dist.LowRankMultivariateNormal: (multivariate_normal, lambda d: (d.loc, d.scale_tril)),
    dist.Gamma: (gamma, lambda d: (d.concentration, d.rate)),
    dist.Exponential: (gamma, lambda d: (1.0, d.rate)),
    dist.Beta: (dirichlet, lambda d: (_stack(d.concentration1, d.concentration0),)),
    dist.Dirichlet: (dirichlet, lambda d: (d.concentration,)),
    dist.Poisson: (poisson, lambda d: (d.rate,)),
    dist.BernoulliProbs: (categorical, lambda d: (_coin_from_probs(d),)),
    dist.BernoulliLogits: (categorical, lambda d: (_coin_from_logits(d),)),
    dist.CategoricalProbs: (categorical, lambda d: (_log(d.probs),)),
    dist.CategoricalLogits: (categorical, lambda d: (jax.nn.log_softmax(_float(d.logits)),)),
    dist.BinomialProbs: (trials, lambda d: (_coin_from_probs(d), d.total_count)),
    dist.BinomialLogits: (trials, lambda d: (_coin_from_logits(d), d.total_count)),
    dist.MultinomialProbs: (trials, lambda d: (_log(d.probs), d.total_count)),
    dist.MultinomialLogits: (trials, lambda d: (jax.nn.log_softmax(_float(d.logits)), d.total_count)),
    dist.Uniform: (uniform, lambda d: (d.low, d.high)),
}
# The forms are looked up by `log_prob`, so that a subclass uses its parent's formula only if it has not
# overridden the density.
_FORM_OF_DENSITY = {kind.log_prob: form for kind, form in _FORMS.items()}


def closed_form(target: Distribution, source: Distribution) -> Array | None:
    """`log κ`, or None if no formula covers the pair. Counts of trials are taken to be equal."""
    ours, theirs = (_FORM_OF_DENSITY.get(type(side).log_prob) for side in (target, source))
    if ours is None or theirs is None or ours[0] is not theirs[0]:
        return None
    return jax.jit(ours[0])(tuple(map(_float, ours[1](target))), tuple(map(_float, theirs[1](source))))
