"""What is summarised under a target: the model's sites, or a user's function of a draw."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bise_ppl._errors import BiseError, unknown_name
from bise_ppl._model import coverage
from bise_ppl._model.compiled import evaluate
from bise_ppl._model.density import Draws
from bise_ppl._model.graph import Graph, Outputs
from bise_ppl._model.program import Program, explain
from bise_ppl._result.labels import legal

Function = Callable[[dict[str, Any]], Any]


def chosen(known: Sequence[str], var_names: str | Sequence[str] | None) -> list[str]:
    """The sites that `var_names` picks. A site under a `scope` answers to its name in a result too."""
    if var_names is None:
        return list(known)
    spellings = {legal(name): name for name in known} | {name: name for name in known}
    wanted = [var_names] if isinstance(var_names, str) else list(var_names)
    for name in wanted:
        if name not in spellings:
            raise unknown_name("site", name, known)
    return list(dict.fromkeys(spellings[name] for name in wanted))


@dataclass(frozen=True)
class Quantities:
    """The "value" outputs of `graph` called `names`. `used` is as in `coverage.used_values`."""

    graph: Graph
    names: list[str]
    used: Mapping[str, np.ndarray]

    def shape(self, name: str) -> tuple[int, ...]:
        """One quantity's shape."""
        return self.graph.shapes["value", name].shape

    def at(
        self, names: Sequence[str], draws: Draws, memory: float, inputs: Mapping[str, np.ndarray]
    ) -> dict[str, np.ndarray]:
        """Quantities `(draw, ...)` under one target, whose traced settings are `inputs`."""
        found = evaluate(self.graph, [("value", name) for name in names], draws, memory, inputs)
        values = {}
        for name in names:
            value = found["value", name]
            value = value if self.graph.reads(("value", name)).isdisjoint(inputs) else value[0]
            values[name] = np.where(self.used[name], value, np.nan) if name in self.used else value
        return values


def of_sites(program: Program, names: Sequence[str] | None) -> Quantities:
    """Those of `names` that the program has, or else all its latent and deterministic sites."""
    known = program.quantities
    return Quantities(
        program.graph,
        known if names is None else [n for n in names if n in known],
        coverage.used_values(program),
    )


def _named(result: Any) -> dict[str, Any]:
    if result is None:
        raise TypeError("it returned None")
    return (
        {str(name): value for name, value in result.items()}
        if isinstance(result, Mapping)
        else {"value": result}
    )


def _as_floats(result: Any, convert: Callable[..., Any], dtype: Any) -> Outputs:
    return {("value", name): convert(value, dtype) for name, value in _named(result).items()}


def of_function(
    program: Program, fn: Function, example: Draws, memory: float, inputs: Mapping[str, np.ndarray]
) -> Quantities:
    """What `fn` returns for a draw. One that JAX cannot trace is called draw by draw, on NumPy arrays."""
    graph, keys, names = program.graph, program.graph.keys("value"), []
    dtype = np.float64 if graph.x64 else np.float32

    def draw_of(values: dict[str, Any]) -> dict[str, Any]:
        return {key[1]: value for key, value in graph.call(values, keys).items()}

    def traced(values: dict[str, Any]) -> Outputs:
        outputs = _as_floats(fn(draw_of(values)), jnp.asarray, dtype)
        names[:] = [name for _, name in outputs]
        return outputs

    def on_host(draw: dict[str, Any]) -> Outputs:
        return _as_floats(
            fn({name: np.asarray(value)[()] for name, value in draw.items()}), np.asarray, dtype
        )

    try:
        return Quantities(Graph(traced, graph.inputs, graph.x64), names, {})
    except Exception:
        first = of_sites(program, None).at(program.quantities, example, memory, inputs)
    try:
        shapes = on_host({name: value[0] for name, value in first.items()})
    except KeyError as error:
        raise unknown_name("site", error.args[0], program.quantities) from error
    except Exception as error:
        reason = explain(error).removeprefix("the model ")
        raise BiseError(
            f"fn must take one draw, as a dict, and return numbers or a dict of them. It {reason}."
        ) from error

    def called(values: dict[str, Any]) -> Outputs:
        return _host_call(on_host, shapes, draw_of(values))

    return Quantities(Graph(called, graph.inputs, graph.x64), [name for _, name in shapes], {})


def _host_call(
    function: Callable[[dict[str, Any]], Outputs], example: Outputs, draw: dict[str, Any]
) -> Outputs:
    """`function(draw)` from inside compiled code. Values cross as bytes, since JAX's threads would narrow float64."""

    def raw(data: dict[str, Any]) -> Outputs:
        values = {
            name: np.asarray(data[name]).view(value.dtype).reshape(value.shape)
            for name, value in types.items()
        }
        return {
            key: value.reshape(-1).view(np.uint8).reshape(shapes[key].shape)
            for key, value in function(values).items()
        }

    types = {name: jax.typeof(value) for name, value in draw.items()}
    shapes = {
        key: jax.ShapeDtypeStruct((*value.shape, value.itemsize), np.uint8) for key, value in example.items()
    }
    data = {name: jnp.ravel(value).view(np.uint8) for name, value in draw.items()}
    found = jax.pure_callback(raw, shapes, data, vmap_method="sequential")
    return {key: jax.lax.bitcast_convert_type(value, example[key].dtype) for key, value in found.items()}
