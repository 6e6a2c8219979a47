"""What a call costs the database does not grow with the table, however stale its statistics are.

A queue's table can grow a thousandfold between two runs of ANALYZE, and a connection keeps the plans that it made
before. These tests count work, not time, and notice the removal of a planner hint or setting.
"""

import asyncio
import sqlite3
from contextlib import AsyncExitStack, asynccontextmanager
from itertools import product

import asyncpg
import pytest

from litestar_queues import QueueMaintenanceService, Worker, WorkerConfig
from litestar_queues.jobs.outcomes import OutcomeBatch
from litestar_queues.store.db.tables import jobs
from litestar_queues.store.jobs.job_rows import get_jobs
from litestar_queues.store.jobs.transitions import store_outcomes
from tests.support.probes import HOUR, JOBS, Probe, move_clock, on_postgres, on_sqlite
from tests.support.queue import drain, run_sql

QUIET = WorkerConfig(concurrency=2, lease=600, poll_interval=600, maintenance_interval=600, shutdown_grace=0)
BULK = 10_000
SCANS_TINY_TABLES = sqlite3.sqlite_version_info >= (3, 46)
ROWS_READ = f"""
    SELECT seq_tup_read + (SELECT sum(idx_tup_read) FROM pg_stat_user_indexes WHERE relname = '{JOBS}')
    FROM pg_stat_user_tables WHERE relname = '{JOBS}'
"""


class Meter:
    """Counts the rows that PostgreSQL reads, or SQLite's steps in hundreds."""

    def __init__(self, url, service):
        if url.startswith("postgres") and int(run_sql(url, "SHOW server_version_num")[0][0]) < 150_000:
            pytest.skip("Flushing statistics needs PostgreSQL 15.")
        self.costs = {}
        self._is_sqlite, self._database = url.startswith("sqlite"), service.store.database
        self._steps = 0

    @asynccontextmanager
    async def measuring(self, name):
        before = await self._total()
        yield
        self.costs[name] = await self._total() - before

    async def _total(self):
        database, all_connections = self._database, asyncio.Barrier(8)

        def step():
            self._steps += 1

        async def count_steps(db):
            db.raw.set_progress_handler(step, 100)

        async def flush_statistics(db):
            await all_connections.wait()
            await db.raw.execute("SELECT pg_stat_force_next_flush()")

        if self._is_sqlite:
            await asyncio.gather(*(run(count_steps) for run in (database.read, database.report, database.write)))
            return self._steps
        await asyncio.gather(*(run(flush_statistics) for run in (database.read, database.report) * 4))
        return int(await database.read(lambda db: db.raw.fetchval(ROWS_READ)))


async def analyze_while_tiny(url, service):
    """No hint keeps SQLite 3.46 or later from scanning a table that it takes for tiny, so there maintenance follows."""
    run_sql(url, "ANALYZE")
    if url.startswith("sqlite") and SCANS_TINY_TABLES:
        await QueueMaintenanceService(service).run(["retention"])


def add_history(url):
    """Copy a completed job, which leaves no dead rows as running that many would."""
    columns = ", ".join(f'"{name}"' for name in jobs.c.keys() if name != "id")  # noqa: SIM118
    run_sql(
        url,
        f"WITH RECURSIVE copies (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM copies WHERE n < {BULK}) "
        f"INSERT INTO {JOBS} ({columns}) SELECT {columns} FROM copies, "
        f"(SELECT * FROM {JOBS} WHERE status = 'completed' AND key IS NULL AND task_key IS NULL LIMIT 1) AS original",
    )


