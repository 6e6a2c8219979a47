"""The life of a worker process: the app starts, the worker runs until a signal or its own end, and the app stops."""

import asyncio
import gc
import logging
import pkgutil
import signal
from collections.abc import Callable
from contextlib import ExitStack
from importlib.util import find_spec
from typing import Protocol

from litestar import Litestar

from litestar_queues.cli import exits
from litestar_queues.cli.context import plugin_of
from litestar_queues.worker.signals import STOP_SIGNALS, StopSignals

logger = logging.getLogger(__name__)

# A worker takes this long at most, past its grace, to give up on a store that is out of reach.
_TIME_TO_GIVE_UP = 4.0


class Stoppable(Protocol):
    async def run(self) -> None: ...
    def stop(self) -> None: ...


class WorkerProcess:
    """Runs a worker inside the app's lifespan, and stops it on SIGTERM or Ctrl-C."""

    def __init__(self, app: Litestar, worker: Stoppable, on_started: Callable[[], None] = lambda: None) -> None:
        self._app = app
        self._plugin = plugin_of(app)
        self._worker = worker
        self._on_started = on_started
        new_loop = pkgutil.resolve_name("uvloop:new_event_loop") if find_spec("uvloop") else None
        self._runner = asyncio.Runner(loop_factory=new_loop)
        self._start_up: asyncio.Task[None] | None = None
        self._is_signalled = self._has_ended = False

    def run(self) -> None:
        exit_code = 1
        try:
            self._runner.run(self._serve())
            exit_code = 0
        finally:
            exits.close(self._runner, exit_code, is_signalled=self._is_signalled)

    async def _serve(self) -> None:
        self._loop, self._start_up = asyncio.get_running_loop(), asyncio.current_task()
        for each in STOP_SIGNALS:  # With these, a signal wakes the loop.
            self._loop.add_signal_handler(each, lambda: None)
        with ExitStack() as cleanup:
            cleanup.enter_context(StopSignals(self._on_signal))
            cleanup.callback(self._note_end)
            try:
                async with self._plugin.without_worker(self._app):
                    self._start_up = None
                    # Start-up hooks may have installed signal handlers of their own, so ours go in front again.
                    cleanup.enter_context(StopSignals(self._on_signal)).guard()
                    await self._work()
            except asyncio.CancelledError:
                if not self._is_signalled:
                    raise

    async def _work(self) -> None:
        self._on_started()
        gc.freeze()  # A full collection would walk all that the app has imported, and stall jobs for 0.1 s or more.
        try:
            await self._worker.run()
        finally:
            self._note_end()  # The app's shutdown hooks may take as long as they like.

    def _note_end(self) -> None:
        self._has_ended = True
        exits.cancel_watchdog()

    def _on_signal(self, received: signal.Signals) -> None:
        if received == signal.SIGINT:
            signal.signal(signal.SIGINT, signal.SIG_DFL)
        if self._is_signalled or self._has_ended:
            return
        self._is_signalled = True
        grace = self._plugin.config.worker.shutdown_grace
        exits.start_watchdog(max(grace, _TIME_TO_GIVE_UP) if self._start_up else grace + _TIME_TO_GIVE_UP)
        self._loop.call_soon_threadsafe(self._stop, received)

    def _stop(self, received: signal.Signals) -> None:
        hint = " Ctrl-C again exits at once." if received == signal.SIGINT else ""
        logger.info("Stopping on %s.%s", received.name, hint)
        self._worker.stop()
        if self._start_up:
            self._start_up.cancel()
