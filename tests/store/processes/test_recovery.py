"""Workers that are killed, frozen or merely slow."""

import asyncio
import signal
import time
from datetime import UTC, datetime

import pytest
import time_machine
from sqlalchemy.ext.asyncio import create_async_engine

from litestar_queues import QueueMaintenanceService, Worker, task
from tests.support.probes import (
    HOUR,
    JOBS,
    MINUTE,
    Probe,
    ending_of,
    is_on_grid,
    move_clock,
    occurrence,
    on_postgres,
    on_sqlite,
    until_it_may_recover,
)
from tests.support.queue import async_url, drain, free_lost_jobs, run_sql, until

WORK = {"work": {}}


async def test_on_default_settings_a_killed_workers_job_and_an_older_schedule_are_back_within_20_seconds(fleet, client):
    old, new = ({"tick": {"cron": cron}} for cron in ("0 0 1 1 *", "0 0 1 7 *"))
    await fleet.start(old, settings={})
    doomed = await fleet.start(WORK | new, settings={})
    job = await client.enqueue("work", "gate")
    await fleet.seen("start")
    await fleet.start(WORK, settings={})
    assert (await occurrence(client)).scheduled_for.month == 7
    doomed.kill()
    killed_at = time.monotonic()

    async def is_rolled_back():
        return (await occurrence(client)).scheduled_for.month == 1

    await fleet.seen("start", 2)
    await until(is_rolled_back)
    assert time.monotonic() - killed_at < 20
    fleet.open("gate")
    await job.wait(timeout=20)
    assert (job.status, job.record.max_retries, job.record.retry_count) == ("completed", 0, 0)


async def test_a_worker_that_thaws_after_its_lease_stops_its_attempt_and_changes_nothing(fleet, client):
    frozen = await fleet.start(WORK)
    finishing, endless = await client.enqueue_many("work", [("first", 0, "deaf"), ("never",)])
    await fleet.seen("start", 2)
    frozen.freeze()
    heir = await fleet.start(WORK)
    await fleet.seen("start", 2, pid=heir.pid)

    heir.freeze()  # So that the former owner is the first to finish.
    fleet.open("first")
    frozen.send(signal.SIGCONT)
    await fleet.seen("end", pid=frozen.pid)
    heir.send(signal.SIGCONT)

    await fleet.seen("stopped", pid=frozen.pid, job=endless.id)
    assert (await finishing.wait(timeout=20)).result == heir.pid
    assert await frozen.terminate() == 0
    assert (await endless.refresh()).status == "running"
    assert [each.pid for each in fleet.events("start", job=endless.id)] == [frozen.pid, heir.pid]


async def test_long_jobs_in_every_slot_and_a_blocked_loop_keep_their_leases(fleet, client):
    await fleet.start(WORK, concurrency=3, lease=1)
    jobs = await client.enqueue_many("work", [("", 5), ("", 5), ("", 3, "blocking")])
    await fleet.seen("start", 3)
    await fleet.start(WORK, lease=1)
    for job in jobs:
        await job.wait(timeout=30)
        assert (job.status, job.record.failures) == ("completed", [])
    assert len(fleet.events("start")) == 3


async def test_an_app_that_has_used_up_its_connection_pool_keeps_its_leases(url, open_service):
    probe = Probe(held=True)
    engine = create_async_engine(async_url(url), pool_size=1, max_overflow=0)
    owner, rival = await open_service(queue_backend=engine), await open_service()
    async with engine.connect(), Worker(owner):
        job = await owner.enqueue(probe.task)
        await probe.started()
        async with Worker(rival):
            await until_it_may_recover(rival)
            await until(
                lambda: asyncio.to_thread(
                    run_sql, url, f"SELECT 1 FROM {JOBS} WHERE lease_until < {time.time_ns() // 1000}"
                )
            )
            assert await free_lost_jobs(rival) == 0
            probe.gate.set()
            await job.wait(timeout=20)
    await engine.dispose()
    assert (job.status, len(probe.starts)) == ("completed", 1)


