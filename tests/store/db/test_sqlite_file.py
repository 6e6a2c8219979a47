"""What can befall a SQLite file under a running service: stray closes, forks, deletion."""

import asyncio
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import threading
import time
from contextlib import asynccontextmanager, closing, nullcontext, suppress
from itertools import pairwise
from textwrap import dedent

import psutil
import pytest
from sqlalchemy import create_engine, event, text
from sqlalchemy.exc import OperationalError
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session

from litestar_queues import QueueConfig, QueueService, Worker
from litestar_queues.errors import StoreError, StoreRefusedError
from tests.support.probes import JOBS, on_sqlite, refusing
from tests.support.queue import until

pytestmark = on_sqlite
guarded = pytest.mark.skipif(sys.platform not in ("linux", "darwin"), reason="No open file description locks here.")

OUTSIDER = """
import sqlite3, sys
db = sqlite3.connect(sys.argv[1], timeout=0, isolation_level=None)
for sql in sys.argv[2:]:
    try:
        print(db.execute(sql).fetchone())
    except sqlite3.Error as error:
        print(error)
db.close()
"""

PROGRAM = """
import asyncio, os, sys, time
from litestar_queues import QueueConfig, QueueService, task

@task("echo")
async def echo(value: int = 0) -> None: ...

def open_service():
    return QueueService(QueueConfig(queue_backend=sys.argv[1]))

async def main():
    async with open_service() as service:
        database = service.store.database
{}

asyncio.run(main())
"""


@pytest.fixture
def file(url, tmp_path):
    return tmp_path / "queue.db"


@asynccontextmanager
async def running(url, body):
    """Another process, which runs `body` with a service open."""
    program = PROGRAM.format("\n".join(" " * 8 + line for line in dedent(body).splitlines()))
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-uc", program, url, stdout=asyncio.subprocess.PIPE, start_new_session=True
    )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        await process.wait()


async def said(process):
    return (await asyncio.wait_for(process.stdout.readline(), 30)).decode().strip()


def open_and_close_all(file):
    for each in file.parent.iterdir():
        with suppress(FileNotFoundError):
            each.open("rb").close()


def outsider(file, *statements):
    """Run statements in a process that knows nothing of the queue, and return each one's first row or error."""
    command = [sys.executable, "-Sc", OUTSIDER, file, *statements]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()


def contents(file):
    with closing(sqlite3.connect(file)) as db:
        return db.execute(f"SELECT count(*), (SELECT * FROM pragma_integrity_check) FROM {JOBS}").fetchone()


@pytest.mark.parametrize("in_memory", [False, True])
async def test_a_life_lock_lasts_until_it_is_released_or_closed(url, file, in_memory):
    async with QueueService(QueueConfig(queue_backend="memory" if in_memory else url)) as service:
        database = service.store.database
        assert [await database.hold_life_lock(name) for name in "aab"] == [True] * 3
        open_and_close_all(file)
        assert await database.held_life_locks("abc") == {"a", "b"}
        await database.release_life_lock("a")
        assert await database.held_life_locks("abc") == {"b"}
    assert list(file.parent.iterdir()) == ([] if in_memory else [file])


async def test_a_life_lock_dies_with_its_process_and_leaves_nothing(url, file, open_service):
    database = (await open_service()).store.database
    body = """
        await database.hold_life_lock("asked"), await database.hold_life_lock("forgotten")
        if os.fork() == 0:
            print("forked")
            os.close(1)
        time.sleep(60)
    """
    async with running(url, body) as process:
        assert await said(process) == "forked"
        assert await database.held_life_locks(["asked"]) == {"asked"}
        process.kill()
        await process.wait()
        assert await database.held_life_locks(["asked"]) == set()
        await database.hold_life_lock("next")
        assert [each.name for each in file.parent.glob("*-life-*")] == ["queue.db-life-next"]


