"""What a workflow's failure waits for, what it forgets, and what a retry by hand may overtake."""

import asyncio
import threading
from contextlib import suppress

import pytest

from litestar_queues import Changes, Fail, Partition, current_job, step, task
from tests.support.queue import until

HOUR = 3600


def ordered():
    return Partition("account", ordered=True, group="accounts")


@pytest.fixture
def refund(ran):
    @task
    async def refund() -> None:
        ran.append("refund")

    return refund


@pytest.mark.parametrize("cause", ["cancel", "timeout", "sibling", "own timeout"])
async def test_nothing_overtakes_a_sync_step_that_is_still_in_its_call(start_worker, ran, refund, cause):
    began, returns = threading.Event(), threading.Event()

    @step(undo=refund, timeout=0.5 if cause == "own timeout" else None)
    def charge() -> None:
        try:
            began.set()
            returns.wait(30)
        finally:
            ran.append("charged")

    @step
    async def refuse() -> None:
        await until(began.is_set)
        raise ValueError

    @task(timeout=1 if cause == "timeout" else None)
    async def order() -> None:
        await (asyncio.gather(charge(), refuse()) if cause == "sibling" else charge())

    service = await start_worker()
    job = await order.enqueue()
    await until(began.is_set)
    cancelling = asyncio.create_task(service.cancel_job(job.id) if cause == "cancel" else asyncio.sleep(0))
    with suppress(TimeoutError):
        await job.wait(timeout=1.5)
    assert ((await job.refresh()).status, ran) == ("running", [])
    returns.set()
    await cancelling
    await until(lambda: len(ran) == 2)
    assert ran == ["charged", "refund"]


async def test_an_undo_waits_for_the_finally_of_a_step_whose_sibling_has_failed(queue, ran, refund):
    began = asyncio.Event()

    @step(undo=refund)
    async def charge() -> None:
        try:
            began.set()
            await asyncio.Event().wait()
        finally:
            await asyncio.sleep(0.1)
            ran.append("charged")

    @step
    async def refuse() -> None:
        await began.wait()
        raise ValueError

    @task
    async def order() -> None:
        await asyncio.gather(charge(), refuse())

    await order.enqueue()
    await queue.run_due()
    assert ran == ["charged", "refund"]


async def test_a_sync_step_that_exits_fails_only_its_job(queue):
    @step
    def leave() -> None:
        raise SystemExit

    @task
    async def flow() -> None:
        await leave()

    await flow.enqueue()
    assert [job.error for job in await queue.run_due()] == ["SystemExit"]


@pytest.mark.parametrize("shape", ["steps", "task group", "calls", "map"])
async def test_one_retry_recovers_from_an_outage_that_failed_every_branch(queue, ran, note, shape):
    is_down = True

    async def fetch(number: int) -> None:
        if is_down:
            raise ConnectionError
        ran.append(number)

    as_step, as_child = step(fetch), task(fetch)

    @task(retries=1, retry_backoff=60)
    async def flow() -> None:
        if shape == "task group":
            async with asyncio.TaskGroup() as group:
                for number in range(5):
                    group.create_task(as_step(number))
        elif shape == "map":
            errors = [each for each in await as_child.map([(n,) for n in range(5)], return_exceptions=True) if each]
            await note(f"{len(errors)} failed")
            if errors:
                raise errors[0]
        else:
            await asyncio.gather(*map(as_step if shape == "steps" else as_child.call, range(5)))

    job = await flow.enqueue()
    await queue.run_due()
    is_down = False
    ran.clear()
    await queue.advance(HOUR)
    assert ((await job.refresh()).error, sorted(each for each in ran if each != "0 failed")) == (None, [*range(5)])


async def test_a_step_that_has_returned_is_stored_though_a_sibling_fails_at_that_moment(queue, ran):
    has_returned = asyncio.Event()

    @step
    async def send() -> None:
        ran.append("sent")
        has_returned.set()

    async def check() -> None:
        await has_returned.wait()
        if current_job().attempt == 1:
            raise ValueError

    @task(retries=1)
    async def flow() -> None:
        await asyncio.gather(send(), check())

    job = await flow.enqueue()
    await queue.advance(HOUR)
    assert ((await job.refresh()).status, ran) == ("completed", ["sent"])


async def test_errors_that_the_workflow_went_on_from_stand_through_a_later_failure(queue, ran):
    @step
    async def fetch(number: int) -> None:
        ran.append(number)
        if current_job().attempt == 1:
            raise ConnectionError

    @task(retries=1)
    async def flow() -> int:
        errors = await asyncio.gather(fetch(1), fetch(2), return_exceptions=True)
        await fetch(3)
        return len([each for each in errors if each])

    job = await flow.enqueue()
    await queue.advance(HOUR)
    assert ((await job.refresh()).result, ran) == (2, [1, 2, 3, 3])


async def test_a_retried_parent_waits_for_a_child_that_is_still_stopping_and_runs_it_again(start_worker, ran):
    may_stop = asyncio.Event()

    @task
    async def child() -> None:
        ran.append("child")
        try:
            if len(ran) == 1:
                await asyncio.Event().wait()
        finally:
            await may_stop.wait()

    @task
    async def parent() -> None:
        await child.call()

    async def is_waiting():
        return (await job.refresh()).status in ("waiting", "failed")

    service = await start_worker()
    job = await parent.enqueue()
    await until(lambda: ran)
    await until(is_waiting)
    await service.cancel_job(job.id)
    await service.retry_job(job.id)
    await until(is_waiting)
    may_stop.set()
    assert ((await job.wait(timeout=30)).status, ran) == ("completed", ["child", "child"])


