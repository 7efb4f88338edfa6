"""A log density over a run's unconstrained space, with its gradient and its Hamiltonian moves.

One function does all three, with the model's numbers and powers as arguments. A run's check, the probe and
transport therefore compile at most once between them, for all targets that differ in numbers alone.
"""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bise_ppl._jaxpr import compiled
from bise_ppl._jaxpr.haste import HASTY_WORK, Interpreted, Ways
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
# The kernel's own steps: the seconds that NumPy takes for them with each gradient, and XLA to compile them.
_LEAPFROG, _KERNEL_COMPILING = 5e-5, 0.3
# Compiling the kernel with care and running that takes about this many times as long as hasty compiling.
_CAREFUL = 2.5
_JACOBIAN = ("extra", "(Jacobian)")


class _Functions(NamedTuple):
    """A model's gradient by itself, and its kernel.

    `numpy_kernel` skips the log density inside a trajectory. To do so it holds the gradient twice, which XLA
    would take longer to compile.
    """

    gradient: Ways
    kernel: Ways
    numpy_kernel: Ways

    @classmethod
    def of(cls, gradient: Callable[..., Any], num_sums: int) -> "_Functions":
        def kernel(shared: Any, *arguments: Any) -> Any:
            return leapfrog.transitions(lambda _, *batch: gradient(shared, *batch), num_sums, *arguments)

        def without_sums(*given: Any) -> tuple[Any, Any]:
            gradients, sums = gradient(*given)
            return gradients, jnp.zeros_like(sums)

        def numpy_kernel(shared: Any, *arguments: Any) -> Any:
            def differentiate(at_an_end: Any, *batch: Any) -> Any:
                return jax.lax.cond(at_an_end, gradient, without_sums, shared, *batch)

            return leapfrog.transitions(differentiate, num_sums, *arguments)

        return cls(Ways(gradient), Ways(kernel), Ways(numpy_kernel))


class Potential:
    """`density`, whose terms are of one graph, at the points of `space`, Jacobian included."""

    def __init__(self, space: Space, density: Density, memory: float) -> None:
        terms = sorted(density.values(), key=lambda term: term.key)
        graph, keys = terms[0].graph, (_JACOBIAN, *(("value", name) for name in space.free))
        forward, target = space.forward.slice(keys), graph.slice(tuple(term.key for term in terms))
        self._x64, self._point = graph.x64 or space.forward.x64, space.forward.inputs[POINT]
        self._needs_xla = graph.needs_xla or space.forward.needs_xla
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
        # Unless a job is foreseen, the kernel is compiled hastily only where even many probes lose little.
        self._way: Literal["numpy", "hasty", "careful"] = self._compiler_for(_USUAL_GRADIENTS)
        self._numpy_kernel: Callable[..., Any] | None = None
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

    @cached_property
    def _numpy_gradient(self) -> Interpreted:
        assert self._functions is not None
        with enable_x64(self._x64):
            return self._functions.gradient.interpreted(*self._example)

    @property
    def biased(self) -> bool:
        """Whether NumPy's log density may be off XLA's by more than the rounding of a sum."""
        return self._numpy_gradient.biased

    def _compiler_for(self, gradients: float) -> Literal["hasty", "careful"]:
        return "hasty" if self.work * gradients < HASTY_WORK else "careful"

    def _is_numpy_sooner(self, gradients: float) -> bool:
        if self._needs_xla:
            return False
        cost = self._numpy_gradient.cost
        seconds = cost.starting + gradients / self._batch * (cost.running + _LEAPFROG)
        return seconds < _CAREFUL * (cost.compiling + _KERNEL_COMPILING)

    def foresee(self, gradients: float) -> None:
        """Choose how to run the kernel, for a job of about so many `gradients` that no other will follow."""
        self._way = "numpy" if self._is_numpy_sooner(gradients) else self._compiler_for(gradients)

    def reconsider(self, gradients: float) -> None:
        """Change to careful code if that pays for so many more `gradients`, and else go on as before."""
        hasty = self._way == "hasty" and self._compiler_for(gradients) == "hasty"
        if not hasty and not (self._way == "numpy" and self._is_numpy_sooner(gradients)):
            self._way = "careful"

    def _kernel(self, *arguments: Any) -> Any:
        assert self._functions is not None
        if self._way == "numpy" and self._numpy_kernel is None:
            # JAX 0.7 prunes an unused random key from the gradient, but not from the kernel's loop.
            if (interpreted := self._functions.numpy_kernel.interpreted(self._shared, *arguments)).possible:
                self._numpy_kernel = interpreted.given(self._shared)
            else:
                self._way = "hasty"
        if self._way == "numpy" and self._numpy_kernel is not None:
            return self._numpy_kernel(*arguments)
        ways = self._functions.kernel
        return (ways.hasty if self._way == "hasty" else ways.careful)(self._shared, *arguments)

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

    def at_few(
        self, others: Draws, points: np.ndarray, by_xla: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """As `at`, for a caller that makes no moves. A few points do not pay for compiling the kernel."""
        assert self._functions is not None
        starts, parts = range(0, len(points), self._batch), []
        by_numpy = not (by_xla or self._needs_xla) and self._numpy_gradient.is_sooner(len(starts))
        if not by_numpy and len(points) * self.work > HASTY_WORK / 8:
            return self.at(others, points)
        with enable_x64(self._x64), np.errstate(all="ignore"):
            hasty = partial(self._functions.gradient.hasty, self._shared)
            function = self._numpy_gradient.given(self._shared) if by_numpy else hasty
            for start in starts:
                held = {
                    n: compiled.rows(others[n], start, self._batch, t.dtype) for n, t in self._others.items()
                }
                batch = compiled.rows(points, start, self._batch, self._point.dtype)
                parts.append(function(batch, held))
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