async def test_a_forked_child_is_refused_and_disturbs_nothing(url, file):
    body = """
        await echo.enqueue(), await database.hold_life_lock("parent")
        async def in_child():
            for use in (echo.enqueue, service.count_jobs, lambda: database.release_life_lock("parent"),
                        open_service().__aenter__):
                try:
                    await use()
                except Exception as error:
                    print(type(error).__name__, "fork" in str(error))
            await database.close()
        def fork():
            if (child := os.fork()) == 0:
                asyncio.run(in_child())
                os._exit(0)
            os.waitpid(child, 0)
        await asyncio.to_thread(fork)
        await echo.enqueue()
        print(await database.held_life_locks(["parent"]))
        time.sleep(60)
    """
    async with running(url, body) as process:
        assert [await said(process) for _ in range(5)] == ["StoreError True"] * 4 + ["{'parent'}"]
    assert contents(file) == (2, "ok")


async def test_a_rejected_statement_is_a_refusal(url, echo, open_service):
    await open_service()
    async with refusing(url, "INSERT"):
        with pytest.raises(StoreRefusedError, match="disk full"):
            await echo.enqueue()


@guarded
async def test_jobs_outlive_a_backup_a_visitor_and_a_kill(url, file):
    body = f"""
        import shutil, subprocess
        await echo.enqueue()
        shutil.copytree({str(file.parent)!r}, {str(file.parent / "backup")!r})
        subprocess.run([sys.executable, "-Sc", {OUTSIDER!r}, {str(file)!r}, "SELECT count(*) FROM {JOBS}"])
        for value in range(20):
            await echo.enqueue(value)
        print("enqueued")
        time.sleep(60)
    """
    async with running(url, body) as process:
        assert [await said(process), await said(process)] == ["(1,)", "enqueued"]
    assert contents(file) == (21, "ok")


@guarded
async def test_a_stray_close_lets_no_writer_or_checkpoint_into_a_transaction(file, echo, open_service):
    service = await open_service()
    await echo.enqueue()

    async def interrupted(db):
        db.raw.execute(f"UPDATE {JOBS} SET priority = 1")
        open_and_close_all(file)
        return outsider(file, f"DELETE FROM {JOBS}", "PRAGMA wal_checkpoint")

    assert await service.store.database.write(interrupted) == ["database is locked", "(1, -1, -1)"]
    assert outsider(file, f"SELECT priority FROM {JOBS}", f"DELETE FROM {JOBS}") == ["(1,)", "None"]


@guarded
@pytest.mark.parametrize("kind", ["read", "report"])
async def test_a_stray_close_does_not_tear_a_read(file, open_service, kind):
    service = await open_service()
    rows = "WITH n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n LIMIT 50) SELECT 0 AS v, zeroblob(3000) FROM n"
    outsider(file, f"CREATE TABLE pages AS {rows}", "PRAGMA wal_checkpoint")

    async def interrupted(db):
        cursor = db.raw.execute("SELECT v FROM pages")
        open_and_close_all(file)
        outsider(file, "UPDATE pages SET v = v + 2", "PRAGMA wal_checkpoint")
        return set(cursor)

    assert len(await getattr(service.store.database, kind)(interrupted)) == 1


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
async def test_closing_leaves_the_apps_own_connection_its_locks(url, file):
    async with QueueService(QueueConfig(queue_backend=url)):
        own = sqlite3.connect(file, isolation_level=None)
        own.execute("BEGIN IMMEDIATE")
    with closing(own):
        assert outsider(file, "BEGIN IMMEDIATE") == ["database is locked"]
    async with QueueService(QueueConfig(queue_backend=url)):
        pass
    assert list(file.parent.iterdir()) == [file]
    with os.scandir("/proc/self/fd") as descriptors:
        assert not [each for each in descriptors if os.path.realpath(each).startswith(str(file))]


@pytest.mark.parametrize("platform", [sys.platform, "freebsd14"])
async def test_checkpoints_keep_the_wal_short(file, echo, open_service, monkeypatch, platform):
    monkeypatch.setattr(sys, "platform", platform)
    await open_service()
    for _ in range(40):
        await echo.enqueue("x" * 500_000)
    assert file.with_name("queue.db-wal").stat().st_size < 10_000_000
    assert contents(file) == (40, "ok")


async def test_no_caller_waits_for_the_checkpoint_that_its_write_brings_on(echo, open_service):
    answered, checkpoints = threading.Event(), []

    async def hold_checkpoints(db):
        db.raw.set_trace_callback(lambda sql: "wal_checkpoint" in sql and checkpoints.append(answered.wait(10)))

    service = await open_service()
    await service.store.database.write(hold_checkpoints)
    await service.enqueue_many(echo, [("x" * 500_000,)] * 20)
    answered.set()
    await until(lambda: checkpoints)
    assert checkpoints == [True]


