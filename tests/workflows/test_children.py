"""Every ending of a child reaches its parent once, and a tree is cancelled, retried and removed as a whole."""

import asyncio

import pytest

from litestar_queues import (
    ChildFailed,
    Fail,
    Partition,
    QueueMaintenanceService,
    RetentionConfig,
    WorkflowError,
    current_job,
    step,
    task,
)
from litestar_queues.testing import QueueTester
from tests.support.queue import run_sql, until


@pytest.fixture
def broken():
    """The values for which `double` fails."""
    return set()


@pytest.fixture
def double(ran, broken):
    @task
    async def double(value: int) -> int:
        ran.append(value)
        if value in broken:
            raise ValueError("broken")
        return 2 * value

    return double


@pytest.fixture
def tree():
    @task
    async def tree(depth: int) -> None:
        await (tree.map([(depth - 1,)] * 2) if depth else current_job().receive("never", int))

    return tree


async def statuses(service, **match):
    return [each.status for each in reversed(await service.list_jobs(**match))]


async def test_children_run_on_a_worker_with_one_slot(start_worker, double):
    @task
    async def flow() -> list[int]:
        return [*await double.map([]), await double.call(value=50), *await double.map((each,) for each in (3, 1, 3))]

    service = await start_worker(concurrency=1)
    job = await (await service.enqueue(flow)).wait(timeout=20)
    assert (job.result, job.record.progress.done, job.record.progress.total) == ([100, 6, 2, 6], 4, 4)
    assert {each.parent_id for each in await service.list_jobs(task_name="double")} == {job.id}


async def test_children_that_end_at_once_on_several_workers_wake_each_parent(start_worker, double, ran):
    @task
    async def flow(first: int) -> int:
        return sum(await double.map([(first,), (first + 1,)])) + await double.call(-first)

    service, *_ = [await start_worker(concurrency=2) for _ in range(3)]
    jobs = await service.enqueue_many(flow, [(each,) for each in range(2, 62, 2)])
    assert [(await job.wait(timeout=40)).result for job in jobs] == [2 * each + 2 for each in range(2, 62, 2)]
    assert len(ran) == len(set(ran)) == 90


async def test_a_child_that_ends_while_its_parent_is_suspending_wakes_it(start_worker):
    is_suspending = asyncio.Event()

    @task
    async def child() -> int:
        await is_suspending.wait()
        return 1

    @task
    async def flow() -> int:
        try:
            return await child.call()
        except asyncio.CancelledError:
            is_suspending.set()
            await until(lambda: service.count_jobs(status="completed"))
            raise

    service = await start_worker()
    assert (await (await service.enqueue(flow)).wait(timeout=20)).result == 1


@pytest.mark.parametrize("fate", ["failed", "expired", "dropped", "cancelled", "killed its worker"])
async def test_every_kind_of_ending_reaches_the_parent(queue, url, fate):
    @task(**({"rate_limit": "1/h", "on_excess": "drop"} if fate == "dropped" else {}))
    async def child(fails: bool) -> None:
        if fails:
            raise ValueError

    @task
    async def flow() -> list[str]:
        variant = child.using(queue="children", expires=5 if fate == "expired" else None)
        ended = await variant.map([(False,), (fate == "failed",)], return_exceptions=True)
        return [each.record.status if isinstance(each, ChildFailed) else "completed" for each in ended]

    job, service = await flow.enqueue(), queue.service
    await service.pause_queue("children")
    await queue.advance(10)
    if fate == "cancelled":
        await service.cancel_job(job.id + 2)
    elif fate == "killed its worker":
        lost = "status = 'running', prefetched = false, worker_id = 'gone', lease_until = 1, lost_count = 20"
        run_sql(url, f"UPDATE litestar_queues_jobs SET {lost} WHERE id = {job.id + 2}")

    async def is_maintained():
        await QueueMaintenanceService(service).run(["expired", "stale"])
        return not await service.count_jobs(status="running")

    await until(is_maintained)
    await service.resume_queue("children")
    await queue.run_due()
    assert (await job.refresh()).result[1] == (await service.get_job(job.id + 2)).status != "completed"


