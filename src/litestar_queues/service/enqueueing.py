"""The calls that store new jobs."""

import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from functools import partial
from itertools import repeat
from typing import TYPE_CHECKING, Any, ParamSpec, TypeAlias, TypeVar, TypeVarTuple, overload

import msgspec

from litestar_queues.errors import ConfigurationError
from litestar_queues.jobs.journal import Lineage
from litestar_queues.jobs.options import Debounce
from litestar_queues.jobs.partitions import Selector
from litestar_queues.jobs.results import TaskResult, TaskResults
from litestar_queues.jobs.rows import NewJob
from litestar_queues.service.core import ServiceCore
from litestar_queues.store.db.database import Access, Connection
from litestar_queues.store.jobs import enqueue
from litestar_queues.store.jobs.keys import KeyedJob, insert_keyed
from litestar_queues.store.schedules import task_options
from litestar_queues.tasks.context import active_job
from litestar_queues.tasks.definition import Task
from litestar_queues.tasks.propagation import capture

if TYPE_CHECKING:
    from sqlalchemy.ext.asyncio import AsyncSession
    from sqlalchemy.orm import Session


P = ParamSpec("P")
R = TypeVar("R")
Args = TypeVarTuple("Args")  # A ParamSpec cannot stand for a tuple, so a batch takes its task as a callable.
_Calls: TypeAlias = Iterable[Sequence[Any]]
_Session: TypeAlias = "AsyncSession | Session | None"

_OPTIONS_REREAD_AFTER = 1.0


class EnqueueCalls(ServiceCore):
    @overload
    async def enqueue(self, task: Task[P, Awaitable[R]], /, *args: P.args, **kwargs: P.kwargs) -> TaskResult[R]: ...
    @overload
    async def enqueue(self, task: Task[P, R], /, *args: P.args, **kwargs: P.kwargs) -> TaskResult[R]: ...
    @overload
    async def enqueue(self, task: str, /, *args: Any, **kwargs: Any) -> TaskResult[Any]: ...
    async def enqueue(self, task: Task[..., Any] | str, /, *args: Any, **kwargs: Any) -> TaskResult[Any]:
        """Store a job. On return it is on disk, or part of the transaction of ``using(session=)``."""
        task = self._resolve(task)
        if task.is_stand_in:
            task = await self._with_stored_options(task)
        if self.config.propagate:
            task = self._with_context(task)
        payload = task.signature.encode(args, kwargs)
        if task.session is not None or task.key is not None:
            return (await self._insert_all(task, [payload], task.session))[0]
        partition_key = task.partition_key(payload) if task.selector else None
        job_id, now = await self.store.batcher.insert(NewJob(task.template, payload, None, None, None, partition_key))
        return TaskResult(self, job_id, task.template, payload, now, partition_key)

    @overload
    async def enqueue_many(
        self, task: Callable[[*Args], Awaitable[R]], calls: Iterable[tuple[*Args]], *, session: _Session = None
    ) -> Sequence[TaskResult[R]]: ...
    @overload
    async def enqueue_many(
        self, task: Callable[[*Args], R], calls: Iterable[tuple[*Args]], *, session: _Session = None
    ) -> Sequence[TaskResult[R]]: ...
    @overload
    async def enqueue_many(
        self, task: Task[..., Any], calls: Iterable[list[Any]], *, session: _Session = None
    ) -> Sequence[TaskResult[Any]]: ...
    @overload
    async def enqueue_many(
        self, task: str, calls: _Calls, *, session: _Session = None
    ) -> Sequence[TaskResult[Any]]: ...
    async def enqueue_many(self, task: Any, calls: _Calls, *, session: _Session = None) -> Sequence[TaskResult[Any]]:
        """Store a job for each tuple of arguments: all of them, or none."""
        task = self._resolve(task)
        if task.is_stand_in:
            task = await self._with_stored_options(task)
        if self.config.propagate:
            task = self._with_context(task)
        payloads = task.signature.encode_many(calls)
        if task.key is not None and len(payloads) > 1:
            raise ConfigurationError(
                "One key allows one job, so enqueue_many cannot take key=. Enqueue each by itself."
            )
        return await self._insert_all(task, payloads, session or task.session) if payloads else []

    def child_writer(
        self, task: Task[..., Any], payloads: list[str]
    ) -> Callable[[Connection, Lineage], Awaitable[object]]:
        """Return what stores a workflow's children, with its trace and its context."""
        task = self._with_context(self.carry_trace(self._resolve(task)))
        template, partition_keys = task.template, task.partition_keys(payloads)
        return lambda db, lineage: enqueue.insert_alike(db, template, payloads, task.limits, partition_keys, lineage)

    def _with_context(self, task: Task[..., Any]) -> Task[..., Any]:
        return task.with_template(task.template._replace(context=capture(self.config.propagate)))

    async def _with_stored_options(self, task: Task[..., Any]) -> Task[..., Any]:
        """Give a task that this process knows only by name the options that its own code stored."""
        read_at, options = self._stored_options.get(task.name, (0.0, None))
        if options is None or time.monotonic() - read_at > _OPTIONS_REREAD_AFTER:
            stored = await self.store.database.read(task_options.get, task.name)
            if stored is None:
                return task.with_template(task_options.lacking_options(task.template, task.overrides))
            options = msgspec.json.decode(stored)
            self._stored_options[task.name] = time.monotonic(), options
        task = task.with_template(task.template.with_options(options | task.overrides))
        task.selector = Selector(*options["partition"]) if "partition" in options else None
        return task

    async def _insert_all(
        self, task: Task[..., Any], payloads: list[str], session: object
    ) -> Sequence[TaskResult[Any]]:
        template = task.template
        partition_keys = task.partition_keys(payloads)
        if task.key is not None:
            job = NewJob(template, payloads[0], task.key, partition_key=next(iter(partition_keys), None))
            return [await self._insert_keyed(job, task.debounce, session)]
        access = Access.STATEMENTS if enqueue.is_one_statement(payloads) else Access.TRANSACTION
        ids, times = await self.store.change(
            lambda db: enqueue.insert_alike(db, template, payloads, task.limits, partition_keys), session, access
        )
        columns = ids, repeat(template), payloads, times, partition_keys or repeat(None)
        return TaskResults.deferred(lambda: map(partial(TaskResult, self), *columns))

    async def _insert_keyed(self, job: NewJob, debounce: Debounce | None, session: object) -> TaskResult[Any]:
        maker = active_job.get(None)
        request = KeyedJob(job, debounce, maker.record.id if maker else None)
        if session is None:
            answer = await self.store.batcher.insert_keyed(request)
        else:
            [answer] = await self.store.change(lambda db: insert_keyed(db, [request], in_session=True), session)
        return TaskResult(self, answer.job.id, self.record_of(answer.job, answer.now), created=answer.created)
