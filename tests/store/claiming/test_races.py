"""Claims and endings that meet at a lock, in an order that the test sets."""

import asyncio

import asyncpg

from litestar_queues import Partition, QueueConfig, QueueService, task
from litestar_queues.jobs.outcomes import Outcome, OutcomeKind
from litestar_queues.store.claiming import claims
from litestar_queues.store.claiming.requests import ClaimRequest, Placer, WorkerSpec
from litestar_queues.store.jobs.transitions import apply_outcomes
from tests.support.queue import until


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
