"""Work on a Dask cluster. Each run goes to each worker once, and is traced and compiled there once."""

import io
import pickle
import threading
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager
from typing import Any

import jax

from bise_ppl._errors import BiseError
from bise_ppl._jaxpr.versions import enable_x64
from bise_ppl._model.settings import show
from bise_ppl._runs.run import Run

ATTEMPTS = 3
# On a worker: the objects that it has unpacked, by token. They hold caches, so tasks take turns.
_unpacked: dict[str, Any] = {}
_turn = threading.Lock()


def _unpack(token: str, parcels: Mapping[str, bytes]) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, inner: str) -> Any:
            return _unpack(inner, parcels)

    if token not in _unpacked:
        _unpacked[token] = Unpickler(io.BytesIO(parcels[token])).load()
    return _unpacked[token]


def _task(token: str, parcels: Mapping[str, bytes], x64: bool, call: bytes) -> bytes:
    import cloudpickle

    with _turn, enable_x64(x64):
        function, arguments = pickle.loads(call)
        return cloudpickle.dumps(function(_unpack(token, parcels), *arguments))


def _forget(tokens: list[str]) -> None:
    for token in tokens:
        _unpacked.pop(token, None)


class Workers:
    """The workers of a `dask.distributed.Client`."""

    def __init__(self, client: Any) -> None:
        self.client = client
        # By an object's id: the object, which keeps that id its own, its token, and the tokens it needs.
        self._known: dict[int, tuple[Any, str, list[str]]] = {}
        self._parcels: dict[str, Any] = {}

    def _send(self, value: Any) -> tuple[str, list[str]]:
        import cloudpickle

        send, token = self._send, f"bise-{uuid.uuid4().hex}"
        needs = [token]

        class Pickler(cloudpickle.Pickler):
            def persistent_id(self, inner: Any) -> str | None:
                if not isinstance(inner, Run) or inner is value:
                    return None
                needs.append(send(inner)[0])
                return needs[-1]

        if id(value) not in self._known:
            Pickler(stream := io.BytesIO()).dump(value)
            self._parcels[token] = self.client.scatter(stream.getvalue(), broadcast=True, hash=False)
            self._known[id(value)] = value, token, needs
        return self._known[id(value)][1:]

    def map(
        self, function: Callable[..., Any], shared: Any, tasks: Sequence[tuple[Any, ...]]
    ) -> Iterator[Any]:
        """`function(shared, *task)` for each task, in order."""
        import cloudpickle

        done, x64 = 0, bool(jax.config.read("jax_enable_x64"))
        for attempt in range(1, ATTEMPTS + 1):
            token, needs = self._send(shared)
            parcels = {name: self._parcels[name] for name in needs}
            calls = [cloudpickle.dumps((function, task)) for task in tasks[done:]]
            futures = [self.client.submit(_task, token, parcels, x64, call, pure=False) for call in calls]
            try:
                for future in futures:
                    yield pickle.loads(future.result())
                    done += 1
                return
            except CancelledError:
                # Dask reruns a dead worker's tasks, but cannot bring back data of which it had the last copy.
                self._known.clear()
                if attempt == ATTEMPTS:
                    raise

    def forget(self) -> None:
        """Free what the workers hold."""
        self.client.run(_forget, list(self._parcels), on_error="ignore")


@contextmanager
def workers_of(client: Any) -> Iterator[Workers | None]:
    """The workers of `client` for the length of one request, or None without a client."""
    if client is None:
        yield None
        return
    if not hasattr(client, "scatter"):
        raise BiseError(f"client must be a dask.distributed.Client, not {show(client)}.")
    workers = Workers(client)
    try:
        yield workers
    finally:
        workers.forget()