@pytest.mark.parametrize("then", ["nothing", "completes", "fails again"])
async def test_a_failed_undo_can_be_retried_only_until_its_workflow_is(queue, ran, then):
    broken = {"order", "refund", "alert"}

    def work(name):
        if name in broken:
            raise Fail
        ran.append(name)

    @task
    async def refund(number: int) -> None:
        work("refund")

    @task
    async def alert(number: int) -> None:
        work("alert")

    @step(undo=refund)
    async def charge(number: int) -> None: ...

    @task(on_failure=alert)
    async def order(number: int) -> None:
        await charge(number)
        if "order" in broken:
            raise Fail

    job = await order.enqueue(7)
    await queue.run_due()
    undos, alerts = [await queue.service.select_jobs(task_name=name) for name in ("refund", "alert")]
    broken = {"order"} if then == "fails again" else set()
    if then != "nothing":
        await queue.service.retry_job(job.id)
        await queue.run_due()

    assert await queue.service.retry_selected(undos) == Changes(**{"changed" if then == "nothing" else "outdated": 1})
    assert await queue.service.retry_selected(alerts) == Changes(changed=1)
    await queue.run_due()
    assert ran.count("refund") == (then != "completes")


@pytest.mark.parametrize("wait", ["sleep", "signal"])
async def test_a_retried_job_goes_next_but_not_into_the_middle_of_a_workflow(queue, ran, note, wait):
    @task(partition=ordered())
    async def flow(account: int, name: str) -> None:
        await note(f"{name} began")
        with suppress(TimeoutError):
            await (current_job().sleep(HOUR) if wait == "sleep" else current_job().receive("go", timeout=HOUR))
        await note(f"{name} ended")

    first, *_ = await queue.service.enqueue_many(flow, [(1, name) for name in "abc"])
    await queue.service.cancel_job(first.id)
    await queue.run_due()
    await queue.service.retry_job(first.id)
    await queue.advance(4 * HOUR)
    assert ran == [f"{name} {what}" for name in "bac" for what in ("began", "ended")]


@pytest.mark.parametrize("retrier", ["operator", "parent", "parent in the partition", "operator of that parent"])
@pytest.mark.parametrize("has_children", [False, True])
async def test_no_undo_is_held_up_by_the_retried_workflow_that_waits_for_it(queue, ran, retrier, has_children):
    @task(partition=ordered())
    async def credit(account: int) -> None: ...

    @task(partition=None if has_children else ordered())
    async def refund(account: int) -> None:
        if has_children:
            await credit.map([(account,)] * 3)
        ran.append("refund")

    @step(undo=refund)
    async def charge(account: int) -> None:
        ran.append("charge")

    @task(partition=ordered())
    async def other(account: int) -> None:
        await current_job().sleep(HOUR)

    is_parents, by_hand = retrier not in ("operator", "parent"), retrier.startswith("operator")

    @task(partition=None if is_parents else ordered())
    async def pay(account: int) -> None:
        await charge(account)
        await current_job().sleep(60)
        if "refund" not in ran:
            raise Fail

    @task(retries=0 if by_hand else 1, retry_backoff=0, partition=ordered() if is_parents else None)
    async def checkout(account: int) -> None:
        await pay.call(account)

    job = await (pay if retrier == "operator" else checkout).enqueue(1)
    await queue.run_due()
    await queue.service.enqueue_many(other, [(1,), (1,)])
    await queue.advance(120)
    if by_hand:
        await queue.service.retry_job(job.id)
    await queue.advance(4 * HOUR)
    assert ran == ["charge", "refund", "charge"]
    assert await queue.service.count_jobs() == await queue.service.count_jobs(status="completed")


async def test_a_grandchild_is_refused_the_ordered_partition_that_its_grandparent_holds(queue):
    @task(partition=ordered())
    async def bottom(account: int) -> None: ...

    @task
    async def middle(account: int) -> None:
        await bottom.call(account)

    @task(partition=ordered())
    async def top(account: int, of_bottom: int) -> None:
        await middle.call(of_bottom)

    same, other = await top.enqueue(1, 1), await top.enqueue(2, 3)
    await queue.run_due()
    assert "would wait for ever" in (await same.refresh()).error
    assert (await other.refresh()).status == "completed"


@pytest.mark.parametrize("way", ["together", "parent first"])
async def test_a_bulk_retry_runs_no_child_ahead_of_its_workflows_undos_and_steps(queue, ran, way):
    is_down = True

    def act(what):
        if is_down:
            raise Fail
        ran.append(what)

    @task
    async def refund() -> None:
        act("refund")

    @task
    async def ship() -> None:
        act("ship")

    @step(undo=refund)
    async def charge() -> None:
        ran.append("charge")

    @task
    async def order() -> None:
        await charge()
        await ship.call()

    await order.enqueue()
    await queue.run_due()
    is_down, service = False, queue.service
    if way == "parent first":
        assert [await service.retry_jobs(task_name=each.name) for each in (refund, order)] == [1, 1]
    changes = await service.retry_selected(await service.select_jobs(status="failed"))
    await queue.run_due()

    assert changes == (Changes(changed=2, left_to_parent=1) if way == "together" else Changes(outdated=1))
    assert ran == ["charge", "refund", "charge", "ship"]
