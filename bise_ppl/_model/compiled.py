"""A graph's outputs at many draws, compiled once and evaluated in batches that fit a memory budget."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bise_ppl._model.graph import Graph, Key, Outputs, Slice

DEFAULT_MEMORY = 2e9
# Outputs with these roles are log densities, element by element. They are summed in float64.
SUMMED = ("term", "extra")

# A CPU is fastest when a batch stays near its cache, however much memory there is.
_CPU_BATCH_BYTES = 2**27
_MOST_DRAWS, _MOST_TARGETS, _MOST_EXECUTABLES = 1024, 32, 256
_executables: OrderedDict[tuple[Any, ...], Callable[..., Any]] = OrderedDict()


def _executable(part: Slice, summed: tuple[bool, ...], settings: tuple[str, ...]) -> Callable[..., Any]:
    def one(constants: list[Any], draw: dict[str, Any], target: dict[str, Any]) -> list[Any]:
        outputs = part.function(constants, draw | target)
        return [
            jnp.sum(out, dtype=jnp.float64) if add else jnp.asarray(out)
            for out, add in zip(outputs, summed, strict=True)
        ]

    key = (part.structure, summed, settings)
    if key not in _executables:
        over_draws = jax.vmap(one, (None, 0, None))
        _executables[key] = jax.jit(jax.vmap(over_draws, (None, None, 0)) if settings else over_draws)
        if len(_executables) > _MOST_EXECUTABLES:
            _executables.popitem(last=False)
    _executables.move_to_end(key)
    return _executables[key]


def _power_of_two(limit: float) -> int:
    return 2 ** int(np.log2(max(limit, 1)))


def _padded(values: np.ndarray, start: int, size: int, dtype: Any) -> np.ndarray:
    """`size` rows from `start`. A short last batch repeats its last row, so one compiled shape serves all."""
    rows = values[start : start + size]
    if len(rows) < size:
        rows = np.concatenate([rows, np.repeat(rows[-1:], size - len(rows), axis=0)])
    with np.errstate(over="ignore"):
        return np.asarray(rows, dtype)


class Compiled:
    """Some outputs of a graph as a function of draws and, if it reads any of them, of traced `settings`."""

    def __init__(
        self,
        graph: Graph,
        keys: Iterable[Key],
        memory: float,
        *,
        settings: Iterable[str] = (),
        most_draws: int = _MOST_DRAWS,
        most_targets: int = _MOST_TARGETS,
    ) -> None:
        self._graph, self._keys = graph, tuple(keys)
        part = graph.slice(self._keys)
        self._settings = tuple(name for name in part.inputs if name in settings)
        self._latents = [name for name in part.inputs if name not in settings]
        self._function = _executable(part, tuple(key[0] in SUMMED for key in self._keys), self._settings)
        with jax.enable_x64(True):
            self._constants = jax.device_put(part.constants)
        room = min(memory / 4, _CPU_BATCH_BYTES) if jax.default_backend() == "cpu" else memory / 2
        cells = room / max(part.size, 1)
        self._targets = _power_of_two(min(cells, most_targets)) if self._settings else 1
        self._draws = _power_of_two(min(cells / self._targets, most_draws))

    def __call__(
        self, draws: Mapping[str, np.ndarray], settings: Mapping[str, np.ndarray] | None = None
    ) -> Outputs:
        """Arrays `(draw, ...)`, or `(target, draw, ...)` if the outputs read traced settings."""
        settings = {name: (settings or {})[name] for name in self._settings}
        count = len(next(iter(draws.values())))
        targets = len(next(iter(settings.values()))) if settings else 1
        inputs = self._graph.inputs
        results: list[np.ndarray] = []
        with jax.enable_x64(True):
            for start in range(0, count, self._draws):
                batch = {
                    name: _padded(draws[name], start, self._draws, inputs[name].dtype)
                    for name in self._latents
                }
                # vmap takes the batch's size from its arguments, and outputs may read no latent site at all.
                batch = batch or {"": np.zeros(self._draws, bool)}
                for first in range(0, targets, self._targets):
                    block = {
                        name: _padded(row, first, self._targets, inputs[name].dtype)
                        for name, row in settings.items()
                    }
                    outputs = [np.asarray(out) for out in self._function(self._constants, batch, block)]
                    outputs = outputs if settings else [out[None] for out in outputs]
                    results = results or [
                        np.empty((targets, count, *out.shape[2:]), out.dtype) for out in outputs
                    ]
                    for result, out in zip(results, outputs, strict=True):
                        result[first : first + self._targets, start : start + self._draws] = out[
                            : targets - first, : count - start
                        ]
        return {
            key: result if settings else result[0] for key, result in zip(self._keys, results, strict=True)
        }


def evaluate(
    graph: Graph,
    keys: Iterable[Key],
    draws: Mapping[str, np.ndarray],
    memory: float = DEFAULT_MEMORY,
    settings: Mapping[str, np.ndarray] | None = None,
) -> Outputs:
    """`keys` at every draw. Those that read traced `settings` are `(target, draw, ...)`, the rest `(draw, ...)`."""
    settings, count = settings or {}, len(next(iter(draws.values())))
    results: Outputs = {}
    pending: dict[bool, list[Key]] = {}
    for key in keys:
        copied, constant = graph.copied_input(key), graph.constant(key)
        if key[0] not in SUMMED and copied is not None and copied in draws:
            results[key] = draws[copied]
        elif key[0] not in SUMMED and constant is not None:
            results[key] = np.broadcast_to(constant, (count, *constant.shape))
        else:
            pending.setdefault(graph.reads(key).isdisjoint(settings), []).append(key)
    alone = all(len(values) == 1 for values in settings.values())
    for group in pending.values():
        compiled = Compiled(
            graph, group, memory, settings=settings, most_targets=1 if alone else _MOST_TARGETS
        )
        results |= compiled(draws, settings)
    return results
