"""Declare a cron and an interval schedule, and look at the job that each one stores."""

import asyncio
from datetime import UTC, datetime, timedelta

from litestar_queues import QueueConfig, QueueService, ScheduleConfig, WorkerConfig, task


@task("reports.daily", queue="reports", cron="0 2 * * *", timezone="UTC")
async def build_daily_report() -> str:
    return "built"


@task("cache.refresh", queue="maintenance", interval=timedelta(minutes=5), jitter=30)
async def refresh_cache() -> str:
    return "refreshed"


async def main() -> None:
    daily = ScheduleConfig(task_name="reports.daily", cron="0 2 * * *", timezone="UTC")
    next_run = daily.get_next_run(after=datetime(2030, 1, 1, 12, tzinfo=UTC))
    assert next_run == datetime(2030, 1, 2, 2, tzinfo=UTC)

    config = QueueConfig(
        queue_backend="memory",
        execution_backend="local",
        worker=WorkerConfig(placement="external"),
        initialize_schedules=True,
    )
    async with QueueService(config=config) as service:
        records = await service.initialize_schedules()

    assert {record.task_name: record.queue for record in records} == {
        "reports.daily": "reports",
        "cache.refresh": "maintenance",
    }
    for record in records:
        print(f"{record.key} is {record.status} for {record.scheduled_at:%Y-%m-%d %H:%M:%S} UTC on {record.queue!r}")


if __name__ == "__main__":
    asyncio.run(main())
