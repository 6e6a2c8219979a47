"""A job as users read it."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Any, Protocol, TypeVar, cast

import msgspec

from litestar_queues.encoding.codec import METADATA, Codec, RecordCodec, why_unkept
from litestar_queues.encoding.masking import masked
from litestar_queues.encoding.plain import nearest_json, unmarked
from litestar_queues.encoding.signature import Signature
from litestar_queues.errors import ConfigurationError, PayloadError
from litestar_queues.jobs.journal import Wait
from litestar_queues.jobs.options import JobTemplate, RunOptions
from litestar_queues.jobs.partitions import value_and_group
from litestar_queues.jobs.rows import JobRow
from litestar_queues.jobs.states import JobStatus, shown_status
from litestar_queues.jobs.steps import StepPage
from litestar_queues.schedules.stored import in_schedules_zone
from litestar_queues.times import to_datetime, to_datetime_or_none

T = TypeVar("T")

_CALL = RecordCodec(tuple[list[Any], dict[str, Any]], "The arguments")


class KnownTask(Protocol):
    """What a record needs of its task, where this process has it."""

    template: JobTemplate

    @property
    def signature(self) -> Signature: ...


AS_THE_NEXT = "="
"""Stored in place of a traceback that the next failure repeats."""


class Failure(msgspec.Struct, frozen=True):
    """An attempt that failed, or whose worker was lost."""

    attempt: int
    at: datetime
    error: str
    traceback: str | None = None


class Progress(msgspec.Struct, frozen=True):
    """What a task last reported of its progress."""

    done: float
    total: float | None = None
    message: str | None = None


class QueuedTaskRecord:
    """A job at the moment when it was read. Arguments and results are typed where this process knows the task."""

    def __init__(self, row: JobRow, now: int, task: "KnownTask | None", steps: StepPage | None = None) -> None:
        self._row = row
        self._now = now
        self._task = task
        self.id = row.id
        self.task_name = row.task_name
        self.queue = row.queue
        self.priority = row.priority
        self.key = row.key
        self.retry_count = row.retry_count
        self.error = row.error
        self.schedule_name = row.schedule_name
        self.parent_id = row.parent_id
        self.steps = steps
        """Its latest 100 steps, waits and calls of children, from ``get_job`` and ``refresh``. Elsewhere ``None``."""

    def __repr__(self) -> str:
        return f"<QueuedTaskRecord {self.id} of {self.task_name!r}: {self.status}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, QueuedTaskRecord) and self._row == other._row

    @property
    def status(self) -> JobStatus:
        status = shown_status(self._row.status, is_due=self._row.scheduled_at <= self._now)
        return JobStatus.WAITING if self._row.waiting_for and status is JobStatus.SCHEDULED else status

    @property
    def waiting_for(self) -> list[Wait]:
        """What a ``waiting`` job waits for. Any one of them lets it go on."""
        return _read(self._row.waiting_for, list[Wait], []) if self.status is JobStatus.WAITING else []

    @property
    def args(self) -> tuple[Any, ...]:
        return tuple(self._call[0])

    @property
    def kwargs(self) -> dict[str, Any]:
        return self._call[1]

    @cached_property
    def result(self) -> Any:
        """What the task returned. Raises ``PayloadError`` if that could not be kept."""
        if self._row.result is None:
            return None
        if reason := why_unkept(self._row.result):
            raise PayloadError(f"Job {self.id} completed, but its result was not kept. {reason}")
        if self._task:
            with suppress(PayloadError, ConfigurationError):
                return self._task.signature.result.decode(self._row.result)
        return unmarked(_read(self._row.result, Any, None))

    @cached_property
    def metadata(self) -> dict[str, Any]:
        return _read(self._row.metadata, METADATA, {})

    @property
    def max_retries(self) -> int:
        return RunOptions.stored(self._task.template.options if self._task else None, self._row.options).retries

    @property
    def failures(self) -> list[Failure]:
        """The failed attempts with their tracebacks, oldest first. The latest 50 are kept."""
        failures = _read(self._row.failures, list[Failure], list[Failure]())
        for at in reversed(range(len(failures) - 1)):
            if failures[at].traceback == AS_THE_NEXT:
                failures[at] = msgspec.structs.replace(failures[at], traceback=failures[at + 1].traceback)
        return failures

    @property
    def progress(self) -> Progress | None:
        return _read(self._row.progress, Progress, None)

    @property
    def created_at(self) -> datetime:
        return to_datetime(self._row.created_at)

    @property
    def scheduled_at(self) -> datetime:
        """When the job, or its next retry, is due."""
        return to_datetime(self._row.due)

    @property
    def partition(self) -> str | None:
        """The value that names the job's partition, as text."""
        return value_and_group(self._row.partition_key)[0] if self._row.partition_key else None

    @property
    def scheduled_for(self) -> datetime | None:
        """The slot of a schedule that this job stands for, before jitter and in the schedule's zone."""
        return None if (slot := self._row.scheduled_for) is None else in_schedules_zone(slot, self._row.metadata)

    @property
    def started_at(self) -> datetime | None:
        """When the latest attempt began."""
        return to_datetime_or_none(self._row.started_at)

    @property
    def finished_at(self) -> datetime | None:
        return to_datetime_or_none(self._row.finished_at)

    @property
    def expires_at(self) -> datetime | None:
        return to_datetime_or_none(self._row.expires_at)

    def to_dict(self) -> dict[str, Any]:
        """Return plain JSON values for showing, with ``arguments`` by name and secret-looking values masked."""
        shown = {name: getattr(self, name) for name in _SHOWN}
        shown["scheduled_for"] = to_datetime_or_none(self._row.scheduled_for)  # In UTC, like the other times.
        shown["arguments"] = self._arguments_by_name()
        try:
            shown["result"] = self._result_as_json()
        except PayloadError as error:
            shown["result"] = str(error)
        shown["metadata"] = unmarked(_read(self._row.metadata, dict[str, Any], {}))
        if self.steps:
            shown["steps"], shown["step_count"] = self.steps.items, self.steps.total
        plain: dict[str, Any] = masked(nearest_json(shown))
        return plain

    def summary(self) -> dict[str, Any]:
        """Return what a client gets when a handler returns this job: its id, status, times, progress and result."""
        shown = {name: getattr(self, name) for name in _SHOWN_TO_CLIENTS} | {"result": None}
        with suppress(PayloadError):
            shown["result"] = self._result_as_json()
        plain: dict[str, Any] = masked(nearest_json(shown), keep_links=True)
        return plain

    def _result_as_json(self) -> Any:
        result = self.result
        try:
            return nearest_json(result)
        except ValueError:  # A model with binary bytes has no JSON of its own.
            return unmarked(_read(self._row.result, Any, None))

    @cached_property
    def _call(self) -> tuple[list[Any], dict[str, Any]]:
        if self._task:
            with suppress(PayloadError, ConfigurationError, msgspec.DecodeError):
                return self._task.signature.decode(self._row.payload)
        return _read(self._row.payload, _CALL, ([], {}))

    def _arguments_by_name(self) -> dict[str, Any]:
        args, kwargs = map(unmarked, _read(self._row.payload, tuple[list[Any], dict[str, Any]], ([], {})))
        if self._task:
            with suppress(TypeError, ConfigurationError):
                return self._task.signature.by_name(args, kwargs)
        # Without a signature there are no names, so any text could be a secret.
        by_place = {f"#{place}": "***" if isinstance(each, str) else each for place, each in enumerate(args, 1)}
        return by_place | dict(kwargs)


def _read(stored: str | None, kind: Any, otherwise: T) -> T:
    """Decode a column as a type or with a codec. One that was spoilt by hand must not break a listing."""
    if not stored:
        return otherwise
    try:
        return cast("T", kind.decode(stored) if isinstance(kind, Codec) else msgspec.json.decode(stored, type=kind))
    except (msgspec.DecodeError, PayloadError):
        return otherwise


_SHOWN_TO_CLIENTS = ("id", "status", "created_at", "scheduled_at", "started_at", "finished_at", "progress")
_SHOWN = (
    *("id", "task_name", "status", "queue", "priority", "key", "partition", "schedule_name"),
    *("retry_count", "max_retries"),
    *("created_at", "scheduled_at", "scheduled_for", "started_at", "finished_at", "expires_at"),
    *("parent_id", "waiting_for", "error", "failures", "progress"),
)


@dataclass(frozen=True)
class JobPage:
    """One page of jobs, newest first. For the next, pass ``before=page.next_before``, which is ``None`` at the end."""

    items: Sequence[QueuedTaskRecord]
    next_before: int | None

    def __iter__(self) -> Iterator[QueuedTaskRecord]:
        return iter(self.items)

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int) -> QueuedTaskRecord:
        return self.items[index]
