"""A job's life: enqueueing, order, keys, retries, timeouts, expiry, and what an operator can do to it."""

import asyncio
import gc
import random
import threading
import time
import weakref
from datetime import UTC, datetime, timedelta
from itertools import pairwise

import pytest
from sqlalchemy.ext.asyncio import AsyncSession

from litestar_queues import (
    ConfigurationError,
    Fail,
    PayloadError,
    QueueConfig,
    QueueError,
    QueueMaintenanceService,
    QueueService,
    Retry,
    Worker,
    current_job,
    task,
)
from litestar_queues.testing import QueueTester
from tests.support.queue import drain, until


@pytest.fixture
def broken():
    @task
    async def broken():
        raise OSError(f"try {current_job().attempt}")

    return broken


def results(jobs):
    return [job.result for job in jobs]


async def test_a_job_is_stored_with_its_options_and_outlives_its_producer(open_service, url, echo):
    async with QueueService(QueueConfig(queue_backend=url)) as producer:
        options = {"queue": "mail", "priority": -2, "retries": 4, "metadata": {"by": "ada"}, "expires": 60}
        result = await producer.enqueue(echo.using(delay=timedelta(hours=1), **options), value=7)
    job = await (await open_service()).get_job(str(result.id))
    assert job.to_dict() == result.record.to_dict()
    assert (job.task_name, job.args, job.kwargs, job.status) == ("echo", (), {"value": 7}, "scheduled")
    assert (job.queue, job.priority, job.max_retries, job.metadata) == ("mail", -2, 4, {"by": "ada"})
    assert job.scheduled_at - job.created_at == timedelta(hours=1)
    assert job.expires_at - job.scheduled_at == timedelta(seconds=60)
    assert job.created_at.tzinfo is UTC


async def test_using_leaves_the_task_as_it_was(queue, echo):
    urgent = echo.using(priority=5, delay=60, key="k")
    job = (await urgent.using(run_at=datetime(2100, 1, 1, tzinfo=UTC), key=None).enqueue()).record
    assert (job.priority, job.key, job.scheduled_at.year) == (5, None, 2100)
    job = (await echo.enqueue()).record
    assert (job.priority, job.key, job.status) == (0, None, "pending")


async def test_a_delayed_job_runs_when_it_is_due_and_no_sooner(queue, echo):
    await echo.using(delay=3600).enqueue("delayed")
    at_two_hours = await echo.using(run_at=await queue.now() + timedelta(hours=2)).enqueue()
    assert await queue.advance(3500) == []
    assert results(await queue.advance(200)) == ["delayed"]
    await queue.jump(3600)
    assert (await at_two_hours.refresh()).status == "pending"


async def test_a_worker_takes_higher_priority_first_and_then_earlier_due_time(queue):
    order = []

    @task
    async def note(value: str):
        order.append(value)

    await note.enqueue("third")
    await note.using(priority=-1).enqueue("last")
    await note.using(run_at=await queue.now() - timedelta(hours=1)).enqueue("second")
    await note.using(priority=1, delay=60).enqueue("first")
    await note.enqueue("fourth")
    await queue.jump(61)
    await drain(queue.service, concurrency=1)
    assert order == ["first", "second", "third", "fourth", "last"]


async def test_a_worker_serves_only_its_queues(queue, echo):
    await echo.using(queue="mail").enqueue("mail")
    await echo.enqueue("default")
    await drain(queue.service, queues=["mail"])
    assert [job.args for job in await queue.enqueued()] == [("default",)]


async def test_enqueue_many_stores_all_in_order_or_none(queue, echo):
    with pytest.raises(PayloadError, match="Call 2, counting from 0"):
        await queue.service.enqueue_many(echo, [(0,), (1,), (None,)])
    with pytest.raises(PayloadError, match=r"such as \(value,\)"):
        await queue.service.enqueue_many(echo, ["ab"])
    with pytest.raises(ConfigurationError, match="cannot take key="):
        await queue.service.enqueue_many(echo.using(key="k"), [(0,), (1,)])
    assert await queue.service.enqueue_many(echo, []) == []
    assert await queue.service.count_jobs() == 0

    made = await queue.service.enqueue_many(echo, ((number,) for number in range(500)))
    await drain(queue.service)
    stored = {job.id: job.result for job in await queue.service.list_jobs(limit=1000)}
    assert [stored[each.id] for each in made] == list(range(500))


