"""Schedules that are made and managed at run time."""

import asyncio
from datetime import UTC, datetime, timedelta
from uuid import UUID, uuid4

import pytest
from sqlalchemy import text
from sqlalchemy.ext.asyncio import AsyncSession

from litestar_queues import (
    ConfigurationError,
    PayloadError,
    QueueMaintenanceService,
    UnknownScheduleError,
    Worker,
    current_job,
    task,
)
from litestar_queues.testing import QueueTester
from tests.support.probes import on_postgres
from tests.support.queue import drain, run_sql, until

MONDAY = datetime(2100, 1, 4, tzinfo=UTC)
HOUR, DAY = timedelta(hours=1), timedelta(days=1)


@pytest.fixture
def slot():
    @task
    async def slot() -> datetime:
        return current_job().scheduled_for

    return slot


async def test_each_schedule_of_a_task_has_its_own_arguments_zone_and_options(queue):
    @task(retries=2)
    async def report(customer: UUID, *, language: str = "en") -> tuple[UUID, str, datetime]:
        return customer, language, current_job().scheduled_for

    await queue.jump(MONDAY - DAY)
    tokyo, lima, register = uuid4(), uuid4(), queue.service.register_schedule
    info = await register("tokyo", report.using(queue="asia"), cron="0 9 * * MON", timezone="Asia/Tokyo", args=(tokyo,))
    await register(
        "lima", "report", cron="0 9 * * MON", timezone="America/Lima", args=[lima], kwargs={"language": "es"}
    )
    assert (info.name, info.task_name, info.cron, info.interval) == ("tokyo", "report", "0 9 * * MON", None)
    assert (info.timezone, info.queue, info.enabled, info.last_run, info.next_run) == (
        "Asia/Tokyo",
        "asia",
        True,
        None,
        MONDAY,
    )

    ran = await queue.advance(2 * DAY)
    assert [job.result for job in ran] == [(tokyo, "en", MONDAY), (lima, "es", MONDAY + 14 * HOUR)]
    assert (ran[0].key, ran[0].max_retries, ran[0].metadata["schedule"]["cron"]) == (
        "scheduled:tokyo",
        2,
        "0 9 * * MON",
    )
    info = await queue.service.get_schedule("tokyo")
    assert (info.last_run, info.last_status, info.next_run) == (ran[0].started_at, "completed", MONDAY + 7 * DAY)
    assert [each.name for each in await queue.service.list_schedules()] == ["lima", "tokyo"]
    assert [each.name for each in await queue.service.list_schedules(after="lima", limit=1)] == ["tokyo"]


async def test_a_declared_schedule_takes_arguments(open_service):
    @task(interval=60, args=(1,), kwargs={"right": 2})
    def add(left: int, right: int) -> int:
        return left + right

    async with QueueTester(await open_service()) as queue:
        assert [job.result for job in await queue.advance(130)] == [3, 3]


async def test_registering_again_changes_only_what_differs(queue, echo):
    register = queue.service.register_schedule
    first = await register("sync", echo, interval=HOUR, args=("old",))
    await queue.jump(600)
    assert (await register("sync", echo, interval=3600, args=("old",))) == first
    assert (await register("sync", echo, interval=HOUR, args=("new",))).next_run == first.next_run
    assert await queue.service.count_jobs() == 1
    assert [job.result for job in await queue.advance(HOUR)] == ["new"]

    await register("sync", echo, interval=DAY, args=("daily",))
    assert [job.result for job in await queue.advance(DAY + HOUR)] == ["daily"]


async def test_nothing_but_resuming_undoes_a_pause_and_it_brings_no_backlog(queue, slot):
    service = queue.service
    first = (await service.register_schedule("sync", slot, interval=HOUR, catch_up="all")).next_run
    assert await service.pause_schedule("sync")
    await service.register_schedule("sync", slot.using(priority=1), interval=HOUR, catch_up="all")
    await service.reassert_schedules()
    assert await queue.advance(5.5 * HOUR) == []
    info = await service.get_schedule("sync")
    assert (info.enabled, info.next_run) == (False, None)

    assert [await service.resume_schedule("sync") for _ in range(2)] == [True, True]
    assert [job.result for job in await queue.advance(HOUR)] == [first + 5 * HOUR]


