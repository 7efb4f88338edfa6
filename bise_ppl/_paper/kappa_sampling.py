"""Eq. 9 by Monte Carlo with a fixed seed, for multivariate pairs that do not factor."""

import math
from functools import partial

import jax
import jax.numpy as jnp
from jax.nn import logsumexp
from numpyro.distributions import Distribution, biject_to, constraints
from numpyro.distributions.transforms import Transform
from numpyro.distributions.util import sum_rightmost

from bise_ppl._errors import BiseError
from bise_ppl._paper.known_density import log_density
from bise_ppl.core.estimators import Array

# Both numbers are judgements that trade time for precision. Each of three proposals gets a third of the
# DRAWS. RAYS is the number of directions that are checked for a divergent integral.
DRAWS = 3 * 4096
RAYS = 256


def draw(distribution: Distribution, count: int) -> Array:
    """`count` draws with a fixed seed, so that κ depends only on the two distributions."""
    try:
        return jnp.asarray(distribution.sample(jax.random.key(0), (count,)))
    except NotImplementedError:
        raise BiseError(
            f"κ has no closed form for {type(distribution).__name__}, and its numerical value needs draws. "
            "Give the distribution a `sample` method."
        ) from None


def by_sampling(target: Distribution, source: Distribution) -> Array:
    """`log κ = log E[p / q]` under the target `p`."""
    shape = jnp.broadcast_shapes(target.batch_shape, source.batch_shape)
    target, source = target.expand(shape), source.expand(shape)
    log_p, log_q = (jax.vmap(partial(log_density, side)) for side in (target, source))
    draws = draw(target, DRAWS)
    uncovered = jnp.any((log_q(draws) == -jnp.inf) & (log_p(draws) > -jnp.inf), axis=0)
    try:
        transform = biject_to(target.support)
    except NotImplementedError:  # Counts and directions have no unconstrained space to move the draws in.
        log_kappa = logsumexp(log_p(draws) - log_q(draws), axis=0) - jnp.log(DRAWS)
    else:
        log_kappa = _with_moved_draws(target, source, transform, draws.astype(float))
    return jnp.where(uncovered, jnp.inf, log_kappa)


def _with_moved_draws(
    target: Distribution, source: Distribution, transform: Transform, draws: Array
) -> Array:
    """`log κ` by importance sampling, with two thirds of the target's draws shifted away from the source.

    They are shifted because the mass of `p² / q` lies beyond the target, as seen from the source.
    """
    free = transform.inv(draws)
    size = math.prod(free.shape[1 + len(target.batch_shape) :])
    centre = free.mean(0)
    shift = jnp.nan_to_num(
        centre - transform.inv(draw(source, DRAWS).astype(float)).mean(0), posinf=0, neginf=0
    )

    def over_free(distribution: Distribution, u: Array) -> Array:
        x = transform(u)
        log_jacobian = transform.log_abs_det_jacobian(u, x)
        log_jacobian = sum_rightmost(log_jacobian, jnp.ndim(log_jacobian) - 1 - len(target.batch_shape))
        value = jax.vmap(partial(log_density, distribution))(x) + log_jacobian
        return jnp.where(jnp.isnan(value), -jnp.inf, value)

    def log_integrand(u: Array) -> Array:
        log_p, log_q = over_free(target, u), over_free(source, u)
        return jnp.where(jnp.isfinite(log_p) & jnp.isfinite(log_q), 2 * log_p - log_q, -jnp.inf)

    moves = [(0.0, 1.0), (shift, 1.0), (shift, 1 + size**-0.5)]
    points = jnp.concatenate([centre + by + s * (free[i::3] - centre) for i, (by, s) in enumerate(moves)])
    copies = [over_free(target, centre + (points - centre - by) / s) - size * jnp.log(s) for by, s in moves]
    log_proposal = logsumexp(jnp.stack(copies), axis=0)
    log_proposal = jnp.where(jnp.isfinite(log_proposal), log_proposal, jnp.inf)
    log_mass = logsumexp(over_free(target, points) - log_proposal, axis=0)
    log_kappa = logsumexp(log_integrand(points) - log_proposal, axis=0) - log_mass

    # A finite sample cannot show that the integral diverges. So the integrand is compared at two distant
    # radii along each ray, and κ is infinite if the outer shell holds at least as much mass as the inner
    # shell.
    base = getattr(target.support, "base_constraint", target.support)
    radius = 1e4 if base is constraints.real else 8.0
    rays = free[:RAYS] - centre
    event_axes = tuple(range(1 + len(target.batch_shape), free.ndim))
    rays /= jnp.sqrt(((rays / free.std(0)) ** 2).mean(event_axes, keepdims=True))
    near, far = (centre + shift + r * rays for r in (radius, 2 * radius))
    inner, outer = log_integrand(near), log_integrand(far)
    rounded = ~jnp.isclose(transform.inv(transform(far)), far, rtol=1e-3)
    resolved = (inner > -jnp.inf) & ~rounded.any(event_axes)
    grows = resolved & (outer + size * jnp.log(2.0) > inner - 1e-3)
    return jnp.where(jnp.any(grows, axis=0), jnp.inf, log_kappa)