@pytest.mark.parametrize(
    ("url", "analyzed"),
    [*product(["sqlite", "postgres"], ["while empty", "before the backlog"]), ("postgres", "while small")],
    indirect=["url"],
)
async def test_no_call_walks_a_table_that_has_outgrown_its_statistics(url, open_service, echo, analyzed):
    backlog, capped = Probe("backlog", held=True), Probe("capped", max_concurrent=5, queue="last", priority=-9)
    Probe("tick", cron="0 0 1 1 *")
    service = await open_service(worker=QUIET)
    meter, urgent = Meter(url, service), echo.using(priority=9)

    async def use_everything():
        async with meter.measuring("enqueue"):
            new = [await service.enqueue(urgent.using(key=key), 1) for key in (None, "a", "a", "b")]
            new += await service.enqueue_many(urgent, [(2,)] * 3)
        async with meter.measuring("commands"):
            await service.cancel_job(new[0].id)
            await service.retry_job(new[0].id)
            await service.pause_schedule("tick")
            await service.resume_schedule("tick")
        async with meter.measuring("work at the head"), Worker(service):
            await asyncio.gather(*(job.wait(20) for job in new))
        async with Worker(service, queues=["last"]):
            for _ in range(3):  # A worker's first claim may walk the backlog. It then knows better.
                async with meter.measuring("work behind the backlog"):
                    await (await service.enqueue(capped.task)).wait(20)
        async with meter.measuring("listings"):
            await service.list_jobs(key="a", limit=5)
            await service.list_schedules()
        async with meter.measuring("maintenance"):
            await QueueMaintenanceService(service).run()

    def analyze_if(moment):
        if analyzed == moment:
            run_sql(url, "VACUUM")
            run_sql(url, "ANALYZE")

    if url.startswith("postgres"):
        run_sql(url, f"ALTER TABLE {JOBS} SET (autovacuum_enabled = false)")
    analyze_if("while empty")
    await use_everything()
    analyze_if("while small")
    await use_everything()
    add_history(url)
    analyze_if("before the backlog")
    await service.enqueue_many(backlog.task, [()] * BULK)
    await service.enqueue_many(backlog.task.using(delay=HOUR), [()] * BULK)
    await use_everything()

    # A worker looks over the first thousand jobs of a backlog, by design.
    budgets = {name: 0.7 * BULK if name.startswith("work") else 300 for name in meter.costs}
    assert {name: cost for name, cost in meter.costs.items() if cost > budgets[name]} == {}


@on_sqlite
async def test_maintenance_does_not_walk_the_jobs_that_it_has_rolled_up(url, open_service, echo):
    service = await open_service(worker=QUIET)
    await service.enqueue(echo)
    await drain(service)
    add_history(url)
    move_clock(service, HOUR)
    meter, maintenance = Meter(url, service), QueueMaintenanceService(service)
    for name in ("rolling up", "again"):
        async with meter.measuring(name):
            await maintenance.run()
    assert meter.costs["again"] < 30 < meter.costs["rolling up"]


@on_postgres
async def test_the_statements_of_jobs_are_planned_once_and_never_compiled_to_machine_code(open_service, echo):
    service = await open_service()
    await service.enqueue(echo)
    await drain(service)
    plans = "SELECT sum(generic_plans), sum(custom_plans), current_setting('jit') FROM pg_prepared_statements"
    kept, made_anew, jit = await service.store.database.read(lambda db: db.raw.fetchrow(plans))
    assert (kept > 0, made_anew, jit) == (True, 0, "off")


