"""What a cloud back end means for a job: where it runs, and for how long it may."""

from collections.abc import Iterable
from typing import Any

from litestar_queues.config.cloud import CloudRunJobsConfig, CloudTasksConfig
from litestar_queues.errors import ConfigurationError
from litestar_queues.formatting import in_words
from litestar_queues.jobs.options import DEFAULT_TIMEOUT, RunOptions
from litestar_queues.tasks.definition import Task

EXECUTION_OVERHEAD = 120
"""What an execution gets beyond its job's timeout, for starting the app and storing the outcome."""


class Platform:
    def __init__(self, backend: CloudTasksConfig | CloudRunJobsConfig) -> None:
        self.tasks = backend if isinstance(backend, CloudTasksConfig) else None
        self.jobs = backend.cloud_run_jobs if isinstance(backend, CloudTasksConfig) else backend

    def runs_as_execution(self, queue: str) -> bool:
        return self.jobs is not None and (self.tasks is None or queue in self.jobs.queues)

    def time_limit(self, *, as_execution: bool) -> float:
        """When Google stops waiting for an attempt."""
        if self.jobs and (as_execution or not self.tasks):
            return self.jobs.longest_execution_seconds
        return self.tasks.dispatch_deadline_seconds if self.tasks else 0

    def default_timeout(self, *, as_execution: bool) -> float:
        limit = self.time_limit(as_execution=as_execution)
        return min(DEFAULT_TIMEOUT, limit - EXECUTION_OVERHEAD if as_execution else 0.9 * limit)

    def execution_timeout(self, *options: str | None) -> float:
        """How long the execution of a job with these stored options may last."""
        timeout, limit = RunOptions.stored(*options).timeout, self.time_limit(as_execution=True)
        if not isinstance(timeout, float):
            timeout = limit if timeout is None else self.default_timeout(as_execution=True)
        return min(timeout + EXECUTION_OVERHEAD, limit)

    def check(self, tasks: Iterable[Task[..., Any]]) -> None:
        """Refuse an explicit timeout that Google would cut short."""
        for task in tasks:
            timeout = RunOptions.stored(task.template.options).timeout
            as_execution = self.runs_as_execution(task.template.queue)
            limit = self.time_limit(as_execution=as_execution)
            if (timeout is None and not as_execution) or (isinstance(timeout, float) and timeout >= limit):
                given = f"a timeout of {in_words(timeout)}" if timeout else "timeout=None"
                reason = _EXECUTION_TOO_SHORT if as_execution else _DEADLINE_TOO_SHORT
                raise ConfigurationError(f"Task {task.name!r} has {given}, but {reason.format(in_words(limit))}")


_EXECUTION_TOO_SHORT = "a Cloud Run Job is stopped after {} (longest_execution). Lower the timeout, or split the work."
_DEADLINE_TOO_SHORT = (
    "Cloud Tasks waits only {} for it. Lower the timeout; or raise dispatch_deadline, and the Cloud Run service's "
    "request timeout with it, up to 30 minutes; or put the task on a queue that cloud_run_jobs= runs."
)
