"""A batch that goes in several statements is still all or nothing."""

import asyncio

import pytest

from litestar_queues import StoreRefusedError, task
from tests.support.probes import JOBS, refusing
from tests.support.queue import drain, run_sql

CALLS = [(number, "x" * 2000) for number in range(4500)]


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
    assert len(set(stored.values())) > 1
    for place in (0, 2249, 2250, 4499):
        job = await service.get_job(made[place].id)
        assert (job.args, job.created_at) == (CALLS[place], made[place].record.created_at)
        assert made[place].record.args == CALLS[place]
    await drain(service)
    assert await service.count_jobs(status="completed") == len(CALLS)


async def test_a_refusal_of_a_late_job_takes_back_the_earlier_ones(open_service, url, note):
    service = await open_service()
    async with refusing(url, "INSERT", when="NEW.payload LIKE '[[4400,%'"):
        with pytest.raises(StoreRefusedError):
            await service.enqueue_many(note, CALLS)
    assert await service.count_jobs() == 0


async def test_arguments_are_read_before_other_coroutines_can_change_them(open_service, url):
    @task
    async def send(lines: list[str]): ...

    async def clear():
        for (lines,) in calls:
            lines.clear()

    service, calls = await open_service(), [(["x" * 2000],) for _ in range(4500)]
    await asyncio.gather(service.enqueue_many(send, calls), clear())
    assert run_sql(url, f"SELECT count(*) FROM {JOBS} WHERE payload LIKE '%xxx%'")[0][0] == len(calls)
