import asyncio

import pytest

from tests.support.stepper import Stepper


@pytest.mark.parametrize("backend", ["Cloud Tasks", "Cloud Run jobs"])
async def test_progress_reaches_a_watcher_on_another_instance(cloud, google, backend):
    stepper = Stepper()
    if backend == "Cloud Run jobs":
        cloud.settings["execution_backend"] = cloud.run_jobs()
    changes = (await (await cloud.service()).enqueue(stepper.task)).watch()
    async with asyncio.timeout(20), asyncio.TaskGroup() as group:
        assert (await anext(changes)).status == "pending"
        is_execution = backend == "Cloud Run jobs"
        group.create_task(
            cloud.execute(*google.executions.values()) if is_execution else cloud.deliver(google.waiting()[0])
        )
        assert (await anext(changes)).status == "running"
        stepper.report(3)
        assert (await anext(changes)).progress.done == 3
        stepper.finish()
        assert [record.status async for record in changes] == ["completed"]
