"""``worker --metrics-port``: a worker has no web server, so it serves its metrics by itself."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from tempfile import TemporaryDirectory

from litestar_queues.cli.context import Failure
from litestar_queues.config.monitoring import MetricsConfig
from litestar_queues.config.queue import QueueConfig

_DIRECTORY_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"


def turn_on_metrics(config: QueueConfig) -> MetricsConfig:
    config.metrics = config.metrics or MetricsConfig()
    return config.metrics


@contextmanager
def serve_metrics(
    config: QueueConfig, host: str, port: int | None, *, of_children: bool
) -> Iterator[Callable[[int], None]]:
    """Serve this process's metrics, or the sum of its children's. Give the function to call when a child is gone."""
    if port is None:
        yield lambda pid: None
        return
    own_registry = turn_on_metrics(config).registry
    from prometheus_client import REGISTRY, CollectorRegistry, multiprocess, start_http_server

    with ExitStack() as cleanup:
        registry = own_registry or REGISTRY
        if of_children:
            if not os.environ.get(_DIRECTORY_VARIABLE):
                # Children see this before they import prometheus_client, and so keep their values in files there.
                os.environ[_DIRECTORY_VARIABLE] = cleanup.enter_context(TemporaryDirectory(prefix="litestar-queues-"))
                cleanup.callback(os.environ.pop, _DIRECTORY_VARIABLE)
            multiprocess.MultiProcessCollector(registry := CollectorRegistry())  # type: ignore[no-untyped-call]
        try:
            server, _ = start_http_server(port, host, registry)
        except OSError as error:
            raise Failure(
                f"Metrics cannot be served on {host}:{port}: {error}. Choose another --metrics-port or --metrics-host."
            ) from None
        cleanup.callback(server.server_close)
        cleanup.callback(server.shutdown)
        yield multiprocess.mark_process_dead
