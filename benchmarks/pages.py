"""Times each page of the dashboard, and of `list_jobs`, among a million jobs and 10,000 schedules.

python -m benchmarks.pages
"""

import asyncio
import logging
import time
from datetime import UTC, datetime, timedelta
from functools import partial

import click
import httpx
from litestar import Litestar

from benchmarks import options
from benchmarks.databases import STORES, open_store
from benchmarks.tables import describe_machine, markdown_table, publish
from benchmarks.timing import check, seconds
from litestar_queues import (
    DashboardConfig,
    QueueConfig,
    QueueMaintenanceService,
    QueuePlugin,
    Worker,
    WorkerConfig,
    task,
)
from tests.support.queue import run_sql

JOBS, SCHEDULES = 1_000_000, 10_000
# The status of job number n, from 1 to :jobs. The newest jobs hide the others from a search that starts there.
MIXES = {
    "finished": "CASE WHEN n % 50 = 0 THEN 'failed' ELSE 'completed' END",
    "pending": "CASE WHEN n > :jobs * 0.9 THEN 'completed' ELSE 'pending' END",
    "scheduled": "CASE WHEN n > :jobs * 0.9 THEN 'completed' ELSE 'scheduled' END",
}
# Twenty tasks in four queues, made over the last 50 minutes. The oldest job alone is of a rare task and queue.
FILL = """
INSERT INTO litestar_queues_jobs (namespace, task_name, queue, status, priority, created_at, scheduled_at, started_at,
                                  finished_at, error, key, schedule_name, payload)
WITH RECURSIVE numbers(n) AS (SELECT CAST(1 AS BIGINT) UNION ALL SELECT n + 1 FROM numbers WHERE n < :jobs),
made AS (SELECT n, :status AS status, :now - (:jobs - n) * (3000000000 / :jobs) AS at FROM numbers)
SELECT 'default', CASE WHEN n = 1 THEN 'rare' ELSE 'task-' || (n / 7 % 20) END,
       CASE WHEN n = 1 THEN 'rare' ELSE 'queue-' || (n / 7 % 4) END, status, 0, at,
       CASE WHEN status = 'scheduled' THEN at + 86400000000 ELSE at END,
       CASE WHEN status IN ('completed', 'failed') THEN at + n % 9000 END,
       CASE WHEN status IN ('completed', 'failed') THEN at + 10000 END,
       CASE WHEN status = 'failed' THEN 'Error' || (n % 7) || ': job ' || n END,
       CASE WHEN n = 1 THEN 'oldest' END,
       CASE WHEN status = 'completed' AND n % 10 = 1 THEN 'tenant-' || (n / 10 % 1000) END, '[[' || n || '],{}]'
FROM made
"""
PAGES = {
    "Overview": "",
    "Overview, 7 days": "?span=week",
    "Schedules": "/schedules",
    "Schedules, a search": "/schedules?search=9999",
    "One schedule": "/schedule?name=tenant-1",
    "Jobs": "/jobs",
    "Jobs, pending": "/jobs?status=pending",
    "Jobs, failed, by cause": "/jobs?status=failed",
    "Jobs of a rare task": "/jobs?task_name=rare",
    "One job": "/jobs/20000",
    "Confirming a bulk cancel": "/matching-jobs/cancel?status=pending",
}


def filters(now):
    return {
        "no filter": {},
        **{f"status={status}": {"status": status} for status in ("pending", "scheduled", "completed", "expired")},
        "a common task": {"task_name": "task-3"},
        "a rare task": {"task_name": "rare"},
        "a rare queue": {"queue": "rare"},
        "a task and a queue that never meet": {"task_name": "task-3", "queue": "queue-0"},
        "a key": {"key": "oldest"},
        "a schedule's failures": {"schedule_name": "tenant-1", "status": "failed"},
        "an error that no job has": {"error": "Unheard"},
        "a page half-way down": {"before": JOBS // 2},
        "since, matching none": {"since": now + timedelta(hours=1)},
        "until, matching the older half": {"until": now - timedelta(minutes=25)},
        "until, matching the oldest": {"until": now - timedelta(minutes=49)},
    }


async def measure(url, mix, scale, rounds):
    """Return the best time of each page in milliseconds, and the time of the first."""

    @task("report")
    async def report():
        pass

    config = QueueConfig(
        queue_backend=url,
        tasks=[report],
        worker=WorkerConfig(placement="external"),
        dashboard=DashboardConfig(public=True),
    )
    plugin = QueuePlugin(config)
    app, service, now = Litestar(plugins=[plugin], logging_config=None), plugin.service, datetime.now(UTC)
    client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://127.0.0.1")

    async def get(page):
        check(f"the status of {page!r}", (await client.get(f"/queues{page}")).status_code, 200)

    async with app.lifespan(), client:
        crons = {f"tenant-{n}": {"cron": f"{n % 60} {n // 60 % 24} * * *"} for n in range(round(SCHEDULES * scale))}
        await service.register_schedules(report, crons)
        fill = FILL.replace(":status", MIXES[mix]).replace(":jobs", str(round(JOBS * scale)))
        await asyncio.to_thread(run_sql, url, fill.replace(":now", str(time.time_ns() // 1000)))
        if url.startswith("postgres"):
            await asyncio.to_thread(run_sql, url, "VACUUM ANALYZE")  # As autovacuum would have.
        await QueueMaintenanceService(service, time_budget=600).run(["retention"])
        calls = {name: partial(get, page) for name, page in PAGES.items()}
        calls |= {f"list_jobs, {name}": partial(service.list_jobs, **match) for name, match in filters(now).items()}
        async with Worker(service, queues=["idle"]):
            times = {name: [await seconds(call()) * 1e3 for _ in range(rounds)] for name, call in calls.items()}
    return {name: {"best": min(each), "first": each[0]} for name, each in times.items()}


@click.command(help=__doc__)
@options.several("--store", "stores", choices=STORES, help="By default both.")
@options.several("--mix", "mixes", choices=MIXES, help="What most jobs are. By default each in turn.")
@options.rounds(7)
@options.scale
@options.output
def main(stores, mixes, rounds, scale, output):
    logging.disable(logging.WARNING)
    results, machines = {}, []
    for store in stores or STORES:
        with open_store(store) as databases:
            machines.append(describe_machine([databases]))
            for mix in mixes or MIXES:
                with databases.fresh() as url:
                    results[f"{STORES[store]}, {mix}"] = asyncio.run(measure(url, mix, scale, rounds))
    names = next(iter(results.values()))
    rows = [[name, *(f"{column[name]['best']:.0f}" for column in results.values())] for name in names]
    heading = f"Milliseconds, best of {rounds}, among {JOBS * scale:,.0f} jobs. {'; '.join(machines)}."
    publish(output, "pages", results, f"{heading}\n\n{markdown_table(['Page', *results], rows)}\n")


if __name__ == "__main__":
    main()
