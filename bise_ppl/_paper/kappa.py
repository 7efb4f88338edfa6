"""κ (eq. 9) for two NumPyro distributions.

Wrappers and transforms that both share are removed, and κ then comes from a formula or by integration.
"""

import weakref

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import Distribution
from numpyro.distributions.constraints import Constraint
from numpyro.distributions.transforms import Transform
from numpyro.distributions.util import sum_rightmost

from bise_ppl._errors import BiseError
from bise_ppl._jaxpr.versions import enable_x64, is_traced
from bise_ppl._model.parameters import are_valid
from bise_ppl._model.private import mask_of
from bise_ppl._paper.inputs import PyTree
from bise_ppl._paper.kappa_closed import closed_form
from bise_ppl._paper.kappa_quadrature import by_quadrature
from bise_ppl._paper.kappa_sampling import by_sampling
from bise_ppl._paper.known_density import has_density_of, is_bijected
from bise_ppl.core.estimators import Array

NOT_INTEGRABLE = (
    "κ has no closed form here, and the target's density does not integrate to 1 numerically. "
    "It needs a normalised `log_prob`, a `sample` that agrees with it, and no point masses."
)


def kappa(target: Distribution, source: Distribution) -> Array:
    """The mean square of the ratio of `target`'s density to `source`'s, under `source` (eq. 9).

    A draw from `source` is worth `1 / κ` draws from `target`. κ is 1 for equal distributions, and it
    multiplies over independent factors.

    Parameters
    ----------
    target, source : numpyro.distributions.Distribution
        Their event shapes must be equal, and their batch shapes must broadcast.

    Returns
    -------
    numpy.ndarray
        κ in float64, with the batch shape. It is `inf` where the integral diverges, as when `source` does
        not cover `target`'s support or has much lighter tails, and where it passes 1e308. Inside a JAX
        transformation it is a JAX array of the working precision, with NaN in place of an error.

    Notes
    -----
    The value is exact for two normal, multivariate normal, log-normal, gamma, exponential, beta, Dirichlet,
    Poisson, Bernoulli, binomial, categorical, multinomial or uniform distributions, also through `expand`,
    `to_event`, `mask` and a bijection that both share. Other scalar pairs, and products of them, are
    integrated by quadrature. Other multivariate pairs get a Monte Carlo value with a fixed seed, which is
    rough, and can miss a divergence that is confined to a few directions.

    Examples
    --------
    >>> import numpyro.distributions as dist
    >>> import bise_ppl as bise
    >>> print(bise.kappa(dist.Normal(1.0, 1.0), dist.Normal(0.0, 1.0)).round(4))
    2.7183
    >>> print(bise.kappa(dist.Cauchy(0.0, 1.0), dist.Normal(0.0, 1.0)))
    inf
    """
    sides = {"target": target, "source": source}
    for name, side in sides.items():
        if not isinstance(side, dist.Distribution):
            raise BiseError(f"The {name} must be a NumPyro distribution, not {type(side).__name__}.")
    # Under `jit` even an operation on constants is traced, so `jnp.add(0, 0)` detects `jit` when the
    # distributions' own parameters are concrete.
    if any(is_traced(x) for x in [jnp.add(0, 0), *jax.tree.leaves(sides)]):
        valid = are_valid(target) & are_valid(source)
        return jnp.where(valid, jnp.exp(log_kappa(target, source)), jnp.nan)
    for name, side in sides.items():
        if not are_valid(side):
            raise BiseError(f"The {name}, a {type(side).__name__}, has a parameter outside its valid range.")
    with enable_x64(True):
        value = np.array(jnp.exp(log_kappa(target, source)), np.float64)
    if np.isnan(value).any():
        raise BiseError(NOT_INTEGRABLE)
    return value[()]


def log_kappa(target: Distribution, source: Distribution) -> Array:
    """`log κ`, with the batch shape, in JAX's working precision. A numerical value has no gradient."""
    shape = _batch_shape(target, source)
    ours, theirs = _factor(target), _factor(source)
    if ours.event_shape != theirs.event_shape:
        ours, theirs = _as_joint(target), _as_joint(source)
    factors = target.event_shape[: target.event_dim - ours.event_dim]
    each = jnp.maximum(_of_factors(ours, theirs), 0.0)
    return sum_rightmost(jnp.broadcast_to(each, shape + factors), len(factors))


