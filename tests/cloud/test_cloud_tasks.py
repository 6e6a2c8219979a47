import asyncio
from datetime import UTC, datetime, timedelta

import pytest
from litestar.di import NamedDependency
from sqlalchemy import NullPool, create_engine
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session

from litestar_queues import ConfigurationError, QueueService, Worker, WorkerConfig, current_job, task
from tests.cloud.stand_in import INVOKER, QUEUE, SLOW_QUEUE
from tests.support.queue import async_url, run_sql, until
from tests.support.round_trips import counting_relay


def job_ids(tasks):
    return sorted(each.body["job_id"] for each in tasks)


async def test_a_job_becomes_a_task_that_carries_only_its_id(cloud, google):
    @task("greet")
    async def greet(name: str) -> str:
        return f"Hello, {name}"

    job = await (await cloud.service()).enqueue(greet, "Ada")
    [delivery] = google.waiting()
    target = delivery.message.http_request
    assert (delivery.body, target.url) == ({"job_id": job.id}, f"{cloud.url}/_queues/run")
    assert (target.oidc_token.service_account_email, target.oidc_token.audience) == (INVOKER, cloud.url)
    assert delivery.message.dispatch_deadline == timedelta(minutes=5)

    await cloud.start_and_stop()
    assert (await job.refresh()).status == "pending"  # No worker runs in the app.
    assert await cloud.deliver(delivery) == 204
    assert (await job.refresh()).result == "Hello, Ada"
    assert google.waiting() == []


async def test_retries_and_jobs_that_jobs_enqueue_are_tasks_of_their_own(cloud, google):
    runs = []

    @task("note")
    def note() -> None:
        runs.append("note")

    @task("flaky", retries=2, retry_backoff=600)
    async def flaky(queue_service: NamedDependency[QueueService]) -> None:
        runs.append(current_job().attempt)
        if current_job().attempt < 3:
            raise RuntimeError("not yet")
        await queue_service.enqueue(note)

    job = await (await cloud.service()).enqueue(flaky)
    await cloud.run_for(seconds=0)
    assert [each.due_at for each in google.waiting()] == [(await job.refresh()).record.scheduled_at]
    await cloud.run_for(hours=1)
    assert runs == [1, 2, 3, "note"]
    assert google.calls["CreateTask"] == 4


async def test_yearly_is_reached_in_hops(cloud, google):
    runs = []

    @task("new_year", cron="@yearly")
    async def new_year() -> None:
        runs.append((current_job().scheduled_for, google.now()))

    first = datetime(google.now().year + 1, 1, 1, tzinfo=UTC)
    cloud.advance(seconds=(first - timedelta(days=70) - google.now()).total_seconds())
    await cloud.start_and_stop()
    await cloud.run_for(days=71)
    [(slot, ran_at)] = runs
    assert slot == first <= ran_at < first + timedelta(minutes=1)
    assert len(google.waiting()) == 1


async def test_a_job_in_a_callers_transaction_is_dispatched_by_its_commit(cloud, google):
    @task("note")
    async def note() -> None: ...

    service, engine = await cloud.service(), create_async_engine(async_url(cloud.database_url))
    async with AsyncSession(engine) as session:
        await service.enqueue(note.using(session=session))
        await session.rollback()
        kept = [await service.enqueue(note.using(session=session))]
        async with session.begin_nested():
            kept += await service.enqueue_many(note, [(), ()], session=session)
        async with session.begin_nested() as savepoint:
            await service.enqueue(note.using(session=session))
            await savepoint.rollback()
        await service.register_schedule("hourly", note, interval=3600, session=session)
        assert google.waiting() == []
        await session.commit()
        assert job_ids(google.due()) == [job.id for job in kept]
        assert len(google.waiting()) == 4

        google.broken["CreateTask"] = "UNAVAILABLE"
        during_outage = await service.enqueue(note.using(session=session, key="once"))
        await session.commit()
    await engine.dispose()
    google.broken.clear()
    await cloud.maintain()
    assert during_outage.id in job_ids(google.due())


