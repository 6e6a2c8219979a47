"""Claims and endings that meet at a lock, in an order that the test sets."""

import asyncio

import asyncpg
import pytest
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

from litestar_queues import Partition, QueueConfig, QueueService, Worker, task
from litestar_queues.jobs.outcomes import Outcome, OutcomeKind
from litestar_queues.store.claiming import claims
from litestar_queues.store.claiming.requests import ClaimRequest, Placer, WorkerSpec
from litestar_queues.store.jobs.transitions import apply_outcomes
from litestar_queues.testing import QueueTester
from tests.support.queue import async_url, run_sql, until


async def test_a_partition_goes_on_when_its_job_leaves_the_tasks_line_during_a_claim(postgres_url):
    @task("deliver", max_concurrent=1, partition=Partition("customer", max_concurrent=1))
    async def deliver(customer: str) -> None: ...

    async with QueueService(QueueConfig(queue_backend=postgres_url)) as service:
        write, placer = service.store.database.write, Placer(deliver.selector, deliver.signature.decode)
        worker = WorkerSpec("worker", {"deliver": deliver.limits}, None, 10**9, {"deliver": placer})

        async def claim():
            return (await write(claims.claim_next, worker, ClaimRequest(1, 1, {}))).jobs

        await service.enqueue(deliver, "a")
        [holder] = await claim()
        await service.enqueue(deliver, "b")
        assert await claim() == []
        await service.enqueue(deliver, "b")

        outsider, waiting = await asyncpg.connect(postgres_url), []
        waiters = "SELECT count(*) >= $1 FROM pg_locks WHERE NOT granted"
        async with outsider.transaction():
            await outsider.execute("SELECT FROM litestar_queues_rate_windows FOR UPDATE")
            for step in (write(apply_outcomes, [Outcome(holder, OutcomeKind.COMPLETED)]), claim()):
                waiting.append(asyncio.ensure_future(step))
                await until(lambda: outsider.fetchval(waiters, len(waiting)))
        await outsider.close()
        await asyncio.gather(*waiting)

        assert await claim()


@pytest.mark.parametrize("limits", [{"max_concurrent": 1}, {"partition": Partition("customer", ordered=True)}])
async def test_a_job_that_absorbs_a_transactions_request_is_promoted_meanwhile(postgres_url, limits):
    running, release = asyncio.Event(), asyncio.Event()

    @task(**limits)
    async def deliver(customer: str) -> None:
        running.set()
        await release.wait()

    engine = create_async_engine(async_url(postgres_url))
    async with QueueService(QueueConfig(queue_backend=postgres_url)) as service:
        holder, keyed = await service.enqueue(deliver, "a"), await service.enqueue(deliver.using(key="k"), "a")
        async with Worker(service), AsyncSession(engine) as session:
            await running.wait()
            await until(lambda: run_sql(postgres_url, "SELECT FROM litestar_queues_jobs WHERE status = 'blocked'"))
            await service.enqueue(deliver.using(key="k", session=session), "a")
            release.set()
            await holder.wait(timeout=20)
            assert (await keyed.refresh()).status == "pending"
            assert not run_sql(postgres_url, "SELECT FROM litestar_queues_jobs WHERE status = 'blocked'")
            await session.commit()
            assert (await keyed.wait(timeout=20)).status == "completed"
    await engine.dispose()


@pytest.mark.parametrize(
    ("limits", "options"),
    [
        ({"max_concurrent": 1}, {}),
        ({"partition": Partition("customer", max_concurrent=1)}, {}),
        ({"partition": Partition("customer", ordered=True)}, {}),
        ({}, {"key": "k", "debounce": 0}),
    ],
)
async def test_a_job_that_is_locked_when_its_turn_comes_starts_once_it_is_free(postgres_url, limits, options):
    """A claim holds such a lock on a job that was blocked just as it reached for it, and never looks at the job."""
    running, release = asyncio.Event(), asyncio.Event()

    @task(**limits)
    async def deliver(customer: str) -> None:
        running.set()
        await release.wait()

    async with QueueService(QueueConfig(queue_backend=postgres_url)) as service, Worker(service):
        holder = await service.enqueue(deliver.using(**options), "a")
        await running.wait()
        waiting = await service.enqueue(deliver.using(**options), "a")
        await until(lambda: run_sql(postgres_url, "SELECT FROM litestar_queues_jobs WHERE status = 'blocked'"))
        outsider = await asyncpg.connect(postgres_url)
        async with outsider.transaction():
            await outsider.execute("SELECT FROM litestar_queues_jobs WHERE status = 'blocked' FOR UPDATE")
            release.set()
            await holder.wait(timeout=20)
        await outsider.close()
        assert (await waiting.wait(timeout=20)).status == "completed"
        # The last reminder may fall due only after the job has run.
        await until(
            lambda: not run_sql(postgres_url, "SELECT FROM litestar_queues_rate_windows WHERE kind <> 'starts'")
        )


async def test_an_ordered_partition_goes_on_when_its_first_job_moves_out_during_a_claim(postgres_url):
    @task(partition=Partition("owner", ordered=True))
    async def sync(owner: str) -> None: ...

    engine, debounced = create_async_engine(async_url(postgres_url)), sync.using(key="ticket", debounce=600)
    async with QueueTester(QueueService(QueueConfig(queue_backend=postgres_url))) as queue:
        await debounced.enqueue("ann")
        async with AsyncSession(engine) as session:
            await debounced.using(session=session).enqueue("bob")
            behind = await sync.enqueue("ann")
            assert await queue.run_due() == []
            await session.commit()
        assert [job.id for job in await queue.advance(1)] == [behind.id]
    await engine.dispose()


async def test_a_locked_job_does_not_hold_up_the_rest_of_its_tasks_line(postgres_url):
    @task(max_concurrent=1)
    async def deliver() -> None: ...

    async with QueueService(QueueConfig(queue_backend=postgres_url)) as service:
        _, locked, *rest = await service.enqueue_many(deliver, [()] * 5)
        outsider = await asyncpg.connect(postgres_url)
        await outsider.execute(f"BEGIN; SELECT FROM litestar_queues_jobs WHERE id = {locked.id} FOR UPDATE")
        async with Worker(service):
            assert [(await job.wait(timeout=20)).status for job in rest] == ["completed"] * 3
            await outsider.close()
            assert (await locked.wait(timeout=20)).status == "completed"