async def test_retrying_the_parent_retries_only_the_children_that_failed(queue, double, ran, broken):
    @task
    async def flow() -> list[int]:
        return await double.map([(1,), (2,), (3,)])

    broken.add(2)
    job = await flow.enqueue()
    await queue.run_due()
    assert f"ChildFailed: Job {job.id + 2} of 'double' ended as failed" in (await job.refresh()).record.error
    broken.clear()
    await queue.service.retry_job(job.id)
    await queue.run_due()
    assert ((await job.refresh()).result, ran, job.record.progress.done) == ([2, 4, 6], [1, 2, 3, 2], 3)


async def test_a_retried_child_counts_once(queue, broken):
    @task
    async def slow(seconds: int) -> int:
        await current_job().sleep(seconds)
        if seconds in broken:
            raise ValueError
        return seconds

    @task
    async def both() -> list[int]:
        return await slow.map([(0,), (100,)])

    broken.add(0)
    job = await both.enqueue()
    for _ in range(2):
        await queue.run_due()
        assert ((await job.refresh()).status, job.record.progress.done) == ("waiting", 1)
        await queue.service.retry_job(job.id + 1)
    broken.clear()
    await queue.advance(101)
    assert ((await job.refresh()).result, job.record.progress.done) == ([0, 100], 2)


async def test_a_caught_failure_stands_though_the_child_is_retried(queue, double, broken):
    @task
    async def flow() -> str:
        try:
            seen = str(await double.call(1))
        except ChildFailed as error:
            seen = f"{error.record.status}: {error.record.error}"
        await current_job().sleep(60)
        return seen

    broken.add(1)
    job = await flow.enqueue()
    await queue.run_due()
    broken.clear()
    await queue.service.retry_job(job.id + 1)
    await queue.advance(61)
    assert (await job.refresh()).result == "failed: ValueError: broken"


async def test_a_reordered_map_gets_its_own_results_and_a_changed_one_fails(queue, double, ran):
    inputs = iter([[1, 2, 3], [3, 1, 2], [1, 2], [1, 4]])

    @task
    async def flow() -> list[int]:
        return await double.map([(each,) for each in next(inputs)])

    await flow.enqueue()
    assert (await queue.run_due())[-1].result == [6, 2, 4]
    await flow.enqueue()
    assert "the call 'double' with other arguments" in (await queue.run_due())[-1].error
    assert ran == [1, 2, 3, 1, 2]


async def test_children_keep_to_their_limits(start_worker):
    running, most = set(), []

    @task(max_concurrent=2)
    async def child(number: int) -> None:
        running.add(number)
        await asyncio.sleep(0.005)
        most.append(len(running))
        running.remove(number)

    @task(max_concurrent=1)
    async def flow(first: int) -> None:
        await child.map([(first + each,) for each in range(8)])

    service = await start_worker()
    jobs = await service.enqueue_many(flow, [(0,), (10,)])
    assert [(await job.wait(timeout=30)).status for job in jobs] == ["completed"] * 2
    assert (len(most), max(most)) == (16, 2)


async def test_a_cancel_reaches_all_descendants_but_not_enqueued_jobs(queue, tree, double):
    @step
    async def enqueue_another() -> None:
        await double.using(delay=1000).enqueue(1)

    @task
    async def flow() -> None:
        await enqueue_another()
        await tree.call(2)

    job, service = await flow.enqueue(), queue.service
    await queue.run_due()
    assert await service.cancel_job(job.id)
    assert await statuses(service) == ["cancelled", "scheduled", *["cancelled"] * 7]
    await service.retry_job(job.id)
    await queue.run_due()
    assert await statuses(service) == ["waiting", "scheduled", *["waiting"] * 7]


async def test_no_grandchild_escapes_a_cancel_of_a_growing_tree(start_worker, tree):
    service, _ = await start_worker(), await start_worker()
    job = await service.enqueue(tree, 12)

    async def has_grown():
        return await service.count_jobs() > 30

    async def has_ended():
        statistics = await service.get_statistics()
        return statistics.cancelled == statistics.total

    await until(has_grown)
    await service.cancel_job(job.id)
    await until(has_ended)


