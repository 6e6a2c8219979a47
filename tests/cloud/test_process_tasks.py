import os

import psutil

from tests.support import process_tasks as tasks
from tests.support.queue import until


async def test_callbacks_share_a_child_that_enqueues_deliveries_and_ends_with_the_instance(cloud, google):
    cloud.settings["tasks"] = [tasks.pid, tasks.whose]
    async with cloud.warm() as service:
        jobs = [await service.enqueue(*call) for call in ([tasks.pid], [tasks.pid], [tasks.whose, "acme"])]
        assert [await cloud.deliver(each) for each in google.waiting()] == [204] * 3
        [child] = {(await job.refresh()).result for job in jobs[:2]}
        [delivery] = google.waiting()
        assert (await service.get_job(delivery.body["job_id"])).task_name == "whose"

    assert child != os.getpid()
    await until(lambda: not psutil.pid_exists(child))
