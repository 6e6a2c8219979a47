"""Quick workflows share commits beyond the worker's slots, and never run or hold more than `concurrency` allows."""

import asyncio
from contextlib import contextmanager

from litestar_queues import step, task
from tests.support.queue import until

JOBS = 300


class Gauge:
    now = most = 0

    def add(self, change):
        self.now += change
        self.most = max(self.most, self.now)

    @contextmanager
    def held(self):
        self.add(1)
        try:
            yield
        finally:
            self.add(-1)


async def run_all(service, flow):
    await service.enqueue_many(flow, [(each,) for each in range(JOBS)])
    return await until(lambda: is_done(service), timeout=60)


async def is_done(service):
    return await service.count_jobs(status="completed") == JOBS


async def test_more_quick_workflows_wait_for_a_commit_than_there_are_slots(start_worker, note):
    under_way = Gauge()

    @task
    async def flow(job: int) -> None:
        under_way.add(1)
        await note(job)
        under_way.add(-1)

    service = await start_worker(concurrency=3, lease=30)

    async def has_lent():  # On a busy machine, it can take a while for jobs to prove quick.
        for job in await service.enqueue_many(flow, [(each,) for each in range(JOBS)]):
            await job.wait(60)
        return under_way.most > 3

    await until(has_lent)


async def test_no_more_steps_run_than_there_are_slots_when_jobs_turn_slow(start_worker):
    running, ran = Gauge(), []

    @step
    async def work(job: int, number: int) -> None:
        with running.held():
            await asyncio.sleep(0.15 if 200 <= job < 204 and number else 0)
        ran.append((job, number))

    @task
    async def flow(job: int) -> None:
        await work(job, 0)
        await work(job, 1)

    service = await start_worker(concurrency=3, lease=30)
    await run_all(service, flow)
    assert (running.most, len(ran), len(set(ran))) == (3, 2 * JOBS, 2 * JOBS)
    assert {each.retry_count for each in await service.list_jobs(limit=JOBS)} == {0}


async def test_no_more_workflows_hold_something_across_a_step_than_there_are_slots(start_worker, note):
    connections = Gauge()

    @task
    async def flow(job: int) -> None:
        with connections.held():
            await note(job)

    await run_all(await start_worker(concurrency=3, lease=30), flow)
    assert connections.most == 3


async def test_with_one_slot_workflows_follow_each_other(start_worker, note, ran):
    @task
    async def flow(job: int) -> None:
        await note(job)
        await note(job)

    await run_all(await start_worker(concurrency=1, lease=30), flow)
    assert ran[::2] == ran[1::2]


async def test_a_workflow_that_has_started_a_task_keeps_its_slot(start_worker, note):
    requests = Gauge()

    async def request(answered):
        with requests.held():
            await answered.wait()

    @task
    async def flow(job: int) -> None:
        answered = asyncio.Event()
        started = [asyncio.create_task(request(each)) for each in [answered]]
        await note(job)
        answered.set()
        await started[0]

    await run_all(await start_worker(concurrency=3, lease=30), flow)
    assert requests.most == 3
