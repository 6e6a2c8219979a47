import time

import pytest

from litestar_queues import DashboardConfig, QueueMaintenanceService, task
from tests.support.queue import run_sql
from tests.web.test_reads import SECOND, job, store, store_alike


async def test_figures_are_the_same_before_and_after_the_jobs_are_rolled_up_and_removed(open_service, url):
    @task("common", max_concurrent=2, rate_limit="10/s")
    async def common(): ...

    @task
    async def idle(): ...

    service, now = await open_service(dashboard=DashboardConfig(public=True)), int(time.time()) * SECOND
    ended = now - 600 * SECOND
    jobs = [job("completed", ended, started_at=ended - 20_000)] * 90
    jobs += [job("failed", ended, started_at=ended - 3 * SECOND)] * 10
    jobs += [job("failed", now - 7200 * SECOND), job("failed", ended, namespace="other"), job("pending", ended)]
    store(url, jobs)

    for _ in range(2):
        busy, unused = await service.get_task_statistics()
        assert (busy.completed, busy.failed, busy.pending, busy.p50, busy.p95) == (90, 10, 1, 0.02, 3)
        assert busy.per_minute == pytest.approx(100 / 62.5, rel=0.05)
        assert busy.limits == ["2 at once", "10 per 1 second"]
        assert (unused.name, unused.per_minute, unused.p50) == ("idle", 0, None)
        await QueueMaintenanceService(service).run(["retention"])
        run_sql(url, "DELETE FROM litestar_queues_jobs WHERE finished_at IS NOT NULL")


async def test_figures_reach_the_present_where_rolling_up_lags(open_service, url):
    service, now = await open_service(), int(time.time()) * SECOND
    store_alike(url, job("completed", now - 1800 * SECOND), 10_001)
    store_alike(url, job("failed", now - 60 * SECOND), 30)
    [found] = await service.get_task_statistics()
    assert (found.failed, found.per_minute) == (30, pytest.approx(1, rel=0.05))
