"""A task's writes through `db_session` and its job's ending are stored together, or not at all."""

import asyncio
import multiprocessing
import os
import random
import signal
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from uuid import uuid4

import pytest
from advanced_alchemy.extensions.litestar import (
    AsyncSessionConfig,
    EngineConfig,
    SQLAlchemyAsyncConfig,
    SQLAlchemyPlugin,
    SQLAlchemySyncConfig,
)
from litestar import Litestar
from litestar.di import NamedDependency
from sqlalchemy import Column, Integer, MetaData, Table, event, text
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session
from sqlalchemy.util import await_only

from litestar_queues import QueueConfig, QueuePlugin, Snooze, WorkerConfig, current_job, task
from litestar_queues.testing import QueueTester
from tests.support import ledger_app
from tests.support.queue import QUICK, async_url, run_sql, until

BOOK = text("INSERT INTO ledger VALUES (1)")
BACKEND = text("SELECT pg_backend_pid()")
LEDGER = Table("ledger", MetaData(), Column("entry", Integer))
STEAL = "UPDATE litestar_queues_jobs SET fence = fence + 1, status = 'cancelled', finished_at = 1"
on_postgres = pytest.mark.parametrize("url", ["postgres"], indirect=True)


@pytest.fixture
def ledger(url):
    run_sql(url, "CREATE TABLE ledger (entry integer)")
    return lambda: sorted(entry for (entry,) in run_sql(url, "SELECT entry FROM ledger"))


@pytest.fixture
def endings():
    """For each attempt: its outcome, and the stored status of its job before the worker has written anything."""
    return []


@pytest.fixture
async def start(url, endings):
    """Opens a tester on an app that has `db_session`, by default on the queue's database."""

    @contextmanager
    def note(job):
        try:
            yield
        finally:
            [(status,)] = run_sql(url, f"SELECT status FROM litestar_queues_jobs WHERE id = {job.record.id}")
            endings.append((job.outcome, status))

    async with AsyncExitStack() as opened:

        async def start(*databases, dependencies=None, **engine):
            usual = SQLAlchemyAsyncConfig(connection_string=async_url(url), engine_config=EngineConfig(**engine))
            config = QueueConfig(queue_backend=url, hooks=[note], worker=WorkerConfig(**QUICK))
            plugins = [SQLAlchemyPlugin(list(databases) or usual), QueuePlugin(config)]
            app = Litestar(plugins=plugins, dependencies=dependencies, logging_config=None)
            return await opened.enter_async_context(QueueTester(app))

        yield start


async def test_the_ending_and_all_that_follows_it_commit_with_the_writes(start, ledger, endings, caplog):
    @task(interval=60, max_concurrent=1)
    async def book(db_session: NamedDependency[AsyncSession]) -> str:
        await db_session.execute(BOOK)
        current_job().report_progress(1)
        return "booked"

    queue = await start()
    await book.enqueue()
    await book.enqueue()
    ran = await queue.advance(125)

    assert len(ran) >= 4
    assert {(job.result, job.progress.done) for job in ran} == {("booked", 1)}
    assert (endings, ledger()) == ([("completed", "completed")] * len(ran), [1] * len(ran))
    assert await queue.service.count_jobs(status="scheduled") == 1
    assert caplog.messages == []


@pytest.mark.parametrize("first", ["savepoint", "with", "create"])
async def test_a_failed_attempt_leaves_nothing_however_its_first_write_is_spelt(start, ledger, first):
    @task(retries=1, retry_backoff=0)
    async def book(db_session: NamedDependency[AsyncSession]) -> None:
        if first == "savepoint":
            async with db_session.begin_nested():
                await db_session.execute(BOOK)
        elif first == "with":
            await db_session.execute(text("/* Once. */ with one AS (SELECT 1) insert INTO ledger SELECT * FROM one"))
        else:
            await db_session.execute(text("CREATE TABLE accounts (name text)"))
            await db_session.execute(BOOK)
        if current_job().attempt == 1:
            raise ConnectionError

    queue = await start()
    job = await book.enqueue()
    await queue.run_due()
    assert ((await job.refresh()).status, job.record.retry_count, ledger()) == ("completed", 1, [1])


