"""The dashboard where apps really put it: inside another app, behind HTTPS, and under a cloud back end."""

import re
from datetime import UTC, datetime

import httpx
import pytest
from litestar import Litestar, asgi
from litestar.exceptions import NotAuthorizedException

from litestar_queues import ConfigurationError, DashboardConfig, QueueConfig, QueuePlugin, task
from litestar_queues.web.dashboard.routes import dashboard_router
from tests.cloud.conftest import cloud, google  # noqa: F401
from tests.support.queue import drain
from tests.web.test_reads import SECOND, job, store
from tests.web.test_requests import OWN, visit  # noqa: F401

# ruff: noqa: F811


def links(response):
    return re.findall(r'(?:href|src|action)="([^#"]+)"', response.text)


async def test_each_of_several_dashboards_has_its_own_links_and_guards(sqlite_url):
    def staff_only(connection, handler):
        if "x-staff" not in connection.headers:
            raise NotAuthorizedException

    staff, status = DashboardConfig(guards=[staff_only]), DashboardConfig(public=True, read_only=True, path="/status")
    app = Litestar(
        plugins=[QueuePlugin(QueueConfig(queue_backend=sqlite_url, dashboard=[staff, status]))], logging_config=None
    )
    async with (
        app.lifespan(),
        httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://app.test") as client,
    ):
        for path, headers in (("/queues", {"x-staff": "1"}), ("/status", {})):
            assert {each[:7] for each in links(await client.get(path, headers=headers))} == {path}
        assert (await client.get("/queues")).status_code == 401
        assert (await client.post("/status/queue/pause", data={"name": "mail"}, headers=OWN)).status_code == 403
    with pytest.raises(ConfigurationError, match="same path"):
        QueueConfig(dashboard=[staff, staff])


async def test_links_keep_the_prefix_of_an_app_that_is_mounted_in_another(make_plugin, sqlite_url):
    inner = Litestar(plugins=[make_plugin(sqlite_url)], logging_config=None)
    outer = Litestar([asgi("/back/office", is_mount=True, copy_scope=True)(inner)], logging_config=None)
    async with inner.lifespan(), httpx.AsyncClient(transport=httpx.ASGITransport(outer), base_url="http://a") as client:
        for page in ("", "/", "/jobs/1", "/tasks"):
            found = links(await client.get(f"/back/office/queues{page}"))
            assert found and all(each.startswith("/back/office/queues") for each in found)
        assert (await client.get(found[0])).status_code == 200


async def test_behind_an_https_proxy_forms_are_accepted_and_no_address_names_a_scheme(visit, sqlite_url):
    headers = {"Host": "ops.test", "Origin": "https://ops.test", "X-Forwarded-Proto": "https"}
    async with visit(sqlite_url) as (client, _):
        assert all(each.startswith("/queues") for each in links(await client.get("", headers=headers)))
        response = await client.post("/queue/pause", data={"name": "mail"}, headers=headers)
        assert (response.status_code, response.headers["location"]) == (303, "/queues?done=queue-pause")


async def test_a_form_sent_twice_without_a_script_retries_once_and_attempts_count_on(visit, url):
    async with visit(url) as (client, service):
        job = await service.enqueue("explode", "No")
        await drain(service)
        for _ in range(3):
            form = {
                "selection": re.search('"selection" value="(.+?)"', (await client.get(f"/jobs/{job.id}/retry")).text)[1]
            }
            for words in ("Retried 1 job.", "1 job had already been retried."):
                page = await client.post(f"/jobs/{job.id}/retry", data=form, headers=OWN, follow_redirects=True)
                assert words in page.text
                await drain(service)
        assert re.findall(r"Attempt (\d)", (await client.get(f"/jobs/{job.id}")).text) == list("4321")


async def test_a_run_across_a_clock_change_took_its_real_time(visit, url):
    async with visit(url) as (client, _):
        began = int(datetime(2020, 3, 29, 0, 59, tzinfo=UTC).timestamp()) * SECOND  # Berlin skips from 02:00 to 03:00.
        store(url, [job("completed", began, schedule_name="nightly", finished_at=began + 120 * SECOND)])
        for page in ("/jobs/2", "/jobs?status=completed", "/schedule?name=nightly"):
            assert re.search(r">\s*2 min\s*<", (await client.get(page)).text), page


async def test_under_a_cloud_back_end_the_pages_name_a_missing_dispatch_and_no_worker(cloud, google):
    @task
    async def note(): ...

    service = await cloud.service()
    google.broken["CreateTask"] = "PERMISSION_DENIED"
    stuck = await service.enqueue(note)
    cloud.advance(minutes=6)
    app = Litestar([dashboard_router(service, DashboardConfig(public=True))], logging_config=None)
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://app.test/queues") as client:
        overview, page = [(await client.get(each)).text for each in ("", f"/jobs/{stuck.id}")]
    assert re.findall(r'id="problem-([a-z_]+)', overview) == ["dispatch_stuck"] and "No standing workers" in overview
    assert re.findall(r'id="why-(\w+)', page) == ["not_dispatched"]
