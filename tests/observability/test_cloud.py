from contextlib import contextmanager

from litestar_queues import task
from tests.cloud.conftest import cloud, google  # noqa: F401
from tests.observability.test_health import found
from tests.observability.test_reasons import reasons

# ruff: noqa: F811


async def test_callbacks_run_hooks_and_a_system_with_no_worker_is_healthy(cloud):
    outcomes = []

    @contextmanager
    def hook(job):
        yield
        outcomes.append(job.outcome)

    @task(interval=600)
    async def report(): ...

    cloud.settings["hooks"] = [hook]
    service = await cloud.service()
    await service.initialize_schedules()
    await service.enqueue(report)
    assert await found(service) == []
    await cloud.run_for(minutes=19)
    assert outcomes == ["completed"] * 2
    assert await found(service) == []


async def test_jobs_that_are_never_dispatched_or_never_delivered_are_stuck(cloud, google):
    @task
    async def note(): ...

    service = await cloud.service()
    google.broken["CreateTask"] = "PERMISSION_DENIED"
    job = await service.enqueue(note)
    assert await found(service) == []
    assert await reasons(service, job) == ["not_dispatched"]
    cloud.advance(minutes=6)
    [problem] = (await service.health()).problems
    assert (problem.kind, problem.subject) == ("dispatch_stuck", "default")
    assert "due 6 minutes ago, were not dispatched" in problem.message

    google.broken.clear()
    await service.enqueue(note)
    await cloud.maintain("dispatch")
    assert await reasons(service, job) == ["dispatched"]
    assert "never started" in (await service.health()).problems[0].message
    await service.pause_queue("default")
    assert await found(service) == []
    await service.resume_queue("default")

    await cloud.deliver(max(google.waiting(), key=lambda each: each.body["job_id"]))
    assert await found(service) == []  # A backlog that moves.


async def test_a_job_that_waits_on_its_rate_is_not_stuck(cloud):
    @task(rate_limit="1/h")
    async def note(): ...

    service = await cloud.service()
    await service.enqueue_many(note, [(), ()])
    await cloud.run_for(minutes=30)
    [waiting] = await service.list_jobs(status="pending")
    assert await reasons(service, waiting) == ["rate_limit"]
    assert await found(service) == []
    cloud.advance(hours=3)
    assert await found(service) == [("dispatch_stuck", "default")]
