"""The queue service inside a child. The worker makes each call, so a child needs no connection to the store."""

import asyncio
import inspect
import itertools
from collections.abc import AsyncIterator
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

from litestar_queues.errors import ConfigurationError
from litestar_queues.jobs.records import QueuedTaskRecord
from litestar_queues.jobs.rows import JobRow
from litestar_queues.service import QueueService
from litestar_queues.service.blocking import BlockingService
from litestar_queues.tasks import propagation
from litestar_queues.tasks.definition import Task
from litestar_queues.tasks.homes import Home
from litestar_queues.tasks.registry import TaskRegistry
from litestar_queues.worker.execution.processes.link import Link
from litestar_queues.worker.execution.processes.messages import CloseStream
from litestar_queues.worker.execution.processes.pickling import Pickling


class RemoteService:
    """Has every async method of ``QueueService``, and ``sync``."""

    def __init__(self, link: Link) -> None:
        self.tasks = TaskRegistry(())
        self.variables: list[ContextVar[Any]] = []
        self.pickling = Pickling(self, self._find_task)
        self._link = link
        self._stream_ids = itertools.count()

    @property
    def loop(self) -> asyncio.AbstractEventLoop:
        self._link.check()
        return self._link.loop

    @property
    def sync(self) -> BlockingService:
        return BlockingService(self, lambda: self.loop)

    def record_of(self, row: JobRow, now: int) -> QueuedTaskRecord:
        return QueuedTaskRecord(row, now, self.tasks.find(row.task_name))

    def _find_task(self, name: str, home: Home | None) -> Task[..., Any] | None:
        """A record's arguments and result are typed only if its task is known."""
        if home and not self.tasks.find(name) and not home.is_unguarded_script:
            with suppress(Exception):
                home.load()
        return self.tasks.find(name)

    def __getattr__(self, name: str) -> Any:
        method = None if name.startswith("_") else getattr(QueueService, name, None)
        if inspect.iscoroutinefunction(method):
            return partial(self._call, name, None)
        if inspect.isasyncgenfunction(method):
            return partial(self._stream, name)
        raise AttributeError(f"In a process task, the queue service has its async methods only, and no {name!r}.")

    async def _call(self, name: str, stream_id: int | None, /, *args: Any, **kwargs: Any) -> Any:
        tasks = [each for each in (*args, *kwargs.values()) if isinstance(each, Task)]
        if kwargs.get("session") is not None or any(each.session is not None for each in tasks):
            raise ConfigurationError(
                "session= cannot be used in a process task, whose calls are made by its worker. "
                "Commit first, and then make the call without it."
            )
        arguments = self.pickling.dumps((args, kwargs))
        reply = await self._link.call(name, arguments, propagation.capture(self.variables), stream_id)
        value = self.pickling.loads(reply.value)
        if reply.is_error:
            raise value
        return value

    async def _stream(self, name: str, /, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        stream_id = next(self._stream_ids)
        try:
            with suppress(StopAsyncIteration):
                while True:
                    yield await self._call(name, stream_id, *args, **kwargs)
        finally:
            self._link.send(CloseStream(stream_id))
