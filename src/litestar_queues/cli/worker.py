"""``litestar queues worker``: a worker in a process of its own, inside the app's lifespan."""

import asyncio
import logging
import os
import pkgutil
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from typing import Protocol

import rich_click as click
from litestar import Litestar

from litestar_queues.cli.metrics import serve_metrics, turn_on_metrics
from litestar_queues.cli.running import current_app, environment, plain_errors, plugin_of, require_shared_store
from litestar_queues.cli.supervisor import Supervisor
from litestar_queues.service import QueueService
from litestar_queues.worker.worker import Worker

logger = logging.getLogger(__name__)

_TIME_TO_CLOSE = 1.0


class Stoppable(Protocol):
    async def run(self) -> None: ...
    def stop(self) -> None: ...


_MakeWorker = Callable[..., Stoppable]


@click.command()
@click.option("--queue", "-q", "queues", multiple=True, help="Serve only this queue. Repeat it, or use commas.")
@click.option("--concurrency", "-c", type=click.IntRange(1, 100_000), help="Jobs at a time in each process.")
@click.option("--processes", "-p", type=click.IntRange(1, 1000), help="Run this many, and restart any that dies.")
@click.option("--burst", is_flag=True, help="Exit once nothing is due.")
@click.option("--metrics-port", type=click.IntRange(1, 65_535), help="Serve Prometheus metrics on this port.")
@click.option("--metrics-host", default="127.0.0.1", show_default=True, help="The address of the metrics port.")
def worker(
    queues: Sequence[str],
    concurrency: int | None,
    processes: int | None,
    burst: bool,
    metrics_port: int | None,
    metrics_host: str,
) -> None:
    """Run jobs and schedules until SIGTERM or Ctrl-C."""
    names = [name for given in queues for name in given.split(",")]
    make_worker, app = partial(Worker, queues=names, concurrency=concurrency, burst=burst), current_app()
    service = plugin_of(app).service
    with plain_errors():
        config = make_worker(service).config
        if processes:
            asyncio.run(_check_store(service))
        with serve_metrics(service.config, metrics_host, metrics_port, of_children=bool(processes)) as on_exit:
            if processes is None:
                work(app, make_worker, lambda: None)
                return
            found = environment()
            in_child = partial(_work_in_child, found.app_path, found.is_app_factory, bool(metrics_port), make_worker)
            supervisor = Supervisor(
                in_child, processes, restart=not burst, grace=config.shutdown_grace, on_exit=on_exit
            )
            sys.exit(supervisor.run())


async def _check_store(service: QueueService) -> None:
    async with service:
        require_shared_store(service)


def _work_in_child(
    app_path: str, is_factory: bool, with_metrics: bool, make_worker: _MakeWorker, on_ready: Callable[[], None]
) -> None:
    found = pkgutil.resolve_name(app_path)
    try:
        with plain_errors():
            app = found() if is_factory else found
            if with_metrics:
                turn_on_metrics(plugin_of(app).config)
            work(app, make_worker, on_ready)
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)


def work(app: Litestar, make_worker: _MakeWorker, on_ready: Callable[[], None]) -> None:
    """Run ``make_worker(service, app=app)`` inside the app's lifespan, and stop it on SIGTERM or Ctrl-C."""
    runner = asyncio.Runner(loop_factory=pkgutil.resolve_name("uvloop:new_event_loop") if find_spec("uvloop") else None)
    exit_code = 1
    try:
        runner.run(_serve(app, make_worker, on_ready))
        exit_code = 0
    finally:
        # Closing the loop would wait for ever for an attempt that ignores cancellation. Its job has been handed back.
        deadline = threading.Timer(_TIME_TO_CLOSE, os._exit, [exit_code])
        deadline.start()
        runner.close()
        deadline.cancel()


async def _serve(app: Litestar, make_worker: _MakeWorker, on_ready: Callable[[], None]) -> None:
    plugin, loop = plugin_of(app), asyncio.get_running_loop()
    worker = make_worker(plugin.service, app=app)

    def stop(received: signal.Signals) -> None:
        logger.info("Stopping on %s.%s", received.name, " Ctrl-C again exits at once." * (received == signal.SIGINT))
        worker.stop()
        if received == signal.SIGINT:
            signal.signal(signal.SIGINT, signal.SIG_DFL)

    for each in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(each, stop, each)
    async with plugin.without_worker(app):
        on_ready()
        await worker.run()
