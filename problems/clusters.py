"""Dask clusters that listen only on free ports of this machine."""

from contextlib import contextmanager

import distributed


@contextmanager
def loopback_client(workers, processes):
    """The client is not Dask's default one, so nothing can find it but through the argument."""
    options = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_port": 0, "silence_logs": 50}
    options |= {"protocol": "tcp://", "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    with (
        distributed.LocalCluster(
            n_workers=workers, threads_per_worker=1, processes=processes, **options
        ) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client
