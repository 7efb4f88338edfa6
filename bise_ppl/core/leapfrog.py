"""Hamiltonian Monte Carlo for a batch of chains, as one JAX function whose loops stay on the device.

Compiling is most of a small job, so the function is kept small. It holds the gradient once, takes its random
numbers as arguments, and also serves for plain evaluations and for trajectories with no Metropolis test.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bise_ppl.core.hmc import FULL_METRIC

# A large model's metric is diagonal but for this many directions, of which each step takes the blocks in use.
MOST_RANK, _BLOCK = 128, 32
# The share of proposals to accept, and the energy error of a divergence. Both are NumPyro's.
ACCEPTANCE, DIVERGENT = 0.8, 1000.0
# A GPU would otherwise round float32 products to about three digits.
_dot = partial(jnp.matmul, precision="highest")


class LowRank(NamedTuple):
    """The matrix `diag(scale) (I + Σ basis diag(stretch) basisᵀ)`, summed over the first `blocks` blocks."""

    scale: Any
    basis: Any
    stretch: Any
    blocks: Any


class Plan(NamedTuple):
    """What each transition does, on a first axis. The fields after `num_steps` have one row for each chain.

    Where `restart`, the chains begin at `point` and not where they were. A proposal is kept if its energy
    error is under `tolerance`, and always if that is infinite.
    """

    restart: Any
    num_steps: Any
    point: Any
    others: Any
    momentum: Any
    jitter: Any
    tolerance: Any


class State(NamedTuple):
    """Points, with partial sums that add up to their log densities, and the gradients of those."""

    point: Any
    log_density: Any
    gradient: Any


class Transition(NamedTuple):
    """The chains' new state, the final momentum of what was proposed, and whether that diverged."""

    state: State
    momentum: Any
    diverging: Any


def root_of(scale: np.ndarray, basis: np.ndarray | None = None, widths: np.ndarray | None = None) -> Any:
    """The root that is `diag(scale)`, times `widths` along the orthonormal columns of `basis`.

    Its form depends on the number of coordinates alone, so that one compiled function serves every metric.
    """
    size = len(scale)
    basis, stretch = (
        (np.zeros((size, 0)), np.zeros(0)) if basis is None or widths is None else (basis, widths - 1)
    )
    if size <= FULL_METRIC:
        return scale[:, None] * (np.eye(size) + basis * stretch @ basis.T)
    spare = (0, MOST_RANK - len(stretch))
    blocks = np.pad(basis, ((0, 0), spare)).reshape(size, -1, _BLOCK).swapaxes(0, 1)
    return LowRank(scale, blocks, np.pad(stretch, spare).reshape(-1, _BLOCK), -(-len(stretch) // _BLOCK))


def _bend(root: LowRank, vectors: Any) -> Any:
    def add(block: Any, total: Any) -> Any:
        return total + _dot(_dot(vectors, root.basis[block]) * root.stretch[block], root.basis[block].T)

    return jax.lax.fori_loop(0, root.blocks, add, vectors)


def _velocity(root: Any, momentum: Any) -> Any:
    return root.scale * _bend(root, momentum) if isinstance(root, LowRank) else _dot(momentum, root.T)


def _force(root: Any, gradient: Any) -> Any:
    return _bend(root, root.scale * gradient) if isinstance(root, LowRank) else _dot(gradient, root)


def _choose(first: Any, one: Any, other: Any) -> Any:
    return jax.tree.map(partial(jnp.where, first), one, other)


def transitions(
    differentiate: Callable[[Any, Any, Any], tuple[Any, Any]],
    num_sums: int,
    root: Any,
    plan: Plan,
    step_size: Any,
    rate: Any,
) -> tuple[Any, Transition]:
    """Each chain's last step size, and every transition of `plan`.

    `differentiate(at_an_end, points, others)` gives the gradients, and `num_sums` partial sums of each log
    density. The sums are read only at the two ends of a trajectory.
    `root` is a square root of the inverse mass matrix. At a positive `rate`, each chain's `step_size` adapts
    so that it accepts the share `ACCEPTANCE` of its proposals.
    """

    def transition(carry: tuple[State, Any], now: Plan) -> tuple[tuple[State, Any], Transition]:
        current, step_size = carry
        step = (step_size * now.jitter)[:, None]

        def leapfrog(index: Any, walk: tuple[State, State, Any]) -> tuple[State, State, Any]:
            origin, state, momentum = walk
            # Step 0 only evaluates. Each later one gives the kick that is due, and then drifts.
            kick = jnp.where(index == 1, 0.5, 1.0) * step
            momentum = jnp.where(index > 0, momentum + kick * _force(root, state.gradient), momentum)
            point = jnp.where(index > 0, state.point + step * _velocity(root, momentum), now.point)
            gradient, log_density = differentiate((index == 0) | (index == now.num_steps), point, now.others)
            state = State(point, log_density, gradient)
            return _choose(index == 0, state, origin), state, momentum

        first = jnp.where(now.restart, 0, 1)
        origin, proposal, momentum = jax.lax.fori_loop(
            first, now.num_steps + 1, leapfrog, (current, current, now.momentum)
        )
        momentum += step / 2 * _force(root, proposal.gradient)
        # Differences are taken before sums, which float32 would round too coarsely.
        kinetic = jnp.sum(momentum**2 - now.momentum**2, axis=1) / 2
        error = kinetic + jnp.sum(origin.log_density - proposal.log_density, axis=1)
        error = jnp.where(jnp.isfinite(error), error, jnp.inf)
        current = _choose((error <= now.tolerance)[:, None], proposal, origin)
        # A sound trajectory that ends behind a wall is no divergence, and shorter steps would hardly mend it.
        walled = (error > DIVERGENT) & (kinetic < DIVERGENT / 2)
        acceptance = jnp.where(walled, ACCEPTANCE - 0.1, jnp.exp(-jnp.maximum(error, 0)))
        step_size *= jnp.exp(jnp.where(now.num_steps > 0, rate, 0) * (acceptance - ACCEPTANCE))
        return (current, step_size), Transition(current, momentum, (error > DIVERGENT) & ~walled)

    blank = jnp.zeros_like(plan.point, shape=plan.point.shape[1:])
    start = State(blank, jnp.zeros_like(blank, shape=(len(blank), num_sums)), blank)
    (_, step_size), made = jax.lax.scan(transition, (start, step_size), plan)
    return step_size, made