async def test_a_parent_that_fails_takes_its_active_children_with_it(queue, tree):
    async def give_up():
        await current_job().sleep(60)
        raise Fail

    @task
    async def flow() -> None:
        await asyncio.gather(tree.call(1), give_up())

    await flow.enqueue()
    await queue.advance(61)
    assert await statuses(queue.service) == ["failed", *["cancelled"] * 3]


async def test_retention_keeps_a_tree_as_long_as_its_root(open_service, url, double, note):
    @task
    async def flow() -> int:
        result = await double.using(result_ttl=0).call(await note(1))
        await current_job().receive("go", int)
        return result

    service = await open_service(retention=RetentionConfig(completed=60))
    async with QueueTester(service) as queue:
        job, maintenance = await flow.enqueue(), QueueMaintenanceService(service)
        await queue.advance(3600)
        await maintenance.run(["retention"])
        for name in ("unread", "go"):
            await service.send_signal(job.id, name, 1)
        assert [each.result for each in await queue.advance(3600)] == [2]
        for _ in range(2):
            await maintenance.run(["retention"])
    for table in ("jobs", "steps", "signals"):
        assert run_sql(url, f"SELECT * FROM litestar_queues_{table}") == []


async def test_bad_calls_store_no_child(queue, double):
    @task
    async def flow(how: str) -> None:
        await (double.map([(1,), ("x",)]) if how == "type" else double.using(key="k").call(1))

    await queue.service.enqueue_many(flow, [("type",), ("key",)])
    wrong_type, keyed = await queue.run_due()
    assert "Call 1, counting from 0" in wrong_type.error
    assert "neither key=" in keyed.error
    assert await queue.service.count_jobs(task_name="double") == 0


async def test_endless_nesting_meets_a_limit(queue):
    @task
    async def endless() -> None:
        await endless.call()

    await endless.enqueue()
    await queue.run_due()
    jobs = await queue.service.list_jobs(limit=100)
    assert (len(jobs), {each.status for each in jobs}) == (51, {"failed"})
    assert "nested 50 deep" in jobs[0].error


async def test_an_ordered_partition_stays_with_a_waiting_job_and_is_refused_to_its_child(queue, note, ran):
    @task(partition=Partition("account", ordered=True))
    async def apply(account: int, change: str) -> None:
        await note(f"begin {change}")
        await (apply.call(account, "child") if change == "call" else current_job().sleep(60))
        await note(f"end {change}")

    await queue.service.enqueue_many(apply, [(1, "a"), (1, "b"), (1, "call")])
    assert "ordered partition" in (await queue.advance(200))[-1].error
    assert ran == ["begin a", "end a", "begin b", "end b", "begin call"]


async def test_a_running_parent_never_takes_its_own_cancel_for_the_failure_of_its_children(queue, double, note, ran):
    @step
    async def cancel_own_job() -> None:
        await until(lambda: queue.service.count_jobs(task_name="double"))
        await queue.service.cancel_jobs(task_name="flow")
        await asyncio.Event().wait()

    async def call():
        try:
            await double.call(1)
        except ChildFailed:
            ran.append("caught")
            raise

    @task
    async def flow() -> None:
        await asyncio.gather(call(), cancel_own_job())

    await flow.enqueue()
    await queue.run_due()
    assert (await statuses(queue.service), ran) == (["cancelled"] * 2, [])


async def test_limits_on_children_and_signals_store_nothing_more(queue, url, double):
    @task
    async def flow() -> None:
        await double.map([(1,)] * 250_001)

    job, service = await flow.enqueue(), queue.service
    numbers = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 10000)"
    run_sql(url, f"{numbers} INSERT INTO litestar_queues_signals SELECT {job.id}, 'go', i, 0, '1' FROM n")
    with pytest.raises(WorkflowError, match="10,000 unread signals"):
        await service.send_signal(job.id, "go")
    assert "250,000 children" in (await queue.run_due())[0].error
    assert await service.count_jobs() == 1
