import asyncio
import time

import pytest

from litestar_queues import (
    ConfigurationError,
    QueueConfig,
    QueueMaintenanceService,
    QueueService,
    Worker,
    WorkerConfig,
    task,
)
from litestar_queues.store.processes import registry
from tests.support.queue import drain, run_sql, until
from tests.web.test_reads import job, store_alike

MINUTE = 60_000_000
# A lease that outlasts the jumps of the clock, and no repair behind the test's back.
STEADY = WorkerConfig(lease=86_400, poll_interval=0.1, maintenance_interval=3600, shutdown_grace=0.2, concurrency=2)


def advance(service, minutes):
    service.store.database.scope.clock_offset += minutes * MINUTE


async def register_worker(service, tasks, queues=None):
    """A worker that is alive for the next half hour, and takes nothing."""
    record = registry.ProcessRecord("idle", registry.WorkerProfile("host", 1, queues, 2, tasks))
    await service.store.database.write(registry.register, [record], 30 * MINUTE)


async def found(service, **options):
    report = await service.health(**options)
    assert report.healthy == (not report.problems)
    return [(each.kind, each.subject) for each in report.problems]


async def test_an_empty_queue_and_future_jobs_need_no_worker(open_service):
    @task
    async def send(): ...

    service = await open_service()
    await service.enqueue(send.using(delay=3600))
    assert await found(service) == []


@pytest.mark.parametrize("delay", [0, 30])
async def test_due_jobs_need_a_worker_unless_their_queue_is_paused(open_service, delay):
    @task(queue="bulk mail")
    async def send(): ...

    service = await open_service()
    await service.enqueue(send.using(delay=delay))
    advance(service, 1)
    [problem] = (await service.health()).problems
    assert (problem.kind, problem.subject) == ("no_worker", "bulk mail")
    assert "`litestar queues worker`" in problem.message

    assert await found(await open_service(namespace="other")) == []
    await service.pause_queue("bulk mail")
    assert await found(service) == []


async def test_blocked_jobs_count_as_pending_and_need_a_worker(open_service, url):
    @task
    async def send(): ...

    service = await open_service()
    job = await service.enqueue(send)
    run_sql(url, "UPDATE litestar_queues_jobs SET status = 'blocked', limit_key = 'send'")
    [queue] = (await service.get_statistics()).queues
    assert (queue.pending, queue.oldest_due) == (1, job.record.scheduled_at)
    assert await found(service) == [("no_worker", "default")]
    assert await found(await open_service(namespace="other")) == []


async def test_a_worker_counts_only_for_its_own_queues_and_tasks(open_service):
    @task
    async def known(): ...

    @task
    async def unknown(): ...

    service = await open_service()
    async with Worker(await open_service(tasks=[known]), queues=["default"]):
        await service.enqueue(known.using(queue="mail"))
        await service.enqueue(unknown)
        messages = {each.subject: each.message for each in (await service.health()).problems}
    assert messages.keys() == {"mail", "default"}
    assert "litestar queues worker --queue mail" in messages["mail"]
    assert "'unknown', which none of its workers knows" in messages["default"]


async def test_the_jobs_of_a_lost_worker_count_as_work(open_service, url):
    @task
    async def send(): ...

    service = await open_service()
    await service.enqueue(send)
    run_sql(
        url,
        "UPDATE litestar_queues_jobs SET status = 'running', prefetched = false, worker_id = 'gone', lease_until = 1",
    )
    assert await until(lambda: found(service)) == [("no_worker", "default"), ("worker_lost", "gone")]
    problem = (await service.health()).problems[0]
    assert problem.jobs == {"status": "running"}
    assert "1 worker went silent" in problem.message
    assert [each.kind for each in await service.explain_job(1)] == ["worker_lost", "no_worker"]
    await register_worker(service, ["send"])
    assert await found(service) == [("worker_lost", "gone")]


