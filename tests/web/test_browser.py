"""Every page and action in Chromium, against uvicorn, behind a path prefix."""

import asyncio
import re
import shutil
import socket
import threading
import time

import pytest
import uvicorn
from litestar import Litestar
from litestar.config.csrf import CSRFConfig
from playwright.sync_api import expect, sync_playwright

from litestar_queues import current_job, task
from tests.conftest import skip_or_fail

PREFIX = "/behind/proxy"
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
expect.set_options(timeout=20_000)


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        skip_or_fail("Chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", *OFFLINE])


@pytest.fixture
def site(make_plugin, sqlite_url):
    """The dashboard's address and the app's service."""

    @task("crawl")
    async def crawl() -> None:
        current_job().report_progress(30, 120, "pages")
        await asyncio.Event().wait()

    plugin = make_plugin(sqlite_url, placement="asgi", path="/ops")
    app = Litestar(path="/api", plugins=[plugin], csrf_config=CSRFConfig(secret="s" * 32), logging_config=None)

    async def behind_proxy(scope, receive, send):
        await app(scope | {"root_path": PREFIX}, receive, send)

    server = uvicorn.Server(uvicorn.Config(behind_proxy, log_config=None, ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        while thread.is_alive() and not server.started:
            time.sleep(0.01)
        yield f"http://127.0.0.1:{listener.getsockname()[1]}{PREFIX}/api/ops", plugin.service
        server.should_exit = True
        thread.join()


@pytest.fixture
def queue(site):
    return site[1].sync


@pytest.fixture
def page(browser, site):
    """A page that fails the test on any script error, blocked resource, or request outside the dashboard."""
    home, faults = site[0], []
    with browser.new_context(base_url=f"{home}/") as context:
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda message: message.type == "error" and faults.append(message.text))
        page.on("request", lambda request: request.url.startswith((home, "data:")) or faults.append(request.url))
        yield page
    assert faults == []


def follow(page, name):
    page.get_by_role("link", name=name).first.click()


def press(page, name):
    page.get_by_role("button", name=name).click()


def run(queue, name, *args):
    return queue.wait_for_job(queue.enqueue(name, *args).id)


def test_why_last_nights_run_failed_is_at_most_two_clicks_away(page, site, queue):
    page.goto("")
    expect(page.get_by_text("Nothing needs attention")).to_be_visible()
    [occurrence] = queue.list_jobs(task_name="nightly")
    site[1].store.database.scope.clock_offset += round((occurrence.scheduled_at.timestamp() - time.time()) * 1e6)
    queue.wait_for_job(occurrence.id)

    page.reload()
    expect(page.locator("#attention")).to_contain_text("FileNotFoundError: No export today.")
    expect(page.locator("#chart-failed strong")).to_have_text("1")
    follow(page, "See why")
    expect(page.locator("#attempts pre")).to_contain_text("Traceback")

    follow(page, "Schedules")
    expect(page.locator("#schedule-nightly")).to_contain_text("At 02:00 (Europe/Berlin)")
    expect(page.locator("#schedule-nightly .strip .failed")).to_have_count(1)
    follow(page, re.compile("^Failed"))
    expect(page.locator("#attempts pre")).to_contain_text("No export today.")


def test_the_overview_updates_itself_and_pauses_a_queue_by_keyboard(page, queue):
    run(queue, "greet", "Ada")
    page.goto("")
    follow(page, "24 hours")
    expect(page.locator("#chart-completed strong")).to_have_text("1")
    expect(page.locator("#workers tbody tr")).to_have_count(1)
    pause = page.get_by_role("button", name="Pause: mail")
    for _ in range(30):
        page.keyboard.press("Tab")
        if pause.evaluate("button => button === document.activeElement"):
            break

    queue.pause_queue("a-row-above")
    expect(page.locator("#queue-a-row-above")).to_contain_text("paused")
    expect(pause).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.get_by_role("status")).to_contain_text("The queue is paused")
    expect(page).to_have_url(re.compile(r"/ops\?span=day$"))

    waiting = queue.enqueue("greet", "Grace")
    page.reload()
    expect(page.locator("#queue-mail [data-label=Pending]")).to_have_text("1")
    press(page, "Resume: mail")
    assert queue.wait_for_job(waiting.id).status == "completed"


