"""A small app on the SQLite default. `make demo` serves it, with the dashboard at / and a progress bar at /import."""

import asyncio
import logging
from pathlib import Path
from uuid import uuid4

import msgspec
from litestar import Litestar, Response, Router, get, post
from litestar.di import NamedDependency
from litestar.exceptions import NotFoundException
from litestar.params import FromCookie, FromPath, JSONBody
from litestar.response import File, Redirect, ServerSentEvent
from shop import open_shop

from litestar_queues import (
    DashboardConfig,
    QueueConfig,
    QueuedTaskRecord,
    QueuePlugin,
    QueueService,
    TaskResult,
    WorkerConfig,
    current_job,
    job_events,
    task,
)

logger = logging.getLogger("demo")


class User(msgspec.Struct):
    name: str
    email: str


@task("mail.welcome", queue="mail")
async def send_welcome(user: User) -> str:
    await asyncio.sleep(0.2)
    logger.info("Welcomed %r.", user.name)
    return f"Welcomed {user.name}"


@task("crm.add_contact", retries=3, retry_backoff=2)
async def add_contact(user: User) -> str:
    """Fail on the first attempt, to show a retry."""
    if current_job().attempt == 1:
        raise ConnectionError("The CRM did not answer. (The demo fails here on purpose.)")
    logger.info("Added %r to the CRM on attempt %d.", user.name, current_job().attempt)
    return f"Added {user.name}"


@task("heartbeat", interval=5)
async def heartbeat() -> None:
    logger.info("The five-second schedule fired for %s.", f"{current_job().scheduled_for:%H:%M:%S} UTC")


@task("reports.minutely", cron="* * * * *", timezone="Europe/Berlin", queue="reports")
async def count_completed(queue_service: NamedDependency[QueueService]) -> int:
    completed = await queue_service.count_jobs(status="completed")
    logger.info("The cron schedule fired: %d jobs have completed.", completed)
    return completed


@task("contacts.import")
async def import_contacts(rows: int) -> str:
    for done in range(0, rows, 10):
        current_job().report_progress(done, rows, "contacts")
        await asyncio.sleep(0.05)
    current_job().report_progress(rows, rows, "contacts")
    return f"Imported {rows:,} contacts."


async def welcome(user: User, owner: str) -> list[TaskResult[str]]:
    return [await each.using(metadata={"owner": owner}).enqueue(user) for each in (send_welcome, add_contact)]


@post("/users")
async def sign_up(data: JSONBody[User], visitor: FromCookie[str] = "") -> Response[list[TaskResult[str]]]:
    visitor = visitor or uuid4().hex
    return Response(await welcome(data, visitor), cookies={"visitor": visitor})


@get("/import")
async def import_page() -> File:
    return File(Path(__file__).with_name("import.html"), media_type="text/html", content_disposition_type="inline")


@post("/import")
async def start_import(visitor: FromCookie[str] = "") -> Response[TaskResult[str]]:
    visitor = visitor or uuid4().hex
    job = await import_contacts.using(metadata={"owner": visitor}).enqueue(1000)
    return Response(job, cookies={"visitor": visitor})


async def own_job(
    job_id: FromPath[int], visitor: FromCookie[str], queue_service: NamedDependency[QueueService]
) -> QueuedTaskRecord:
    """Ids are easy to guess, so a job is shown only to the visitor who asked for it."""
    job = await queue_service.get_job(job_id)
    if job is None or job.metadata.get("owner") != visitor:
        raise NotFoundException(f"You have no job {job_id}.")
    return job


@get("/")
async def show_job(job: NamedDependency[QueuedTaskRecord]) -> QueuedTaskRecord:
    return job


@get("/events")
async def follow_job(job: NamedDependency[QueuedTaskRecord]) -> ServerSentEvent:
    return job_events(job, result=True)


@post("/cancel", status_code=204)
async def cancel_job(job: NamedDependency[QueuedTaskRecord], queue_service: NamedDependency[QueueService]) -> None:
    await queue_service.cancel_job(job.id)


@get("/")
async def home() -> Redirect:
    return Redirect("/queues")


async def make_first_jobs() -> None:
    await welcome(User("Ada", "ada@example.com"), uuid4().hex)
    await plugin.service.initialize_schedules()
    await open_shop(plugin.service)


# The demo listens on loopback only. A real app gives the dashboard guards=[...].
plugin = QueuePlugin(QueueConfig(dashboard=DashboardConfig(public=True), worker=WorkerConfig(shutdown_grace=1)))
jobs = Router("/jobs/{job_id:int}", route_handlers=[show_job, follow_job, cancel_job], dependencies={"job": own_job})
app = Litestar(
    [home, sign_up, import_page, start_import, jobs],
    on_startup=[make_first_jobs],
    plugins=[plugin],
)
