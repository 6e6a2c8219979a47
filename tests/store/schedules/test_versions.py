"""Two versions of the code on one store: what counts as the same, who follows whom, and what a quarrel costs."""

import os
import subprocess
import sys
from dataclasses import dataclass
from datetime import timedelta

import msgspec
import pydantic
import pytest

from litestar_queues import QueueMaintenanceService, ScheduleConfig, WorkerConfig, task
from litestar_queues.schedules.stored import timing_text
from litestar_queues.tasks.definition import imported_tasks
from litestar_queues.testing import QueueTester
from tests.support.probes import HOUR, JOBS, MINUTE, Probe, move_clock, occurrence, service_on
from tests.support.queue import drain, run_sql

DECLARATIONS, SCHEDULES = "litestar_queues_declarations", "litestar_queues_schedules"
JULY = {"cron": "0 0 1 7 *"}
LONG_LEASE = {"lease": 30 * 86_400}


async def start_and_stop(url, *probes, later=timedelta(0)):
    async with service_on(url, *probes) as service:
        move_clock(service, later)
        return await service.initialize_schedules()


async def problems(service):
    """Those that do not come from the lack of a worker."""
    found = [(each.kind, each.subject) for each in (await service.health()).problems]
    return [each for each in found if each[0] not in ("schedule_orphaned", "no_worker")]


# The same definition

DECLARE = """
import asyncio, sys
from litestar_queues import QueueConfig, QueueService, task

@task(cron="@yearly", kwargs={name: set("abcdefgh") for name in {"one", "two", "three"}})
async def tick(**regions: set[str]): ...

async def main():
    async with QueueService(QueueConfig(queue_backend=sys.argv[1])) as service:
        await service.initialize_schedules()
        await service.delete_schedule("tick")

asyncio.run(main())
"""


def test_a_definition_is_the_same_under_every_hash_seed(url):
    stored = []
    for seed in "12":
        subprocess.run([sys.executable, "-c", DECLARE, url], env=os.environ | {"PYTHONHASHSEED": seed}, check=True)
        stored.append([run_sql(url, f"SELECT * FROM {DECLARATIONS}"), run_sql(url, f"SELECT id FROM {JOBS}")])
    assert stored[0] == stored[1]


class InStruct(msgspec.Struct):
    ids: set[int]


@dataclass
class InDataclass:
    ids: set[int]


class InModel(pydantic.BaseModel):
    ids: set[int]


@pytest.mark.parametrize("kind", [InStruct, InDataclass, InModel])
def test_order_counts_in_a_list_and_not_in_a_set_at_any_depth(kind):
    def fingerprint(ids, steps):
        @task(**JULY, args=[{"nested": [kind(ids=set(ids))]}, steps])
        async def tick(groups: dict[str, list[kind]], steps: list[int]): ...

        return tick.declaration.fingerprint

    assert list({0, 8}) != list({8, 0})
    assert fingerprint([0, 8], [1, 2]) == fingerprint([8, 0], [1, 2])
    assert len({fingerprint([0, 8], [1, 2]), fingerprint([0, 8], [2, 1]), fingerprint([0, 9], [1, 2])}) == 3


def test_a_new_timing_field_changes_nothing_until_it_is_set():
    class Later(ScheduleConfig, frozen=True, kw_only=True):
        region: str | None = None
        tags: tuple[str, ...] = ()

    today = timing_text(ScheduleConfig(task_name="tick", **JULY))
    assert timing_text(Later(task_name="tick", **JULY)) == today
    assert timing_text(Later(task_name="tick", tags=("a",), **JULY)) != today


def regional(regions, **timing):
    @task("tick", args=[regions], **timing)
    async def tick(regions: set[int]): ...

    return tick


