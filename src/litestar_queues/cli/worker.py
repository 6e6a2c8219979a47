"""``litestar queues worker``: a worker in a process of its own, inside the app's lifespan."""

import asyncio
import faulthandler
import logging
import multiprocessing
import os
import pkgutil
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from importlib.util import find_spec
from typing import Protocol

import rich_click as click
from litestar import Litestar

from litestar_queues.cli.context import current_app, environment, plain_errors, plugin_of, require_shared_store
from litestar_queues.cli.metrics import serve_metrics, turn_on_metrics
from litestar_queues.service import QueueService
from litestar_queues.worker.signals import STOP_SIGNALS, StopSignals
from litestar_queues.worker.supervisor import Supervisor
from litestar_queues.worker.worker import Worker

logger = logging.getLogger(__name__)

_TIME_TO_CLOSE = 1.0
# A worker takes this long at most, past its grace, to give up on a store that is out of reach.
_TIME_PAST_GRACE = 4.0
_STDERR = 2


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
    process, exit_code = _WorkerProcess(app, make_worker), 1
    try:
        runner.run(process.serve(on_ready))
        exit_code = 0
    finally:
        # Closing the loop would wait for ever for an attempt that ignores cancellation. Its job has been handed back.
        deadline = _exit_soon(exit_code, lambda: True)
        if process.is_stopping:
            for child in multiprocessing.active_children():
                child.kill()
        runner.close()
        deadline.cancel()
        if process.is_stopping:  # Python would wait for the threads that tasks have started.
            _exit_soon(exit_code, _has_lingering_threads)


def _exit_soon(code: int, is_stuck: Callable[[], bool]) -> threading.Timer:
    timer = threading.Timer(_TIME_TO_CLOSE, lambda: is_stuck() and os._exit(code))
    timer.daemon = True
    timer.start()
    return timer


def _has_lingering_threads() -> bool:
    return any(not each.daemon and each is not threading.main_thread() for each in threading.enumerate())


class _WorkerProcess:
    def __init__(self, app: Litestar, make_worker: _MakeWorker) -> None:
        self.is_stopping = False
        self._is_working = True
        self._app = app
        self._plugin = plugin_of(app)
        self._worker = make_worker(self._plugin.service, app=app)
        self._grace = self._plugin.config.worker.shutdown_grace
        self._starting: asyncio.Task[None] | None = None

    async def serve(self, on_ready: Callable[[], None]) -> None:
        self._loop, self._starting = asyncio.get_running_loop(), asyncio.current_task()
        for each in STOP_SIGNALS:  # With these, a signal wakes the loop.
            self._loop.add_signal_handler(each, lambda: None)
        with ExitStack() as listening:
            listening.enter_context(StopSignals(self._on_signal, holds=False))
            try:
                async with self._plugin.without_worker(self._app):
                    self._starting = None
                    listening.enter_context(StopSignals(self._on_signal))
                    on_ready()
                    try:
                        await self._worker.run()
                    finally:
                        self._is_working = False
                        faulthandler.cancel_dump_traceback_later()
            except asyncio.CancelledError:
                if not self.is_stopping:
                    raise

    def _on_signal(self, received: signal.Signals) -> None:
        if received == signal.SIGINT:
            signal.signal(signal.SIGINT, signal.SIG_DFL)
        if not self.is_stopping and self._is_working:
            self.is_stopping = True
            # This needs neither the loop nor the GIL, and shows which code would not stop.
            faulthandler.dump_traceback_later(self._grace + _TIME_PAST_GRACE, exit=True, file=_STDERR)
            self._loop.call_soon_threadsafe(self._stop, received)

    def _stop(self, received: signal.Signals) -> None:
        logger.info("Stopping on %s.%s", received.name, " Ctrl-C again exits at once." * (received == signal.SIGINT))
        self._worker.stop()
        if self._starting:
            self._starting.cancel()