@pytest.mark.parametrize(("later", "most_tries"), [(4, 6), (45, 12)], ids=["in one claim", "in a backlog"])
async def test_a_job_that_kills_its_worker_fails_and_takes_no_other_with_it(fleet, client, later, most_tries):
    """In a backlog, a job that first dies with it at a later try shares the suspicion for longer."""
    healthy = await client.enqueue_many("work", [("", 0.05)] * 5)
    killer = await client.enqueue("work", manner="fatal")
    healthy += await client.enqueue_many("work", [("", 0.05)] * later)
    worker = None

    async def supervise():
        nonlocal worker
        worker = worker if worker and worker.is_alive else fleet.launch(WORK, lease=0.5)
        counts = await client.get_statistics()
        return counts.completed + counts.failed == len(healthy) + 1

    await until(supervise, timeout=60)
    await killer.refresh()
    assert killer.status == "failed"
    assert "killed its worker" in killer.error
    assert 6 <= len(fleet.events("start", job=killer.id)) <= most_tries
    assert {(await job.refresh()).status for job in healthy} == {"completed"}


async def test_long_jobs_outlive_five_killed_workers_and_hold_up_no_other_work(fleet, client):
    long = await client.enqueue_many("work", [("gate",)] * 2)
    for kills in range(1, 6):
        worker = fleet.launch(WORK, lease=0.5)
        await fleet.seen("start", 2 * kills)
        worker.kill()
    await fleet.start(WORK, lease=0.5)
    await fleet.seen("start", 11)
    assert (await (await client.enqueue("work")).wait(timeout=20)).status == "completed"
    assert len(fleet.events("start")) == 12  # One of the two at a time, so that a further kill shows its cause.
    fleet.open("gate")
    assert [(await job.wait(timeout=20)).status for job in long] == ["completed"] * 2


async def test_a_job_that_was_often_lost_is_not_blamed_for_the_kills_of_a_newcomer(url, fleet, client):
    innocent = await client.enqueue("work", "gate")
    killer = await client.enqueue("work", manner="fatal")
    for job, losses in ((innocent, 5), (killer, 3)):
        run_sql(url, f"UPDATE {JOBS} SET lost_count = {losses} WHERE id = {job.id}")
    worker = None

    async def supervise():
        nonlocal worker
        worker = worker if worker and worker.is_alive else fleet.launch(WORK, lease=0.5)
        if len(fleet.events("start", job=killer.id)) >= 2:
            fleet.open("gate")
        return (await killer.refresh()).status.is_ending and (await innocent.refresh()).status.is_ending

    await until(supervise, timeout=60)
    assert (innocent.status, killer.status) == ("completed", "failed")


async def test_a_job_that_is_cancelled_after_its_worker_died_does_not_run_again(fleet, client):
    doomed = await fleet.start(WORK, lease=1)
    job = await client.enqueue("work", "gate")
    await fleet.seen("start")
    doomed.kill()
    assert await client.cancel_jobs(status="running") == 1
    await fleet.start(WORK, lease=1)
    assert (await job.wait(timeout=20)).status == "cancelled"
    assert len(fleet.events("start")) == 1


async def test_a_cap_of_one_holds_through_a_kill_and_holds_up_no_other_task(fleet, client):
    tasks = WORK | {"capped": {"max_concurrent": 1, "priority": 1}}
    workers = {each.pid: each for each in [await fleet.start(tasks), await fleet.start(tasks)]}
    capped = await client.enqueue_many("capped", [("gate", 0.01)] * 25)
    holder = await fleet.seen("start")
    assert (await (await client.enqueue("work")).wait(timeout=20)).status == "completed"
    assert len(fleet.events(task="capped")) == 1

    workers[holder.pid].kill()
    await fleet.start(tasks)
    fleet.open("gate")
    for job in capped:
        assert (await job.wait(timeout=30)).status == "completed"
    assert [each.kind for each in fleet.events(task="capped")] == ["start"] + ["start", "end"] * 25