async def test_a_schedule_is_orphaned_until_a_worker_knows_its_task_or_it_is_paused(open_service):
    @task(cron="0 2 1 1 *")
    async def report(): ...

    service = await open_service()
    await service.initialize_schedules()
    async with Worker(service):
        assert await found(service) == []
    assert await found(service) == [("no_worker", None)]
    await register_worker(service, ["other"])
    assert await found(service) == [("schedule_orphaned", "report")]
    await service.pause_schedule("report")
    assert await found(service) == []


@pytest.mark.parametrize(
    ("limit", "is_overdue"), [({}, True), ({"max_concurrent": 2}, False), ({"rate_limit": "2/d"}, False)]
)
async def test_a_schedule_behind_busy_workers_is_overdue_unless_a_limit_holds_it(open_service, url, limit, is_overdue):
    started = []

    @task(interval=600, **limit)
    async def report():
        started.append(True)
        await asyncio.Event().wait()

    service, stranger = await open_service(worker=STEADY), await open_service(worker=STEADY, tasks=[])
    # Only a worker with a free place meets the limit.
    async with Worker(service, concurrency=3 if limit else 2):
        await service.enqueue_many(report, [(), ()])
        await until(lambda: len(started) == 2)
        advance(service, 14)
        await until(lambda: is_overdue or run_sql(url, "SELECT id FROM litestar_queues_jobs WHERE status = 'blocked'"))
        assert await found(service) == []

        expected = [("schedule_overdue", "report")] * is_overdue
        assert await found(service, overdue_after=60) == expected
        advance(service, 2)
        assert await found(service) == expected
        advance(stranger, 16)
        assert await found(stranger) == expected
        await service.pause_queue("default")
        assert await found(service) == []


@pytest.mark.parametrize("limit", [{"max_concurrent": 1}, {"rate_limit": "1/d"}])
async def test_a_schedule_that_maintenance_promotes_is_overdue_only_once_its_limit_has_room(open_service, url, limit):
    started, finish = [], asyncio.Event()

    @task(interval=600, **limit)
    async def report():
        started.append(True)
        await finish.wait()

    @task(queue="other")
    async def hog():
        started.append(True)
        await asyncio.Event().wait()

    def statuses():
        return [status for (status,) in run_sql(url, "SELECT status FROM litestar_queues_jobs WHERE key IS NOT NULL")]

    service = await open_service(worker=STEADY)
    async with Worker(service, queues={"default": 2, "other": 2}):
        extra = await service.enqueue(report)
        await until(lambda: len(started) == 1)
        advance(service, 16)
        await until(lambda: statuses() == ["blocked"])
        await service.enqueue(hog)
        await until(lambda: len(started) == 2)

        await QueueMaintenanceService(service).run(["stale"])
        assert statuses() == ["pending"]
        assert await found(service) == []
        assert (await service.get_schedule("report")).state == "active"

        if "max_concurrent" in limit:
            await service.enqueue(hog.using(priority=1))
            finish.set()
            await extra.wait()
            await until(lambda: len(started) == 3)
            assert await found(service) == [("schedule_overdue", "report")]
            assert (await service.get_schedule("report")).state == "overdue"


