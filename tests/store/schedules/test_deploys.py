"""Declared schedules through restarts, rolling deploys and rollbacks. Each service stands for one process."""

import asyncio
import signal
from contextlib import asynccontextmanager

import pytest

from litestar_queues import QueueMaintenanceService, Worker, WorkerConfig
from litestar_queues.store.db.database import Connection
from tests.support.probes import (
    HOUR,
    JOBS,
    LEASE,
    Probe,
    active_occurrences,
    ending_of,
    move_clock,
    occurrence,
    service_on,
)
from tests.support.queue import drain, run_sql, until

JANUARY, JULY, OCTOBER = ({"cron": f"0 0 1 {month} *"} for month in (1, 7, 10))


@asynccontextmanager
async def running(url, *probes, **worker):
    async with service_on(url, *probes, **worker) as service, Worker(service):
        yield service


async def started(url, *probes):
    """Start some code and stop it again, and return what it found."""
    async with service_on(url, *probes) as service:
        return await service.initialize_schedules()


async def month_due(service):
    return [job.scheduled_for.month for job in await active_occurrences(service)]


async def comes_due_in(service, *months):
    async def is_so():
        return await month_due(service) == list(months)

    await until(is_so)


async def test_an_occurrence_carries_its_tasks_options_and_the_task_can_still_be_enqueued(open_service):
    probe = Probe(queue="reports", priority=3, retries=4, expires=HOUR, args=["declared"], **JULY)
    service = await open_service()
    [job] = await service.initialize_schedules()
    assert (job.key, job.metadata["schedule"]["cron"]) == ("scheduled:tick", JULY["cron"])
    assert (job.queue, job.priority, job.max_retries, job.args) == ("reports", 3, 4, ("declared",))
    assert job.expires_at == job.scheduled_at + HOUR
    await service.enqueue(probe.task, "by hand")
    await drain(service)
    assert probe.notes == ["by hand"]
    assert await occurrence(service) == job


async def test_an_unchanged_definition_keeps_its_job_and_its_jitter(url):
    assert await started(url, Probe(interval=HOUR, jitter=HOUR)) == await started(
        url, Probe(interval=3600, jitter=3600)
    )


async def test_new_arguments_and_options_reach_the_waiting_occurrence_without_moving_it(url):
    timing = {"interval": HOUR, "jitter": HOUR}
    [before] = await started(url, Probe(args=["old"], **timing))
    [after] = await started(url, Probe(args=["new"], queue="other", priority=2, retries=7, **timing))
    assert (after.id, after.scheduled_at) == (before.id, before.scheduled_at)
    assert (after.args, after.queue, after.priority, after.max_retries) == (("new",), "other", 2, 7)


@pytest.mark.parametrize(
    ("change", "keeps_slot"),
    [
        ({"jitter": 60}, True),
        ({"catch_up": "skip"}, True),
        ({"initial_delay": 5}, True),
        ({"timezone": "Asia/Tokyo"}, False),
        (JANUARY, False),
        ({"cron": None, "interval": HOUR}, False),
    ],
    ids=str,
)
async def test_new_timing_replaces_the_waiting_occurrence(url, client, change, keeps_slot):
    [before] = await started(url, Probe(**JULY))
    [after] = await started(url, Probe(**JULY | change))
    assert (await client.get_job(before.id)).status == "cancelled"
    assert (await occurrence(client)).id == after.id
    assert (after.scheduled_for == before.scheduled_for) is keeps_slot


async def test_declaring_takes_as_many_statements_for_many_schedules_as_for_two(open_service, monkeypatch):
    statements, fetch = [], Connection.fetch

    def counted(connection, query, params):
        statements.append(query)
        return fetch(connection, query, params)

    async def cost_of_three_starts(count):
        costs = []
        for timing in (JULY, JULY, JANUARY):
            tasks = [Probe(f"tick{number}", **timing).task for number in range(count)]
            service = await open_service(tasks=tasks, namespace=f"{count}", worker=WorkerConfig(lease=HOUR))
            statements.clear()
            assert len(await service.initialize_schedules()) == count
            costs.append(len(statements))
        return costs

    monkeypatch.setattr(Connection, "fetch", counted)
    costs = await cost_of_three_starts(2)
    assert costs == await cost_of_three_starts(200)
    assert costs[1] <= 5  # Its own record, the digest, the occurrences, the clock and the alert.


async def test_a_start_with_unchanged_code_still_sees_what_has_changed_in_the_store(url):
    july = Probe(**JULY)
    await started(url, july)
    run_sql(url, f"DELETE FROM {JOBS}")
    assert len(await started(url, july)) == 1
    async with service_on(url, Probe(**JANUARY)) as other:
        await other.reassert_schedules()
    assert [job.scheduled_for.month for job in await started(url, july)] == [7]
    async with service_on(url) as client:
        await client.pause_schedule("tick")
    assert await started(url, july) == []


