"""Eq. 9 by adaptive quadrature, for any two scalar distributions.

The target's support is mapped to a coordinate `u` in which even a power-law tail falls exponentially. The
integrand's slope at the two ends then tells whether the integral diverges, and how much lies beyond them.
Shapes are fixed, so all of it runs under `jit` and `vmap`. Nodes are on the first axis. The steps that
need no distribution are compiled apart, so that every pair of families reuses them.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.nn import log_sigmoid, logsumexp, sigmoid, softmax
from numpyro.distributions import Distribution, ExpandedDistribution, constraints

from bise_ppl._paper.kappa_sampling import draw
from bise_ppl._paper.known_density import is_bijected, log_density
from bise_ppl.core.estimators import Array

# The grid has CELLS cells, is first placed by DRAWS draws of the target, and is moved REFINEMENTS times. For
# a discrete target, each cell has INTEGERS_PER_CELL nodes. These numbers trade time for precision, and the
# tests compare the result with SciPy's.
CELLS = 128
DRAWS = 32
REFINEMENTS = 2
INTEGERS_PER_CELL = 16
# A log integrand whose slope in u is gentler than this at an end of the grid is flat, up to rounding, so its
# integral is taken to diverge.
MIN_DECAY = 1e-3
# The target must integrate to 1 within this tolerance, or else the nodes have missed part of it. The value is
# a judgement: an error of this size in κ does not change a balance that matters.
MASS_TOLERANCE = 0.02


class Substitution(NamedTuple):
    """The change of variable `x(u)` from the real line to the support.

    It is a logistic if both bounds are finite, an exponential if one is, and a sinh if neither is.
    """

    low: Array
    high: Array
    centre: Array
    spread: Array

    def choose(self, both: Array, low_only: Array, high_only: Array, neither: Array) -> Array:
        """Pick by which of the bounds are finite."""
        low, high = jnp.isfinite(self.low), jnp.isfinite(self.high)
        return jnp.where(low, jnp.where(high, both, low_only), jnp.where(high, high_only, neither))

    def value(self, u: Array) -> Array:
        """`x(u)`."""
        low, high, centre, spread = self
        inside = jnp.where(u < 0, low + (high - low) * sigmoid(u), high - (high - low) * sigmoid(-u))
        return self.choose(inside, low + jnp.exp(u), high - jnp.exp(-u), centre + spread * jnp.sinh(u))

    def log_slope(self, u: Array) -> Array:
        """`log dx/du`."""
        inside = jnp.log(self.high - self.low) + log_sigmoid(u) + log_sigmoid(-u)
        return self.choose(inside, u, -u, jnp.log(self.spread / 2) + jnp.logaddexp(u, -u))

    def coordinate(self, above_low: Array, below_high: Array, x: Array) -> Array:
        """`u(x)`. It takes the distances to the bounds too, since computing them from `x` loses precision."""
        left, right = jnp.log(above_low), jnp.log(below_high)
        return self.choose(left - right, left, -right, jnp.arcsinh((x - self.centre) / self.spread))


def by_quadrature(target: Distribution, source: Distribution) -> Array:
    """`log κ`, or NaN where the nodes cannot account for the target's mass."""
    shape = jnp.broadcast_shapes(target.batch_shape, source.batch_shape)
    discrete = bool(target.is_discrete)
    target = target.expand(shape)
    low, high = (jnp.broadcast_to(bound, shape) for bound in _bounds(target))
    mapping, edges = _first_grid(draw(target, DRAWS).astype(float), low, high, discrete)

    def log_target(x: Array) -> Array:
        log_p = jax.vmap(partial(log_density, target))(x)
        # A log density under this limit is treated as -inf, because 2 log p - log q could overflow.
        return jnp.where(log_p > -np.sqrt(jnp.finfo(x.dtype).max), log_p, -jnp.inf)

    def log_integrand(x: Array) -> Array:
        log_p = log_target(x)
        return jnp.where(log_p > -jnp.inf, 2 * log_p - jax.vmap(partial(log_density, source))(x), -jnp.inf)

    def over_u(log_f: Callable[[Array], Array], u: Array) -> Array:
        x, log_slope = _locate(mapping, u, discrete)
        return log_f(x) + log_slope

    target_heights = over_u(log_target, edges)
    ends, step, is_tail = _tails(edges, target_heights, low, high, discrete)

    def integral(log_f: Callable[[Array], Array], cells: Array) -> Array:
        x, log_width = _rule(mapping, cells, discrete)
        beyond = _beyond(over_u(log_f, ends), step, is_tail)
        return _total(log_f(x), log_width, beyond)

    log_mass = integral(log_target, _refine(edges, target_heights))
    uncovered = jnp.zeros(shape, bool)
    for _ in range(REFINEMENTS):
        heights = over_u(log_integrand, edges)
        uncovered |= jnp.any(heights == jnp.inf, axis=0)
        edges = _refine(edges, heights)
    log_kappa = jnp.where(jnp.abs(log_mass) < MASS_TOLERANCE, integral(log_integrand, edges), jnp.nan)
    return jnp.where(uncovered, jnp.inf, log_kappa)