async def test_a_schedule_is_overdue_once_its_cap_has_room_though_its_task_still_runs(open_service, url):
    started, finish = [], asyncio.Event()

    @task(interval=600, max_concurrent=2)
    async def report(is_brief=False):
        started.append(True)
        await (finish if is_brief else asyncio.Event()).wait()

    @task
    async def hog():
        started.append(True)
        await asyncio.Event().wait()

    def statuses():
        return [status for (status,) in run_sql(url, "SELECT status FROM litestar_queues_jobs WHERE key IS NOT NULL")]

    service, stranger = await open_service(worker=STEADY), await open_service(worker=STEADY, tasks=[])
    async with Worker(service, concurrency=3):
        await service.enqueue(report)
        brief = await service.enqueue(report, True)
        await until(lambda: len(started) == 2)
        advance(service, 16)
        advance(stranger, 16)
        await until(lambda: statuses() == ["blocked"])
        await service.enqueue(hog)
        await until(lambda: len(started) == 3)
        await QueueMaintenanceService(service).run(["stale"])
        assert statuses() == ["pending"]
        for asked in (service, stranger):
            assert await found(asked) == []
            assert (await asked.get_schedule("report")).state == "active"

        await service.enqueue(hog.using(priority=1))
        finish.set()
        await brief.wait()
        await until(lambda: len(started) == 4)
        for asked in (service, stranger):
            assert await found(asked) == [("schedule_overdue", "report")]
            assert (await asked.get_schedule("report")).state == "overdue"


async def test_a_long_run_is_not_overdue(open_service):
    started = asyncio.Event()

    @task(interval=60)
    async def report():
        started.set()
        await asyncio.Event().wait()

    service = await open_service(worker=STEADY)
    async with Worker(service):
        advance(service, 1)
        await started.wait()
        advance(service, 30)
        assert await found(service) == []


async def test_a_schedule_that_lost_its_job_or_cannot_be_read(open_service, url):
    @task
    async def report(): ...

    service = await open_service()
    await register_worker(service, [report.name])  # A real one's first maintenance could restore the job.
    await service.register_schedule("lost", report, interval=60)
    await service.register_schedule("martian", report, interval=60, timezone="Europe/Berlin")
    to_mars = "UPDATE litestar_queues_schedules SET timing = replace(timing, 'Europe/Berlin', 'Mars/Gale')"
    await asyncio.to_thread(run_sql, url, to_mars)
    assert await found(service) == [("schedule_unreadable", "martian")]

    await asyncio.to_thread(run_sql, url, "DELETE FROM litestar_queues_jobs")
    advance(service, 10)
    unreadable, overdue = (await service.health()).problems
    assert "Mars/Gale" in unreadable.message
    assert (overdue.kind, overdue.subject) == ("schedule_overdue", "lost")
    assert "--phase schedules" in overdue.message


async def test_three_failures_in_a_row_count_until_one_success_even_if_no_job_is_kept(open_service):
    results = [0, 0, 1, 0, 0, 0, 1]

    @task(interval=60, result_ttl=0)
    async def report():
        return 1 / results.pop(0)

    service = await open_service(worker=STEADY)
    await service.initialize_schedules()
    failing = []
    while results:
        advance(service, 1)
        await drain(service)
        failing.append(("schedule_failing", "report") in await found(service))
    assert failing == [False] * 5 + [True, False]


async def test_each_cause_is_reported_once_and_each_kind_is_bounded(open_service):
    @task
    async def report(): ...

    service = await open_service()
    await service.register_schedules(report, {f"tenant-{number:03}": {"interval": 60} for number in range(200)})
    for number in range(30):
        await service.enqueue(report.using(queue=f"queue-{number}"))
    advance(service, 10)
    [problem] = (await service.health()).problems
    assert problem.message.startswith("There is no live worker: due jobs wait in 31 queues; 200 schedules cannot run.")

    await register_worker(service, ["other"], ["default"])
    health = await service.health()
    assert [each.kind for each in health.problems] == ["no_worker"] * 20 + ["schedule_orphaned"]
    assert health.truncated
    assert len(await service.list_schedules(**health.problems[-1].schedules)) == 200

    await register_worker(service, ["report"])
    [problem] = (await service.health()).problems
    assert (problem.kind, problem.subject) == ("schedule_overdue", None)
    assert problem.message.startswith("200 schedules, such as 'tenant-000', should have started")


