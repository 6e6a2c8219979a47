"""What must run before a job can, or has to stop first, neither jams a worker nor is overtaken."""

import asyncio
import threading
from contextlib import suppress

import pytest
from sqlalchemy.ext.asyncio import AsyncSession

from litestar_queues import Changes, Fail, Partition, QueueError, Worker, WorkerConfig, step, task
from tests.support.queue import QUICK, until


@pytest.mark.parametrize("obstacle", ["order", "key", "children", "none, but it watches"])
async def test_a_waiting_task_lends_its_slot_to_all_that_its_job_waits_for(open_service, obstacle):
    @task(partition=Partition("account", ordered=True))
    async def book(account: int) -> None: ...

    @task
    async def save() -> None: ...

    @task
    async def child() -> None:
        await book.call(1)

    @task
    async def flow() -> None:
        await child.map([(), ()])

    @task
    async def waiter() -> str:
        if obstacle == "order":
            *_, job = await service.enqueue_many(book, [(1,)] * 3)
        elif obstacle == "key":
            await save.using(key="k", expires=0.001).enqueue()
            await asyncio.sleep(0.01)
            job = await save.using(key="k").enqueue()
        else:
            job = await (flow.enqueue() if obstacle == "children" else book.enqueue(1))
        if obstacle.endswith("watches"):
            return [each.status async for each in job.watch()][-1]
        return (await job.wait()).status

    service = await open_service(worker=WorkerConfig(**QUICK | {"concurrency": 1, "maintenance_interval": 600}))
    async with Worker(service):
        assert (await (await waiter.enqueue()).wait(timeout=30)).result == "completed"


@pytest.mark.parametrize("cause", ["cancel", "timeout", "step's timeout", "step's sibling"])
async def test_a_job_keeps_its_place_while_a_thread_that_it_awaited_still_runs(open_service, cause):
    began, returns, written = threading.Event(), threading.Event(), []

    def write(text):
        began.set()
        if text == "old":
            returns.wait(30)
        written.append(text)

    @step(timeout=0.5 if cause == "step's timeout" else None)
    async def write_in_a_step(text: str) -> None:
        await asyncio.get_running_loop().run_in_executor(None, write, text)

    async def refuse():
        await until(began.is_set)
        raise ValueError

    @task(max_concurrent=1, timeout=0.5 if cause == "timeout" else None)
    async def save(text: str) -> None:
        if cause == "step's sibling" and text == "old":
            await asyncio.gather(write_in_a_step(text), refuse())
        await (write_in_a_step(text) if cause.startswith("step") else asyncio.gather(asyncio.to_thread(write, text)))

    async with Worker(service := await open_service()):
        old, new = await service.enqueue_many(save, [("old",), ("new",)])
        await until(began.is_set)
        cancelling = asyncio.create_task(service.cancel_job(old.id) if cause == "cancel" else asyncio.sleep(0))
        with suppress(TimeoutError):
            await new.wait(timeout=1.2)
        returns.set()
        await asyncio.gather(cancelling, new.wait(timeout=30))
    assert written == ["old", "new"]


async def test_no_retry_runs_a_debounced_jobs_arguments_after_later_ones(queue):
    saved, is_down = [], True

    @task
    async def save(text: str) -> None:
        if is_down:
            raise Fail
        saved.append(text)

    for text in ("first", "second", "third"):
        await save.using(key="draft", debounce=1).enqueue(text)
        await queue.advance(2)
    is_down = False
    for changes in (Changes(changed=1, outdated=2), Changes(outdated=2)):
        assert await queue.service.retry_selected(await queue.service.select_jobs(status="failed")) == changes
        await queue.run_due()
    assert saved == ["third"]


async def test_of_failed_jobs_that_share_a_key_a_retry_runs_the_newest(queue, echo):
    for value in range(3):
        await queue.service.cancel_job((await echo.using(key="k").enqueue(value)).id)
    await queue.service.retry_jobs()
    assert [job.result for job in await queue.run_due()] == [2]


async def test_a_job_past_its_expiry_absorbs_no_request(queue, echo):
    await echo.using(key="k", expires=60).enqueue("stale")
    await queue.jump(61)
    fresh = await echo.using(key="k").enqueue("fresh")
    await queue.run_due()
    assert (fresh.created, (await fresh.refresh()).result) == (True, "fresh")


async def test_the_handle_of_a_job_that_was_rolled_back_never_shows_another(queue, engine, echo):
    async with AsyncSession(engine) as session:
        rolled_back = await echo.using(session=session).enqueue("mine")
    await echo.enqueue("another's")
    await queue.run_due()
    with pytest.raises(QueueError, match="not in the store"):
        await rolled_back.wait()


@pytest.mark.parametrize("call", ["wait", "watch"])
async def test_a_timeout_stops_a_sync_task_that_waits_for_a_job(open_service, call):
    @task(max_concurrent=1, timeout=1)
    def nest(is_outer: bool) -> None:
        if is_outer:
            inner = service.sync.enqueue(nest, False)
            inner.sync.wait() if call == "wait" else list(inner.sync.watch())

    async with Worker(service := await open_service()):
        outer = await (await service.enqueue(nest, True)).wait(20)
        assert outer.error == "TimeoutError: the attempt ran past its timeout of 1 second"
        await until(lambda: service.count_jobs(status="completed"))
