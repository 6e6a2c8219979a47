"""Each shortcut of the search keeps it from reading most of the jobs. The databases count the work."""

import time
from datetime import UTC, datetime

import pytest

from litestar_queues import QueueConfig, QueueService
from litestar_queues.jobs.partitions import MARK
from tests.store.db.test_plans import Meter
from tests.support.probes import on_sqlite
from tests.support.queue import run_sql, until
from tests.web.test_reads import SECOND, job, store_alike

NOW = int(time.time()) * SECOND
LONG_AGO, FAR_AHEAD = datetime(2000, 1, 1, tzinfo=UTC), datetime(2200, 1, 1, tzinfo=UTC)
PENDING, COMPLETED = job("pending", NOW), job("completed", NOW)
RARE = job("completed", NOW, task_name="rare", key="rare", schedule_name="rare")
YESTERDAY, TWO_DAYS_AGO = datetime.fromtimestamp(NOW / SECOND - 86_400, UTC), NOW - 2 * 86_400 * SECOND
LATER = job("scheduled", NOW, scheduled_at=NOW + 86_400 * SECOND)
OTHER_CONNECTIONS = "SELECT FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"


async def entries_read(url, jobs, filters, index=""):
    """Search, and return how many rows were read: from one index, or in any way."""
    config = QueueConfig(queue_backend=url)
    async with QueueService(config):
        for one, count in jobs:
            store_alike(url, one, count)
        run_sql(url, "VACUUM ANALYZE")
    run_sql(url, "SELECT pg_stat_reset()")
    async with QueueService(config) as service:
        for match in filters:
            await service.list_jobs(limit=10, **match)
    # A connection reports what it has read as it ends.
    of_jobs = "WHERE relname = 'litestar_queues_jobs'"
    await until(lambda: not run_sql(url, OTHER_CONNECTIONS))
    await until(lambda: run_sql(url, f"SELECT FROM pg_stat_user_tables {of_jobs} AND idx_scan > 0"))
    by_index = f"SELECT sum(idx_tup_read) FROM pg_stat_user_indexes {of_jobs} AND indexrelname LIKE '%{index}'"
    in_all = f"SELECT seq_tup_read + ({by_index}) FROM pg_stat_user_tables {of_jobs}"
    return run_sql(url, by_index if index else in_all)[0][0]


async def test_rare_jobs_are_found_by_lane_key_schedule_or_time(postgres_url):
    filters = [{"task_name": "rare"}, {"key": "rare"}, {"schedule_name": "rare"}, {"status": "pending"}]
    filters.append({"status": "completed", "since": FAR_AHEAD})
    # Three of these first look among the newest 2,000, which they read twice.
    assert await entries_read(postgres_url, [(RARE, 1), (LATER, 15_000), (COMPLETED, 15_000)], filters) < 15_000


async def test_a_partitions_finished_jobs_are_found_by_an_index(postgres_url):
    jobs = [(COMPLETED | {"partition_key": f"{MARK}7{MARK}mail"}, 3), (COMPLETED, 15_000)]
    assert await entries_read(postgres_url, jobs, [{"partition": 7}, {"partition": 7, "status": "failed"}]) < 100


async def test_long_pending_lanes_are_not_searched_for_a_time_that_their_index_lacks(postgres_url):
    jobs = [(PENDING | {"queue": f"queue-{number}"}, 3500) for number in range(10)]
    assert await entries_read(postgres_url, jobs, [{"until": LONG_AGO}], "lanes") < 35_000


@pytest.mark.parametrize(("newer", "are_read"), [(10_000, True), (55_000, False)])
async def test_the_fewer_are_read_of_a_pending_lane_and_the_jobs_after_it(postgres_url, newer, are_read):
    read = await entries_read(postgres_url, [(PENDING, 31_000), (COMPLETED, newer)], [{"status": "pending"}], "pkey")
    assert (read >= newer) == are_read


async def test_jobs_created_after_a_time_are_not_looked_up_for_an_ending_before_it(postgres_url):
    jobs = [(job("completed", TWO_DAYS_AGO), 15_000), (COMPLETED, 30_000), (RARE, 1)]
    filters = [{"finished_until": YESTERDAY, "task_name": "common"}]
    assert await entries_read(postgres_url, jobs, filters, "pkey") < 15_000


async def test_long_lanes_are_scanned_for_what_their_index_lacks(postgres_url):
    jobs = [(job("failed", NOW, error="Common", queue=f"queue-{number}"), 12_000) for number in range(5)]
    assert await entries_read(postgres_url, jobs, [{"error": "Rare"}], "pkey") >= 60_000


@on_sqlite
async def test_a_time_narrows_the_search_of_long_pending_lanes(url, open_service):
    service = await open_service()
    for at, count in ((TWO_DAYS_AGO, 5000), (NOW, 15_000)):
        for number in range(10):
            store_alike(url, job("pending", at, queue=f"queue-{number}"), count)
    meter = Meter(url, service)
    async with meter.measuring("search"):
        assert len(await service.list_jobs(until=YESTERDAY, limit=10)) == 10
    assert meter.costs["search"] < 15_000  # It is near 20,000 when each lane is read from its end.
