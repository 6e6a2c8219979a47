"""Listings stay small on a table that has outgrown its statistics."""

import pytest

from litestar_queues import Partition, task
from tests.store.db.test_plans import BULK, QUIET, Meter, add_history, analyze_while_tiny
from tests.support.probes import JOBS
from tests.support.queue import drain, run_sql


@pytest.mark.parametrize("is_empty", [True, False])
async def test_no_listing_walks_a_table_that_has_outgrown_its_statistics(url, open_service, echo, is_empty):
    service = await open_service(worker=QUIET)
    if url.startswith("postgres"):
        run_sql(url, f"ALTER TABLE {JOBS} SET (autovacuum_enabled = false)")

    @task(partition=Partition("customer"))
    async def deliver(customer: int): ...

    meter = Meter(url, service)
    calls = {
        "running": lambda: service.list_jobs(status="running"),
        "schedule": lambda: service.list_jobs(schedule_name="tick", limit=20),
        "partition": lambda: service.list_jobs(partition=7, status="pending"),
        "busiest": service.busiest_partitions,
        "reasons": lambda: service.explain_job(waiting.id),
    }
    if is_empty:
        run_sql(url, "ANALYZE")
    await service.enqueue(echo)
    await service.register_schedule("tick", echo, interval=3600)
    await service.trigger_schedule("tick")
    await drain(service)
    await service.enqueue(echo)
    waiting = await service.enqueue(deliver, 7)
    if not is_empty:
        await analyze_while_tiny(url, service)
    for call in [*calls.values()] * 30:  # Each connection comes to keep a plan.
        await call()
    add_history(url)
    await service.enqueue_many(echo, [()] * BULK)
    for name, call in calls.items():
        async with meter.measuring(name):
            await call()
    assert {name: cost for name, cost in meter.costs.items() if cost > 300} == {}
