"""One try at a job, and what the task can see of it."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future as ThreadFuture
from contextvars import Context, ContextVar
from datetime import datetime
from typing import TYPE_CHECKING, Any

import msgspec

from litestar_queues.blocking import is_running_on
from litestar_queues.errors import ConfigurationError, WorkflowError
from litestar_queues.formatting import brief, storable
from litestar_queues.jobs.options import RunOptions
from litestar_queues.jobs.outcomes import OutcomeKind
from litestar_queues.jobs.records import Progress, QueuedTaskRecord
from litestar_queues.jobs.rows import JobRow
from litestar_queues.schedules.stored import in_schedules_zone
from litestar_queues.store.claiming.prefetching import StartPermit
from litestar_queues.tasks.context import AttemptOutcome
from litestar_queues.tasks.definition import Task
from litestar_queues.times import Duration
from litestar_queues.worker.execution.failures import LONGEST_ERROR

if TYPE_CHECKING:
    from litestar_queues.worker.execution.hooks import OpenHooks
    from litestar_queues.worker.execution.threads import ThreadCall
    from litestar_queues.worker.workflows.workflow import Workflow

start_workflow: ContextVar[Callable[["Attempt"], "Workflow"]] = ContextVar("litestar_queues.start_workflow")


class Attempt:
    """What ``current_job()`` returns."""

    progress: str | None = None
    saved_progress: str | None = None
    running: asyncio.Task[Any]
    context: Context
    hooks: "OpenHooks | None" = None
    parent: QueuedTaskRecord | None = None
    sessions: Sequence[Any] = ()
    begun_workflow: "Workflow | None" = None
    is_abandoned = False
    has_begun = False
    is_start_saved = True
    thread: "ThreadCall | None" = None
    left_threads: Sequence[ThreadFuture[Any]] = ()
    """What its async code was awaiting in threads when that was cancelled."""
    error: BaseException | None = None
    outcome: AttemptOutcome | None = None
    timer: asyncio.TimerHandle | None = None
    stop_reason: OutcomeKind | TimeoutError | None = None

    def __init__(self, job: JobRow, task: Task[..., Any], on_progress: Callable[[], None], permit: StartPermit) -> None:
        self.permit = permit
        self.job = job
        self.task = task
        self.awaits_process = task.home is not None
        """Whether its child process has yet to begin it. The timeout counts from then."""
        self._on_progress = on_progress

    @property
    def record(self) -> QueuedTaskRecord:
        return QueuedTaskRecord(self.job, self.job.scheduled_at, self.task)

    @property
    def attempt(self) -> int:
        return self.job.retry_count + 1

    @property
    def scheduled_for(self) -> datetime:
        job = self.job
        return in_schedules_zone(job.scheduled_for or job.due, job.metadata if job.schedule_name else None)

    @property
    def options(self) -> RunOptions:
        return RunOptions.stored(self.task.template.options, self.job.options)

    @property
    def is_unsaved(self) -> bool:
        """Whether the store has yet to hear of its start or its progress."""
        return self.progress != self.saved_progress or not self.is_start_saved

    @property
    def workflow(self) -> "Workflow":
        if self.begun_workflow is None:
            if not (self.task.home or hasattr(self, "running")):  # The caller has outlived the attempt.
                raise asyncio.CancelledError
            if self.task.home or self.thread or not is_running_on(self.running.get_loop()):
                raise WorkflowError(
                    f"Steps, waits and children need a task that runs on the worker's loop. Make {self.task.name!r} "
                    "an `async def` without executor=, and move blocking work into a step or a child."
                )
            self.begun_workflow = start_workflow.get()(self)
        return self.begun_workflow

    def sleep(self, until: Duration | datetime, /) -> Awaitable[None]:
        return self.workflow.sleep(until)

    def receive(self, name: str, type: object = Any, *, timeout: Duration | None = None) -> Awaitable[Any]:
        return self.workflow.receive(name, type, timeout)

    def check_in_time(self) -> None:
        """Work that is done in spite of a shutdown counts. After a timeout, a cancel or a lost lease it is too late."""
        if self.stop_reason and (self.stop_reason is not OutcomeKind.RELEASED or self.is_abandoned):
            raise asyncio.CancelledError

    def report_progress(self, done: float, total: float | None = None, message: str | None = None) -> None:
        if not all(isinstance(each, int | float) and math.isfinite(each) for each in (done, total or 0)):
            raise ConfigurationError(f"Progress takes numbers, not {brief(done)} of {brief(total)}.")
        text = None if message is None else storable(str(message), LONGEST_ERROR)
        self.set_progress(msgspec.json.encode(Progress(float(done), total and float(total), text)).decode())

    def set_progress(self, progress: str | None) -> None:
        was_saved = self.progress == self.saved_progress
        self.progress = progress
        if was_saved:
            self._on_progress()
