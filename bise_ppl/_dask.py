"""Work on a Dask cluster. Each run goes to each worker once, and is traced and compiled there once."""

import io
import pickle
import threading
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from typing import Any, TypeVar

import jax

from bise_ppl._errors import BiseError
from bise_ppl._jaxpr.versions import enable_x64
from bise_ppl._runs.run import Run

T = TypeVar("T")

# If a worker dies with the only copy of some data, the data and the unfinished tasks are sent again. This is
# the most attempts in all, and is a judgement.
ATTEMPTS = 3
# Seconds to wait for a worker when the cluster is not known to be starting any. An adaptive cluster decides
# every second whether to start workers.
PATIENCE = 15
# Each worker keeps the objects that it has unpickled, by token. Those objects hold caches, so a lock makes
# the worker's tasks run one at a time.
_unpickled: dict[str, object] = {}
_task_lock = threading.Lock()


def _unpickle(token: str, pickles: Mapping[str, bytes]) -> object:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, inner: str) -> object:
            return _unpickle(inner, pickles)

    if token not in _unpickled:
        _unpickled[token] = Unpickler(io.BytesIO(pickles[token])).load()
    return _unpickled[token]


def _task(token: str, pickles: Mapping[str, bytes], x64: bool, call: bytes) -> bytes:
    import cloudpickle

    with _task_lock, enable_x64(x64):
        function, arguments = pickle.loads(call)
        return cloudpickle.dumps(function(_unpickle(token, pickles), *arguments))


def _forget(tokens: list[str]) -> None:
    for token in tokens:
        _unpickled.pop(token, None)


class Workers:
    """The workers of a `dask.distributed.Client`."""

    def __init__(self, client: Any) -> None:
        self.client = client
        # For the id of each object that was sent, this holds the object (so that Python does not reuse its
        # id), its token, and the tokens that are needed to unpickle it.
        self._sent: dict[int, tuple[object, str, list[str]]] = {}
        self._pickles: dict[str, object] = {}

    def _wait_for_a_worker(self) -> None:
        """Wait until the cluster has a worker, since data can be sent only to a worker.

        An adaptive cluster starts a worker only when it has a task, so a trivial task is submitted.
        """
        # While this result is held, the cluster has a reason to keep its worker.
        self._first_task = self.client.submit(int, pure=False)
        while not self.client.nthreads():
            try:
                self._first_task.result(timeout=PATIENCE)
            except TimeoutError:
                if not self.client.nthreads() and not getattr(self.client.cluster, "plan", None):
                    raise BiseError(
                        f"No worker has joined the Dask cluster in {PATIENCE} s. Call cluster.scale(n) or "
                        "cluster.adapt(). If workers are on their way, call client.wait_for_workers(1) first."
                    ) from None

    def _send(self, value: object) -> tuple[str, list[str]]:
        """Put an object on the cluster, once. Returns its token, and every token needed to unpickle it.

        Each `Run` inside it is sent separately, so that objects which hold the same run share one copy of it.
        """
        import cloudpickle

        send, token = self._send, f"bise-{uuid.uuid4().hex}"
        needs = [token]

        class Pickler(cloudpickle.Pickler):
            def persistent_id(self, inner: object) -> str | None:
                if not isinstance(inner, Run) or inner is value:
                    return None
                needs.append(send(inner)[0])
                return needs[-1]

        if id(value) not in self._sent:
            stream = io.BytesIO()
            Pickler(stream).dump(value)
            self._wait_for_a_worker()
            # The data go to one worker, and the other workers fetch them as needed. A broadcast to all
            # workers could wait for ever on a worker that has died.
            self._pickles[token] = self.client.scatter(stream.getvalue(), hash=False)
            self._sent[id(value)] = value, token, needs
        return self._sent[id(value)][1:]

    def map(
        self, function: Callable[..., T], shared: object, tasks: Sequence[tuple[object, ...]]
    ) -> Iterator[T]:
        """`function(shared, *task)` for each task, in order."""
        import cloudpickle

        done, x64 = 0, bool(jax.config.read("jax_enable_x64"))
        for attempt in range(1, ATTEMPTS + 1):
            token, needs = self._send(shared)
            pickles = {name: self._pickles[name] for name in needs}
            calls = [cloudpickle.dumps((function, task)) for task in tasks[done:]]
            futures = [self.client.submit(_task, token, pickles, x64, call, pure=False) for call in calls]
            try:
                for future in futures:
                    yield pickle.loads(future.result())
                    done += 1
                return
            except CancelledError:
                # Dask reruns a dead worker's tasks, but cannot recover data that only that worker held. So
                # the record of what was sent is cleared, and the next attempt sends the data again.
                self._sent.clear()
                if attempt == ATTEMPTS:
                    raise
            finally:
                # After an error or an interrupt, the workers must not go on with the rest.
                self.client.cancel(futures)

    def forget(self) -> None:
        """Free what the workers hold."""
        if self._pickles:
            self.client.run(_forget, list(self._pickles), on_error="ignore")
