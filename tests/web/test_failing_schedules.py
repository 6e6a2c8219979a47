"""The overview, the filter and the row agree with a schedule's last real run."""

import re

from litestar_queues import task
from tests.support.queue import drain
from tests.web.test_requests import DAY, visit  # noqa: F401

# ruff: noqa: F811


async def test_runs_by_hand_mend_a_schedule_and_break_it(visit, url):
    broken = set(range(7))

    @task
    async def sync(tenant: int):
        if tenant in broken:
            raise OSError

    async def failing():
        await drain(service)
        named = re.findall('id="failing-(.+?)"', (await client.get("")).text)
        listed = re.findall('id="schedule-(.+?)"', (await client.get("/schedules?state=failing")).text)
        assert named == listed[:5]
        return listed

    async with visit(url) as (client, service):
        await service.delete_schedule("nightly")
        await service.register_schedules(sync, {f"t{n}": {"interval": 86_400, "args": [n]} for n in range(8)})
        service.store.database.scope.clock_offset += DAY
        assert len(await failing()) == 7

        broken = {7}
        await service.retry_jobs(status="failed", schedule_name="t0")
        for number in range(1, 8):
            await service.trigger_schedule(f"t{number}")
        assert await failing() == ["t7"]

        await service.pause_schedule("t7")
        assert (await service.get_schedule("t7")).last_status == "failed"
        assert 'id="failing-' not in (await client.get("")).text


async def test_secrets_in_the_error_of_a_run_are_masked(visit, url):
    @task
    async def sync():
        # The second password lies across the point at which a long error is cut.
        raise OSError(f"postgres://app:hunter2@db token=hunter2 {'.' * 230} redis://app:hunter2-and-more@cache")

    async with visit(url) as (client, service):
        await service.register_schedule("sync", sync, interval=86_400)
        await service.trigger_schedule("sync")
        await drain(service)
        for page in ("", "/schedules", "/schedule?name=sync"):
            shown = (await client.get(page)).text
            assert "postgres://app:***@db token=***" in shown, page
            assert "hunter" not in shown, page
