"""Writing jobs and schedules in the caller's own transaction."""

import asyncio
import shutil
from uuid import uuid4

import pytest
from advanced_alchemy.extensions.litestar import SQLAlchemyAsyncConfig
from sqlalchemy import create_engine, make_url, text
from sqlalchemy.exc import IntegrityError
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session

from litestar_queues import ConfigurationError, QueueConfig, QueueError, QueueService, StoreBusyError, Worker
from tests.support.queue import async_url, run_sql

ADD_ORDER = text("INSERT INTO orders VALUES (:name)")


@pytest.fixture
def orders(url):
    run_sql(url, "CREATE TABLE orders (name text)")
    return lambda: {name for (name,) in run_sql(url, "SELECT name FROM orders")}


@pytest.fixture(params=["plain", "advanced-alchemy"])
async def session(request, url, engine):
    if request.param == "plain":
        async with AsyncSession(engine) as session:
            yield session
        return
    config = SQLAlchemyAsyncConfig(connection_string=async_url(url))
    async with config.get_session() as session:
        yield session
    await config.get_engine().dispose()


async def stored(service):
    return sorted(job.args[0] for job in await service.list_jobs())


async def test_a_job_exists_exactly_when_the_callers_rows_do(open_service, session, orders, echo):
    service = await open_service()

    async def order(name):
        await session.execute(ADD_ORDER, {"name": name})
        await service.enqueue(echo.using(session=session), name)
        await service.enqueue(echo.using(session=session, key=name), name)
        await service.enqueue_many(echo, [(name,), (name,)], session=session)
        await service.register_schedule(name, echo, interval=60, args=(name,), session=session)

    await order("rolled back")
    await session.rollback()
    await order("committed")
    async with session.begin_nested() as savepoint:
        await order("in a savepoint that is rolled back")
        await savepoint.rollback()
    async with session.begin_nested():
        await order("in a savepoint")
    assert await stored(service) == []
    await session.commit()
    await order("never committed")
    await session.close()

    assert orders() == {"committed", "in a savepoint"}
    assert await stored(service) == sorted([*orders()] * 5)
    assert {each.name for each in await service.list_schedules()} == orders()


async def test_a_rollback_undoes_a_savepoint_that_came_first(engine, orders, echo):
    async with QueueService(QueueConfig(queue_backend=engine)) as service, AsyncSession(engine) as session:
        async with session.begin_nested():
            await session.execute(ADD_ORDER, {"name": "rolled back"})
            await service.enqueue(echo.using(session=session), "rolled back")
        await session.rollback()
        assert (orders(), await stored(service)) == (set(), [])


@pytest.mark.parametrize("commits", [True, False])
async def test_a_first_savepoint_waits_for_the_commit_on_an_engine_that_the_queue_has_not_met(
    open_service, engine, orders, echo, commits
):
    service = await open_service()
    async with AsyncSession(engine) as session:
        async with session.begin_nested():
            await session.execute(ADD_ORDER, {"name": "first"})
            await service.enqueue(echo.using(session=session), "first")
            async with session.begin_nested() as inner:
                await service.enqueue(echo.using(session=session), "rolled back")
                await inner.rollback()
        assert (orders(), await stored(service)) == (set(), [])
        await (session.commit() if commits else session.rollback())
    assert ([*orders()], await stored(service)) == (["first"] * commits,) * 2


@pytest.mark.parametrize("url", ["sqlite"], indirect=True)
async def test_a_first_savepoint_in_autocommit_mode_commits_its_job(open_service, url, echo):
    service, engine = await open_service(), create_async_engine(async_url(url), isolation_level="AUTOCOMMIT")
    async with AsyncSession(engine) as session, session.begin_nested():
        await service.enqueue(echo.using(session=session), "kept")
    assert await stored(service) == ["kept"]
    await engine.dispose()


@pytest.mark.parametrize("url", ["sqlite"], indirect=True)
async def test_a_savepoint_in_autocommit_mode_still_commits(url, orders):
    engine = create_async_engine(async_url(url), isolation_level="AUTOCOMMIT")
    async with QueueService(QueueConfig(queue_backend=engine)), AsyncSession(engine) as session:
        async with session.begin_nested():
            await session.execute(ADD_ORDER, {"name": "kept"})
        assert orders() == {"kept"}
    await engine.dispose()


