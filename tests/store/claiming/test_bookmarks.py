"""A backlog behind a transaction that stays open, which keeps PostgreSQL from removing dead index entries."""

import asyncio

import asyncpg
import pytest
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

from litestar_queues import Worker, WorkerConfig, task
from tests.store.db.test_plans import Meter
from tests.support.probes import JOBS, Probe, on_postgres
from tests.support.queue import async_url, run_sql, until

pytestmark = on_postgres

DEAD = 50_000
NO_POLLING = WorkerConfig(concurrency=1, lease=600, poll_interval=600, maintenance_interval=600)


@pytest.fixture
async def bury(url, echo):
    """Open a transaction for the rest of the test, and leave dead entries at the head of the order."""
    report = await asyncpg.connect(url)

    async def bury(service):
        await service.enqueue_many(echo, [(1,)] * DEAD)
        await report.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        run_sql(url, f"UPDATE {JOBS} SET status = 'completed', finished_at = 1e17 WHERE status = 'pending'")

    yield bury
    await report.close()


class Steady:
    """A task that is too slow to be prefetched, so that each job takes a claim."""

    def __init__(self):
        self.notes = []

        @task("steady")
        async def run(note: object = None) -> None:
            self.notes.append(note)
            await asyncio.sleep(0.03)

        self.task = run

    async def ran(self, count):
        await until(lambda: len(self.notes) >= count)


async def test_claims_take_turns_and_keep_their_order_without_walking_the_dead_entries(url, open_service, bury):
    steady = Steady()
    service = await open_service(worker=NO_POLLING)
    await bury(service)
    for queue in ("default", "other"):
        await service.enqueue_many(steady.task.using(queue=queue), [([queue, number],) for number in range(100)])
    meter = Meter(url, service)
    async with Worker(service):
        await steady.ran(20)
        async with meter.measuring("backlog"):
            await steady.ran(80)
    assert steady.notes[:80] == [[queue, number] for number in range(40) for queue in ("default", "other")]
    assert meter.costs["backlog"] < 40 * DEAD  # Claims and peeks from the head would make over 100 walks.


async def test_no_job_waits_for_the_end_of_the_backlog(url, open_service, echo, bury):
    steady, failing = Steady(), Probe("failing", error=ValueError(), retries=1, priority=1)
    service = await open_service(worker=NO_POLLING)
    await bury(service)
    engine = create_async_engine(async_url(url))
    async with AsyncSession(engine) as session:
        late = await service.enqueue(echo.using(session=session), "late")
        await service.enqueue_many(steady.task, [()] * 5000)
        async with Worker(service):
            await steady.ran(20)
            await session.commit()
            others = [echo.using(priority=1), echo.using(queue="other"), echo.using(priority=2, delay=0.1)]
            new = [await service.enqueue(each, "new") for each in others]
            retried = await service.enqueue(failing.task)
            ended = [await job.wait(30) for job in (late, *new, retried)]
    await engine.dispose()
    assert [job.status for job in ended] == ["completed"] * 4 + ["failed"]
    assert len(failing.starts) == 2


async def test_a_burst_leaves_only_the_paused_queue(open_service, echo, bury):
    capped = Probe("capped", max_concurrent=2)
    service = await open_service()
    await bury(service)
    await service.pause_queue("paused")
    for each in (echo, echo.using(queue="paused"), echo.using(priority=-1)):
        await service.enqueue_many(each, [("small",)] * 3000 + [("large" * 5000,)] * 5 + [("small",)] * 3000)
    await service.enqueue_many(capped.task, [()] * 50)
    await Worker(service, burst=True).run()
    assert await service.count_jobs(status="pending") == await service.count_jobs(queue="paused") == 6005
    assert await service.count_jobs(status="completed") == DEAD + 2 * 6005 + 50
