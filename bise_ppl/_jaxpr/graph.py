"""A traced function whose outputs can be compared, and computed, one by one.

Every output has an id that stands for the whole computation behind it, data included. Outputs with equal
ids are equal at every draw, even in different graphs. That is how a change of prior is known to leave the
likelihood alone, without evaluating either.
"""

import threading
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from operator import or_
from typing import Any
from weakref import WeakValueDictionary

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Literal, Var

from bise_ppl._jaxpr import callbacks, fingerprint, indices, tracing
from bise_ppl._jaxpr.continuity import Continuity, Mark
from bise_ppl._jaxpr.equations import Atom, Function, apply_inlined, bodies, cost, dtype_of, shape_of
from bise_ppl._jaxpr.flow import Analysis, Dependence, Fact
from bise_ppl._jaxpr.versions import enable_x64
from bise_ppl._types import Array, Arrays

# A key identifies an output by its role and its name, as in `("term", "tau")`.
Key = tuple[str, str]
Outputs = dict[Key, Any]

# Constant arrays are stored here by fingerprint, so that graphs which hold the same data share one copy.
_data: WeakValueDictionary[str, jax.Array] = WeakValueDictionary()
_data_lock = threading.Lock()
# An array of up to this many values is hashed in under a tenth of a millisecond, so only larger arrays are
# first looked for among those already stored.
_LARGE_ARRAY = 10_000


@dataclass(frozen=True)
class Slice:
    """The part of a graph that some outputs need.

    `function(constants, inputs)` gives those outputs. Slices with the same `structure` differ only in their
    constants, so they can share compiled code. `size` and `work` are rough bytes and operations for one draw.
    `inlined` is `function` with its short jitted calls written out. JAX traces it faster, but it loses the
    names of calls and scopes, which an `Analysis` may need.
    """

    function: Function
    inlined: Function
    structure: str
    constants: list[Array]
    inputs: list[str]
    size: int
    work: float


def _known_name(value: Array) -> str:
    """The fingerprint of `value` if it is a large array that some graph already stores, or else "".

    A graph that calls another meets the other's data again, and finding those is quicker than hashing them.
    """
    if value.size <= _LARGE_ARRAY:
        return ""
    with _data_lock:
        return next((name for name, kept in _data.items() if kept is value), "")


def _is_square(equation: JaxprEqn) -> bool:
    """Whether a step is `x ** 2.0`, as in a Student-t. With the 2 compiled in, it runs many times faster."""
    exponent = equation.invars[-1] if equation.primitive.name == "pow" else None
    return isinstance(exponent, Literal) and np.array_equal(exponent.val, 2.0)


def _becomes_argument(literal: Literal) -> bool:
    """Whether a constant is passed to compiled code. Integers and truth values are compiled in."""
    return shape_of(literal) != () or jnp.issubdtype(dtype_of(literal), jnp.floating)


