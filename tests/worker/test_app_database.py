"""Trouble with the database that a task shares with the queue fails no job, though the task has no retries."""

import asyncio
from contextlib import AsyncExitStack

import pytest
from advanced_alchemy.exceptions import wrap_sqlalchemy_exception
from advanced_alchemy.extensions.litestar import (
    AsyncSessionConfig,
    EngineConfig,
    SQLAlchemyAsyncConfig,
    SQLAlchemyPlugin,
    SQLAlchemySyncConfig,
)
from litestar import Litestar
from litestar.di import NamedDependency
from sqlalchemy import Column, Integer, MetaData, Table, event, func, text
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session

from litestar_queues import Fail, QueueConfig, QueuePlugin, WorkerConfig, current_job, step, task
from tests.support.postgres import HOST, free_port
from tests.support.queue import QUICK, async_url, run_sql, until

LEDGER = Table("ledger", MetaData(), Column("entry", Integer))
BOOK = LEDGER.insert().values(entry=1)
BOOK_AND_TELL_BACKEND = BOOK.returning(func.pg_backend_pid())
on_postgres = pytest.mark.parametrize("url", ["postgres"], indirect=True)
on_sqlite = pytest.mark.parametrize("url", ["sqlite"], indirect=True)


@pytest.fixture
async def start():
    """Opens an app with a worker and a ledger, and returns its service."""
    async with AsyncExitStack() as opened:

        async def start(url, database=None, **engine):
            run_sql(url, "CREATE TABLE ledger (entry integer)")
            usual = SQLAlchemyAsyncConfig(connection_string=async_url(url), engine_config=EngineConfig(**engine))
            plugin = QueuePlugin(QueueConfig(queue_backend=url, worker=WorkerConfig(**QUICK)))
            app = Litestar(plugins=[SQLAlchemyPlugin(database or usual), plugin], logging_config=None)
            ready, done = asyncio.Event(), asyncio.Event()

            async def serve():  # A lifespan must end in the task that began it.
                async with app.lifespan():
                    ready.set()
                    await done.wait()

            opened.push_async_callback(asyncio.wait_for, asyncio.create_task(serve()), 60)
            opened.callback(done.set)
            await until(ready.is_set)
            return plugin.service

        yield start


def entries(url):
    return len(run_sql(url, "SELECT * FROM ledger"))


def end_session(url, backend):
    run_sql(url, f"SELECT pg_terminate_backend({backend}, 5000)")


async def run(service, work):
    return (await (await service.enqueue(work)).wait(timeout=40)).record


@on_postgres
@pytest.mark.parametrize("user", ["asyncpg", "psycopg", "sync task", "step", "second engine", "checkout hook"])
async def test_a_connection_that_died_in_the_apps_pool_is_replaced(start, url, engine, user):
    async def write(db_session: NamedDependency[AsyncSession]) -> int:
        return await db_session.scalar(BOOK_AND_TELL_BACKEND)

    def write_sync(db_session: NamedDependency[Session]) -> int:
        return db_session.scalar(BOOK_AND_TELL_BACKEND)

    write_step = step(write, retry_on=KeyError)

    async def flow() -> int:
        return await write_step()

    book = task({"sync task": write_sync, "step": flow}.get(user, write), retry_on=KeyError)  # So no spare retry.
    driver = "psycopg" if user in ("psycopg", "sync task") else "asyncpg"
    config = SQLAlchemySyncConfig if user == "sync task" else SQLAlchemyAsyncConfig
    database = config(connection_string=url.replace("postgresql:", f"postgresql+{driver}:"))
    if user == "second engine":
        database.session_config = AsyncSessionConfig(binds={LEDGER: engine})
    elif user == "checkout hook":
        event.listen(engine.sync_engine, "checkout", lambda connection, *_: connection.cursor().execute("SELECT 1"))
        database = config(engine_instance=engine)
    service = await start(url, database)
    for _ in range(3):
        job = await run(service, book)
        assert (job.status, job.error) == ("completed", None)
        end_session(url, job.result)
    assert entries(url) == 3


async def test_a_restart_of_the_database_fails_none_of_the_jobs_that_it_catches(start, own_postgres):
    arrived, goes_on = set(), asyncio.Event()

    async def meet_the_outage():
        arrived.add(current_job().record.id)
        await goes_on.wait()

    @task
    async def nothing() -> None: ...

    @task
    async def has_written(db_session: NamedDependency[AsyncSession]) -> None:
        await db_session.execute(BOOK)
        await meet_the_outage()

    @task
    async def has_read(db_session: NamedDependency[AsyncSession]) -> None:
        await db_session.execute(LEDGER.select())
        await meet_the_outage()
        await current_job().sleep(0.01)

    @task
    async def has_read_and_suspends(db_session: NamedDependency[AsyncSession]) -> None:
        await db_session.execute(LEDGER.select())
        await meet_the_outage()
        await nothing.call()

    @task
    async def will_write(db_session: NamedDependency[AsyncSession]) -> None:
        await meet_the_outage()
        with wrap_sqlalchemy_exception():
            await db_session.execute(BOOK)

    @task
    async def will_enqueue() -> None:
        await meet_the_outage()
        await nothing.enqueue()

    @step
    async def write(db_session: NamedDependency[AsyncSession]) -> None:
        await meet_the_outage()
        await db_session.execute(BOOK)

    @task
    async def has_a_step() -> None:
        await write()

    service = await start(url := own_postgres.url())
    tasks = has_written, has_read, has_read_and_suspends, will_write, will_enqueue, has_a_step
    jobs = [await service.enqueue(each) for each in tasks]
    await until(lambda: len(arrived) == len(jobs))
    await asyncio.to_thread(own_postgres.stop)
    goes_on.set()
    await asyncio.to_thread(own_postgres.start)

    await until(lambda: entries(url) == 3)
    assert [(await job.wait(timeout=40)).status for job in jobs] == ["completed"] * len(jobs)
    assert (entries(url), await service.count_jobs(task_name="nothing")) == (3, 2)


