"""The dashboard over HTTP: who may use it, bad input, and what stays text."""

import re
from contextlib import asynccontextmanager
from datetime import UTC, datetime, timedelta
from urllib.parse import quote

import httpx
import pytest
from litestar import Litestar
from litestar.config.csrf import CSRFConfig
from litestar.exceptions import NotAuthorizedException

from litestar_queues import ConfigurationError, DashboardConfig, QueueConfig
from tests.support.queue import drain, run_sql

ORIGIN = "http://app.test"
OWN = {"Origin": ORIGIN}
MARKUP = "<b id='x'>\"bold\" & {{ 7 * 7 }}</b>"
PAGES = ["", "/jobs", "/jobs?status=failed", "/tasks", "/schedules", "/schedule?name=nightly", "/jobs/1"]
ACTIONS = [
    "/queue/pause?name=mail",
    "/schedule/pause?name=nightly",
    "/schedule/run?name=nightly",
    "/jobs/1/cancel",
    "/matching-jobs/cancel?status=scheduled",
]
DAY = 86_400_000_000


@pytest.fixture
def visit(make_plugin):
    @asynccontextmanager
    async def start(url, app_options=None, **dashboard):
        plugin = make_plugin(url, **dashboard)
        app = Litestar(plugins=[plugin], logging_config=None, **app_options or {})
        client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url=f"{ORIGIN}/queues")
        async with app.lifespan(), client:
            yield client, plugin.service

    return start


def everything_stored(url):
    return [run_sql(url, f"SELECT * FROM litestar_queues_{table}") for table in ("jobs", "schedules", "paused_queues")]


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({}, "needs guards"),
        ({"guards": [], "read_only": True}, "needs guards"),
        ({"public": "false"}, "True or False"),
        ({"guards": ["admin"]}, "list of Litestar guards"),
        ({"guards": [print], "public": True}, "not public"),
        ({"public": True, "path": "/{tenant:str}"}, "plain URL path"),
    ],
)
def test_unsafe_or_wrong_settings_are_refused(settings, complaint):
    with pytest.raises(ConfigurationError, match=complaint):
        DashboardConfig(**settings)


def test_settings_are_read_as_people_write_them():
    assert DashboardConfig(guards=print, path=" admin/queues/ ") == DashboardConfig(
        guards=[print], path="/admin/queues"
    )
    with pytest.raises(ConfigurationError, match="must be of type DashboardConfig"):
        QueueConfig(dashboard=True)


async def test_guards_cover_every_route(visit, url):
    def staff_only(connection, handler):
        if connection.headers.get("x-role") != "staff":
            raise NotAuthorizedException

    async with visit(url, guards=[staff_only], public=False) as (client, _):
        before = everything_stored(url)
        for page in [*PAGES, "/jobs/1/cancel", "/assets/dashboard.css"]:
            assert (await client.get(page)).status_code == 401
            assert (await client.get(page, headers={"x-role": "staff"})).status_code == 200
        for action in ACTIONS:
            assert (await client.post(action, headers=OWN)).status_code == 401
        assert everything_stored(url) == before


async def test_nothing_changes_by_get_or_from_another_site(visit, url):
    elsewhere = [
        {},
        {"Origin": "null"},
        {"Origin": "http://other.test"},
        {"Origin": f"{ORIGIN}:8000"},
        {"Origin": f"{ORIGIN}.other.test"},
        {"Sec-Fetch-Site": "cross-site", **OWN},
        {"Sec-Fetch-Site": "same-site"},
    ]
    async with visit(url) as (client, _):
        before = everything_stored(url)
        for action in ACTIONS:
            await client.get(action)
            for headers in elsewhere:
                assert (await client.post(action, headers=headers)).status_code == 403, headers
        assert everything_stored(url) == before

        assert (await client.post(ACTIONS[0], headers=OWN)).status_code == 303
        assert (await client.post(ACTIONS[1], headers={"Sec-Fetch-Site": "same-origin"})).status_code == 303
        assert everything_stored(url) != before


