"""Make-believe work, so that the dashboard has something to show. Some of it fails on purpose."""

import asyncio
import math
import random
import time
from datetime import UTC, datetime, timedelta

from litestar_queues import Fail, QueueService, current_job, step, task


@task("orders.charge", queue="payments", retries=1, retry_backoff=3)
async def charge(order_id: int, amount: float, card_token: str) -> dict[str, float]:
    await asyncio.sleep(random.uniform(0.05, 0.6))
    if order_id % 61 == 0:
        raise TimeoutError(f"The payment gateway did not answer for order {order_id}.")
    if random.random() < 0.01:
        raise Fail("The card was declined.")
    return {"charged": amount}


@task("mail.receipt", queue="mail")
async def send_receipt(order_id: int) -> None:
    await asyncio.sleep(random.uniform(0.02, 0.3))


@task("orders.import", interval=3)
async def import_orders() -> int:
    """Orders come in waves."""
    count = round(random.uniform(1, 2) * (3 + 2 * math.sin(time.time() / 200)))
    for order_id in random.sample(range(10_000, 99_999), count):
        await charge.enqueue(order_id, round(random.uniform(5, 200), 2), card_token=f"tok_{order_id}")
        await send_receipt.using(delay=random.uniform(0, 20)).enqueue(order_id)
    return count


@task("orders.release_stock", queue="payments")
async def release_stock(order_id: int) -> None:
    await asyncio.sleep(0.2)


@step(retries=2, undo=release_stock)
async def reserve_stock(order_id: int) -> None:
    await asyncio.sleep(random.uniform(0.5, 2))


@task("orders.wholesale", interval=60, initial_delay=2)
async def wholesale_order() -> str:
    """A workflow. Stop it with `litestar queues jobs signal ID objection "Too large."`."""
    job = current_job()
    await reserve_stock(job.record.id)
    await job.sleep(5)
    try:
        raise Fail(await job.receive("objection", str, timeout=30))
    except TimeoutError:
        await send_receipt.map([(job.record.id,)] * 12)
    return "Shipped."


@task("search.reindex", cron="*/5 * * * *", queue="reports")
async def reindex() -> None:
    for done in range(0, 4800, 80):
        current_job().report_progress(done, 4800, "products")
        await asyncio.sleep(1)


@task("reports.nightly", cron="0 2 * * *", timezone="Europe/Berlin", queue="reports")
async def build_report() -> int:
    day = current_job().scheduled_for
    await asyncio.sleep(random.uniform(0.5, 2))
    if day.toordinal() % 6 == 0:
        raise FileNotFoundError(f"The warehouse has no export for {day:%Y-%m-%d}.")
    return random.randrange(800, 1200)


@task("rates.refresh", interval=timedelta(hours=1), initial_delay=1)
async def refresh_rates() -> None:
    raise PermissionError("The bank's API key has expired. (The demo fails here on purpose.)")


@task("mail.digest", cron="30 8 * * MON-FRI", timezone="America/New_York", queue="mail")
async def send_digest() -> None:
    await asyncio.sleep(1)


async def open_shop(queue: QueueService) -> None:
    """On the first start, give the schedules a past."""
    if not await queue.list_jobs(task_name=build_report.name, status="completed", limit=1):
        now = datetime.now(UTC)
        await queue.backfill_schedule(build_report.name, now - timedelta(days=14), now)
        await queue.backfill_schedule(send_digest.name, now - timedelta(days=14), now)
        await queue.trigger_schedule(reindex.name)
        await queue.trigger_schedule(import_orders.name)
