"""Enqueues that share a commit do not share a failure."""

import asyncio
import multiprocessing

import pytest

from litestar_queues import QueueConfig, QueueService, StoreError
from tests.store.db.test_postgres_connections import SESSIONS
from tests.support.queue import run_sql

REFUSE_POISON = {
    "sqlite": "CREATE TRIGGER refuse BEFORE INSERT ON litestar_queues_jobs WHEN NEW.payload LIKE '%poison%' "
    "BEGIN SELECT RAISE(ABORT, 'refused'); END",
    "postgresql": "ALTER TABLE litestar_queues_jobs ADD CHECK (payload NOT LIKE '%poison%')",
}


@pytest.mark.parametrize("is_keyed", [False, True])
async def test_a_job_that_the_database_refuses_fails_alone(open_service, url, echo, is_keyed):
    service = await open_service()
    run_sql(url, REFUSE_POISON[url.partition(":")[0]])
    given = ["poison" if index in (7, 8, 29) else index for index in range(30)]
    enqueues = (service.enqueue(echo.using(key=str(at)) if is_keyed else echo, each) for at, each in enumerate(given))
    results = await asyncio.gather(*enqueues, return_exceptions=True)

    assert [isinstance(each, StoreError) for each in results] == [each == "poison" for each in given]
    expected = [(job.id, (each,)) for job, each in zip(results, given, strict=True) if each != "poison"]
    assert [(job.id, job.args) for job in await service.list_jobs()][::-1] == expected


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
async def test_an_enqueue_in_a_forked_child_raises_at_once(open_service, echo):
    service = await open_service()
    await asyncio.gather(*(service.enqueue(echo) for _ in range(5)))

    def in_child():
        for each in (echo, echo.using(key="k")):
            with pytest.raises(StoreError, match="forked"):
                asyncio.run(service.enqueue(each))

    child = multiprocessing.get_context("fork").Process(target=in_child, daemon=True)
    child.start()
    await asyncio.to_thread(child.join, 20)
    assert child.exitcode == 0
    await service.enqueue(echo)
    assert await service.count_jobs() == 6


async def test_concurrent_enqueues_share_their_commits(open_service, url, echo):
    service = await open_service()
    await asyncio.gather(*(service.enqueue(echo) for _ in range(100)))
    # Jobs of one statement have one time. The first goes alone, and a server takes the rest in two even groups.
    sizes = run_sql(url, "SELECT count(*) FROM litestar_queues_jobs GROUP BY created_at ORDER BY created_at")
    assert sizes == ([(1,), (50,), (49,)] if url.startswith("postgres") else [(1,), (99,)])


async def test_a_caller_that_enqueues_alone_starts_no_task(open_service, echo):
    service, loop, started = await open_service(), asyncio.get_running_loop(), []
    await service.enqueue(echo)

    def start(loop, work, **options):
        started.append(work)
        return asyncio.Task(work, loop=loop, **options)

    loop.set_task_factory(start)
    try:
        for _ in range(3):
            await service.enqueue(echo)
    finally:
        loop.set_task_factory(None)
    assert started == []


async def test_a_plain_enqueue_needs_no_round_trip_to_commit(postgres_url, echo):
    async with QueueService(QueueConfig(queue_backend=postgres_url)) as service:
        await service.enqueue(echo)
        latest = run_sql(postgres_url, f"SELECT query {SESSIONS} ORDER BY query_start DESC LIMIT 1")
    assert "INSERT INTO litestar_queues_jobs" in latest[0][0]