async def test_forms_carry_the_token_of_the_apps_csrf_middleware(visit, sqlite_url):
    async with visit(sqlite_url, {"csrf_config": CSRFConfig(secret="s" * 32)}) as (client, service):
        token = re.search('name="_csrf_token" value="(.+?)"', (await client.get("/schedules")).text)[1]
        assert (await client.post("/schedule/pause", data={"name": "nightly"}, headers=OWN)).status_code == 403
        assert (await service.get_schedule("nightly")).enabled
        await client.post("/schedule/pause", data={"name": "nightly", "_csrf_token": token}, headers=OWN)
        assert not (await service.get_schedule("nightly")).enabled


async def test_read_only_offers_and_allows_no_change(visit, url):
    async with visit(url, read_only=True) as (client, _):
        before = everything_stored(url)
        for page in [*PAGES, "/jobs?status=scheduled"]:
            response = await client.get(page)
            assert response.status_code == 200
            assert not re.search('method="post"|/cancel|/retry', response.text)
        for action in ACTIONS:
            response = await client.post(action, headers=OWN)
            assert (response.status_code, "read-only." in response.text) == (403, True)
        assert everything_stored(url) == before


async def test_bad_input_gets_a_clear_refusal(visit, url):
    refusals = [
        ("GET /jobs/abc", 400, "A job id must be a whole number"),
        ("GET /jobs/-1", 400, "A job id"),
        (f"GET /jobs/{2**63}", 400, "A job id"),
        ("GET /jobs/999", 404, "There is no job 999"),
        ("GET /jobs?status=done", 400, "status must be one of"),
        ("GET /jobs?before=last", 400, "A job id"),
        ("GET /jobs?task=greet", 400, "Did you mean &#39;task_name&#39;"),
        ("GET /jobs?status=failed&status=pending", 400, "more than once"),
        ("GET /jobs?queue=a%00b", 400, "no control characters"),
        (f"GET /jobs?key={'k' * 401}", 400, "1 to 400 characters"),
        ("GET /jobs?since=soon", 400, "Created since is not a time"),
        ("GET /jobs?until=0001-01-01", 400, "between the years"),
        ("GET /jobs?status=pending&error=OSError", 400, "only failed jobs"),
        ("GET /?span=year", 400, "span must be one of"),
        ("GET /schedules?state=late", 400, "state must be one of"),
        ("GET /schedules?search=a%00", 400, "no control characters"),
        ("GET /schedules?after=a%00", 400, "no control characters"),
        ("GET /schedule", 400, "name must be text"),
        ("GET /schedule?name=nihgtly", 404, "Did you mean &#39;nightly&#39;"),
        ("GET /assets/visit.py", 404, "no asset"),
        ("GET /jobs/1/delete", 404, "no action"),
        ("GET /jobs/1/retry", 409, "Job 1 is scheduled"),
        ("POST /jobs/1/retry", 400, "which jobs were confirmed"),
        ("GET /matching-jobs/cancel", 400, "status must be one of"),
        ("POST /matching-jobs/cancel?status=scheduled&selection=AAAA", 400, "which jobs were confirmed"),
        ("POST /matching-jobs/cancel?status=scheduled&qeue=x", 400, "no parameter"),
        ("POST /queue/pause", 400, "queue must be text"),
        ("POST /queue/pause?name=mail&back=//other.test", 400, "back must be a page of the dashboard"),
        ("POST /schedule/run?name=gone", 404, "No schedule is named"),
        ("POST /schedule/backfill?name=nightly&start=2020-02-01&end=2020-01-01", 400, "must not be before"),
        ("POST /schedule/backfill?name=nightly&start=1971-01-01&end=2020-01-01", 400, "more than 10,000 runs"),
    ]
    async with visit(url) as (client, _):
        before = everything_stored(url)
        for request, status, words in refusals:
            response = await client.request(*request.split(), headers=OWN)
            assert (response.status_code, words in response.text) == (status, True), request
        assert (await client.post("/queue/pause", data={"name": "q" * 40_000}, headers=OWN)).status_code == 413
        assert everything_stored(url) == before


async def test_filters_are_read_as_people_type_them(visit, url):
    async with visit(url) as (client, service):
        job = await service.enqueue("greet", "Ada")
        for since in ("2020-01-01", "2020-01-01 10:00", "2020-01-01t10:00:00z", "2020-01-01T10:00+02:00"):
            page = await client.get("/jobs", params={"status": " Pending", "queue": "mail ", "key": "", "since": since})
            assert re.findall(r'id="job-(\d+)"', page.text) == [str(job.id)]


