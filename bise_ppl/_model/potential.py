"""A log density over a run's unconstrained space, with its gradient and its leapfrog trajectories.

One compiled function does both, since a trajectory of no steps is an evaluation. A run's check and the probe
of every target that differs from it in numbers alone therefore compile once between them.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bise_ppl._jaxpr import compiled
from bise_ppl._jaxpr.versions import enable_x64
from bise_ppl._model.density import Density, Draws
from bise_ppl._model.program import ABSENT
from bise_ppl._model.space import POINT, Space
from bise_ppl.core.hmc import FULL_METRIC, LEAPFROG_STEPS, Metric

# Models under this much work for a gradient take larger batches.
_CHEAP = 2e4
_JACOBIAN = ("extra", "(Jacobian)")


class _State(NamedTuple):
    point: Any
    momentum: Any
    partial_sums: Any
    gradient: Any


def _trajectory(log_density: Callable[..., Any], differentiate: Callable[..., Any]) -> Callable[..., _State]:
    def integrate(
        shared: Any, root: Any, num_steps: Any, others: Any, point: Any, momentum: Any, step: Any
    ) -> _State:
        def leapfrog(index: Any, state: _State) -> _State:
            velocity = root * state.momentum if root.ndim == 1 else root @ state.momentum
            point = jnp.where(index > 0, state.point + step * velocity, state.point)
            gradient, partial_sums = differentiate(log_density, has_aux=True)(point, others, *shared)
            force = root * gradient if root.ndim == 1 else gradient @ root
            kick = jnp.where((index == 0) | (index == num_steps), 0.5, 1.0) * step
            return _State(point, state.momentum + kick * force, partial_sums, gradient)

        sums = jax.eval_shape(log_density, point, others, *shared)[1]
        return jax.lax.fori_loop(
            0, num_steps + 1, leapfrog, _State(point, momentum, jnp.zeros_like(sums), point)
        )

    return jax.jit(jax.vmap(integrate, (None, None, None, 0, 0, 0, 0)))


class Potential:
    """`density`, whose terms are of one graph, at the points of `space`, Jacobian included."""

    def __init__(self, space: Space, density: Density, memory: float) -> None:
        terms = sorted(density.values(), key=lambda term: term.key)
        graph, keys = terms[0].graph, (_JACOBIAN, *(("value", name) for name in space.free))
        forward, target = space.forward.slice(keys), graph.slice(tuple(term.key for term in terms))
        self._x64, self._point = graph.x64 or space.forward.x64, space.forward.inputs[POINT]
        types = {name: graph.inputs[name].dtype for name in target.inputs}
        held = [name for name in (*space.held, *target.inputs) if name not in (*space.free, ABSENT)]
        self._others = {name: graph.inputs[name] for name in held}
        powers = np.array([np.ravel(term.power)[0] for term in terms], self._point.dtype)
        with enable_x64(self._x64):
            self._shared = jax.device_put((forward.constants, target.constants, powers))
        constrain, evaluate, free = forward.function, target.function, space.free

        def log_density(point: Any, others: dict[str, Any], bounds: Any, data: Any, powers: Any) -> Any:
            jacobian, *values = constrain(bounds, others | {POINT: point})
            draw = others | dict(zip(free, values, strict=True)) | {ABSENT: False}
            terms = evaluate(data, {name: jnp.asarray(draw[name], dtype) for name, dtype in types.items()})
            parts = [powers[at] * compiled.partial_sums(term) for at, term in enumerate(terms)]
            total = jacobian + sum(powers[at] * jnp.sum(term) for at, term in enumerate(terms))
            return total, jnp.concatenate([jnp.ravel(jacobian), *parts])

        self._key = ("trajectory", forward.structure, target.structure, tuple(free))
        self._log_density = log_density
        # A gradient costs about three evaluations.
        self.work = 3 * (forward.work + target.work)
        self.particles = 256 if self.work < _CHEAP else 64
        self._batch = compiled.batch_size(3 * (forward.size + target.size), memory, self.particles)

    @classmethod
    def of(cls, space: Space, density: Density, memory: float) -> "Potential | None":
        """The potential, or None where there is no continuous site or JAX has no gradient for the model."""
        potential = cls(space, density, memory) if space.free else None
        return potential if potential is not None and potential._function is not None else None

    @property
    def _function(self) -> Callable[..., _State] | None:
        return compiled.cached(self._key, self._differentiated)

    def _differentiated(self) -> Callable[..., _State] | None:
        # A `while_loop` has forward derivatives only.
        for differentiate in (jax.grad, jax.jacfwd):
            try:
                with enable_x64(self._x64):
                    gradient = differentiate(self._log_density, has_aux=True)
                    jax.eval_shape(gradient, self._point, self._others, *self._shared)
            except (ValueError, TypeError, NotImplementedError):
                continue
            return _trajectory(self._log_density, differentiate)
        return None

    def _run(
        self, others: Draws, root: np.ndarray, num_steps: int, *particles: np.ndarray
    ) -> list[np.ndarray]:
        function, dtype, parts = self._function, self._point.dtype, []
        assert function is not None
        with enable_x64(self._x64), np.errstate(all="ignore"):
            for start in range(0, len(particles[0]), self._batch):
                held = {
                    n: compiled.rows(others[n], start, self._batch, t.dtype) for n, t in self._others.items()
                }
                own = [compiled.rows(values, start, self._batch, dtype) for values in particles]
                parts.append(function(self._shared, root.astype(dtype), np.int32(num_steps), held, *own))
            columns = zip(*parts, strict=True)
            point, momentum, sums, gradient = (
                np.concatenate(c, dtype=float)[: len(particles[0])] for c in columns
            )
            return [point, momentum, sums.sum(axis=1), gradient]

    def at(self, others: Draws, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The log density and gradient at points, each with its row of `others`: held sites and keys."""
        size = points.shape[1]
        root = np.zeros((size, size) if size <= FULL_METRIC else size)
        *_, log_density, gradient = self._run(others, root, 0, points, points, np.zeros(len(points)))
        return log_density, gradient

    def leap(
        self, others: Draws, metric: Metric, points: np.ndarray, momentum: np.ndarray, step: np.ndarray
    ) -> list[np.ndarray]:
        """Each particle's point, momentum and log density at the end of its trajectory."""
        return self._run(others, metric.root, LEAPFROG_STEPS, points, momentum, step)[:3]