async def test_one_bad_or_cancelled_enqueue_spares_those_beside_it(queue, echo):
    variants = [echo, echo.using(priority=1), echo.using(delay=1)]
    calls = [asyncio.create_task(variants[n % 3].enqueue(None if n == 30 else n)) for n in range(100)]
    await asyncio.sleep(0)
    calls[60].cancel()
    outcomes = dict(enumerate(await asyncio.gather(*calls, return_exceptions=True)))
    assert isinstance(outcomes.pop(30), PayloadError)
    assert isinstance(outcomes.pop(60), asyncio.CancelledError)
    stored = {job.id: job.args for job in await queue.enqueued()}
    assert {number: stored[result.id] for number, result in outcomes.items()} == {n: (n,) for n in outcomes}


async def test_a_key_allows_one_active_job(queue, echo):
    first = await echo.using(key="k", delay=60).enqueue("first")
    second = await echo.using(key="k").enqueue("second")
    assert (second.id, second.status, second.record.args) == (first.id, "scheduled", ("first",))
    assert results(await queue.advance(61)) == ["first"]
    assert (await echo.using(key="k").enqueue("third")).id != first.id


async def test_producers_that_share_a_key_never_double_or_reset_its_job(open_service, engine):
    running, ran = set(), []

    @task
    async def refresh():
        job = current_job().record.id
        running.add(job)
        await asyncio.sleep(0.002)
        ran.append((job, len(running)))
        running.remove(job)

    services, acknowledged = [await open_service() for _ in range(2)], set()

    async def produce(number):
        keyed, service = refresh.using(key="shared"), services[number % 2]
        for _ in range(8):
            if number % 5:
                acknowledged.add((await service.enqueue(keyed)).id)
            else:
                async with AsyncSession(engine) as session:
                    await service.enqueue(keyed.using(session=session))
                    await session.rollback()
            await asyncio.sleep(random.random() / 100)

    async with Worker(services[0]):
        await asyncio.gather(*map(produce, range(20)))
        await asyncio.gather(*map(services[0].wait_for_job, acknowledged))
    assert sorted(ran) == [(job, 1) for job in sorted(acknowledged)]


async def test_retries_back_off_up_to_the_cap_and_keep_each_traceback(queue, broken):
    await broken.using(retries=4, retry_backoff=100, retry_max_delay=600).enqueue()
    attempts = await queue.advance(timedelta(hours=1))
    waits = [(job.scheduled_at - job.failures[-1].at).total_seconds() for job in attempts[:-1]]
    assert all(least <= wait <= 1.25 * least for wait, least in zip(waits, [100, 200, 400], strict=False))
    assert waits[3] == 600
    assert all(later.started_at >= earlier.scheduled_at for earlier, later in pairwise(attempts))
    job = attempts[-1]
    assert (job.status, job.retry_count, job.error) == ("failed", 4, "OSError: try 5")
    assert [failure.attempt for failure in job.failures] == [1, 2, 3, 4, 5]
    assert all("raise OSError" in failure.traceback for failure in job.failures)


async def test_a_task_steers_its_job_with_retry_and_fail(queue):
    @task(retries=2)
    def steer(way: str):
        if way == "fail":
            raise Fail("no such user")
        if way == "stubborn" or current_job().attempt == 1:
            raise Retry(delay=timedelta(days=1))

    failing, patient, stubborn = await queue.service.enqueue_many(steer, [("fail",), ("patient",), ("stubborn",)])
    assert len(await queue.advance(timedelta(hours=23))) == 3
    await queue.advance(timedelta(days=3))
    assert ((await failing.refresh()).error, failing.record.retry_count) == ("Fail: no such user", 0)
    assert ((await patient.refresh()).status, patient.error, patient.record.retry_count) == ("completed", None, 1)
    assert "no retry is left" in (await stubborn.refresh()).error