async def test_a_blocking_session_dispatches_from_a_thread_and_from_the_loop(cloud, google):
    @task("note")
    async def note() -> None: ...

    service = await cloud.service()
    with Session(create_engine(cloud.database_url.replace("://", "+psycopg://"), poolclass=NullPool)) as session:
        await service.enqueue(note.using(session=session))
        await asyncio.to_thread(session.commit)
        assert len(google.waiting()) == 1
        await service.enqueue(note.using(session=session))
        session.commit()
        await until(lambda: len(google.waiting()) == 2)


async def test_every_way_of_making_a_job_wait_dispatches_it_once(cloud, google):
    @task("note")
    async def note() -> None: ...

    service = await cloud.service()

    async def new_tasks(change):
        before = len(google.waiting())
        await change
        return len(google.waiting()) - before

    job = await service.enqueue(note.using(key="once"))
    assert await new_tasks(service.enqueue(note.using(key="once"))) == 0
    assert await new_tasks(service.cancel_job(job.id)) == 0
    assert await new_tasks(service.retry_job(job.id)) == 1
    assert await new_tasks(asyncio.gather(*(service.enqueue(note) for _ in range(30)))) == 30
    assert await new_tasks(asyncio.to_thread(service.sync.enqueue, note)) == 1
    assert await new_tasks(service.register_schedule("daily", note, cron="@daily")) == 1
    assert await new_tasks(service.register_schedule("daily", note, cron="@daily")) == 0
    assert await new_tasks(service.trigger_schedule("daily")) == 1
    assert await new_tasks(service.backfill_schedule("daily", google.now() - timedelta(days=3), google.now())) == 3
    assert await new_tasks(service.pause_schedule("daily")) == 0
    assert await new_tasks(service.resume_schedule("daily")) == 1
    [occurrence] = await service.list_jobs(key="scheduled:daily", status="scheduled")
    assert await new_tasks(service.cancel_job(occurrence.id)) == 1
    assert await new_tasks(cloud.maintain()) == 0
    assert not (await service.get_schedule("daily")).orphaned


async def test_enqueue_many_dispatches_concurrently_to_each_queues_own_path(cloud, google):
    @task("note")
    async def note(number: int) -> None: ...

    cloud.backend["queue_paths"] = {"mail": SLOW_QUEUE}
    google.latency = 0.02
    service = await cloud.service()
    jobs = await service.enqueue_many(note.using(queue="mail"), [(number,) for number in range(120)])
    assert job_ids(google.waiting()) == [job.id for job in jobs]
    assert 1 < google.most_at_once <= 20
    assert all(each.name.startswith(SLOW_QUEUE) for each in google.waiting())
    await service.enqueue(note, 0)
    assert google.waiting()[-1].name.startswith(QUEUE)
    assert google.calls["Token"] == 1


async def test_a_paused_queue_costs_nothing_and_resuming_it_dispatches(cloud, google):
    @task("note", queue="mail")
    async def note() -> None: ...

    service = await cloud.service()
    jobs = [await service.enqueue(note)]
    await service.pause_queue("mail")
    jobs += [await service.enqueue(note), await service.enqueue(note.using(delay=60))]
    await cloud.run_for(hours=1)
    await cloud.maintain()
    assert (google.waiting(), await service.count_jobs(status="pending")) == ([], 3)

    await service.resume_queue("mail")
    await cloud.run_for(seconds=0)
    assert [(await job.refresh()).status for job in jobs] == ["completed"] * 3


async def test_jobs_behind_a_cap_run_one_after_another_without_waiting_to_be_polled(cloud, google):
    order, release = [], asyncio.Event()

    @task("export", max_concurrent=1)
    async def export(number: int) -> None:
        order.append(number)
        await release.wait()

    async with cloud.warm() as service:
        for number in range(4):
            await service.enqueue(export, number)
        first, *others = sorted(google.waiting(), key=lambda each: each.body["job_id"])
        cloud.advance(hours=1)
        running = asyncio.create_task(cloud.deliver(first))
        await until(lambda: order)
        assert [await cloud.deliver(each) for each in others] == [204] * 3
        assert order == [0]
        release.set()
        await running
        await cloud.run_for(seconds=0)
    assert order == [0, 1, 2, 3]


