"""The fields that tie a log line to its job: ``job_id``, ``task`` and ``attempt``."""

import logging
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from litestar_queues.encoding.masking import masked
from litestar_queues.formatting import printable
from litestar_queues.jobs.records import QueuedTaskRecord
from litestar_queues.jobs.rows import JobRow
from litestar_queues.tasks.context import JobContext, active_job

logger = logging.getLogger(__name__)

_OUTSIDE_A_JOB = dict.fromkeys(("job_id", "task", "attempt"))


def job_log_fields() -> dict[str, object]:
    """Return ``job_id``, ``task`` and ``attempt`` of the job that the caller runs in. Outside one, return nothing."""
    job = active_job.get(None)
    return fields_of(job.record) if job else {}


class JobLogFilter(logging.Filter):
    """On a handler, gives every record ``job_id``, ``task`` and ``attempt``, which are ``None`` outside a job.

    It must run on the thread that logs, so where a queue handler feeds a listener, put it on the queue handler.
    """

    def filter(self, record: logging.LogRecord) -> bool:
        for name, value in (job_log_fields() or _OUTSIDE_A_JOB).items():
            vars(record).setdefault(name, value)
        return True


@contextmanager
def log_attempts(job: JobContext) -> Iterator[None]:
    """A hook that logs the start and the end of every attempt, at INFO."""
    record, started = job.record, time.monotonic()
    subject, fields = (record.id, record.task_name, job.attempt), fields_of(record)
    logger.info("Job %d of %r starts attempt %d.", *subject, extra=fields)
    try:
        yield
    finally:
        seconds = time.monotonic() - started
        fields |= {"outcome": job.outcome, "seconds": seconds}
        logger.info("Job %d of %r ended attempt %d after %.3f s: %s.", *subject, seconds, job.outcome, extra=fields)


def log_job(log: Callable[..., None], job: JobRow, predicate: str, *args: object) -> None:
    """Log a sentence about a job, with its fields. ``log`` is a logger's method, such as ``logger.warning``."""
    log(f"Job %d of %r {predicate}", job.id, job.task_name, *args, extra=fields_of(job), stacklevel=2)


def fields_of(job: JobRow | QueuedTaskRecord) -> dict[str, object]:
    return {"job_id": job.id, "task": job.task_name, "attempt": job.retry_count + 1}


def traceback_for_log(error: BaseException | str) -> str:
    """Mask a traceback and indent it, so that text in an exception cannot pass for a log line of its own."""
    report = error if isinstance(error, str) else "".join(traceback.format_exception(error))
    return "\n".join(f"    {printable(line)}" for line in masked(report).splitlines())