def test_a_schedule_is_paused_resumed_run_and_backfilled(page, queue):
    name = "tenant/7 & co?"
    queue.register_schedule(name, "greet", cron="0 */6 * * *", timezone="Asia/Tokyo", args=["Ada"])
    page.goto("schedules")
    page.get_by_role("searchbox").fill("Tenant/")
    page.keyboard.press("Enter")
    expect(page.locator("tbody tr")).to_have_count(1)
    assert page.locator(".lane .run").count() in (3, 4)  # The day is counted from the last quarter of an hour.

    press(page, f"Pause: {name}")
    expect(page.locator(".mark")).to_have_text("paused")
    expect(page.locator(".lane .run")).to_have_count(0)
    expect(page.get_by_role("searchbox")).to_have_value("Tenant/")
    assert not queue.get_schedule(name).enabled
    follow(page, name)
    press(page, "Resume")
    expect(page.get_by_role("status")).to_contain_text("resumed")
    assert queue.get_schedule(name).enabled

    press(page, "Run now")
    expect(page.locator("#runs tbody tr")).to_have_count(1)
    page.get_by_label("From", exact=True).fill("2020-03-01T00:00")
    page.get_by_label("To", exact=True).fill("2020-03-01T12:00")
    press(page, "Backfill")
    expect(page.get_by_role("status")).to_have_text("Queued 3 jobs for past slots.")
    expect(page.locator("#runs tbody th").last).to_have_text("2020-03-01 00:00:00 JST")
    follow(page, "All its jobs")
    expect(page.locator("#jobs tbody tr")).to_have_count(6)


def test_jobs_are_filtered_paged_and_cancelled_by_filter(page, queue):
    queue.pause_queue("mail")
    queue.enqueue_many("greet", [("Ada",)] * 60)
    page.goto("jobs")
    follow(page, "Pending 60")
    page.get_by_label("Queue", exact=True).fill("mail")
    press(page, "Filter")
    expect(page).to_have_url(re.compile("status=pending.*queue=mail"))
    expect(page.locator("#jobs tbody tr")).to_have_count(50)
    follow(page, "Older")
    expect(page.locator("#jobs tbody tr")).to_have_count(10)

    follow(page, "Cancel all that match")
    expect(page.get_by_role("heading")).to_have_text("Cancel 60 jobs?")
    assert queue.count_jobs(status="cancelled") == 0
    latecomer = queue.enqueue("greet", "Grace")
    press(page, "Cancel 60 jobs")
    expect(page.get_by_role("status")).to_have_text("Cancelled 60 jobs.")
    assert [job.id for job in queue.list_jobs(status="pending")] == [latecomer.id]


def test_failures_are_grouped_and_retried_by_cause(page, queue):
    for message, kind in [("Disk 1 is full", "os"), ("Disk 2 is full", "os"), ("<b>No number</b>", "value")]:
        run(queue, "explode", message, kind)
    queue.pause_queue("default")
    page.goto("jobs?status=failed")
    expect(page.locator("#causes tbody th")).to_have_text(["OSError: Disk * is full", "ValueError: <b>No number</b>"])
    expect(page.locator("#causes .size")).to_have_text(["2", "1"])
    follow(page, "OSError")
    follow(page, "Retry all that match")
    press(page, "Retry 2 jobs")
    expect(page.get_by_text("No failed jobs match")).to_be_visible()
    assert [job.args[1] for job in queue.list_jobs(status="pending")] == ["os", "os"]


def test_a_job_shows_its_work_and_is_cancelled_and_retried(page, queue):
    page.goto(f"jobs/{run(queue, 'greet', 'Ada', 'hunter2').id}")
    expect(page.locator("#arguments pre")).to_have_text('{ "name": "Ada", "api_token": "***" }')
    expect(page.locator("#result")).to_contain_text("Hello, Ada")

    job = queue.enqueue("crawl")
    page.goto(f"jobs/{job.id}")
    expect(page.locator("#progress")).to_contain_text("30 of 120 · pages")
    follow(page, "Cancel…")
    follow(page, "Go back")
    expect(page.locator("#status")).to_have_text("running")
    follow(page, "Cancel…")
    press(page, "Cancel this job")
    expect(page.locator("#status")).to_have_text("cancelled")
    queue.pause_queue("default")
    follow(page, "Retry…")
    press(page, "Retry this job")
    expect(page.locator("#status")).to_have_text("pending")


def test_updates_keep_what_is_typed_and_open_and_can_be_paused(page, queue):
    page.clock.install()
    page.goto("jobs")
    page.get_by_text("More filters").click()
    page.get_by_label("Key", exact=True).fill("half-typ")
    job = run(queue, "greet", "Ada")
    page.clock.run_for(3000)
    expect(page.locator(f"#job-{job.id}")).to_contain_text("completed")
    expect(page.get_by_label("Key")).to_have_value("half-typ")
    expect(page.get_by_label("Key")).to_be_focused()

    press(page, "Live")
    job = run(queue, "greet", "Grace")
    with page.expect_request("**/*") as first_request:
        page.clock.run_for(10_000)
        page.evaluate("fetch('schedules')")
    assert first_request.value.url.endswith("/schedules")
    press(page, "Paused")
    page.clock.run_for(3000)
    expect(page.locator(f"#job-{job.id}")).to_have_count(1)