def _batch_shape(target: Distribution, source: Distribution) -> tuple[int, ...]:
    if target.event_shape != source.event_shape:
        raise BiseError(
            f"The target's event shape is {target.event_shape} and the source's is {source.event_shape}. "
            "They must be equal: see `expand` and `to_event`."
        )
    try:
        return np.broadcast_shapes(target.batch_shape, source.batch_shape)
    except ValueError:
        raise BiseError(
            f"The target's batch shape {target.batch_shape} and the source's {source.batch_shape} "
            "do not broadcast."
        ) from None


def _factor(distribution: Distribution) -> Distribution:
    """`distribution` without its `to_event` and `expand` wrappers, which leaves its independent factors."""
    while isinstance(distribution, dist.Independent | dist.ExpandedDistribution):
        distribution = distribution.base_dist
    return distribution


def _as_joint(distribution: Distribution) -> Distribution:
    """The distribution of a whole event. A vector of independent normals becomes a `MultivariateNormal`."""
    factor = _factor(distribution)
    if has_density_of(factor, dist.Normal) and distribution.event_dim == 1:
        loc, scale = (jnp.broadcast_to(x, distribution.shape()) for x in (factor.loc, factor.scale))
        return dist.MultivariateNormal(loc, scale_tril=scale[..., None] * jnp.eye(loc.shape[-1]))
    return factor if factor.event_shape == distribution.event_shape else distribution


def _of_factors(target: Distribution, source: Distribution) -> Array:
    if isinstance(target, dist.MaskedDistribution) or isinstance(source, dist.MaskedDistribution):
        bases = (d.base_dist if isinstance(d, dist.MaskedDistribution) else d for d in (target, source))
        counted = jnp.where(mask_of(target), log_kappa(*bases), 0.0)
        return jnp.where(mask_of(target) == mask_of(source), counted, jnp.inf)
    if is_bijected(target) and is_bijected(source) and _same(target.transforms, source.transforms):
        return log_kappa(target.base_dist, source.base_dist)
    exact = closed_form(target, source)
    if exact is None:
        return _numerical(target, source)
    count, count_i = (getattr(side, "total_count", None) for side in (target, source))
    if _same(count, count_i):
        return exact
    # The closed form assumes equal numbers of trials. Multinomials with different totals have no value in
    # common, so their κ is infinite. Binomials with different totals are summed numerically.
    return jnp.where(count == count_i, exact, jnp.inf if target.event_shape else _numerical(target, source))


def _numerical(target: Distribution, source: Distribution) -> Array:
    for side in (target, source):
        if side.support is None:
            raise BiseError(f"κ has no closed form for {type(side).__name__}. Give it a `support`.")
    if target.is_discrete != source.is_discrete:
        return jnp.asarray(jnp.inf)
    if target.event_shape:
        return jax.lax.stop_gradient(jax.jit(lambda: by_sampling(target, source))())
    return jax.lax.stop_gradient(by_quadrature(target, source))


def _same(ours: PyTree, theirs: PyTree) -> bool:
    """Whether two transforms, or parameters, are known to be equal without running any traced code."""
    if ours is theirs:
        return True
    if isinstance(ours, list | tuple):
        return type(ours) is type(theirs) and len(ours) == len(theirs) and all(map(_same, ours, theirs))
    if isinstance(ours, Transform | Constraint):
        # A transform caches its inverse as a weak reference. That is no parameter, so the comparison leaves
        # it out.
        state, state_i = (
            sorted((k, v) for k, v in getattr(x, "__dict__", {}).items() if not isinstance(v, weakref.ref))
            for x in (ours, theirs)
        )
        return type(ours) is type(theirs) and _same(state, state_i)
    if is_traced(ours) or is_traced(theirs):
        return False
    return bool(np.array_equal(ours, theirs))
