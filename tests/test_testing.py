"""`QueueTester`, as an app's own tests use it."""

from datetime import UTC, datetime, timedelta
from itertools import pairwise

import pytest
from litestar import Litestar, post
from litestar.di import NamedDependency, Provide
from litestar.testing import AsyncTestClient, TestClient

from litestar_queues import (
    CloudRunJobsConfig,
    ConfigurationError,
    QueueConfig,
    QueuePlugin,
    QueueService,
    current_job,
    task,
)
from litestar_queues.testing import QueueTester


@pytest.fixture
def app(url):
    @task
    async def greet(name: str, greeting: NamedDependency[str]) -> str:
        return f"{greeting}, {name}"

    @post("/greetings")
    async def ask(queue_service: NamedDependency[QueueService]) -> None:
        await queue_service.enqueue(greet, "Ada")

    return Litestar(
        [ask],
        dependencies={"greeting": Provide(lambda: "Hello", sync_to_thread=False)},
        plugins=[QueuePlugin(QueueConfig(queue_backend=url))],
        logging_config=None,
    )


async def test_opens_an_app_and_injects_its_dependencies(app):
    async with QueueTester(app) as queue:
        await queue.service.enqueue("greet", "Ada")
        assert [job.result for job in await queue.run_due()] == ["Hello, Ada"]
    assert not queue.service.is_open


def test_holds_jobs_back_beside_a_blocking_client(app):
    with TestClient(app) as client, QueueTester(app).sync as queue:
        client.post("/greetings")
        assert queue.service.sync.get_statistics().workers == []
        assert queue.assert_enqueued("greet", name="Ada").status == "pending"
        assert [job.result for job in queue.run_due()] == ["Hello, Ada"]
        assert queue.enqueued() == []


async def test_holds_jobs_back_beside_an_async_client(app):
    async with AsyncTestClient(app) as client, QueueTester(app) as queue:
        await client.post("/greetings")
        await queue.assert_enqueued("greet", "Ada")
        assert [job.result for job in await queue.run_due()] == ["Hello, Ada"]


async def test_a_failed_assertion_shows_what_is_waiting():
    @task
    def add(a: int, b: int): ...

    @task(interval=60)
    def tick(): ...

    async with QueueTester() as queue:
        with pytest.raises(AssertionError, match=r"found 0. Waiting: nothing"):
            await queue.assert_enqueued(tick)
        await add.enqueue(1, 2)
        await add.using(delay=60).enqueue(3, b=4)
        with pytest.raises(AssertionError, match=r"found 0. Waiting:\n  add \{'a': 1, 'b': 2\}"):
            await queue.assert_enqueued(add, 1, 3)
        with pytest.raises(AssertionError, match="found 2"):
            await queue.assert_enqueued(add)
        assert (await queue.assert_enqueued(add, a=3, b=4)).status == "scheduled"


async def test_a_month_of_slots_and_retries_runs_in_order(open_service):
    slots = []

    @task(cron="0 2 * * *", retries=1, retry_backoff=600)
    def nightly():
        if current_job().attempt == 1:
            raise OSError
        slots.append(current_job().scheduled_for)

    async with QueueTester(await open_service()) as queue:
        await queue.jump(datetime(2100, 1, 1, 1, tzinfo=UTC))
        await queue.run_due()
        ran = await queue.advance(datetime(2100, 1, 31, 12, tzinfo=UTC))
        assert timedelta(0) <= await queue.now() - datetime(2100, 1, 31, 12, tzinfo=UTC) < timedelta(minutes=1)
    assert slots[1:] == [datetime(2100, 1, day, 2, tzinfo=UTC) for day in range(1, 32)]
    assert [job.status for job in ran] == ["completed"] + ["scheduled", "completed"] * 31
    assert all(earlier.started_at < later.started_at for earlier, later in pairwise(ran))


async def test_the_clock_never_goes_back():
    async with QueueTester() as queue:
        for move in (-1, datetime(2020, 1, 1, tzinfo=UTC)):
            with pytest.raises(ConfigurationError):
                await queue.advance(move)


def test_the_apps_own_file_is_refused():
    with pytest.raises(ConfigurationError, match="LITESTAR_QUEUES_DATABASE_URL=memory"):
        QueueTester(Litestar(plugins=[QueuePlugin()], logging_config=None))


def test_an_app_without_the_plugin_is_refused():
    with pytest.raises(ConfigurationError, match="has QueuePlugin"):
        QueueTester(Litestar(logging_config=None))


def test_a_cloud_back_end_is_refused():
    cloud = CloudRunJobsConfig(
        job_path="projects/shop/locations/europe-west1/jobs/worker",
        api_url="http://127.0.0.1:9",
        token_provider=lambda: "test",
    )
    with pytest.raises(ConfigurationError, match="execution_backend='local'"):
        QueueTester(QueueService(QueueConfig(queue_backend="memory", execution_backend=cloud)))
