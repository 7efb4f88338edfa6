"""Work on a Dask cluster."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any


class Workers:
    """A `dask.distributed.Client`."""

    def __init__(self, client: Any) -> None:
        self.client = client

    def map(
        self, function: Callable[..., Any], shared: Any, tasks: Sequence[tuple[Any, ...]]
    ) -> Iterator[Any]:
        """`function(shared, *task)` for each task, in order."""
        sent = self.client.scatter(shared, broadcast=True, hash=False)
        yield from self.client.gather(
            [self.client.submit(function, sent, *task, pure=False) for task in tasks]
        )