@on_postgres
async def test_workers_whose_clocks_are_wrong_run_each_slot_once_and_take_no_live_lease(fleet, client):
    tasks = WORK | {"tick": {"interval": 0.5, "catch_up": "all"}}
    slow = await fleet.start(tasks, clock_error=-90)
    held_by_slow = await client.enqueue("work", "gate")
    await fleet.seen("start", 2, task="tick")
    fast = await fleet.start(tasks, clock_error=90)
    await fleet.seen("start", len(fleet.events("start", task="tick")) + 5, task="tick")
    fleet.open("gate")
    assert (await held_by_slow.wait(timeout=20)).result == slow.pid
    assert await slow.terminate() == 0
    await fleet.seen("start", 2, task="tick", pid=fast.pid)

    ticks = fleet.events("end", task="tick")
    epoch = time.time() - time.monotonic()
    assert is_on_grid([each.slot for each in ticks], 0.5)
    assert (ticks[-1].slot - ticks[0].slot).total_seconds() == 0.5 * (len(ticks) - 1)
    assert all(-0.01 < epoch + each.at - each.slot.timestamp() < 45 for each in ticks)
    assert len(fleet.events("start", task="work")) == 1


@on_sqlite
async def test_a_machine_that_wakes_from_sleep_gives_owners_time_to_renew(open_service):
    probe = Probe(held=True)
    service = await open_service()
    async with Worker(service):
        job = await service.enqueue(probe.task)
        await probe.started()
        await until_it_may_recover(service)
        with time_machine.travel(datetime.now(UTC) + HOUR):
            await QueueMaintenanceService(service).run(["stale"])
            probe.gate.set()
            await job.wait(timeout=20)
    assert (job.status, job.record.failures, len(probe.starts)) == ("completed", [], 1)


async def test_an_occurrence_whose_worker_is_killed_runs_again_and_has_one_successor(fleet, client):
    tasks = {"tick": {"interval": 3600, "initial_delay": 0.01, "args": ["gate"]}}
    doomed = await fleet.start(tasks, lease=1)
    first = await fleet.seen("start")
    job = await occurrence(client)
    doomed.kill()
    fleet.open("gate")
    await fleet.start(tasks, lease=1)
    assert (await ending_of(client, job)).status == "completed"
    assert [each.slot for each in fleet.events("start")] == [first.slot] * 2
    assert (await occurrence(client)).scheduled_for == first.slot + HOUR


async def test_an_occurrence_that_kills_every_worker_fails_and_has_one_successor(fleet, client):
    tasks = {"tick": {"interval": 3600, "initial_delay": 0.01, "kwargs": {"manner": "fatal"}}}
    for tries in range(1, 7):
        fleet.launch(tasks, lease=0.5)
        first = await fleet.seen("start", tries)
    await fleet.start(tasks, lease=0.5)
    assert (await ending_of(client, await client.get_job(first.job))).status == "failed"
    assert (await occurrence(client)).scheduled_for == first.slot + HOUR


@pytest.mark.parametrize("is_late", [False, True])
async def test_a_job_that_was_claimed_but_kept_from_starting_by_a_kill_keeps_its_expiry(
    fleet, client, open_service, is_late
):
    killer = await client.enqueue("work", manner="fatal")
    work, alert = Probe("work"), []

    @task
    async def report(job_id: int) -> None:
        alert.append(job_id)

    service = await open_service(on_failure=report)
    behind = await service.enqueue(work.task.using(expires=HOUR))
    doomed = fleet.launch(WORK, lease=0.5)
    await until(lambda: not doomed.is_alive, timeout=60)
    assert ((await behind.refresh()).status, fleet.events(job=behind.id)) == ("running", [])
    await service.cancel_job(killer.id)
    move_clock(service, 2 * HOUR if is_late else MINUTE)
    await until(lambda: free_lost_jobs(service))
    await drain(service)
    await behind.refresh()
    assert [each.error for each in behind.record.failures] == ["The worker was lost."]
    if is_late:
        assert (behind.status, work.starts, alert) == ("expired", [], [behind.id])
        assert "worker was lost" in behind.error
    else:
        assert (behind.status, len(work.starts), alert) == ("completed", 1, [])


@pytest.mark.parametrize("name", ["work", "work_in_thread"])
async def test_a_job_that_started_in_time_runs_again_after_a_kill_past_its_expiry(fleet, client, name):
    job = await client.enqueue(client.tasks.resolve(name).using(expires=HOUR), "gate")
    doomed = await fleet.start({name: {}}, lease=0.5)

    async def is_start_on_record():
        return (await job.refresh()).record.expires_at is None

    await until(is_start_on_record)
    doomed.kill()
    move_clock(client, 2 * HOUR)
    await until(lambda: free_lost_jobs(client))
    await QueueMaintenanceService(client).run(["expired"])
    assert (await job.refresh()).status == "pending"