async def test_a_commit_that_a_deferred_key_fails_is_rolled_back(start, url):
    @task(retries=1, retry_backoff=0)
    async def hire(db_session: NamedDependency[AsyncSession]) -> None:
        if url.startswith("sqlite"):
            await db_session.execute(text("PRAGMA foreign_keys = ON"))
        await db_session.execute(text("INSERT INTO staff VALUES (:id, 2)"), {"id": current_job().attempt})

    run_sql(url, "CREATE TABLE staff (id int PRIMARY KEY, boss int REFERENCES staff DEFERRABLE INITIALLY DEFERRED)")
    queue = await start()
    job = await hire.enqueue()
    await queue.run_due()
    assert ((await job.refresh()).status, job.record.retry_count) == ("completed", 1)
    assert [tuple(row) for row in run_sql(url, "SELECT * FROM staff")] == [(2, 2)]


async def test_a_savepoint_that_the_task_leaves_open_commits_with_the_ending(start, ledger, endings):
    @task
    async def book(db_session: NamedDependency[AsyncSession]) -> None:
        await db_session.begin_nested()
        await db_session.execute(BOOK)

    queue = await start()
    await book.enqueue()
    await queue.run_due()
    assert (endings, ledger()) == ([("completed", "completed")], [1])


async def test_a_task_may_clear_its_sessions_info(start, ledger):
    @task
    async def book(db_session: NamedDependency[AsyncSession]) -> None:
        db_session.info.clear()
        await db_session.execute(BOOK)

    queue = await start()
    await book.enqueue()
    assert ([job.status for job in await queue.run_due()], ledger()) == (["completed"], [1])


async def test_a_task_that_only_reads_keeps_no_writer_waiting(start, url, ledger):
    @task
    async def look(db_session: NamedDependency[AsyncSession]) -> None:
        await db_session.execute(text("WITH one AS (SELECT replace('delete', 'd', '')) SELECT * FROM one -- UPDATE"))
        run_sql(url, "INSERT INTO ledger VALUES (2)")

    queue = await start()
    await look.enqueue()
    assert ([job.status for job in await queue.run_due()], ledger()) == (["completed"], [2])


async def test_a_sync_session_does_the_same(start, url, ledger, endings):
    @task
    def book(db_session: NamedDependency[Session]) -> None:
        db_session.execute(BOOK)

    queue = await start(SQLAlchemySyncConfig(connection_string=url.replace("postgresql:", "postgresql+psycopg:")))
    await book.enqueue()
    await queue.run_due()
    assert (endings, ledger()) == ([("completed", "completed")], [1])


@pytest.mark.parametrize(
    ("meanwhile", "outcome"),
    [(STEAL, "interrupted"), ("UPDATE litestar_queues_jobs SET cancelled_at = 1", "cancelled")],
)
async def test_a_lost_lease_or_a_cancel_that_went_unnoticed_rolls_back(start, url, ledger, endings, meanwhile, outcome):
    @task
    async def book(db_session: NamedDependency[AsyncSession]) -> None:
        run_sql(url, meanwhile)
        await db_session.execute(BOOK)
        await book.using(session=db_session).enqueue()

    queue = await start()
    await book.enqueue()
    [job] = await queue.run_due()
    assert (job.status, endings[0][0], ledger()) == ("cancelled", outcome, [])


async def test_what_the_task_commits_itself_stays_and_the_rest_is_written_once(start, ledger, endings):
    @task
    async def book(db_session: NamedDependency[AsyncSession]) -> None:
        await db_session.execute(BOOK)
        await db_session.commit()
        await db_session.execute(text("INSERT INTO ledger VALUES (2)"))
        if not endings:
            raise Snooze(0)

    queue = await start()
    await book.enqueue()
    await queue.run_due()
    assert (endings[-1], ledger()) == (("completed", "completed"), [1, 1, 2])


