import pytest

from litestar_queues import DashboardConfig, QueueConfig, QueuePlugin, WorkerConfig, current_job, task
from tests.support.queue import QUICK


@pytest.fixture
def make_plugin():
    """Makes the plugin of an app with a public dashboard and a few tasks."""

    @task("greet", queue="mail")
    async def greet(name: str, api_token: str = "") -> dict[str, str]:
        return {"greeting": f"Hello, {name}", "password": api_token}

    @task("explode")
    async def explode(message: str, kind: str = "value") -> None:
        current_job().report_progress(1, 4, message)
        raise (ValueError if kind == "value" else OSError)(message)

    @task("nightly", cron="0 2 * * *", timezone="Europe/Berlin")
    async def nightly() -> None:
        raise FileNotFoundError("No export today.")

    def make(url, placement="external", **dashboard):
        config = QueueConfig(
            queue_backend=url,
            worker=WorkerConfig(placement=placement, **QUICK),
            dashboard=DashboardConfig(**{"public": True} | dashboard),
        )
        return QueuePlugin(config)

    return make
