"""A traced function's equations as NumPy calls on numbered slots, each with the time that it should take."""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Var

from bise_ppl._jaxpr import equations
from bise_ppl._jaxpr.interpreter import axes, control, elementwise, indexing, matrices
from bise_ppl._jaxpr.interpreter.elementwise import Function

# In seconds, as measured on the models of the transport benchmark: one call of NumPy, one of JAX, each
# element of an addition, each pass along a last axis, and each matrix of a stack.
_CALL, _JAX_CALL, _ELEMENT, _ROW, _MATRIX = 1.5e-6, 5e-5, 2.5e-10, 1e-8, 1e-7
# What XLA takes to compile any function, and each equation in it.
COMPILING, COMPILING_EQUATION = 0.02, 2e-3

# Filling an array of fewer elements than this is quicker than making a view.
_FEW = 2000

_TYPES = {np.dtype(code) for code in "?bBhHiIlLqQfd"}
# These give their inputs back, unless they change the type.
_COPIES = ("convert_element_type", "copy", "device_put", "optimization_barrier", "stop_gradient")
_VIEWS = ("reshape", "rev", "slice", "split", "squeeze", "transpose", "unstack")
# Parameters that say how or where to compute, and not what. `scan_arguments` reads the last four.
_HINTS = (
    *(
        "accuracy",
        "precision",
        "weak_type",
        "sharding",
        "out_sharding",
        "unique_indices",
        "indices_are_sorted",
    ),
    *("unroll", "linear", "_split_transpose", "num_consts", "num_carry", "ft_in", "ft_out"),
)


class Value(NamedTuple):
    """Where an array is kept, and whether it is the same in every call.

    Broadcasts are put off until a step needs them, so its `shape` may be smaller than the trace's.
    """

    slot: int
    shape: tuple[int, ...]
    fixed: bool


class Cost(NamedTuple):
    """In seconds: each call, what is done once before the first, and what XLA would take to compile it."""

    running: float = 0.0
    starting: float = 0.0
    compiling: float = 0.0


class Step(NamedTuple):
    """`function` of the slots `inputs` gives `output`."""

    function: Function
    inputs: tuple[int, ...]
    output: Value
    cost: Cost


def _by_rule(rules: dict[str, Any], equation: Any, *arguments: Any) -> Any:
    """What an equation's rule makes of it, or None if no rule knows its types and its parameters."""
    rule, variables = rules.get(equation.primitive.name), (*equation.invars, *equation.outvars)
    if rule is None or any(var.aval.dtype not in _TYPES for var in variables):
        return None
    params = {key: value for key, value in equation.params.items() if value is not None and key not in _HINTS}
    try:
        return rule(equation, *arguments, **params)
    except TypeError:
        return None


def _rows(shape: Sequence[int]) -> int:
    return math.prod([size for size in shape if size > 1][:-1])


def _seconds_along_axes(equation: Any) -> float:
    """About how long a rule of `axes` takes."""
    name, shapes = equation.primitive.name, [var.aval.shape for var in (*equation.invars, *equation.outvars)]
    if name in _VIEWS:
        return 2 * _CALL
    work = sum(map(math.prod, shapes)) * (10 if name.startswith(("cum", "arg")) else 1)
    if name == "dot_general":
        batch = equation.params["dimension_numbers"][1][0]
        loops = _MATRIX * math.prod(shapes[0][axis] for axis in batch)
    elif name == "reduce_sum":
        loops = _ROW * _rows(shapes[0]) / 4
    else:
        loops = _ROW * max(map(_rows, shapes))
    return 2 * _CALL + loops + _ELEMENT * (work + equations.cost(equation)[1] / 4)


def _by_jax(equation: Any) -> tuple[Function, Cost]:
    compiled = jax.jit(lambda *values: equations.apply(equation, values))

    def function(*values: Any) -> Any:
        results = list(map(np.asarray, compiled(*values)))
        return results if equation.primitive.multiple_results else results[0]

    count = 1 + sum(len(list(equations.flattened(body))) for body in equations.bodies(equation))
    running, compiling = _ELEMENT * equations.cost(equation)[1], COMPILING_EQUATION * count
    # Nothing says how long a `while` runs, and it may be most of what there is to compile.
    running = math.inf if equation.primitive.name == "while" else running
    return function, Cost(_JAX_CALL + running, 2 * COMPILING + compiling, COMPILING + compiling)


