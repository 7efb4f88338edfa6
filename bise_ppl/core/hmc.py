"""Hamiltonian Monte Carlo for many chains at each of many targets (Neal, 2011).

Arrays are `(target, chain, coordinate)`. Only `leapfrog` is compiled, together with the model's gradient. The
random numbers, the Metropolis test and all tuning are NumPy, so the compiled program stays small.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from bise_ppl._types import Array
from bise_ppl.core.fisher import FULL_METRIC, MOST_RANK, Normal

# The acceptance rate to aim for, and the energy error above which a trajectory counts as divergent. Both are
# NumPyro's defaults.
ACCEPTANCE, DIVERGENT = 0.8, 1000.0
# The number of leapfrog steps in each trajectory of `move`. `benchmarks.unseen_mass` measures how often the
# probe finds missed mass with trajectories of this length.
LEAPFROG_STEPS = 8
# A `LowRank` matrix is applied in blocks of this many directions, so that unused directions cost nothing.
_BLOCK = 32
# Products ask for the highest precision, because a GPU would otherwise round them to about three digits.
_dot = partial(jnp.matmul, precision="highest")


class LowRank(NamedTuple):
    """The matrix `diag(scale) (I + Σ basis diag(stretch) basisᵀ)`, summed over the first `blocks` blocks."""

    scale: Array
    basis: Array
    stretch: Array
    blocks: Array


# A square root of the inverse mass matrix.
Root = Array | LowRank


class State(NamedTuple):
    """The chains' points, with the log density `(target, chain)` and its gradient at each."""

    points: np.ndarray
    log_density: np.ndarray
    gradients: np.ndarray

    def where(self, chosen: np.ndarray, other: "State") -> "State":
        """This state for the `chosen` chains, and `other` for the rest."""
        return State(
            np.where(chosen[..., None], self.points, other.points),
            np.where(chosen, self.log_density, other.log_density),
            np.where(chosen[..., None], self.gradients, other.gradients),
        )

    def of_chains(self, chains: np.ndarray) -> "State":
        """The state of the `chains` `(target, chain)`, which may repeat."""
        targets = np.arange(len(chains))[:, None]
        return State(*(field[targets, chains] for field in self))


class Info(NamedTuple):
    """For each chain: its proposal's acceptance probability, and whether that was accepted, or diverged."""

    acceptance: np.ndarray
    accepted: np.ndarray
    diverging: np.ndarray


