"""The dashboard where apps really put it: inside another app, behind HTTPS, and under a cloud back end."""

import re

import httpx
from litestar import Litestar, asgi

from tests.support.queue import drain
from tests.web.test_requests import OWN, visit  # noqa: F401

# ruff: noqa: F811


def links(response):
    return re.findall(r'(?:href|src|action)="([^#"]+)"', response.text)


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
