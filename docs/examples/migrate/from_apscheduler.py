"""The jobs of this APScheduler 3 scheduler:

scheduler = AsyncIOScheduler(timezone="America/Chicago")
scheduler.add_job(close_books, "cron", day_of_week="0-4", hour=17, coalesce=False, misfire_grace_time=None)
scheduler.add_job(sync_stock, "interval", minutes=10, jitter=30, misfire_grace_time=60)
scheduler.add_job(remind, "date", run_date=when, args=[42], id="remind:42")
"""

import asyncio
from datetime import UTC, datetime, timedelta

from litestar_queues import QueueConfig, QueueService, task


# APScheduler's days 0-4 are Monday to Friday. In cron they would be Sunday to Thursday.
@task(cron="0 17 * * MON-FRI", timezone="America/Chicago", catch_up="all")
async def close_books() -> None: ...


@task(interval=timedelta(minutes=10), jitter=30, expires=60)
async def sync_stock() -> None: ...


@task
async def remind(user_id: int) -> None: ...


async def main() -> None:
    when = datetime.now(UTC) + timedelta(days=3)
    async with QueueService(QueueConfig(queue_backend="memory")) as service:
        await service.initialize_schedules()
        reminder = await remind.using(run_at=when, key="remind:42").enqueue(42)
        schedules = [each.describe() for each in await service.list_schedules()]
    assert reminder.record.scheduled_at == when
    assert schedules == ["At 17:00, Monday through Friday (America/Chicago)", "Every 10 minutes"]
    print(schedules)


if __name__ == "__main__":
    asyncio.run(main())