class Planner:
    """Makes `steps`. Calls are inlined, and an equation that repeats an earlier one shares its results.

    `routine_of(body, fixed)` plans the body of a loop or a branch, as `Routine` does.
    """

    def __init__(self, routine_of: Callable[[Any, Sequence[bool]], Any]) -> None:
        self.slots: list[Any] = []
        self.steps: list[Step] = []
        self._routine_of, self._known = routine_of, dict[Hashable, Any]()

    def new(self, shape: tuple[int, ...], fixed: bool, held: Any = None) -> Value:
        """A slot of its own, for an input or a constant."""
        self.slots.append(held)
        return Value(len(self.slots) - 1, shape, fixed)

    def whole(self, value: Value, var: Any) -> Value:
        """`value` in the shape that the trace gives it."""
        if value.shape == (shape := var.aval.shape):
            return value
        expand = partial(np.full, shape) if math.prod(shape) < _FEW else partial(np.broadcast_to, shape=shape)
        return self._once((value.slot, shape), lambda: self._add(expand, [value], shape, Cost(2 * _CALL)))

    def call(self, closed: Any, inputs: Sequence[Value]) -> list[Value]:
        """The results of a traced function."""
        body = getattr(closed, "jaxpr", closed)
        values = dict(zip(body.invars, inputs, strict=True))
        for var, constant in zip(body.constvars, getattr(closed, "consts", ()), strict=True):
            values[var] = self._constant(constant, var.aval.dtype)

        def read(var: Any) -> Value:
            return values[var] if isinstance(var, Var) else self._constant(var.val, var.aval.dtype)

        for equation in body.eqns:
            results = self._equation(equation, list(map(read, equation.invars)))
            values.update(zip(equation.outvars, results, strict=True))
        return list(map(read, body.outvars))

    def _once(self, key: Hashable, make: Callable[[], Any]) -> Any:
        if key not in self._known:
            self._known[key] = make()
        return self._known[key]

    def _constant(self, value: Any, dtype: Any) -> Value:
        array = np.asarray(value, dtype)
        if array.ndim:
            return self.new(array.shape, True, array)
        return self._once((dtype, array.tobytes()), lambda: self.new((), True, array))

    def _add(self, function: Function, inputs: Sequence[Value], shape: tuple[int, ...], cost: Cost) -> Value:
        output = self.new(shape, all(value.fixed for value in inputs))
        self.steps.append(Step(function, tuple(value.slot for value in inputs), output, cost))
        return output

    def _equation(self, equation: Any, inputs: list[Value]) -> list[Value]:
        name, params = equation.primitive.name, equation.params
        if name in equations.CALLS:
            return self.call(equations.bodies(equation)[0], inputs)
        if name in ("empty", "empty2"):
            return [self._constant(0, params["dtype"])]
        pairs = zip(equation.invars, equation.outvars, strict=False)
        if name in _COPIES and all(given.aval.dtype == made.aval.dtype for given, made in pairs):
            return inputs
        shapes = tuple(var.aval.shape for var in equation.invars)
        key = equation.primitive, tuple(params.items()), tuple(inputs), shapes
        return self._once(key, lambda: self._lazily(equation, inputs) or self._in_full(equation, inputs))

    def _lazily(self, equation: Any, inputs: list[Value]) -> list[Value] | None:
        """The result of an equation that does not need its inputs' broadcasts."""
        name, params = equation.primitive.name, equation.params
        if name == "broadcast_in_dim" and not inputs[0].shape:
            return inputs
        if name == "broadcast_in_dim" and np.all(np.diff(params["broadcast_dimensions"]) > 0):
            sizes = dict(zip(params["broadcast_dimensions"], inputs[0].shape, strict=True))
            shape = tuple(sizes.get(axis, 1) for axis in range(len(params["shape"])))
            return [self._add(lambda x: x.reshape(shape), inputs, shape, Cost(_CALL))]
        if function := _by_rule(elementwise.RULES, equation):
            shape = np.broadcast_shapes(*(value.shape for value in inputs))
            running = _CALL + math.prod(shape) * _ELEMENT * elementwise.SLOWER.get(name, 1)
            running += _ROW * _rows(shape) * any(value.shape not in ((), shape) for value in inputs)
            return [self._add(function, inputs, shape, Cost(running, 0.0, COMPILING_EQUATION))]
        return None

    def _in_full(self, equation: Any, inputs: list[Value]) -> list[Value]:
        inputs = list(map(self.whole, inputs, equation.invars))
        elements, bodies = sum(var.aval.size for var in (*equation.invars, *equation.outvars)), list[Value]()

        def plan(body: Any, constants: slice) -> float:
            routine = self._routine_of(body, [value.fixed for value in inputs[constants]])
            fixed = [value for value in inputs[constants] if value.fixed]
            bodies.append(self._add(routine.given, fixed, (), routine.cost._replace(running=0.0)))
            return float(routine.cost.running)

        if function := _by_rule(axes.RULES, equation):
            cost = Cost(_seconds_along_axes(equation), 0.0, COMPILING_EQUATION)
        elif function := _by_rule(indexing.RULES, equation):
            cost = Cost(15 * _CALL + 10 * _ELEMENT * elements, 0.0, COMPILING_EQUATION)
        elif located := _by_rule(indexing.LOCATED_RULES, equation):
            function, cost = located[1], Cost(2 * _CALL + 5 * _ELEMENT * elements, 0.0, COMPILING_EQUATION)
            inputs[1] = self._add(located[0], inputs[1:2], (), Cost(13 * _CALL + 5 * _ELEMENT * elements))
        elif function := _by_rule(matrices.RULES, equation):
            count = math.prod(equation.outvars[0].aval.shape[:-2])
            cost = Cost(2 * _CALL * count + _ELEMENT * equations.cost(equation)[1], 0.0, 2 * COMPILING)
        elif timed := _by_rule(control.RULES, equation, plan):
            function, cost, inputs = timed[0], Cost(timed[1], 0.0, COMPILING), bodies + inputs
        else:
            function, cost = _by_jax(equation)
        shapes = [var.aval.shape for var in equation.outvars]
        if not equation.primitive.multiple_results:
            return [self._add(function, inputs, shapes[0], cost)]
        results = self._add(function, inputs, (), cost)
        return [self._add(itemgetter(at), [results], shape, Cost(_CALL)) for at, shape in enumerate(shapes)]