@pytest.mark.skipif(sys.platform != "linux", reason="Elsewhere SQLite may be left to its own locks")
async def test_most_commits_find_the_wal_long_enough(file, echo, open_service):
    await open_service()
    sizes = set()
    for number in range(40):
        await echo.enqueue(str(number))
        sizes.add(file.with_name("queue.db-wal").stat().st_size)
    assert len(sizes) < 10
    assert contents(file) == (40, "ok")


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux makes a write pay for a stat")
async def test_a_commit_does_not_ask_for_the_times_of_the_wal(file, echo, open_service, monkeypatch):
    await open_service()
    await echo.enqueue("first")
    asked, stat = [], os.stat
    monkeypatch.setattr(os, "stat", lambda name, **options: asked.append(name) or stat(name, **options))
    await echo.enqueue("second")
    assert str(file) in asked
    assert f"{file}-wal" not in asked


async def test_commits_reach_the_drive_and_start_no_checkpoint_of_their_own(open_service):
    async def settings(db):
        return [db.raw.execute(f"PRAGMA {name}").fetchone() for name in ("fullfsync", "wal_autocheckpoint")]

    assert await (await open_service()).store.database.write(settings) == [(1,), (0,)]


@pytest.mark.parametrize("parts", [[""], ["-wal"], ["-shm"], ["-wal", "-shm"], ["", "-wal", "-shm"]], ids=str)
async def test_nothing_is_acknowledged_once_a_file_is_deleted(url, file, echo, parts):
    async with QueueService(QueueConfig(queue_backend=url)) as service:
        await echo.enqueue()
        for part in parts:
            os.remove(f"{file}{part}")
        for _ in range(2):
            with pytest.raises(StoreError, match=f"queue.db{parts[0]} was deleted.* Stop every process"):
                await echo.enqueue()
        [problem] = (await service.health()).problems
        assert problem.kind == "store_unreachable"
        assert "was deleted" in problem.message
    async with QueueService(QueueConfig(queue_backend=url)) as service:
        assert bool(await service.count_jobs()) == ("" not in parts)
        await echo.enqueue()
    assert contents(file)[1] == "ok"


async def test_a_backup_that_is_moved_into_place_stays_as_it_was(url, file, echo):
    backup = file.with_name("backup.db")
    async with QueueService(QueueConfig(queue_backend=url)):
        await echo.enqueue()
        outsider(file, f"VACUUM INTO '{backup}'")
        await echo.enqueue()
        backup.replace(file)
        with pytest.raises(StoreError, match="was replaced"):
            await echo.enqueue()
    assert contents(file) == (1, "ok")


@guarded
async def test_a_copy_over_the_file_is_noticed_but_a_touch_or_a_checkpoint_is_not(file, echo, open_service):
    backup = file.with_name("backup.db")
    await open_service()
    outsider(file, f"VACUUM INTO '{backup}'")
    for harmless in (file.touch, lambda: outsider(file, "PRAGMA wal_checkpoint"), file.touch):
        harmless()
        await echo.enqueue()
    shutil.copyfile(backup, file)
    with pytest.raises(StoreError, match="was overwritten"):
        await echo.enqueue()


@guarded
@pytest.mark.parametrize("part", ["", "-wal", "-shm"])
async def test_no_service_opens_on_half_of_anothers_files(file, open_service, part):
    await open_service()
    os.remove(f"{file}{part}")
    with pytest.raises(StoreError, match="not the same three files"):
        await open_service()


async def test_a_session_neither_enqueues_nor_commits_into_a_deleted_file(file, echo, open_service, engine):
    await open_service()
    async with AsyncSession(engine) as session:
        await echo.using(session=session).enqueue()
        file.unlink()
        with pytest.raises(StoreError, match="was deleted"):
            await echo.using(session=session).enqueue()
        with pytest.raises(StoreError, match="was deleted"):
            await session.commit()


