"""Snoozes, follow-ups and endings in a task's own transaction are dispatched like any other change."""

from contextvars import ContextVar

from advanced_alchemy.extensions.litestar import SQLAlchemyAsyncConfig, SQLAlchemyPlugin
from litestar import Litestar
from litestar.di import NamedDependency
from sqlalchemy import text
from sqlalchemy.ext.asyncio import AsyncSession

from litestar_queues import QueuePlugin, Snooze, current_job, task
from tests.support.queue import async_url, run_sql

tenant = ContextVar("tenant")


async def test_a_snooze_and_the_follow_ups_of_a_failure_are_dispatched(cloud):
    seen = []

    @task
    async def follow(value: int) -> None:
        seen.append((value, tenant.get(), current_job().parent.status))

    @task(on_failure=task("refund")(follow))
    async def charge(value: int) -> None:
        seen.append("charge")
        raise Snooze(600) if len(seen) == 1 else ValueError()

    cloud.settings |= {"on_failure": follow, "propagate": [tenant]}
    service, token = await cloud.service(), tenant.set("acme")
    job = await service.enqueue(charge, 70)
    tenant.reset(token)
    await cloud.run_for(minutes=9)
    assert seen == ["charge"]
    await cloud.run_for(minutes=2)
    assert sorted(seen[2:]) == [(job.id, "acme", "failed"), (70, "acme", "failed")]


async def test_an_ending_in_the_tasks_transaction_dispatches_the_next_occurrence(cloud, google, postgres_url):
    @task(interval=3600)
    async def book(db_session: NamedDependency[AsyncSession]) -> None:
        await db_session.execute(text("INSERT INTO ledger VALUES (1)"))

    run_sql(postgres_url, "CREATE TABLE ledger (entry integer)")
    database = SQLAlchemyPlugin(SQLAlchemyAsyncConfig(connection_string=async_url(postgres_url)))
    plugin = QueuePlugin(cloud.config())
    cloud.warm_app = Litestar(plugins=[database, plugin], logging_config=None)
    async with cloud.warm_app.lifespan():
        await plugin.service.trigger_schedule("book")
        run_sql(postgres_url, "UPDATE litestar_queues_jobs SET scheduled_at = created_at WHERE finished_at IS NULL")
        for delivery in google.waiting():
            assert await cloud.deliver(delivery) == 204
        [following] = await plugin.service.list_jobs(status="scheduled")

    assert run_sql(postgres_url, "SELECT count(*) FROM ledger") == [(2,)]
    assert [each.body["job_id"] for each in google.waiting()] == [following.id]
