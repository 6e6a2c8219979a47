"""The steps of a job that failed or was cancelled are undone, newest first."""

import asyncio
import itertools

import pytest

from litestar_queues import Fail, current_job, step, task
from tests.support.queue import until


@pytest.fixture
def stuck():
    """The items whose undo fails."""
    return set()


@pytest.fixture
def book(ran, stuck):
    numbers = itertools.count(1)

    @task(retries=1, retry_backoff=30)
    async def unbook(item: str) -> None:
        if item in stuck:
            raise ConnectionError
        ran.append(f"-{item}")

    @step(undo=unbook)
    async def book(item: str) -> int:
        ran.append(item)
        if item == "broken":
            raise ValueError
        if item == "endless":
            await asyncio.Event().wait()
        return next(numbers)

    return book


async def test_begun_steps_are_undone_newest_first_and_one_at_a_time(queue, book, ran, stuck):
    @task(retries=1)
    async def trip() -> None:
        for item in ("flight", "hotel", "broken"):
            await book(item)

    stuck.add("hotel")
    await trip.enqueue()
    await queue.advance(10)
    assert ran == ["flight", "hotel", "broken", "broken", "-broken"]
    stuck.clear()
    await queue.advance(60)
    assert ran[5:] == ["-hotel", "-flight"]


async def test_a_job_that_completes_undoes_nothing(queue, book, ran):
    @task
    async def trip() -> None:
        await book("flight")

    await trip.enqueue()
    assert (len(await queue.run_due()), ran) == (1, ["flight"])


async def test_a_cancel_undoes_a_step_that_was_running_and_those_of_children(start_worker, book, ran):
    @task
    async def leg() -> None:
        await book("endless")

    @task
    async def trip() -> None:
        await book("flight")
        await leg.call()

    service = await start_worker()
    job = await service.enqueue(trip)
    await until(lambda: "endless" in ran)
    await service.cancel_job(job.id)
    await until(lambda: len(ran) == 4)
    assert sorted(ran[2:]) == ["-endless", "-flight"]


async def test_a_retry_waits_for_the_undos_and_runs_only_the_undone_steps_again(queue, book, note, ran, stuck):
    is_approved = False

    @task
    async def trip() -> None:
        await book("flight")
        await note(await book("hotel"))
        await current_job().sleep(1)
        if not is_approved:
            raise Fail

    stuck.add("flight")
    job = await trip.enqueue()
    await queue.advance(5)
    is_approved = True
    await queue.service.retry_job(job.id)
    await queue.run_due()
    assert [each.kind for each in (await job.refresh()).record.waiting_for] == ["undo"]
    await queue.advance(60)
    assert ((await job.refresh()).status, ran) == ("completed", ["flight", "hotel", 2, "-hotel", "hotel", 3])
