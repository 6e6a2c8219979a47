"""The log lines of failed attempts."""

import asyncio
import logging
from collections import Counter
from contextvars import Context

from litestar_queues.encoding.masking import masked
from litestar_queues.formatting import in_words, printable
from litestar_queues.jobs.outcomes import Outcome, OutcomeKind
from litestar_queues.observability.logs import log_job, traceback_for_log
from litestar_queues.times import SECOND

_MOST_ALIKE, _PERIOD = 100, 1.0


def fate_and_traceback(failure: Outcome) -> tuple[str, str]:
    """Return the end of the log line of a failed attempt, or of a step's failed try."""
    is_final = failure.kind is OutcomeKind.FAILED
    fate = "for good" if is_final else f"and is due again in {in_words(failure.delay / SECOND)}"
    return fate, traceback_for_log(failure.traceback or "")


class FailureLog:
    """In an outage, thousands of attempts a second fail alike. Past a point, those that will be retried are counted."""

    def __init__(self, logger: logging.Logger) -> None:
        self._logger = logger
        self._retries: Counter[tuple[str, str]] = Counter()

    def write(self, outcome: Outcome) -> None:
        job = outcome.job
        if outcome.kind is OutcomeKind.RETRY:
            if not self._retries:
                asyncio.get_running_loop().call_later(_PERIOD, self.flush, context=Context())
            self._retries[alike := (job.task_name, (outcome.error or "").partition(":")[0])] += 1
            if self._retries[alike] > _MOST_ALIKE:
                return
        elif outcome.kind is OutcomeKind.UNFIT:
            message = "does not fit this code, so it waits for a worker with other code. %s"
            log_job(self._logger.warning, job, message, printable(masked(outcome.error or "")))
            return
        log = self._logger.error if outcome.kind is OutcomeKind.FAILED else self._logger.warning
        log_job(log, job, "failed on attempt %d, %s.\n%s", job.retry_count + 1, *fate_and_traceback(outcome))

    def flush(self) -> None:
        for (task_name, kind), count in self._retries.items():
            if count > _MOST_ALIKE:
                message = "%d more attempts of %r failed with %s, and are due again. Their jobs have the tracebacks."
                self._logger.warning(
                    message, count - _MOST_ALIKE, task_name, printable(kind), extra={"task": task_name}
                )
        self._retries.clear()
