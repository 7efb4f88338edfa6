"""What is summarised under a target: the model's sites, or a user's function of a draw."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bise_ppl._errors import BiseError, first_line, unknown_name
from bise_ppl._jaxpr.compiled import evaluate
from bise_ppl._jaxpr.graph import Graph, Outputs
from bise_ppl._model import coverage, elements
from bise_ppl._model.density import Draws
from bise_ppl._model.program import Program
from bise_ppl._result.labels import legal
from bise_ppl._targets.change import as_names
from bise_ppl._types import Array, Arrays, Shape

Function = Callable[[dict[str, Any]], Any]


def chosen(known: Sequence[str], var_names: str | Sequence[str] | None) -> list[str]:
    """The sites among `known` that `var_names` picks, or all of them for None.

    A site "a/b" may be spelt "a.b", as in a result. An element such as "theta[0]" picks its whole site.
    """
    if var_names is None:
        return list(known)
    spellings = {legal(name): name for name in known} | {name: name for name in known}
    given = as_names(var_names, "var_names")
    wanted = [name if name in spellings else elements.whole(str(name)) for name in given]
    for name in wanted:
        if name not in spellings:
            raise unknown_name("site", name, known)
    return list(dict.fromkeys(spellings[name] for name in wanted))


@dataclass(frozen=True)
class Quantities:
    """The quantities `names`, which are "value" outputs of `graph`.

    Some sites have elements that the model never uses, such as the placeholders of an imputed site. For those
    sites, `used` marks the other elements, and the unused ones are reported as NaN. `errors` collects what a
    user's function raises inside compiled code.
    """

    graph: Graph
    names: list[str]
    used: Mapping[str, np.ndarray]
    errors: list[Exception] = field(default_factory=list)
    notes: tuple[str, ...] = ()

    @property
    def shapes(self) -> dict[str, Shape]:
        """Each quantity's shape."""
        return {name: self.graph.shapes["value", name].shape for name in self.names}

    def filled(self) -> "Quantities":
        """The quantities that have at least one element."""
        return replace(self, names=[name for name, shape in self.shapes.items() if math.prod(shape)])

    def at(
        self, names: Sequence[str], draws: Draws, memory: float, inputs: Mapping[str, np.ndarray]
    ) -> dict[str, np.ndarray]:
        """Quantities `(draw, ...)` under one target, whose traced settings are `inputs`."""
        arrays = evaluate(self.graph, [("value", name) for name in names], draws, memory, inputs)
        if self.errors:
            # The stored errors are cleared, because the probe calls the function far from the draws and
            # carries on if it raises there. A later call must not see that old error.
            error = self.errors[0]
            self.errors.clear()
            raise _refusal(error) from error
        values = {}
        for name in names:
            value = arrays["value", name]
            value = value if self.graph.reads(("value", name)).isdisjoint(inputs) else value[0]
            values[name] = np.where(self.used[name], value, np.nan) if name in self.used else value
        return values


def of_sites(program: Program, names: Sequence[str] | None) -> Quantities:
    """The program's latent and deterministic sites that are among `names`, or all of them for None."""
    known = program.quantities
    return Quantities(
        program.graph,
        known if names is None else [n for n in names if n in known],
        coverage.used_values(program),
    )


def _refusal(error: Exception) -> BiseError:
    if isinstance(error, BiseError):
        return error
    advice = "fn must take one draw, as a dict, and return numbers or a dict of them."
    return BiseError(f"{advice} {first_line(error, 'It')}.")


class _Draw(dict[str, Any]):
    """One draw. A site under a `scope`, such as "a/b", can also be read as "a.b", its name in a result."""

    def __missing__(self, name: str) -> Any:
        return self[chosen(list(self), [name])[0]]


def _as_floats(result: object, convert: Callable[..., Array], dtype: type) -> Outputs:
    """What the user's function returned, as arrays of floats by name."""
    named = result if isinstance(result, Mapping) else {"value": result}
    if not named or any(value is None for value in named.values()):
        raise TypeError("nothing was returned")
    arrays = {("value", str(name)): convert(value) for name, value in named.items()}
    if any(value.dtype.kind in "cOSU" for value in arrays.values()):
        raise TypeError("what was returned is not real numbers")
    return {key: value.astype(dtype) for key, value in arrays.items()}