def _bounds(distribution: Distribution) -> tuple[Array, Array]:
    support = distribution.support
    low, high = getattr(support, "lower_bound", -np.inf), getattr(support, "upper_bound", np.inf)
    if isinstance(support, type(constraints.boolean)):
        low, high = 0, 1
    if isinstance(support, type(constraints.circular)):
        low, high = -np.pi, np.pi
    low, high = jnp.asarray(low, float), jnp.asarray(high, float)
    if isinstance(distribution, ExpandedDistribution):
        distribution = distribution.base_dist
    if is_bijected(distribution) and support is constraints.real:
        # An affine transform declares the whole real line as its support even if its base is bounded, so the
        # base's bounds are mapped through the transforms.
        ends = _bounds(distribution.base_dist)
        for transform in distribution.transforms:
            ends = transform(ends[0]), transform(ends[1])
        low, high = jnp.fmax(low, jnp.minimum(*ends)), jnp.fmin(high, jnp.maximum(*ends))
    return low, high


def _middle_and_spread(draws: Array, least: float) -> tuple[Array, Array]:
    lower, middle, upper = jnp.sort(draws, axis=0)[np.array([1, 2, 3]) * DRAWS // 4]
    return middle, jnp.maximum((upper - lower) / 2, least)


@partial(jax.jit, static_argnames="discrete")
def _first_grid(draws: Array, low: Array, high: Array, discrete: bool) -> tuple[Substitution, Array]:
    """The change of variable, and the edges in `u` of the first grid of cells.

    The cells widen from the middle of the target out to the limits of floating point. Each of the target's
    `draws` adds an edge.
    """
    eps, tiny = float(jnp.finfo(draws.dtype).eps), float(jnp.finfo(draws.dtype).tiny) ** 0.4
    centre, spread = _middle_and_spread(draws, 1.0 if discrete else tiny)
    reach = spread * eps**-0.6
    if discrete:
        mapping = Substitution(jnp.full_like(low, -jnp.inf), jnp.full_like(high, jnp.inf), centre, spread)
        reach = jnp.minimum(reach, 2.0**30)
        limits = jnp.maximum(low, centre - reach), jnp.minimum(high, centre + reach)
        first, last = (jnp.arcsinh((x - centre) / spread) for x in limits)
    else:
        mapping = Substitution(low, high, centre, spread)
        near_low, near_high = (jnp.maximum(jnp.abs(bound) * eps**0.75, tiny) for bound in (low, high))
        span = jnp.minimum(high - low, 1 / tiny)
        first = mapping.coordinate(near_low, span, centre - reach)
        last = mapping.coordinate(span, near_high, centre + reach)
    cuts = jnp.clip(jnp.nan_to_num(mapping.coordinate(draws - low, high - draws, draws)), first, last)
    middle, width = _middle_and_spread(cuts, 0.5 if discrete else eps**0.75)
    start, stop = (jnp.arcsinh((end - middle) / width) for end in (first, last))
    steps = jnp.linspace(start, stop, CELLS + 1 - DRAWS)
    return mapping, jnp.sort(jnp.concatenate([middle + width * jnp.sinh(steps), cuts]), axis=0)


@partial(jax.jit, static_argnames="discrete")
def _locate(mapping: Substitution, u: Array, discrete: bool) -> tuple[Array, Array]:
    return jnp.round(mapping.value(u)) if discrete else mapping.value(u), mapping.log_slope(u)


@partial(jax.jit, static_argnames="discrete")
def _rule(mapping: Substitution, edges: Array, discrete: bool) -> tuple[Array, Array]:
    """The nodes `x` and their log weights, for the cells between `edges`.

    A continuous target gets Gauss-Legendre nodes. A discrete one gets the trapezoid rule, which is an exact
    sum where the nodes are consecutive integers.
    """
    shape = edges.shape[1:]
    start, width = edges[:-1, None], jnp.diff(edges, axis=0)[:, None]

    def column(values: np.ndarray) -> Array:
        return jnp.asarray(values, edges.dtype).reshape(-1, *[1] * len(shape))

    if discrete:
        u = (start + width * column(np.linspace(0, 1, INTEGERS_PER_CELL))).reshape(-1, *shape)
        x = jax.lax.cummax(jnp.round(mapping.value(u)))
        padded = jnp.concatenate([x[:1] - 1, x, x[-1:] + 1])
        return x, jnp.log((padded[2:] - padded[:-2]) / 2)
    nodes, weights = np.polynomial.legendre.leggauss(4)
    u = (start + width * column((nodes + 1) / 2)).reshape(-1, *shape)
    return mapping.value(u), mapping.log_slope(u) + jnp.log(width * column(weights / 2)).reshape(-1, *shape)


@jax.jit
def _refine(edges: Array, log_heights: Array) -> Array:
    """Move the edges to where the integrand has its mass, keeping a third of them spread as they were."""
    log_mass = jnp.maximum(log_heights[:-1], log_heights[1:]) + jnp.log(jnp.diff(edges, axis=0))
    share = jnp.nan_to_num(softmax(log_mass / 3, axis=0)) + 0.5 / CELLS
    running = jnp.concatenate([jnp.zeros_like(share[:1]), jnp.cumsum(share, axis=0)])

    def place(running: Array, old: Array) -> Array:
        return jnp.interp(jnp.linspace(0, running[-1], CELLS + 1), running, old)

    new = jax.vmap(place, 1, 1)(running.reshape(CELLS + 1, -1), edges.reshape(CELLS + 1, -1))
    return jax.lax.cummax(new).reshape(edges.shape)


@partial(jax.jit, static_argnames="discrete")
def _tails(edges: Array, log_target: Array, low: Array, high: Array, discrete: bool) -> tuple[Array, ...]:
    """Where to measure the integrand's slope at the two ends of the grid.

    Returns the two outermost edges at which the target has mass followed by two points a step inside them,
    then that step, and then whether the support goes on beyond each end.
    """
    seen = log_target > -jnp.inf
    index = jnp.stack([jnp.argmax(seen, axis=0), CELLS - jnp.argmax(seen[::-1], axis=0)])
    ends, heights = (jnp.take_along_axis(values, index, axis=0) for values in (edges, log_target))
    step = jnp.minimum(1.0, (ends[1] - ends[0]) / 16)
    # A density that drops to zero inside the grid while it is still large has met the edge of its support,
    # and has no tail beyond. If it was already tiny, the zero is only a limit of the number format.
    is_tail = (index % CELLS == 0) | (heights < -30)
    if discrete:
        is_tail &= jnp.isinf(jnp.stack([low, high]))
    return jnp.concatenate([ends, ends + jnp.stack([step, -step])]), step, is_tail


@jax.jit
def _beyond(log_heights: Array, step: Array, is_tail: Array) -> Array:
    """The log integral past each end of the grid, if the log integrand goes on at its last slope."""
    outer, inner = log_heights[:2], log_heights[2:]
    decay = (inner - outer) / step
    return jnp.where(is_tail, jnp.where(decay > MIN_DECAY, outer - jnp.log(decay), jnp.inf), -jnp.inf)


@jax.jit
def _total(log_heights: Array, log_width: Array, beyond: Array) -> Array:
    terms = jnp.where(log_width > -jnp.inf, log_heights + log_width, -jnp.inf)
    return logsumexp(jnp.concatenate([terms, beyond]), axis=0)
