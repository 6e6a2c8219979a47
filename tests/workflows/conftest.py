import asyncio
from contextlib import AsyncExitStack, asynccontextmanager

import pytest
from advanced_alchemy.extensions.litestar import SQLAlchemyAsyncConfig, SQLAlchemyPlugin
from litestar import Litestar

from litestar_queues import QueueConfig, QueuePlugin, Worker, WorkerConfig, step
from litestar_queues.testing import QueueTester
from tests.support.queue import QUICK, async_url, run_sql


@pytest.fixture
def ran():
    """What the step `note` was run with."""
    return []


@pytest.fixture
def note(ran):
    @step
    async def note(value: int | str) -> int | str:
        ran.append(value)
        return value

    return note


@pytest.fixture
def ledger(url):
    run_sql(url, "CREATE TABLE ledger (entry integer)")
    return lambda: sorted(entry for (entry,) in run_sql(url, "SELECT entry FROM ledger"))


@pytest.fixture
async def app_queue(url):
    """A tester on an app whose `db_session` is on the queue's database."""
    database = SQLAlchemyPlugin(SQLAlchemyAsyncConfig(connection_string=async_url(url)))
    plugin = QueuePlugin(QueueConfig(queue_backend=url, worker=WorkerConfig(**QUICK)))
    async with QueueTester(Litestar(plugins=[database, plugin], logging_config=None)) as tester:
        yield tester


@pytest.fixture
async def start_worker(open_service):
    """Starts a worker on a service of its own, and returns that service."""

    @asynccontextmanager
    async def running(worker):
        run = asyncio.create_task(worker.run())
        yield
        worker.stop()
        await run

    async with AsyncExitStack() as opened:

        async def start(**settings):
            service = await open_service(worker=WorkerConfig(**QUICK | settings))
            await opened.enter_async_context(running(Worker(service)))
            return service

        yield start