async def test_a_clean_up_that_fails_leaves_nothing_written(start, ledger):
    async def upload() -> AsyncIterator[str]:
        yield "file"
        raise OSError

    @task
    async def book(upload: NamedDependency[str], db_session: NamedDependency[AsyncSession]) -> None:
        await db_session.execute(BOOK)

    queue = await start(dependencies={"upload": upload})
    await book.enqueue()
    assert ([job.status for job in await queue.run_due()], ledger()) == (["failed"], [])


@pytest.mark.parametrize("is_refused", [False, True])
async def test_a_session_on_another_database_commits_first(start, url, tmp_path, ledger, endings, is_refused):
    def refuse(session):
        raise ValueError

    @task
    async def book(other: NamedDependency[AsyncSession], db_session: NamedDependency[AsyncSession]) -> None:
        for session in (db_session, other):
            await session.execute(BOOK)
        if is_refused:
            event.listen(other.sync_session, "before_commit", refuse)

    run_sql(other_url := f"sqlite:///{tmp_path / 'other.db'}", "CREATE TABLE ledger (entry integer)")
    keys = {"session_dependency_key": "other", "engine_dependency_key": "other_engine"}
    queue = await start(
        SQLAlchemyAsyncConfig(connection_string=async_url(other_url), **keys),
        SQLAlchemyAsyncConfig(connection_string=async_url(url)),
    )
    await book.enqueue()
    await queue.run_due()

    assert endings == [("failed", "running") if is_refused else ("completed", "completed")]
    assert len(ledger()) == len(run_sql(other_url, "SELECT * FROM ledger")) == (0 if is_refused else 1)


@pytest.mark.parametrize("has_default", [False, True])
async def test_a_table_that_is_bound_to_a_second_engine_commits_with_the_ending(
    start, url, engine, ledger, endings, has_default
):
    @task
    async def book(db_session: NamedDependency[AsyncSession]) -> None:
        if has_default:
            await db_session.execute(text("SELECT 1"))
        await db_session.execute(LEDGER.insert().values(entry=1))

    binds = AsyncSessionConfig(binds={LEDGER: engine})
    queue = await start(SQLAlchemyAsyncConfig(connection_string=async_url(url), session_config=binds))
    await book.enqueue()
    await queue.run_due()
    assert (endings, ledger()) == ([("completed", "completed")], [1])


@pytest.mark.parametrize("has_savepoint", [False, True])
async def test_a_sessions_bind_on_another_database_commits_before_the_ending(
    start, url, tmp_path, ledger, endings, has_savepoint
):
    seen = []

    def count_others(connection):
        seen.append(len(run_sql(other_url, "SELECT * FROM ledger")))

    @task
    async def book(db_session: NamedDependency[AsyncSession]) -> None:
        await db_session.execute(BOOK)
        await db_session.execute(LEDGER.insert().values(entry=2))
        event.listen((await db_session.connection()).sync_connection, "commit", count_others)
        if has_savepoint:
            await db_session.begin_nested()
            await db_session.execute(LEDGER.select())

    run_sql(other_url := f"sqlite:///{tmp_path / 'other.db'}", "CREATE TABLE ledger (entry integer)")
    binds = AsyncSessionConfig(binds={LEDGER: (other := create_async_engine(async_url(other_url)))})
    queue = await start(SQLAlchemyAsyncConfig(connection_string=async_url(url), session_config=binds))
    for _ in range(12):  # A session's own order is by chance.
        await book.enqueue()
        await queue.run_due()
    await other.dispose()
    assert (seen, ledger(), endings) == ([*range(1, 13)], [1] * 12, [("completed", "completed")] * 12)