def test_every_page_fits_a_phone_and_keeps_the_chosen_theme(page, queue):
    def background():
        return page.evaluate("getComputedStyle(document.body).backgroundColor")

    long_name = "x" * 200
    failed = run(queue, "explode", long_name)
    queue.pause_queue(long_name)
    queue.register_schedule(long_name, "greet", interval=60, args=["Ada"])
    page.set_viewport_size({"width": 340, "height": 700})
    page.goto("")
    light = background()
    page.emulate_media(color_scheme="dark")
    dark = background()
    assert dark != light

    page.emulate_media(color_scheme="light")
    press(page, "Switch between light and dark")
    job = f"jobs/{failed.id}"
    for path in [
        "",
        "schedules",
        f"schedule?name={long_name}",
        "tasks",
        "jobs",
        "jobs?status=failed",
        job,
        f"{job}/retry",
    ]:
        page.goto(path)
        assert (page.evaluate("document.documentElement.scrollWidth"), background()) == (340, dark), path


def test_an_outage_is_found_and_mended_on_the_screens_alone(page, queue):
    broken = [("The bank timed out on order 10" + str(number), "os") for number in range(12)]
    jobs = queue.enqueue_many("explode", [*broken, ("The bank rejected the card", "os"), ("No amount",)])
    for job in jobs:
        queue.wait_for_job(job.id)
    queue.pause_queue("default")
    page.goto("tasks")
    expect(page.locator("#task-explode [data-label=Failed]")).to_have_text("14100.0%")
    page.goto("")
    expect(page.locator("#attention")).to_contain_text("The task 'explode' is failing: 14 jobs")
    follow(page, "See the jobs")
    page.get_by_label("Search").fill("ORDER 107")
    page.keyboard.press("Enter")
    expect(page.locator("#matches")).to_have_text("1 matches")
    expect(page.locator("#jobs tbody th")).to_contain_text('message="The bank timed out on order 107"')

    page.go_back()
    follow(page, "OSError: The bank timed out on order *")
    follow(page, "Retry all that match")
    run(queue, "greet", "Ada")
    posts = []
    page.route("**/matching-jobs/retry", lambda route: posts.append(route))  # A slow link.
    page.get_by_role("button", name="Retry 12 jobs").dblclick(no_wait_after=True, delay=50)
    page.wait_for_timeout(100)
    [post] = posts
    post.continue_()
    expect(page.get_by_role("status")).to_have_text("Retried 12 jobs.")
    assert {job.id for job in queue.list_jobs(status="pending")} == {job.id for job in jobs[:12]}
    page.goto(f"jobs/{jobs[0].id}")
    expect(page.locator(".why")).to_have_text("The queue 'default' is paused. Resume it.")
    page.goto("")
    expect(page.locator("#all-well")).to_be_visible()


def test_the_badge_says_when_the_page_is_not_current(browser, site, queue):
    def expect_badge(words):
        page.clock.run_for(3000)
        expect(page.locator("#live")).to_have_text(words)

    queue.register_schedule("brief", "greet", interval=600, args=["Ada"])
    with browser.new_context(base_url=f"{site[0]}/") as context:
        page = context.new_page()
        page.clock.install()
        page.goto("schedule?name=brief")
        page.locator("h1").select_text()
        expect_badge("Held")
        page.evaluate("getSelection().removeAllRanges()")
        for answer, badge in (
            (lambda route: route.fulfill(status=401), "Signed out"),
            (lambda route: route.abort(), "Offline"),
        ):
            page.route("**/*", answer)
            expect_badge(badge)
            expect(page.locator("main")).to_have_attribute("data-stale", "")
            page.unroute("**/*")
        queue.delete_schedule("brief")
        expect_badge("Live")
        expect(page.locator("main")).to_contain_text("No schedule is named 'brief'")


def test_the_operator_keeps_their_place(page, queue):
    for number in range(10, 50):
        queue.enqueue(queue.tasks.resolve("greet").using(queue=f"q{number}", delay=600), "Ada")
    page.clock.install()
    page.goto("")
    row = page.locator("#queue-q45")
    row.hover()
    top = row.bounding_box()["y"]
    queue.pause_queue("a-row-above")
    page.clock.run_for(3000)
    expect(page.locator("#live")).to_have_text("Held")
    assert row.bounding_box()["y"] == pytest.approx(top, abs=1)

    press(page, "Pause: q45")
    expect(page.get_by_role("button", name="Resume: q45")).to_be_focused()
    expect(page.get_by_role("status")).to_be_in_viewport()
    assert row.bounding_box()["y"] == pytest.approx(top, abs=1)
