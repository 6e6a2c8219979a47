"""What code inside an app or a job can reach without being handed it: the service, and its own job."""

from collections.abc import Awaitable, Mapping, Sequence
from contextvars import ContextVar
from datetime import datetime
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeAlias, TypeVar, cast, overload

from litestar_queues.errors import QueueError
from litestar_queues.times import Duration

if TYPE_CHECKING:
    from litestar_queues.jobs.records import QueuedTaskRecord
    from litestar_queues.jobs.results import TaskResult

T = TypeVar("T")
AttemptOutcome: TypeAlias = Literal["completed", "retry", "snoozed", "waiting", "failed", "cancelled", "interrupted"]


class Enqueuer(Protocol):
    async def enqueue(self, task: Any, /, *args: Any, **kwargs: Any) -> "TaskResult[Any]": ...


class JobContext(Protocol):
    """The job that is running, as ``current_job()`` gives it."""

    @property
    def record(self) -> "QueuedTaskRecord":
        """The job as it stood when this attempt began."""

    @property
    def parent(self) -> "QueuedTaskRecord | None":
        """In an ``on_failure`` or ``undo`` task, the job that failed, as it stood when this attempt began."""

    @property
    def attempt(self) -> int:
        """1 on the first try, and one more on each retry."""

    @property
    def scheduled_for(self) -> datetime:
        """An occurrence's time before jitter. For any other job, the time at which this attempt was due."""

    @property
    def outcome(self) -> AttemptOutcome | None:
        """How the attempt ended, for hooks as they are left. ``None`` until then."""

    def report_progress(self, done: float, total: float | None = None, message: str | None = None) -> None:
        """Note how far the job has come. It returns at once, in async and sync tasks alike."""

    def sleep(self, until: Duration | datetime, /) -> Awaitable[None]:
        """Wait for a duration or until a time, holding no slot. The task then runs again from the top."""

    @overload
    def receive(self, name: str, type: type[T], *, timeout: Duration | None = None) -> Awaitable[T]: ...
    @overload
    def receive(self, name: str, type: object = ..., *, timeout: Duration | None = None) -> Awaitable[Any]: ...
    def receive(self, name: str, type: object = Any, *, timeout: Duration | None = None) -> Awaitable[Any]:
        """Wait, as ``sleep`` does, for the oldest unread signal of this name. Raise ``TimeoutError`` if none comes."""


class Workflow(Protocol):
    """What steps and tasks need of the job that awaits them."""

    async def step(self, step: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any: ...
    async def call(self, task: Any, payloads: list[str], *, return_exceptions: bool) -> list[Any]: ...


class _HasWorkflow(Protocol):
    @property
    def workflow(self) -> Workflow: ...


active_job: ContextVar[JobContext] = ContextVar("litestar_queues.job")
active_service: ContextVar[Enqueuer | None] = ContextVar("litestar_queues.service", default=None)
open_services: list[Enqueuer] = []


def current_job() -> JobContext:
    """Return the job that the calling task is running."""
    try:
        return active_job.get()
    except LookupError:
        raise QueueError("current_job() works only inside a task that a worker is running.") from None


def workflow_of(job: JobContext) -> Workflow:
    return cast("_HasWorkflow", job).workflow


def current_workflow() -> Workflow:
    if job := active_job.get(None):
        return workflow_of(job)
    raise QueueError("call() and map() work only inside a task that a worker is running. Use enqueue() here.")


def running_service() -> Enqueuer:
    """Return the service of the current request or job, or else the only one that is open."""
    service = active_service.get()
    if service is not None:
        return service
    if len(open_services) == 1:
        return open_services[0]
    raise QueueError(
        "Several queue services are open here; call service.enqueue(task, ...) on the one you mean."
        if open_services
        else "No queue service is running. Enqueue inside an app that has QueuePlugin, "
        "or inside `async with QueueService(config) as service:`."
    )
