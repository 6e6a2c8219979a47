"""The handle that an enqueue returns."""

import asyncio
from collections import UserList
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator
from contextlib import aclosing
from typing import TYPE_CHECKING, Any, Generic, Protocol, Self, TypeVar, cast

from litestar_queues import validation
from litestar_queues.blocking import Blocking
from litestar_queues.errors import QueueError
from litestar_queues.jobs.options import JobTemplate
from litestar_queues.jobs.records import QueuedTaskRecord
from litestar_queues.jobs.rows import JobRow
from litestar_queues.jobs.states import JobStatus
from litestar_queues.times import Duration

R = TypeVar("R", covariant=True)


class JobSource(Protocol):
    """What a handle needs of the service."""

    @property
    def loop(self) -> asyncio.AbstractEventLoop: ...

    def record_of(self, row: JobRow, now: int) -> QueuedTaskRecord: ...

    async def get_job(self, job_id: int) -> QueuedTaskRecord | None: ...

    async def wait_for_job(self, job_id: int) -> QueuedTaskRecord | None: ...

    def watch_job(self, job_id: int) -> AsyncGenerator[QueuedTaskRecord, None]: ...


def source_of(job: "TaskResult[Any]") -> JobSource:
    return job._source


def not_in_store(job_id: int) -> QueueError:
    return QueueError(
        f"Job {job_id} is not in the store: its transaction has not been committed, or its record was removed."
    )


class TaskResult(Generic[R]):
    """A stored job. It shows what was last read; ``refresh`` and ``wait`` read again."""

    __slots__ = ("_known", "_now", "_partition_key", "_payload", "_source", "created", "id")

    def __init__(
        self,
        source: JobSource,
        job_id: int,
        known: QueuedTaskRecord | JobTemplate,
        payload: str = "",
        now: int = 0,
        partition_key: str | None = None,
        created: bool = True,
    ) -> None:
        self._source = source
        self.id = job_id
        # A new job's record is made on demand, from its template, payload and time: most callers never look.
        self._known = known
        self._payload = payload
        self._now = now
        self._partition_key = partition_key
        self.created = created
        """Whether the call stored a new job. If not, this is the active job that has its key."""

    def __repr__(self) -> str:
        return f"<TaskResult {self.id} of {self.record.task_name!r}: {self.status}>"

    @property
    def record(self) -> QueuedTaskRecord:
        if isinstance(self._known, JobTemplate):
            template, payload, now = self._known, self._payload, self._now
            due = now + template.delay if template.run_at is None else template.run_at
            row = JobRow(
                *(payload, self.id, 0, template.task_name, template.queue, template.priority, template.options),
                created_at=now,
                scheduled_at=due,
                metadata=template.metadata,
                expires_at=None if template.expires is None else due + template.expires,
                status="scheduled" if due > now else "pending",
                result_ttl=template.result_ttl,
                partition_key=self._partition_key,
            )
            self._known = self._source.record_of(row, now)
        return self._known

    @property
    def status(self) -> JobStatus:
        return self.record.status

    @property
    def result(self) -> R | None:
        return cast("R | None", self.record.result)

    @property
    def error(self) -> str | None:
        return self.record.error

    @property
    def sync(self) -> "BlockingResult[R]":
        """``refresh``, ``wait`` and ``watch`` for blocking code."""
        return BlockingResult(self, lambda: self._source.loop)

    async def refresh(self) -> Self:
        """Read the job again."""
        return self._update(await self._source.get_job(self.id))

    async def wait(self, timeout: Duration | None = None) -> Self:
        """Wait for any ending, a failure included. Raises ``TimeoutError`` after ``timeout``; the job goes on."""
        limit = None if timeout is None else validation.seconds(timeout, "timeout")
        try:
            async with asyncio.timeout(limit):
                return self._update(await self._source.wait_for_job(self.id))
        except TimeoutError:
            if (await self.refresh()).status.is_ending:
                return self
            raise TimeoutError(f"Job {self.id} is still {self.status} after {limit:g} seconds.") from None

    async def watch(self) -> AsyncGenerator[QueuedTaskRecord, None]:
        """Yield the job now, and whenever its status or progress changes, until it ends. Quick changes may merge."""
        async with aclosing(self._source.watch_job(self.id)) as records:
            async for record in records:
                yield self._update(record).record

    def _update(self, record: QueuedTaskRecord | None) -> Self:
        # SQLite gives the id of a job that was rolled back to the next one.
        if record is None or record.created_at != self.record.created_at:
            raise not_in_store(self.id)
        self._known = record
        return self


class BlockingResult(Blocking, Generic[R]):
    """``job.sync``, as type checkers see it."""

    if TYPE_CHECKING:

        def refresh(self) -> TaskResult[R]: ...
        def watch(self) -> Iterator[QueuedTaskRecord]: ...
        def wait(self, timeout: Duration | None = None) -> TaskResult[R]: ...


class TaskResults(UserList[TaskResult[Any]]):
    """The handles of a bulk enqueue, as a list. They are made on first use, since most callers never look."""

    _make: Callable[[], Iterable[TaskResult[Any]]]

    @classmethod
    def deferred(cls, make: Callable[[], Iterable[TaskResult[Any]]]) -> Self:
        handles = cls.__new__(cls)
        handles._make = make
        return handles

    def __getattr__(self, name: str) -> Any:
        if name != "data":
            raise AttributeError(name)
        self.data = list(self._make())
        return self.data