def _values(program: Program, inputs: Arrays) -> Arrays:
    arrays = program.graph.call(inputs, program.graph.keys("value"))
    return {name: arrays["value", name] for name in program.quantities}


def _traced(program: Program, fn: Function) -> Quantities | None:
    """`fn` as a graph, or None if JAX cannot trace it or two traces of it differ."""
    graph = program.graph
    names: list[str] = []

    def trace() -> Graph:
        def outputs(inputs: Arrays) -> Outputs:
            arrays = _as_floats(fn(_Draw(_values(program, inputs))), jnp.asarray, float)
            names[:] = [name for _, name in arrays]
            return arrays

        return Graph(outputs, graph.inputs, graph.x64)

    try:
        first, second = trace(), trace()
    except Exception:
        return None
    # If the two traces differ, `fn` may be drawing from NumPy's random generators. Tracing would freeze those
    # numbers as constants, so the graph is not used.
    return Quantities(first, names, {}) if first.ids == second.ids else None


def of_function(
    program: Program, fn: Function, example: Draws, memory: float, inputs: Mapping[str, np.ndarray]
) -> Quantities:
    """The quantities that `fn` returns. If JAX cannot trace `fn`, it is called draw by draw, on NumPy arrays.

    It is then first called on the draw `example`, to learn the shapes that it returns.
    """
    if (traced := _traced(program, fn)) is not None:
        return traced
    graph = program.graph
    errors: list[Exception] = []

    def on_host(draw: Arrays) -> Outputs:
        result = fn(_Draw({name: np.array(value)[()] for name, value in draw.items()}))
        return _as_floats(result, np.asarray, np.float64 if graph.x64 else np.float32)

    first = of_sites(program, None).at(program.quantities, example, memory, inputs)
    try:
        like = on_host({name: value[0] for name, value in first.items()})
    except Exception as error:
        raise _refusal(error) from error

    def guarded(draw: Arrays) -> Outputs:
        # An error cannot pass through compiled code, so it is stored, and `Quantities.at` raises it.
        try:
            arrays = like if errors else on_host(draw)
            if {key: arrays[key].shape for key in arrays} != {key: like[key].shape for key in like}:
                raise TypeError("the keys or shapes returned differ from draw to draw")
        except Exception as error:
            errors.append(error)
        return like if errors else arrays

    def outputs(inputs: Arrays) -> Outputs:
        return _host_call(guarded, like, _values(program, inputs))

    note = "JAX cannot trace fn, so it was called draw by draw, which is slower"
    return Quantities(
        Graph(outputs, graph.inputs, graph.x64), [name for _, name in like], {}, errors, (note,)
    )


def _host_call(function: Callable[[Arrays], Outputs], example: Outputs, draw: Arrays) -> Outputs:
    """Call the Python `function(draw)` from compiled code. `example` has the shapes of what it returns.

    Values are passed as bytes, because JAX's callback threads would narrow float64 to float32. One callback
    handles a whole batch of draws, because a callback costs far more than most functions do.
    """

    def on_bytes(data: Arrays) -> Outputs:
        batch = next(iter(data.values())).shape[:-1]
        count = math.prod(batch)
        draws = {
            name: np.ascontiguousarray(data[name]).view(each.dtype).reshape(count, *each.shape)
            for name, each in types.items()
        }
        results = [function({name: values[at] for name, values in draws.items()}) for at in range(count)]
        stacks = {key: np.array([result[key] for result in results]) for key in shapes}
        return {key: stacks[key].view(np.uint8).reshape(batch + shapes[key].shape) for key in shapes}

    types = {name: jax.typeof(value) for name, value in draw.items()}
    shapes = {
        key: jax.ShapeDtypeStruct((*value.shape, value.itemsize), np.uint8) for key, value in example.items()
    }
    data = {name: jnp.ravel(value).view(np.uint8) for name, value in draw.items()}
    arrays = jax.pure_callback(on_bytes, shapes, data, vmap_method="broadcast_all")
    return {key: jax.lax.bitcast_convert_type(value, example[key].dtype) for key, value in arrays.items()}
