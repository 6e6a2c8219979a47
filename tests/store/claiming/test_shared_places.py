"""A prefetch takes more jobs than a cap has places, and its worker runs them one after another."""

import asyncio
from collections import Counter

import pytest

from litestar_queues import Partition, Worker, task
from litestar_queues.jobs.outcomes import Outcome, OutcomeKind
from litestar_queues.store.claiming import claims, handover
from litestar_queues.store.claiming.requests import ClaimRequest, Placer, WorkerSpec
from litestar_queues.store.jobs.transitions import apply_outcomes
from tests.store.db.test_plans import Meter
from tests.support.queue import run_sql, until

FOR_LONG = 10**12
each_cap = pytest.mark.parametrize(
    "limits", [{"max_concurrent": 2}, {"partition": Partition("customer", max_concurrent=2)}], ids=["task", "partition"]
)


class Claimant:
    """Claims as a worker does while its jobs are quick."""

    def __init__(self, service, what, name="worker"):
        placers = {what.name: Placer(what.selector, what.signature.decode)} if what.selector else {}
        self.worker = WorkerSpec(name, {what.name: what.limits}, None, 10**9, placers)
        self.write = service.store.database.write

    async def claim(self, most, calm_for=FOR_LONG):
        request = ClaimRequest(most, 0, {}, sharing=self.worker.only_capped, calm_for=calm_for)
        return await self.write(claims.claim_next, self.worker, request)

    async def complete(self, jobs):
        await self.write(apply_outcomes, [Outcome(job, OutcomeKind.COMPLETED) for job in jobs])


def deliver_with(**limits):
    @task(**limits)
    async def deliver(customer: int): ...

    return deliver


async def all_completed(service, count):
    async def is_done():
        return await service.count_jobs(status="completed") == count

    await until(is_done, timeout=120)


@each_cap
async def test_a_cap_holds_and_no_job_is_left_while_workers_prefetch(open_service, limits):
    running, peaks, ran = Counter(), Counter(), []
    has_been_full = asyncio.Event()

    @task(**limits)
    async def deliver(customer: int, number: int):
        key = customer if "partition" in limits else None
        running[key] += 1
        peaks[key] = max(peaks[key], running[key])
        if running[key] == 2:
            has_been_full.set()
        await has_been_full.wait()  # Jobs this quick might otherwise never meet.
        for _ in range(number % 4):
            await asyncio.sleep(0)
        running[key] -= 1
        ran.append(number)

    @task
    async def plain(): ...

    one, other = await open_service(), await open_service()
    await one.enqueue_many(plain, [()] * 300)
    await asyncio.gather(*(one.enqueue(deliver, n % 3, n) if n % 2 else one.enqueue(plain) for n in range(400)))
    await one.enqueue_many(deliver, [(n % 30, n) for n in range(400, 700)])
    async with Worker(one), Worker(other):
        await all_completed(one, 1000)
    assert (max(peaks.values()), len(ran), len(set(ran))) == (2, 500, 500)


@each_cap
async def test_jobs_behind_slow_ones_go_back_to_their_line_and_hold_up_no_others(open_service, url, limits):
    begun, release = [], asyncio.Event()

    @task(**limits)
    async def deliver(customer: int):
        if customer:
            begun.append(customer)
            await release.wait()

    @task
    async def plain(): ...

    service = await open_service()
    await service.enqueue(deliver, 0)  # So the task seems quick.
    await asyncio.gather(
        *(service.enqueue(deliver, 1) if 300 < n <= 350 else service.enqueue(plain) for n in range(650))
    )
    async with Worker(service):
        await all_completed(service, 601)
        await until(lambda: len(run_sql(url, "SELECT id FROM litestar_queues_jobs WHERE status = 'blocked'")) == 48)
        await until(lambda: len(begun) == 2)
        release.set()
        await all_completed(service, 651)
    assert len(begun) == 50


@each_cap
async def test_a_worker_shares_only_the_places_that_no_other_holds(open_service, limits):
    service, deliver = await open_service(), deliver_with(**limits)
    first, second, third = (Claimant(service, deliver, name) for name in "abc")
    await service.enqueue(deliver, 1)
    [holder] = (await first.claim(100)).jobs
    line = await service.enqueue_many(deliver, [(1,)] * 8)
    shared = await second.claim(100)
    assert ([job.id for job in shared.jobs], shared.places) == ([job.id for job in line], {job.id: 1 for job in line})

    late = await service.enqueue(deliver, 1)
    assert (await third.claim(100)).jobs == []
    assert await second.write(handover.hand_over, second.worker, Outcome(shared.jobs[0], OutcomeKind.COMPLETED)) is None
    await second.complete(shared.jobs)
    assert [job.id for job in (await third.claim(100)).jobs] == [late.id]
    assert holder.id not in shared.places


@pytest.mark.parametrize("limits", [{"ordered": True}, {"max_concurrent": 1, "rate_limit": "1000/s"}])
async def test_ordered_and_rated_partitions_share_no_places(open_service, limits):
    service, deliver = await open_service(), deliver_with(partition=Partition("customer", **limits))
    await service.enqueue_many(deliver, [(1,)] * 8)
    assert len((await Claimant(service, deliver).claim(100)).jobs) <= 1


@pytest.mark.parametrize(("news", "turn"), [(None, 10), ("enqueued", 1), ("fell due", 1)])
async def test_a_turn_is_long_only_while_no_customer_waits_for_a_first(open_service, news, turn):
    service, deliver = await open_service(), deliver_with(partition=Partition("customer", max_concurrent=1))
    claimant = Claimant(service, deliver)
    await service.enqueue_many(deliver, [(customer,) for _ in range(12) for customer in range(40)])
    for _ in range(2):
        first_turns = (await claimant.claim(20)).jobs
        assert len({job.partition_key for job in first_turns}) == 20
        await claimant.complete(first_turns)
    if news == "enqueued":
        await service.enqueue(deliver, 99)
    claim = await claimant.claim(20, calm_for=1 if news == "fell due" else FOR_LONG)
    assert list(Counter(job.partition_key for job in claim.jobs).values()) == [turn] * (20 // turn)


@pytest.mark.parametrize("is_analyzed", [False, True])
async def test_long_turns_cost_no_more_beside_many_partitions_and_a_long_line(open_service, url, is_analyzed):
    service, deliver = await open_service(), deliver_with(partition=Partition("customer", max_concurrent=1))
    claimant, meter = Claimant(service, deliver), Meter(url, service)

    async def take_turns(name, customers):
        await service.enqueue_many(deliver.using(priority=customers[0]), [(each,) for each in customers] * 25)
        async with meter.measuring(name):
            for _ in range(3):
                await claimant.complete(jobs := (await claimant.claim(20)).jobs)
        assert len(jobs) == 20

    if is_analyzed:
        run_sql(url, "ANALYZE")
    await take_turns("alone", range(1, 21))
    await service.enqueue_many(deliver, [(21,)] * 5000 + [(each,) for each in range(100, 5100)] * 2)
    await take_turns("in a crowd", range(21, 41))
    assert meter.costs["in a crowd"] < 2 * meter.costs["alone"]
