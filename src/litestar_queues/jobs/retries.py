"""How long an attempt may take, how often a job is tried, and when the next try is."""

import random
from functools import lru_cache

import msgspec

DEFAULT_TIMEOUT = 3600.0


class RunOptions(msgspec.Struct, frozen=True):
    """The options that govern a job's attempts, in seconds. An unset timeout is the platform's."""

    retries: int = 0
    retry_backoff: float = 1.0
    retry_max_delay: float = 3600.0
    timeout: float | msgspec.UnsetType | None = msgspec.UNSET
    on_failure: str | None = None
    """The name of the task that follows a final failure."""

    @staticmethod
    @lru_cache(maxsize=4096)
    def stored(*layers: str | None) -> "RunOptions":
        """Read stored options. A later layer overrides an earlier one, unless an edit by hand has spoilt it."""
        try:
            merged = {name: value for layer in layers if layer for name, value in msgspec.json.decode(layer).items()}
            return msgspec.convert(merged, RunOptions)
        except (msgspec.MsgspecError, AttributeError):
            return RunOptions.stored(*layers[:-1])

    def backoff(self, retry_count: int) -> float:
        """Return the wait before the next try: doubled each time, plus up to a quarter at random."""
        delay = self.retry_backoff * 2.0 ** min(retry_count, 64) * random.uniform(1, 1.25)
        return min(delay, self.retry_max_delay)


def unfit_wait(times_unfit: int) -> float | None:
    """Return how long a job that does not fit its task waits for other code, or ``None`` once that makes a day."""
    return min(0.25 * 1.5**times_unfit, 300) if times_unfit < 305 else None