@pytest.mark.parametrize(("moment", "attempts"), [("before_commit", 2), ("after_commit", 1)])
async def test_a_commit_without_an_answer_writes_once_and_uses_no_retry(start, ledger, endings, moment, attempts):
    def hang_up(session):
        raise ConnectionResetError

    @task
    async def book(db_session: NamedDependency[AsyncSession]) -> None:
        await db_session.execute(BOOK)
        if not endings:
            event.listen(db_session.sync_session, moment, hang_up, once=True)

    queue = await start()
    await book.enqueue()
    ran = await queue.run_due()
    assert (len(ran), ran[-1].status, endings[-1][0], ledger()) == (attempts, "completed", "completed", [1])


async def test_a_worker_does_not_take_a_job_that_has_just_ended_for_stolen(url, ledger, caplog):
    @asynccontextmanager
    async def linger(job):
        yield
        await asyncio.sleep(0.6)  # The worker looks at its jobs meanwhile.

    @task
    async def book(db_session: NamedDependency[AsyncSession]) -> None:
        await db_session.execute(BOOK)

    plugin = QueuePlugin(QueueConfig(queue_backend=url, hooks=[linger], worker=WorkerConfig(**QUICK)))
    database = SQLAlchemyPlugin(SQLAlchemyAsyncConfig(connection_string=async_url(url)))
    async with Litestar(plugins=[database, plugin], logging_config=None).lifespan():
        job = await (await book.enqueue()).wait(timeout=20)
    assert (job.status, ledger(), caplog.messages) == ("completed", [1], [])


@on_postgres
async def test_a_commit_that_the_database_refuses_fails_the_attempt(start, url, ledger):
    @task
    async def book(db_session: NamedDependency[AsyncSession]) -> None:
        for _ in range(2):
            await db_session.execute(BOOK)

    run_sql(url, "ALTER TABLE ledger ADD UNIQUE (entry) DEFERRABLE INITIALLY DEFERRED")
    queue = await start()
    await book.enqueue()
    [job] = await queue.run_due()
    assert (job.status, job.error.partition(":")[0], ledger()) == ("failed", "IntegrityError", [])


@on_postgres
@pytest.mark.parametrize("turns", range(5))
async def test_a_connection_that_the_server_ends_at_the_commit_uses_no_retry(start, url, ledger, endings, turns):
    async def end(backend):
        run_sql(url, f"SELECT pg_terminate_backend({backend}, 5000)")
        for _ in range(turns):  # The driver's error depends on how much it has read by then.
            await asyncio.sleep(0)

    @task
    async def book(db_session: NamedDependency[AsyncSession]) -> None:
        await db_session.execute(BOOK)
        if not endings:
            backend = await db_session.scalar(BACKEND)
            event.listen(db_session.sync_session, "before_commit", lambda _: await_only(end(backend)))

    queue = await start()
    await book.enqueue()
    assert ([job.status for job in await queue.run_due()], ledger()) == (["pending", "completed"], [1])


@on_postgres
async def test_a_worker_that_freezes_before_its_commit_does_not_keep_the_job_locked(start, url, ledger, endings):
    @task
    async def book(db_session: NamedDependency[AsyncSession]) -> None:
        await db_session.execute(BOOK)
        if not endings:  # This blocks the whole worker until another connection has got the job's row.
            lock = "SELECT 1 FROM litestar_queues_jobs FOR UPDATE"
            event.listen(db_session.sync_session, "before_commit", lambda _: run_sql(url, lock))

    queue = await start()
    await book.enqueue()
    assert ((await queue.run_due())[-1].status, len(endings), ledger()) == ("completed", 2, [1])


@on_postgres
async def test_a_lock_that_keeps_the_ending_out_uses_no_retry(start, ledger, endings, engine):
    @task
    async def book(db_session: NamedDependency[AsyncSession]) -> None:
        await db_session.execute(BOOK)
        if not endings:
            await db_session.execute(text("SET LOCAL lock_timeout = 1"))
            await other.execute(text("SELECT 1 FROM litestar_queues_jobs FOR UPDATE"))

    queue = await start()
    await book.enqueue()
    async with engine.connect() as other:
        running = asyncio.create_task(queue.run_due())
        await until(lambda: endings)
    assert ([job.status for job in await running], ledger()) == (["pending", "completed"], [1])