@pytest.mark.parametrize("url", ["sqlite"], indirect=True)
async def test_a_session_that_cannot_get_the_file_says_so(open_service, url, engine, orders, echo):
    service, impatient = await open_service(), create_async_engine(async_url(url), connect_args={"timeout": 0.05})
    async with AsyncSession(engine) as writer, AsyncSession(impatient) as session:
        await writer.execute(ADD_ORDER, {"name": "slow"})
        with pytest.raises(StoreBusyError, match="Roll it back and run it again"):
            await service.enqueue(echo.using(session=session), "late")
    await impatient.dispose()


@pytest.mark.parametrize("url", ["sqlite"], indirect=True)
async def test_a_failed_commit_takes_its_job_away_and_frees_the_file(open_service, url, engine, echo):
    run_sql(url, "CREATE TABLE staff (id int PRIMARY KEY, boss int REFERENCES staff DEFERRABLE INITIALLY DEFERRED)")
    service = await open_service()
    async with AsyncSession(engine) as session:
        await session.execute(text("PRAGMA foreign_keys = ON"))
        await session.execute(text("INSERT INTO staff VALUES (1, 2)"))
        await service.enqueue(echo.using(session=session), "failed")
        with pytest.raises(IntegrityError):
            await session.commit()
    await service.enqueue(echo, "later")
    assert await stored(service) == ["later"]


async def test_a_job_that_is_the_only_write_rolls_back_too(open_service, engine, echo):
    service = await open_service()
    async with AsyncSession(engine) as session:
        for write in (
            service.enqueue(echo.using(session=session)),
            service.enqueue(echo.using(session=session, key="k")),
            service.register_schedule("sync", echo, interval=60, session=session),
        ):
            await write
            await session.rollback()
    assert (await service.count_jobs(), await service.list_schedules()) == (0, [])


async def test_a_worker_sees_the_job_once_it_is_committed(open_service, engine, echo):
    async with Worker(service := await open_service()), AsyncSession(engine) as session:
        result = await service.enqueue(echo.using(session=session), "hello")
        with pytest.raises(QueueError, match="has not been committed"):
            await result.wait()
        await session.commit()
        assert (await result.wait(20)).result == "hello"


def test_a_blocking_script_enqueues_in_a_blocking_session(url, orders, echo):
    engine = create_engine(url.replace("postgresql://", "postgresql+psycopg://"))
    with QueueService(QueueConfig(queue_backend=url)).sync as queue, Session(engine) as session:
        for name, end in [("rolled back", session.rollback), ("committed", session.commit)]:
            session.execute(ADD_ORDER, {"name": name})
            queue.enqueue(echo.using(session=session, key=name), name)
            queue.enqueue(echo.using(session=session), name)
            queue.enqueue_many(echo, [(name,), (name,)], session=session)
            queue.register_schedule(name, echo, cron="@daily", args=(name,), session=session)
            end()
        assert [job.args for job in queue.list_jobs()] == 5 * [("committed",)]
    engine.dispose()


async def test_a_session_on_another_database_is_refused(open_service, tmp_path, echo):
    service, other_url = await open_service(), f"sqlite+aiosqlite:///{tmp_path / 'other.db'}"
    other = create_async_engine(other_url)
    async with AsyncSession(other) as session:
        with pytest.raises(ConfigurationError, match="another database"):
            await service.enqueue(echo.using(session=session))
        async with QueueService(QueueConfig(queue_backend=other_url)) as its_own:
            with pytest.raises(ConfigurationError, match="another database"):
                await service.register_schedule("sync", echo, interval=60, session=session)
            await session.commit()
            assert (await service.count_jobs(), await its_own.count_jobs()) == (0, 0)
    await other.dispose()


async def test_a_session_on_a_copy_of_the_database_is_refused(postgres_server, postgres_url, tmp_path, echo):
    name, original, copy = make_url(postgres_url).database, tmp_path / "queue.db", tmp_path / "copy.db"
    for backend in (postgres_url, original):
        async with QueueService(QueueConfig(queue_backend=backend)):
            pass
    shutil.copy(original, copy)
    run_sql(postgres_server, f"CREATE DATABASE {name}_copy TEMPLATE {name}")
    for backend, copy_url in [
        (postgres_url, postgres_url.replace(name, f"{name}_copy")),
        (original, f"sqlite:///{copy}"),
    ]:
        engine = create_async_engine(async_url(copy_url))
        async with QueueService(QueueConfig(queue_backend=backend)) as service, AsyncSession(engine) as session:
            with pytest.raises(ConfigurationError, match="another database"):
                await service.enqueue(echo.using(session=session))
        await engine.dispose()
    run_sql(postgres_server, f"DROP DATABASE {name}_copy WITH (FORCE)")


