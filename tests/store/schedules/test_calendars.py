"""Stored schedules with rules, ends and excluded days."""

import json
from datetime import UTC, date, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from sqlalchemy.ext.asyncio import AsyncSession

from litestar_queues import QueueMaintenanceService, Snooze, Worker, current_job, step, task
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


async def test_an_occurrence_that_a_rate_drops_does_not_count(in_2040):
    tick = Probe(rate_limit="1/50h", on_excess="drop")
    await in_2040.service.register_schedule("s", tick.task, cron="0 9 * * *", max_runs=3)
    assert await days_run(in_2040, tick, 12) == [1, 4, 7]


async def test_a_schedule_that_its_own_run_deletes_and_registers_again_gets_all_its_runs(in_2040):
    runs, service = [], in_2040.service

    @task
    async def remind() -> None:
        runs.append(None)
        if len(runs) < 3:
            await service.delete_schedule("s")
            assert (await service.register_schedule("s", remind, interval=HOUR, max_runs=1)).run_count == 0

    await service.register_schedule("s", remind, interval=HOUR, max_runs=1)
    assert [job.status for job in await in_2040.advance(DAY)] == ["completed"] * 3
    await assert_finished(service)


@pytest.mark.parametrize(("cron", "days"), [("0 9,21 * * *", [1, 1]), ("0 21 * * *", [1])])
async def test_a_late_slot_still_runs_if_the_new_timetable_has_it_too(in_2040, tick, cron, days):
    await in_2040.service.register_schedule("s", tick.task, cron="0 9 * * *")
    await in_2040.jump(9 * HOUR)
    await in_2040.service.register_schedule("s", tick.task, cron=cron)
    assert await days_run(in_2040, tick, 0.6) == days


@pytest.mark.parametrize(("catch_up", "backfilled"), [("latest", [1, 2, 3]), ("skip", [1, 2, 3]), ("all", [])])
async def test_a_backfill_runs_the_slots_that_an_overdue_schedule_will_pass_over(in_2040, tick, catch_up, backfilled):
    service = in_2040.service
    await service.register_schedule("s", tick.task, cron="0 9 * * *", catch_up=catch_up)
    await in_2040.jump(3 * DAY + 10 * HOUR)
    jobs = await service.backfill_schedule("s", NEW_YEAR, NEW_YEAR + 9 * DAY)
    assert [(job.record.scheduled_for.day, job.created) for job in jobs] == [(day, True) for day in backfilled]
    assert sorted(await days_run(in_2040, tick, 1)) == ([1, 2, 3, 5] if catch_up == "skip" else [1, 2, 3, 4, 5])


@pytest.mark.parametrize("change", [{"catch_up": "all"}, {"cron": "0 9 1-3 * *"}, {"end_at": "2040-01-03"}], ids=str)
async def test_no_change_makes_a_schedule_run_a_slot_that_was_backfilled(in_2040, tick, change):
    service = in_2040.service
    await service.register_schedule("s", tick.task, cron="0 9 * * *")
    await in_2040.jump(3 * DAY + 10 * HOUR)
    await service.backfill_schedule("s", NEW_YEAR, NEW_YEAR + 9 * DAY)
    await service.register_schedule("s", tick.task, **{"cron": "0 9 * * *"} | change)
    assert sorted(await days_run(in_2040, tick, 0.1)) == ([1, 2, 3, 4] if "catch_up" in change else [1, 2, 3])


@pytest.mark.parametrize(("catch_up", "days"), [("latest", [4]), ("all", [2, 4])])
async def test_later_slots_that_are_due_and_that_both_timetables_have_still_run(in_2040, tick, catch_up, days):
    await in_2040.service.register_schedule("s", tick.task, cron="0 9 * * *", catch_up=catch_up)
    await in_2040.jump(3 * DAY + 10 * HOUR)
    await in_2040.service.register_schedule("s", tick.task, cron="0 9 2,4 * *", catch_up=catch_up)
    assert await days_run(in_2040, tick, 0.1) == days


@pytest.mark.parametrize("then", ["completes", "completes and is removed", "fails", "is queued"])
async def test_a_retry_by_hand_runs_no_slot_that_a_backfill_has_taken(in_2040, then):
    completed, is_down, service = [], True, in_2040.service

    @task
    async def report() -> None:
        if is_down:
            raise ConnectionError
        completed.append(current_job().scheduled_for.day)

    await service.register_schedule("s", report, cron="0 9 1 1 *")
    await in_2040.advance(10 * HOUR)
    is_down = then == "fails"
    await service.backfill_schedule("s", NEW_YEAR, NEW_YEAR + DAY)
    if then != "is queued":
        await in_2040.run_due()
        await in_2040.jump(10 * DAY if then.endswith("removed") else HOUR)
        await QueueMaintenanceService(service).run("retention")
    assert await service.count_jobs(status="completed") == (then == "completes")
    assert await service.count_jobs(status="failed") == 1 + is_down
    is_down = False
    await service.retry_jobs(status="failed")
    await in_2040.run_due()
    assert completed == [1]


async def test_a_failed_rerun_of_a_slot_can_be_retried(in_2040):
    errors, service = [None, ConnectionError, None], in_2040.service

    @task
    async def report() -> None:
        if error := errors.pop():
            raise error

    await service.register_schedule("s", report, cron="0 9 * * *")
    await in_2040.advance(10 * HOUR)
    await service.backfill_schedule("s", NEW_YEAR, NEW_YEAR + DAY, rerun=True)
    await in_2040.run_due()
    assert await service.retry_jobs(status="failed") == 1


async def test_a_coming_slot_that_a_pause_withdrew_is_not_retried(in_2040, tick):
    service = in_2040.service
    await service.register_schedule("s", tick.task, cron="0 9 * * *")
    await service.pause_schedule("s")
    assert await service.retry_jobs(status="cancelled") == 0
    await service.resume_schedule("s")
    assert await days_run(in_2040, tick, 1) == [1]


@pytest.mark.parametrize("pause", [ConnectionError, Snooze(HOUR)])
async def test_a_change_of_timing_repeats_no_step_of_an_occurrence(in_2040, pause):
    paid, errors, service = [], [pause], in_2040.service

    @step
    async def pay() -> None:
        paid.append(current_job().scheduled_for.day)

    @task(retries=1, retry_backoff=HOUR)
    async def payroll() -> None:
        await pay()
        if errors:
            raise errors.pop()

    await service.register_schedule("s", payroll, cron="0 9 * * *")
    await in_2040.advance(9 * HOUR)
    await service.register_schedule("s", payroll, cron="0 9 * * *", jitter=1)
    await in_2040.advance(DAY)
    assert paid == [1, 2]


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
