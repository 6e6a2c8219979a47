"""Sleeps and signals: a waiting job holds nothing, and no wake-up is lost."""

import asyncio
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta

import pytest
from sqlalchemy.ext.asyncio import AsyncSession

from litestar_queues import PayloadError, current_job, step, task
from litestar_queues.testing import QueueTester

DAY = 86_400


@dataclass
class Approval:
    by: str
    on: date


@pytest.fixture
def approve():
    @task
    async def approve(timeout: int | None = None) -> bool | None:
        try:
            return await current_job().receive("approved", bool, timeout=timeout)
        except TimeoutError:
            await current_job().sleep(DAY)
            return None

    return approve


async def test_a_sleep_holds_no_place_and_spends_no_retry_timeout_or_expiry(queue):
    @task(max_concurrent=1, timeout=5, expires=10)
    async def flow() -> int:
        await current_job().sleep(timedelta(days=30))
        return current_job().attempt

    jobs, service = [await flow.enqueue(), await flow.enqueue()], queue.service
    await queue.advance(29 * DAY)
    assert [each.status for each in await service.list_jobs(status="waiting")] == ["waiting"] * 2
    assert [await service.count_jobs(status=each) for each in ("waiting", "scheduled", "pending")] == [2, 0, 0]
    statistics = await service.get_statistics()
    assert (statistics.waiting, statistics.scheduled, statistics.total) == (2, 0, 2)
    await queue.jump(DAY + 1)
    assert [await service.count_jobs(status=each) for each in ("waiting", "scheduled", "pending")] == [0, 0, 2]
    await queue.run_due()
    assert [(await job.refresh()).result for job in jobs] == [1, 1]


async def test_a_sleep_keeps_its_end_though_its_length_is_worked_out_afresh(queue):
    lengths = iter(range(100, 200))

    @task
    async def flow() -> None:
        await current_job().sleep(next(lengths))
        await current_job().sleep(datetime(2001, 1, 1, tzinfo=UTC))

    job = await flow.enqueue()
    await queue.advance(101)
    assert (await job.refresh()).status == "completed"


async def test_each_branch_sleeps_its_own_sleeps(queue, note, ran):
    async def drip(name):
        for day in range(2):
            await note(f"{name}{day}")
            await current_job().sleep(DAY)

    @task
    async def flow() -> None:
        await asyncio.gather(drip("a"), drip("b"))

    job = await flow.enqueue()
    await queue.advance(DAY + 60)
    assert (sorted(ran), len((await job.refresh()).record.waiting_for)) == (["a0", "a1", "b0", "b1"], 2)
    await queue.advance(DAY)
    assert (await job.refresh()).status == "completed"


@pytest.mark.parametrize("joiner", ["gather", "group"])
async def test_a_suspension_passes_handlers_and_lets_running_steps_finish(queue, note, ran, joiner):
    @step
    async def slow() -> None:
        await asyncio.sleep(0.15)
        ran.append("slow")

    async def working():
        await slow()
        await note("after slow")

    async def waiting():
        try:
            await current_job().sleep(60)
        except Exception:
            await note("except")
        finally:
            await note("finally")

    @task
    async def flow() -> None:
        if joiner == "gather":
            await asyncio.gather(waiting(), working(), return_exceptions=True)
        else:
            async with asyncio.TaskGroup() as group:
                group.create_task(waiting())
                group.create_task(working())
        await note("end")

    job = await flow.enqueue()
    assert ([each.status for each in await queue.run_due()], ran) == (["waiting"], ["slow", "after slow"])
    await queue.advance(61)
    assert ((await job.refresh()).status, ran[2:]) == ("completed", ["finally", "end"])


async def test_not_even_a_bare_except_swallows_a_suspension(queue):
    @task
    async def flow() -> str:
        try:
            await current_job().sleep(60)
        except BaseException:
            return "swallowed"
        return "slept"

    await flow.enqueue()
    assert [(each.status, each.result) for each in await queue.advance(61)] == [
        ("waiting", None),
        ("completed", "slept"),
    ]


