"""Threads for sync tasks. They are daemons, unlike an executor's, so one that never returns cannot hold up an exit."""

import asyncio
import ctypes
import threading
from collections.abc import Callable
from contextlib import suppress
from contextvars import copy_context
from queue import Empty, SimpleQueue
from typing import Any

_IDLE_SECONDS = 60
# Long enough for a `finally` block to tidy up.
_INTERRUPT_AGAIN_AFTER = 10.0


class Interrupted(BaseException):
    """Raised in a sync task that has to stop. Like ``CancelledError``, it passes ``except Exception``."""


class ThreadCall:
    """One call of a sync task. It is made and interrupted on the event loop, and runs on another thread."""

    def __init__(self, call: Callable[[], Any]) -> None:
        self.finished = asyncio.Event()
        self.result: Any = None
        self.error: BaseException | None = None
        self._call = call
        self._context = copy_context()
        self._loop = asyncio.get_running_loop()
        self._thread_id: int | None = None
        self._is_interrupted = False
        self._lock = threading.Lock()

    def interrupt(self) -> None:
        """Raise in the thread as soon as it runs Python again, so that it goes no further than the call it is in."""
        with self._lock:
            self._is_interrupted = True
            if self._thread_id is not None:
                ctypes.pythonapi.PyThreadState_SetAsyncExc(
                    ctypes.c_ulong(self._thread_id), ctypes.py_object(Interrupted)
                )
                self._loop.call_later(_INTERRUPT_AGAIN_AFTER, self.interrupt)

    def run(self) -> bool:
        """Make the call, and say whether the thread is fit for another: an interruption may still be on its way."""
        try:
            try:
                self._thread_id = threading.get_ident()
                if self._is_interrupted:
                    raise Interrupted
                self.result = self._context.run(self._call)
            finally:
                with self._lock:
                    self._thread_id = None
        except BaseException as error:
            self.error, self._thread_id = error, None
        return not self._is_interrupted

    def announce_end(self) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self.finished.set)


class TaskThreads:
    """Grows as needed: the worker's concurrency is the bound."""

    def __init__(self) -> None:
        self._calls: SimpleQueue[ThreadCall] = SimpleQueue()
        self._idle = threading.Semaphore(0)

    async def run(self, call: ThreadCall) -> Any:
        self._calls.put(call)
        if not self._idle.acquire(blocking=False):
            # Starting a thread gives up the GIL, so the jobs that were claimed with this one get their turn first.
            thread = threading.Thread(target=self._serve, name="litestar-queues-task", daemon=True)
            await asyncio.sleep(0)
            thread.start()
        try:
            await call.finished.wait()
        except asyncio.CancelledError:
            call.interrupt()
            raise
        if call.error is not None:
            raise call.error
        return call.result

    def _serve(self) -> None:
        while True:
            try:
                call = self._calls.get(timeout=_IDLE_SECONDS)
            except Empty:
                if self._idle.acquire(blocking=False):
                    return
                continue
            try:
                if not call.run():
                    return
                self._idle.release()
            finally:
                call.announce_end()
                del call
