"""One try at a job: what the task can see of it, and what its ending means for the job."""

import asyncio
import math
import traceback
from collections.abc import Callable
from contextvars import Context
from datetime import datetime
from types import TracebackType
from typing import TYPE_CHECKING, Any

import msgspec

from litestar_queues import values
from litestar_queues.errors import ConfigurationError
from litestar_queues.records import JobRow, Progress, QueuedTaskRecord
from litestar_queues.store.endings import Outcome, Verdict
from litestar_queues.tasks.context import AttemptOutcome
from litestar_queues.tasks.definition import Task
from litestar_queues.tasks.options import RunOptions
from litestar_queues.tasks.signals import Fail, Retry

if TYPE_CHECKING:
    from litestar_queues.worker.hooks import OpenHooks

_ERROR_LENGTH = 2000
_TRACEBACK_LENGTH = 20_000


class Hopeless(Exception):
    """Stands for its cause: a failure that another try would only repeat, or must not repeat."""


class Attempt:
    """What ``current_job()`` returns."""

    progress: str | None = None
    saved_progress: str | None = None
    running: asyncio.Task[Any]
    context: Context
    hooks: "OpenHooks | None" = None
    has_begun = False
    error: BaseException | None = None
    outcome: AttemptOutcome | None = None
    timer: asyncio.TimerHandle | None = None
    stop_reason: Verdict | TimeoutError | None = None

    def __init__(self, job: JobRow, task: Task[..., Any], on_progress: Callable[[], None]) -> None:
        self.job = job
        self.task = task
        self._on_progress = on_progress

    @property
    def record(self) -> QueuedTaskRecord:
        return QueuedTaskRecord(self.job, self.job.scheduled_at, self.task)

    @property
    def attempt(self) -> int:
        return self.job.retry_count + 1

    @property
    def scheduled_for(self) -> datetime:
        return values.to_datetime(self.job.scheduled_for or self.job.scheduled_at)

    @property
    def options(self) -> RunOptions:
        return RunOptions.stored(self.task.template.options, self.job.options)

    def report_progress(self, done: float, total: float | None = None, message: str | None = None) -> None:
        if not all(isinstance(each, int | float) and math.isfinite(each) for each in (done, total or 0)):
            raise ConfigurationError(f"Progress takes numbers, not {values.brief(done)} of {values.brief(total)}.")
        text = None if message is None else values.storable(str(message), _ERROR_LENGTH)
        was_saved = self.progress == self.saved_progress
        self.progress = msgspec.json.encode(Progress(float(done), total and float(total), text)).decode()
        if was_saved:
            self._on_progress()

    def judge(self, error: BaseException) -> Outcome:
        """Decide what a failed attempt means: another try if one is left, and otherwise the end."""
        is_final = isinstance(error, Hopeless | Fail)
        self.error = error = error.__cause__ if isinstance(error, Hopeless) and error.__cause__ else error
        report = traceback.TracebackException(type(error), error, _from_the_task(error.__traceback__))
        outcome = Outcome(
            self.job,
            Verdict.FAILED,
            error=values.storable(f"{type(error).__name__}: {report}".removesuffix(": "), _ERROR_LENGTH),
            traceback=values.storable("".join(report.format()), _TRACEBACK_LENGTH),
        )
        options = self.options
        if not is_final and self.job.retry_count < options.retries:
            asked = error.delay if isinstance(error, Retry) else None
            delay = options.backoff(self.job.retry_count) if asked is None else asked
            outcome.verdict, outcome.delay = Verdict.RETRY, values.micros(delay)
            outcome.retry_budget = self.task.limits.retry_budget
        elif isinstance(error, Retry):
            outcome.error = f"{outcome.error} (no retry is left; the job has retries={options.retries})"
        return outcome


def _from_the_task(frames: TracebackType | None) -> TracebackType | None:
    """Leave out the worker's own frames, which are the same for every failure and slow to format."""
    while frames and frames.tb_next and frames.tb_frame.f_globals.get("__package__") == __package__:
        frames = frames.tb_next
    return frames
