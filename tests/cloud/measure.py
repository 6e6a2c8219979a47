"""Measures the figures in docs/cloud.md: `python -m tests.cloud.measure`. It is not a test."""

import asyncio
import statistics
import time

from litestar_queues import WorkerConfig, task
from tests.cloud.deployment import Deployment, serve
from tests.cloud.stand_in import Google
from tests.support.postgres import PostgresCluster
from tests.support.round_trips import counting_relay

FINISHED_JOBS = """
INSERT INTO litestar_queues_jobs (namespace, task_name, queue, status, priority, created_at, scheduled_at, finished_at, payload)
SELECT 'default', 'note', 'default', 'completed', 0, now, now, now - number, '[[],{}]'
FROM generate_series(1, 1000000) AS number, CAST(extract(epoch FROM now()) * 1e6 AS bigint) AS now
"""  # noqa: E501


@task("note")
async def note() -> None: ...


@task("flaky", retries=100, retry_backoff=60, retry_max_delay=60)
async def flaky() -> None:
    raise RuntimeError


async def seconds_for(work):
    started = time.perf_counter()
    await work
    return time.perf_counter() - started


async def round_trips(cloud):
    async with counting_relay(cloud.database_url) as (url, counter):
        direct, cloud.database_url = cloud.database_url, url
        async with cloud.warm() as service:
            for label, make_job in {
                "a job that succeeds": lambda: service.enqueue(note),
                "a job that is retried": lambda: service.enqueue(flaky),
                "an occurrence": lambda: service.register_schedule("hourly", note, interval=3600),
            }.items():
                for _ in range(3):  # Earlier rounds prepare the statements.
                    await make_job()
                    cloud.advance(hours=1)
                    counter.clear()
                    await cloud.deliver(cloud.google.waiting()[-1])
                print(f"Round trips in the callback of {label}: {counter['trips']}")
                await service.delete_schedule("hourly")
                await service.cancel_jobs()
                cloud.google.tasks.clear()
        cloud.database_url = direct


async def callbacks(cloud, service):
    async def send(requests, expect):
        for request in requests:
            assert (await cloud.client.request(**request)).status_code == expect

    await service.enqueue_many(note, [()] * 1200)
    requests = [cloud.google.request_for(each) for each in cloud.google.waiting()]
    cloud.google.tasks.clear()
    for label, some, expect in (
        ("A refused callback", [each | {"headers": {"Authorization": "Bearer x"}} for each in requests[:200]], 401),
        ("A callback", requests[:200], 204),
    ):
        times = sorted([await seconds_for(send([each], expect)) * 1000 for each in some])
        print(f"{label}: median {statistics.median(times):.1f} ms, p99 {times[-3]:.1f} ms")
    took = await seconds_for(asyncio.gather(*(send(requests[200 + lane :: 10], 204) for lane in range(10))))
    print(f"Callbacks, 10 at a time: {1000 / took:.0f} a second")
    assert await service.count_jobs(status="pending") == 0


async def bulk_enqueue(cloud, service):
    for cloud.google.latency in (0.02, 0.1, 0):
        took = await seconds_for(service.enqueue_many(note.using(delay=86_400), [()] * 2000))
        print(f"enqueue_many of 2,000, Google answering in {cloud.google.latency} s: {2000 / took:.0f} jobs/s")
    await service.cancel_jobs()


async def idle_maintenance(cloud, service, cluster):
    cluster.sql(FINISHED_JOBS)
    await service.register_schedules(note, {f"customer-{number}": {"cron": "@yearly"} for number in range(10_000)})
    cluster.sql("VACUUM ANALYZE")
    await cloud.maintain()
    times = sorted([await seconds_for(cloud.maintain()) * 1000 for _ in range(50)])
    print(f"Idle maintenance: median {statistics.median(times):.0f} ms, slowest of 50 {times[-1]:.0f} ms")
    summary = await cloud.maintain()
    assert not any(phase["changed"] for phase in summary.values())
    print({name: phase["seconds"] for name, phase in summary.items()})


async def main():
    with PostgresCluster() as cluster, Google() as google:
        async with Deployment(google, cluster.url()) as cloud, serve(cloud.front_end) as cloud.client:
            cloud.url, cloud.settings = str(cloud.client.base_url), {"worker": WorkerConfig(lease=600)}
            await round_trips(cloud)
            cloud.backend, cloud.settings = {}, {}
            async with cloud.warm() as service:
                await callbacks(cloud, service)
                await bulk_enqueue(cloud, service)
                await idle_maintenance(cloud, service, cluster)


if __name__ == "__main__":
    asyncio.run(main())
