"""Claims of jobs that have just fallen due, which skip the promotion where that changes nothing."""

import asyncio
from datetime import UTC, datetime, timedelta

import pytest

from litestar_queues import Worker, task
from litestar_queues.jobs.options import Limits
from litestar_queues.store.claiming.claims import claim_next
from litestar_queues.store.claiming.requests import ClaimRequest, WorkerSpec
from litestar_queues.store.jobs.transitions import PROMOTED_AT_ONCE
from tests.support.probes import JOBS, move_clock
from tests.support.queue import run_sql, until

HOUR = timedelta(hours=1)


async def claim(service, most, names, turns=None):
    worker = WorkerSpec("worker", dict.fromkeys(names, Limits()), None, 10**15)
    request = ClaimRequest(most, most, turns or {}, promote=True, may_skip_promotion=True)
    return await service.store.database.write(claim_next, worker, request)


def ids(jobs):
    return [job.id for job in jobs]


def stored_statuses(url):
    return dict(map(tuple, run_sql(url, f"SELECT status, count(*) FROM {JOBS} GROUP BY status")))


@pytest.mark.parametrize("other_tasks", [0, 2000])
async def test_jobs_that_are_alike_go_by_due_time_and_are_never_pending(open_service, url, echo, other_tasks):
    service = await open_service()
    second = await service.enqueue_many(echo.using(delay=120), [(1,)] * 4)
    first = await service.enqueue_many(echo.using(delay=60), [(1,)] * 3)
    await service.enqueue(echo.using(delay=2 * HOUR), 1)
    move_clock(service, HOUR)
    names = [echo.name, *map(str, range(other_tasks))]
    assert ids((await claim(service, 5, names)).jobs) == ids([*first, *second[:2]])
    assert stored_statuses(url) == {"running": 5, "scheduled": 3}
    assert ids((await claim(service, 5, names)).jobs) == ids(second[2:])
    assert not (await claim(service, 5, names)).jobs


@pytest.mark.parametrize("ahead", [{"priority": 1, "delay": 120}, {"queue": "other", "delay": 120}, {}])
async def test_a_job_that_is_due_does_not_pass_one_that_is_ahead_of_it(open_service, echo, ahead):
    service = await open_service()
    await service.enqueue(echo.using(delay=60), 1)
    expected = await service.enqueue(echo.using(**ahead), 1)
    move_clock(service, HOUR)
    assert ids((await claim(service, 1, [echo.name], turns={0: "default"})).jobs) == [expected.id]


async def test_a_crowd_too_large_to_look_through_is_promoted(open_service, url, echo):
    service = await open_service()
    await service.enqueue_many(echo.using(delay=60), [(1,)] * PROMOTED_AT_ONCE)
    urgent = await service.enqueue(echo.using(delay=120, priority=1), 1)
    move_clock(service, HOUR)
    await claim(service, 1, [echo.name])
    assert stored_statuses(url) == {"running": 1, "pending": PROMOTED_AT_ONCE - 1, "scheduled": 1}
    assert ids((await claim(service, 1, [echo.name])).jobs) == [urgent.id]


async def test_jobs_that_the_worker_may_not_take_are_left_and_then_promoted(open_service, url, echo):
    @task
    async def foreign(): ...

    service = await open_service()
    await service.enqueue(foreign.using(delay=60))
    own = await service.enqueue(echo.using(delay=120), 1)
    move_clock(service, HOUR)
    assert ids((await claim(service, 5, [echo.name])).jobs) == [own.id]
    assert not (await claim(service, 5, [echo.name])).jobs
    assert stored_statuses(url) == {"running": 1, "pending": 1}


async def test_a_paused_queue_keeps_its_due_jobs(open_service, echo):
    service = await open_service()
    await service.enqueue(echo.using(delay=60), 1)
    await service.pause_queue("default")
    move_clock(service, HOUR)
    assert not (await claim(service, 5, [echo.name])).jobs


async def test_slow_jobs_are_promoted_once_and_not_read_by_every_claim(open_service, url):
    started = []

    @task
    async def slow(number: int):
        started.append(release := asyncio.Event())
        await release.wait()

    service = await open_service()
    async with Worker(service, concurrency=2):
        await service.enqueue_many(slow.using(run_at=datetime.now(UTC) + timedelta(seconds=0.5)), zip(range(6)))
        await until(lambda: len(started) == 2)
        started[0].set()
        await until(lambda: len(started) == 3)
        assert "scheduled" not in stored_statuses(url)
        await service.cancel_jobs(task_name=slow.name)


async def test_a_crowd_of_quick_jobs_runs_once_and_in_order_with_a_large_one_among_them(open_service):
    ran = []

    @task
    async def quick(number: int, ballast: str):
        ran.append(number)

    service = await open_service()
    calls = [(number, "x" * 20_000 if number == 300 else "") for number in range(600)]
    async with Worker(service):
        await service.enqueue_many(quick.using(run_at=datetime.now(UTC) + timedelta(seconds=0.5)), calls)
        await until(lambda: len(ran) == 600)
    ran.remove(300)
    assert ran == [number for number in range(600) if number != 300]
