"""What ``current_job()`` returns in a child process."""

import threading
import time
from typing import Any

from litestar_queues.jobs.rows import JobRow
from litestar_queues.store.claiming.prefetching import StartPermit
from litestar_queues.tasks.definition import Task
from litestar_queues.worker.execution.attempt import Attempt
from litestar_queues.worker.execution.processes.link import Link
from litestar_queues.worker.execution.processes.messages import Progressed

_PROGRESS_INTERVAL = 0.05
_ALREADY_PERMITTED = StartPermit(0, 0)


class ChildAttempt(Attempt):
    """Sends its latest progress to the worker, at a pace that a task's tight loop cannot force."""

    def __init__(self, job: JobRow, task: Task[..., Any], link: Link) -> None:
        super().__init__(job, task, self._send_soon, _ALREADY_PERMITTED)
        self._link = link
        self._lock = threading.RLock()
        self._next_at = 0.0
        self._is_over = False

    def set_progress(self, progress: str | None) -> None:
        if not self._link.is_in_fork:
            with self._lock:
                super().set_progress(progress)

    def close(self) -> None:
        """Send the last progress. Any that a leftover thread reports must not pass for the next job's."""
        if not self._link.is_in_fork:
            with self._lock:
                self._send()
                self._is_over = True

    def _send_soon(self) -> None:
        if (wait := self._next_at - time.monotonic()) > 0:
            self._link.loop.call_soon_threadsafe(self._link.loop.call_later, wait, self._send)
        else:
            self._send()

    def _send(self) -> None:
        with self._lock:
            if self.progress != self.saved_progress and not self._is_over:
                self.saved_progress, self._next_at = self.progress, time.monotonic() + _PROGRESS_INTERVAL
                self._link.send(Progressed(self.progress))
