"""Quartz and Spring expressions, each above the task that replaces it."""

import asyncio
from datetime import UTC, datetime

from litestar_queues import current_job, task
from litestar_queues.testing import QueueTester


# 0 30 2 * * ?
@task(cron="30 2 * * ?")
async def back_up() -> None: ...


# */10 * * * * *
@task(interval=10)
async def poll() -> None: ...


# 0 5/15 * * * ?
@task(cron="5/15 * * * *")
async def collect() -> None: ...


# 0 0 9 ? * TUE#2
@task(rrule="FREQ=MONTHLY;BYDAY=2TU;BYHOUR=9")
async def patch() -> None: ...


# 0 0 18 L * ?
@task(rrule="FREQ=MONTHLY;BYMONTHDAY=-1;BYHOUR=18", timezone="America/Los_Angeles")
async def close_month() -> str:
    return f"Closed on {current_job().scheduled_for:%d %B}"


async def main() -> None:
    async with QueueTester() as queue:
        start, end = datetime(2024, 1, 2, tzinfo=UTC), datetime(2024, 3, 2, tzinfo=UTC)
        await queue.service.backfill_schedule("close_month", start, end)
        closed = [job.result for job in await queue.run_due() if job.result]
    assert closed == ["Closed on 31 January", "Closed on 29 February"]
    print(closed)


if __name__ == "__main__":
    asyncio.run(main())