async def test_a_deleted_schedule_is_gone_and_its_name_is_free(queue, echo):
    service = queue.service
    await service.register_schedule("sync", echo, interval=HOUR)
    await service.pause_schedule("sync")
    assert [await service.delete_schedule("sync") for _ in range(2)] == [True, False]
    assert (await service.list_schedules(), await service.get_schedule("sync")) == ([], None)
    assert await queue.advance(DAY) == []
    assert (await service.register_schedule("sync", echo, interval=HOUR)).enabled


@on_postgres
async def test_a_schedule_that_is_deleted_while_it_is_registered_again_is_stored(url, open_service, engine, echo):
    service = await open_service()
    await service.register_schedule("sync", echo, interval=HOUR)
    is_waiting = "SELECT FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'"
    async with AsyncSession(engine) as session, session.begin():
        await session.execute(text("SELECT FROM litestar_queues_schedules FOR UPDATE"))  # As a delete begins.
        registering = asyncio.create_task(service.register_schedule("sync", echo, interval=DAY))
        await until(lambda: run_sql(url, is_waiting))
        assert await service.delete_schedule("sync", session=session)
    assert (await registering).interval == DAY
    assert await service.count_jobs(status="scheduled") == 1


async def test_a_schedule_can_delete_itself_while_it_runs(queue):
    @task
    async def once():
        await queue.service.delete_schedule(current_job().record.schedule_name)

    await queue.service.register_schedule("reminder", once, interval=HOUR)
    assert [job.status for job in await queue.advance(DAY)] == ["completed"]


async def test_a_deleted_declared_schedule_stays_deleted_until_resumed(open_service, caplog):
    @task(interval=HOUR)
    async def nightly(): ...

    service = await open_service()
    await service.initialize_schedules()
    await service.delete_schedule("nightly")
    assert await (await open_service()).initialize_schedules() == []
    assert "'nightly' was deleted" in caplog.text
    assert await service.resume_schedule("nightly")
    assert len(await service.initialize_schedules()) == 1


async def test_a_trigger_is_one_extra_run_even_while_paused(queue, echo):
    before = await queue.service.register_schedule("sync", echo, interval=HOUR, args=("now",))
    await queue.service.trigger_schedule("sync")
    assert [(job.result, job.schedule_name) for job in await queue.run_due()] == [("now", "sync")]
    assert (await queue.service.get_schedule("sync")).next_run == before.next_run
    await queue.service.pause_schedule("sync")
    await queue.service.trigger_schedule("sync")
    assert len(await queue.advance(DAY)) == 1


async def test_a_backfill_runs_each_past_slot_once_as_its_own_time(queue, slot):
    await queue.jump(MONDAY + HOUR)
    await queue.service.register_schedule("daily", slot, cron="@daily", jitter=60)
    first = await queue.service.backfill_schedule("daily", MONDAY - 2 * DAY, MONDAY - DAY)
    again = await queue.service.backfill_schedule("daily", MONDAY - 2 * DAY, MONDAY + 9 * DAY)
    assert [each.id for each in again[:2]] == [each.id for each in first]
    assert await queue.service.backfill_schedule("daily", MONDAY - 2 * HOUR, MONDAY - HOUR) == []
    assert [job.result for job in await queue.advance(DAY)] == [MONDAY + days * DAY for days in (-2, -1, 0, 1)]


