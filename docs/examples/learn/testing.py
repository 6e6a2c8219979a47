"""An app and its tests. Run them with pytest, or as a script."""

from datetime import timedelta

from litestar import Litestar, post
from litestar.di import NamedDependency
from litestar.params import JSONBody
from litestar.testing import TestClient

from litestar_queues import QueueConfig, QueuePlugin, QueueService, current_job, task
from litestar_queues.testing import QueueTester


@task("mail.welcome", retries=3, retry_backoff=timedelta(minutes=10))
async def send_welcome(address: str) -> str:
    if current_job().attempt == 1:
        raise ConnectionError("The mail server is busy.")
    return f"Welcomed {address}"


@task("reports.daily", interval=timedelta(days=1))
async def build_report() -> None: ...


@post("/users")
async def sign_up(data: JSONBody[dict[str, str]], queue_service: NamedDependency[QueueService]) -> None:
    await queue_service.enqueue(send_welcome, data["address"])


def create_app() -> Litestar:
    return Litestar([sign_up], plugins=[QueuePlugin(QueueConfig(queue_backend="memory"))])


def test_signing_up_sends_a_welcome() -> None:
    app = create_app()
    with TestClient(app) as client, QueueTester(app).sync as queue:
        client.post("/users", json={"address": "ada@example.com"})
        queue.assert_enqueued(send_welcome, "ada@example.com")

        [job] = queue.run_due()
        assert job.error == "ConnectionError: The mail server is busy."
        [job] = queue.advance(timedelta(minutes=15))
        assert job.result == "Welcomed ada@example.com"


def test_a_report_is_built_each_day() -> None:
    with QueueTester(create_app()).sync as queue:
        ran = queue.advance(timedelta(days=30))
        assert [job.status for job in ran] == ["completed"] * 30


if __name__ == "__main__":
    test_signing_up_sends_a_welcome()
    test_a_report_is_built_each_day()