async def test_a_rate_limit_defers_or_drops(cloud, google):
    starts = []

    @task("call", rate_limit="2/h")
    async def call() -> None:
        starts.append(google.now())

    @task("ping", rate_limit="1/h", on_excess="drop")
    async def ping() -> None: ...

    async with cloud.warm() as service:
        await service.enqueue_many(call, [()] * 4)
        await service.enqueue_many(ping, [()] * 2)
        await cloud.run_for(minutes=61)
        assert sorted(job.status for job in await service.list_jobs(task_name="ping")) == ["cancelled", "completed"]
    assert [round((each - starts[0]) / timedelta(hours=1), 1) for each in starts] == [0, 0, 1, 1]


async def test_an_old_revision_leaves_a_new_task_for_the_new_one(cloud, google):
    @task("new_feature")
    async def new_feature() -> None: ...

    job = await (await cloud.service()).enqueue(new_feature)
    cloud.settings["tasks"] = []
    assert await cloud.deliver(*google.waiting()) == 204
    assert (await job.refresh()).status == "pending"
    del cloud.settings["tasks"]
    await cloud.run_for(minutes=1)
    assert (await job.refresh()).status == "completed"


async def test_an_old_definition_returns_only_after_three_maintenance_runs_in_a_row(cloud, google):
    async def report() -> None: ...

    old, new = ([task("report", cron=cron)(report)] for cron in ("0 1 * * *", "0 2 * * *"))
    service = await cloud.service(tasks=[])

    async def cron_after(*revisions):
        for cloud.settings["tasks"] in revisions:
            await cloud.maintain()
        return (await service.get_schedule("report")).cron

    for tasks in (old, new, old, old, old, old):
        await cloud.start_and_stop(tasks=tasks)
    assert await cron_after() == "0 2 * * *"
    assert await cron_after(old, old, new, old, old) == "0 2 * * *"
    assert await cron_after(old) == "0 1 * * *"
    [occurrence] = await service.list_jobs(status="scheduled")
    assert occurrence.id in job_ids(google.waiting())


async def test_a_long_callback_keeps_its_lease_reports_progress_and_can_be_cancelled(cloud, google):
    @task("long")
    async def long() -> None:
        current_job().report_progress(1, 2)
        await asyncio.Event().wait()

    cloud.settings["worker"] = WorkerConfig(lease=1)  # Progress is first saved after this much.
    service = await cloud.service()
    job = await service.enqueue(long)
    running = asyncio.create_task(cloud.deliver(*google.waiting()))
    await until(lambda: run_sql(cloud.database_url, "SELECT 1 FROM litestar_queues_jobs WHERE progress IS NOT NULL"))
    assert (await cloud.maintain("stale"))["stale"]["changed"] == 0
    await service.cancel_job(job.id)
    assert await running == 204
    assert (await job.refresh()).status == "cancelled"


async def test_an_instance_that_stops_hands_its_job_back_at_no_cost(cloud, google):
    started = asyncio.Event()

    @task("long")
    async def long() -> None:
        if not started.is_set():
            started.set()
            await asyncio.Event().wait()

    async with cloud.warm() as service:
        job_id = (await service.enqueue(long)).id
        running = asyncio.create_task(cloud.deliver(*google.waiting()))
        await started.wait()
    assert await running == 204
    await cloud.run_for(seconds=0)
    record = await (await cloud.service()).get_job(job_id)
    assert (record.status, record.retry_count, list(record.failures)) == ("completed", 0, [])


async def test_a_burst_worker_beside_cloud_tasks_dispatches_what_it_leaves_waiting(cloud, google):
    @task("flaky", retries=1, retry_backoff=600)
    async def flaky() -> None:
        raise RuntimeError

    service = await cloud.service()
    job = await service.enqueue(flaky)
    await Worker(service, burst=True).run()
    assert google.waiting()[-1].due_at == (await job.refresh()).record.scheduled_at


@pytest.mark.empty_database
async def test_settings_that_cannot_work_fail_at_start_up(cloud, sqlite_url, tmp_path):
    for store in ("memory", sqlite_url):
        with pytest.raises(ConfigurationError, match="needs PostgreSQL"):
            await cloud.service(queue_backend=store)
    assert list(tmp_path.iterdir()) == []
    with pytest.raises(ConfigurationError, match=f"EndpointConfig.service_accounts=..{INVOKER}"):
        cloud.app(endpoints=None)
    cloud.backend["audience"] = "https://other.example"
    with pytest.raises(ConfigurationError, match="would refuse the deliveries"):
        cloud.config()


