"""An ``enqueue_many`` that goes in several statements is still all or nothing."""

import asyncio
from dataclasses import dataclass

import pytest

from litestar_queues import Partition, PayloadError, StoreRefusedError, task
from tests.support.probes import JOBS, refusing
from tests.support.queue import drain, run_sql

CALLS = [(number, "x" * 500) for number in range(4500)]


@pytest.fixture
def note():
    @task
    async def note(number: int, ballast: str) -> int:
        return number

    return note


async def test_its_jobs_run_in_order_and_their_handles_agree_with_the_store(open_service, url, note):
    service = await open_service()
    made = await service.enqueue_many(note, iter(CALLS))
    stored = dict(map(tuple, run_sql(url, f"SELECT id, created_at FROM {JOBS} ORDER BY scheduled_at, id")))
    assert [each.id for each in made] == list(stored)
    assert len(set(stored.values())) == (5 if url.startswith("postgres") else 1)
    for place in (0, 999, 1000, 4499):
        job = await service.get_job(made[place].id)
        assert (job.args, job.created_at) == (CALLS[place], made[place].record.created_at)
        assert made[place].record.args == CALLS[place]
    await drain(service)
    assert await service.count_jobs(status="completed") == len(CALLS)


@pytest.mark.parametrize("place", [3, 500, 1000, 4499])
async def test_a_call_that_does_not_fit_is_named_and_nothing_is_stored(open_service, note, place):
    service = await open_service()
    with pytest.raises(PayloadError, match=f"Call {place}, counting from 0"):
        await service.enqueue_many(note, [*CALLS[:place], (None, ""), *CALLS[place + 1 :]])
    assert await service.count_jobs() == 0
    assert len(await service.enqueue_many(note, CALLS)) == await service.count_jobs() == len(CALLS)


async def test_a_refusal_of_a_late_job_takes_back_the_earlier_ones(open_service, url, note):
    service = await open_service()
    async with refusing(url, "INSERT", when="NEW.payload LIKE '[[4400,%'"):
        with pytest.raises(StoreRefusedError):
            await service.enqueue_many(note, CALLS)
    assert await service.count_jobs() == 0


async def test_a_cancel_half_way_stores_all_or_none(open_service):
    @dataclass
    class Parcel:
        number: int
        ballast: str

        def __post_init__(self):
            if enqueueing and self.number == 2500:
                enqueueing.cancel()

    @task
    async def send(parcel: Parcel): ...

    enqueueing, service = None, await open_service()
    enqueueing = asyncio.create_task(service.enqueue_many(send, [(Parcel(*each),) for each in CALLS]))
    with pytest.raises(asyncio.CancelledError):
        await enqueueing
    await service.enqueue(send, Parcel(0, ""))
    assert await service.count_jobs() in (1, 1 + len(CALLS))


async def test_an_ordered_partition_keeps_its_order(open_service):
    ran = []

    @task(partition=Partition("customer", ordered=True))
    async def apply(customer: str, number: int, ballast: str):
        ran.append(number)

    service = await open_service()
    await service.enqueue_many(apply, [("acme", number, "x" * 10_000) for number in range(150)])
    await drain(service)
    assert ran == list(range(150))
