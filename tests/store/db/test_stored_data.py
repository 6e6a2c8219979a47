"""A database that schema version 1 filled. Its dump is never regenerated: it stands for what users have stored."""

from datetime import UTC, datetime, timedelta
from decimal import Decimal
from pathlib import Path

import msgspec
import pytest
from alembic import command
from alembic.config import Config

from litestar_queues import task
from litestar_queues.testing import QueueTester
from tests.support.queue import free_lost_jobs, until

TESTS = Path(__file__).parents[2]
DUMPED_AT = datetime(2100, 1, 4, 12, tzinfo=UTC)


class Bill(msgspec.Struct):
    customer: str
    total: Decimal


def declare_tasks():
    @task("bills.charge", retries=2, retry_backoff=7200, retry_max_delay=7200)
    async def charge(bill: Bill, *, declined: bool = False) -> Decimal:
        if declined:
            raise PermissionError("The card was declined.")
        return bill.total

    @task("reports.nightly", cron="0 2 * * *", timezone="Europe/Berlin", rate_limit="5/d")
    async def nightly() -> str:
        return "built"

    return charge


@pytest.fixture
async def filled(engine):
    def load(connection):
        config = Config(attributes={"connection": connection})
        config.set_main_option("script_location", str(TESTS.parent / "alembic"))
        command.upgrade(config, "0001")
        for line in (TESTS / "data" / "version-1.sql").read_text(encoding="utf-8").splitlines():
            connection.exec_driver_sql(line)
        if engine.dialect.name == "postgresql":
            connection.exec_driver_sql(
                "SELECT setval('litestar_queues_jobs_id_seq', max(id)) FROM litestar_queues_jobs"
            )

    async with engine.begin() as connection:
        await connection.run_sync(load)
    declare_tasks()


async def test_every_job_and_schedule_of_version_1_is_whole(filled, open_service):
    async with QueueTester(service := await open_service()) as queue:
        await queue.jump(DUMPED_AT + timedelta(minutes=10))
        stored = {job.key: job for job in await service.list_jobs() if not job.schedule_name}
        assert {key: job.status for key, job in stored.items()} == {
            **{status: status for status in ("completed", "failed", "cancelled", "expired", "running", "scheduled")},
            "retrying": "scheduled",
            "held": "pending",
        }
        assert all(job.args == (Bill(f"Zoë's {key}", Decimal("19.90")),) for key, job in stored.items())
        done, failed, later = stored["completed"], stored["failed"], stored["scheduled"]
        assert (done.result, done.metadata, done.priority) == (Decimal("19.90"), {"by": "ada"}, 5)
        assert (failed.kwargs, failed.max_retries) == ({"declined": True}, 0)
        assert failed.error == failed.failures[0].error == "PermissionError: The card was declined."
        assert (later.scheduled_at, stored["retrying"].retry_count) == (DUMPED_AT + timedelta(hours=3), 1)
        assert await (await open_service(namespace="neighbour")).count_jobs() == 1

        nightly, weekly = await service.list_schedules()
        assert (nightly.cron, nightly.timezone, nightly.last_status) == ("0 2 * * *", "Europe/Berlin", "completed")
        assert nightly.next_run == datetime(2100, 1, 5, 1, tzinfo=UTC)
        assert (weekly.name, weekly.interval, weekly.enabled) == ("weekly bill", timedelta(days=7), False)

        await until(lambda: free_lost_jobs(service))
        assert [(job.key, job.status) for job in await queue.advance(timedelta(days=1))] == [
            ("running", "completed"),
            ("retrying", "scheduled"),
            ("scheduled", "completed"),
            ("retrying", "failed"),
            ("scheduled:reports.nightly", "completed"),
        ]
        await service.resume_queue("held")
        await service.trigger_schedule("weekly bill")
        assert [job.result for job in await queue.run_due()] == [Decimal(5), Decimal("19.90")]


async def test_a_definition_has_the_fingerprint_and_the_occurrence_that_version_1_stored(filled, open_service):
    service = await open_service()
    [waiting] = await service.list_jobs(key="scheduled:reports.nightly", status="scheduled")
    assert service.tasks.by_name["reports.nightly"].declaration.fingerprint == "332c090f8be40f60f161"
    assert await service.initialize_schedules() == [waiting]


async def test_a_schedule_that_version_1_registered_follows_its_task_from_then_on(filled, open_service):
    async with QueueTester(await open_service()):
        pass

    @task("bills.charge", retries=9, queue="billing")
    async def charge(bill: Bill) -> None: ...

    async with QueueTester(service := await open_service(tasks=[charge])):
        job = (await service.trigger_schedule("weekly bill")).record
    assert (job.max_retries, job.queue) == (9, "billing")
