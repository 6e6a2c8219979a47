"""Under a cloud back end, each wake-up of a workflow is a dispatch, and an open-ended wait costs none."""

from litestar_queues import Fail, current_job, step, task


async def test_sleeps_children_signals_and_undos_are_dispatched(cloud, google):
    seen = []

    @task
    async def refund(amount: int) -> None:
        seen.append(-amount)

    @step(undo=refund)
    async def charge(amount: int) -> None:
        seen.append(amount)

    @task
    async def double(value: int) -> int:
        return 2 * value

    @task
    async def flow() -> None:
        await charge(sum(await double.map([(1,), (2,)])))
        await current_job().sleep(600)
        raise Fail(await current_job().receive("verdict", str))

    service = await cloud.service()
    job = await service.enqueue(flow)
    await cloud.run_for(minutes=9)
    assert [each.kind for each in (await job.refresh()).record.waiting_for] == ["sleep"]
    await cloud.run_for(minutes=2)
    assert [each.kind for each in (await job.refresh()).record.waiting_for] == ["signal"]
    assert [each for each in google.waiting() if "job_id" in each.body] == []
    await service.send_signal(job.id, "verdict", "no")
    await cloud.run_for(minutes=1)
    assert ((await job.refresh()).record.error, seen) == ("Fail: no", [6, -6])
