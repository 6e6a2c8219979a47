"""A small app on the SQLite default. `make demo` serves it; open the address that it prints for the dashboard."""

import asyncio
import logging
from uuid import uuid4

import msgspec
from litestar import Litestar, Response, get, post
from litestar.di import NamedDependency
from litestar.exceptions import NotFoundException
from litestar.params import FromCookie, FromPath, JSONBody
from litestar.response import Redirect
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


async def welcome(user: User, owner: str) -> list[TaskResult[str]]:
    return [await each.using(metadata={"owner": owner}).enqueue(user) for each in (send_welcome, add_contact)]


@post("/users")
async def sign_up(data: JSONBody[User], visitor: FromCookie[str] = "") -> Response[list[TaskResult[str]]]:
    visitor = visitor or uuid4().hex
    return Response(await welcome(data, visitor), cookies={"visitor": visitor})


@get("/jobs/{job_id:int}")
async def show_job(
    job_id: FromPath[int], visitor: FromCookie[str], queue_service: NamedDependency[QueueService]
) -> QueuedTaskRecord:
    """Ids are easy to guess, so a job is shown only to the visitor who asked for it."""
    job = await queue_service.get_job(job_id)
    if job is None or job.metadata.get("owner") != visitor:
        raise NotFoundException(f"You have no job {job_id}.")
    return job


@get("/")
async def home() -> Redirect:
    return Redirect("/queues")


async def make_first_jobs() -> None:
    await welcome(User("Ada", "ada@example.com"), uuid4().hex)
    await plugin.service.initialize_schedules()
    await open_shop(plugin.service)


# The demo listens on loopback only. A real app gives the dashboard guards=[...].
plugin = QueuePlugin(QueueConfig(dashboard=DashboardConfig(public=True), worker=WorkerConfig(shutdown_grace=1)))
app = Litestar(
    [home, sign_up, show_job],
    on_startup=[make_first_jobs],
    plugins=[plugin],
)
