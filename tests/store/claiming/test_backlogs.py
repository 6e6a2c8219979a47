"""Backlogs like the soak's, which once drained a few jobs to a round trip."""

import asyncio
from collections import Counter

import pytest

from litestar_queues import Worker, task
from litestar_queues.jobs.options import Limits
from litestar_queues.store.claiming.claims import claim_next
from litestar_queues.store.claiming.requests import ClaimRequest, WorkerSpec
from tests.store.db.test_plans import Meter, analyze_while_tiny
from tests.support.queue import run_sql, until


async def test_many_short_lanes_neither_ration_nor_reorder_the_long_ones(open_service):
    service, short = await open_service(), [f"short-{number}" for number in range(100)]
    jobs = []
    for name in short:
        jobs += await service.enqueue_many("long", [()] * 7)
        jobs += await service.enqueue_many("also long", [()] * 3)
        jobs += await service.enqueue_many(name, [()])
    claimant = WorkerSpec("worker", dict.fromkeys([*short, "long", "also long"], Limits()), None, 10**9)
    taken = await service.store.database.write(claim_next, claimant, ClaimRequest(1000, 10, {}, by_lane=True))
    assert [job.id for job in taken.jobs] == [job.id for job in jobs[:1000]]


@pytest.mark.parametrize("blocked", [0, 50, 150, 199, 200, 450])
async def test_a_claim_keeps_the_order_however_many_jobs_at_the_head_must_wait(open_service, blocked):
    service = await open_service()
    capped = await service.enqueue_many("capped", [()] * (1 + blocked))
    free = await service.enqueue_many("free", [()] * 300)
    claimant = WorkerSpec("worker", {"capped": Limits(max_concurrent=1), "free": Limits()}, None, 10**9)
    taken, more = [], True
    while more:
        batch = await service.store.database.write(claim_next, claimant, ClaimRequest(1000, 10, {}))
        taken, more = taken + batch.jobs, batch.more
    assert [job.id for job in taken] == [job.id for job in [capped[0], *free]]


async def test_a_long_job_does_not_keep_quick_ones_from_being_claimed_ahead(open_service):
    @task
    async def long():
        await asyncio.Event().wait()

    @task
    async def quick(): ...

    service = await open_service()
    await service.enqueue(long)
    await service.enqueue_many(quick, [()] * 500)
    async with Worker(service, concurrency=10):
        await until(lambda: _all_done(service))
        await service.cancel_jobs(status="running")
    claims = {job.started_at for job in await service.list_jobs(status="completed", limit=500)}
    assert len(claims) < 500 / 9


async def _all_done(service):
    return await service.count_jobs(status="completed") == 500


@pytest.mark.parametrize("url", ["postgres"], indirect=True)
async def test_a_claim_by_lane_never_sifts_the_backlog_whenever_it_was_planned(open_service, url):
    claimant = WorkerSpec("worker", {"rare": Limits(max_concurrent=100)}, None, 10**9)
    for backlog in (10, 100, 1000, 3000):
        service = await open_service()
        await service.enqueue_many("a long name makes the lanes index look dear" * 4, [()] * backlog)
        await service.enqueue("rare")
        assert (
            len((await service.store.database.write(claim_next, claimant, ClaimRequest(10, 10, {}, by_lane=True))).jobs)
            == 1
        )
        await service.__aexit__()

    def scans(index):
        """A connection reports these as it ends."""
        query = f"SELECT idx_scan FROM pg_stat_user_indexes WHERE indexrelname = 'litestar_queues_jobs_{index}'"
        return run_sql(url, query)[0][0]

    others = "SELECT FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"
    await until(lambda: not run_sql(url, others) and scans("lanes"))
    assert scans("ready") == 0


async def test_a_prefetch_is_shared_between_the_queues_whose_turn_it_is(open_service, echo):
    service, names = await open_service(), "abcdefghij"
    for name in names:
        await service.enqueue_many(echo.using(queue=name), [(1,)] * (2 if name == "j" else 40))
    await service.pause_queue("c")
    claimant, turns = WorkerSpec("worker", {echo.name: Limits()}, None, 10**9), {0: "a"}

    async def claim():
        taken = await service.store.database.write(claim_next, claimant, ClaimRequest(80, 10, turns))
        return Counter(job.queue for job in taken.jobs)

    first = await claim()
    assert first.total() == 80 and "c" not in first
    assert all(first[name] == 10 for name in "bdefghi")
    assert (first["j"], first["a"]) == (2, 8)
    rest = sum([await claim() for _ in range(4)], first)
    assert rest == dict.fromkeys("abdefghi", 40) | {"j": 2}


@pytest.mark.parametrize("is_analyzed", [False, True])
async def test_a_shared_prefetch_costs_no_more_in_long_queues(open_service, url, echo, is_analyzed):
    service = await open_service()
    claimant, meter = WorkerSpec("worker", {echo.name: Limits()}, None, 10**9), Meter(url, service)
    for length in (10, 3000):
        for name in "abc":
            await service.enqueue_many(echo.using(queue=name), [(1,)] * length)
        if is_analyzed and length == 10:
            await analyze_while_tiny(url, service)
        async with meter.measuring(length):
            taken = await service.store.database.write(claim_next, claimant, ClaimRequest(30, 10, {0: "a"}))
        assert Counter(job.queue for job in taken.jobs) == dict.fromkeys("abc", 10)
    assert meter.costs[3000] < meter.costs[10] + 200


@pytest.mark.parametrize("free_slots", [10, 30])
async def test_a_queue_that_runs_dry_beside_a_paused_one_does_not_read_its_backlog(open_service, url, echo, free_slots):
    service = await open_service()
    await service.pause_queue("paused")
    claimant, meter = WorkerSpec("worker", {echo.name: Limits()}, None, 10**9), Meter(url, service)
    for length in (1000, 20_000):
        await service.enqueue_many(echo.using(queue="paused"), [(1,)] * length)
        last = await service.enqueue(echo.using(priority=-1), 1)
        async with meter.measuring(length):
            request = ClaimRequest(30, free_slots, {0: "default"})
            taken = await service.store.database.write(claim_next, claimant, request)
        assert [job.id for job in taken.jobs] == [last.id]
    assert meter.costs[20_000] < meter.costs[1000] + 200