async def test_no_exception_escapes_a_job(queue, echo):
    kinds = [SystemExit, KeyboardInterrupt, asyncio.CancelledError, StopIteration, GeneratorExit]

    @task
    async def on_the_loop(place: int):
        raise kinds[place]

    @task
    def on_a_thread(place: int):
        raise kinds[place]

    for each in (on_the_loop, on_a_thread):
        await queue.service.enqueue_many(each, [(place,) for place in range(len(kinds))])
    await echo.enqueue()
    await drain(queue.service)
    assert [job.status for job in await queue.service.list_jobs()] == ["completed"] + 10 * ["failed"]


async def test_a_timeout_stops_the_attempt_and_counts_as_a_failure(queue):
    stopped = []

    @task(timeout=0.05, retries=1)
    async def hang(seconds: float):
        try:
            await asyncio.sleep(seconds)
        finally:
            stopped.append(seconds)

    await hang.enqueue(600)
    *_, job = await queue.advance(60)
    assert (job.status, stopped) == ("failed", [600, 600])
    assert job.error == "TimeoutError: the attempt ran past its timeout of 0.05 seconds"
    await hang.using(timeout=None).enqueue(0.1)
    assert [job.status for job in await queue.run_due()] == ["completed"]


async def test_expiry_counts_from_the_due_time_and_only_before_the_start(queue, echo, broken):
    stale = await echo.using(expires=60).enqueue()
    await echo.using(expires=60, delay=100).enqueue("in time")
    await queue.jump(130)
    assert results(await queue.run_due()) == ["in time"]
    assert ((await stale.wait(20)).status, stale.record.started_at) == ("expired", None)

    await broken.using(expires=60, retries=1, retry_backoff=600).enqueue()
    assert [job.status for job in await queue.advance(1000)] == ["scheduled", "failed"]


async def test_wait_returns_on_any_ending_even_in_another_process(open_service, echo, broken):
    producer = await open_service()
    good, bad, late = [await producer.enqueue(each) for each in (echo, broken, echo.using(delay=3600))]
    with pytest.raises(TimeoutError, match="still pending"):
        await good.wait(timeout=0.01)
    waits = asyncio.gather(*(each.wait(20) for each in (good, bad, late)))
    async with Worker(other := await open_service()):
        await other.cancel_job(late.id)
        assert await waits == [good, bad, late]
    assert [(each.status, each.result) for each in (good, bad, late)] == [
        ("completed", 0),
        ("failed", None),
        ("cancelled", None),
    ]


async def test_a_job_knows_itself_and_can_enqueue_others(open_service, echo):
    @task
    def on_a_thread() -> tuple[int, int, datetime, bool]:
        job = current_job()
        return job.record.id, job.attempt, job.scheduled_for, threading.current_thread() is threading.main_thread()

    @task
    async def parent():
        await on_a_thread.enqueue()

    await open_service(namespace="elsewhere")
    async with QueueTester(await open_service()) as queue:
        await queue.service.enqueue(parent)
        _, child = await queue.run_due()
    assert child.result == (child.id, 1, child.scheduled_at, False)


async def test_progress_shows_while_a_job_runs_and_stays_after(open_service):
    seen = threading.Event()

    @task
    def crunch():
        current_job().report_progress(1, 4, "reading \0")
        seen.wait(20)
        current_job().report_progress(4, 4)

    async def progress():
        return (await result.refresh()).record.progress

    async with Worker(service := await open_service()):
        result = await service.enqueue(crunch)
        early = await until(progress)
        seen.set()
        await result.wait(20)
    assert (early.done, early.total, early.message) == (1, 4, "reading \\x00")
    assert result.record.progress.done == 4


