"""The dashboard's pages for schedules that have rules, several lines or an end."""

from datetime import timedelta

from httpx import ASGITransport, AsyncClient
from litestar import Litestar

from litestar_queues import DashboardConfig, QueueConfig, QueuePlugin
from litestar_queues.testing import QueueTester


async def test_pages_show_a_finished_schedule_and_only_the_runs_that_are_left(url, echo):
    dashboard = DashboardConfig(guards=[lambda connection, handler: None])
    plugin = QueuePlugin(QueueConfig(queue_backend=url, dashboard=dashboard))
    app = Litestar(plugins=[plugin], logging_config=None)
    async with QueueTester(app) as queue:
        register = queue.service.register_schedule
        await register("done", echo, cron=["0 9 * * *", "0 17 * * *"], end_at="2001-01-01")
        await register("twice", echo, rrule="FREQ=HOURLY", max_runs=3)
        await queue.advance(timedelta(hours=1))
        async with AsyncClient(transport=ASGITransport(app), base_url=f"http://localhost{dashboard.path}") as client:
            listed = (await client.get("/schedules?state=finished")).text
            done, twice = [(await client.get(f"/schedule?name={name}")).text for name in ("done", "twice")]

    assert "finished</span>" in listed and "schedule-twice" not in listed
    assert "<code>0 17 * * *</code>" in done and "missing" not in done and "/schedule/pause" not in done
    assert "1 of 3" in twice and twice.count('<rect class="run') == 2
