"""Each job and schedule says why it is not running."""

import asyncio

import pytest

from litestar_queues import Partition, Worker, current_job, task
from tests.observability.test_health import STEADY, register_worker
from tests.support.queue import drain, run_sql, until


async def reasons(service, job):
    return [each.kind for each in await service.explain_job(job.id)]


async def until_reasons(service, job, *kinds):
    async def has_them():
        found = await service.explain_job(job.id)
        return [each.kind for each in found] == list(kinds) and " ".join(each.message for each in found)

    return await until(has_them)


async def test_each_job_of_a_queue_has_its_own_reason(open_service):
    @task
    async def known(): ...

    @task
    async def unknown(): ...

    service = await open_service()
    first, second = await service.enqueue(known), await service.enqueue(unknown)
    later = await service.enqueue(known.using(delay=3600))
    assert await reasons(service, first) == ["no_worker"]
    await register_worker(service, ["known"])
    assert [await reasons(service, each) for each in (first, second, later)] == [
        ["in_line"],
        ["unknown_task"],
        ["not_due"],
    ]
    await service.pause_queue("default")
    assert await reasons(service, second) == ["queue_paused", "unknown_task"]
    await service.cancel_job(second.id)
    assert await reasons(service, second) == await service.explain_job(999) == []


@pytest.mark.parametrize(
    ("options", "slots", "kind", "words"),
    [
        ({}, 1, "workers_busy", "busy (1 slot)"),
        ({"max_concurrent": 1, "rate_limit": "9/h"}, 2, "max_concurrent", "max_concurrent (1) of the task 'hold'"),
        ({"max_concurrent": 5, "rate_limit": "1/h"}, 2, "rate_limit", "(1 per 1 hour) of the task 'hold'. There is"),
        (
            {"partition": Partition("customer", max_concurrent=1)},
            2,
            "partition_max_concurrent",
            "(1) of the partition '7'",
        ),
        ({"partition": Partition("customer", rate_limit="1/h")}, 2, "partition_rate_limit", "There is room again in"),
        ({"partition": Partition("customer", ordered=True)}, 2, "partition_order", "job 1 is first"),
    ],
)
async def test_a_held_job_names_what_holds_it(open_service, options, slots, kind, words):
    started = asyncio.Event()

    @task(**options)
    async def hold(customer: int):
        started.set()
        await asyncio.Event().wait()

    service = await open_service(worker=STEADY)
    running, held = await service.enqueue_many(hold, [(7,), (7,)])
    async with Worker(service, concurrency=slots):
        assert words in await until_reasons(service, held, kind)
        await until(started.is_set)
        assert await reasons(service, running) == []
        if "partition" not in options:
            # The worker's first maintenance makes the job pending for a moment.
            assert await until_reasons(await open_service(tasks=[]), held, kind)


async def test_a_job_in_a_partition_with_room_waits_for_its_turn(open_service, url):
    @task(partition=Partition("customer", max_concurrent=3))
    async def deliver(customer: int): ...

    service = await open_service()
    job = await service.enqueue(deliver, 7)
    await register_worker(service, ["deliver"])
    run_sql(url, "UPDATE litestar_queues_jobs SET status = 'blocked', limit_key = partition_key")
    assert await reasons(service, job) == ["partition_turn"]


async def test_a_job_names_the_one_that_holds_its_key(open_service):
    started = asyncio.Event()

    @task
    async def reindex():
        started.set()
        await asyncio.Event().wait()

    service, debounced = await open_service(worker=STEADY), reindex.using(key="k", debounce=0)
    async with Worker(service):
        first = await service.enqueue(debounced)
        await until(started.is_set)
        assert f"Job {first.id} holds" in await until_reasons(service, await service.enqueue(debounced), "key_held")


async def test_a_workflow_says_what_it_waits_for(queue):
    @task
    async def approve() -> bool:
        return await current_job().receive("approved", bool)

    job = await approve.enqueue()
    await queue.advance(1)
    assert (await queue.service.explain_job(job.id))[0].message == "The workflow waits for: signal 'approved'."


async def test_a_retry_says_when_it_is_due(open_service):
    @task(retries=1, retry_backoff=600)
    async def flaky():
        raise OSError

    service = await open_service()
    job = await service.enqueue(flaky)
    await drain(service)
    assert (await service.explain_job(job.id))[0].message.startswith("Its next attempt is due in ")


async def test_any_of_many_schedules_has_its_reason(open_service):
    @task
    async def report(): ...

    async def kinds():
        return [each.kind for each in await service.explain_schedule("tenant-29")]

    service = await open_service()
    await service.register_schedules(report, {f"tenant-{number:02}": {"interval": 60} for number in range(30)})
    await register_worker(service, ["other"])
    assert await kinds() == ["not_due", "unknown_task"]
    await service.pause_schedule("tenant-29")
    assert await kinds() == ["schedule_paused"]
