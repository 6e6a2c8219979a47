"""Cloud Tasks delivers in no order, and an ordered partition keeps its own."""

from litestar_queues import Partition, Snooze, task


async def test_an_ordered_partition_keeps_its_order_when_deliveries_do_not(cloud, google):
    started = []

    @task("apply", partition=Partition("account", ordered=True))
    async def apply(account: int, entry: int) -> None:
        started.append(entry)
        if started == [0, 1]:
            raise Snooze(5)

    async with cloud.warm() as service:
        jobs = await service.enqueue_many(apply, [(7, entry) for entry in range(4)])
        for delivery in sorted(google.due(), key=lambda each: -each.body.get("job_id", 0)):
            await cloud.deliver(delivery)
        await cloud.run_for(seconds=20)
        assert [(await job.refresh()).status for job in jobs] == 4 * ["completed"]
    assert started == [0, 1, 1, 2, 3]