async def test_users_text_stays_text_and_secrets_are_masked(visit, url):
    async with visit(url) as (client, service):
        explode = service.tasks.resolve("explode").using(queue=MARKUP, metadata={MARKUP: MARKUP, "secret": "hunter2"})
        failed = await service.enqueue(explode.using(key=MARKUP), MARKUP)
        completed = await service.enqueue("greet", MARKUP, "hunter2")
        await service.register_schedule(MARKUP, explode, interval=3600, args=[MARKUP])
        await service.trigger_schedule(MARKUP)
        await drain(service)
        await service.enqueue(explode, MARKUP)
        pages = ["", "/jobs", "/jobs?status=failed", "/schedules", f"/jobs/{failed.id}", f"/jobs/{completed.id}"]
        echoes = ["/schedule?name", "/schedules?search", "/jobs?queue", "/jobs?status"]
        echoes += ["/matching-jobs/retry?status=failed&key"]
        for page in pages + [f"{each}={quote(MARKUP)}" for each in echoes]:
            response = await client.get(page)
            assert "&lt;b id=" in response.text, page
            assert not re.search("<b |hunter2", response.text), page
            policy = response.headers["content-security-policy"]
            assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy and "unsafe" not in policy
        assert 'class="notice"' not in (await client.get("/jobs?done=Call+this+number")).text


async def test_empty_pages_say_how_to_begin(visit, url):
    async with visit(url) as (client, service):
        await service.delete_schedule("nightly")
        run_sql(url, "DELETE FROM litestar_queues_jobs")
        hints = {"": "litestar queues worker", "/jobs": "my_task.enqueue()", "/schedules": "@task(cron="}
        for page, hint in hints.items():
            assert hint in (await client.get(page)).text


async def test_schedules_are_searched_and_paged(visit, url):
    def names(response):
        return re.findall('id="schedule-(.+?)"', response.text)

    async with visit(url) as (client, service):
        many = {f"tenant_{number:02}": {"interval": 60, "args": ["Ada"]} for number in range(30)}
        await service.register_schedules("greet", many)
        await service.pause_schedule("tenant_07")
        assert names(await client.get("/schedules?search=GREET")) == list(many)[:25]
        assert names(await client.get("/schedules?search=greet&after=tenant_24")) == list(many)[25:]
        assert names(await client.get("/schedules?search=t_1")) == list(many)[10:20]
        assert names(await client.get("/schedules?search=%25")) == []
        assert names(await client.get("/schedules?state=paused")) == ["tenant_07"]


async def test_a_schedule_says_why_it_is_late(visit, url):
    async with visit(url) as (client, service):
        assert "orphaned</span>" in (page := (await client.get("/schedules")).text) and "overdue</span>" not in page
        service.store.database.scope.clock_offset += 2 * DAY
        assert "overdue</span>" in (await client.get("/schedules")).text
        assert "no live worker" in (await client.get("/schedule?name=nightly")).text
        await service.pause_queue("default")
        for page in ("/schedule?name=nightly", "/jobs/1"):
            assert "The queue &#39;default&#39; is paused" in (await client.get(page)).text


async def test_a_backfill_does_not_hide_last_nights_run(visit, url):
    async with visit(url) as (client, service):
        service.store.database.scope.clock_offset += DAY + DAY // 20
        await drain(service)
        [last_night] = await service.list_jobs(status="failed")
        long_ago = datetime.now(UTC) - timedelta(days=100)
        await service.backfill_schedule("nightly", long_ago, long_ago + timedelta(days=40))
        await service.pause_schedule("nightly")
        runs = re.findall(r'id="run-(\d+)"', (await client.get("/schedule?name=nightly")).text)
        assert (runs[0], len(runs)) == (str(last_night.id), 30)


async def test_a_store_that_does_not_answer_is_named(visit, sqlite_url):
    async with visit(sqlite_url) as (client, _):
        run_sql(sqlite_url, "ALTER TABLE litestar_queues_jobs RENAME TO elsewhere")
        for page in PAGES:
            response = await client.get(page)
            assert (response.status_code, "did not do the work" in response.text) == (503, True)