@guarded
async def test_writers_lose_nothing_amid_constant_stray_closes(url, file, open_service):
    await open_service()
    body = f"""
        import threading
        def stray():
            while True:
                open({f"{file}-shm"!r}, "rb").close()
                time.sleep(0.0001)
        threading.Thread(target=stray, daemon=True).start()
        await echo.enqueue()
        while await service.count_jobs() < 2:
            await asyncio.sleep(0.001)
        for value in range(499):
            await echo.enqueue(value)
        print("enqueued")
        time.sleep(60)
    """
    async with running(url, body) as first, running(url, body) as second:
        assert [await said(first), await said(second)] == ["enqueued"] * 2
    assert contents(file) == (1000, "ok")


@guarded
async def test_a_stray_close_just_as_a_transaction_begins_lets_no_second_one_in(url, file, echo, open_service):
    database = (await open_service()).store.database
    await echo.enqueue()
    go = file.with_name("go")
    body = f"""
        async def slowly(db):
            db.raw.execute("UPDATE {JOBS} SET priority = priority + 1")
            time.sleep(0.4)
        print("ready")
        while not os.path.exists({str(go)!r}):
            time.sleep(0.001)
        await database.write(slowly)
        print("written")
    """

    async def interrupt_the_next_begin(db):
        def interrupt(frame, event, function):
            if event == "c_return" and function == db.raw.execute and db.raw.in_transaction:
                sys.setprofile(None)
                open_and_close_all(file)
                go.touch()
                time.sleep(0.2)

        sys.setprofile(interrupt)

    async def quickly(db):
        db.raw.execute(f"UPDATE {JOBS} SET priority = priority + 1")

    async with running(url, body) as process:
        assert await said(process) == "ready"
        await database.write(interrupt_the_next_begin)
        await database.write(quickly)
        assert await said(process) == "written"
    assert outsider(file, f"SELECT priority FROM {JOBS}") == ["(2,)"]


async def test_the_file_is_watched_slowly_when_idle_and_quickly_once_jobs_arrive(echo, open_service):
    service, looks, queries = await open_service(), [], []

    async def note_looks(db):
        db.data_version = lambda look=db.data_version: looks.append(time.monotonic()) or look()
        db.raw.set_trace_callback(lambda sql: "data_version" in sql and queries.append(sql))

    async def shortest_gap():
        looks.clear()
        queries.clear()
        await until(lambda: len(looks) > 10)
        return min(later - earlier for earlier, later in pairwise(looks[:]))

    async def is_quick_after_a_job():
        await (await echo.enqueue()).wait(20)
        return await shortest_gap() < 0.02

    await service.store.database.write(note_looks)
    async with Worker(service):
        assert await shortest_gap() > 0.02
        await until(is_quick_after_a_job)
        assert len(queries) < len(looks) or sys.platform != "linux"


@guarded
async def test_a_task_may_copy_the_files_in_its_transaction_or_keep_them_open(file, echo, open_service, engine):
    service = await open_service()
    async with AsyncSession(engine) as session, session.begin():
        await echo.using(session=session).enqueue()
        shutil.copytree(file.parent, file.parent / "backup")
    with open(f"{file}-shm", "rb"):
        await echo.enqueue()
    assert await service.count_jobs() == 2


@pytest.mark.skipif(sys.platform == "win32", reason="Closing a file drops no lock there.")
async def test_with_no_lasting_locks_a_stray_open_is_refused(url, file, echo, monkeypatch):
    monkeypatch.setattr(sys, "platform", "freebsd14")
    async with QueueService(QueueConfig(queue_backend=url)):
        await echo.enqueue()
        for name in (file, f"{file}-shm"):
            with pytest.raises(PermissionError, match=r"jobs could be lost.*Connection\.backup"):
                shutil.copy(name, file.with_name("copy"))
        folder = os.open(file.parent, os.O_RDONLY)
        with pytest.raises(PermissionError):
            os.open(file.name, os.O_RDONLY, dir_fd=folder)
        os.close(folder)
        assert outsider(file, f"SELECT count(*) FROM {JOBS}") == ["(1,)"]
        await echo.enqueue()
    assert contents(shutil.copy(file, file.with_name("copy"))) == (2, "ok")


