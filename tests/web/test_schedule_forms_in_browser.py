"""A schedule's form in Chromium, behind a path prefix and the app's CSRF middleware."""

from playwright.sync_api import expect

from tests.web import test_browser
from tests.web.test_browser import follow, press

browser, site, queue, page = test_browser.browser, test_browser.site, test_browser.queue, test_browser.page


def test_a_schedule_is_previewed_as_it_is_typed_then_created_edited_and_deleted(page, queue):
    page.goto("schedules")
    follow(page, "New schedule")
    for field, text in {"name": "a/b & c", "task": "greet", "arguments": "Ada", "cron": "0 25 * * *"}.items():
        page.locator(f"#{field}").fill(text)
    expect(page.locator("#cron-mistake")).to_contain_text("hour")
    page.get_by_label("Rule", exact=True).check()
    page.get_by_label("Recurrence rule").fill("FREQ=MONTHLY;BYMONTHDAY=-1;BYHOUR=18")
    expect(page.locator("#preview h2")).to_contain_text("the last day of the month")
    expect(page.locator("#preview li")).to_have_count(10)
    press(page, "Create")
    expect(page.get_by_role("status")).to_have_text("The schedule is saved.")
    follow(page, "Later")
    expect(page.locator("#calendar .coming")).to_have_text("18:00")

    follow(page, "Edit")
    page.get_by_label("Most runs").fill("2")
    expect(page.locator("#preview li")).to_have_count(2)
    press(page, "Save")
    follow(page, "Delete")
    assert queue.get_schedule("a/b & c").config.max_runs == 2
    press(page, "Delete this schedule")
    expect(page.get_by_role("status")).to_have_text("The schedule is deleted.")
    assert queue.get_schedule("a/b & c") is None
