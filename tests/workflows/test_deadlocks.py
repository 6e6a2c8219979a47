"""Workflows whose children wait in each other's ordered partitions."""

import asyncio

import pytest

from litestar_queues import Partition, QueueMaintenanceService, current_job, task

HOUR = 3600
BY_ACCOUNT = Partition("account", ordered=True, group="accounts")


@pytest.fixture
def credit():
    @task(partition=BY_ACCOUNT)
    async def credit(account: int) -> None: ...

    return credit


async def statuses_after_maintenance(queue, jobs):
    await queue.run_due()
    assert not (await QueueMaintenanceService(queue.service).run("stale"))["stale"].errors
    await queue.advance(2 * HOUR)
    return [(await job.refresh()).status for job in jobs]


@pytest.mark.parametrize(("accounts", "children"), [(2, 1), (3, 1), (2, 30)])
async def test_one_workflow_of_a_deadlock_fails_and_the_others_go_on(queue, credit, accounts, children):
    @task(partition=BY_ACCOUNT)
    async def transfer(account: int) -> None:
        await credit.map([((account + 1) % accounts,)] * children)

    jobs = await queue.service.enqueue_many(transfer, [(each,) for each in range(accounts)])
    later = await credit.enqueue(0)

    statuses = await statuses_after_maintenance(queue, [*jobs, later])
    assert sorted(statuses) == ["completed"] * accounts + ["failed"]
    assert "Deadlock: jobs" in jobs[statuses.index("failed")].error


async def test_a_deadlock_through_a_debounced_key_ends_and_the_latest_request_is_served(queue, credit):
    @task(partition=BY_ACCOUNT)
    async def sync(account: int) -> None:
        await current_job().sleep(60)
        if account == 1:
            await credit.call(2)

    first = await sync.using(key="k", debounce=0).enqueue(1)
    await queue.run_due()
    second = await sync.using(key="k", debounce=0).enqueue(2)
    await queue.advance(120)

    assert await statuses_after_maintenance(queue, [first, second]) == ["failed", "completed"]


@pytest.mark.parametrize("way_out", ["sleep", "another child"])
async def test_a_workflow_that_may_still_go_on_is_in_no_deadlock(queue, credit, way_out):
    @task
    async def ask() -> None:
        await current_job().sleep(HOUR)

    @task(partition=BY_ACCOUNT)
    async def transfer(account: int) -> None:
        if account:
            await credit.call(0)
            return
        other = current_job().sleep(HOUR) if way_out == "sleep" else ask.call()
        await asyncio.wait(map(asyncio.ensure_future, [credit.call(1), other]), return_when=asyncio.FIRST_COMPLETED)

    jobs = await queue.service.enqueue_many(transfer, [(0,), (1,)])

    assert await statuses_after_maintenance(queue, jobs) == ["completed"] * 2
    assert await queue.service.count_jobs(status="failed") == 0
