"""Workflows of every kind. Each step and each undo writes the ledger through `db_session`."""

import asyncio
import sys
from contextlib import suppress

from advanced_alchemy.extensions.litestar import EngineConfig, SQLAlchemyAsyncConfig, SQLAlchemyPlugin
from litestar import Litestar
from litestar.__main__ import run_cli
from litestar.di import NamedDependency
from sqlalchemy import text
from sqlalchemy.ext.asyncio import AsyncSession

from litestar_queues import Fail, QueueConfig, QueuePlugin, Retry, WorkerConfig, current_job, step, task
from tests.soak.workflows.plan import CHILDREN, kind_of
from tests.soak.workload import CONCURRENCY, Settings
from tests.support.queue import async_url

WRITE = text("INSERT INTO ledger (number, entry) VALUES (:number, :entry)")
# The app's own connections meet the faults too.
STUBBORN = {"retries": 1000, "retry_backoff": 0.1, "retry_max_delay": 1, "timeout": 15}
tried = set()


@task(**STUBBORN)
async def unwrite(number: int, entry: str, db_session: NamedDependency[AsyncSession]) -> None:
    await db_session.execute(WRITE, {"number": number, "entry": f"undo {entry}"})


async def write_entry(number: int, entry: str, db_session: NamedDependency[AsyncSession]) -> str:
    await db_session.execute(WRITE, {"number": number, "entry": entry})
    if entry == "flaky" and number not in tried:
        tried.add(number)
        raise Retry
    return entry


write = step("write", **STUBBORN)(write_entry)
write_undoably = step("write undoably", undo=unwrite, **STUBBORN)(write_entry)


@task
async def child(number: int, place: int) -> int:
    await write(number, f"child {place}")
    return place


@task
async def for_ever() -> None:
    await current_job().receive("never")


async def branch(number, side):
    await write(number, side)
    await current_job().sleep(0.2)
    await write(number, f"after {side}")


@task
async def flow(number: int) -> None:
    job = current_job()
    await write_undoably(number, "first")
    if Settings.of_this_process().version % 2:
        await write.using(name="added")(number, "added")
    match kind_of(number):
        case "steps":
            assert [await write(number, each) for each in ("a", "b", "flaky")] == ["a", "b", "flaky"]
        case "branches":
            await asyncio.gather(branch(number, "left"), branch(number, "right"))
        case "sleep":
            await job.sleep(2)
        case "signal":
            assert await job.receive("go", int) == number
        case "timeout":
            with suppress(TimeoutError):
                await job.receive("never", timeout=1)
        case "children":
            assert await child.map([(number, each) for each in range(CHILDREN)]) == list(range(CHILDREN))
        case "failure":
            await write_undoably(number, "a")
            raise Fail
        case "cancel":
            await for_ever.call()
    await write(number, "last")


def create_app():
    settings = Settings.of_this_process()
    lease, url = settings.lease, async_url(settings.url).replace("sslmode=", "ssl=")
    patience = {"timeout": 10} if url.startswith("sqlite") else {"timeout": 10, "command_timeout": 10}
    database = SQLAlchemyAsyncConfig(connection_string=url, engine_config=EngineConfig(connect_args=patience))
    timers = {"shutdown_grace": 0.8 * lease, "poll_interval": 0.3 * lease, "maintenance_interval": 4 * lease}
    worker = WorkerConfig(concurrency=CONCURRENCY, lease=lease, stall_limit=3 * lease, **timers)
    plugin = QueuePlugin(QueueConfig(queue_backend=settings.url, worker=worker))
    return Litestar(plugins=[SQLAlchemyPlugin(database), plugin], openapi_config=None)


def work():
    sys.argv = ["litestar", "--app", f"{__name__}:create_app", "queues", "worker"]
    run_cli()
