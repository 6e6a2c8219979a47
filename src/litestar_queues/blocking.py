"""Async objects as blocking code sees them."""

import asyncio
import inspect
import threading
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Iterator
from concurrent.futures import Future
from contextlib import suppress
from functools import wraps
from queue import Empty, SimpleQueue
from typing import Any, Self, TypeVar

from litestar_queues.errors import QueueError

T = TypeVar("T")

_INTERRUPTIBLE_EVERY = 0.1


class LoopThread:
    """An event loop on a daemon thread of its own."""

    def __init__(self, name: str) -> None:
        self.loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._thread.start()

    def submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self.loop)

    def stop(self) -> None:
        self.loop.call_soon_threadsafe(self.loop.stop)

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self.loop):
            self.loop.run_forever()


def is_running_on(loop: asyncio.AbstractEventLoop) -> bool:
    """Whether the caller, which may be on a thread with no loop, is on this one."""
    try:
        return asyncio.get_running_loop() is loop
    except RuntimeError:
        return False


def on_loop(loop: asyncio.AbstractEventLoop, work: Coroutine[Any, Any, T]) -> Awaitable[T]:
    """Run work on ``loop``, which need not be the caller's: a test client runs the app on another."""
    if asyncio.get_running_loop() is loop:
        return work
    return asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, loop))


def _result_on(loop: asyncio.AbstractEventLoop, work: Coroutine[Any, Any, T]) -> T:
    """Wait in short spells, since only a thread that runs Python sees the exception that stops a sync task."""
    done = SimpleQueue[Future[T]]()
    running = asyncio.run_coroutine_threadsafe(work, loop)
    try:
        running.add_done_callback(done.put)
        while True:
            with suppress(Empty):
                done.get(timeout=_INTERRUPTIBLE_EVERY)
                break
    finally:
        running.cancel()
    return running.result()


class Blocking:
    """Offers each async method of an object as a blocking one. As a context manager, it opens the object too."""

    def __init__(self, target: Any, find_loop: Callable[[], asyncio.AbstractEventLoop]) -> None:
        self._target = target
        self._find_loop = find_loop

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._target, name)
        if inspect.isasyncgenfunction(member):
            return lambda *args, **kwargs: self._iterate(name, member(*args, **kwargs))
        if not inspect.iscoroutinefunction(member):
            return member

        @wraps(member)
        def call(*args: Any, **kwargs: Any) -> Any:
            loop = self._other_loop(name)
            return _result_on(loop, member(*args, **kwargs))

        return call

    def _iterate(self, name: str, items: AsyncGenerator[T, None]) -> Iterator[T]:
        """When the iterator is dropped, the loop closes ``items``."""
        loop = self._other_loop(name)

        async def step() -> T:
            return await anext(items)

        with suppress(StopAsyncIteration):
            while True:
                yield _result_on(loop, step())

    def _other_loop(self, name: str) -> asyncio.AbstractEventLoop:
        if is_running_on(loop := self._find_loop()):
            raise QueueError(
                f"sync.{name}() would block the event loop that has to answer it. "
                f"Await {name}() instead, or give the handler sync_to_thread=True."
            )
        return loop

    def __enter__(self) -> Self:
        self._own_loop = LoopThread("litestar-queues-sync")
        try:
            self._own_loop.submit(self._target.__aenter__()).result()
        except BaseException:
            self._own_loop.stop()
            raise
        return self

    def __exit__(self, *error: object) -> None:
        try:
            self._own_loop.submit(self._target.__aexit__(*error)).result()
        finally:
            self._own_loop.stop()


async def outlast(work: "asyncio.Future[Any]", patience: float) -> None:
    """Wait until work is done, or for so many seconds, through any cancel. This is for a caller that is ending."""
    give_up_at = time.monotonic() + patience
    while not work.done() and (left := give_up_at - time.monotonic()) > 0:
        with suppress(asyncio.CancelledError):
            await asyncio.wait([work], timeout=left)