async def test_cancelling_ends_a_waiting_or_running_job_once(open_service):
    started, stopped = asyncio.Event(), asyncio.Event()

    @task(retries=3)
    async def hang():
        started.set()
        try:
            await asyncio.Event().wait()
        finally:
            stopped.set()

    operator = await open_service()
    waiting, running = await operator.enqueue(hang.using(delay=60)), await operator.enqueue(hang)
    async with Worker(await open_service()):
        await started.wait()
        for job in (waiting, running):
            assert await operator.cancel_job(job.id)
            assert (await job.wait(20)).status == "cancelled"
            assert not await operator.cancel_job(job.id)
        assert stopped.is_set()
    assert not await operator.cancel_job(running.id + 1)


async def test_retry_job_revives_only_an_unsuccessful_job(queue, echo, broken):
    good, bad = await echo.enqueue(), await broken.using(retries=1, key="k").enqueue()
    assert await queue.service.retry_job(bad.id) is None
    await queue.advance(60)
    assert await queue.service.retry_job(good.id) is None
    assert (await queue.service.retry_job(bad.id)).status == "pending"
    assert [(job.id, job.error) for job in await queue.advance(60)] == [(bad.id, f"OSError: try {n}") for n in (1, 2)]

    holder = await broken.using(key="k").enqueue()
    assert (await queue.service.retry_job(bad.id)).id == holder.id


async def test_jobs_are_listed_counted_and_changed_by_filter(queue, echo, broken):
    service = queue.service
    failed = [(await broken.enqueue()).id for _ in range(3)]
    await queue.run_due()
    await queue.jump(60)
    middle = await queue.now()
    keyed = (await echo.using(key="100%_'", queue="mail").enqueue()).id
    later = (await echo.using(delay=60).enqueue()).id

    for match, expected in [
        ({}, [*failed, keyed, later]),
        ({"task_name": "broken"}, failed),
        ({"status": " Failed "}, failed),
        ({"status": "pending"}, [keyed]),
        ({"status": "scheduled", "task_name": "echo"}, [later]),
        ({"queue": "mail"}, [keyed]),
        ({"key": "100%_'"}, [keyed]),
        ({"key": "100%"}, []),
        ({"since": middle}, [keyed, later]),
        ({"until": middle}, failed),
    ]:
        assert [job.id for job in await service.list_jobs(**match)] == expected[::-1], match
        assert await service.count_jobs(**match) == len(expected)

    first = await service.list_jobs(limit=3)
    second = await service.list_jobs(limit=3, before=first.next_before)
    assert ([job.id for job in second], second.next_before) == (failed[1::-1], None)

    assert await service.cancel_jobs(task_name="echo") == 2
    assert await service.retry_jobs(status="failed") == 3
    statistics = await service.get_statistics()
    assert (statistics.pending, statistics.cancelled, statistics.total) == (3, 2, 5)


async def test_a_bad_filter_or_id_is_refused():
    async with QueueTester() as queue:
        assert len(await queue.service.list_jobs(limit=10_000)) == 0
        assert await queue.service.get_job(2**63 - 1) is None
        for match in ({"status": "done"}, {"task": "echo"}, {"limit": 0}, {"limit": 10**9}, {"since": "today"}):
            with pytest.raises(ConfigurationError, match=next(iter(match))):
                await queue.service.list_jobs(**match)
        for job_id in ("seven", -1, 2**64, None):
            with pytest.raises(ConfigurationError, match="job id"):
                await queue.service.get_job(job_id)


async def test_namespaces_see_nothing_of_each_other(open_service, echo):
    @task(interval=3600, rate_limit="1/d")
    async def nightly(): ...

    async with (
        QueueTester(await open_service(namespace="shop")) as shop,
        QueueTester(await open_service(namespace="blog")) as blog,
    ):
        ours = await shop.service.enqueue(echo.using(key="k"), "shop")
        await blog.service.enqueue(echo.using(key="k"), "blog")
        assert await blog.service.get_job(ours.id) is None
        assert not await blog.service.cancel_job(ours.id)
        await shop.service.pause_queue("default")
        assert results(await blog.advance(3601)) == ["blog", None]
        assert await blog.service.cancel_jobs() == 1
        await blog.service.pause_schedule("nightly")
        await shop.service.resume_queue("default")
        assert results(await shop.advance(3601)) == ["shop", None]
        async with Worker(shop.service):
            assert (await blog.service.get_statistics()).workers == []