async def test_a_definition_under_an_earlier_releases_fingerprint_is_left_alone_and_keeps_its_age(url, open_service):
    tick = regional({0, 8}, **JULY)
    first = await open_service(tasks=[tick])
    await first.initialize_schedules()
    await first.delete_schedule("tick")
    run_sql(url, f"UPDATE {SCHEDULES} SET fingerprint = 'earlier', payload = '[[[8,0]],{{}}]'")
    run_sql(url, f"UPDATE {DECLARATIONS} SET fingerprint = 'earlier' WHERE task_name = 'tick'")

    assert await (await open_service(tasks=[tick])).initialize_schedules() == []
    assert run_sql(url, f"SELECT fingerprint FROM {SCHEDULES}") == [("earlier",)]
    assert run_sql(url, "SELECT count(*) FROM litestar_queues_processes WHERE declares LIKE '%earlier%'") != [(0,)]

    [newer] = await (await open_service(tasks=[regional({1}, **JULY)])).initialize_schedules()
    assert await (await open_service(tasks=[tick])).initialize_schedules() == [newer]


async def test_registering_again_in_another_order_keeps_the_occurrence(open_service):
    tick, service = regional(set(), **JULY), await open_service()
    await service.register_schedule("own", tick.using(metadata={"a": 1, "b": 2}), args=[{0, 8}], **JULY)
    before = await occurrence(service, "own")
    await service.register_schedule("own", tick.using(metadata={"b": 2, "a": 1}), args=[{8, 0}], **JULY)
    assert await occurrence(service, "own") == before


# Changes and quarrels


@pytest.mark.parametrize(
    "other", [{"interval": 2 * HOUR}, JULY, {}, "always new"], ids=["interval", "cron", "no schedule", "always new"]
)
async def test_changes_that_come_faster_than_the_interval_do_not_starve_a_schedule(url, other):
    ours = Probe(interval=HOUR)
    for number in range(8):
        elapsed = number * 25 * MINUTE
        theirs = {"interval": HOUR + (number + 1) * MINUTE} if other == "always new" else other
        await start_and_stop(url, Probe(**theirs), later=elapsed)
        async with service_on(url, ours, **LONG_LEASE) as service:
            move_clock(service, elapsed + MINUTE)
            await drain(service)
        run_sql(url, "DELETE FROM litestar_queues_processes")
    assert len(ours.starts) == 2


async def test_a_slot_that_is_due_outlasts_a_flip(url):
    ours = Probe(cron="0 0 1 1 *")
    [waiting] = await start_and_stop(url, ours)
    due = waiting.scheduled_at - waiting.created_at + MINUTE
    await start_and_stop(url, Probe(**JULY), later=due)
    [back] = await start_and_stop(url, ours, later=due + MINUTE)
    assert back.scheduled_for == waiting.scheduled_for


async def test_going_back_and_forth_is_a_health_problem_until_a_sync_ends_it(url, open_service):
    ours, theirs, observer = Probe(interval=HOUR), Probe(**JULY), await open_service(tasks=[])
    for code in (ours, theirs, ours, theirs, ours):
        await start_and_stop(url, code)
    assert await problems(observer) == []
    for code in (theirs, ours):
        await start_and_stop(url, code)
    assert await problems(observer) == [("schedule_disputed", "tick")]

    async with service_on(url, ours, **LONG_LEASE) as service:
        kept = await service.sync_schedules()
        assert await start_and_stop(url, theirs) == kept
    assert await problems(observer) == []


@pytest.mark.parametrize("other", [JULY, {}], ids=["another schedule", "no schedule"])
async def test_two_apps_that_disagree_for_longer_than_a_deploy_are_a_health_problem(url, open_service, caplog, other):
    observer = await open_service(tasks=[])
    async with service_on(url, Probe(interval=HOUR), Probe("agreed", **JULY), **LONG_LEASE) as shop:
        await shop.initialize_schedules()
        async with service_on(url, Probe(**other), Probe("agreed", **JULY), **LONG_LEASE) as blog:
            await blog.initialize_schedules()
            await shop.initialize_schedules()
            await shop.initialize_schedules()
            assert caplog.text.count("defines the schedule 'tick' differently") == 1
            assert await problems(observer) == []
            move_clock(observer, 6 * MINUTE)
            assert await problems(observer) == [("schedule_disputed", "tick")]
        assert await problems(observer) == []


# A task's options


def options_of(job):
    return job.queue, job.priority, job.max_retries, job.expires_at and job.expires_at - job.scheduled_at


