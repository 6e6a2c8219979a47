"""Stored schedules with rules, ends and excluded days."""

import json
from datetime import UTC, date, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from sqlalchemy.ext.asyncio import AsyncSession

from litestar_queues import QueueMaintenanceService, Worker, task
from litestar_queues.testing import QueueTester
from tests.observability.test_health import register_worker
from tests.support.probes import HOUR, MINUTE, Probe, active_occurrences, move_clock, occurrence
from tests.support.queue import run_sql, until

DAY, BERLIN = timedelta(days=1), ZoneInfo("Europe/Berlin")
NEW_YEAR = datetime(2040, 1, 1, tzinfo=UTC)
SCHEDULES = "litestar_queues_schedules"


@pytest.fixture
async def in_2040(queue):
    await queue.jump(NEW_YEAR + MINUTE)
    return queue


@pytest.fixture
def tick():
    return Probe()


async def days_run(queue, tick, days):
    tick.starts.clear()
    await queue.advance(days * DAY)
    return [each.day for each in tick.starts]


async def assert_finished(service, name="s"):
    await QueueMaintenanceService(service).run()
    await service.resume_schedule(name)
    schedule = await service.get_schedule(name)
    assert (schedule.state, schedule.next_run) == ("finished", None)
    assert await active_occurrences(service, name) == []
    assert (await service.health()).problems == []