@on_postgres
@pytest.mark.parametrize("hindrance", ["role", "isolation", "autocommit", "read only"])
async def test_a_transaction_that_cannot_end_the_job_still_commits(start, url, ledger, endings, caplog, hindrance):
    role = f"tenant_{uuid4().hex}"

    @task
    async def book(db_session: NamedDependency[AsyncSession]) -> None:
        first = {"role": f"SET LOCAL ROLE {role}", "read only": "SET TRANSACTION READ ONLY"}.get(hindrance, "SELECT 1")
        await db_session.execute(text(first))
        run_sql(url, "UPDATE litestar_queues_jobs SET progress = NULL")
        await db_session.execute(text("SELECT 1") if hindrance == "read only" else BOOK)

    run_sql(url, f"CREATE ROLE {role}")
    run_sql(url, f"GRANT ALL ON ledger TO {role}")
    level = {"isolation": "REPEATABLE READ", "autocommit": "AUTOCOMMIT"}.get(hindrance, "READ COMMITTED")
    queue = await start(isolation_level=level)
    await queue.service.enqueue_many(book, [(), ()])
    ran = await queue.run_due()
    run_sql(url, f"DROP OWNED BY {role}")
    run_sql(url, f"DROP ROLE {role}")

    assert [job.status for job in ran] == ["completed"] * 2
    assert ledger() == ([] if hindrance == "read only" else [1, 1])
    remedy = {"role": "GRANT", "isolation": "READ COMMITTED"}.get(hindrance)
    assert [remedy in message for message in caplog.messages] == ([True] if remedy else [])


async def test_a_cancel_in_a_session_counts_only_with_its_commit(queue, engine, echo):
    job = await echo.enqueue()
    async with AsyncSession(engine) as session:
        for finish, status in [(session.rollback, "pending"), (session.commit, "cancelled")]:
            assert await queue.service.cancel_job(job.id, session=session)
            await finish()
            assert (await job.refresh()).status == status
        assert not await queue.service.cancel_job(job.id, session=session)


async def test_a_cancel_in_a_session_stops_a_running_job_after_the_commit(queue, engine):
    @task
    async def hang() -> None:
        async with AsyncSession(engine) as session, session.begin():
            assert await queue.service.cancel_job(current_job().record.id, session=session)
        await asyncio.Event().wait()

    await hang.enqueue()
    assert [job.status for job in await queue.run_due()] == ["cancelled"]


async def test_a_ledger_has_each_entry_once_after_fifty_kills_and_freezes(url, client, ledger):
    processes, chance, entries = multiprocessing.get_context("forkserver"), random.Random(), 0

    def launch():
        process = processes.Process(target=ledger_app.main, args=[url])
        process.start()
        return process

    async def freeze(worker):
        os.kill(worker.pid, signal.SIGSTOP)
        await asyncio.sleep(chance.uniform(0, 3 * ledger_app.LEASE))
        os.kill(worker.pid, signal.SIGCONT)

    async def is_done():
        await client.retry_jobs(error="The job killed its worker")  # Chance may hit one job again and again.
        return await client.count_jobs(status="completed") + await client.count_jobs(status="failed") >= 2 * entries

    workers = [launch() for _ in range(3)]
    try:
        for strike in range(50):
            booked = len(ledger())
            await client.enqueue_many("book", [(entries + each,) for each in range(1, 7)])
            entries += 6
            await until(lambda: len(ledger()) > booked, 60)  # noqa: B023
            await asyncio.sleep(chance.uniform(0, 0.03))
            victim = chance.randrange(len(workers))
            if strike % 4 == 0:
                await freeze(workers[victim])
            else:
                workers[victim].kill()
                workers[victim].join()
                workers[victim] = launch()
        await until(is_done, 90)
    finally:
        for worker in workers:
            worker.kill()
            worker.join()

    assert ledger() == [entry for entry in range(-entries, entries + 1) if entry]
    assert await client.count_jobs() == await client.count_jobs(status="completed") == 2 * entries