@pytest.fixture
def synced(file, monkeypatch):
    """One entry for each time that Python code syncs the WAL: the number of jobs that are committed by then."""
    counts, fsync = [], os.fsync

    def note(opened):
        fsync(opened)
        if opened.name == f"{file}-wal":
            counts.append(contents(file)[0])

    monkeypatch.setattr(os, "fsync", note)
    return counts


@pytest.mark.parametrize(("chosen", "level", "syncs"), [("OFF", 1, [1]), ("NORMAL", 1, [1]), ("FULL", 2, [])])
@pytest.mark.parametrize("is_lent", [True, False])
async def test_a_sessions_jobs_reach_the_drive(url, echo, open_service, engine, synced, is_lent, chosen, level, syncs):
    await open_service(queue_backend=engine if is_lent else url)
    async with engine.connect() as connection, AsyncSession(connection) as session:
        await session.execute(text(f"PRAGMA synchronous = {chosen}"))
        await echo.using(session=session).enqueue()
        settings = [await session.scalar(text(f"PRAGMA {name}")) for name in ("fullfsync", "synchronous")]
        await session.rollback()
        await echo.using(session=session).enqueue()
        await session.commit()
        await session.execute(text(f"DELETE FROM {JOBS}"))
        await session.commit()
    assert (settings, synced) == ([1, level], syncs)


async def test_jobs_reach_the_drive_from_a_transaction_that_began_unseen(url, echo, open_service, synced):
    await open_service()
    with Session(engine := create_engine(url)) as session:
        session.execute(text(f"DELETE FROM {JOBS}"))
        await echo.using(session=session).enqueue()
        session.commit()
    engine.dispose()
    assert synced == [1]


@guarded
@pytest.mark.parametrize("ending", ["commit", "rollback", "close", "invalidate"])
@pytest.mark.parametrize("is_lent", [True, False])
async def test_a_stray_close_lets_no_writer_into_a_session(url, file, echo, open_service, engine, is_lent, ending):
    service = await open_service(queue_backend=engine if is_lent else url)
    async with AsyncSession(engine) as session:
        await echo.using(session=session).enqueue()
        open_and_close_all(file)
        assert outsider(file, f"DELETE FROM {JOBS}") == ["database is locked"]
        await getattr(session, ending)()
        assert outsider(file, "BEGIN IMMEDIATE") == ["None"]
    assert await service.count_jobs() == (ending == "commit")


@guarded
async def test_a_blocking_session_is_guarded_too(url, file, echo, open_service):
    await open_service()
    with Session(engine := create_engine(url)) as session:
        await echo.using(session=session).enqueue()
        open_and_close_all(file)
        assert outsider(file, f"DELETE FROM {JOBS}") == ["database is locked"]
        session.commit()
    engine.dispose()
    assert outsider(file, f"SELECT count(*) FROM {JOBS}", "BEGIN IMMEDIATE") == ["(1,)", "None"]


@guarded
async def test_an_engine_holds_the_lock_only_while_it_writes_to_the_file(file, open_service, engine):
    await open_service(queue_backend=engine)
    outsider(file, "CREATE TABLE orders (id)")
    async with engine.connect() as connection:
        for sql, is_locked in [
            ("CREATE TEMP TABLE scratch (id)", False),
            ("INSERT INTO scratch VALUES (1)", False),
            ("SELECT * FROM orders", False),
            ("INSERT INTO orders VALUES (1)", True),
            ("COMMIT", False),
        ]:
            await connection.execute(text(sql))
            open_and_close_all(file)
            assert outsider(file, "BEGIN IMMEDIATE") == ["database is locked" if is_locked else "None"], sql


@guarded
@pytest.mark.parametrize("is_overtaken", [False, True])
async def test_a_stray_close_during_an_engines_first_write_loses_no_commit(file, open_service, engine, is_overtaken):
    def interrupt():
        open_and_close_all(file)
        if is_overtaken:
            outsider(file, "INSERT INTO orders VALUES ('theirs')")
        return "ours"

    event.listen(engine.sync_engine, "connect", lambda raw, _: raw.create_function("interrupt", 0, interrupt))
    await open_service(queue_backend=engine)
    outsider(file, "CREATE TABLE orders (id)")
    with pytest.raises(OperationalError, match="Run the transaction again") if is_overtaken else nullcontext():
        async with engine.begin() as connection:
            await connection.execute(text("INSERT INTO orders VALUES (interrupt())"))
            assert outsider(file, "BEGIN IMMEDIATE") == ["database is locked"]
    kept = "('theirs',)" if is_overtaken else "('ours',)"
    assert outsider(file, "SELECT group_concat(id) FROM orders", "PRAGMA integrity_check") == [kept, "('ok',)"]


