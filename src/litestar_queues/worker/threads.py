"""Threads for sync tasks. They are daemons, unlike an executor's, so one that never returns cannot hold up an exit."""

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress
from contextvars import copy_context
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")

_IDLE_SECONDS = 60


class TaskThreads:
    """Grows as needed: the worker's concurrency is the bound."""

    def __init__(self) -> None:
        self._calls: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._idle = threading.Semaphore(0)

    async def run(self, call: Callable[[], T]) -> T:
        """Run a call on a thread. A thread cannot be stopped, so a cancelled caller goes on waiting for it."""
        loop, context = asyncio.get_running_loop(), copy_context()
        finished = asyncio.Event()
        outcome: list[Any] = []

        def on_thread() -> None:
            try:
                outcome[:] = context.run(call), None
            except BaseException as error:
                outcome[:] = None, error
            self._idle.release()
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(finished.set)

        self._calls.put(on_thread)
        if not self._idle.acquire(blocking=False):
            threading.Thread(target=self._serve, name="litestar-queues-task", daemon=True).start()
        with suppress(asyncio.CancelledError):
            await finished.wait()
        await finished.wait()
        result: T
        result, error = outcome
        if error:
            raise error
        return result

    def _serve(self) -> None:
        while True:
            try:
                self._calls.get(timeout=_IDLE_SECONDS)()
            except Empty:
                if self._idle.acquire(blocking=False):
                    return
