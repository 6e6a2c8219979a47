"""The live workers, and whether any of them can take a job."""

from shlex import quote
from typing import Self

from litestar_queues.jobs.reports import Reason, ReasonKind, WorkerInfo
from litestar_queues.store.db.database import Connection
from litestar_queues.store.processes import registry


class LiveWorkers:
    def __init__(self, live: list[tuple[WorkerInfo, list[str]]], problems: dict[str, str]) -> None:
        self.all = [worker for worker, _ in live]
        self._tasks = {worker.id: set(tasks) for worker, tasks in live}
        self._problems = problems

    @classmethod
    async def read(cls, db: Connection) -> Self:
        return cls(await registry.live_workers(db), dict(await registry.live_problems(db)))

    @property
    def known_tasks(self) -> set[str]:
        return set().union(*self._tasks.values())

    def able_to_run(self, task_name: str, queue: str) -> list[WorkerInfo]:
        return [worker for worker in self._serving(queue) if task_name in self._tasks[worker.id]]

    def lack_for(self, task_name: str, queue: str) -> Reason | None:
        """Return why no worker will take a task's jobs from a queue."""
        if not self._serving(queue):
            command = f"litestar queues worker --queue {quote(queue)}"
            return Reason(ReasonKind.NO_WORKER, f"The queue {queue!r} has no live worker. Start one with `{command}`.")
        if not self.able_to_run(task_name, queue):
            return Reason(
                ReasonKind.UNKNOWN_TASK,
                f"The queue {queue!r} has jobs of {task_name!r}, which none of its workers knows. "
                "Start a worker that imports the task, or cancel the jobs.",
            )
        return None

    def problem_of(self, worker: WorkerInfo) -> str | None:
        problem = self._problems.get(worker.id)
        return problem and f"The worker {worker.host}:{worker.pid} is held up. {problem}"

    def _serving(self, queue: str) -> list[WorkerInfo]:
        return [worker for worker in self.all if worker.queues is None or queue in worker.queues]
