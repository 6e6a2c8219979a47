"""What can befall a SQLite file under a running service: stray closes, forks, deletion."""

import asyncio
import os
import signal
import sqlite3
import sys
from contextlib import asynccontextmanager, closing, suppress
from textwrap import dedent

import pytest

from litestar_queues import QueueConfig, QueueService
from litestar_queues.errors import StoreRefusedError
from tests.faults.tools import JOBS, on_sqlite, refusing

pytestmark = on_sqlite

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