async def test_registered_schedules_follow_their_task_except_in_what_using_set(url, open_service):
    old, observer = Probe(retries=1, priority=1, expires=HOUR), await open_service(tasks=[])
    async with service_on(url, old) as service:
        await service.register_schedules(old.task, {f"plain {number}": JULY for number in range(1200)})
        await service.register_schedule("own", old.task.using(priority=1, retries=2, metadata={"by": "ada"}), **JULY)
        await observer.register_schedule("by name", "tick", **JULY)
        await service.initialize_schedules()
        before = await occurrence(observer, "plain 999")
        assert options_of(await occurrence(observer, "by name")) == options_of(before) == ("default", 1, 1, HOUR)

    await start_and_stop(url, Probe(retries=5, priority=7, queue="mail"))
    after, own = await occurrence(observer, "plain 999"), await occurrence(observer, "own")
    assert (after.id, after.scheduled_at) == (before.id, before.scheduled_at)
    assert await observer.count_jobs(queue="mail") == 1202
    assert options_of(after) == options_of((await observer.trigger_schedule("plain 0")).record) == ("mail", 7, 5, None)
    assert (options_of(own), own.metadata["by"]) == (("mail", 1, 2, None), "ada")


async def test_the_newer_options_hold_until_a_rollback(url):
    old, new = Probe(retries=1), Probe(retries=5)
    await start_and_stop(url, old)
    async with service_on(url, new, **LONG_LEASE) as newer:
        await newer.initialize_schedules()
        async with service_on(url, old) as older:
            await older.initialize_schedules()
            await older.register_schedule("own", old.task, **JULY)
            await QueueMaintenanceService(older).run()
            assert (await occurrence(older, "own")).max_retries == 5
    async with service_on(url, old) as older:
        await older.initialize_schedules()
        assert (await occurrence(older, "own")).max_retries == 1


async def test_a_schedule_that_an_earlier_release_registered_follows_where_it_agreed_with_its_task(url, open_service):
    old, observer = Probe(retries=1, queue="mail", expires=0.1), await open_service(tasks=[])
    async with service_on(url, old) as service:
        await service.initialize_schedules()
        await service.register_schedule("own", old.task.using(queue="vip"), **JULY)
        run_sql(url, f"UPDATE {SCHEDULES} SET overrides = NULL, follows = NULL")
        await QueueMaintenanceService(service).run(["schedules"])
    await start_and_stop(url, Probe(retries=5, queue="post", priority=3))
    assert options_of(await occurrence(observer, "own")) == ("vip", 3, 5, None)


@pytest.mark.parametrize("declared", ["before", "after", "meanwhile"])
async def test_a_producer_with_no_tasks_gives_jobs_their_tasks_options(url, open_service, declared):
    probe = Probe(queue="mail", priority=4, retries=2, expires=HOUR, result_ttl=60)
    imported_tasks.clear()
    producer, app = await open_service(), await open_service(tasks=[probe.task], worker=WorkerConfig(**LONG_LEASE))
    if declared == "before":
        await app.initialize_schedules()
    named = producer.tasks.resolve("tick")
    jobs = [await producer.enqueue("tick"), *await producer.enqueue_many("tick", [(), ()])]
    jobs.append(await producer.enqueue(named.using(key="one", delay=60)))
    own = await producer.enqueue(named.using(priority=0, expires=None))
    if declared == "meanwhile":  # The options were stored just before the jobs were committed.
        run_sql(url, f"UPDATE {JOBS} SET namespace = 'unseen'")
        await app.initialize_schedules()
        run_sql(url, f"UPDATE {JOBS} SET namespace = 'default'")
        await QueueMaintenanceService(app).run(["schedules"])
    elif declared == "after":
        await app.initialize_schedules()

    assert {options_of((await job.refresh()).record) for job in jobs} == {("mail", 4, 2, HOUR)}
    assert options_of((await own.refresh()).record) == ("mail", 0, 2, None)
    assert run_sql(url, f"SELECT DISTINCT result_ttl FROM {JOBS}") == [(60_000_000,)]
    await producer.pause_queue("mail")
    async with QueueTester(app) as queue:
        assert await queue.run_due() == []
