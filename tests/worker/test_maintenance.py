"""The phases of maintenance."""

import asyncio
from datetime import timedelta

import pytest

from litestar_queues import (
    ConfigurationError,
    Fail,
    QueueConfig,
    QueueMaintenanceService,
    QueueService,
    RetentionConfig,
    WorkerConfig,
    task,
)
from litestar_queues.testing import QueueTester
from tests.support.probes import MINUTE, move_clock, on_postgres
from tests.support.queue import drain, free_lost_jobs, run_sql, until
from tests.support.round_trips import counting_relay


@pytest.fixture
def end_as():
    @task
    async def end_as(fails: bool = False):
        if fails:
            raise Fail

    return end_as


async def maintain(service, *phases, **options):
    return await QueueMaintenanceService(service, **options).run(phases or None)


async def test_records_are_kept_by_their_ending_or_their_own_ttl(queue, end_as):
    await end_as.using(key="completed").enqueue()
    await end_as.using(key="failed").enqueue(fails=True)
    await end_as.using(key="brief", result_ttl=60).enqueue(fails=True)
    await end_as.using(key="lasting", result_ttl=timedelta(days=100)).enqueue()
    await end_as.using(key="waiting", result_ttl=1, delay=timedelta(days=999)).enqueue()
    await queue.service.cancel_job((await end_as.using(key="cancelled").enqueue()).id)
    await queue.run_due()

    kept = {"completed", "failed", "brief", "lasting", "waiting", "cancelled"}
    for days, gone in [(0, []), (6.9, ["brief"]), (0.2, ["completed", "cancelled"]), (82, []), (1, ["failed"])]:
        await queue.jump(timedelta(days=days))
        assert (await maintain(queue.service))["retention"].changed == len(gone)
        kept -= set(gone)
        assert {job.key for job in await queue.service.list_jobs()} == kept


async def test_retention_can_be_changed_and_keeps_to_its_namespace(open_service, end_as):
    neighbour = await open_service(namespace="neighbour")
    await neighbour.enqueue(end_as, fails=True)
    await drain(neighbour)
    async with QueueTester(await open_service(retention=RetentionConfig(completed=None, failed=60))) as queue:
        await queue.service.enqueue_many(end_as, [(True,), (False,)])
        await queue.advance(timedelta(days=999))
        await maintain(queue.service)
        assert [job.status for job in await queue.service.list_jobs()] == ["completed"]
    assert await neighbour.count_jobs() == 1


async def test_work_is_done_in_batches_under_the_budget_and_once_among_concurrent_runs(queue, end_as):
    await queue.service.enqueue_many(end_as.using(expires=60), [()] * 2500)
    await queue.jump(61)
    [hurried] = (await maintain(queue.service, "expired", time_budget=0)).values()
    assert 0 < hurried.changed < 2500
    assert not hurried.finished
    rest = await asyncio.gather(*(maintain(queue.service) for _ in range(3)))
    assert hurried.changed + sum(each["expired"].changed for each in rest) == 2500
    assert await queue.service.count_jobs(status="expired") == 2500


async def test_the_schedules_phase_declares_and_repairs_whatever_the_setting(open_service, url, echo):
    @task(cron="@daily")
    async def nightly(): ...

    service = await open_service(initialize_schedules=False)
    await service.register_schedule("registered", echo, interval=60)
    run_sql(url, "DELETE FROM litestar_queues_jobs")
    summaries = await maintain(service, " Schedules")
    assert {phase: each.changed for phase, each in summaries.items()} == {"schedules": 2}
    assert {job.key for job in await service.list_jobs()} == {"scheduled:nightly", "scheduled:registered"}
    assert (await maintain(service))["schedules"].changed == 0


async def test_the_stale_phase_frees_a_job_whose_lease_has_ended_at_no_cost(open_service, url, echo):
    service = await open_service()
    job = await service.enqueue(echo)
    run_sql(
        url,
        "UPDATE litestar_queues_jobs SET status = 'running', prefetched = false, worker_id = 'gone', lease_until = 1",
    )
    assert await until(lambda: free_lost_jobs(service)) == 1
    assert ((await job.refresh()).status, job.record.retry_count) == ("pending", 0)


async def test_a_failing_phase_does_not_stop_the_rest(queue, url, end_as):
    await end_as.using(result_ttl=0).enqueue()
    await queue.run_due()
    queue.service.store.database.scope.clock_offset += 31_000_000  # A job is removed only once it has been counted.
    # On a thread, since the service may be in the middle of a read of that table.
    await asyncio.to_thread(run_sql, url, "DROP TABLE litestar_queues_schedules")
    summaries = await maintain(queue.service)
    assert list(summaries) == ["schedules", "stale", "expired", "dispatch", "retention"]
    assert (summaries["schedules"].finished, len(summaries["schedules"].errors)) == (False, 1)
    assert (summaries["retention"].finished, summaries["retention"].changed) == (True, 1)


async def test_an_unknown_phase_is_refused():
    async with QueueTester() as queue:
        with pytest.raises(ConfigurationError, match=r"'schedules'.*not 'cleanup'"):
            await maintain(queue.service, "cleanup")


@on_postgres
async def test_a_worker_with_nothing_to_do_asks_the_database_little(url, end_as):
    @task(cron="0 0 1 1 *")
    async def yearly():
        pass

    settings = {"tasks": [end_as, yearly], "worker": WorkerConfig(lease=3600)}
    async with (
        counting_relay(url) as (relayed, counter),
        QueueService(QueueConfig(queue_backend=relayed, **settings)) as service,
    ):
        await service.enqueue_many(end_as, [(True,), (False,)])
        await drain(service)
        move_clock(service, MINUTE)

        async def trips(work):
            # The first rounds have work to do, and prepare their statements on each connection.
            counts = []
            for _ in range(8):
                counter.clear()
                await work()
                counts.append(counter["trips"])
            return min(counts)

        assert await trips(lambda: maintain(service)) == 7
        assert await trips(service.store.heartbeat.renew_now) == 1
