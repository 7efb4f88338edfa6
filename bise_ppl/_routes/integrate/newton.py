"""The modes of many small, independent effects at once, by Newton's method. Arrays are `(effect, ...)`."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

# The search ends when every mode is within about a tenth of an sd, which is a squared distance of 0.01. That
# takes about five steps. If a mode has not been found after `_MOST_STEPS` steps, the weights only become
# noisier.
_MOST_STEPS, _NEAR = 20, 0.01


class Mode(NamedTuple):
    """Each effect's best point so far, with its log density, gradient and curvature there.

    `length` is the fraction of a full Newton step that is to be tried next.
    """

    point: jax.Array
    level: jax.Array
    gradient: jax.Array
    precision: jax.Array
    length: jax.Array


class _State(NamedTuple):
    steps: jax.Array
    best: Mode
    move: jax.Array


def times(matrix: jax.Array, vector: jax.Array) -> jax.Array:
    """Each effect's matrix times its vector."""
    return jnp.sum(matrix * vector[:, None, :], axis=-1)


def inverse_root(precision: jax.Array) -> jax.Array:
    """A triangular `R` with `R precision Rᵀ = I`, by Gram-Schmidt. LAPACK is slow on many tiny matrices."""
    count, size, _ = precision.shape
    rows: list[jax.Array] = []
    for unit in np.eye(size):
        row = jnp.broadcast_to(jnp.asarray(unit, precision.dtype), (count, size))
        for earlier in rows:
            row = row - earlier * jnp.sum(earlier * times(precision, row), axis=-1, keepdims=True)
        rows.append(row / jnp.sqrt(jnp.sum(row * times(precision, row), axis=-1, keepdims=True)))
    return jnp.stack(rows, axis=1)


def _where(condition: jax.Array, one: Mode, other: Mode) -> Mode:
    """For each effect, `one` where the condition holds, and else the `other`."""

    def pick(first: jax.Array, second: jax.Array) -> jax.Array:
        return jnp.where(jnp.expand_dims(condition, tuple(range(1, first.ndim))), first, second)

    return Mode(*map(pick, one, other))


def find_modes(
    log_density: Callable[[jax.Array], jax.Array], start: jax.Array, spread: np.ndarray, used: np.ndarray
) -> Mode:
    """Each effect's mode, where `log_density` maps points `(effect, slot)` to one number for each effect.

    A slot is one coordinate of an effect. `used` marks the real slots, and the rest are padding. Where the
    log density is not concave, the precision is taken to be `1 / spread²`.
    """
    count, size = start.shape
    identity = np.eye(size)[None]
    fallback = jnp.asarray(identity / spread[..., None] ** 2)
    padding = jnp.asarray(identity * ~used[..., None])

    def look(point: jax.Array, length: jax.Array) -> Mode:
        # The effects are independent, so differentiating with respect to one shift that is added to all of
        # them gives each effect its own gradient and Hessian.
        def level_twice(shift: jax.Array) -> tuple[jax.Array, jax.Array]:
            level = log_density(point + shift[None])
            return level, level

        def slope(shift: jax.Array) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
            gradient, level = jax.jacfwd(level_twice, has_aux=True)(shift)
            return gradient, (level, gradient)

        hessian, (level, gradient) = jax.jacfwd(slope, has_aux=True)(jnp.zeros(size))
        precision = padding - hessian
        is_concave = jnp.isfinite(inverse_root(precision)).all(axis=(1, 2), keepdims=True)
        gradient = jnp.nan_to_num(gradient, posinf=0, neginf=0)
        return Mode(point, level, gradient, jnp.where(is_concave, precision, fallback), length)

    def step(state: _State) -> _State:
        # A step that raises the density is accepted, and the next step may be twice as long. A step that does
        # not is rejected, and is tried again at a quarter of the length.
        best = state.best
        trial = look(best.point + state.move, jnp.minimum(2 * best.length, 1.0))
        best = _where(trial.level > best.level, trial, best._replace(length=best.length / 4))
        root = inverse_root(best.precision)
        move = best.length[:, None] * times(root.mT, times(root, best.gradient))
        return _State(state.steps + 1, best, move)

    def unfinished(state: _State) -> jax.Array:
        is_far = jnp.sum(state.move * state.best.gradient, axis=1) > _NEAR
        return (state.steps == 0) | ((state.steps < _MOST_STEPS) & is_far.any())

    ones, zeros = jnp.ones(count), jnp.zeros(start.shape)
    first = _State(jnp.array(0), Mode(start, -jnp.inf * ones, zeros, fallback, ones), zeros)
    return jax.lax.while_loop(unfinished, step, first).best