async def test_a_handle_says_so_when_its_record_is_gone(queue, echo):
    result = await echo.using(result_ttl=0).enqueue()
    await queue.advance(60)
    await QueueMaintenanceService(queue.service).run()
    with pytest.raises(QueueError, match="its record was removed"):
        await result.wait()


async def test_jobs_claimed_ahead_go_back_when_work_turns_slow(open_service):
    ran, release = [], asyncio.Event()

    @task
    async def step(number: int) -> None:
        if number >= 5000:
            await release.wait()
        ran.append(number)

    service = await open_service()
    await service.enqueue_many(step, [(number,) for number in range(8000)])

    async def only_the_slots_are_held():
        counts = await service.get_statistics()
        return (counts.completed, counts.running, counts.pending) == (5000, 10, 2990)

    async with Worker(service):
        await until(only_the_slots_are_held)
        release.set()
        await until(lambda: len(ran) >= 8000)
    assert sorted(ran) == list(range(8000))


async def test_a_later_claim_does_not_overtake_jobs_that_a_stall_has_sent_back(open_service):
    ran = []

    @task
    async def stall(number: int) -> None:
        ran.append(number)
        if number % 1100 == 1099:
            time.sleep(0.06 * (1 + number // 1100 % 2))  # For the claim under way, or for the start window too.

    service = await open_service()
    await service.enqueue_many(stall, [(number,) for number in range(12_000)])
    await drain(service)
    assert sorted(ran) == list(range(12_000))
    assert max(abs(number - place) for place, number in enumerate(ran)) <= 20


@pytest.mark.parametrize("strangers", [3, 1500])
async def test_a_worker_with_thousands_of_tasks_keeps_the_order_and_leaves_unknown_jobs(open_service, strangers):
    ran = []

    async def note(number: int):
        ran.append(number)

    known = [task(f"task_{number}", priority=-(number // 100))(note) for number in range(2500)]
    service = await open_service(tasks=known)
    await service.enqueue_many(task("stranger", priority=1)(note), [(-1,)] * strangers)
    numbers = list(range(0, 2500, 100))
    for number in reversed(numbers):
        await service.enqueue(known[number], number)
    await drain(service, concurrency=1)
    assert ran == numbers
    assert await service.count_jobs(status="pending") == strangers


@pytest.mark.parametrize("reports_progress", [False, True])
async def test_results_that_are_too_large_for_one_statement_are_all_stored(open_service, reports_progress):
    together = asyncio.Barrier(5)

    @task
    async def export(number: int) -> str:
        if reports_progress:
            current_job().report_progress(1)
        await together.wait()
        return str(number) * 3_000_000

    service = await open_service()
    jobs = await service.enqueue_many(export, [(number,) for number in range(5)])
    await drain(service)
    for number, job in enumerate(jobs):
        assert (await job.refresh()).result == str(number) * 3_000_000


async def test_schedules_that_are_too_large_for_one_statement_each_get_their_occurrence(open_service):
    @task
    async def report(text: str): ...

    service = await open_service()
    texts = {name: name * 3_000_000 for name in "abcd"}
    await service.register_schedules(report, {name: {"interval": 60, "args": [text]} for name, text in texts.items()})
    assert {job.schedule_name: job.args[0] for job in await service.list_jobs()} == texts


async def test_a_finished_attempt_is_freed_without_the_garbage_collector(open_service):
    attempts = weakref.WeakSet()

    @task
    async def note():
        attempts.add(current_job())

    service = await open_service()
    await service.enqueue_many(note, [()] * 20)
    gc.disable()
    try:
        await drain(service)
        assert (len(attempts), await service.count_jobs(status="completed")) == (0, 20)
    finally:
        gc.enable()
