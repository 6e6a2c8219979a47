"""What a task raises to steer its own job, and what its steps and children raise in it."""

from litestar_queues.jobs.options import delay_in_seconds
from litestar_queues.jobs.records import QueuedTaskRecord
from litestar_queues.times import Duration
from litestar_queues.validation import seconds


class Retry(Exception):
    """Raised by a task to try again after ``delay`` instead of the usual backoff. It uses one of the job's retries."""

    delay: float | None = None

    def __init__(self, reason: str = "the task asked to be retried", *, delay: Duration | None = None) -> None:
        super().__init__(reason)
        self.delay = None if delay is None else seconds(delay, "delay")


class Snooze(Exception):
    """Raised by a task to run again after ``delay``. It is no failure, and uses no retry."""

    delay: float

    def __init__(self, delay: Duration) -> None:
        self.delay = delay_in_seconds(delay, "delay")
        super().__init__(self.delay)


class Fail(Exception):
    """Raised by a task to fail its job now, whatever retries are left."""


class StepFailed(Exception):
    """Stands for a step's error that could not be raised again as its own class on a replay.

    Attributes:
        step: The step's name.
        error_type: The name of the error's class.
        message: The error's text.
    """

    def __init__(self, step: str, error_type: str, message: str) -> None:
        super().__init__(step, error_type, message)
        self.step, self.error_type, self.message = step, error_type, message

    def __str__(self) -> str:
        return f"The step {self.step!r} raised {self.error_type}: {self.message}".removesuffix(": ")


class ChildFailed(Exception):
    """A child job failed, expired or was cancelled. ``record`` shows it as it ended."""

    def __init__(self, record: QueuedTaskRecord) -> None:
        super().__init__(record)
        self.record = record

    def __str__(self) -> str:
        child = self.record
        return f"Job {child.id} of {child.task_name!r} ended as {child.status}. {child.error or ''}".rstrip()