class Hamiltonian(Protocol):
    """The log densities of some targets, with `leapfrog` compiled for them."""

    def at(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The log density and its gradient."""

    def integrate(
        self, root: Root, num_steps: np.ndarray, step_sizes: np.ndarray, state: State, momentum: np.ndarray
    ) -> tuple[State, np.ndarray]:
        """The state and the momentum after each target's `num_steps` leapfrog steps."""


def root_of(metric: Normal) -> Root:
    """A square root of each target's covariance. Its shape depends only on the number of coordinates."""
    (targets, size, rank), stretch = metric.basis.shape, metric.widths - 1
    if size <= FULL_METRIC:
        bend = np.eye(size) + metric.basis * stretch[:, None] @ metric.basis.mT
        return metric.scale[..., None] * bend
    basis = np.pad(metric.basis, [(0, 0), (0, 0), (0, MOST_RANK - rank)])
    return LowRank(
        metric.scale,
        basis.reshape(targets, size, -1, _BLOCK).swapaxes(1, 2),
        np.pad(stretch, [(0, 0), (0, MOST_RANK - rank)]).reshape(targets, -1, _BLOCK),
        np.full(targets, -(-rank // _BLOCK)),
    )


def _bend(root: LowRank, vectors: Array) -> Array:
    def add(block: int, total: Array) -> Array:
        basis = root.basis[block]
        return total + _dot(_dot(vectors, basis) * root.stretch[block][None], basis.T)

    return jax.lax.fori_loop(0, root.blocks, add, vectors)


def _velocity(root: Root, momentum: Array) -> Array:
    return root.scale[None] * _bend(root, momentum) if isinstance(root, LowRank) else _dot(momentum, root.T)


def _force(root: Root, gradients: Array) -> Array:
    return _bend(root, root.scale[None] * gradients) if isinstance(root, LowRank) else _dot(gradients, root)


def leapfrog(
    differentiate: Callable[[Array], tuple[Array, Array]],
    root: Root,
    num_steps: Array,
    step_sizes: Array,
    start: tuple[Array, Array, Array, Array],
) -> tuple[Array, Array, Array, Array]:
    """The points, momenta, gradients and log densities of one target's chains, after some leapfrog steps.

    `differentiate` gives the gradients and log densities at some points. It is called in only one place,
    since XLA would compile every call separately. To evaluate it at the points of `start`, take one step of
    size 0.
    """
    step = step_sizes[:, None]

    def one_step(number: int, now: tuple[Array, ...]) -> tuple[Array, ...]:
        points, momentum, gradients, _ = now
        # The last half kick of one step and the first of the next are given together.
        momentum = momentum + jnp.where(number == 0, step / 2, step) * _force(root, gradients)
        points = points + step * _velocity(root, momentum)
        return points, momentum, *differentiate(points)

    points, momentum, gradients, log_density = jax.lax.fori_loop(0, num_steps, one_step, start)
    return points, momentum + step / 2 * _force(root, gradients), gradients, log_density


def state_at(target: Hamiltonian, points: np.ndarray) -> State:
    """Chains at `points`. Where the log density or its gradient is not finite, a point is impossible."""
    log_density, gradients = target.at(points)
    usable = np.isfinite(log_density) & np.isfinite(gradients).all(axis=-1)
    return State(points.astype(gradients.dtype), np.where(usable, log_density, -np.inf), gradients)


def transition(
    target: Hamiltonian,
    root: Root,
    state: State,
    num_steps: np.ndarray,
    step_sizes: np.ndarray,
    rng: np.random.Generator,
) -> tuple[State, Info]:
    """One trajectory for each chain, and its Metropolis test."""
    momentum = rng.standard_normal(state.points.shape, np.float32)
    proposal, final = target.integrate(root, num_steps, step_sizes, state, momentum)
    with np.errstate(all="ignore"):
        kinetic = np.einsum("tcd,tcd->tc", final - momentum, final + momentum) / 2
        error = kinetic + state.log_density - proposal.log_density
    error = np.where(np.isfinite(error), error, np.inf)
    accepted = error < rng.exponential(size=error.shape)
    # A trajectory that ends outside the support with a moderate change of kinetic energy has not diverged.
    # Shorter steps would not prevent it, so it is given an acceptance just under the goal, which lowers the
    # tuned step size only a little.
    outside = (error > DIVERGENT) & (kinetic < DIVERGENT / 2)
    acceptance = np.where(outside, ACCEPTANCE - 0.1, np.exp(-np.maximum(error, 0)))
    return proposal.where(accepted, state), Info(acceptance, accepted, (error > DIVERGENT) & ~outside)


def move(
    target: Hamiltonian, metric: Normal, points: np.ndarray, transitions: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """`points` after some `transitions` with no warm-up, and each target's share of chains that moved."""
    targets, count, size = points.shape
    start = state = state_at(target, points)
    root, num_steps = root_of(metric), np.full(targets, LEAPFROG_STEPS)
    # For a normal target, the step that keeps the acceptance constant shrinks as size^(-1/4) (Neal, 2011).
    step_size = np.full((targets, 1), 0.8 * size**-0.25)
    for _ in range(transitions):
        # Each chain gets a random step size, because narrow necks of the target need short steps, and the
        # wide regions beyond the draws need long steps.
        step_sizes = step_size * np.exp(rng.uniform(-1.0, 0.7, (targets, count)))
        state, info = transition(target, root, state, num_steps, step_sizes, rng)
        step_size = step_size * np.exp(1.5 * (info.accepted.mean(axis=1, keepdims=True) - 0.7))
    return state.points.astype(float), (state.points != start.points).any(axis=-1).mean(axis=1)
