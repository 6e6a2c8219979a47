"""A Litestar app that scales to zero on Cloud Run. docs/cloud.md deploys it."""

import asyncio
import logging
import os
from dataclasses import dataclass
from datetime import timedelta
from uuid import uuid4

from litestar import Litestar, Response, get, post
from litestar.di import NamedDependency
from litestar.exceptions import NotFoundException
from litestar.params import FromCookie, FromPath, JSONBody

from litestar_queues import (
    CloudRunJobsConfig,
    CloudTasksConfig,
    EndpointConfig,
    QueueConfig,
    QueuePlugin,
    QueueService,
    task,
)

logger = logging.getLogger(__name__)


@dataclass
class Order:
    number: int
    email: str


@task("orders.confirm", retries=5)
async def confirm_order(order: Order) -> str:
    logger.info("Confirming order %d", order.number)
    return f"Order {order.number} is confirmed"


@task("orders.export", queue="long", timeout=timedelta(hours=6))
async def export_orders() -> str:
    await asyncio.sleep(0.1)  # Hours of work would fit here, because the queue "long" runs as a Cloud Run Job.
    return "orders.csv"


@task("reports.nightly", cron="0 2 * * *", timezone="Europe/Berlin")
async def build_report() -> None:
    logger.info("Building the nightly report")


@post("/orders")
async def place_order(data: JSONBody[Order], visitor: FromCookie[str] = "") -> Response[dict[str, int]]:
    visitor = visitor or uuid4().hex
    job = await confirm_order.using(metadata={"owner": visitor}).enqueue(data)
    return Response({"job": job.id}, cookies={"visitor": visitor})


@post("/exports")
async def start_export(visitor: FromCookie[str] = "") -> Response[dict[str, int]]:
    visitor = visitor or uuid4().hex
    job = await export_orders.using(metadata={"owner": visitor}).enqueue()
    return Response({"job": job.id}, cookies={"visitor": visitor})


@get("/jobs/{job_id:int}")
async def show_job(
    job_id: FromPath[int], visitor: FromCookie[str], queue_service: NamedDependency[QueueService]
) -> dict[str, object]:
    """Ids are easy to guess, so a job is shown only to the visitor who asked for it."""
    job = await queue_service.get_job(job_id)
    if job is None or job.metadata.get("owner") != visitor:
        raise NotFoundException
    return {"status": job.status, "result": job.result}


def create_app(google_access: dict[str, str] | None = None, key_source: dict[str, str] | None = None) -> Litestar:
    """Both arguments are for tests, which put a stand-in in Google's place."""
    service_url, invoker = os.environ["SERVICE_URL"], os.environ["INVOKER_ACCOUNT"]
    config = QueueConfig(
        queue_backend=os.environ["DATABASE_URL"],
        tasks=[confirm_order, export_orders, build_report],
        execution_backend=CloudTasksConfig(
            queue_path=os.environ["QUEUE_PATH"],
            service_url=service_url,
            service_account=invoker,
            cloud_run_jobs=CloudRunJobsConfig(os.environ["JOB_PATH"], queues=["long"], **google_access or {}),
            **google_access or {},
        ),
        endpoints=EndpointConfig(service_accounts=[invoker], audience=service_url, **key_source or {}),
    )
    return Litestar([place_order, start_export, show_job], plugins=[QueuePlugin(config)])
