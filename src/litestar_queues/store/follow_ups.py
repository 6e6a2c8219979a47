"""The jobs that follow a final failure: the task's own ``on_failure``, and the queue's alert.

Any process may write an ending, so what its own code does not say is read from the job and the stored task options.
"""

from collections.abc import Sequence
from typing import Any

import msgspec

from litestar_queues.jobs.options import JobTemplate, RunOptions
from litestar_queues.jobs.rows import JobRow
from litestar_queues.jobs.states import JobStatus
from litestar_queues.store.db.database import Connection
from litestar_queues.store.jobs.enqueue import insert_follow_ups
from litestar_queues.store.jobs.transitions import Follower
from litestar_queues.store.schedules import task_options as stored_options
from litestar_queues.tasks.definition import Task
from litestar_queues.tasks.registry import TaskRegistry


class FollowUps(Follower):
    def __init__(self, db: Connection, tasks: TaskRegistry, alert: Task[..., Any] | None) -> None:
        super().__init__(db)
        self._tasks = tasks
        self._alert = alert

    async def follow(self, jobs: Sequence[JobRow], now: int) -> None:
        failed = [job for job in jobs if job.status in (JobStatus.FAILED, JobStatus.EXPIRED)]
        if not failed:
            return
        stored = await self._stored({stored_options.QUEUE, *(job.task_name for job in failed)})
        alert = self._alert.name if self._alert else RunOptions.stored(stored.get(stored_options.QUEUE)).on_failure
        # The task to enqueue, its payload, and the failed job. An alert's one argument is that job's id.
        wanted: list[tuple[str, str | None, JobRow]] = []
        for job in (job for job in failed if job.task_name != alert):
            if name := self._follow_up_of(job, stored.get(job.task_name)):
                wanted.append((name, None, job))
            if alert:
                wanted.append((alert, f"[[{job.id}],{{}}]", job))
        if wanted:
            templates = await self._templates({name for name, _, _ in wanted})
            new = [(templates[name]._replace(context=job.context), payload, job.id) for name, payload, job in wanted]
            await insert_follow_ups(self.db, new)

    def _follow_up_of(self, job: JobRow, stored: str | None) -> str | None:
        task = self._tasks.find(job.task_name)
        of_task = RunOptions.stored(task.template.options if task else stored)
        return of_task.on_failure or RunOptions.stored(job.options).on_failure

    async def _templates(self, names: set[str]) -> dict[str, JobTemplate]:
        stored = await self._stored(names)

        def template_of(name: str) -> JobTemplate:
            if task := self._tasks.find(name):
                return task.template
            if name in stored:
                return JobTemplate.build(name, msgspec.json.decode(stored[name]))
            return stored_options.lacking_options(JobTemplate(name), {})

        return {name: template_of(name) for name in names}

    async def _stored(self, names: set[str]) -> dict[str, str]:
        """Return the stored options of those tasks that this process does not have."""
        unknown = [name for name in names if not self._tasks.find(name)]
        return await stored_options.get_many(self.db, unknown) if unknown else {}
