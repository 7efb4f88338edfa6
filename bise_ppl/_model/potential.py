"""The log densities of a block of targets over an unconstrained space, with their gradients.

One compiled program evaluates them and takes leapfrog steps in them. The model's data, settings, powers and
row weights are its arguments. So a run's check, the probe, the fitted proposal and transport compile once
between them, for all targets that differ in numbers alone.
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

# The program works through *slots*, each of which holds this many points of one target. That is transport's
# number of chains. On a CPU, wider slots make a gradient no cheaper.
SLOT_WIDTH = 32
# A call costs about 0.1 ms, however few of its slots are in use. It gets as many slots as take about that
# long to copy.
_CALL_BYTES, _MOST_SLOTS = 2**19, 64
# About how many gradients the probes of one sweep take. XLA's build is chosen for at least this many, so that
# all the small jobs on one model share a build.
_USUAL_GRADIENTS = 3e5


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
_Ends = tuple[Array, Array, Array, Array]
_Program = Builds[Callable[[_Constants, Array, _Slots], _Ends]]
_LogDensity = Callable[[Array, Arrays, Parameters, _Constants], tuple[Array, Array]]


def _log_density(space: Space, forward: Slice, target: Slice, terms: list[Term]) -> _LogDensity:
    """The log density at one point, and partial sums of it that NumPy can add up in float64."""
    types = {name: terms[0].graph.inputs[name].dtype for name in target.inputs}
    sites = [term.key[1] if term.key[0] != "extra" else None for term in terms]
    removable = [bool(replace(term, power=0.0).is_off) for term in terms]
    # The cache of programs keeps this function, so it must not hold a graph's data.
    free, constrain, evaluate = space.free, forward.inlined, target.inlined

    def log_density(point: Array, others: Arrays, own: Parameters, data: _Constants) -> tuple[Array, Array]:
        jacobian, *values = constrain(data[0], {**others, POINT: point})
        draw = {**others, **own.inputs, **dict(zip(free, values, strict=True)), ABSENT: False}
        outputs = evaluate(data[1], {name: jnp.asarray(draw[name], dtype) for name, dtype in types.items()})
        parts = [jacobian]
        for at, output in enumerate(outputs):
            weight = own.powers[at]
            if sites[at] in own.weights:
                weight = weight * own.weights[sites[at]].reshape(jnp.shape(output))
            # A weight of 0 removes a row even where it is impossible.
            parts.append(weight * (jnp.where(weight == 0, 0, output) if removable[at] else output))
        sums = [compiled.partial_sums(part) for part in jax.lax.stop_gradient(parts)]
        return sum(map(jnp.sum, parts)), jnp.concatenate(sums, dtype=point.dtype)

    return log_density


def _program(differentiate: Callable[..., tuple[Array, Array]], sums: jax.ShapeDtypeStruct) -> _Program:
    """`hmc.leapfrog` for the first `count` of some slots."""

    def integrate(data: _Constants, count: Array, slots: _Slots) -> _Ends:
        def one_slot(slot: _Slots) -> _Ends:
            start = slot.points, slot.momentum, slot.gradients, jnp.zeros(sums.shape, sums.dtype)
            return hmc.leapfrog(
                lambda points: differentiate(points, slot.others, slot.parameters, data),
                slot.root,
                slot.num_steps,
                slot.step_sizes,
                start,
            )

        if jax.default_backend() != "cpu":
            return jax.vmap(one_slot)(slots)

        # On a CPU, slots in turn are faster than slots side by side, and each takes only its own steps.
        def fill(at: int, ends: _Ends) -> _Ends:
            made = one_slot(jax.tree.map(lambda values: values[at], slots))
            return jax.tree.map(lambda values, own: values.at[at].set(own), ends, made)

        blank = jnp.zeros_like(slots.points)
        no_sums = jnp.zeros((len(blank), *sums.shape), sums.dtype)
        return jax.lax.fori_loop(0, count, fill, (blank, blank, blank, no_sums))

    return Builds(integrate)


@dataclass(frozen=True)
class _Compiled:
    """The program for one formula, with the data that it reads and the sizes of its arguments."""

    program: _Program
    constants: _Constants
    # The arguments of a call that only evaluates: no momentum, and one step of size 0.
    still: _Slots
    x64: bool

    def run(self, work: float, count: int, calls: Iterator[_Slots]) -> list[np.ndarray]:
        """The ends of `count` slots. Every call is sent before any is awaited, so NumPy and XLA overlap."""
        slots, function = len(self.still.points), self.program.for_work(work)
        with enable_x64(self.x64), np.errstate(all="ignore"):
            used = (np.int32(min(slots, count - start)) for start in range(0, count, slots))
            made = [function(self.constants, *call) for call in zip(used, calls, strict=True)]
        return [np.concatenate(column)[:count] for column in zip(*made, strict=True)]


def _blank(shapes: _Slots, slots: int) -> _Slots:
    """Zeros for so many `slots`, given arrays or shapes for one."""
    return jax.tree.map(lambda each: np.zeros((slots, *each.shape), each.dtype), shapes)


def _slot_shapes(
    point: jax.ShapeDtypeStruct,
    width: int,
    parameters: Parameters,
    others: Mapping[str, jax.ShapeDtypeStruct],
) -> _Slots:
    def by_point(shape: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((width, *shape.shape), shape.dtype)

    def by_target(values: np.ndarray) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(values.shape[1:], point.dtype if values.dtype.kind == "f" else np.int32)

    root = hmc.root_of(fisher.of_points(np.zeros((1, 1, *point.shape))))
    return _Slots(
        parameters=jax.tree.map(lambda each: jax.ShapeDtypeStruct(each.shape[1:], each.dtype), parameters),
        others=jax.tree.map(by_point, dict(others)),
        points=by_point(point),
        root=jax.tree.map(by_target, root),
        num_steps=jax.ShapeDtypeStruct((), np.int32),
        step_sizes=jax.ShapeDtypeStruct((width,), point.dtype),
        momentum=by_point(point),
        gradients=by_point(point),
    )


def _by_row(term: Term, extra_weights: Mapping[str, np.ndarray | sparse.sparray]) -> Term:
    """The term as its elements, if the weights are for those. `to_event` makes such a site one row."""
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
        site: extra.toarray() if sparse.issparse(extra) else extra for site, extra in extra_weights.items()
    }
    with np.errstate(over="ignore"):
        return Parameters(
            inputs={name: np.asarray(values, graph.inputs[name].dtype) for name, values in inputs.items()},
            powers=np.stack([np.broadcast_to(np.ravel(term.power), count) for term in terms], 1).astype(
                dtype
            ),
            weights={site: np.asarray(1 + extra, dtype) for site, extra in weights.items()},
        )


@dataclass(frozen=True)
class Potential:
    """Each target's log density at points `(target, point, coordinate)` of a space, Jacobian included.

    `work` is about the number of operations in a gradient. `others` holds, for each point, the sites that the
    space does not move and the random keys. `gradients` is about how many the whole job will take.
    """

    _compiled: _Compiled
    parameters: Parameters
    work: float
    gradients: float = _USUAL_GRADIENTS
    others: Draws = field(default_factory=dict)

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
    ) -> "Potential | None":
        """The potential of `count` targets, whose `inputs` and `extra_weights` are those of a `Block`.

        It is None where there is no continuous site, or JAX has no gradient for the model.
        """
        if not space.free:
            return None
        extra_weights = dict(extra_weights or {})
        terms = [_by_row(term, extra_weights) for term in sorted(density.values(), key=lambda term: term.key)]
        graph, point = terms[0].graph, space.forward.inputs[POINT]
        forward = space.forward.slice((JACOBIAN, *(("value", name) for name in space.free)))
        target = graph.slice(tuple(term.key for term in terms))
        inputs = {name: values for name, values in (inputs or {}).items() if name in target.inputs}
        parameters = _parameters(graph, terms, point.dtype, count, inputs, extra_weights)
        held = {*space.held, *target.inputs} - {*space.free, *inputs, ABSENT}
        # A gradient takes about three times the memory and the work of an evaluation.
        width = compiled.batch_size(3 * (forward.size + target.size), memory, SLOT_WIDTH)
        shapes = _slot_shapes(point, width, parameters, {name: graph.inputs[name] for name in held})
        slot_bytes = 2 * sum(math.prod(each.shape) * each.dtype.itemsize for each in jax.tree.leaves(shapes))
        slots = 2 ** int(np.log2(np.clip(_CALL_BYTES / slot_bytes, 1, _MOST_SLOTS)))
        x64 = graph.x64 or space.forward.x64

        def build() -> _Program | None:
            log_density = _log_density(space, forward, target, terms)
            # A `while_loop` has forward derivatives only.
            for differentiate in (jax.grad, jax.jacfwd):
                # The program uses the trace that `eval_shape` makes here.
                gradient = jax.jit(jax.vmap(differentiate(log_density, has_aux=True), (0, 0, None, None)))
                try:
                    sums = gradient.eval_shape(shapes.points, shapes.others, shapes.parameters, constants)[1]
                except (ValueError, TypeError, NotImplementedError):
                    continue
                return _program(gradient, sums)
            return None

        formula = forward.structure, target.structure, *space.free, *(term.key for term in terms)
        with enable_x64(x64):
            constants = jax.device_put((forward.constants, target.constants))
            program = compiled.cached(("potential", formula, width, jax.tree.structure(shapes)), build)
            if program is None:
                return None
            still = jax.device_put(_blank(shapes, slots)._replace(num_steps=np.ones(slots, np.int32)))
        return cls(_Compiled(program, constants, still, x64), parameters, 3 * (forward.work + target.work))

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
        """The potential for points that each go with a row of `others`, `(target, point, ...)`."""
        return replace(self, others={name: others[name] for name in self._compiled.still.others})

    def expecting(self, gradients: float) -> "Potential":
        """The potential for a job of so many `gradients`, which may pay for XLA's optimisations."""
        return replace(self, gradients=max(self.gradients, gradients))

    @cached_property
    def _shared_parameters(self) -> Parameters:
        """A lone target's parameters in every slot, kept on the device between calls."""
        slots = np.zeros(len(self._compiled.still.points), int)
        with enable_x64(self._compiled.x64):
            return jax.device_put(self.take(slots).parameters)

    def _ends(self, by_point: dict[str, Array], by_target: dict[str, hmc.Root]) -> list[np.ndarray]:
        """The results of `hmc.leapfrog`. The arguments are fields of `_Slots`, and the rest keep still."""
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
        *ends, sums = self._compiled.run(self.work * self.gradients, targets * each, calls)
        with np.errstate(invalid="ignore"):
            ends.append(np.einsum("swk->sw", sums, dtype=float))
        return [values.reshape(targets, -1, *values.shape[2:])[:, :count] for values in ends]

    def at(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The log density, in float64, and its gradient."""
        *_, gradients, log_density = self._ends({"points": points}, {})
        return log_density, gradients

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
        points, momentum, gradients, log_density = self._ends(
            start | {"step_sizes": step_sizes}, {"root": root, "num_steps": num_steps}
        )
        return hmc.State(points, log_density, gradients), momentum
