"""Threads for sync tasks. They are daemons, unlike an executor's, so one that never returns cannot hold up an exit."""

import asyncio
import ctypes
import threading
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future as ThreadFuture
from contextlib import suppress
from contextvars import copy_context
from queue import Empty, SimpleQueue
from typing import Any

from litestar_queues.blocking import outlast

_IDLE_SECONDS = 60
# Long enough for a `finally` block to tidy up.
_INTERRUPT_AGAIN_AFTER = 10.0


class Interrupted(BaseException):
    """Raised in a sync task that has to stop. Like ``CancelledError``, it passes ``except Exception``."""


async def outlast_threads(calls: Iterable[ThreadFuture[Any]], patience: float) -> None:
    """Wait for the calls that async code had in threads when it was cancelled."""
    if running := [asyncio.wrap_future(each) for each in calls if not each.done()]:
        await outlast(asyncio.gather(*running, return_exceptions=True), patience)


class ThreadCall:
    """One call of a sync task. It is made and interrupted on the event loop, and runs on another thread."""

    def __init__(self, call: Callable[[], Any]) -> None:
        self._loop = asyncio.get_running_loop()
        self.finished: asyncio.Future[None] = self._loop.create_future()
        self._result: Any = None
        self._error: BaseException | None = None
        self._call = call
        self._context = copy_context()
        self._thread_id: int | None = None
        self.is_interrupted = False
        self._lock = threading.Lock()

    def result(self) -> Any:
        if self._error is not None:
            raise self._error
        return self._result

    def interrupt(self) -> None:
        """Raise in the thread as soon as it runs Python again, so that it goes no further than the call it is in."""
        with self._lock:
            self.is_interrupted = True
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
                if self.is_interrupted:
                    raise Interrupted
                self._result = self._context.run(self._call)
            finally:
                with self._lock:
                    self._thread_id = None
        except BaseException as error:
            self._error, self._thread_id = error, None
        return not self.is_interrupted


class TaskThreads:
    """Grows as needed: the worker's concurrency is the bound. All its calls come from one loop."""

    def __init__(self) -> None:
        self._calls: SimpleQueue[ThreadCall] = SimpleQueue()
        self._idle: deque[None] = deque()
        """One item for each idle thread. A semaphore would do, but is written in Python."""
        self._ended: deque[asyncio.Future[None]] = deque()
        self._is_announcing = False

    async def run_until_stopped(self, call: ThreadCall, patience: float) -> ThreadCall:
        """Like ``run``, but a cancel takes effect only once the thread has stopped, or after so many seconds."""
        running = asyncio.create_task(self.run(call))
        try:
            return await asyncio.shield(running)
        except asyncio.CancelledError:
            call.interrupt()
            await outlast(running, patience)
            raise

    async def run(self, call: ThreadCall) -> ThreadCall:
        """Return the call once it has ended. Raised in an asyncio task, its ``SystemExit`` would end the loop."""
        self._calls.put(call)
        if not self._take_idle():
            # Starting a thread gives up the GIL, so the jobs that were claimed with this one get their turn first.
            thread = threading.Thread(target=self._serve, name="litestar-queues-task", daemon=True)
            await asyncio.sleep(0)
            thread.start()
        try:
            await call.finished
        except asyncio.CancelledError:
            call.interrupt()
            raise
        return call

    def _take_idle(self) -> bool:
        try:
            self._idle.pop()
        except IndexError:
            return False
        return True

    def _serve(self) -> None:
        while True:
            try:
                call = self._calls.get(timeout=_IDLE_SECONDS)
            except Empty:
                if self._take_idle():
                    return
                continue
            try:
                if not call.run():
                    return
                self._idle.append(None)
            finally:
                self._note_end(call)
                del call

    def _note_end(self, call: ThreadCall) -> None:
        """Calls that end together wake the loop once, since each wake-up hands it the GIL."""
        self._ended.append(call.finished)
        if call.is_interrupted or not self._is_announcing:
            self._is_announcing = not call.is_interrupted  # No other may count on a thread that can be cut short.
            with suppress(RuntimeError):  # The loop has closed.
                call.finished.get_loop().call_soon_threadsafe(self._announce)

    def _announce(self) -> None:
        self._is_announcing = False
        while self._ended:
            if not (finished := self._ended.popleft()).cancelled():
                finished.set_result(None)
