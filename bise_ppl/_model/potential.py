"""The log densities of a block of targets over an unconstrained space, with their gradients.

One compiled program evaluates them and takes leapfrog steps in them. The model's data, settings, powers and
row weights are its arguments. So the probe, the fitted proposal and transport compile once between them,
for all targets that differ in numbers alone.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

from bise_ppl._jaxpr import compiled
from bise_ppl._jaxpr.builds import Builds
from bise_ppl._jaxpr.graph import Graph, Slice
from bise_ppl._jaxpr.versions import enable_x64
from bise_ppl._model.density import Density, Draws, Term
from bise_ppl._model.program import ABSENT
from bise_ppl._model.space import JACOBIAN, POINT, Space
from bise_ppl._types import Array, Arrays
from bise_ppl.core import fisher, hmc

# The compiled program takes its points in groups, called *slots*. A slot holds this many points of one
# target, which is the number of chains that transport runs. On a CPU, larger slots do not lower the cost of
# each gradient.
SLOT_WIDTH = 32
# A call of the program costs about 0.1 ms, however few of its slots are in use. So a call has room for as
# many slots as can be copied in about that time, up to `_MOST_SLOTS`.
_CALL_BYTES, _MOST_SLOTS = 2**19, 64
# One probe takes about this many gradients. We choose how XLA compiles the program as if every job took at
# least this many, so that all the small jobs on one model share one compilation.
_USUAL_GRADIENTS = 1e5
# A job with this much work runs for about twice as long as a small program takes to compile. Only a job at
# least this large gets a separate program for the log density without its gradient.
_WORTH_A_PROGRAM = 4e9


class Parameters(NamedTuple):
    """What differs between targets: traced settings, a power for each term, and row weights by site."""

    inputs: Arrays
    powers: Array
    weights: Arrays


class _Slots(NamedTuple):
    """The arguments of `hmc.leapfrog`, with a first axis for the slot."""

    parameters: Parameters
    others: Arrays
    points: Array
    root: hmc.Root
    num_steps: Array
    step_sizes: Array
    momentum: Array
    gradients: Array


_Constants = tuple[list[Array], list[Array]]
_Shape = jax.ShapeDtypeStruct
_Function = Callable[[_Constants, Array | np.int32, _Slots], list[Array]]
_Program = Builds[_Function]
_LogDensity = Callable[[Array, Arrays, Parameters, _Constants], tuple[Array, Array]]


def _log_density(space: Space, forward: Slice, target: Slice, terms: list[Term]) -> _LogDensity:
    """The log density at one point, and partial sums of it that NumPy can add up in float64."""
    types = {name: terms[0].graph.inputs[name].dtype for name in target.inputs}
    sites = [term.key[1] if term.key[0] != "extra" else None for term in terms]
    removable = [bool(replace(term, power=0.0).is_off) for term in terms]
    # The cache of programs keeps `log_density` alive. So the function refers only to these pieces, and not to
    # the graphs, whose data would otherwise never be freed.
    free, constrain, evaluate = space.free, forward.inlined, target.inlined

    def log_density(point: Array, others: Arrays, own: Parameters, data: _Constants) -> tuple[Array, Array]:
        jacobian, *values = constrain(data[0], {**others, **own.inputs, POINT: point})
        draw = {**others, **own.inputs, **dict(zip(free, values, strict=True)), ABSENT: False}
        outputs = evaluate(data[1], {name: jnp.asarray(draw[name], dtype) for name, dtype in types.items()})
        parts = [jacobian]
        for at, output in enumerate(outputs):
            weight, site = own.powers[at], sites[at]
            if site is not None and site in own.weights:
                weight = weight * own.weights[site].reshape(jnp.shape(output))
            # A weight of 0 must remove a row even where its log density is -inf, and 0 * -inf would be NaN.
            parts.append(weight * (jnp.where(weight == 0, 0, output) if removable[at] else output))
        sums = [compiled.partial_sums(part) for part in jax.lax.stop_gradient(parts)]
        return jnp.asarray(sum(map(jnp.sum, parts))), jnp.concatenate(sums, dtype=point.dtype)

    return log_density


def _over_slots(one_slot: Callable[[_Constants, _Slots], list[Array]], shapes: list[_Shape]) -> _Program:
    """A program that applies `one_slot`, whose outputs have `shapes`, to the first `count` of some slots."""

    def program(data: _Constants, count: Array | np.int32, slots: _Slots) -> list[Array]:
        if jax.default_backend() != "cpu":
            return jax.vmap(one_slot, (None, 0))(data, slots)

        # On a CPU, looping over the slots is faster than vectorising over them, and each slot then takes only
        # its own number of leapfrog steps.
        def fill(at: int, outputs: list[Array]) -> list[Array]:
            made = one_slot(data, jax.tree.map(lambda values: values[at], slots))
            return [jnp.asarray(output).at[at].set(own) for output, own in zip(outputs, made, strict=True)]

        blank = [jnp.zeros((len(slots.points), *shape.shape), shape.dtype) for shape in shapes]
        return jax.lax.fori_loop(0, count, fill, blank)

    return Builds(program)


class _Programs(NamedTuple):
    """Three programs for one log density. Each returns more than the one before, and compiles more slowly.

    `values` returns the partial sums of the log density. `gradients` returns the gradients and those sums.
    `leapfrog` returns the new points, momenta, gradients and sums. Where JAX cannot differentiate the log
    density, there is only `values`.
    """

    values: _Program
    gradients: _Program | None = None
    leapfrog: _Program | None = None

    @classmethod
    def of(cls, log_density: _LogDensity, data: _Constants, like: _Slots) -> "_Programs":
        """The programs for `log_density`. `like` gives the shapes and types of one slot."""
        over_points = (0, 0, None, None)

        def values(data: _Constants, slot: _Slots) -> list[Array]:
            return [jax.vmap(log_density, over_points)(slot.points, slot.others, slot.parameters, data)[1]]

        # Reverse-mode differentiation is tried first. Forward mode is the fallback, because JAX can
        # differentiate a `while_loop` only in that mode.
        for differentiate in (jax.grad, jax.jacfwd):
            # `eval_shape` tests whether the gradient exists. Because of `jit`, the programs below reuse the
            # trace that it makes.
            gradient = jax.jit(jax.vmap(differentiate(log_density, has_aux=True), over_points))
            try:
                points, sums = gradient.eval_shape(like.points, like.others, like.parameters, data)
                break
            except (ValueError, TypeError, NotImplementedError):
                continue
        else:
            return cls(_over_slots(values, jax.eval_shape(values, data, like)))

        def gradients(data: _Constants, slot: _Slots) -> list[Array]:
            return list(gradient(slot.points, slot.others, slot.parameters, data))

        def leapfrog(data: _Constants, slot: _Slots) -> list[Array]:
            def at(points: Array) -> tuple[Array, Array]:
                return gradient(points, slot.others, slot.parameters, data)

            start = slot.points, slot.momentum, slot.gradients, jnp.zeros(sums.shape, sums.dtype)
            return list(hmc.leapfrog(at, slot.root, slot.num_steps, slot.step_sizes, start))

        return cls(
            _over_slots(values, [sums]),
            _over_slots(gradients, [points, sums]),
            _over_slots(leapfrog, [points, points, points, sums]),
        )


@dataclass(frozen=True)
class _Compiled:
    """The compiled programs for one log density, with the data that they read."""

    programs: _Programs
    constants: _Constants
    # These are the default arguments of a call. With no momentum and one step of size 0, a leapfrog call only
    # evaluates the density and its gradient.
    still: _Slots
    x64: bool
    terms: list[Term]
    memory: float
    work: float

    def run(self, function: _Function, count: int, calls: Iterator[_Slots]) -> list[np.ndarray]:
        """The outputs for `count` slots. All calls are sent before any is awaited."""
        slots = len(self.still.points)
        with enable_x64(self.x64), np.errstate(all="ignore"):
            used = (np.int32(min(slots, count - start)) for start in range(0, count, slots))
            made = [function(self.constants, *call) for call in zip(used, calls, strict=True)]
        return [np.concatenate(column)[:count] for column in zip(*made, strict=True)]


def _blank(shapes: _Slots, slots: int) -> _Slots:
    """Arrays of zeros for `slots` slots, given the arrays or shapes of a single slot."""
    return jax.tree.map(lambda each: np.zeros((slots, *each.shape), each.dtype), shapes)


def _slot_shapes(
    point: _Shape,
    width: int,
    parameters: Parameters,
    others: Mapping[str, _Shape],
) -> _Slots:
    def by_point(shape: _Shape) -> _Shape:
        return _Shape((width, *shape.shape), shape.dtype)

    def by_target(values: np.ndarray) -> _Shape:
        return _Shape(values.shape[1:], point.dtype if values.dtype.kind == "f" else np.int32)

    root = hmc.root_of(fisher.of_points(np.zeros((1, 1, *point.shape))))
    shapes = {
        "parameters": jax.tree.map(lambda each: _Shape(each.shape[1:], each.dtype), parameters),
        "others": jax.tree.map(by_point, dict(others)),
        "points": by_point(point),
        "root": jax.tree.map(by_target, root),
        "num_steps": _Shape((), np.int32),
        "step_sizes": _Shape((width,), point.dtype),
        "momentum": by_point(point),
        "gradients": by_point(point),
    }
    return _Slots(**shapes)


def by_row(term: Term, extra_weights: Mapping[str, np.ndarray | sparse.sparray]) -> Term:
    """`term`, or its version by element if the site's `extra_weights` have a column for each element.

    They do where `to_event` makes the whole site one event.
    """
    role, site = term.key
    if (
        role == "term"
        and site in extra_weights
        and extra_weights[site].shape[1] != term.graph.shapes[term.key].size
    ):
        return replace(term, key=("elements", site))
    return term


def _parameters(
    graph: Graph,
    terms: list[Term],
    dtype: np.dtype,
    count: int,
    inputs: Mapping[str, np.ndarray],
    extra_weights: Mapping[str, np.ndarray | sparse.sparray],
) -> Parameters:
    weights = {
        site: extra if isinstance(extra, np.ndarray) else extra.toarray()
        for site, extra in extra_weights.items()
    }
    with np.errstate(over="ignore"):
        return Parameters(
            inputs={name: np.asarray(values, graph.inputs[name].dtype) for name, values in inputs.items()},
            powers=np.stack([np.broadcast_to(np.ravel(term.power), count) for term in terms], 1).astype(
                dtype
            ),
            weights={site: np.asarray(1 + extra, dtype) for site, extra in weights.items()},
        )


def _compile(space: Space, terms: list[Term], parameters: Parameters, memory: float) -> _Compiled:
    """The programs for the sum of `terms`. They are shared with terms that differ only in their data."""
    graph = terms[0].graph
    forward = space.forward.slice((JACOBIAN, *(("value", name) for name in space.free)))
    target = graph.slice(tuple(term.key for term in terms))
    held = {*space.held, *target.inputs} - {*space.free, *parameters.inputs, ABSENT}
    # A gradient takes about three times the memory and the work of an evaluation.
    width = compiled.batch_size(3 * (forward.size + target.size), memory, SLOT_WIDTH)
    shapes = _slot_shapes(space.point, width, parameters, {name: graph.inputs[name] for name in held})
    slot_bytes = 2 * sum(math.prod(each.shape) * each.dtype.itemsize for each in jax.tree.leaves(shapes))
    slots = 2 ** int(np.log2(np.clip(_CALL_BYTES / slot_bytes, 1, _MOST_SLOTS)))

    def build() -> _Programs:
        return _Programs.of(_log_density(space, forward, target, terms), constants, shapes)

    formula = forward.structure, target.structure, *space.free, *(term.key for term in terms)
    x64 = graph.x64 or space.forward.x64
    with enable_x64(x64):
        constants = jax.device_put((forward.constants, target.constants))
        programs = compiled.cached(("potential", formula, width, jax.tree.structure(shapes)), build)
        still = jax.device_put(_blank(shapes, slots)._replace(num_steps=np.ones(slots, np.int32)))
    return _Compiled(programs, constants, still, x64, terms, memory, 3 * (forward.work + target.work))


@dataclass(frozen=True)
class Potential:
    """Each target's log density at points `(target, point, coordinate)` of a space, Jacobian included.

    `gradients` is about how many gradient evaluations the whole job will take, or 0 if that is unknown.
    `others` holds, for each point, the random keys and the values of the sites that have no coordinates in
    the space. Where JAX has no gradient, `differences` holds each coordinate's step for a central difference.
    """

    _compiled: _Compiled
    parameters: Parameters
    gradients: float = 0.0
    others: Draws = field(default_factory=dict)
    differences: np.ndarray | None = None

    @classmethod
    def of(
        cls,
        space: Space,
        density: Density,
        memory: float,
        *,
        count: int = 1,
        inputs: Mapping[str, np.ndarray] | None = None,
        extra_weights: Mapping[str, np.ndarray | sparse.sparray] | None = None,
        needs_gradient: bool = True,
    ) -> "Potential | None":
        """The potential of `count` targets, whose `inputs` and `extra_weights` are those of a `Block`.

        It is None where there is no continuous site, or where it `needs_gradient` and JAX has none.
        """
        if not space.free:
            return None
        extra_weights = dict(extra_weights or {})
        terms = [by_row(term, extra_weights) for term in sorted(density.values(), key=lambda term: term.key)]
        graph = terms[0].graph
        read = graph.slice(tuple(term.key for term in terms)).inputs
        inputs = {name: values for name, values in (inputs or {}).items() if name in read}
        parameters = _parameters(graph, terms, space.point.dtype, count, inputs, extra_weights)
        made = _compile(space, terms, parameters, memory)
        return cls(made, parameters) if made.programs.leapfrog or not needs_gradient else None

    def over(self, space: Space, inputs: Mapping[str, np.ndarray]) -> "Potential":
        """The same targets on another space. `inputs` holds, by target, the extra inputs of its map."""
        cast = {name: values.astype(space.point.dtype) for name, values in inputs.items()}
        parameters = self.parameters._replace(inputs={**self.parameters.inputs, **cast})
        made = _compile(space, self._compiled.terms, parameters, self._compiled.memory)
        return replace(self, _compiled=made, parameters=parameters)

    @property
    def work(self) -> float:
        """About the number of operations in a gradient."""
        return self._compiled.work

    @property
    def has_gradient(self) -> bool:
        """Whether JAX can differentiate the model."""
        return self._compiled.programs.leapfrog is not None

    @property
    def count(self) -> int:
        """The number of targets."""
        return len(self.parameters.powers)

    @property
    def size(self) -> int:
        """The number of coordinates."""
        return self._compiled.still.points.shape[-1]

    def take(self, rows: np.ndarray) -> "Potential":
        """The potential of some of the targets."""
        parameters, others = jax.tree.map(lambda values: values[rows], (self.parameters, self.others))
        return replace(self, parameters=parameters, others=others)

    def given(self, others: Draws) -> "Potential":
        """The potential with `others` set. Its arrays `(target, point, ...)` line up with the points."""
        return replace(self, others={name: others[name] for name in self._compiled.still.others})

    def expecting(self, gradients: float) -> "Potential":
        """The potential for a job of about `gradients` evaluations. A long job justifies slower compiling."""
        return replace(self, gradients=max(self.gradients, gradients))

    @cached_property
    def _shared_parameters(self) -> Parameters:
        """The only target's parameters, repeated for every slot and kept on the device between calls."""
        slots = np.zeros(len(self._compiled.still.points), int)
        with enable_x64(self._compiled.x64):
            return jax.device_put(self.take(slots).parameters)

    @property
    def _leapfrog(self) -> _Function:
        assert self._compiled.programs.leapfrog is not None
        return self._compiled.programs.leapfrog.for_work(
            self.work * max(self.gradients, _USUAL_GRADIENTS), in_a_loop=True
        )

    def _outputs(
        self, function: _Function, by_point: Arrays, by_target: Mapping[str, hmc.Root | Parameters]
    ) -> list[np.ndarray]:
        """Run a compiled program, and return its outputs with the log density's partial sums added up.

        `by_point` and `by_target` hold values for some of the fields of `_Slots`.
        """
        still, (targets, count) = self._compiled.still, by_point["points"].shape[:2]
        slots, width = still.points.shape[:2]
        each = -(-count // width)

        def in_slots(values: np.ndarray) -> np.ndarray:
            if count % width:
                values = values[:, np.minimum(np.arange(each * width), count - 1)]
            return values.reshape(targets * each, width, *values.shape[2:])

        by_slot = jax.tree.map(in_slots, {**by_point, "others": self.others})
        if self.count == 1:
            still = still._replace(parameters=self._shared_parameters)
        else:
            by_target = {**by_target, "parameters": self.parameters}

        def call(start: int) -> _Slots:
            owner = np.minimum(np.arange(start, start + slots) // each, targets - 1)
            own = jax.tree.map(lambda values: compiled.rows(values, start, slots, values.dtype), by_slot)
            own |= jax.tree.map(lambda values: values[owner], by_target)
            like = {name: getattr(still, name) for name in own}
            return still._replace(**jax.tree.map(lambda values, to: np.asarray(values, to.dtype), own, like))

        calls = map(call, range(0, targets * each, slots))
        *ends, sums = self._compiled.run(function, targets * each, calls)
        with np.errstate(invalid="ignore"):
            ends.append(np.einsum("swk->sw", sums, dtype=float))
        return [values.reshape(targets, -1, *values.shape[2:])[:, :count] for values in ends]

    def _by_differences(self, points: np.ndarray, steps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        offsets = np.concatenate([np.diag(steps), -np.diag(steps), np.zeros((1, self.size))])
        stencils = (points[:, :, None] + offsets).reshape(self.count, -1, self.size)
        values = self.log_density(stencils).reshape(*points.shape[:2], -1)
        return values[..., -1], (values[..., : self.size] - values[..., self.size : -1]) / (2 * steps)

    def at(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The log density, in float64, and its gradient."""
        if self.differences is not None:
            return self._by_differences(points, self.differences)
        *_, gradients, log_density = self._outputs(self._leapfrog, {"points": points}, {})
        return log_density, gradients

    def at_few(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """As `at`, for a caller that takes no leapfrog steps, and so need not wait for those to compile."""
        assert self._compiled.programs.gradients is not None
        function = self._compiled.programs.gradients.for_work(self.work * points[..., 0].size, in_a_loop=True)
        gradients, log_density = self._outputs(function, {"points": points}, {})
        return log_density, gradients

    def log_density(self, points: np.ndarray) -> np.ndarray:
        """The log density alone. A separate program without the gradient is compiled only for a long job."""
        work = self.work * self.gradients
        if self.has_gradient and work < _WORTH_A_PROGRAM:
            return self.at(points)[0]
        function = self._compiled.programs.values.for_work(work / 3, in_a_loop=True)
        return self._outputs(function, {"points": points}, {})[0]

    def integrate(
        self,
        root: hmc.Root,
        num_steps: np.ndarray,
        step_sizes: np.ndarray,
        state: hmc.State,
        momentum: np.ndarray,
    ) -> tuple[hmc.State, np.ndarray]:
        """The state and the momentum after each target's `num_steps` leapfrog steps."""
        start = {"points": state.points, "gradients": state.gradients, "momentum": momentum}
        points, momentum, gradients, log_density = self._outputs(
            self._leapfrog, start | {"step_sizes": step_sizes}, {"root": root, "num_steps": num_steps}
        )
        return hmc.State(points, log_density, gradients), momentum