async def test_a_statement_that_is_cancelled_leaves_no_lock(file, echo, open_service, engine):
    loop = asyncio.get_running_loop()

    def cancel():
        loop.call_soon_threadsafe(writing.cancel)
        time.sleep(0.1)

    async def write():
        async with engine.begin() as connection:
            await connection.execute(text("INSERT INTO orders VALUES (cancel()) RETURNING id"))

    event.listen(engine.sync_engine, "connect", lambda raw, _: raw.create_function("cancel", 0, cancel))
    await open_service(queue_backend=engine)
    outsider(file, "CREATE TABLE orders (id)")
    await asyncio.wait([writing := asyncio.create_task(write())])
    assert writing.cancelled()
    await echo.enqueue()
    assert outsider(file, "SELECT count(*) FROM orders") == ["(0,)"]


@guarded
async def test_a_stray_close_as_the_file_is_first_opened_lets_nobody_empty_its_index(url, file, echo):
    async with QueueService(QueueConfig(queue_backend=url)):
        await echo.enqueue()
    index, kept = file.with_name("queue.db-shm"), []

    def interrupt(frame, event, function):
        if event == "c_return" and function.__name__ == "fetchall" and index.exists() and index.stat().st_size:
            sys.setprofile(None)
            with index.open("r+b") as opened:  # A place that SQLite leaves alone, unless it empties the file.
                opened.seek(132)
                opened.write(b"mark")
            outsider(file, f"SELECT count(*) FROM {JOBS}")
            kept.append(index.read_bytes()[132:136])

    threading.setprofile(interrupt)
    try:
        async with QueueService(QueueConfig(queue_backend=url)) as service:
            assert (kept[0], await service.count_jobs()) == (b"mark", 1)
    finally:
        threading.setprofile(None)


async def test_an_index_that_a_power_cut_left_behind_is_not_trusted(url, file, echo, open_service):
    index = file.with_name("queue.db-shm")
    body = f"""
        import shutil
        await echo.enqueue()
        shutil.copy({str(index)!r}, {f"{index}.old"!r})
        await echo.enqueue()
        print("enqueued")
        time.sleep(60)
    """
    async with running(url, body) as process:
        assert await said(process) == "enqueued"
    os.replace(f"{index}.old", index)
    assert await (await open_service()).count_jobs() == 2


@guarded
async def test_busy_writers_do_not_starve_an_enqueue(echo, open_service):
    service, commits = await open_service(), []

    async def slowly(db):
        time.sleep(0.05)
        commits.append(None)

    async def hog(database):
        while True:
            await asyncio.gather(database.write(slowly), database.write(slowly))

    others = [await open_service() for _ in range(5)]
    hogs = [asyncio.create_task(hog(each.store.database)) for each in others]
    try:
        for _ in range(8):
            before = len(commits)
            await service.enqueue(echo)
            assert len(commits) - before <= 2 * len(hogs)
    finally:
        for each in hogs:
            each.cancel()


@guarded
async def test_a_writer_that_freezes_while_it_waits_holds_up_no_other(url, file, echo, open_service):
    service, go = await open_service(), file.with_name("go")
    body = f"""
        print("ready")
        while not os.path.exists({str(go)!r}):
            time.sleep(0.01)
        asyncio.get_running_loop().call_later(0.4, print, "waiting")
        await echo.enqueue()
    """

    async def until_it_is_frozen(db):
        go.touch()
        frozen.wait(30)

    frozen = threading.Event()
    async with running(url, body) as process:
        assert await said(process) == "ready"
        holding = asyncio.create_task(service.store.database.write(until_it_is_frozen))
        assert await said(process) == "waiting"
        process.send_signal(signal.SIGSTOP)
        await until(lambda: psutil.Process(process.pid).status() == psutil.STATUS_STOPPED)
        frozen.set()
        await holding
        await echo.enqueue()
        assert await service.count_jobs() == 1