class Graph:
    """`function` traced at `inputs`, a mapping of shapes and types, in 32 or 64 bits."""

    def __init__(
        self, function: Callable[[dict[str, Any]], Outputs], inputs: Mapping[str, Any], x64: bool
    ) -> None:
        self.inputs, self.x64 = dict(sorted(inputs.items())), x64
        closed, self.shapes = tracing.trace(function, (self.inputs,), x64)
        self._body = body = callbacks.batchable(closed).jaxpr
        self._outputs = dict(zip(sorted(self.shapes), body.outvars, strict=True))
        self._names = dict(zip(body.invars, self.inputs, strict=True))
        self._operations = [fingerprint.of_operation(equation) for equation in body.eqns]
        self._constants: dict[int, jax.Array] = {}
        self._slices: dict[tuple[Key, ...], Slice] = {}

        ids = {var: f"{name}:{fingerprint.of_type(var)}" for var, name in self._names.items()}
        self._reads = {var: frozenset([name]) for var, name in self._names.items()}
        for var, value in zip(body.constvars, closed.consts, strict=True):
            ids[var] = self._keep(var, value)

        def identify(var: Atom) -> str:
            if not isinstance(var, Literal):
                return ids[var]
            return self._keep(var, var.val) if np.ndim(var.val) else fingerprint.of_literal(var)

        for equation, operation in zip(body.eqns, self._operations, strict=True):
            result = fingerprint.digest(operation, *map(identify, equation.invars))
            reads = frozenset().union(*map(self._read_by, equation.invars))
            for position, var in enumerate(equation.outvars):
                ids[var], self._reads[var] = f"{result}.{position}", reads
        self.ids: dict[Key, str] = {key: identify(var) for key, var in self._outputs.items()}
        self._ids = ids

    def _keep(self, var: Atom, value: Array) -> str:
        """Store a copy of a constant, safe from the user's later changes, and return its fingerprint."""
        if not isinstance(value, jax.Array):
            value = np.asarray(value, dtype_of(var))
        name = _known_name(value) or fingerprint.of_array(value)
        with _data_lock, enable_x64(True):
            kept = _data.get(name)
            if kept is None:
                kept = _data[name] = jax.device_put(value.copy() if isinstance(value, np.ndarray) else value)
        self._constants[id(var)] = kept
        return name

    def _read_by(self, var: Atom) -> frozenset[str]:
        return frozenset() if isinstance(var, Literal) else self._reads.get(var, frozenset())

    def reads(self, key: Key) -> frozenset[str]:
        """The inputs needed to compute an output. A call or a loop counts as needing all of its operands."""
        return self._read_by(self._outputs[key])

    def depends_on(self, key: Key) -> frozenset[str]:
        """The inputs that can change an output. Unlike `reads`, this looks inside calls and loops."""
        return self._dependence[key]

    @cached_property
    def _dependence(self) -> dict[Key, frozenset[str]]:
        return self.follow(Dependence(), {name: frozenset([name]) for name in self.inputs})

    def follow(self, analysis: Analysis[Fact], inputs: Mapping[str, Fact]) -> dict[Key, Fact]:
        """The fact that an analysis finds about each output, given a fact about each of the `inputs`."""
        constants = [self._constants[id(var)] for var in self._body.constvars]
        facts = analysis.follow(self._body, [inputs[name] for name in self.inputs], constants)
        return dict(zip(self._outputs, facts, strict=True))

    @property
    def opaque(self) -> bool:
        """Whether some output depends on a step that cannot be inspected, such as a callback.

        Such an output gets a new id at every trace.
        """
        return any(name.startswith(fingerprint.UNREADABLE) for name in self.ids.values())

    @property
    def calls_python(self) -> bool:
        """Whether the function has a `pure_callback`."""
        return any(map(callbacks.calls_python, self._body.eqns))

    @property
    def cholesky_factors(self) -> dict[str, int]:
        """The size of each Cholesky factor that the function computes, by an id for that computation."""

        def sizes(equation: JaxprEqn) -> list[int]:
            if equation.primitive.name == "cholesky":
                return [shape_of(equation.outvars[0])[-1]]
            return [size for body in bodies(equation) for step in body.eqns for size in sizes(step)]

        return {self._ids[step.outvars[0]]: size for step in self._body.eqns for size in sizes(step)}

    def _marks(self, names: Collection[str]) -> Mark:
        def start(name: str) -> Mark:
            continuous = jnp.issubdtype(self.inputs[name].dtype, jnp.floating)
            return Mark.ASKED if name in names else Mark.OTHER if continuous else Mark.NONE

        marks = self.follow(Continuity(), {name: start(name) for name in self.inputs})
        return reduce(or_, marks.values(), Mark.NONE)

    def is_exact_in(self, names: Collection[str]) -> bool:
        """Whether no comparison, rounding or integer step depends only on the inputs `names` and constants.

        If `names` were plain numbers, Python or NumPy would do such a step in float64, and might get another
        result than the traced graph does.
        """
        return Mark.INEXACT not in self._marks(names)

    def is_smooth_in(self, names: Collection[str]) -> bool:
        """Whether the outputs have no jump, and no kink as in `abs`, as functions of the inputs `names`."""
        return Mark.ROUGH not in self._marks(names)

    @cached_property
    def overruns(self) -> "Graph | None":
        """A graph that checks this graph's constant indices, or None if there is no indexing to check.

        Each output says whether one index is out of bounds. Its key holds the shape of the indexed array.
        """

        def outputs(_: Arrays) -> Outputs:
            constants = [self._constants[id(var)] for var in self._body.constvars]
            checks = indices.overruns(self._body, constants, [None] * len(self.inputs))
            return {(str(at), str(shape)): past for at, (shape, past) in enumerate(checks)}

        return Graph(outputs, {}, self.x64) if indices.has_indexing(self._body) else None

    def keys(self, *roles: str) -> list[Key]:
        """The outputs that have one of `roles`."""
        return [key for key in self._outputs if key[0] in roles]

    def copied_input(self, key: Key) -> str | None:
        """The input that an output is a plain copy of, if any."""
        var = self._outputs[key]
        return None if isinstance(var, Literal) else self._names.get(var)

    def constant(self, key: Key) -> np.ndarray | None:
        """An output's value, if it takes no computing."""
        var = self._outputs[key]
        if isinstance(var, Literal):
            return np.asarray(var.val, self.shapes[key].dtype)
        return np.asarray(self._constants[id(var)]) if id(var) in self._constants else None

    def call(self, inputs: Arrays, keys: Iterable[Key]) -> Outputs:
        """Some outputs at one draw, in a way that JAX can trace and differentiate."""
        keys = tuple(keys)
        part = self.slice(keys)
        cast = {name: jnp.asarray(inputs[name], self.inputs[name].dtype) for name in part.inputs}
        return dict(zip(keys, part.function(part.constants, cast), strict=True))

    def slice(self, keys: tuple[Key, ...]) -> Slice:
        """The part of the graph that computes `keys`. Numbers that a setting may change become arguments."""
        if keys not in self._slices:
            self._slices.setdefault(keys, self._slice([self._outputs[key] for key in keys]))
        return self._slices[keys]

    def cut(self, key: Key, name: str) -> tuple[str, "Graph"]:
        """Split the computation of an output into the steps that read only the input `name`, and the rest.

        Returns an id for the rest, and a graph from `name` to the values that the rest takes from the first
        steps. Two outputs with the same id are equal wherever those values are equal.
        """
        at_cut: dict[Var, str] = {}
        after: dict[Var, str] = {}

        def identify(var: Atom) -> str:
            if isinstance(var, Literal):
                return fingerprint.of_literal(var)
            if self._read_by(var) == {name}:
                return at_cut.setdefault(var, f"cut {len(at_cut)}:{fingerprint.of_type(var)}")
            return after.get(var, self._ids[var])

        for equation, operation in self._steps([self._outputs[key]])[0]:
            if self._read_by(equation.outvars[0]) > {name}:
                result = fingerprint.digest(operation, *map(identify, equation.invars))
                after |= {var: f"{result}.{position}" for position, var in enumerate(equation.outvars)}
        formula, part = identify(self._outputs[key]), self._slice(list(at_cut))

        def outputs(inputs: Arrays) -> Outputs:
            return {("cut", str(at)): each for at, each in enumerate(part.function(part.constants, inputs))}

        return formula, Graph(outputs, {name: self.inputs[name]}, self.x64)

    def _steps(self, outputs: list[Atom]) -> tuple[list[tuple[JaxprEqn, str]], set[int]]:
        """The equations that `outputs` need, in order, and the Python `id`s of the variables needed.

        Each equation comes with the fingerprint of its operation.
        """
        needed, steps = {id(var) for var in outputs}, []
        for equation, operation in zip(self._body.eqns[::-1], self._operations[::-1], strict=True):
            if any(id(var) in needed for var in equation.outvars):
                needed.update(map(id, equation.invars))
                steps.append((equation, operation))
        return steps[::-1], needed

    def _slice(self, outputs: list[Atom]) -> Slice:
        steps, needed = self._steps(outputs)
        inputs = [var for var in self._body.invars if id(var) in needed]
        numbers = {var: f"{self._names[var]}:{fingerprint.of_type(var)}" for var in inputs}
        arguments: list[Var] = []
        constants: list[Array] = []
        structure: list[str] = []

        def use(var: Atom) -> Atom:
            """Note an operand in `structure`, and turn it into an argument if it is a constant."""
            if isinstance(var, Literal) and not _becomes_argument(var):
                structure.append(fingerprint.of_literal(var))
                return var
            if isinstance(var, Literal) or var not in numbers:
                if isinstance(var, Literal) and id(var) not in self._constants:
                    constants.append(np.asarray(var.val, dtype_of(var)))
                else:
                    constants.append(self._constants[id(var)])
                var = Var(var.aval) if isinstance(var, Literal) else var
                arguments.append(var)
                numbers[var] = f"constant {len(numbers)}:{fingerprint.of_type(var)}"
            structure.append(numbers[var])
            return var

        equations, size, work = [], 0, 0.0
        for equation, operation in steps:
            structure.append(operation)
            if _is_square(equation):
                structure.append("squared")
                equations.append(equation.replace(invars=[use(equation.invars[0]), equation.invars[1]]))
            else:
                equations.append(equation.replace(invars=[use(var) for var in equation.invars]))
            numbers |= {var: f"{len(numbers)}.{position}" for position, var in enumerate(equation.outvars)}
            if any(map(self._read_by, equation.invars)):
                size, work = np.add((size, work), cost(equation))
        results = [use(var) for var in outputs]
        unnamed = self._body.debug_info._replace(
            arg_names=("",) * len(arguments + inputs), result_paths=("",) * len(results)
        )
        body = type(self._body)([], arguments + inputs, results, equations, debug_info=unnamed)
        names = [self._names[var] for var in inputs]

        def function(constants: list[Array], values: Arrays) -> list[Array]:
            return jax.core.eval_jaxpr(body, [], *constants, *(values[name] for name in names))

        def inlined(constants: list[Array], values: Arrays) -> list[Array]:
            return apply_inlined(body, [*constants, *(values[name] for name in names)])

        part = Slice(
            function, inlined, fingerprint.digest(*structure), constants, names, int(size), float(work)
        )
        if any(callbacks.calls_python(step) and any(map(self._read_by, step.invars)) for step, _ in steps):
            whole = callbacks.with_batchable_gradient(function)
            return replace(part, function=whole, inlined=whole)
        return part
