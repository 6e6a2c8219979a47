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


async def test_with_cloud_run_jobs_alone_each_wake_up_is_an_execution(cloud, google, echo):
    @task
    async def flow() -> int | str:
        await current_job().sleep(600)
        return await echo.call(await current_job().receive("value", int))

    async def execute_all():
        count = 0
        while executions := google.unfinished_executions():
            await cloud.execute(executions[0])
            count += 1
        return count

    cloud.settings["execution_backend"] = cloud.run_jobs()
    service = await cloud.service()
    job, counts = await service.enqueue(flow), []
    for minutes in (0, 11, 600):
        cloud.advance(minutes=minutes)
        await cloud.maintain()
        counts.append(await execute_all())
    await service.send_signal(job.id, "value", 7)
    assert ([*counts, await execute_all()], (await job.refresh()).result) == ([1, 1, 0, 3], 7)