async def test_reasserting_declares_whatever_the_setting_and_restores_every_stored_schedule(url, open_service):
    probe = Probe(**JULY)
    service = await open_service(initialize_schedules=False)
    await service.register_schedule("registered", probe.task, **JANUARY)
    await drain(service)
    assert await month_due(service) == []
    run_sql(url, f"DELETE FROM {JOBS}")
    assert await service.reassert_schedules() == [await occurrence(service)]
    assert (await occurrence(service, "registered")).scheduled_for.month == 1


async def test_the_newer_definition_holds_through_a_rolling_deploy_until_its_last_process_stops(fleet, client):
    old, new = {"tick": {"interval": 3600, "initial_delay": 0.01, "args": ["gate"]}}, {"tick": JULY}
    first_old = await fleet.start(old)
    await fleet.seen("start")
    under_way = await occurrence(client)
    first_new, second_new = await asyncio.gather(fleet.start(new), fleet.start(new))
    assert await occurrence(client) == under_way

    fleet.open("gate")
    assert (await ending_of(client, under_way)).result == first_old.pid
    successor = await occurrence(client)
    assert successor.metadata["schedule"]["cron"] == JULY["cron"]

    await first_old.terminate()
    await first_new.terminate()
    await fleet.start(old)
    await asyncio.sleep(LEASE)
    assert await occurrence(client) == successor

    await second_new.terminate()
    await fleet.seen("start", 2)
    assert (await client.get_schedule("tick")).interval == HOUR


async def test_a_newer_definition_is_back_as_soon_as_its_frozen_process_thaws(fleet, client):
    await fleet.start({"tick": JANUARY}, lease=1)
    newer = await fleet.start({"tick": JULY}, lease=1, maintenance_interval=3600)
    await asyncio.sleep(1.5)  # It has settled down, and looks again only if it has cause.
    newer.freeze()
    await comes_due_in(client, 1)
    newer.send(signal.SIGCONT)
    await comes_due_in(client, 7)


async def test_a_plain_restart_brings_an_older_definition_back_at_once(url):
    for timing, month in [(JANUARY, 1), (JULY, 7), (JANUARY, 1), (JULY, 7)]:
        async with running(url, Probe(**timing)) as service:
            assert await month_due(service) == [month]


async def test_of_three_versions_the_newest_that_lives_holds(url):
    async with running(url, Probe(**JANUARY)) as oldest:
        async with running(url, Probe(**JULY)):
            async with running(url, Probe(**OCTOBER)):
                assert await month_due(oldest) == [10]
            await comes_due_in(oldest, 7)
        await comes_due_in(oldest, 1)


async def test_sync_imposes_an_older_definition_on_newer_code_that_lives(url):
    async with running(url, Probe(**JANUARY)) as old, running(url, Probe(**JULY)) as new:
        await old.reassert_schedules()
        assert await month_due(old) == [7]
        await old.sync_schedules()
        await new.reassert_schedules()
        assert await month_due(old) == [1]


async def test_a_task_that_old_code_lacks_is_left_alone_and_shows_as_orphaned(url):
    added = Probe(interval=HOUR)
    async with running(url, Probe("other")) as old:
        async with running(url, added):
            assert not (await old.get_schedule("tick")).orphaned
        waiting = await occurrence(old)
    async with service_on(url, other := Probe("other")) as old:
        move_clock(old, 5.5 * HOUR)
        await old.enqueue(other.task)
        await drain(old)
        assert (await old.get_schedule("tick")).orphaned
        assert [(job.id, job.status) for job in await old.list_jobs(task_name="tick")] == [(waiting.id, "pending")]
    assert (len(added.starts), len(other.starts)) == (0, 1)


async def test_dropping_the_timing_retires_a_schedule_even_while_old_code_lives(url):
    async with running(url, Probe(**JULY)) as old:
        waiting = await occurrence(old)
        async with running(url, Probe()):
            await QueueMaintenanceService(old).run()
            assert await old.list_schedules() == await active_occurrences(old) == []
            assert (await old.get_job(waiting.id)).status == "cancelled"
        await comes_due_in(old, 7)


async def test_old_code_retires_a_schedule_that_new_code_added_only_after_a_rollback(url):
    async with running(url, Probe()) as old:
        async with running(url, Probe(**JULY)):
            await started(url, Probe())
            await QueueMaintenanceService(old).run()
            assert await month_due(old) == [7]
        await comes_due_in(old)


async def test_a_deleted_schedule_stays_deleted_until_its_declaration_changes(url, client, caplog):
    await started(url, Probe(**JULY))
    assert await client.delete_schedule("tick")
    assert await started(url, Probe(**JULY)) == []
    assert "'tick' was deleted" in caplog.text
    assert len(await started(url, Probe(**JANUARY))) == 1