async def test_a_signal_wakes_its_job_and_is_refused_after_the_end(queue, approve):
    job, service = await approve.enqueue(), queue.service
    await queue.advance(400 * DAY)
    assert [str(each) for each in (await job.refresh()).record.waiting_for] == ["the signal 'approved'"]
    assert await service.send_signal(job.id, "other", 1)
    assert await queue.run_due() == []
    assert await service.send_signal(job.id, "approved", True)
    assert [(each.result, each.waiting_for) for each in await queue.run_due()] == [(True, [])]
    assert not await service.send_signal(job.id, "approved", True)
    assert not await service.send_signal(job.id + 1, "approved", True)


async def test_early_signals_wait_in_order_and_arrive_typed(queue):
    @task
    async def flow() -> list[Approval]:
        job = current_job()
        first = await job.receive("vote", Approval)
        await job.sleep(1)
        return [first, *await job.receive("vote", list[Approval])]

    job, votes = await flow.enqueue(), [Approval(name, date(2027, 1, 2)) for name in "abc"]
    await queue.service.send_signal(job.id, "vote", votes[0])
    await queue.service.send_signal(job.id, "vote", votes[1:])
    await queue.advance(2)
    assert (await job.refresh()).result == votes


@pytest.mark.parametrize(("sent_after", "result"), [(50, True), (150, None)])
async def test_the_time_of_sending_decides_a_timeout_even_with_no_worker_up(queue, approve, sent_after, result):
    job = await approve.enqueue(100)
    await queue.run_due()
    await queue.jump(sent_after)
    await queue.service.send_signal(job.id, "approved", True)
    await queue.jump(200)
    await queue.advance(2 * DAY)
    assert ((await job.refresh()).status, job.result) == ("completed", result)


async def test_a_signal_that_lands_while_the_job_is_suspending_wakes_it(queue):
    @task
    async def flow() -> int:
        job = current_job()
        try:
            return await job.receive("go", int)
        except asyncio.CancelledError:
            await queue.service.send_signal(job.record.id, "go", 7)
            raise

    await flow.enqueue()
    assert [(each.status, each.result) for each in await queue.run_due()] == [("pending", None), ("completed", 7)]


async def test_a_signal_of_the_wrong_type_is_refused_or_else_raised(queue, approve):
    early, late = await approve.enqueue(), await approve.enqueue()
    await queue.service.send_signal(early.id, "approved", "secret")
    await queue.run_due()
    assert "The signal 'approved' does not fit" in (await early.refresh()).record.error
    assert "secret" not in early.record.error
    for wrong in ("yes", object()):
        with pytest.raises(PayloadError, match="The signal 'approved'"):
            await queue.service.send_signal(late.id, "approved", wrong)
    await queue.service.retry_job(early.id)
    await queue.run_due()
    for job in (early, late):
        await queue.service.send_signal(job.id, "approved", False)
    assert [each.result for each in await queue.run_due()] == [False, False]


async def test_a_signal_commits_with_the_callers_session(queue, approve, engine):
    job = await approve.enqueue()
    await queue.run_due()
    async with AsyncSession(engine) as session:
        await queue.service.send_signal(job.id, "approved", False, session=session)
        await session.rollback()
        assert await queue.run_due() == []
        await queue.service.send_signal(job.id, "approved", True, session=session)
        await session.commit()
    assert [each.result for each in await queue.run_due()] == [True]


async def test_signals_race_with_suspensions_on_real_workers(start_worker):
    @task
    async def flow() -> int:
        return sum([await current_job().receive("add", int) for _ in range(5)])

    service, _ = await start_worker(), await start_worker()

    async def feed(job):
        for value in range(5):
            await asyncio.sleep(job.id % 7 / 500)
            await service.send_signal(job.id, "add", value)
        return (await job.wait(timeout=30)).result

    assert await asyncio.gather(*map(feed, await service.enqueue_many(flow, [()] * 20))) == [10] * 20


async def test_a_schedule_stays_with_its_waiting_occurrence(open_service):
    slots = []

    @task(interval=3600, expires=600)
    async def flow() -> None:
        slots.append(current_job().scheduled_for)
        await current_job().sleep(3 * 3600 + 60)

    async with QueueTester(await open_service()) as queue:
        [first] = await queue.service.list_jobs()
        await queue.advance(first.scheduled_at + timedelta(hours=2))
        await queue.service.initialize_schedules()
        assert [each.status for each in await queue.service.list_jobs()] == ["waiting"]
        await queue.advance(3600 + 120)
        assert (await queue.service.get_job(first.id)).status == "completed"
        assert slots[0] == slots[1]
        assert len(await queue.service.list_jobs()) == 2
