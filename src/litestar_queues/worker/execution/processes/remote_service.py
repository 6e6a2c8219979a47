"""The queue service inside a child. The worker makes each call, so a child needs no connection to the store."""

import asyncio
import inspect
from contextlib import suppress
from contextvars import ContextVar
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
from litestar_queues.worker.execution.processes.pickling import Pickling


class RemoteService:
    """Has every async method of ``QueueService``, and ``sync``."""

    def __init__(self, link: Link) -> None:
        self.tasks = TaskRegistry(())
        self.variables: list[ContextVar[Any]] = []
        self.pickling = Pickling(self, self._find_task)
        self._link = link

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
        if name.startswith("_") or not inspect.iscoroutinefunction(getattr(QueueService, name, None)):
            raise AttributeError(f"In a process task, the queue service has its async methods only, and no {name!r}.")

        async def call(*args: Any, **kwargs: Any) -> Any:
            tasks = [each for each in (*args, *kwargs.values()) if isinstance(each, Task)]
            if kwargs.get("session") is not None or any(each.session is not None for each in tasks):
                raise ConfigurationError(
                    "session= cannot be used in a process task, whose calls are made by its worker. "
                    "Commit first, and then make the call without it."
                )
            arguments = self.pickling.dumps((args, kwargs))
            reply = await self._link.call(name, arguments, propagation.capture(self.variables))
            value = self.pickling.loads(reply.value)
            if reply.is_error:
                raise value
            return value

        return call
