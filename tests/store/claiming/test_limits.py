"""Limits across all workers: caps, rates, retry budgets and paused queues."""

import asyncio
from collections import Counter
from datetime import timedelta

import asyncpg
import pytest

from litestar_queues import QueueConfig, QueueService, Worker, task
from litestar_queues.testing import QueueTester
from tests.support.queue import drain, until


def times(count):
    return [()] * count


async def test_a_cap_holds_across_workers_and_is_used_in_full(open_service):
    running, peaks, is_full = [], [], asyncio.Event()

    @task(max_concurrent=3)
    async def capped():
        running.append(None)
        peaks.append(len(running))
        if len(running) == 3:
            is_full.set()
        await is_full.wait()
        await asyncio.sleep(0.005)
        running.pop()

    one, other = await open_service(), await open_service()
    async with Worker(one, concurrency=2), Worker(other, concurrency=2):
        jobs = await one.enqueue_many(capped, times(30))
        await asyncio.gather(*(job.wait(20) for job in jobs))
    assert (len(peaks), max(peaks)) == (30, 3)


async def test_a_cap_keeps_a_triggered_run_from_overlapping_the_occurrence(open_service):
    started, release = asyncio.Event(), asyncio.Event()

    @task(interval=3600, initial_delay=0.001, max_concurrent=1, on_excess="drop")
    async def report():
        started.set()
        await release.wait()

    @task
    async def marker(): ...

    async with Worker(service := await open_service()):
        await started.wait()
        extra = await service.trigger_schedule("report")
        await (await service.enqueue(marker)).wait(20)
        assert (await extra.refresh()).status == "pending"
        release.set()
        assert (await extra.wait(20)).status == "completed"


async def test_no_span_of_one_period_holds_more_than_the_rate(queue):
    @task(rate_limit="3/m")
    async def call(): ...

    await call.enqueue()
    ran = await queue.advance(50)
    await queue.service.enqueue_many(call, times(11))
    starts = [job.started_at for job in ran + await queue.advance(timedelta(minutes=4))]
    assert len(starts) == 12
    # A start is stamped a moment after the rate has counted it.
    assert all(later - earlier >= timedelta(seconds=59) for earlier, later in zip(starts, starts[3:], strict=False))


async def test_a_rate_is_shared_by_all_workers_and_survives_restarts(open_service):
    @task(rate_limit="5/h")
    async def call(): ...

    services = [await open_service() for _ in range(3)]
    await services[0].enqueue_many(call, times(20))
    await asyncio.gather(*map(drain, services))
    await drain(await open_service())
    assert Counter(job.status for job in await services[0].list_jobs()) == {"completed": 5, "pending": 15}


async def test_a_job_that_another_transaction_has_locked_spends_none_of_the_rate(postgres_url):
    @task(rate_limit="1/d")
    async def call(): ...

    async with QueueTester(QueueService(QueueConfig(queue_backend=postgres_url))) as queue:
        await call.enqueue()
        other = await asyncpg.connect(postgres_url)
        await other.execute("BEGIN; SELECT FROM litestar_queues_jobs FOR UPDATE")
        assert await queue.run_due() == []
        await other.execute("ROLLBACK")
        await other.close()
        assert len(await queue.run_due()) == 1


async def test_a_worker_takes_deferred_jobs_as_the_rate_frees_up(open_service):
    @task(rate_limit="2/s")
    async def call(): ...

    async with Worker(service := await open_service()):
        jobs = await service.enqueue_many(call, times(3))
        first, _, last = [(await job.wait(20)).record for job in jobs]
    assert last.started_at - first.started_at >= timedelta(seconds=0.5)


async def test_a_dropped_job_says_why_and_a_dropped_occurrence_has_a_successor(queue):
    @task(rate_limit="2/h", on_excess="drop")
    async def ping(): ...

    await queue.service.enqueue_many(ping, times(3))
    await queue.service.register_schedule("pings", ping, interval=timedelta(minutes=25))
    assert [job.schedule_name for job in await queue.advance(timedelta(minutes=80))] == [None, None, "pings"]
    dropped = await queue.service.list_jobs(status="cancelled")
    assert [job.error for job in dropped] == 3 * ["Dropped: over the rate limit of 2 per 1 hour."]


async def test_a_spent_retry_budget_fails_the_job_until_it_refills(queue):
    @task(retries=5, retry_backoff=1, retry_budget="3/h")
    async def flaky():
        raise OSError("down")

    await queue.service.enqueue_many(flaky, times(2))
    assert len(await queue.advance(60)) == 2 + 3
    failed = await queue.service.list_jobs(status="failed")
    assert [job.error for job in failed] == 2 * [
        "OSError: down (not retried: the retry budget of 3 per 1 hour is spent)"
    ]
    await queue.jump(3600)
    await flaky.enqueue()
    assert len(await queue.advance(60)) == 1 + 3


async def test_a_paused_queue_keeps_its_jobs_until_it_is_resumed(open_service, echo):
    operator = await open_service()
    assert [await operator.pause_queue("mail"), await operator.pause_queue(" mail ")] == [True, False]
    async with Worker(await open_service()):
        held = await operator.enqueue(echo.using(queue="mail", priority=1))
        await (await operator.enqueue(echo)).wait(20)
        [mail] = (await operator.get_statistics()).queues
        assert (mail.name, mail.paused, mail.pending) == ("mail", True, 1)
        assert [await operator.resume_queue("mail"), await operator.resume_queue("mail")] == [True, False]
        assert (await held.wait(20)).status == "completed"


@pytest.mark.parametrize("obstacle", ["cap", "rate", "pause", "unknown task"])
async def test_jobs_that_wait_hold_up_no_others(open_service, echo, obstacle):
    release = asyncio.Event()

    @task(priority=1, queue="slow", **{"cap": {"max_concurrent": 1}, "rate": {"rate_limit": "1/d"}}.get(obstacle, {}))
    async def blocked():
        await release.wait()

    service = await open_service(tasks=[echo] if obstacle == "unknown task" else None)
    if obstacle == "pause":
        await service.pause_queue("slow")
    await service.enqueue_many(blocked, times(2500))
    await service.enqueue_many(echo, times(50))

    async def others_are_done():
        return await service.count_jobs(status="completed") == 50

    async with Worker(service, concurrency=2):
        await until(others_are_done)
        assert await service.count_jobs(status="pending") >= 2499
        release.set()


@pytest.mark.parametrize("rate", ["2/m", " 2 / MIN ", "2 per minute", "2/60s", "2/1 minutes"])
async def test_spellings_of_a_rate_agree(rate):
    @task(rate_limit=rate)
    async def call(): ...

    async with QueueTester() as queue:
        await queue.service.enqueue_many(call, times(5))
        assert [len(await queue.advance(seconds)) for seconds in (50, 20)] == [2, 2]
