"""For an app's own tests: see what was enqueued, run it, and move the clock, on the real store and runner."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from datetime import datetime
from typing import Any, Self

from litestar import Litestar

from litestar_queues import validation
from litestar_queues.blocking import Blocking, on_loop
from litestar_queues.config.queue import QueueConfig
from litestar_queues.errors import ConfigurationError
from litestar_queues.jobs.options import DEFAULT_TIMEOUT, OCCURRENCE_PREFIX
from litestar_queues.jobs.records import QueuedTaskRecord
from litestar_queues.jobs.states import JobStatus
from litestar_queues.plugin import QueuePlugin
from litestar_queues.service import QueueService
from litestar_queues.store.claiming import claims, lines, queue_head
from litestar_queues.store.claiming.requests import ClaimRequest
from litestar_queues.store.db.database import Connection
from litestar_queues.store.db.location import URL_VARIABLE
from litestar_queues.tasks.definition import Task
from litestar_queues.times import Duration, micros, to_datetime
from litestar_queues.worker.single_jobs import SingleJobRunner

__all__ = ["QueueTester"]


class QueueTester:
    """A queue whose jobs run only when the test says so, one at a time. Use it as a context manager.

    Args:
        target: An app with ``QueuePlugin``, whose dependencies tasks receive, or a service. Either is opened unless
            it already is, as inside a test client. By default, a new service in memory.
        replay: Start each workflow again from the top after every step, which shows code that is unsafe to repeat.
    """

    def __init__(self, target: Litestar | QueueService | None = None, *, replay: bool = False) -> None:
        self._replay = replay
        self._app = target if isinstance(target, Litestar) else None
        plugins = self._app.plugins if self._app else ()
        self._plugin = next((each for each in plugins if isinstance(each, QueuePlugin)), None)
        if self._plugin:
            self.service = self._plugin.service
        elif isinstance(target, QueueService | None):
            self.service = target or QueueService(QueueConfig(queue_backend="memory"))
        else:
            raise ConfigurationError("QueueTester takes an app that has QueuePlugin, a QueueService, or nothing.")
        if self.service.config.cloud:
            raise ConfigurationError("QueueTester runs jobs itself. Give the test execution_backend='local'.")
        # Jobs written under a moved clock would stall the schedules of a database that is in use.
        if self.service.config.queue_backend is None and not os.environ.get(URL_VARIABLE, "").strip():
            raise ConfigurationError(
                "A test must not share the app's own SQLite file. "
                f"Set {URL_VARIABLE}=memory for the tests, or give QueueConfig a queue_backend= made for them."
            )

    async def __aenter__(self) -> Self:
        # A lifespan must end in the task that began it, and a fixture's two halves run in different ones.
        ready, self._finished = asyncio.Event(), asyncio.Event()

        async def hold_open() -> None:
            async with self._opened():
                ready.set()
                await self._finished.wait()

        self._holding = asyncio.create_task(hold_open())
        self._holding.add_done_callback(lambda _: ready.set())
        await ready.wait()
        if self._holding.done():
            self._holding.result()
        return self

    async def __aexit__(self, *error: object) -> None:
        self._finished.set()
        await self._holding

    @property
    def sync(self) -> Blocking:
        """The same calls for a blocking test: ``with QueueTester(app).sync as queue:``."""
        return Blocking(self, lambda: self.service.loop)

    async def enqueued(self, task: Task[..., Any] | str | None = None) -> list[QueuedTaskRecord]:
        """Return the waiting jobs of a task, or of all, oldest first. Occurrences of schedules are left out."""
        name = None if task is None else self.service.tasks.resolve(task).name
        waiting: dict[int, QueuedTaskRecord] = {}
        for status in (JobStatus.SCHEDULED, JobStatus.PENDING):
            before = None
            while page := await self.service.list_jobs(task_name=name, status=status, before=before):
                waiting |= {job.id: job for job in page if not (job.key or "").startswith(OCCURRENCE_PREFIX)}
                before = page[-1].id
        return [waiting[job_id] for job_id in sorted(waiting)]

    async def assert_enqueued(self, task: Task[..., Any] | str, /, *args: Any, **kwargs: Any) -> QueuedTaskRecord:
        """Return the one waiting job of a task, or fail. Any arguments are compared with all of the job's."""
        __tracebackhide__ = True
        found = self.service.tasks.resolve(task)
        signature, matching = found.signature, await self.enqueued(found)
        if args or kwargs:
            wanted = signature.by_name(*signature.decode(signature.encode(args, kwargs)))
            matching = [job for job in matching if signature.by_name(job.args, job.kwargs) == wanted]
        if len(matching) != 1:
            waiting = [f"\n  {job.task_name} {job.to_dict()['arguments']}" for job in (await self.enqueued())[:20]]
            raise AssertionError(
                f"Expected one waiting job of {found.name!r}{' with these arguments' if args or kwargs else ''}, "
                f"and found {len(matching)}. Waiting:{''.join(waiting) or ' nothing.'}"
            )
        return matching[0]

    async def run_due(self) -> list[QueuedTaskRecord]:
        """Run jobs until none is due. Return each job as it stood after each attempt, in order."""
        return await self.advance(0)

    async def advance(self, by: Duration | datetime) -> list[QueuedTaskRecord]:
        """Move the clock by a duration or to a time, running each job when it falls due. Return as ``run_due`` does."""
        return await on_loop(self.service.loop, self._run_until(await self._moment(by)))

    async def jump(self, by: Duration | datetime) -> None:
        """Move the clock and run nothing, as if all workers were down meanwhile."""
        moment = await self._moment(by)
        self.service.store.database.scope.clock_offset += max(0, moment - await self._clock())

    async def now(self) -> datetime:
        """Return the time on the queue's clock, which goes on ticking between moves."""
        return to_datetime(await self._clock())

    @asynccontextmanager
    async def _opened(self) -> AsyncIterator[None]:
        async with AsyncExitStack() as opened:
            if not self.service.is_open:
                whole = self._plugin.without_worker(self._app) if self._plugin and self._app else self.service
                await opened.enter_async_context(whole)
            await on_loop(self.service.loop, self._take_over())
            opened.callback(setattr, self.service, "replays_steps", self.service.replays_steps)
            self.service.replays_steps = self._replay
            yield

    async def _take_over(self) -> None:
        if self._plugin:
            await self._plugin.stop_worker()
        else:
            await self.service.declare_at_start()
        self._attempts = SingleJobRunner(self.service, self._app, DEFAULT_TIMEOUT)

    async def _run_until(self, end: int) -> list[QueuedTaskRecord]:
        database, ran = self.service.store.database, []
        one_job = ClaimRequest(most=1, free_slots=1, by_lane=True, promote=True, turns={})
        while True:
            async with self._attempts.claiming() as active:
                await database.write_each(lines.promote_rated)
                claim = await database.write(claims.claim_next, active.worker, one_job)
                await self._attempts.run(active, claim)
                ran += [record for job in claim.jobs if (record := await self.service.get_job(job.id))]
                if claim.jobs or claim.refused or claim.more:
                    continue
                now, due_in = await self._clock(), (await database.read(queue_head.peek, active.worker)).next_due_in
            if now >= end and (due_in is None or due_in > 0):
                return ran
            database.scope.clock_offset += max(0, end - now if due_in is None else min(due_in, end - now))

    async def _clock(self) -> int:
        return await self.service.store.database.read(Connection.now)

    async def _moment(self, by: Duration | datetime) -> int:
        now = await self._clock()
        if not isinstance(by, datetime):
            return now + micros(validation.seconds(by, "A move of the clock"))
        if (moment := validation.to_timestamp(by, "The time to move to")) < now:
            raise ConfigurationError(f"The clock cannot go back from {to_datetime(now)} to {by}.")
        return moment
