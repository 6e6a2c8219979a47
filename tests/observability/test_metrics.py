import asyncio
import re
from pathlib import Path

import pytest
from prometheus_client import CollectorRegistry, Gauge, generate_latest

from litestar_queues import MetricsConfig, QueueConfig, QueueService, Worker, task
from litestar_queues.tasks.context import open_services
from tests.support.queue import drain, until

DOCS = Path(__file__).parents[2] / "docs"


class Scraper:
    def __init__(self):
        self.registry = CollectorRegistry()
        self.config = MetricsConfig(registry=self.registry, refresh_interval=0.05)

    def __call__(self, name, namespace="default", **labels):
        return self.registry.get_sample_value(f"litestar_queues_{name}", {"queue_namespace": namespace, **labels})


async def test_attempts_are_counted_and_gauges_follow_the_store(open_service):
    @task(retries=1, retry_backoff=0, queue="sums")
    async def divide(by: int):
        await asyncio.sleep(0.06)
        return 1 / by

    value = Scraper()
    service = await open_service(metrics=value.config)
    await open_service(metrics=value.config, namespace="other")
    assert value("attempts_total", task="divide", outcome="failed") == 0
    await service.enqueue_many(divide, [(0,), (1,), (2,)])
    await service.enqueue(divide.using(delay=3600), 1)
    await until(lambda: value("jobs", queue="sums", status="scheduled") == 1)
    service.store.database.scope.clock_offset += 100_000_000
    await until(lambda: (value("oldest_due_seconds", queue="sums") or 0) >= 100)
    await until(lambda: value("problems", kind="no_worker") == 1)
    assert [value("jobs", queue="sums", status=each) for each in ("pending", "scheduled", "running")] == [3, 1, 0]

    await service.pause_queue("sums")
    await until(lambda: value("oldest_due_seconds", queue="sums") == 0)
    await service.resume_queue("sums")
    await service.cancel_jobs(status="scheduled")
    await drain(service)
    assert [value("attempts_total", task="divide", outcome=each) for each in ("completed", "retry", "failed")] == [
        2,
        1,
        1,
    ]
    assert value("attempts_total", "other", task="divide", outcome="completed") == 0
    assert value("attempt_duration_seconds_count", task="divide") == 4
    assert value("attempt_duration_seconds_bucket", task="divide", le="0.05") == 0
    assert value("wait_seconds_sum", queue="sums") >= 300
    async with Worker(service):
        await until(lambda: value("workers") == 1 and value("problems", kind="no_worker") == 0)
        await until(lambda: value("jobs", queue="sums", status="pending") == 0)

    served = set(re.findall(r"litestar_queues_(\w+)", generate_latest(value.registry).decode()))
    assert set(re.findall(r"litestar_queues_(\w+)", (DOCS / "examples/monitoring/alerts.yml").read_text())) <= served


async def test_made_up_queue_names_do_not_grow_the_labels():
    @task
    async def work(): ...

    value = Scraper()
    async with QueueService(QueueConfig(queue_backend="memory", metrics=value.config)) as service:
        for number in range(130):
            await service.enqueue(work.using(queue=f'tenant "{number}"'))
        await until(lambda: value("jobs", queue="(other)", status="pending") == 30)
        await drain(service)
        await until(lambda: value("jobs", queue="(other)", status="pending") == 0)
    assert value("wait_seconds_count", queue="(other)") == 30
    assert len({each.labels.get("queue") for family in value.registry.collect() for each in family.samples}) == 102


async def test_a_service_whose_metrics_cannot_start_is_left_closed():
    value = Scraper()
    Gauge("litestar_queues_jobs", "The app's own.", registry=value.registry)
    service = QueueService(QueueConfig(queue_backend="memory", metrics=value.config))
    with pytest.raises(ValueError, match="litestar_queues_jobs"):
        await service.__aenter__()
    assert not service.is_open
    assert service not in open_services


async def test_an_outage_shows_and_clears_no_other_problem(own_postgres):
    @task
    async def work(): ...

    value = Scraper()
    async with QueueService(QueueConfig(queue_backend=own_postgres.url(), metrics=value.config)) as service:
        await service.enqueue(work)
        await until(lambda: value("problems", kind="no_worker") == 1)
        own_postgres.stop()
        await until(lambda: value("problems", kind="store_unreachable") == 1)
        assert value("problems", kind="no_worker") == 1
        own_postgres.start()
        await until(lambda: value("problems", kind="store_unreachable") == 0)
