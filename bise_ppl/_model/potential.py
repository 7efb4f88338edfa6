"""A log density over a run's unconstrained space, with its gradient and its Hamiltonian moves.

One function does all three, with the model's numbers and powers as arguments. A run's check, the probe and
transport therefore compile at most once between them, for all targets that differ in numbers alone.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bise_ppl._jaxpr import compiled
from bise_ppl._jaxpr.builds import WORK_WORTH_OPTIMIZING, Builds
from bise_ppl._jaxpr.versions import enable_x64
from bise_ppl._model.density import Density, Draws
from bise_ppl._model.program import ABSENT
from bise_ppl._model.space import POINT, Space
from bise_ppl.core import leapfrog
from bise_ppl.core.hmc import LEAPFROG_STEPS, Metric
from bise_ppl.core.leapfrog import Plan, Transition

# One call of the compiled function makes up to this many transitions, of up to this many chains.
TRANSITIONS, CHAINS = 8, 32
# Models under this much work for a gradient get more particles in the probe.
_CHEAP = 2e4
# About as many as the probes of a sweep take.
_USUAL_GRADIENTS = 3e5
_JACOBIAN = ("extra", "(Jacobian)")


class _Functions(NamedTuple):
    """A model's gradient by itself, and its HMC kernel."""

    gradient: Builds[Callable[..., Any]]
    kernel: Builds[Callable[..., Any]]

    @classmethod
    def of(cls, gradient: Callable[..., Any], num_sums: int) -> "_Functions":
        def kernel(shared: Any, *arguments: Any) -> Any:
            return leapfrog.transitions(lambda _, *batch: gradient(shared, *batch), num_sums, *arguments)

        return cls(Builds(gradient), Builds(kernel))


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
        powers = [np.array(np.ravel(term.power)[0], self._point.dtype) for term in terms]
        with enable_x64(self._x64):
            self._shared = jax.device_put((forward.constants, target.constants, powers))
        constrain, evaluate, free = forward.inlined, target.inlined, space.free

        def log_density(shared: Any, point: Any, others: dict[str, Any]) -> Any:
            bounds, data, powers = shared
            jacobian, *values = constrain(bounds, others | {POINT: point})
            draw = others | dict(zip(free, values, strict=True)) | {ABSENT: False}
            terms = evaluate(data, {name: jnp.asarray(draw[name], dtype) for name, dtype in types.items()})
            total = jacobian + sum(power * jnp.sum(term) for power, term in zip(powers, terms, strict=True))
            # JAX would otherwise spend time on the derivatives of these sums too.
            jacobian, terms = jax.lax.stop_gradient((jacobian, terms))
            parts = [power * compiled.partial_sums(term) for power, term in zip(powers, terms, strict=True)]
            return total, jnp.concatenate([jnp.ravel(jacobian), *parts], dtype=point.dtype)

        self._log_density = log_density
        self.size = self._point.shape[0]
        # A gradient costs about three evaluations.
        self.work = 3 * (forward.work + target.work)
        self.particles = 256 if self.work < _CHEAP else 64
        # How many gradients the kernel is expected to make, which decides whether XLA optimises it.
        self._gradients = _USUAL_GRADIENTS
        self._batch = compiled.batch_size(3 * (forward.size + target.size), memory, CHAINS)
        self._key = ("transitions", forward.structure, target.structure, tuple(free), self._batch)

    @classmethod
    def of(cls, space: Space, density: Density, memory: float) -> "Potential | None":
        """The potential, or None where there is no continuous site or JAX has no gradient for the model."""
        potential = cls(space, density, memory) if space.free else None
        return potential if potential is not None and potential._functions is not None else None

    @property
    def _functions(self) -> _Functions | None:
        return compiled.cached(self._key, self._differentiated)

    @property
    def _example(self) -> tuple[Any, ...]:
        """The arguments of the gradient."""

        def batched(shape: Any) -> Any:
            return jax.ShapeDtypeStruct((self._batch, *shape.shape), shape.dtype)

        return self._shared, *jax.tree.map(batched, (self._point, self._others))

    def _differentiated(self) -> _Functions | None:
        # A `while_loop` has forward derivatives only.
        for differentiate in (jax.grad, jax.jacfwd):
            # The trace that is made here is the one that the kernel uses.
            gradient = jax.jit(jax.vmap(differentiate(self._log_density, 1, has_aux=True), (None, 0, 0)))
            try:
                with enable_x64(self._x64):
                    sums = gradient.eval_shape(*self._example)[1]
            except (ValueError, TypeError, NotImplementedError):
                continue
            return _Functions.of(gradient, sums.shape[1])
        return None

    def foresee(self, gradients: float) -> None:
        """Choose the kernel's build, for a job of about so many `gradients` that no other will follow."""
        self._gradients = gradients

    def reconsider(self, gradients: float) -> None:
        """Change to the optimised build if that pays for so many more `gradients`."""
        self._gradients = max(self._gradients, gradients)

    def _kernel(self, *arguments: Any) -> Any:
        assert self._functions is not None
        return self._functions.kernel.for_work(self.work * self._gradients)(self._shared, *arguments)

    def _call(self, root: Any, plan: Plan, *tuning: Any) -> tuple[np.ndarray, Transition]:
        """`leapfrog.transitions` for one batch of chains, with the log densities added up in float64."""

        def cast(value: Any) -> np.ndarray:
            value = np.asarray(value)
            return value.astype({"f": self._point.dtype, "b": bool}.get(value.dtype.kind, np.int32))

        others = plan.others
        root, plan, tuning = jax.tree.map(cast, (root, plan._replace(others={}), tuning))
        with enable_x64(self._x64):
            output = self._kernel(root, plan._replace(others=others), *tuning)
        step_size, made = jax.tree.map(np.asarray, output)
        log_density = made.state.log_density.sum(axis=-1, dtype=float)
        return step_size, made._replace(state=made.state._replace(log_density=log_density))

    def _trajectories(
        self, others: Draws, root: Any, num_steps: int, *particles: np.ndarray
    ) -> list[np.ndarray]:
        """Where each particle's trajectory ends. Every transition of a call serves a batch of its own."""
        count, size, parts = len(particles[0]), TRANSITIONS * self._batch, []

        def grid(values: np.ndarray, start: int, dtype: Any) -> np.ndarray:
            return compiled.rows(values, start, size, dtype).reshape(
                TRANSITIONS, self._batch, *values.shape[1:]
            )

        with np.errstate(all="ignore"):
            for start in range(0, count, size):
                used = np.arange(start, start + size, self._batch) < count
                point, momentum, step = (grid(values, start, self._point.dtype) for values in particles)
                held = {name: grid(others[name], start, type_.dtype) for name, type_ in self._others.items()}
                plan = Plan(used, used * num_steps, point, held, momentum, step, np.full(step.shape, np.inf))
                made = self._call(root, plan, np.ones(self._batch), 0.0)[1]
                parts.append((made.state.point, made.momentum, made.state.log_density, made.state.gradient))
        columns = (np.concatenate(column, dtype=float) for column in zip(*parts, strict=True))
        return [column.reshape(-1, *column.shape[2:])[:count] for column in columns]

    def at(self, others: Draws, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The log density and gradient at points, each with its row of `others`: held sites and keys."""
        root = leapfrog.root_of(np.zeros(self.size))
        *_, log_density, gradient = self._trajectories(others, root, 0, points, points, np.zeros(len(points)))
        return log_density, gradient

    def at_few(self, others: Draws, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """As `at`, for a caller that makes no moves. A few points do not pay for compiling the kernel."""
        assert self._functions is not None
        starts, parts = range(0, len(points), self._batch), []
        if len(points) * self.work > WORK_WORTH_OPTIMIZING / 8:
            return self.at(others, points)
        with enable_x64(self._x64), np.errstate(all="ignore"):
            for start in starts:
                held = {
                    n: compiled.rows(others[n], start, self._batch, t.dtype) for n, t in self._others.items()
                }
                batch = compiled.rows(points, start, self._batch, self._point.dtype)
                parts.append(self._functions.gradient.unoptimized(self._shared, batch, held))
            gradient, sums = (
                np.concatenate(column, dtype=float)[: len(points)] for column in zip(*parts, strict=True)
            )
            return sums.sum(axis=1), gradient

    def leap(
        self, others: Draws, metric: Metric, points: np.ndarray, momentum: np.ndarray, step: np.ndarray
    ) -> list[np.ndarray]:
        """Each particle's point, momentum and log density at the end of its trajectory."""
        root = metric.root if metric.root.ndim == 2 else leapfrog.root_of(metric.root)
        return self._trajectories(others, root, LEAPFROG_STEPS, points, momentum, step)[:3]

    def transitions(
        self, root: Any, plan: Plan, step_size: np.ndarray, rate: float
    ) -> tuple[np.ndarray, Transition]:
        """`leapfrog.transitions` for a `plan` of `TRANSITIONS` transitions of `CHAINS` chains."""
        parts = []
        with np.errstate(all="ignore"):
            for start in range(0, CHAINS, self._batch):
                chains = slice(start, start + self._batch)
                own = jax.tree.map(lambda field, chains=chains: field[:, chains], plan[2:])
                parts.append(self._call(root, Plan(*plan[:2], *own), step_size[chains], rate))
        step_sizes, made = zip(*parts, strict=True)
        return np.concatenate(step_sizes, dtype=float), jax.tree.map(lambda *x: np.concatenate(x, 1), *made)