@on_postgres
async def test_behind_an_open_transaction_new_jobs_are_found_without_walking_the_dead_ones(url, open_service, echo):
    service = await open_service(worker=QUIET)
    old = await service.enqueue(echo, 0)
    await service.cancel_job(old.id)
    await service.enqueue_many(echo, [(1,)] * 5 * BULK)
    async with AsyncExitStack() as stack:
        report = await asyncpg.connect(url)
        stack.push_async_callback(report.close)
        await report.execute("BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        run_sql(url, f"UPDATE {JOBS} SET status = 'completed', finished_at = 1e17 WHERE status = 'pending'")
        meter = Meter(url, service)
        async with Worker(service):
            await (await service.enqueue(echo, 2)).wait(20)
            async with meter.measuring("new jobs"):
                for number in range(40):
                    await (await service.enqueue(echo, number)).wait(20)
            await service.retry_job(old.id)
            assert (await old.wait(20)).status == "completed"
    # Each job's claim and each job's peek would make 80 walks.
    assert meter.costs["new jobs"] < 60 * 5 * BULK


@on_postgres
async def test_an_enqueue_does_no_needless_work(url, open_service):
    probe = Probe()
    service = await open_service()
    await probe.task.enqueue()
    prepared = f"SELECT statement FROM pg_prepared_statements WHERE statement LIKE 'INSERT INTO {JOBS} %'"
    [(insert,)] = await service.store.database.read(lambda db: db.raw.fetch(prepared))
    assert "statement_timestamp" in insert
    assert "(SELECT CAST" not in insert
    options = run_sql(url, f"SELECT reloptions FROM pg_class WHERE relname IN ('{JOBS}_ready', '{JOBS}_lanes')")
    assert [each for (each,) in options] == [["deduplicate_items=off"]] * 2


@on_postgres
async def test_a_large_signal_is_compressed_by_the_quick_method(url, open_service, echo):
    service = await open_service()
    if not run_sql(url, "SELECT 1 FROM pg_settings WHERE 'lz4' = ANY(enumvals)"):
        pytest.skip("This server was built without lz4.")
    await service.send_signal((await service.enqueue(echo)).id, "report", "a long report " * 1000)
    assert list(map(tuple, run_sql(url, "SELECT pg_column_compression(value) FROM litestar_queues_signals"))) == [
        ("lz4",)
    ]


@on_sqlite
async def test_jobs_that_end_alike_take_less_work_to_store(url, open_service, echo):
    service = await open_service()
    meter = Meter(url, service)
    for name, results in (("alike", [0] * 1000), ("unlike", range(1000))):
        stored = await service.enqueue_many(echo, [()] * 1000)
        batch = OutcomeBatch([(job.id, 0, str(result)) for job, result in zip(stored, results, strict=True)], [])
        async with meter.measuring(name):
            await service.store.database.write(store_outcomes, batch)
    assert await service.count_jobs(status="completed") == 2000
    assert meter.costs["alike"] < 0.97 * meter.costs["unlike"], meter.costs


@on_sqlite
async def test_a_job_costs_little_more_on_a_worker_that_has_thousands_of_tasks(url, open_service):
    costs = []
    for count in (1, 3000):
        tasks = [Probe(f"task{number}").task for number in range(count)]
        service = await open_service(tasks=tasks, namespace=f"{count}", worker=QUIET)
        meter = Meter(url, service)
        async with Worker(service):
            await (await service.enqueue(tasks[0])).wait(20)
            async with meter.measuring("jobs"):
                for _ in range(50):
                    await (await service.enqueue(tasks[0])).wait(20)
        costs.append(meter.costs["jobs"])
    assert costs[1] < 5 * costs[0], costs


@on_sqlite
async def test_statistics_count_a_backlog_without_grouping_its_jobs(url, open_service, echo):
    service = await open_service()
    await service.enqueue_many(echo, [()] * BULK)
    meter = Meter(url, service)
    async with meter.measuring("statistics"):
        await service.get_statistics()
    assert meter.costs["statistics"] < 0.08 * BULK  # A GROUP BY takes 13 steps a job, and a count 4.


@on_sqlite
async def test_maintenance_removes_the_statistics_of_the_queues_tables_alone(url, open_service, echo):
    run_sql(url, "CREATE TABLE orders AS SELECT 1 AS id")
    service = await open_service()
    await service.enqueue(echo, 1)
    run_sql(url, "ANALYZE")
    assert (JOBS,) in run_sql(url, "SELECT tbl FROM sqlite_stat1")
    versions = run_sql(url, "PRAGMA schema_version")
    for _ in range(2):
        await QueueMaintenanceService(service).run()
        versions += run_sql(url, "PRAGMA schema_version")
    assert run_sql(url, "SELECT tbl FROM sqlite_stat1") == [("orders",)]
    assert versions[0] < versions[1] == versions[2]


@on_sqlite
@pytest.mark.skipif(not SCANS_TINY_TABLES, reason="Earlier versions of SQLite look ids up whatever the statistics say.")
async def test_maintenance_rids_every_connection_of_the_statistics_of_a_tiny_queue(url, open_service, echo):
    job = await (await open_service()).enqueue(echo, 1)
    run_sql(url, "ANALYZE")
    services = [await open_service(), await open_service()]
    await services[0].enqueue_many(echo, [(2,)] * BULK)

    async def costs():
        for service in services:
            meter, database = Meter(url, service), service.store.database
            for run in (database.read, database.write):
                async with meter.measuring("read"):
                    await run(get_jobs, [job.id])
                yield meter.costs["read"]

    assert min([cost async for cost in costs()]) > 300
    await QueueMaintenanceService(services[0]).run()
    assert max([cost async for cost in costs()]) < 30
