"""Schedules while traffic is split between revisions, and while Google's queue has a backlog."""

import pytest

from litestar_queues import current_job, task
from litestar_queues.store.schedules import sync
from tests.support.queue import run_sql, until


@pytest.fixture
def revisions():
    async def report() -> None: ...

    return [[task("report", cron=f"0 {hour} 29 2 *", retries=hour)(report)] for hour in (1, 2)]


async def after_maintenance(cloud, tasks):
    """Return the hour of the schedule, and the retries of a registered one, after three runs of one revision."""
    cloud.settings["tasks"] = tasks
    for _ in range(3):
        await cloud.maintain()
    service = await cloud.service(tasks=[])
    # The clock may have been moved past a slot, which makes its occurrence pending.
    queued = [*await service.list_jobs(status="scheduled"), *await service.list_jobs(status="pending")]
    [declared], [own] = ([job for job in queued if job.key == f"scheduled:{name}"] for name in ("report", "own"))
    return declared.scheduled_for.hour, own.max_retries


@pytest.mark.parametrize("end", ["stopped", "killed"])
async def test_the_newer_revision_holds_while_an_instance_of_it_lives(cloud, revisions, end):
    old, cloud.settings["tasks"] = revisions
    await cloud.start_and_stop(tasks=old)
    async with cloud.app().lifespan():
        await (await cloud.service()).register_schedule("own", "report", cron="@yearly")
        assert await after_maintenance(cloud, old) == (2, 2)
        if end == "killed":
            cloud.advance(minutes=31)
            assert await after_maintenance(cloud, old) == (1, 1)
    assert await after_maintenance(cloud, old) == (1, 1)


async def test_an_instance_that_only_serves_requests_renews_its_claim(cloud, revisions, monkeypatch):
    monkeypatch.setattr(sync, "CLOUD_RENEWAL", 0.05)
    old, new = revisions
    await cloud.start_and_stop(tasks=old)
    serving = await cloud.service(tasks=new)
    await serving.initialize_schedules()
    await serving.register_schedule("own", "report", cron="@yearly")
    [(first,)] = run_sql(cloud.database_url, "SELECT max(lease_until) FROM litestar_queues_processes")
    cloud.advance(hours=1)
    renewed = f"SELECT 1 FROM litestar_queues_processes WHERE lease_until > {first + 1800_000_000}"
    await until(lambda: run_sql(cloud.database_url, renewed))
    monkeypatch.undo()
    assert await after_maintenance(cloud, old) == (2, 2)


@pytest.mark.parametrize(("is_busy", "runs"), [(True, 1), (False, 0)], ids=["backlog", "outage"])
async def test_a_late_delivery_skips_its_slot_only_after_an_outage(cloud, google, is_busy, runs):
    slots = []

    @task("tick", interval=3600, catch_up="skip")
    async def tick() -> None:
        slots.append(current_job().scheduled_for)

    @task("hog")
    async def hog() -> None:
        cloud.advance(minutes=150)

    service = await cloud.service()
    await service.initialize_schedules()
    [late] = google.waiting()
    if is_busy:
        await service.enqueue(hog)
        await cloud.deliver(google.waiting()[0])
    else:
        cloud.advance(minutes=150)
    await cloud.deliver(late)
    assert len(slots) == runs