async def test_a_backfill_repeats_a_completed_slot_only_on_request(queue, slot):
    await queue.jump(MONDAY - HOUR)
    await queue.service.register_schedule("daily", slot, cron="@daily")
    [occurrence] = await queue.advance(2 * HOUR)

    async def backfill(**options):
        jobs = await queue.service.backfill_schedule("daily", MONDAY - 2 * DAY, MONDAY, **options)
        return [each.id for each in jobs], [each.created for each in jobs]

    ids, created = await backfill()
    assert (ids[2], created) == (occurrence.id, [True, True, False])
    await queue.service.cancel_job(ids[0])
    assert [job.result for job in await queue.advance(HOUR)] == [MONDAY - DAY]
    assert (await backfill())[1] == [True, False, False]
    assert (await backfill(rerun=True))[1] == [False, True, True]
    assert (await backfill(rerun=True))[1] == [False, False, False]
    assert len(await queue.advance(HOUR)) == 3
    assert (await backfill())[1] == [False, False, False]
    with pytest.raises(ConfigurationError, match="True or False"):
        await backfill(rerun="no")


async def remove_ended_jobs(queue):
    async def is_clear():
        await queue.jump(HOUR)
        await QueueMaintenanceService(queue.service).run(["retention"])
        return not await queue.service.count_jobs(status="completed")

    await until(is_clear)


async def backfilled(queue, name, start, end, **options):
    return [job.record.scheduled_for for job in await queue.service.backfill_schedule(name, start, end, **options)]


async def test_a_backfill_leaves_out_completed_slots_whose_jobs_were_removed(queue, slot):
    service, brief = queue.service, slot.using(result_ttl=0)
    await queue.jump(MONDAY - HOUR)
    await service.register_schedule("daily", brief, cron="@daily")
    await queue.advance(DAY + 2 * HOUR)
    [wednesday] = await service.list_jobs(status="scheduled")
    await service.cancel_job(wednesday.id)
    await queue.advance(2 * DAY)
    await remove_ended_jobs(queue)
    span = MONDAY - DAY, MONDAY + 3 * DAY
    assert await backfilled(queue, "daily", *span) == [MONDAY - DAY, MONDAY + 2 * DAY]
    await queue.run_due()
    await remove_ended_jobs(queue)
    assert await backfilled(queue, "daily", *span) == []
    assert await backfilled(queue, "daily", MONDAY, MONDAY, rerun=True) == [MONDAY]

    await service.register_schedule("daily", brief, cron="0 0,12 * * *")
    assert await backfilled(queue, "daily", MONDAY + DAY, MONDAY + 2 * DAY) == [MONDAY + DAY + 12 * HOUR]
    await service.delete_schedule("daily")
    await queue.run_due()
    await remove_ended_jobs(queue)
    await service.register_schedule("daily", brief, cron="@daily")
    assert len(await backfilled(queue, "daily", *span)) == 5


async def test_a_backfill_refuses_only_the_slots_that_are_forgotten(queue, slot):
    await queue.jump(MONDAY)
    await queue.service.register_schedule("pairs", slot.using(result_ttl=0), cron="0,1 * * * *")
    start, end = MONDAY - 410 * HOUR, MONDAY - HOUR / 2
    await queue.service.backfill_schedule("pairs", start, end)
    await drain(queue.service)
    await remove_ended_jobs(queue)
    with pytest.raises(ConfigurationError, match=f"slots from {start:%FT%T}.* to .*rerun=True"):
        await queue.service.backfill_schedule("pairs", start - DAY, end)
    assert await queue.service.count_jobs() == 1
    assert await backfilled(queue, "pairs", end - 300 * HOUR, end) == []
    assert len(await backfilled(queue, "pairs", start - HOUR, start - HOUR / 2)) == 2
    assert await backfilled(queue, "pairs", start, start, rerun=True) == [start]


