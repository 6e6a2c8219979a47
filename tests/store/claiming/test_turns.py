"""No backlog holds up a schedule or another queue, and a task that waits for a job lends it its slot."""

import asyncio
from collections import Counter

import pytest

from litestar_queues import ConfigurationError, Partition, Worker, WorkerConfig, current_job, task
from tests.support.queue import drain, until


@pytest.fixture
def ran():
    return []


@pytest.fixture
def work(ran):
    @task
    async def work():
        ran.append("schedule" if current_job().record.schedule_name else current_job().record.queue)
        await asyncio.sleep(0.03)  # Too long for a worker to prefetch.

    return work


@pytest.mark.parametrize("has_unserved_backlog", [False, True])
async def test_queues_and_schedules_take_turns(open_service, work, ran, has_unserved_backlog):
    service = await open_service()
    for name in "abc":
        await service.enqueue_many(work.using(queue=name), [()] * 4)
    await service.enqueue_many(work.using(queue="b-unserved"), [()] * 2000 * has_unserved_backlog)
    for n in range(4):
        await service.register_schedule(f"s{n}", work.using(queue="a"), interval=3600, initial_delay=0.001)
    await until(lambda: has_pending(service, 16 + 2000 * has_unserved_backlog))
    await drain(service, concurrency=1, queues=list("abc"))
    assert Counter(ran) == dict.fromkeys(["a", "b", "c", "schedule"], 4)
    assert set(ran[:7]) == {"a", "b", "c", "schedule"}
    assert max(Counter(ran[:10]).values()) <= 3


async def has_pending(service, count):
    return await service.count_jobs(status="pending") == count


async def test_priority_decides_before_turns_and_does_not_disturb_them(open_service, ran):
    @task
    async def low():
        ran.append(current_job().record.queue)
        await asyncio.sleep(0.03)
        await high.enqueue()

    @task(queue="a", priority=1)
    async def high():
        ran.append("high")
        await asyncio.sleep(0.03)

    service = await open_service()
    for name in "abc":
        await service.enqueue_many(low.using(queue=name), [()] * 3)
    await drain(service, concurrency=1)
    assert ran[1::2] == ["high"] * 9
    assert set(ran[:8:2]) == set("abc")


async def test_a_quiet_queue_waits_for_about_one_job_of_a_flood(open_service, work, ran):
    service = await open_service()
    await service.enqueue_many(work.using(queue="flood"), [()] * 5000)
    async with Worker(service, concurrency=1):
        await until(lambda: ran)
        for name in ("a", "z"):
            job = await work.using(queue=name).enqueue()
            before = len(ran)
            await job.wait(20)
            assert ran.index(name) - before <= 2


async def test_each_queue_has_its_cap_in_a_worker(open_service):
    running, peaks, is_full = Counter(), Counter(), asyncio.Event()

    @task
    async def work():
        name = current_job().record.queue
        running[name] += 1
        peaks[name] = max(peaks[name], running[name])
        if running.total() == 6:
            is_full.set()
        await is_full.wait()
        await asyncio.sleep(0.001)
        running[name] -= 1

    service = await open_service()
    for name in ("mail", "reports", "other"):
        await service.enqueue_many(work.using(queue=name), [()] * 40)
    await drain(service, queues={"mail": 4, " reports ": 2})
    assert (peaks, await service.count_jobs(status="completed")) == ({"mail": 4, "reports": 2}, 80)


@pytest.mark.parametrize("queues", [{}, {"mail": 0}, {"mail": "2"}, {"": 1}])
def test_bad_caps_are_refused(queues):
    with pytest.raises(ConfigurationError):
        WorkerConfig(queues=queues)


@pytest.mark.parametrize("limits", [{}, {"max_concurrent": 1}, {"partition": Partition("n", max_concurrent=1)}])
@pytest.mark.parametrize("worker", [{"concurrency": 3}, {"queues": {"default": 3}}])
async def test_tasks_that_fill_the_worker_and_wait_on_jobs_finish(open_service, limits, worker):
    @task(**limits)
    async def child(n: int):
        return n

    @task
    async def parent():
        children = await service.enqueue_many(child, [(1,), (1,), (2,)])
        return sum([(await each.wait()).result for each in reversed(children)])

    service = await open_service()
    jobs = await service.enqueue_many(parent, [()] * 6)
    async with Worker(service, **worker):
        assert [(await job.wait(30)).result for job in jobs] == [4] * 6


async def test_a_slot_is_lent_down_a_chain_and_to_no_other_job(open_service, ran):
    @task
    def link(depth: int):
        ran.append(depth)
        if depth:
            service.sync.enqueue(link, depth - 1).sync.wait()

    @task
    async def bystander():
        ran.append("bystander")

    service = await open_service()
    jobs = [await link.enqueue(3), await bystander.enqueue()]
    async with Worker(service, concurrency=1):
        await jobs[1].wait(20)
    assert ran == [3, 2, 1, 0, "bystander"]
