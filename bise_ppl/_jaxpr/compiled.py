"""A graph's outputs at many draws, evaluated in batches that fit a memory budget."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import jaxpr_as_fun
from numpy.typing import DTypeLike

from bise_ppl._jaxpr import fingerprint, tracing
from bise_ppl._jaxpr.builds import Builds
from bise_ppl._jaxpr.graph import Graph, Key, Outputs, Slice
from bise_ppl._jaxpr.versions import enable_x64
from bise_ppl._types import Array, Arrays

T = TypeVar("T")

DEFAULT_MEMORY = 2e9
# Outputs with these roles come back summed over their elements, in float64.
SUMMED = ("term", "extra")

# The device sums only this many elements at a time, in the model's own precision, which loses about one
# digit. NumPy then adds those partial sums in float64.
_PARTIAL = 128
# The constants below set the sizes of batches and of the cache, and how much XLA optimises (see `builds.py`).
# They were set by timing `benchmarks`, and change an answer only by rounding.
# A CPU is fastest when a batch stays near its cache, so a batch there is limited to this many bytes.
_CPU_BATCH_BYTES = 2**27
_MOST_DRAWS, _MOST_TARGETS, _MOST_EXECUTABLES = 1024, 32, 256
# If a graph needs fewer bytes than this for one draw, the overhead of a call exceeds its work, so each batch
# takes more draws.
_TINY = 1024
# A compiled function is expected to be evaluated at about this many draws in its life, which is a few hundred
# passes over a run. The figure decides how much optimisation is worth its compilation time.
_LIKELY_DRAWS = 1e6
# Code that draws random numbers takes about this many times longer to compile than its work suggests, so it
# needs that much more work before it is optimised.
_SAMPLER_COMPILING = 100
_executables: OrderedDict[Hashable, Any] = OrderedDict()
_executables_lock = threading.Lock()


def cached(key: Hashable, build: Callable[[], T]) -> T:
    """The result of `build()`, cached under `key`. A full cache drops its least recently used entry."""
    with _executables_lock:
        if key in _executables:
            _executables.move_to_end(key)
            return _executables[key]
    # The lock is not held during `build`, because tracing may take a long time. If two threads build for the
    # same key, both get the result that was stored first.
    built = build()
    with _executables_lock:
        if len(_executables) >= _MOST_EXECUTABLES:
            _executables.popitem(last=False)
        return _executables.setdefault(key, built)


def call(function: Callable[..., Any], *arguments: Any, x64: bool) -> Any:
    """`jax.jit(function)(*arguments)`, traced at every call but compiled only where the trace is new.

    JAX's own cache is keyed on the function, and would go on using the old value of a global that it reads.
    """
    traced, shapes = tracing.trace(function, arguments, x64)
    executable = cached(fingerprint.of_body(traced), lambda: jax.jit(jaxpr_as_fun(traced)))
    with enable_x64(x64):
        return jax.tree.unflatten(jax.tree.structure(shapes), executable(*jax.tree.leaves(arguments)))


def partial_sums(values: Array) -> jax.Array:
    """The sums of `values` over consecutive chunks, each short enough to be summed accurately in float32."""
    flat = jnp.ravel(jnp.asarray(values) * 1.0)
    if len(flat) <= _PARTIAL:
        return flat.sum(keepdims=True)
    whole = len(flat) // _PARTIAL * _PARTIAL
    return jnp.append(flat[:whole].reshape(-1, _PARTIAL).sum(axis=1), flat[whole:].sum())


def batch_size(size: float, memory: float, most: int) -> int:
    """How many items of `size` bytes to take at once: a power of two, up to `most`."""
    room = min(memory / 4, _CPU_BATCH_BYTES) if jax.default_backend() == "cpu" else memory / 2
    return 2 ** int(np.log2(np.clip(room / max(size, 1), 1, most)))


def rows(values: np.ndarray, start: int, size: int, dtype: DTypeLike) -> np.ndarray:
    """`size` rows from `start`. A short last batch repeats its last row, so one compiled shape serves all."""
    batch = values[start : start + size]
    if len(batch) < size:
        padding = np.repeat(batch[-1:], size - len(batch), axis=0)
        batch = np.concatenate([batch, padding])
    return np.asarray(batch, dtype)


def _executable(
    part: Slice, summed: tuple[bool, ...], over_targets: bool
) -> Builds[Callable[..., list[jax.Array]]]:
    function = part.inlined

    def one(constants: list[Array], draw: Arrays, target: Arrays) -> list[jax.Array]:
        outputs = zip(function(constants, {**draw, **target}), summed, strict=True)
        return [partial_sums(output) if add else jnp.asarray(output) for output, add in outputs]

    over_draws = jax.vmap(one, (None, 0, None))
    return Builds(jax.vmap(over_draws, (None, None, 0)) if over_targets else over_draws)


class Compiled:
    """The outputs `keys` of a graph, compiled as a function of draws and of any traced `settings`."""

    def __init__(
        self,
        graph: Graph,
        keys: Iterable[Key],
        memory: float,
        *,
        settings: Iterable[str] = (),
        most_targets: int = _MOST_TARGETS,
    ) -> None:
        self._graph, self._keys = graph, tuple(keys)
        self._summed = tuple(key[0] in SUMMED for key in self._keys)
        part = graph.slice(self._keys)
        self._settings = tuple(name for name in part.inputs if name in settings)
        self._latents = [name for name in part.inputs if name not in settings]
        key = part.structure, self._summed, self._settings
        reads_key = any(graph.inputs[name].dtype == np.uint32 for name in part.inputs)
        builds = cached(key, lambda: _executable(part, self._summed, bool(self._settings)))
        work = part.work * _LIKELY_DRAWS / (_SAMPLER_COMPILING if reads_key else 1)
        self._compiled = builds.optimized if self._settings else builds.for_work(work)
        self._constants = part.constants
        self._targets = batch_size(part.size, memory, most_targets) if self._settings else 1
        self._draws = batch_size(
            part.size * self._targets, memory, _MOST_DRAWS * (4 if part.size < _TINY else 1)
        )

    def _rows(self, arrays: Mapping[str, np.ndarray], names: Iterable[str], start: int, size: int) -> Arrays:
        return {name: rows(arrays[name], start, size, self._graph.inputs[name].dtype) for name in names}

    def _batch(self, draws: Mapping[str, np.ndarray], start: int) -> Arrays:
        # vmap takes the batch's size from its arguments. So if the outputs read no latent site, a dummy array
        # supplies the size.
        return self._rows(draws, self._latents, start, self._draws) or {"": np.zeros(self._draws, bool)}

    def _added_up(self, outputs: list[jax.Array]) -> list[np.ndarray]:
        arrays = [np.asarray(output) if self._settings else np.asarray(output)[None] for output in outputs]
        pairs = zip(arrays, self._summed, strict=True)
        return [array.sum(axis=-1, dtype=float) if add else array for array, add in pairs]

    def __call__(
        self, draws: Mapping[str, np.ndarray], settings: Mapping[str, np.ndarray] | None = None
    ) -> Outputs:
        """Arrays `(draw, ...)`, or `(target, draw, ...)` if the outputs read traced settings."""
        settings = {name: (settings or {})[name] for name in self._settings}
        count = len(next(iter(draws.values())))
        targets = len(next(iter(settings.values()))) if settings else 1
        starts, firsts = range(0, count, self._draws), range(0, targets, self._targets)
        results: list[np.ndarray] = []
        with enable_x64(self._graph.x64), np.errstate(over="ignore", invalid="ignore"):
            for start in starts:
                batch = self._batch(draws, start)
                for first in firsts:
                    some = self._rows(settings, settings, first, self._targets)
                    outputs = self._added_up(self._compiled(self._constants, batch, some))
                    results = results or [np.empty((targets, count, *o.shape[2:]), o.dtype) for o in outputs]
                    for result, output in zip(results, outputs, strict=True):
                        corner = result[first : first + self._targets, start : start + self._draws]
                        corner[...] = output[: targets - first, : count - start]
        return dict(zip(self._keys, results if settings else [result[0] for result in results], strict=True))


def evaluate(
    graph: Graph,
    keys: Iterable[Key],
    draws: Mapping[str, np.ndarray],
    memory: float = DEFAULT_MEMORY,
    settings: Mapping[str, np.ndarray] | None = None,
) -> Outputs:
    """The outputs `keys` of a graph at every draw.

    `settings` holds each traced setting's value for every target. An output that reads one of them is
    `(target, draw, ...)`, and any other is `(draw, ...)`.
    """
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
    most_targets = 1 if all(len(values) == 1 for values in settings.values()) else _MOST_TARGETS
    for group in pending.values():
        results |= Compiled(graph, group, memory, settings=settings, most_targets=most_targets)(
            draws, settings
        )
    return results
