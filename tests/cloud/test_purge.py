"""Purging a Cloud Tasks queue deletes its tasks, and Google then refuses their names."""

import pytest


@pytest.fixture(autouse=True)
def daily_maintenance(cloud):
    cloud.backend["maintenance_interval"] = 86_400


def purge(google):
    for task in google.waiting(""):
        google.remove(task)


async def test_a_start_or_a_maintenance_call_mends_the_chain_at_once(cloud, google):
    async with cloud.warm():
        times = [task.due_at for task in google.waiting("maintenance")]
        for mend in (cloud.maintain, cloud.start_and_stop):
            purge(google)
            for _ in range(2):
                await mend()
                assert [task.due_at for task in google.waiting("maintenance")] == times
    assert len(times) == 2


async def test_without_the_viewer_role_the_chain_is_not_doubled(cloud, google):
    google.broken["GetTask"] = "PERMISSION_DENIED"
    await cloud.start_and_stop()
    assert (await cloud.maintain())["dispatch"]["errors"] == []
    assert len(google.waiting("maintenance")) == 2