async def test_five_years_of_the_last_working_day_in_munich(open_service):
    payroll = Probe(
        rrule="FREQ=MONTHLY;BYDAY=MO,TU,WE,TH,FR;BYSETPOS=-1;BYHOUR=18",
        timezone="Europe/Berlin",
        holidays="DE-BY",
        if_excluded="before",
        start_at=date(2040, 1, 1),
    )
    async with QueueTester(await open_service()) as queue:
        await queue.advance(datetime(2045, 1, 1, tzinfo=UTC))

    # Only the holidays that follow Easter can fall at the end of a month.
    easters = [date(2040, 4, 1), date(2041, 4, 21), date(2042, 4, 6), date(2043, 3, 29), date(2044, 4, 17)]
    closed = {easter + days * DAY for easter in easters for days in (-2, 1, 39, 50, 60)}
    expected = []
    for month in range(1, 61):
        day = date(2040 + month // 12, month % 12 + 1, 1) - DAY
        while day.weekday() > 4 or day in closed:
            day -= DAY
        expected.append(f"{day} 18:00")
    assert {"2040-03-29 18:00", "2040-05-30 18:00"} < set(expected)  # Before Good Friday and Corpus Christi.
    assert [f"{each:%Y-%m-%d %H:%M}" for each in payroll.starts] == expected


async def test_scheduled_for_has_the_local_day(in_2040, tick):
    service, zone = in_2040.service, ZoneInfo("America/Los_Angeles")
    await service.register_schedule("s", tick.task, rrule="FREQ=MONTHLY;BYMONTHDAY=-1;BYHOUR=18", timezone=zone)
    await service.trigger_schedule("s")
    await service.backfill_schedule("s", NEW_YEAR - 40 * DAY, NEW_YEAR)
    ran = await in_2040.advance(32 * DAY)
    assert sorted(f"{each:%m-%d %H} {each.tzinfo}" for each in tick.starts) == [
        f"{time} {zone}" for time in ("01-31 18", "11-30 18", "12-31 16", "12-31 18")
    ]
    assert str(ran[-1].scheduled_for) == "2040-01-31 18:00:00-08:00"


@pytest.mark.parametrize("fold", [0, 1])
async def test_a_backfill_from_or_to_a_time_that_the_clocks_skip_includes_that_run(queue, tick, fold):
    await queue.service.register_schedule("s", tick.task, cron="30 2 * * *", timezone=BERLIN)
    skipped = datetime(2024, 3, 31, 2, 30, tzinfo=BERLIN, fold=fold)
    for start, end, days in (
        (skipped, skipped + DAY, [31, 1]),
        (skipped - DAY, skipped, [30, 31]),
        (skipped, skipped, [31]),
    ):
        assert [job.record.scheduled_for.day for job in await queue.service.backfill_schedule("s", start, end)] == days


@pytest.mark.parametrize(
    "timing",
    [
        {"cron": "0 9 * * *", "end_at": date(2040, 1, 3)},
        {"cron": "0 9 * * *", "max_runs": 3, "jitter": HOUR},
        {"interval": 20 * HOUR, "initial_delay": HOUR * 12, "end_at": date(2040, 1, 3), "jitter": HOUR},
        {"rrule": "FREQ=DAILY;COUNT=3", "start_at": NEW_YEAR + HOUR},
        {"rrule": "FREQ=DAILY;BYHOUR=9;UNTIL=20400103"},
    ],
    ids=str,
)
async def test_a_schedule_ends_and_no_restart_revives_it(open_service, timing):
    tick = Probe("s", error=OSError(), **timing)
    for expected in ([1, 2, 3], []):
        service = await open_service()
        move_clock(service, NEW_YEAR + (0 if expected else 10) * DAY - datetime.now(UTC))
        async with QueueTester(service) as queue:
            assert await days_run(queue, tick, 10) == expected
            await service.sync_schedules()
            await assert_finished(service)
    assert len(await service.backfill_schedule("s", NEW_YEAR, NEW_YEAR + 3 * DAY)) == 3


async def test_a_schedule_whose_end_has_passed_is_stored_as_finished(in_2040, tick):
    await in_2040.service.register_schedule("s", tick.task, interval=HOUR, end_at=date(2039, 1, 1))
    await assert_finished(in_2040.service)


async def test_only_occurrences_that_ran_count(in_2040):
    tick, service = Probe(error=OSError(), retries=1, retry_backoff=1), in_2040.service
    await service.register_schedule("s", tick.task, cron="0 9 * * *", max_runs=2, exclude=["2040-01-02"])
    await service.cancel_job((await occurrence(service, "s")).id)
    await service.trigger_schedule("s")
    await service.backfill_schedule("s", NEW_YEAR - DAY, NEW_YEAR)
    await in_2040.advance(HOUR)
    assert await days_run(in_2040, tick, 10) == [3, 3, 4, 4]
    assert (await service.get_schedule("s")).run_count == 2

    await service.retry_job((await service.list_jobs(key="scheduled:s"))[0].id)
    assert await days_run(in_2040, tick, 10) == [4, 4]
    await assert_finished(service)


async def test_a_run_that_a_pause_cuts_short_counts(in_2040):
    tick, service = Probe(error=OSError(), retries=1, retry_backoff=DAY, retry_max_delay=DAY), in_2040.service
    await service.register_schedule("s", tick.task, cron="0 9 * * *", max_runs=1)
    await in_2040.advance(9 * HOUR)
    await service.pause_schedule("s")
    await assert_finished(service)


async def test_a_changed_definition_revives_a_schedule_without_a_backlog(in_2040, tick):
    async def days_after_change(**timing):
        await in_2040.service.register_schedule("s", tick.task, **{"cron": "0 9 * * *", "catch_up": "all"} | timing)
        return await days_run(in_2040, tick, 4)

    assert await days_after_change(end_at="2040-01-02") == [1, 2]
    assert await days_after_change(end_at="2040-01-06") == [5, 6]
    assert await days_after_change(max_runs=2) == [9, 10]
    assert await days_after_change(max_runs=2, jitter=5, holidays="US") == []
    assert await days_after_change(max_runs=3) == [17]
    assert await days_after_change(max_runs=3, cron="0 10 * * *") == [21, 22, 23]
    assert await days_after_change(max_runs=3, cron="0 10 * * *", start_at="2040-01-27") == [27, 28]
    assert await days_after_change(max_runs=3, cron="0 11 * * *") == [29]


async def test_a_change_of_bounds_or_days_keeps_an_intervals_slots_and_repeats_none(in_2040, tick):
    async def next_run(**timing):
        return (await in_2040.service.register_schedule("s", tick.task, interval=DAY, **timing)).next_run

    first = await next_run()
    await in_2040.advance(HOUR)
    assert await next_run(exclude=[first.date()]) == first + DAY
    assert await next_run(end_at="2040-02-01") == first
    await in_2040.jump(DAY)
    assert await next_run(end_at="2040-03-01") == first
    assert await days_run(in_2040, tick, 0) == [2]
    assert await next_run(end_at="2040-01-02") is None
    assert await next_run() == first + DAY


@pytest.mark.parametrize("outage", ["workers", "queue"])
@pytest.mark.parametrize(("catch_up", "expected"), [("latest", [6]), ("all", [2, 4, 5, 6]), ("skip", [])])
async def test_an_outage_across_the_end_follows_the_catch_up_policy(in_2040, catch_up, expected, outage):
    tick, service = Probe(expires=100 * DAY), in_2040.service
    timing = {
        "rrule": "FREQ=DAILY;BYHOUR=9",
        "start_at": "2040-01-02",
        "end_at": "2040-01-06",
        "exclude": ["2040-01-03"],
    }
    await service.register_schedule("s", tick.task, **timing, catch_up=catch_up)
    if outage == "queue":
        await service.pause_queue("default")
    await in_2040.jump(30 * DAY)
    await service.resume_queue("default")
    assert await days_run(in_2040, tick, 1) == expected
    await assert_finished(service)
    assert all(job.to_dict()["scheduled_for"] < "2040-01-07" for job in await service.list_jobs())


async def test_a_pause_across_the_end_finishes_the_schedule(in_2040, tick):
    await in_2040.service.register_schedule("s", tick.task, cron="@daily", end_at="2040-01-05")
    await in_2040.service.pause_schedule("s")
    assert await days_run(in_2040, tick, 10) == []
    await assert_finished(in_2040.service)


async def test_a_schedule_that_a_wrong_clock_finished_comes_back(in_2040, tick):
    service = in_2040.service
    await service.register_schedule("s", tick.task, cron="0 9 * * *", end_at="2040-01-03")
    move_clock(service, 10 * DAY)
    assert await days_run(in_2040, tick, 0) == [3]
    move_clock(service, -10 * DAY)
    await QueueMaintenanceService(service).run(["schedules"])
    assert await days_run(in_2040, tick, 10) == [1, 2]


async def test_a_worker_that_cannot_read_all_of_a_definition_writes_no_successor(url, in_2040, tick):
    service = in_2040.service
    await service.register_schedule("s", tick.task, cron="0 9 * * *", max_runs=2)
    [(timing,)] = run_sql(url, f"SELECT timing FROM {SCHEDULES}")
    # The first release passes over unknown fields, and reads cron as text or null.
    assert json.loads(timing)["cron"] == ["0 9 * * *"]
    run_sql(url, f"""UPDATE {SCHEDULES} SET timing = '{timing[:-1]},"full_moon":true}}'""")

    assert await days_run(in_2040, tick, 3) == [1]
    schedule = await service.get_schedule("s")
    assert (schedule.state, schedule.next_run) == ("unreadable", None)
    assert "full_moon" in schedule.problem
    assert "schedule_unreadable" in [each.kind for each in (await service.health()).problems]

    run_sql(url, f"UPDATE {SCHEDULES} SET timing = '{timing}'")
    await QueueMaintenanceService(service).run(["schedules"])
    assert await days_run(in_2040, tick, 3) == [3]
    await assert_finished(service)


async def test_schedules_are_listed_by_prefix_task_and_state(open_service):
    tick, failing = Probe(), Probe("failing", error=OSError())
    service = await open_service(tasks=[tick.task, failing.task])
    other = await open_service(tasks=[task("gone")(lambda: None)])
    await service.register_schedules(tick.task, {name: {"cron": "@yearly"} for name in ("a%1", "a%2", "a%3", "ab")})
    await service.register_schedule("ended", tick.task, cron="@daily", end_at="2001-01-01")
    await service.register_schedule("fails", failing.task, interval=DAY, initial_delay=0.001)
    await other.register_schedule("orphan", "gone", cron="@yearly")
    await service.pause_schedule("a%2")

    async def names(**filters):
        return [each.name for each in await service.list_schedules(**filters)]

    async with Worker(service):
        assert await until(lambda: names(state=" Failing")) == ["fails"]
        assert await names(prefix="a%") == ["a%1", "a%2", "a%3"]
        assert await names(prefix="a", state="active", after="a%1", limit=1) == ["a%3"]
        assert await names(task=failing.task) == await names(task="failing") == ["fails"]
        assert [await names(state=each) for each in ("paused", "finished", "orphaned")] == [
            ["a%2"],
            ["ended"],
            ["orphan"],
        ]
    with pytest.raises(ValueError, match="'finished', 'paused'"):
        await names(state="done")


async def test_a_pause_or_a_delete_commits_with_the_callers_session(engine, queue, tick):
    await queue.service.register_schedule("s", tick.task, cron="@daily")
    async with AsyncSession(engine) as session:
        assert await queue.service.delete_schedule("s", session=session)
        await session.rollback()
        assert await queue.service.pause_schedule("s", session=session)
        await session.commit()
        assert await queue.service.resume_schedule("s", session=session)
        await session.rollback()
    assert (await queue.service.get_schedule("s")).state == "paused"


async def test_health_names_a_problem_after_the_schedules_state(open_service, tick):
    service = await open_service()
    await service.register_schedule("s", tick.task, interval=MINUTE)

    async def words():
        problems = [each.kind for each in (await service.health()).problems if each.subject == "s"]
        return (await service.get_schedule("s")).state, problems

    move_clock(service, 10 * MINUTE)
    await register_worker(service, ["other"])
    assert await words() == ("orphaned", ["schedule_orphaned"])
    await register_worker(service, [tick.task.name])
    assert await words() == ("overdue", ["schedule_overdue"])
