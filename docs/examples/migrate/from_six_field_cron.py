"""Quartz and Spring expressions, each above the task that replaces it."""

import asyncio
from datetime import UTC, datetime, timedelta

from litestar_queues import current_job, task
from litestar_queues.testing import QueueTester


# 0 30 2 * * ?
@task(cron="30 2 * * *")
async def back_up() -> None: ...


# */10 * * * * *
@task(interval=10)
async def poll() -> None: ...


# 0 5/15 * * * ?
@task(cron="5-59/15 * * * *")
async def collect() -> None: ...


# 0 0 18 L * ?
@task(cron="0 18 28-31 * *")
async def close_month() -> str | None:
    today = current_job().scheduled_for
    return f"Closed on {today:%d %B}" if (today + timedelta(days=1)).day == 1 else None


async def main() -> None:
    async with QueueTester() as queue:
        start, end = datetime(2024, 1, 1, tzinfo=UTC), datetime(2024, 3, 1, tzinfo=UTC)
        await queue.service.backfill_schedule("close_month", start, end)
        closed = [job.result for job in await queue.run_due() if job.result]
    assert closed == ["Closed on 31 January", "Closed on 29 February"]
    print(closed)


if __name__ == "__main__":
    asyncio.run(main())
