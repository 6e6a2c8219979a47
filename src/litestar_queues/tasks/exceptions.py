"""What a task raises to steer its own job."""

from datetime import timedelta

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
        amount = delay.total_seconds() if isinstance(delay, timedelta) else delay
        # A delay is often a time less now, and that time may have passed.
        self.delay = 0.0 if isinstance(amount, int | float) and amount < 0 else seconds(delay, "delay")
        super().__init__(self.delay)


class Fail(Exception):
    """Raised by a task to fail its job now, whatever retries are left."""
