"""A weekly report for each customer, on Monday morning in the customer's own zone."""

import asyncio
from datetime import UTC, datetime
from zoneinfo import ZoneInfo

from litestar_queues import QueueConfig, QueueService, Worker, current_job, task

ZONES = {1: "Europe/Berlin", 2: "America/New_York", 3: "Asia/Tokyo"}


@task("reports.weekly", retries=3, max_concurrent=5)
async def weekly_report(customer_id: int) -> str:
    monday = current_job().scheduled_for.astimezone(ZoneInfo(ZONES[customer_id]))
    return f"Customer {customer_id}, {monday:%A %d %B at %H:%M}"


async def main() -> None:
    async with QueueService(QueueConfig(queue_backend="memory")) as service:
        schedules = {
            f"weekly:{customer_id}": {"cron": "0 9 * * MON", "timezone": zone, "args": (customer_id,)}
            for customer_id, zone in ZONES.items()
        }
        await service.register_schedules(weekly_report, schedules)

        # One customer takes a break. Registering again, as a start-up hook might, does not undo that.
        await service.pause_schedule("weekly:2")
        await service.register_schedules(weekly_report, schedules)
        assert [each.enabled for each in await service.list_schedules()] == [True, False, True]

        # Another asks for a report from before they signed up.
        start, end = datetime(2024, 1, 7, tzinfo=UTC), datetime(2024, 1, 13, tzinfo=UTC)
        [job] = await service.backfill_schedule("weekly:3", start, end)
        await Worker(service, burst=True).run()
        assert (await job.refresh()).result == "Customer 3, Monday 08 January at 09:00"

        for each in await service.list_schedules():
            print(f"{each.name}: {each.describe()}; next: {each.next_run or 'paused'}")


if __name__ == "__main__":
    asyncio.run(main())