@pytest.mark.parametrize("timeout", [301, None])
async def test_a_timeout_beyond_the_deadline_is_refused_wherever_it_is_given(cloud, timeout):
    async def work() -> None: ...

    with pytest.raises(ConfigurationError, match=r"'work' has .* only 5 minutes .* raise dispatch_deadline"):
        await cloud.service(tasks=[task("work", timeout=timeout)(work)])
    service, too_long = await cloud.service(tasks=[]), task("work")(work).using(timeout=timeout)
    for call in (
        service.enqueue(too_long),
        service.enqueue_many(too_long, [()]),
        service.register_schedule("hourly", too_long, interval=3600),
    ):
        with pytest.raises(ConfigurationError, match="raise dispatch_deadline"):
            await call
    assert await service.count_jobs() == 0


async def test_an_unset_timeout_ends_the_attempt_before_googles_deadline(cloud, google, monkeypatch):
    @task("hang")
    async def hang() -> None:
        loop = asyncio.get_running_loop()
        await asyncio.sleep(0)  # The timeout is now counting.
        clock = loop.time
        monkeypatch.setattr(loop, "time", lambda: clock() + 14)
        await asyncio.Event().wait()

    cloud.backend["dispatch_deadline"] = 15
    job = await (await cloud.service()).enqueue(hang)
    await cloud.run_for(seconds=0)
    assert "timeout of 13.5 seconds" in (await job.refresh()).error


async def test_a_callback_costs_two_round_trips(cloud, google):
    @task("note")
    async def note() -> None: ...

    jobs = await (await cloud.service()).enqueue_many(note, [(), ()])
    cloud.settings["worker"] = WorkerConfig(lease=600)
    async with counting_relay(cloud.database_url) as (cloud.database_url, counter), cloud.warm():
        for delivery in google.waiting():  # The first one also prepares the statements.
            counter.clear()
            await cloud.deliver(delivery)
        assert counter["trips"] == 2
    assert [(await job.refresh()).status for job in jobs] == ["completed"] * 2


@pytest.mark.parametrize("kind", ["retry", "occurrence"])
async def test_a_callback_that_leaves_a_job_to_dispatch_costs_four_round_trips(cloud, google, kind):
    runs = []

    @task("note", retries=5, retry_backoff=60, retry_max_delay=60)
    async def note() -> None:
        runs.append(kind)
        if kind == "retry":
            raise ConnectionError

    cloud.settings["worker"] = WorkerConfig(lease=86_400)
    async with counting_relay(cloud.database_url) as (cloud.database_url, counter), cloud.warm() as service:
        await (service.enqueue(note) if kind == "retry" else service.register_schedule("hourly", note, interval=3600))
        for _ in range(3):  # The first ones also prepare the statements.
            cloud.advance(hours=1)
            [delivery] = google.waiting()
            counter.clear()
            await cloud.deliver(delivery)
        assert (counter["trips"], len(runs)) == (4, 3)
        [job] = await service.list_jobs(status="scheduled")
        assert len(job.failures) == job.retry_count == (3 if kind == "retry" else 0)
        assert await service.count_jobs(status="completed") == (0 if kind == "retry" else 3)


@pytest.mark.parametrize("change", ["cancel", "pause"])
async def test_a_change_that_commits_while_an_outcome_is_written_is_kept(cloud, google, change):
    """The outcome's read does not see the change, and its write waits for the change's lock."""
    engine, has_changed = create_async_engine(async_url(cloud.database_url)), asyncio.Event()

    @task("note", retries=5)
    async def note() -> None:
        if change == "cancel":
            await service.cancel_job(current_job().record.id, session=session)
        else:
            await service.pause_schedule("hourly", session=session)
        has_changed.set()
        if change == "cancel":
            raise ConnectionError

    async with cloud.warm() as service, AsyncSession(engine) as session:
        await (
            service.enqueue(note) if change == "cancel" else service.register_schedule("hourly", note, interval=3600)
        )
        cloud.advance(hours=1)
        delivery = asyncio.create_task(cloud.deliver(google.waiting()[0]))
        await has_changed.wait()
        await until(lambda: run_sql(cloud.database_url, "SELECT FROM pg_locks WHERE NOT granted"))
        await session.commit()
        await delivery
        assert [job.status for job in await service.list_jobs()] == ["cancelled" if change == "cancel" else "completed"]
    await engine.dispose()