async def test_a_failing_task_is_reported_with_its_cause_until_its_jobs_are_retried(open_service):
    broken = {0}

    @task
    async def charge(order: int):
        if order in broken:
            raise ConnectionError(f"No answer for order {order}")

    async def run(orders):
        await service.enqueue_many(charge, [(each,) for each in orders])
        await drain(service)

    service = await open_service()
    await run([0])
    assert await found(service) == []
    broken.update(range(1, 6))
    await run(range(1, 39))
    assert await found(service) == []

    broken.update(range(100, 155))
    await run([*range(100, 155), *range(200, 206)])
    [problem] = (await service.health()).problems
    assert (problem.kind, problem.subject) == ("task_failing", "charge")
    assert "61 jobs, or 61%" in problem.message and problem.message.endswith("ConnectionError: No answer for order *")
    assert await found(await open_service(namespace="other")) == []

    broken.clear()
    assert await service.retry_jobs(**problem.jobs) == 61
    await drain(service)
    assert await found(service) == []


@pytest.mark.parametrize("delay", [0, 1])
async def test_an_old_backlog_is_reported_even_behind_new_urgent_jobs(open_service, delay):
    @task
    async def send(): ...

    service = await open_service()
    await service.enqueue_many(send.using(delay=delay), [()] * 9)
    await register_worker(service, ["send"])
    advance(service, 14)
    assert await found(service) == []
    advance(service, 2)
    await service.enqueue(send.using(priority=5))
    assert await found(service) == [("queue_backlog", "default")]
    await service.pause_queue("default")
    assert await found(service) == []


async def test_an_unreachable_store_is_reported_without_its_password(own_postgres):
    url = own_postgres.url().replace("@", ":hunter2@")
    async with QueueService(QueueConfig(queue_backend=url)) as service:
        own_postgres.stop()
        [problem] = (await service.health()).problems
        assert (problem.kind, problem.subject) == ("store_unreachable", None)
        assert "hunter2" not in problem.message
        own_postgres.start()
        assert (await service.health()).healthy


async def test_a_wrong_overdue_after_is_refused():
    async with QueueService(QueueConfig(queue_backend="memory")) as service:
        with pytest.raises(ConfigurationError, match="overdue_after must be"):
            await service.health(overdue_after="5m")


async def test_a_task_is_failing_while_its_jobs_wait_for_retries(open_service):
    broken = {0}

    @task(retries=25, retry_backoff=20, retry_max_delay=20)
    async def charge(order: int):
        if order in broken:
            raise ConnectionError(f"No answer for order {order}")

    service = await open_service()
    stray = await service.enqueue(charge, 0)
    for _ in range(6):
        advance(service, 1)
        await drain(service)
    assert (await stray.refresh()).record.retry_count == 6
    assert await found(service) == []

    broken.update(range(1, 6))
    await service.enqueue_many(charge, [(order,) for order in range(1, 10)])
    await drain(service)
    [problem] = (await service.health()).problems
    assert (problem.kind, problem.subject) == ("task_failing", "charge")
    assert "6 jobs, or 60%" in problem.message and "6 will be retried" in problem.message
    assert problem.message.endswith("ConnectionError: No answer for order *")
    assert await service.count_jobs(**problem.jobs) == 6
    assert await found(await open_service(namespace="other")) == []

    broken.clear()
    advance(service, 1)
    await drain(service)
    assert await found(service) == []


async def test_a_flood_of_retries_hides_no_other_failing_task(url, open_service):
    service, now = await open_service(), time.time_ns() // 1000
    retry = {"retry_count": 1, "started_at": now, "scheduled_at": now + 60 * MINUTE, "error": "Refused"}
    for name, count in {"busy": 2500, "quiet": 5, "stray": 1}.items():
        store_alike(url, job("scheduled", now, task_name=name, **retry), count)
    store_alike(url, job("scheduled", now, task_name="old", **retry | {"started_at": now - 120 * MINUTE}), 5)
    problems = (await service.health()).problems
    assert [each.subject for each in problems] == ["busy", "quiet"]
    assert "2,000+ jobs" in problems[0].message
