"""Following a job: `watch` and `watch_job`."""

import asyncio
from contextlib import aclosing

import pytest
from sqlalchemy import make_url

from litestar_queues import ConfigurationError, QueueError, QueueMaintenanceService, StoreError, Worker
from tests.conftest import skip_or_fail
from tests.support.network import find_pgbouncer, pgbouncer
from tests.support.probes import HOUR, JOBS, move_clock, on_postgres
from tests.support.queue import drain, run_sql, until
from tests.support.stepper import Stepper


async def following(changes):
    return await asyncio.wait_for(anext(changes), 20)


async def statuses(changes):
    async with asyncio.timeout(20):
        return [record.status async for record in changes]


async def follow_to_the_end(watching, working, stepper):
    job = await watching.enqueue(stepper.task, "secret")
    changes = job.watch()
    assert (await following(changes)).status == "pending"
    async with Worker(working):
        assert (await following(changes)).status == "running"
        for done in (1, 2):
            stepper.report(done)
            record = await following(changes)
            assert (record.status, record.progress.done, record.args) == ("running", done, ("secret",))
        stepper.finish()
        assert await statuses(changes) == ["completed"]
    assert job.result == "done"


async def test_a_watcher_sees_each_change_that_another_service_makes(open_service):
    stepper = Stepper()
    await follow_to_the_end(await open_service(), await open_service(), stepper)


@on_postgres
async def test_watching_works_behind_pgbouncer(url, open_service, tmp_path):
    if not find_pgbouncer():
        skip_or_fail("PgBouncer is not installed")
    stepper = Stepper()
    async with pgbouncer(url, tmp_path) as pooled:
        watching, working = [await open_service(queue_backend=pooled) for _ in range(2)]
        await follow_to_the_end(watching, working, stepper)


async def test_a_watcher_follows_a_job_from_a_killed_process_to_the_next(fleet, client):
    doomed = await fleet.start({"work": {}}, lease=0.5)
    job = await client.enqueue("work", "gate")
    await fleet.seen("start")
    changes = client.watch_job(str(job.id))
    assert (await following(changes)).status == "running"
    doomed.kill()
    fleet.open("gate")
    heir = await fleet.start({"work": {}}, lease=0.5)
    async with asyncio.timeout(20):
        *_, last = [record async for record in changes]
    assert (last.status, last.result) == ("completed", heir.pid)


async def test_a_job_that_falls_due_is_a_change_though_nothing_was_written(open_service, echo):
    service = await open_service()
    job = await service.enqueue(echo.using(delay=60))
    changes = job.watch()
    assert (await following(changes)).status == "scheduled"
    move_clock(service, HOUR)
    assert (await following(changes)).status == "pending"
    await service.cancel_job(job.id)
    assert await statuses(changes) == ["cancelled"]
    assert await statuses(job.watch()) == ["cancelled"]


async def test_a_slow_watcher_gets_the_ending_of_a_job_that_has_since_been_removed(open_service, echo):
    service = await open_service()
    job = await service.enqueue(echo.using(result_ttl=1))
    slow = job.watch()
    await following(slow)
    await drain(service)
    assert await statuses(job.watch()) == ["completed"]
    move_clock(service, HOUR)
    await QueueMaintenanceService(service).run(["retention"])
    with pytest.raises(QueueError, match="is not in the store"):
        await statuses(job.watch())
    assert await statuses(slow) == ["completed"]


async def test_a_wrong_id_and_a_job_of_another_namespace_are_errors(open_service, echo):
    service, neighbour = await open_service(), await open_service(namespace="neighbour")
    job = await neighbour.enqueue(echo)
    with pytest.raises(QueueError, match=f"Job {job.id} is not in the store"):
        await statuses(service.watch_job(job.id))
    with pytest.raises(ConfigurationError):
        await statuses(service.watch_job("seven"))


async def test_closing_the_service_ends_its_watches(open_service, echo):
    service = await open_service()
    changes = (await service.enqueue(echo)).watch()
    await following(changes)
    await service.__aexit__()
    with pytest.raises(StoreError, match="closed while a caller watched"):
        await following(changes)


async def test_a_watch_outlasts_a_store_that_fails_its_reads(url, open_service, echo):
    service = await open_service()
    job = await service.enqueue(echo)
    changes = job.watch()
    await following(changes)
    await asyncio.to_thread(run_sql, url, f"ALTER TABLE {JOBS} RENAME TO away")
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(asyncio.shield(rest := asyncio.create_task(statuses(changes))), 0.3)
    await asyncio.to_thread(run_sql, url, f"ALTER TABLE away RENAME TO {JOBS}")
    await service.cancel_job(job.id)
    assert await rest == ["cancelled"]


async def test_a_job_can_be_watched_from_another_loop(open_service, echo):
    service = await open_service()
    job, seen = await service.enqueue(echo), []

    async def watch():
        async for record in job.watch():
            seen.append(record.status)

    watching = asyncio.create_task(asyncio.to_thread(asyncio.run, watch()))
    await until(lambda: seen)
    await service.cancel_job(job.id)
    await asyncio.wait_for(watching, 20)
    assert seen == ["pending", "cancelled"]


@on_postgres
async def test_watchers_share_one_connection_and_reading_stops_with_the_last(url, open_service, echo):
    jobs = await (producer := await open_service()).enqueue_many(echo, [()] * 5000)
    await producer.__aexit__()
    service = await open_service()
    others = f"datname = '{make_url(url).database}' AND backend_type = 'client backend' AND pid <> pg_backend_pid()"

    def idle_for():
        return run_sql(url, f"SELECT extract(epoch FROM now() - query_start) FROM pg_stat_activity WHERE {others}")

    watches = [service.watch_job(job.id) for job in jobs]
    assert {record.status for record in await asyncio.gather(*map(anext, watches))} == {"pending"}
    assert len(idle_for()) == 1
    for watch in watches[1:]:
        await watch.aclose()
    async with aclosing(watches[0]):
        await until(lambda: idle_for()[0][0] < 0.1)
    await until(lambda: idle_for()[0][0] > 0.4)


async def test_blocking_code_can_watch(open_service, echo):
    service = await open_service()
    job = await service.enqueue(echo)

    def watch():
        for record in job.sync.watch():
            service.sync.cancel_job(job.id)
            yield record.status
        yield from (record.status for record in service.sync.watch_job(job.id))

    assert await asyncio.to_thread(list, watch()) == ["pending", "cancelled", "cancelled"]
    with pytest.raises(QueueError, match="would block the event loop"):
        next(job.sync.watch())
