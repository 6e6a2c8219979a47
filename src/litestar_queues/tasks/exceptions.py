"""What a task raises to steer its own job."""

from litestar_queues.times import Duration
from litestar_queues.validation import seconds


class Retry(Exception):
    """Raised by a task to try again after ``delay`` instead of the usual backoff. It uses one of the job's retries."""

    delay: float | None = None

    def __init__(self, reason: str = "the task asked to be retried", *, delay: Duration | None = None) -> None:
        super().__init__(reason)
        self.delay = None if delay is None else seconds(delay, "delay")


class Fail(Exception):
    """Raised by a task to fail its job now, whatever retries are left."""