async def test_a_backfill_repeats_a_failed_slot_but_not_one_that_awaits_a_retry(open_service):
    @task(cron="@daily", retries=1, retry_backoff=3600)
    async def broken() -> None:
        raise RuntimeError

    async with QueueTester(await open_service(tasks=[broken])) as queue:
        due = (await queue.service.get_schedule(broken.name)).next_run
        await queue.jump(due)
        await queue.advance(1)
        assert await queue.service.backfill_schedule(broken.name, due, due) == []
        await queue.advance(12 * HOUR)
        [job] = await queue.service.backfill_schedule(broken.name, due, due)
        assert job.created


async def test_a_backfill_is_taken_up_to_its_limit(queue, slot):
    end = (await queue.service.register_schedule("minutely", slot, interval=60)).next_run - HOUR
    with pytest.raises(ConfigurationError, match="more than 10,000 runs"):
        await queue.service.backfill_schedule("minutely", datetime(1970, 1, 1, tzinfo=UTC), end)
    assert await queue.service.count_jobs() == 1
    assert len(await queue.service.backfill_schedule("minutely", end - timedelta(minutes=9999), end)) == 10_000


async def test_bad_input_changes_nothing(open_service, echo):
    @task(interval=HOUR)
    async def nightly(): ...

    service = await open_service()
    await service.initialize_schedules()
    producer = await open_service(tasks=[echo])
    before = await service.list_schedules(), await service.count_jobs()
    for call, error, cause in [
        (service.register_schedule("nightly", echo, interval=1), ConfigurationError, "@task declares"),
        (producer.register_schedule("nightly", echo, interval=1), ConfigurationError, "@task declares"),
        (service.register_schedules(echo, {"a": {"interval": 1}, "b": {"cron": "x"}}), ConfigurationError, "five"),
        (service.register_schedule("a", "ecko", interval=1), LookupError, "Did you mean 'echo'"),
        (service.register_schedule("a", echo, interval=1, args=(None,)), PayloadError, "does not fit"),
        (service.register_schedule("a", echo, interval=1, queue="mail"), ConfigurationError, r"using\(queue="),
        (service.register_schedule("a", echo.using(key="k"), interval=1), ConfigurationError, "Leave key="),
        (service.register_schedule("a" * 201, echo, interval=1), ConfigurationError, "200 characters"),
        (service.trigger_schedule("nighty"), UnknownScheduleError, "Did you mean 'nightly'"),
        (service.backfill_schedule("other", MONDAY, MONDAY), UnknownScheduleError, "'other'"),
        (service.backfill_schedule("nightly", MONDAY, MONDAY - DAY), ConfigurationError, "before its start"),
        (service.backfill_schedule("nightly", MONDAY.date(), MONDAY), ConfigurationError, "with a time zone"),
    ]:
        with pytest.raises(error, match=cause):
            await call
    for change in (service.pause_schedule, service.resume_schedule, service.delete_schedule):
        assert await change("unknown") is False
    assert (await service.list_schedules(), await service.count_jobs()) == before


async def test_a_producer_without_tasks_manages_schedules_for_a_worker(open_service):
    producer = await open_service(tasks=[])
    assert (await producer.register_schedule("soon", "double", interval=HOUR, initial_delay=0.001, args=(4,))).orphaned
    [occurrence] = await producer.list_jobs()

    @task
    def double(number: int) -> int:
        return 2 * number

    async with Worker(await open_service()):
        assert (await producer.wait_for_job(occurrence.id)).result == 8
        assert not (await producer.get_schedule("soon")).orphaned


async def test_ten_thousand_schedules_register_list_and_fire(queue):
    fired = []

    @task
    async def report(customer: int):
        fired.append(customer)

    schedules = {f"customer {number}": {"interval": DAY, "args": (number,)} for number in range(10_000)}
    assert len(await queue.service.register_schedules(report, schedules)) == 10_000
    await queue.jump(DAY + HOUR)
    await drain(queue.service, concurrency=200)
    assert sorted(fired) == list(range(10_000))
    now = await queue.now()
    assert sum(each.next_run > now for each in await queue.service.list_schedules()) == 10_000