@on_postgres
@pytest.mark.parametrize(
    ("options", "raised", "attempts"),
    [({}, None, 3), ({"retries": 1}, None, 4), ({"retry_on": KeyError}, None, 1), ({}, Fail, 1), ({}, KeyError, 1)],
)
async def test_the_spare_retries_are_two_and_the_task_has_the_last_word(start, url, options, raised, attempts):
    @task(retry_backoff=0.01, **options)
    async def book(db_session: NamedDependency[AsyncSession]) -> None:
        end_session(url, await db_session.scalar(BOOK_AND_TELL_BACKEND))
        if raised:
            raise raised("Its own error")

    job = await run(await start(url), book)
    assert (job.status, job.retry_count + 1, entries(url)) == ("failed", attempts, 0)
    assert ("Its own error" in job.error) == bool(raised)


@on_sqlite
async def test_another_database_is_the_tasks_own_business(start, url):
    @task(retry_backoff=0.01)
    async def book(db_session: NamedDependency[AsyncSession]) -> None:
        await db_session.execute(BOOK)

    away = SQLAlchemyAsyncConfig(connection_string=f"postgresql+asyncpg://nobody@{HOST}:{free_port()}/away")
    job = await run(await start(url, away), book)
    assert (job.status, job.retry_count) == ("failed", 0)


@on_postgres
async def test_a_pool_that_is_exhausted_for_a_while_fails_no_job(start, url):
    @task(retry_backoff=0.01)
    async def book(db_session: NamedDependency[AsyncSession]) -> None:
        if current_job().attempt == 2:
            await taken.close()
        await db_session.execute(BOOK)

    small = create_async_engine(async_url(url), pool_size=1, max_overflow=0, pool_timeout=0.01)
    service = await start(url, SQLAlchemyAsyncConfig(engine_instance=small))
    taken = await small.connect()
    assert ((await run(service, book)).status, entries(url)) == ("completed", 1)


@on_postgres
async def test_serializable_jobs_that_conflict_only_through_the_queue_all_write_once(start, url):
    @task(retry_backoff=0.01)
    async def book(db_session: NamedDependency[AsyncSession]) -> None:
        await db_session.execute(BOOK)

    service = await start(url, isolation_level="SERIALIZABLE")
    jobs = await service.enqueue_many(book, [()] * 150)
    assert ({(await job.wait(timeout=40)).status for job in jobs}, entries(url)) == ({"completed"}, 150)


@on_sqlite
@pytest.mark.parametrize("is_shared", [True, False])
@pytest.mark.parametrize("begins_itself", [False, True])
async def test_jobs_wait_for_each_others_write_lock(start, url, tmp_path, is_shared, begins_itself):
    @task
    async def book(db_session: NamedDependency[AsyncSession]) -> None:
        await db_session.execute(BOOK)
        await asyncio.sleep(0.05)

    own_url = url if is_shared else f"sqlite:///{tmp_path / 'app.db'}"
    if not is_shared:
        run_sql(own_url, "CREATE TABLE ledger (entry integer)")
    hasty = create_async_engine(async_url(own_url), connect_args={"timeout": 0.02})
    if begins_itself:
        event.listen(hasty.sync_engine, "connect", lambda connection, _: setattr(connection, "isolation_level", None))
        event.listen(hasty.sync_engine, "begin", lambda connection: connection.exec_driver_sql("BEGIN IMMEDIATE"))
    service = await start(url, SQLAlchemyAsyncConfig(engine_instance=hasty))
    jobs = await service.enqueue_many(book, [()] * 10)
    assert ([(await job.wait(timeout=40)).error for job in jobs], entries(own_url)) == ([None] * 10, 10)


@on_sqlite
async def test_the_apps_own_calls_wait_no_longer_than_they_did(start, url):
    @task
    async def book(db_session: NamedDependency[AsyncSession]) -> None:
        await db_session.execute(BOOK)

    hasty = create_async_engine(async_url(url), connect_args={"timeout": 0.5})
    await run(await start(url, SQLAlchemyAsyncConfig(engine_instance=hasty)), book)
    async with hasty.connect() as holder, hasty.connect() as other, asyncio.timeout(10):
        await holder.execute(text("BEGIN IMMEDIATE"))
        with pytest.raises(Exception, match="database is locked"):
            await other.execute(BOOK)