async def test_a_session_on_a_database_in_memory_is_pointed_to_a_file(echo):
    engine = create_async_engine("sqlite+aiosqlite://")
    async with QueueService(QueueConfig(queue_backend=engine)) as service, AsyncSession(engine) as session:
        with pytest.raises(ConfigurationError, match=r"in memory.*a SQLite file"):
            await service.enqueue(echo.using(session=session))
        with pytest.raises(ConfigurationError, match="must be a SQLAlchemy session"):
            await service.enqueue(echo.using(session=engine))
    await engine.dispose()


async def test_an_enqueue_beside_the_callers_uncommitted_writes_works_or_names_session(
    open_service, engine, orders, echo
):
    service = await open_service(queue_backend=engine)
    async with AsyncSession(engine) as session:
        await session.execute(ADD_ORDER, {"name": "open"})
        if engine.dialect.name == "sqlite":
            with pytest.raises(StoreBusyError, match="session="):
                await asyncio.wait_for(service.enqueue(echo, "refused"), 10)
            await session.commit()
        await service.enqueue(echo, "stored")
    assert await stored(service) == ["stored"]


async def test_a_key_in_an_open_transaction_holds_up_no_other_enqueue(postgres_url, echo):
    engine = create_async_engine(async_url(postgres_url))
    async with QueueService(QueueConfig(queue_backend=engine)) as service, AsyncSession(engine) as session:
        held = await service.enqueue(echo.using(session=session, key="held"))
        same_key = asyncio.create_task(service.enqueue(echo.using(key="held")))
        await asyncio.gather(service.enqueue(echo.using(key="free")), service.enqueue(echo))
        assert not same_key.done()
        await session.commit()
        assert (await same_key).id == held.id
    await engine.dispose()


async def write_in_every_way(service, session, echo):
    await service.enqueue(echo.using(session=session))
    await service.enqueue(echo.using(session=session, key="k"))
    await service.enqueue_many(echo, [(1,), (2,)], session=session)
    for interval in (60, 90):
        await service.register_schedule("sync", echo, interval=interval, session=session)
    await session.commit()
    assert await service.count_jobs(status="pending") == 4
    assert [each.name for each in await service.list_schedules()] == ["sync"]


@pytest.mark.parametrize("driver", ["asyncpg", "psycopg"])
async def test_a_session_under_a_tenants_search_path_writes_to_the_queues_own_schema(postgres_url, echo, driver):
    for schema in ('"Queue"', "tenant"):
        run_sql(postgres_url, f"CREATE SCHEMA {schema}")
    run_sql(postgres_url, "CREATE TABLE tenant.litestar_queues_jobs ()")
    engine = create_async_engine(postgres_url.replace("postgresql://", f"postgresql+{driver}://"))
    async with (
        QueueService(QueueConfig(queue_backend=f"{postgres_url}?schema=Queue")) as service,
        AsyncSession(engine.execution_options(schema_translate_map={None: "tenant"})) as session,
    ):
        await session.execute(text("SET search_path TO tenant"))
        await write_in_every_way(service, session, echo)
        assert await session.scalar(text("SHOW search_path")) == "tenant"
    await engine.dispose()


@pytest.mark.parametrize("driver", ["asyncpg", "psycopg"])
async def test_a_role_without_rights_is_told_the_grants_that_make_it_work(postgres_url, echo, driver):
    role = f"tenant_{uuid4().hex}"
    run_sql(postgres_url, f"CREATE ROLE {role}")
    run_sql(postgres_url, "REVOKE ALL ON SCHEMA public FROM PUBLIC")
    engine = create_async_engine(postgres_url.replace("postgresql://", f"postgresql+{driver}://"))
    async with QueueService(QueueConfig(queue_backend=engine)) as service, AsyncSession(engine) as session:
        for _ in ("on an engine that is new to the queue", "on one that it has checked"):
            await session.execute(text(f"SET LOCAL ROLE {role}"))
            with pytest.raises(ConfigurationError, match="GRANT") as refusal:
                await service.enqueue(echo.using(session=session))
            await session.rollback()
            await service.enqueue(echo.using(session=session))
            await session.rollback()
        for grant in str(refusal.value).partition("name: ")[2].split(";")[:-1]:
            run_sql(postgres_url, grant.replace("<role>", role))
        await session.execute(text(f"SET LOCAL ROLE {role}"))
        await write_in_every_way(service, session, echo)
    await engine.dispose()
    run_sql(postgres_url, f"DROP OWNED BY {role}")
    run_sql(postgres_url, f"DROP ROLE {role}")
